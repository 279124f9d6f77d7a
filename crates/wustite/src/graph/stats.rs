//! What a registry reports.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

/// The nodes of a graph as the driver lists them, those of child graphs included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeCounts {
    /// Kernel launches.
    pub kernels: usize,
    /// Memory copies.
    pub copies: usize,
    /// Memory fills.
    pub fills: usize,
    /// Every other node.
    pub others: usize,
}

impl NodeCounts {
    /// All the nodes.
    pub fn total(&self) -> usize {
        self.kernels + self.copies + self.fills + self.others
    }
}

/// Why the driver would not update an executable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Refusal {
    /// The nodes or edges differ.
    Topology,
    /// A node is of another type.
    NodeType,
    /// A kernel node's function cannot be changed in that way.
    Function,
    /// A node's parameters cannot be changed in that way.
    Parameters,
    /// A node's attributes cannot be changed in that way.
    Attributes,
    /// A node cannot be updated at all.
    Unsupported,
    /// The driver gave no reason.
    Unknown,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Topology => "topology",
            Self::NodeType => "node_type",
            Self::Function => "function",
            Self::Parameters => "parameters",
            Self::Attributes => "attributes",
            Self::Unsupported => "unsupported",
            Self::Unknown => "unknown",
        })
    }
}

/// A registry's counters. All but `executables` count from its creation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GraphStats {
    /// Graphs captured or adopted.
    pub captures: u64,
    /// Executables alive now.
    pub executables: usize,
    /// Captures that equalled a live one to the byte, and so needed no probe.
    pub identical: u64,
    /// Trial updates, made at capture.
    pub probes: u64,
    /// Updates that the driver refused, at a probe or at a replay.
    pub refusals: BTreeMap<Refusal, u64>,
    /// Updates that switched an executable for a replay.
    pub updates: u64,
    /// Host time spent in those updates.
    pub update_time: Duration,
    /// Host time spent making executables.
    pub instantiate_time: Duration,
    /// One entry for each shape, in the order of their first captures.
    pub shapes: Vec<ShapeStats>,
}

/// The counters of the graphs that were captured under one label.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ShapeStats {
    /// The label.
    pub shape: String,
    /// Replays launched.
    pub replays: u64,
    /// Updates made for those replays.
    pub updates: u64,
}

impl GraphStats {
    /// Counts a capture, and returns the index of its shape.
    pub(super) fn count_capture(&mut self, shape: &str) -> usize {
        self.captures += 1;
        self.shapes.iter().position(|known| known.shape == shape).unwrap_or_else(|| {
            self.shapes.push(ShapeStats { shape: shape.to_owned(), replays: 0, updates: 0 });
            self.shapes.len() - 1
        })
    }
}
