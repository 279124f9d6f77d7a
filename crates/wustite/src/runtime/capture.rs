//! Recording commands as a CUDA Graph, and replaying them.

use std::fmt;
use std::sync::Arc;

use wustite_simt::Global;

use super::driver::Handle;
use super::scope::Mode;
use super::stream::Queue;
use super::{Scope, Stream};
use crate::graph::{Folding, GraphRegistry, NodeCounts, RawGraph, Registered};
use crate::tensor::storage::{Access, Storage};
use crate::{Device, Error, Result};

/// Commands recorded by [`Stream::capture`] or a [`GraphRegistry`]. It keeps the tensors and workspaces that they use
/// alive.
///
/// Addresses are fixed. Their contents, metadata included, may change between replays.
pub struct Graph(Arc<Recording>);

struct Recording {
    /// First, so that the driver's objects go before the memory that they name.
    registered: Registered,
    resources: Resources,
}

/// What a graph's commands use.
#[derive(Default)]
pub(crate) struct Resources {
    uses: Vec<(Arc<Storage>, Access)>,
    statuses: Vec<Global<u64>>,
    retained: Vec<Arc<dyn Send + Sync>>,
}

impl Resources {
    pub fn holding(owner: Arc<dyn Send + Sync>) -> Self {
        Self { retained: vec![owner], ..Self::default() }
    }
}

/// Ends a capture that an error or a panic cut short.
struct Capturing<'a>(&'a Queue);

impl Capturing<'_> {
    fn end(self) -> Result<Handle> {
        let queue = self.0;
        // SAFETY: the stream is alive and capturing. If the driver is not called, `Drop` ends the capture.
        queue.device.call(move |driver| unsafe {
            std::mem::forget(self);
            driver.end_capture(queue.handle)
        })
    }
}

impl Drop for Capturing<'_> {
    fn drop(&mut self) {
        let driver = self.0.device.driver();
        // SAFETY: the stream is alive and capturing, and nobody else sees the graph.
        let _ = unsafe { driver.end_capture(self.0.handle).map(|graph| driver.destroy_graph(graph)) };
    }
}

impl Stream {
    /// Records the work in `body` without running it, in a graph with an executable of its own. To share executables,
    /// capture through a [`GraphRegistry`]. The CPU device has no graphs.
    ///
    /// If `body` fails or panics, the capture ends and the stream can be used again.
    pub fn capture(&mut self, body: impl FnOnce(&mut Scope<'_>) -> Result<()>) -> Result<Graph> {
        GraphRegistry::new(self.device(), Folding::Off).capture(self, "", body)
    }

    pub(crate) fn record(&mut self, body: impl FnOnce(&mut Scope<'_>) -> Result<()>) -> Result<(RawGraph, Resources)> {
        let (queue, device) = (&self.0, self.device());
        let mut scope = Scope::begin(queue, Mode::Captured(Vec::new()))?;
        // SAFETY: the stream is alive, and `Capturing` ends the capture on every path.
        device.call(|driver| unsafe { driver.begin_capture(queue.handle) })?;
        let capturing = Capturing(queue);
        body(&mut scope)?;
        // SAFETY: the graph is new, and nobody else has it.
        let graph = unsafe { RawGraph::owned(device, capturing.end()?) };
        let mut resources = Resources::holding(Arc::new(device.clone()));
        resources.retained.append(&mut scope.ticket().surrender());
        resources.statuses.append(&mut scope.statuses);
        if let Mode::Captured(uses) = &mut scope.mode {
            resources.uses.append(uses);
        }
        Ok((graph, resources))
    }
}

impl Graph {
    pub(crate) fn new(registered: Registered, resources: Resources) -> Self {
        Self(Arc::new(Recording { registered, resources }))
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        self.0.registered.device()
    }

    /// Its nodes, as the driver lists them.
    pub fn nodes(&self) -> NodeCounts {
        self.0.registered.nodes()
    }

    /// The number of its nodes.
    pub fn node_count(&self) -> usize {
        self.nodes().total()
    }
}

impl Scope<'_> {
    /// Runs a graph's commands. If it shares an executable that holds another graph, it switches that first.
    pub fn replay(&mut self, graph: &Graph) -> Result<()> {
        self.admit_graph(graph)?;
        let Recording { registered, resources } = &*graph.0;
        resources.uses.iter().try_for_each(|(storage, access)| self.lease("graph", storage, *access))?;
        resources.statuses.iter().for_each(|&status| self.watch(status));
        // SAFETY: the stream is alive, the graph is retained, and everything that its nodes use is leased.
        unsafe { registered.launch(self.queue.handle) }
    }

    /// Does now the host's work that the next [`replay`](Self::replay) of `graph` would begin with: switching a
    /// shared executable, and uploading it. Call it while earlier work is still running, which it does not disturb.
    pub fn prepare(&mut self, graph: &Graph) -> Result<()> {
        self.admit_graph(graph)?;
        // SAFETY: the stream is alive.
        unsafe { graph.0.registered.prepare(self.queue.handle) }
    }

    fn admit_graph(&mut self, graph: &Graph) -> Result<()> {
        if graph.device().place() != self.device().place() {
            return Err(Error::argument("graph", format!("is on {}, not on {}", graph.device(), self.device())));
        }
        if self.is_capturing() {
            return Err(Error::Unsupported("replaying a graph inside a capture".to_owned()));
        }
        self.retain(graph.0.clone());
        Ok(())
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph({} nodes on {})", self.node_count(), self.device())
    }
}
