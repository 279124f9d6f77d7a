//! The end of a scope's work.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::driver::{Handle, Memory};
use super::lock;
use super::stream::Queue;
use crate::tensor::storage::{Lease, Storage};
use crate::{Device, Error, Rejection, Result};

pub(super) struct Event {
    device: Device,
    handle: Handle,
}

impl Event {
    pub fn new(device: &Device, timed: bool) -> Result<Self> {
        Ok(Self { handle: device.call(|driver| driver.create_event(timed))?, device: device.clone() })
    }

    pub fn record(&self, queue: &Queue) -> Result<()> {
        // SAFETY: both handles are alive.
        self.device.call(|driver| unsafe { driver.record(queue.handle, self.handle) })
    }

    pub fn has_happened(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        self.device.call(|driver| unsafe { driver.has_happened(self.handle) })
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        self.device.call(|driver| unsafe { driver.wait(self.handle) })
    }

    /// Holds back the queue's later work until this has happened.
    pub fn hold(&self, queue: &Queue) -> Result<()> {
        // SAFETY: both handles are alive.
        queue.device.call(|driver| unsafe { driver.stream_wait(queue.handle, self.handle) })
    }

    pub fn since(&self, start: &Self) -> Result<Duration> {
        // SAFETY: both handles are alive.
        self.device.call(|driver| unsafe { driver.elapsed(start.handle, self.handle) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours. The driver defers destroying one that is pending.
        unsafe { self.device.driver().destroy_event(self.handle) };
    }
}

/// What one scope needs until it settles. A stream uses its tickets again, so the steady state allocates nothing.
pub(super) struct Ticket {
    pub event: Event,
    /// Pinned: where the scope's own status arrives.
    pub report: Arc<Storage>,
    pub leases: Vec<Lease>,
    pub retained: Vec<Arc<dyn Send + Sync>>,
    /// Pinned memory for uploads, with the bytes that are taken.
    pub staging: Option<(Arc<Storage>, usize)>,
}

impl Ticket {
    pub fn take(queue: &Queue) -> Result<Self> {
        if let Some(ticket) = lock(&queue.tickets).pop() {
            return Ok(ticket);
        }
        if queue.settle_enqueued() {
            return Self::take(queue);
        }
        let event = Event::new(&queue.device, false)?;
        let report = Storage::zeroed(&queue.device, Memory::Pinned, size_of::<u64>())?;
        Ok(Self { event, report, leases: Vec::new(), retained: Vec::new(), staging: None })
    }

    /// Everything that must outlive the commands, for a graph that has recorded them.
    pub fn surrender(&mut self) -> Vec<Arc<dyn Send + Sync>> {
        let uploads = self.staging.take_if(|(_, taken)| *taken > 0);
        self.retained.drain(..).chain(uploads.map(|(storage, _)| storage as _)).collect()
    }

    pub fn has_uploads(&self) -> bool {
        self.staging.as_ref().is_some_and(|(_, taken)| *taken > 0)
    }

    /// Lets go of everything and returns the scope's status. `finished` is the result of waiting for its work.
    pub fn settle(mut self, queue: &Queue, finished: Result<()>) -> Result<()> {
        match finished {
            Ok(()) => {}
            // A lost device runs nothing more.
            Err(Error::DeviceLost(_)) => return finished,
            Err(_) => {
                // The work may still be running, so what it uses must never be freed.
                std::mem::forget(self);
                return finished;
            }
        }
        let report = std::ptr::with_exposed_provenance_mut::<u64>(self.report.address as usize);
        // SAFETY: the word is aligned host memory of this ticket's, and the device has finished with it.
        let word = unsafe { report.replace(0) };
        self.leases.clear();
        self.retained.clear();
        self.staging.iter_mut().for_each(|(_, taken)| *taken = 0);
        lock(&queue.tickets).push(self);
        Rejection::from_status(word).map_or(Ok(()), |rejection| Err(rejection.into()))
    }
}

/// Work in flight. It holds the tensors that the work uses until it settles: by [`Completion::wait`], or by being
/// dropped, which waits too but loses the result.
#[must_use = "dropping a completion waits for its work and discards any error"]
pub struct Completion {
    pub(super) queue: Arc<Queue>,
    pub(super) ticket: Option<Ticket>,
}

impl Completion {
    /// Whether [`Completion::wait`] would return at once.
    pub fn is_ready(&self) -> bool {
        self.ticket.as_ref().is_none_or(|ticket| ticket.event.has_happened().unwrap_or(true))
    }

    /// Waits for the work. Bad metadata that a kernel found comes back as [`Error::Rejected`].
    pub fn wait(mut self) -> Result<()> {
        self.settle()
    }

    fn settle(&mut self) -> Result<()> {
        let Some(ticket) = self.ticket.take() else { return Ok(()) };
        let finished = ticket.event.wait();
        ticket.settle(&self.queue, finished)
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        let _ = self.settle();
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Completion(on {})", self.queue.device)
    }
}
