//! `docs/results.md`: every suite and level on one screen.

use super::markdown::{bullets, table, times};
use super::page::{PAGES, Page};
use super::{Report, Sources, Suite, geometric_mean};
use crate::evidence::{Record, subjects};

/// A suite on one card: all its rows, and the ranked ones.
fn cells(suite: &Suite<'_>, now: &Sources) -> [String; 2] {
    let (all, ranked) = (suite.speedups(false), suite.speedups(true));
    let [least, most] = [f64::min, f64::max].map(|pick| times(all.iter().copied().reduce(pick)));
    let warning = if suite.record.is_current(now) { "" } else { ", stale" };
    [
        format!("**{}** ({least} to {most}){warning}", times(geometric_mean(&all))),
        format!("{} over {} of {}", times(geometric_mean(&ranked)), ranked.len(), suite.rows.len()),
    ]
}

/// A line for each suite, however many cards there are.
fn suites(report: &Report, now: &Sources) -> String {
    let (order, cards, mut suites) = (subjects::suites(), report.suites_by_card(), report.suites());
    let place = |subject: &String| order.iter().position(|name| name == subject).unwrap_or(order.len());
    suites.sort_by_key(|suite| (place(&suite.record.subject), &suite.record.subject));
    suites.dedup_by_key(|suite| &suite.record.subject);
    let row = |Suite { record, .. }: &Suite<'_>| {
        let mut row = vec![format!("[{}](results/{}.md)", record.subject, Page::of(record).name)];
        for card in &cards {
            let found = card.iter().find(|suite| suite.record.subject == record.subject);
            row.extend(found.map(|suite| cells(suite, now)).unwrap_or_default());
        }
        row
    };
    let mut head = vec!["Suite"];
    head.extend(cards.iter().flat_map(|card| [card[0].record.card(), "Its ranked rows alone"]));
    let mut text = table(&head, suites.iter().map(row));
    let is_missing = |name: &&String| suites.iter().all(|suite| suite.record.subject != **name);
    let missing: Vec<_> = order.iter().filter(is_missing).map(String::as_str).collect();
    if !missing.is_empty() {
        text += &format!("These suites have no record: {}.\n\n", missing.join(", "));
    }
    text
}

fn cards(records: &[Record], now: &Sources) -> String {
    let row = |records: &[Record]| {
        let mut levels: Vec<_> = records.iter().map(|record| record.level.to_string()).collect();
        levels.dedup();
        let counts = records.iter().map(|record| record.results.counts());
        let (passed, failed) = counts.fold((0, 0), |sum, counts| (sum.0 + counts.0, sum.1 + counts.1));
        let current = records.iter().filter(|record| record.is_current(now)).count();
        let current = format!("{current} of {}", records.len());
        vec![records[0].card().to_owned(), levels.join(", "), passed.to_string(), failed.to_string(), current]
    };
    let failures = records.iter().flat_map(|record| {
        let failed = record.results.verdicts().into_iter().filter(|verdict| !verdict.1);
        failed.map(|(name, _)| format!("**Failed** ({}, {}, {}): {name}", record.card(), record.level, record.subject))
    });
    let rows = records.chunk_by(|a, b| a.card() == b.card()).map(row);
    table(&["Card", "Levels", "Checks passed", "Failed", "Current records"], rows) + &bullets(failures)
}

pub(super) fn render(report: &Report, now: &Sources) -> String {
    let text = "# Results\n\n`wustite-lab report --write` makes these pages from the records in `evidence/`; do not edit \
        them. [Evidence](evidence.md) says what each level claims and how to check it on your own card. \
        A record is *stale* if something that it measured has changed since, and `wustite-lab report` says what.\n\n";
    if report.records.is_empty() {
        return text.to_owned() + "There are no records.\n";
    }
    let pages = PAGES.map(|page| format!("[{}](results/{}.md)", page.title.to_lowercase(), page.name));
    format!(
        "{text}A speed-up is over the fastest peer for each row. A suite shows the geometric mean of its rows, then the \
         least and the most.\n\n{}{}\
         Every row and its method are on the pages for {}. [The list of records](results/records.md) gives each \
         one's commit, and says what they do not show.\n",
        suites(report, now),
        cards(&report.records, now),
        pages.join(", ")
    )
}
