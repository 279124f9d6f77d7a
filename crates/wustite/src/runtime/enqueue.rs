//! Issuing work the way another library's engine does: in stream order, with no completion.

use std::sync::atomic::{AtomicU64, Ordering};

use super::scope::Mode;
use super::stream::Queue;
use super::{Scope, Stream, lock};
use crate::{Rejection, Result};

impl Stream {
    /// Issues the work in `body` with no completion, event or lease, as a bare kernel launch would. It never waits.
    ///
    /// This is the cheapest way in, and the only one while another library is capturing the stream. That library's
    /// graph then keeps the tensors and workspaces that `body` used alive.
    ///
    /// Bad metadata that a kernel finds is kept for [`Stream::take_rejection`] and [`Stream::synchronize`].
    ///
    /// # Safety
    /// The caller does what leases would have done. Until the work has finished, or the last replay of a graph that
    /// recorded it:
    /// - the host leaves the tensors that it uses alone, and other streams use them and its plans only in an order
    ///   that the caller has arranged;
    /// - a clone of the device, and every tensor from [`Tensor::from_raw`](crate::Tensor::from_raw), stays alive.
    ///   Other tensors and plans may be dropped, as the driver waits for the device before it frees them.
    pub unsafe fn enqueue<T>(&mut self, body: impl FnOnce(&mut Scope<'_>) -> Result<T>) -> Result<T> {
        let mut scope = Scope::begin(&self.0, Mode::Enqueued)?;
        let value = body(&mut scope)?;
        scope.hand_over().map(|()| value)
    }

    /// A rejection that enqueued work has reported since the last was taken. Of several, one is kept.
    ///
    /// It waits for the stream only if there is one: the kernel that found it may still be reporting, and what came
    /// later would be taken for another step's.
    pub fn take_rejection(&self) -> Option<Rejection> {
        // SAFETY: the word is aligned host memory that lives as long as the stream. The device stores it whole.
        let report =
            unsafe { AtomicU64::from_ptr(std::ptr::with_exposed_provenance_mut(self.0.report.address as usize)) };
        if report.load(Ordering::Relaxed) == 0 {
            return None;
        }
        // SAFETY: the stream is alive. One that is capturing cannot be waited for, and a lost device is reported later.
        let _ = self.device().call(|driver| unsafe {
            driver.capturing(self.0.handle)?.map_or_else(|| driver.synchronize(self.0.handle), |_| Ok(()))
        });
        Rejection::from_status(report.swap(0, Ordering::Relaxed))
    }

    /// Waits for everything on the stream, and returns [`Stream::take_rejection`] as an error.
    pub fn synchronize(&mut self) -> Result<()> {
        // SAFETY: the stream is alive.
        self.device().call(|driver| unsafe { driver.synchronize(self.0.handle) })?;
        while self.0.settle_enqueued() {}
        self.take_rejection().map_or(Ok(()), |rejection| Err(rejection.into()))
    }
}

impl Queue {
    /// Settles the oldest enqueued ticket, if its work has finished.
    pub(super) fn settle_enqueued(&self) -> bool {
        let oldest = lock(&self.enqueued).pop_front_if(|ticket| ticket.event.has_happened() == Ok(true));
        oldest.is_some_and(|ticket| ticket.settle(self, Ok(())).is_ok())
    }
}

impl Scope<'_> {
    /// Ends an enqueued scope. What must outlive its commands goes to the graph that is recording them, or waits
    /// with the stream. The scope keeps its ticket if this fails.
    pub(super) fn hand_over(&mut self) -> Result<()> {
        self.publish()?;
        let (queue, ticket) = (self.queue, self.ticket());
        if !ticket.retained.is_empty() || ticket.has_uploads() {
            // SAFETY: the stream is alive.
            if let Some(graph) = queue.device.call(|driver| unsafe { driver.capturing(queue.handle) })? {
                // SAFETY: the graph lives at least until the capture ends.
                queue.device.call(|driver| unsafe { driver.attach(graph, Box::new(ticket.surrender())) })?;
            } else if ticket.has_uploads() {
                ticket.event.record(queue)?;
                lock(&queue.enqueued).extend(self.ticket.take());
            }
        }
        self.ticket.take().map_or(Ok(()), |ticket| ticket.settle(queue, Ok(())))
    }
}
