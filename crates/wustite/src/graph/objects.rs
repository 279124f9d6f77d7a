//! The driver's graphs and executables, destroyed on drop.

use super::Refusal;
use super::folder::Driver;
use super::signature::Node;
use crate::runtime::Handle;
use crate::{Device, Error, Result};

pub(crate) struct RawGraph {
    device: Device,
    handle: Handle,
    owned: bool,
}

impl RawGraph {
    /// # Safety
    /// `handle` is a graph of `device` that nobody else uses.
    pub unsafe fn owned(device: &Device, handle: Handle) -> Self {
        Self { device: device.clone(), handle, owned: true }
    }

    /// # Safety
    /// `handle` is a graph of `device` that nobody else uses or destroys while this value lives.
    pub unsafe fn lent(device: &Device, handle: Handle) -> Self {
        Self { device: device.clone(), handle, owned: false }
    }
}

impl Drop for RawGraph {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: the graph is ours. Executables do not depend on the graph that they came from.
            unsafe { self.device.driver().destroy_graph(self.handle) };
        }
    }
}

pub(super) struct Executable {
    device: Device,
    handle: Handle,
}

impl Drop for Executable {
    fn drop(&mut self) {
        // SAFETY: the executable is ours. The driver defers destroying one that is in flight.
        unsafe { self.device.driver().destroy_executable(self.handle) };
    }
}

/// A stream that is alive, on which the graph at hand may run.
pub(super) struct Target(Handle);

impl Target {
    /// # Safety
    /// The stream is alive. If the value is used for a launch, the memory that the graph names is ready for it.
    pub unsafe fn new(stream: Handle) -> Self {
        Self(stream)
    }
}

impl Driver for Device {
    type Graph = RawGraph;
    type Executable = Executable;
    type Stream = Target;
    type Error = Error;

    fn nodes(&self, graph: &RawGraph, describe: bool) -> Result<Vec<Node>> {
        // SAFETY: the graph is alive.
        self.call(|driver| unsafe { driver.nodes(graph.handle, describe) })
    }

    fn keep(&self, graph: RawGraph) -> Result<RawGraph> {
        if graph.owned {
            return Ok(graph);
        }
        // SAFETY: the graph is alive, and the clone is new.
        self.call(|driver| unsafe { Ok(RawGraph::owned(self, driver.clone_graph(graph.handle)?)) })
    }

    fn instantiate(&self, graph: &RawGraph) -> Result<Executable> {
        // SAFETY: the graph is alive.
        let handle = self.call(|driver| unsafe { driver.instantiate(graph.handle) })?;
        Ok(Executable { device: self.clone(), handle })
    }

    fn update(&self, executable: &mut Executable, graph: &RawGraph) -> Result<Option<Refusal>> {
        // SAFETY: both are alive.
        self.call(|driver| unsafe { driver.update(executable.handle, graph.handle) })
    }

    fn upload(&self, executable: &Executable, stream: &Target) -> Result<()> {
        // SAFETY: both are alive.
        self.call(|driver| unsafe { driver.upload(stream.0, executable.handle) })
    }

    fn launch(&self, executable: &Executable, stream: &Target) -> Result<()> {
        // SAFETY: both are alive, and whoever made the target vouches for the memory.
        self.call(|driver| unsafe { driver.launch_graph(stream.0, executable.handle) })
    }
}
