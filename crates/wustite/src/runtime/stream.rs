//! Queues of work.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use wustite_kernels::runtime::{PublishParams, publish_status};

use super::completion::{Event, Ticket};
use super::driver::{Handle, Memory};
use super::scope::Mode;
use super::{Completion, Function, Scope, lock};
use crate::tensor::storage::{Holder, Storage};
use crate::{Device, Error, Result};

/// A queue of work on one device, done in order. Work is issued inside a [`Scope`].
pub struct Stream(pub(super) Arc<Queue>);

/// The part of a stream that its completions keep alive.
pub(super) struct Queue {
    pub device: Device,
    pub handle: Handle,
    owns_handle: bool,
    pub holder: Holder,
    /// The word in which kernels report bad metadata.
    pub status: Arc<Storage>,
    pub publish: Option<Function<PublishParams>>,
    /// Those of settled scopes, to use again.
    pub tickets: Mutex<Vec<Ticket>>,
    /// Those of enqueued scopes whose uploads may still be in flight, oldest first.
    pub enqueued: Mutex<VecDeque<Ticket>>,
    /// Pinned: where the status of enqueued scopes arrives.
    pub report: Arc<Storage>,
}

impl Stream {
    /// A new stream, which does not wait for the default one.
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_handle(device, None)
    }

    /// Issues work on a stream that another library owns. `handle` is its `CUstream`: 0 and 1 are the legacy
    /// default stream, and 2 is the calling thread's own.
    ///
    /// # Safety
    /// The stream belongs to `device`'s primary context, and outlives this value and its completions. With the
    /// per-thread stream, this value is used on one thread only.
    pub unsafe fn from_raw(device: &Device, handle: usize) -> Result<Self> {
        if device.is_cpu() {
            return Err(Error::argument("device", "is the CPU, which has no foreign streams"));
        }
        Self::with_handle(device, Some(Handle(handle)))
    }

    fn with_handle(device: &Device, foreign: Option<Handle>) -> Result<Self> {
        let status = Storage::zeroed(device, Memory::Device, size_of::<u64>())?;
        let report = Storage::zeroed(device, Memory::Pinned, size_of::<u64>())?;
        let publish = if device.is_cpu() { None } else { Some(device.function(&publish_status, 0)?) };
        let handle = foreign.map_or_else(|| device.call(|driver| driver.create_stream()), Ok)?;
        let (device, owns_handle, holder) = (device.clone(), foreign.is_none(), Holder::unique());
        let (tickets, enqueued) = Default::default();
        Ok(Self(Arc::new(Queue { device, handle, owns_handle, holder, status, publish, tickets, enqueued, report })))
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Its `CUstream`.
    pub fn as_raw(&self) -> usize {
        self.0.handle.0
    }

    /// Issues the work in `body`, and waits for it.
    ///
    /// If `body` fails or panics, what it had issued still finishes before this returns.
    pub fn scope<T>(&mut self, body: impl FnOnce(&mut Scope<'_>) -> Result<T>) -> Result<T> {
        let mut value = None;
        self.submit(|scope| body(scope).map(|result| value = Some(result)))?.wait()?;
        Ok(value.expect("the body ran"))
    }

    /// Issues the work in `body`, and returns without waiting. The completion keeps what the work uses alive.
    pub fn submit(&mut self, body: impl FnOnce(&mut Scope<'_>) -> Result<()>) -> Result<Completion> {
        let mut scope = Scope::begin(&self.0, Mode::Submitted)?;
        body(&mut scope)?;
        scope.finish()
    }

    /// Holds back this stream's later work until all that `other` has been given so far is done. The host does not
    /// wait.
    ///
    /// It orders the use of memory that came in through [`View::from_raw`](crate::View::from_raw). A tensor stays
    /// with its stream until the completion settles, whatever the order.
    pub fn wait_for(&mut self, other: &Stream) -> Result<()> {
        if other.device().place() != self.device().place() {
            return Err(Error::argument("other", format!("is on {}, not on {}", other.device(), self.device())));
        }
        // The driver waits for the record made here, whatever the event is used for next.
        let ticket = Ticket::take(&self.0)?;
        let ordered = ticket.event.record(&other.0).and_then(|()| ticket.event.hold(&self.0));
        ticket.settle(&self.0, Ok(())).and(ordered)
    }

    /// Runs `body` like [`Stream::scope`], and returns the device's time from its first command to its last.
    pub fn time(&mut self, body: impl FnOnce(&mut Scope<'_>) -> Result<()>) -> Result<Duration> {
        let (start, end) = (Event::new(self.device(), true)?, Event::new(self.device(), true)?);
        self.scope(|scope| {
            start.record(scope.queue)?;
            body(scope)?;
            end.record(scope.queue)
        })?;
        end.since(&start)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let enqueued = std::mem::take(&mut *lock(&self.enqueued));
        for ticket in enqueued {
            let finished = ticket.event.wait();
            let _ = ticket.settle(self, finished);
        }
        if self.owns_handle {
            // SAFETY: the stream is ours, and no scope or completion is left to use it.
            unsafe { self.device.driver().destroy_stream(self.handle) };
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({:#x} on {})", self.as_raw(), self.device())
    }
}
