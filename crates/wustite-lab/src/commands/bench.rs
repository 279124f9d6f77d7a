//! `wustite-lab bench`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{matches, write_json};
use crate::families;
use crate::harness::{Lab, Measurement, Target, Workloads};

#[derive(Clone, Debug, clap::Args)]
pub struct Args {
    /// Time only rows whose `suite/name` holds one of these.
    pub filters: Vec<String>,
    /// Where to time them.
    #[arg(long, default_value = "gpu")]
    pub on: Target,
    /// Print speed-ups over the times in this file: a peer script's, or another build's `--json`.
    #[arg(long, value_name = "FILE")]
    pub against: Vec<PathBuf>,
    /// Name the rows without timing them.
    #[arg(long)]
    pub list: bool,
    /// Write every sample to this file.
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
}

#[derive(Serialize, Deserialize)]
struct Times {
    gpu: String,
    rows: Vec<Row>,
    /// For the docs' table, if this becomes a record.
    #[serde(skip_deserializing)]
    figures: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
struct Row {
    suite: String,
    name: String,
    /// By backend.
    us: BTreeMap<String, f64>,
    #[serde(skip_deserializing)]
    measurement: Measurement,
}

fn read_times(path: &Path) -> Result<Times> {
    let parse = || Ok::<_, anyhow::Error>(serde_json::from_slice(&std::fs::read(path)?)?);
    parse().with_context(|| format!("cannot read times from {}", path.display()))
}

impl Args {
    pub fn run(&self) -> Result<()> {
        let mut benches = families::benches(&Workloads::load());
        benches.retain(|bench| matches(&self.filters, &format!("{}/{}", bench.suite, bench.name)));
        ensure!(!benches.is_empty(), "no row matches; --list names them");
        if self.list {
            benches.iter().for_each(|bench| println!("{}/{}", bench.suite, bench.name));
            return Ok(());
        }
        ensure!(self.on.is_gpu(), "only a GPU can be timed");
        let others = self.against.iter().map(|path| read_times(path)).collect::<Result<Vec<_>>>()?;
        let device = self.on.open()?;
        let mut times = Times { gpu: device.info().name.clone(), rows: Vec::new(), figures: Map::new() };
        for other in others.iter().filter(|other| other.gpu != times.gpu) {
            eprintln!("warning: comparing this {} with times from another card, {}", times.gpu, other.gpu);
        }
        let (mut speedups, mut failed) = (BTreeMap::<_, Vec<f64>>::new(), 0);
        for bench in &benches {
            let (suite, name) = (bench.suite.clone(), bench.name.clone());
            print!("{suite:10}{name:28}");
            let measurement = match (bench.body)(&mut Lab::new(self.on, &device, &name, true)?) {
                Ok(measurement) => measurement,
                Err(error) => {
                    println!("FAILED: {error:#}");
                    failed += 1;
                    continue;
                }
            };
            let (us, Measurement { bytes, flops, eager_us, plan_us, .. }) = (measurement.us(), &measurement);
            let (bandwidth, rate) = (*bytes as f64 / us / 1e6, *flops as f64 / us / 1e6);
            print!("{us:10.2} us {bandwidth:5.2} TB/s {rate:4.0} TF/s  eager {eager_us:9.2}");
            plan_us.iter().for_each(|plan_us| print!("  plan {plan_us:6.2}"));
            let same = others.iter().flat_map(|other| &other.rows).filter(|row| row.suite == suite && row.name == name);
            if let Some((backend, best)) = same.flat_map(|row| &row.us).min_by(|a, b| a.1.total_cmp(b.1)) {
                print!("  {:5.2}x {backend} ({best:.2})", best / us);
                speedups.entry(&bench.suite).or_default().push(best / us);
            }
            println!();
            times.figures.insert(name.clone(), format!("{us:.1} µs").into());
            times.rows.push(Row { suite, name, us: [("wustite".to_owned(), us)].into(), measurement });
            self.json.iter().try_for_each(|path| write_json(path, &times))?;
        }
        for (suite, all) in speedups {
            let mean = (all.iter().map(|speedup| speedup.ln()).sum::<f64>() / all.len() as f64).exp();
            let least = all.iter().copied().fold(f64::INFINITY, f64::min);
            println!("{suite}: geometric mean {mean:.2}x over {} rows, least {least:.2}x", all.len());
        }
        ensure!(failed == 0, "{failed} of {} rows failed", benches.len());
        Ok(())
    }
}
