//! Reading the records together: whether they may be combined, whether they are current, and what they say.

mod chart;
mod markdown;
mod page;
mod summary;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::evidence::{Record, Results, SpeedRow, subjects};
use crate::harness::Level;

/// The digests of the sources as they are.
type Sources = BTreeMap<String, String>;

fn state(record: &Record, now: &Sources) -> &'static str {
    if record.is_current(now) { "current" } else { "stale" }
}

/// Every record in a folder, by card, level, subject and date.
pub fn load(folder: &Path) -> Result<Vec<(PathBuf, Record)>> {
    let mut records = Vec::new();
    for entry in folder.read_dir().with_context(|| format!("cannot list {}", folder.display()))? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "json") {
            let record = Record::load(&path)?;
            records.push((path, record));
        }
    }
    let suites = subjects::suites();
    records.sort_by_cached_key(|(_, record)| {
        let suite = suites.iter().position(|suite| *suite == record.subject).unwrap_or(suites.len());
        (record.card().to_owned(), record.level, suite, record.subject.clone(), record.date.clone())
    });
    Ok(records)
}

/// The files of loaded records that a later one of the same card, level and subject replaces.
pub fn superseded(records: &[(PathBuf, Record)]) -> Vec<&Path> {
    let same = |a: &Record, b: &Record| (a.card(), a.level, &a.subject) == (b.card(), b.level, &b.subject);
    records.windows(2).filter(|pair| same(&pair[0].1, &pair[1].1)).map(|pair| pair[0].0.as_path()).collect()
}

/// A record's peers and tools, without the digests of our own programs.
fn versions(record: &Record) -> impl Iterator<Item = (&String, &String)> {
    record.tools.iter().filter(|tool| tool.1.len() < 64)
}

/// The first thing that keeps two records of one card and level from being added up. They may come from different
/// builds, since each says for itself whether it is current.
fn difference(a: &Record, b: &Record) -> Option<&'static str> {
    fn driver(record: &Record) -> Option<(Option<&str>, u32, u32)> {
        record.gpu.as_ref().map(|gpu| (gpu.driver.split('.').next(), gpu.cuda, gpu.multiprocessors))
    }
    let differences = [
        ("contract", a.contract != b.contract),
        ("execution identity (the driver)", driver(a) != driver(b)),
        (
            "execution identity (peers and tools)",
            versions(a).any(|(tool, version)| b.tools.get(tool).is_some_and(|other| other != version)),
        ),
    ];
    differences.into_iter().find(|difference| difference.1).map(|difference| difference.0)
}

/// Records that may be shown together.
pub struct Report {
    records: Vec<Record>,
}

/// A suite's rows on one card.
#[derive(Clone, Copy)]
struct Suite<'a> {
    record: &'a Record,
    rows: &'a [SpeedRow],
}

impl Suite<'_> {
    fn speedups(&self, only_ranked: bool) -> Vec<f64> {
        self.rows.iter().filter(|row| row.is_ranked() || !only_ranked).filter_map(SpeedRow::speedup).collect()
    }
}

fn geometric_mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp())
}

impl Report {
    pub fn new(records: Vec<(PathBuf, Record)>) -> Result<Self> {
        if let Some(old) = superseded(&records).first() {
            bail!("{} is superseded by a later record; `report --prune` removes such files", old.display());
        }
        // A command's record stands alone. Gates and speeds are added up with the others of their card and level.
        let added: Vec<_> =
            records.iter().filter(|(_, record)| !matches!(record.results, Results::Command(_))).collect();
        let pairs = added.iter().enumerate().flat_map(|(index, a)| added[index + 1..].iter().map(move |b| (a, b)));
        for ((first, a), (second, b)) in pairs {
            if let Some(what) = difference(a, b).filter(|_| (a.card(), a.level) == (b.card(), b.level)) {
                bail!("cannot mix {} and {}: they differ in {what}", first.display(), second.display());
            }
        }
        for (path, record) in &records {
            ensure!(path.ends_with(record.file_name()), "{} was renamed from {}", path.display(), record.file_name());
        }
        Ok(Self { records: records.into_iter().map(|(_, record)| record).collect() })
    }

    fn suites(&self) -> Vec<Suite<'_>> {
        let suite = |record| match record {
            &Record { results: Results::Speed(ref rows), .. } => Some(Suite { record, rows }),
            _ => None,
        };
        self.records.iter().filter_map(suite).collect()
    }

    /// The suites of each card. The card with the most comes first.
    fn suites_by_card(&self) -> Vec<Vec<Suite<'_>>> {
        let suites = self.suites();
        let mut cards: Vec<_> = suites.chunk_by(|a, b| a.record.card() == b.record.card()).map(<[_]>::to_vec).collect();
        cards.sort_by_key(|suites| Reverse(suites.len()));
        cards
    }

    /// The generated files of the docs, by their paths in the tree.
    pub fn documents(&self, now: &Sources) -> BTreeMap<String, String> {
        let pages = page::PAGES.map(|page| (format!("docs/results/{}.md", page.name), page.render(self, now)));
        let others = [
            ("docs/results.md", summary::render(self, now)),
            ("docs/results/records.md", page::index(&self.records, now)),
            ("docs/speed.svg", chart::render(&self.suites_by_card())),
        ];
        pages.into_iter().chain(others.map(|(name, text)| (name.to_owned(), text))).collect()
    }

    /// A line for each record.
    pub fn summary(&self, now: &Sources) -> String {
        let line = |record: &Record| {
            let ((passed, failed), changed) = (record.results.counts(), record.changed_areas(now).join(", "));
            let state = if changed.is_empty() { "current".to_owned() } else { format!("stale: changes in {changed}") };
            let mean = match &record.results {
                Results::Speed(rows) => geometric_mean(&Suite { record, rows }.speedups(false)),
                _ => None,
            };
            let (card, mean) = (record.card(), mean.map_or(String::new(), |mean| format!("{mean:.2}x")));
            format!(
                "{card:24}{:13}{:16}{passed:4} passed {failed:3} failed {mean:>7}  {state}\n",
                record.level, record.subject
            )
        };
        self.records.iter().map(line).collect()
    }

    pub fn json(&self, now: &Sources) -> Value {
        let current = |record: &Record| record.is_current(now);
        let speed = self.suites().into_iter().flat_map(|Suite { record, rows }| {
            rows.iter().map(move |row| {
                let mut entry = json!({"suite": row.suite, "name": row.name, "gpu": record.card(), "speedup": row.speedup(),
                       "ranked": row.is_ranked(), "current": current(record)});
                if let Some(ratio) = row.throughput_ratio() {
                    entry["throughput"] = ratio.into();
                }
                entry
            })
        });
        let gates = self.records.chunk_by(|a, b| (a.card(), a.level) == (b.card(), b.level)).map(|group| {
            let counts = group.iter().map(|record| record.results.counts());
            let (passed, failed) = counts.fold((0, 0), |sum, counts| (sum.0 + counts.0, sum.1 + counts.1));
            json!({"level": group[0].level, "gpu": group[0].card(), "passed": passed, "failed": failed,
                   "current": group.iter().all(current)})
        });
        let foldings = self.records.iter().filter(|record| record.level == Level::Graph && record.subject == "folding");
        let graphs = foldings.max_by_key(|record| &record.date).and_then(|record| {
            let Results::Command(result) = &record.results else { return None };
            let mut figures = result.figures.clone();
            figures.extend([("gpu".to_owned(), record.card().into()), ("current".to_owned(), current(record).into())]);
            Some(figures)
        });
        json!({"speed": speed.collect::<Vec<_>>(), "gates": gates.collect::<Vec<_>>(), "graphs": graphs})
    }
}
