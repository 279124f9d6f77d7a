//! `docs/results.md`.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{Report, Suite, geometric_mean};
use crate::evidence::{Record, Results, SpeedRow};

fn table(head: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let line = |cells: Vec<String>| {
        format!("| {} |\n", cells.iter().map(|cell| cell.replace('|', "\\|")).collect::<Vec<_>>().join(" | "))
    };
    let head = [head.iter().map(|&cell| cell.to_owned()).collect(), vec!["---".to_owned(); head.len()]];
    head.into_iter().chain(rows).map(line).collect::<String>() + "\n"
}

fn bullets(items: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let list: String = items.into_iter().map(|item| format!("- {}\n", item.as_ref())).collect();
    if list.is_empty() { list } else { list + "\n" }
}

fn times(speedup: Option<f64>) -> String {
    speedup.map_or("none".to_owned(), |speedup| format!("{speedup:.2}×"))
}

/// Three significant figures, or all the whole ones.
fn rounded(number: f64) -> String {
    let decimals = if number == 0.0 { 0.0 } else { (2.0 - number.abs().log10().floor()).clamp(0.0, 9.0) };
    format!("{number:.*}", decimals as usize)
}

/// The least and the most, or one number if they round alike.
fn range(numbers: impl Iterator<Item = f64> + Clone) -> String {
    let mut ends: Vec<_> =
        [f64::min, f64::max].iter().filter_map(|pick| numbers.clone().reduce(pick)).map(rounded).collect();
    ends.dedup();
    ends.join(" to ")
}

fn figure(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Bool(truth) => if *truth { "yes" } else { "no" }.to_owned(),
        Value::Number(number) if number.is_f64() => number.as_f64().map_or_else(String::new, rounded),
        other => other.to_string(),
    }
}

fn index(records: &[Record]) -> String {
    let row = |record: &Record| {
        let ((passed, failed), build) = (record.results.counts(), &record.build);
        let commit = format!("`{:.10}`{}", build.commit, if build.clean { "" } else { " with changes" });
        let link = format!("[{}](../evidence/{})", record.subject, record.file_name());
        let (card, date) = (record.card().to_owned(), format!("{:.10}", record.date));
        vec![card, record.level.to_string(), link, passed.to_string(), failed.to_string(), commit, date]
    };
    let failures = records.iter().flat_map(|record| {
        let failed = record.results.verdicts().into_iter().filter(|verdict| !verdict.1);
        failed.map(|(name, _)| format!("**Failed** ({}, {}, {}): {name}", record.card(), record.level, record.subject))
    });
    table(&["Card", "Level", "Record", "Passed", "Failed", "Commit", "Date"], records.iter().map(row))
        + &bullets(failures)
}

fn speed(suites: &[Suite<'_>]) -> String {
    let first = suites[0].record;
    let tools: Vec<_> = first
        .tools
        .iter()
        .filter(|tool| tool.1.len() < 64)
        .map(|(name, version)| format!("{name} {version}"))
        .collect();
    let mut text = format!("## Speed on {}\n\n{}\n\nVersions: {}.\n\n", first.card(), first.method, tools.join(", "));
    let ceiling = |rate: fn(&SpeedRow) -> f64| range(suites.iter().flat_map(|suite| suite.rows).map(rate));
    text += &format!(
        "Each process first measures the card's ceilings: {} TB/s, summing 2 GiB, and {} TFLOP/s, in a large product by \
         cuBLAS. *Of the ceiling* is the time that a row's bytes or arithmetic would take at those rates, whichever is \
         longer, over our time.\n\n",
        ceiling(|row| row.read_tb_s),
        ceiling(|row| row.product_tflop_s)
    );
    let overview = suites.iter().map(|suite| {
        let (all, ranked) = (suite.speedups(false), suite.speedups(true));
        let extremes = [f64::min, f64::max].map(|pick| times(all.iter().copied().reduce(pick)));
        let steady = format!("{} over {} of {}", times(geometric_mean(&ranked)), ranked.len(), suite.rows.len());
        [[suite.record.subject.clone(), times(geometric_mean(&all))], extremes]
            .concat()
            .into_iter()
            .chain([steady])
            .collect()
    });
    text += &table(&["Suite", "Geometric mean", "Least", "Most", "Ranked rows alone"], overview);
    for suite in suites {
        let rows = suite.rows.iter().filter_map(|row| {
            let (ours, name, peer) = row.contest()?;
            let speedup = times(row.speedup()) + if row.is_ranked() { "" } else { " (unranked)" };
            let pair = |ours: f64, peer: f64| format!("{} / {}", rounded(ours), rounded(peer));
            let plans = ours.plan_us.get("host").map(|host| {
                let device = ours.plan_us.get("device").map_or(String::new(), |&us| format!(" + {}", rounded(us)));
                format!(
                    "{}{device} / {}",
                    rounded(*host),
                    peer.plan_us.get("host").map_or("none".to_owned(), |&us| rounded(us))
                )
            });
            let (graph, eager) = (pair(ours.us(), peer.us()), pair(ours.eager_us, peer.eager_us));
            let share = row.share_of_ceiling().map_or(String::new(), |share| format!("{:.0}%", 100.0 * share));
            Some(vec![row.name.clone(), speedup, name.to_owned(), graph, share, eager, plans.unwrap_or_default()])
        });
        text += &format!("### {}\n\n", suite.record.subject);
        text += &table(
            &[
                "Row",
                "Speed-up",
                "Fastest peer",
                "Graph µs, ours / peer",
                "Of the ceiling",
                "Eager µs",
                "Planning µs, host + device",
            ],
            rows,
        );
        let failures = suite.rows.iter().flat_map(|row| row.failures.iter().map(move |failure| (&row.name, failure)));
        text += &bullets(failures.map(|(row, (backend, why))| format!("On {row}, {backend} failed: {why}")));
    }
    text
}

pub(super) fn render(report: &Report) -> String {
    let mut text =
        "# Results\n\n`wustite-lab report --write` makes this page from the records in `evidence/`; do not edit it. \
        [Evidence](evidence.md) says what each level claims and how to check it on your own card. \
        `wustite-lab report` says whether the source has changed since each record.\n\n"
            .to_owned();
    if report.records.is_empty() {
        return text + "There are no records.\n";
    }
    text += &index(&report.records);
    text.extend(report.suites().chunk_by(|a, b| a.record.card() == b.record.card()).map(speed));
    for record in &report.records {
        let Results::Command(result) = &record.results else { continue };
        text += &format!("## {} ({} level, {})\n\n", record.subject, record.level, record.card());
        text.extend(record.commands.iter().map(|command| format!("```sh\n{command}\n```\n\n")));
        if !result.figures.is_empty() {
            text += &table(
                &["Figure", "Value"],
                result.figures.iter().map(|(name, value)| vec![name.clone(), figure(value)]),
            );
        }
    }
    let excluded: BTreeSet<_> = report.records.iter().flat_map(|record| &record.excluded).collect();
    text += &format!("## What these records do not show\n\n{}", bullets(excluded));
    text.trim_end().to_owned() + "\n"
}
