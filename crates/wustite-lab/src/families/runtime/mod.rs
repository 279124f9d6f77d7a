//! Streams, scopes and graphs, with work that is really in flight and another library at work beside them.

mod foreign;
mod graphs;
mod operators;
mod raw_graphs;
mod streams;

pub use self::foreign::Foreign;
pub use self::raw_graphs::{SwitchCost, switch_costs};
pub use self::streams::lose_device_if_asked;
use crate::harness::{Gate, Lab, Level, Result};

pub fn gates() -> Vec<Gate> {
    type Body = fn(&mut Lab) -> Result<()>;
    let lifecycle = |name: &str, body: Body| Gate::new(Level::Lifecycle, format!("streams/{name}"), body);
    let graph = |name: &str, body: Body| Gate::new(Level::Graph, format!("graphs/{name}"), body);
    // A sanitizer runs one kernel at a time, and counts the driver's refusals as errors.
    vec![
        lifecycle("rejection", streams::rejection).kernels_only(),
        lifecycle("enqueued-rejection", streams::enqueued_rejection).kernels_only(),
        lifecycle("in-flight", streams::in_flight).large_only(),
        lifecycle("abandoned", streams::abandoned).gpu_only(),
        lifecycle("foreign", streams::foreign_streams).large_only(),
        lifecycle("bridge", streams::bridge).large_only(),
        lifecycle("early-producer", operators::early_producer).large_only(),
        lifecycle("lost-device", streams::lost_device).large_only(),
        graph("dropped-buffers", graphs::dropped_buffers),
        graph("broken-capture", graphs::broken_capture),
        graph("rejection", graphs::rejection),
        graph("alternating-members", graphs::alternating_members),
        graph("destroyed-member", graphs::destroyed_member).large_only(),
        graph("identical", operators::identical_captures),
        graph("foreign-capture", graphs::foreign_capture).gpu_only(),
        graph("cublaslt-rows", graphs::cublaslt_rows).large_only(),
        graph("raw-buckets", raw_graphs::buckets).large_only(),
        graph("raw-clusters", raw_graphs::clusters).large_only(),
        graph("raw-refusal", raw_graphs::refusal).large_only(),
        graph("raw-topologies", raw_graphs::topologies).large_only(),
    ]
}
