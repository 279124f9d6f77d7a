//! Recording commands as a CUDA Graph, and replaying them.

use std::fmt;
use std::sync::{Arc, Mutex};

use wustite_simt::Global;

use super::driver::Handle;
use super::stream::Queue;
use super::{Scope, Stream, lock};
use crate::tensor::storage::{Access, Storage};
use crate::{Device, Error, Result};

/// Commands recorded by [`Stream::capture`]. It keeps the tensors and workspaces that they use alive.
///
/// Addresses are fixed. Their contents, metadata included, may change between replays.
pub struct Graph(Arc<Recording>);

struct Recording {
    device: Device,
    graph: Handle,
    /// Locked around each launch, as the driver's graph objects are not thread-safe.
    executable: Option<Mutex<Handle>>,
    nodes: usize,
    uses: Vec<(Arc<Storage>, Access)>,
    statuses: Vec<Global<u64>>,
    retained: Vec<Arc<dyn Send + Sync>>,
}

/// Ends a capture that an error or a panic cut short.
struct Capturing<'a>(&'a Queue);

impl Capturing<'_> {
    fn end(self) -> Result<Handle> {
        let queue = std::mem::ManuallyDrop::new(self).0;
        // SAFETY: the stream is alive and capturing.
        queue.device.call(|driver| unsafe { driver.end_capture(queue.handle) })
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
    /// Records the work in `body` without running it. The CPU device has no graphs.
    pub fn capture(&mut self, body: impl FnOnce(&mut Scope<'_>) -> Result<()>) -> Result<Graph> {
        let (queue, device) = (&self.0, self.device());
        let mut scope = Scope::begin(queue, true)?;
        // SAFETY: the stream is alive, and `Capturing` ends the capture on every path.
        device.call(|driver| unsafe { driver.begin_capture(queue.handle) })?;
        let capturing = Capturing(queue);
        body(&mut scope)?;
        let mut recording = Recording {
            device: device.clone(),
            graph: capturing.end()?,
            executable: None,
            nodes: 0,
            uses: scope.captured.replace(Vec::new()).unwrap_or_default(),
            statuses: std::mem::take(&mut scope.statuses),
            retained: std::mem::take(&mut scope.ticket().retained),
        };
        let uploads = scope.ticket().staging.take_if(|(_, taken)| *taken > 0);
        recording.retained.extend(uploads.map(|(storage, _)| storage as _));
        // SAFETY: the recording owns the graph.
        unsafe {
            recording.nodes = device.call(|driver| driver.node_count(recording.graph))?;
            recording.executable = Some(Mutex::new(device.call(|driver| driver.instantiate(recording.graph))?));
        }
        Ok(Graph(Arc::new(recording)))
    }
}

impl Graph {
    /// The number of nodes, as the driver counts them.
    pub fn node_count(&self) -> usize {
        self.0.nodes
    }
}

impl Scope<'_> {
    /// Runs a graph's commands.
    pub fn replay(&mut self, graph: &Graph) -> Result<()> {
        let recording = &graph.0;
        self.expect_device(&recording.device)?;
        if self.is_capturing() {
            return Err(Error::Unsupported("replaying a graph inside a capture".to_owned()));
        }
        recording.uses.iter().try_for_each(|(storage, access)| self.lease("graph", storage, *access))?;
        recording.statuses.iter().for_each(|&status| self.watch(status));
        self.retain(recording.clone());
        let executable = lock(recording.executable.as_ref().expect("a graph has been instantiated"));
        // SAFETY: the executable is retained, and everything that its nodes use is leased.
        recording.device.call(|driver| unsafe { driver.launch_graph(self.queue.handle, *executable) })
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        // SAFETY: both are ours, and a replay in flight would have retained them.
        unsafe {
            self.executable.iter().for_each(|executable| self.device.driver().destroy_executable(*lock(executable)));
            self.device.driver().destroy_graph(self.graph);
        }
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph({} nodes on {})", self.0.nodes, self.0.device)
    }
}
