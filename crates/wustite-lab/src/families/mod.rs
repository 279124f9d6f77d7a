//! Each operator family's oracle, gates and benchmarks.

use crate::harness::{Bench, Gate, Workloads};

mod norm;

/// Every gate.
#[rustfmt::skip]
pub fn gates() -> Vec<Gate> {
    [
        norm::gates(),
    ]
    .concat()
}

/// Every benchmark.
#[rustfmt::skip]
pub fn benches(workloads: &Workloads) -> Vec<Bench> {
    [
        norm::benches(workloads),
    ]
    .into_iter()
    .flatten()
    .collect()
}
