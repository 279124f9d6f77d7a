//! A warp's share of the steps, and the ring that it copies them through.

use core::ops::Range;

use wustite_simt::math::div;
use wustite_simt::{Shared, block, copy, keep_rolled, warp};

use super::{LEAST_STAGES, RINGS_START, WARPS};
use crate::common::ring::Ring;

pub struct Stream {
    steps: Range<u32>,
    ring: Ring,
    stages: u32,
}

impl Stream {
    #[inline(always)]
    pub fn new(steps: Range<u32>, stages: u32, stage_bytes: u32) -> Self {
        Self::in_ring(steps, block::warp(), stages, stage_bytes)
    }

    /// Share number `share` of `shares`.
    #[inline(always)]
    pub fn share(steps: u32, share: u32, shares: u32, stages: u32, stage_bytes: u32) -> Self {
        Self::new(div(steps * share, shares)..div(steps * (share + 1), shares), stages, stage_bytes)
    }

    /// Number 0 or 1 of a block's only two that have steps, and so all the room.
    #[inline(always)]
    pub fn deep(steps: Range<u32>, number: u32, stages: u32, stage_bytes: u32) -> Self {
        Self::in_ring(steps, number, WARPS / 2 * stages, stage_bytes)
    }

    #[inline(always)]
    fn in_ring(steps: Range<u32>, ring: u32, stages: u32, stage_bytes: u32) -> Self {
        Self { steps, ring: Ring::new(RINGS_START + ring * stages * stage_bytes, stage_bytes, stages), stages }
    }

    /// Calls `start` for the steps that first fill the ring. With `commits`, each is then complete.
    #[inline(always)]
    pub fn prime(&self, commits: bool, start: impl Fn(u32, Shared<u8>)) {
        for stage in 0..self.stages {
            keep_rolled();
            if self.steps.start + stage < self.steps.end {
                start(self.steps.start + stage, self.ring.slot(stage).bytes());
            }
            if commits {
                copy::commit();
            }
        }
    }

    /// Calls `visit` with each step once it has landed, and `start` to fill its stage again.
    #[inline(always)]
    pub fn for_each(mut self, start: impl Fn(u32, Shared<u8>), mut visit: impl FnMut(u32, Shared<u8>)) {
        for step in self.steps.clone() {
            keep_rolled();
            let stage = self.ring.take().bytes();
            // The instruction takes a constant, and to wait for more stages than one is safe.
            match self.stages {
                ..4 => copy::wait::<{ LEAST_STAGES - 1 }>(),
                4..16 => copy::wait::<3>(),
                16.. => copy::wait::<15>(),
            }
            warp::sync();
            visit(step, stage);
            warp::sync();
            if step + self.stages < self.steps.end {
                start(step + self.stages, stage);
            }
            copy::commit();
        }
    }
}
