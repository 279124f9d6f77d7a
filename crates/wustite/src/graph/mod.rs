//! CUDA Graphs that share executables.
//!
//! An engine captures its decode step once for each padded batch size. A [`GraphRegistry`] *folds* those captures onto
//! a few executables, which saves their memory and the time to make them.
//!
//! ```no_run
//! use wustite::graph::{Folding, GraphRegistry};
//! use wustite::{DType, Device, Stream, Tensor};
//!
//! let device = Device::cuda(0)?;
//! let mut stream = Stream::new(&device)?;
//! let mut rows = Tensor::zeros(&device, DType::BF16, &[16, 4096])?;
//!
//! let registry = GraphRegistry::new(&device, Folding::Coarse);
//! let mut graphs = Vec::new();
//! for bucket in [8, 16] {
//!     let live = rows.view_mut().narrow(0, 0..bucket)?;
//!     graphs.push(registry.capture(&mut stream, bucket, |s| s.fill_bytes(live, 0))?);
//! }
//! stream.scope(|s| s.replay(&graphs[0]))?;
//! println!("{:?}", registry.stats());
//! # Ok::<(), wustite::Error>(())
//! ```

mod folder;
#[cfg(test)]
mod folder_tests;
mod objects;
mod signature;
mod stats;

use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, Mutex};

use self::folder::{Folder, Member};
pub(crate) use self::objects::RawGraph;
use self::objects::Target;
pub(crate) use self::signature::{Node, NodeKind};
pub use self::stats::{GraphStats, NodeCounts, Refusal, ShapeStats};
use crate::runtime::{Handle, Resources, lock};
use crate::{Device, Error, Graph, Result, Scope, Stream};

/// Which captures may share an executable.
///
/// Those that share always agree in topology, edge data, functions, block sizes, shared memory, launch attributes and
/// the kinds of their copies. Captures that are equal to the byte share for free. Others take turns, and each switch
/// is an update of the executable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Folding {
    /// None.
    Off,
    /// Those that also agree in grid sizes and copy extents.
    Exact,
    /// Grid sizes and copy extents may differ.
    #[default]
    Coarse,
}

impl fmt::Display for Folding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Off => "off",
            Self::Exact => "exact",
            Self::Coarse => "coarse",
        })
    }
}

impl FromStr for Folding {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = [Self::Off, Self::Exact, Self::Coarse].into_iter().find(|mode| mode.to_string() == name);
        known.ok_or_else(|| Error::argument("folding", format!("is {name:?}, but must be off, exact or coarse")))
    }
}

/// Folds graphs onto shared executables. Clones are the same registry, and its graphs may outlive it.
///
/// Graphs that share an executable never run at the same time, even on different streams.
#[derive(Clone)]
pub struct GraphRegistry {
    device: Device,
    /// Held from a switch to its launch, and because the driver's graph objects are not thread-safe.
    folder: Arc<Mutex<Folder<Device>>>,
}

impl GraphRegistry {
    /// An empty registry for graphs on `device`.
    pub fn new(device: &Device, folding: Folding) -> Self {
        Self { device: device.clone(), folder: Arc::new(Mutex::new(Folder::new(device.clone(), folding))) }
    }

    /// Like [`Stream::capture`]. `shape` labels the graph in the statistics, and has no bearing on folding.
    pub fn capture(
        &self,
        stream: &mut Stream,
        shape: impl fmt::Display,
        body: impl FnOnce(&mut Scope<'_>) -> Result<()>,
    ) -> Result<Graph> {
        if stream.device().place() != self.device.place() {
            return Err(Error::argument("stream", format!("is on {}, not on {}", stream.device(), self.device)));
        }
        let (graph, resources) = stream.record(body)?;
        self.add(graph, shape, resources)
    }

    /// Takes in a `CUgraph` that another library captured. The caller keeps it, and may destroy it once this returns.
    /// `owner` is dropped when the new graph is, and no replay is in flight.
    ///
    /// # Safety
    /// `graph` is a graph of this device's primary context that no other thread is using. The memory, modules and
    /// events that it names are valid while `owner` lives. During a replay, nothing else writes that memory, or reads
    /// what the graph writes, except in stream order.
    pub unsafe fn adopt(
        &self,
        graph: usize,
        shape: impl fmt::Display,
        owner: impl Send + Sync + 'static,
    ) -> Result<Graph> {
        if self.device.is_cpu() {
            return Err(Error::Unsupported("the CPU device has no graphs".to_owned()));
        }
        if graph == 0 {
            return Err(Error::argument("graph", "is null"));
        }
        // SAFETY: the caller vouches for the graph during this call, and the folder keeps only a clone of it.
        self.add(unsafe { RawGraph::lent(&self.device, Handle(graph)) }, shape, Resources::holding(Arc::new(owner)))
    }

    /// Its counters as they stand.
    pub fn stats(&self) -> GraphStats {
        lock(&self.folder).stats()
    }

    fn add(&self, graph: RawGraph, shape: impl fmt::Display, resources: Resources) -> Result<Graph> {
        let shape = shape.to_string();
        let member = lock(&self.folder).add(graph, &shape)?;
        Ok(Graph::new(Registered { registry: self.clone(), member }, resources))
    }
}

impl fmt::Debug for GraphRegistry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GraphRegistry(on {})", self.device)
    }
}

/// A graph's membership of a registry.
pub(crate) struct Registered {
    registry: GraphRegistry,
    member: Member,
}

impl Registered {
    pub fn device(&self) -> &Device {
        &self.registry.device
    }

    pub fn nodes(&self) -> NodeCounts {
        self.member.nodes
    }

    /// # Safety
    /// The stream is alive.
    pub unsafe fn prepare(&self, stream: Handle) -> Result<()> {
        // SAFETY: passed on from the caller. Nothing is launched.
        lock(&self.registry.folder).prepare(&self.member, &unsafe { Target::new(stream) })
    }

    /// # Safety
    /// The stream is alive, and the memory that the graph names is leased to it.
    pub unsafe fn launch(&self, stream: Handle) -> Result<()> {
        // SAFETY: passed on from the caller.
        lock(&self.registry.folder).launch(&self.member, &unsafe { Target::new(stream) })
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        lock(&self.registry.folder).remove(&self.member);
    }
}
