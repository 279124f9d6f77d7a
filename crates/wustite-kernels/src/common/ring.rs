//! A ring of slots in shared memory: a pipeline's stages.
//!
//! Each thread keeps its own place in the ring, and all pass through the same slots in the same order.

use wustite_simt::mbarrier::Barrier;
use wustite_simt::{Element, Shared, Size, Tile};

/// Each slot's two barriers.
pub const BARRIER_BYTES: u32 = 16;

/// A place in a ring. Only the index and the parity change, so a constant layout takes no registers.
#[derive(Clone, Copy)]
pub struct Ring {
    start: u32,
    slot_bytes: u32,
    slots: u32,
    barriers: u32,
    index: u32,
    /// Whether it has gone round an odd number of times.
    parity: u32,
}

impl Ring {
    /// `slots` of `slot_bytes` each, from `start` bytes into shared memory.
    #[inline(always)]
    pub fn new(start: u32, slot_bytes: u32, slots: u32) -> Self {
        Self { start, slot_bytes, slots, barriers: 0, index: 0, parity: 0 }
    }

    /// Where the slots' barriers lie, if producers and consumers are different threads. Hopper only.
    #[inline(always)]
    pub fn with_barriers(self, barriers: u32) -> Self {
        Self { barriers, ..self }
    }

    /// Slot number `index`, in this lap.
    #[inline(always)]
    pub fn slot(&self, index: u32) -> Slot {
        let (start, barriers) = (self.start + index * self.slot_bytes, self.barriers + index * BARRIER_BYTES);
        Slot { index, start, barriers, parity: self.parity }
    }

    /// The slot that [`Self::take`] gives next.
    #[inline(always)]
    pub fn peek(&self) -> Slot {
        self.slot(self.index)
    }

    #[inline(always)]
    pub fn take(&mut self) -> Slot {
        let (slot, wraps) = (self.peek(), self.index + 1 == self.slots);
        (self.index, self.parity) = (if wraps { 0 } else { self.index + 1 }, self.parity ^ wraps as u32);
        slot
    }

    /// Passes over `count` slots. It divides, so their number should be a constant.
    #[inline(always)]
    pub fn skip(&mut self, count: u32) {
        let laps = wustite_simt::math::div(self.index + count, self.slots);
        (self.index, self.parity) = (self.index + count - laps * self.slots, self.parity ^ (laps % 2));
    }

    /// 0 and 1 in turn, with each slot that is taken.
    #[inline(always)]
    pub fn turn(&self) -> u32 {
        (self.parity * self.slots + self.index) % 2
    }

    /// The same slot, one lap on.
    #[inline(always)]
    pub fn next_lap(self) -> Self {
        Self { parity: self.parity ^ 1, ..self }
    }
}

/// One use of a ring's slot.
#[derive(Clone, Copy)]
pub struct Slot {
    pub index: u32,
    /// In bytes into shared memory.
    pub start: u32,
    barriers: u32,
    parity: u32,
}

impl Slot {
    #[inline(always)]
    pub fn bytes(self) -> Shared<u8> {
        Shared::at(self.start)
    }

    /// The tile `offset` bytes into the slot.
    #[inline(always)]
    pub fn tile<E: Element, R: Size, C: Size>(self, offset: u32) -> Tile<E, R, C> {
        Tile::at(self.start + offset)
    }

    /// Sets the arrivals that fill the slot, and those that empty it. One thread calls this, before a block barrier.
    ///
    /// Every thread that loads or stores in a slot arrives for itself. One lane could do so after a warp sync, but
    /// racecheck does not follow an order through two barriers.
    #[inline(always)]
    pub fn init(self, producers: u32, consumers: u32) {
        self.full().init(producers);
        self.empty().init(consumers);
    }

    #[inline(always)]
    pub fn full(self) -> Barrier {
        Barrier(Shared::at(self.barriers))
    }

    #[inline(always)]
    pub fn empty(self) -> Barrier {
        Barrier(self.full().0.offset(1))
    }

    #[inline(always)]
    pub fn wait_full(self) {
        self.full().wait(self.parity);
    }

    /// Passes at once in the first lap.
    #[inline(always)]
    pub fn wait_empty(self) {
        self.empty().wait(self.parity ^ 1);
    }

    /// [`Self::wait_empty`] for a thread that will copy by TMA over what consumers read with ordinary loads. Their
    /// arrival does not wait for those loads, and without the fence a copy can overtake one.
    #[inline(always)]
    pub fn wait_empty_for_tma(self) {
        self.wait_empty();
        wustite_simt::tma::fence_async_proxy();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn skipping_is_taking() {
        for (slots, before, count) in (0..5 * 7 * 12).map(|case| (case % 5 + 1, case / 5 % 7, case / 35)) {
            let (mut taken, mut skipped) = (Ring::new(1024, 2048, slots), Ring::new(1024, 2048, slots));
            (0..before + count).for_each(|_| _ = taken.take());
            skipped.skip(before);
            skipped.skip(count);
            let expected = (1024 + (before + count) % slots * 2048, (before + count) / slots % 2);
            assert_eq!([taken, skipped].map(|ring| (ring.peek().start, ring.parity)), [expected; 2]);
            assert_eq!(taken.turn(), (before + count) % 2);
        }
    }
}
