//! `docs/results/`: a page for each group of records, with every row and its method.

use std::collections::{BTreeMap, BTreeSet};

use super::markdown::{bullets, figure, range, rounded, table, times};
use super::{Report, Sources, Suite, state, versions};
use crate::evidence::{Record, Results, SpeedRow, subjects};
use crate::harness::Level;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Page {
    pub name: &'static str,
    pub title: &'static str,
}

const ATTENTION: Page = Page { name: "attention", title: "Attention" };
const PRODUCTS: Page = Page { name: "products", title: "Matrix products" };
const EXPERTS: Page = Page { name: "experts", title: "Experts" };
const DELTA: Page = Page { name: "delta", title: "The delta rule" };
const OPERATORS: Page = Page { name: "operators", title: "Other operators" };
const MODELS: Page = Page { name: "models", title: "Whole models" };
const SERVING: Page = Page { name: "serving", title: "Serving" };
const CHECKS: Page = Page { name: "checks", title: "Other checks" };
pub(super) const PAGES: [Page; 8] = [ATTENTION, PRODUCTS, EXPERTS, DELTA, OPERATORS, MODELS, SERVING, CHECKS];

impl Page {
    pub fn of(record: &Record) -> Self {
        let subject = record.subject.as_str();
        match (record.level, subjects::operator_of(subject).unwrap_or(subject)) {
            (_, "attention" | "attention-range" | "prefill-variants" | "cpu-attention") => ATTENTION,
            (Level::Performance, "gemm" | "quantized" | "gemm-prefill") => PRODUCTS,
            (Level::Performance, "experts") => EXPERTS,
            (Level::Performance, "delta") => DELTA,
            (Level::Performance, _) if subjects::operator_of(subject).is_some() => OPERATORS,
            (Level::Performance, _) => MODELS,
            (Level::Serving, _) => SERVING,
            _ => CHECKS,
        }
    }

    pub fn render(self, report: &Report, now: &Sources) -> String {
        let mut cards = report.suites_by_card();
        cards.iter_mut().for_each(|suites| suites.retain(|suite| Self::of(suite.record) == self));
        let mut body: String =
            cards.iter().filter(|suites| !suites.is_empty()).map(|suites| speed(suites, now)).collect();
        body.extend(report.records.iter().filter(|record| Self::of(record) == self).map(|record| command(record, now)));
        heading(self.title) + if body.is_empty() { "There is no record yet." } else { body.trim_end() } + "\n"
    }
}

fn heading(title: &str) -> String {
    format!(
        "# {title}\n\nThis page is part of [Results](../results.md). `wustite-lab report --write` makes it; do not edit it.\n\n"
    )
}

/// Every record with its commit, and what none of them shows.
pub(super) fn index(records: &[Record], now: &Sources) -> String {
    let row = |record: &Record| {
        let ((passed, failed), build) = (record.results.counts(), &record.build);
        let commit = format!("`{:.10}`{}", build.commit, if build.clean { "" } else { " with changes" });
        let link = format!("[{}](../../evidence/{})", record.subject, record.file_name());
        let (card, level, date) = (record.card().to_owned(), record.level.to_string(), format!("{:.10}", record.date));
        vec![card, level, link, passed.to_string(), failed.to_string(), commit, date, state(record, now).to_owned()]
    };
    let excluded: BTreeSet<_> = records.iter().flat_map(|record| &record.excluded).collect();
    heading("The records")
        + &table(&["Card", "Level", "Record", "Passed", "Failed", "Commit", "Date", "State"], records.iter().map(row))
        + "## What these records do not show\n\n"
        + bullets(excluded).trim_end()
        + "\n"
}

fn pair(ours: f64, peer: f64) -> String {
    format!("{} / {}", rounded(ours), rounded(peer))
}

fn speedup(row: &SpeedRow) -> String {
    times(row.speedup()) + if row.is_ranked() { "" } else { " (unranked)" }
}

/// Each method once, with the suites that followed it and the versions of their peers.
fn methods(suites: &[Suite<'_>]) -> String {
    let (mut text, mut shown) = (String::new(), BTreeSet::new());
    for method in suites.iter().map(|suite| &suite.record.method).filter(|&method| shown.insert(method)) {
        let records = || suites.iter().map(|suite| suite.record).filter(|record| record.method == *method);
        let names: Vec<_> = records().map(|record| record.subject.as_str()).collect();
        let tools: BTreeMap<_, _> = records().flat_map(versions).collect();
        let tools: Vec<_> = tools.iter().map(|(name, version)| format!("{name} {version}")).collect();
        text += &format!("**Method of {}.** {method}\n\n", names.join(", "));
        if !tools.is_empty() {
            text += &format!("Versions: {}.\n\n", tools.join(", "));
        }
    }
    text
}

fn ceilings(suites: &[Suite<'_>]) -> String {
    let rows = suites.iter().flat_map(|suite| suite.rows).filter(|row| row.read_tb_s > 0.0);
    if rows.clone().next().is_none() {
        return String::new();
    }
    format!(
        "Each process that times operators first measures the card's ceilings: {} TB/s, summing 2 GiB, and {} TFLOP/s, \
         in a large product by cuBLAS. *Of the ceiling* is the time that a row's bytes or arithmetic would take at those \
         rates, whichever is longer, over our time.\n\n",
        range(rows.clone().map(|row| row.read_tb_s)),
        range(rows.map(|row| row.product_tflop_s))
    )
}

fn operator_table(rows: &[SpeedRow]) -> String {
    let row = |row: &SpeedRow| {
        let (ours, name, peer) = row.contest()?;
        let plans = ours.plan_us.get("host").map(|&host| {
            let device = ours.plan_us.get("device").map_or(String::new(), |&us| format!(" + {}", rounded(us)));
            let peer = peer.plan_us.get("host").map_or("none".to_owned(), |&us| rounded(us));
            format!("{}{device} / {peer}", rounded(host))
        });
        let (graph, eager) = (pair(ours.us(), peer.us()), pair(ours.eager_us, peer.eager_us));
        let share = row.share_of_ceiling().map_or(String::new(), |share| format!("{:.0}%", 100.0 * share));
        Some(vec![row.name.clone(), speedup(row), name.to_owned(), graph, share, eager, plans.unwrap_or_default()])
    };
    let head = [
        "Row",
        "Speed-up",
        "Fastest peer",
        "Graph µs, ours / peer",
        "Of the ceiling",
        "Eager µs",
        "Planning µs, host + device",
    ];
    table(&head, rows.iter().filter_map(row))
}

fn model_table(rows: &[SpeedRow]) -> String {
    let row = |row: &SpeedRow| {
        let (ours, name, peer) = row.contest()?;
        let step = pair(ours.us() / 1e3, peer.us() / 1e3);
        let (ours, peer) = (ours.engine.as_ref()?, peer.engine.as_ref()?);
        let (rate, start) =
            (pair(ours.tokens_per_second, peer.tokens_per_second), pair(ours.start_seconds, peer.start_seconds));
        Some(vec![row.name.clone(), speedup(row), name.to_owned(), step, times(row.throughput_ratio()), rate, start])
    };
    let head = ["Row", "Speed-up", "Peer", "Decode step ms, ours / peer", "Throughput", "Tokens/s", "Start s"];
    table(&head, rows.iter().filter_map(row))
}

fn speed(suites: &[Suite<'_>], now: &Sources) -> String {
    let mut text = format!("## Speed on {}\n\n", suites[0].record.card());
    text.extend([methods(suites), ceilings(suites)]);
    for Suite { record, rows } in suites {
        let table = if subjects::times_an_engine(&record.subject) { model_table(rows) } else { operator_table(rows) };
        text += &format!("### {}\n\n{}{table}", record.subject, warning(record, now));
        let failures = rows.iter().flat_map(|row| row.failures.iter().map(move |failure| (&row.name, failure)));
        text += &bullets(failures.map(|(row, (backend, why))| format!("On {row}, {backend} failed: {why}")));
    }
    text
}

fn warning(record: &Record, now: &Sources) -> String {
    if record.is_current(now) {
        return String::new();
    }
    format!("This record is stale. It was made at `{:.10}`.\n\n", record.build.commit)
}

fn command(record: &Record, now: &Sources) -> String {
    let Results::Command(result) = &record.results else { return String::new() };
    let mut text = format!("## {} ({} level, {})\n\n", record.subject, record.level, record.card());
    text += &warning(record, now);
    text.extend(record.commands.iter().map(|command| format!("```sh\n{command}\n```\n\n")));
    if !result.figures.is_empty() {
        let figures = result.figures.iter().map(|(name, value)| vec![name.clone(), figure(value)]);
        text += &table(&["Figure", "Value"], figures);
    }
    text
}
