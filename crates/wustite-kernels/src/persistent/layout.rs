//! Shared memory: the epilogue's staging area, the rings of tokens, those of weights, the factors and the barriers.

use wustite_simt::{LINE_BYTES, Shared, Size, block};

use super::GROUP_ROWS;
use super::epilogue::{FACTOR_BYTES, staging_bytes};
use crate::common::ring::{BARRIER_BYTES, Ring};

/// In one ring.
pub const MAX_SLOTS: u32 = 16;
/// One lane of each frees a slot.
const WARPS_IN_GROUP: u32 = 4;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// Blocks in a cluster: 1 or 2.
    pub cluster: u32,
    /// 1 if the consumers share their tokens, and 2 if they split the depth.
    token_rings: u32,
    /// Each is one line of every token.
    pub token_slots: u32,
    pub weight_slots: u32,
    weight_slot_bytes: u32,
    // Where the later parts start.
    weights: u32,
    factors: u32,
    barriers: u32,
}

impl Layout {
    /// `slots` are those in a ring of tokens, and in one of weights.
    pub fn new(cluster: u32, splits_depth: bool, tokens: u32, weight_slot_bytes: u32, slots: [u32; 2]) -> Self {
        let (token_rings, [token_slots, weight_slots]) = (1 + splits_depth as u32, slots);
        let weights = staging_bytes(tokens) + token_rings * token_slots * tokens * LINE_BYTES;
        let factors = weights + 2 * weight_slots * weight_slot_bytes;
        let barriers = factors + FACTOR_BYTES;
        Self { cluster, token_rings, token_slots, weight_slots, weight_slot_bytes, weights, factors, barriers }
    }

    /// A slot of weights that are not packed.
    pub const PLAIN_SLOT_BYTES: u32 = GROUP_ROWS * LINE_BYTES;

    pub fn shared_bytes(&self) -> u32 {
        self.barriers + (2 * self.weight_slots + self.token_rings * self.token_slots) * BARRIER_BYTES
    }

    #[inline(always)]
    pub fn splits_depth(&self) -> bool {
        self.token_rings > 1
    }

    #[inline(always)]
    pub(super) fn factors(&self) -> Shared<f32> {
        Shared::at(self.factors)
    }

    #[inline(always)]
    pub(super) fn weight_ring(&self, consumer: u32) -> Ring {
        let before = consumer * self.weight_slots;
        Ring::new(self.weights + before * self.weight_slot_bytes, self.weight_slot_bytes, self.weight_slots)
            .with_barriers(self.barriers + before * BARRIER_BYTES)
    }

    #[inline(always)]
    pub(super) fn token_ring<T: Size>(&self, consumer: u32) -> Ring {
        let (before, slot_bytes) = (consumer * (self.token_rings - 1) * self.token_slots, T::VALUE * LINE_BYTES);
        Ring::new(staging_bytes(T::VALUE) + before * slot_bytes, slot_bytes, self.token_slots)
            .with_barriers(self.barriers + (2 * self.weight_slots + before) * BARRIER_BYTES)
    }

    /// Every thread calls this, before a block barrier. A second ring's barriers follow the first's.
    #[inline(always)]
    pub(super) fn init_barriers<T: Size>(&self) {
        let (index, warp) = (block::thread() % 32, block::thread() / 32);
        const { assert!(2 * MAX_SLOTS <= 32, "a lane sets up one slot") };
        if warp == 1 && index < 2 * self.weight_slots {
            self.weight_ring(0).slot(index).init(1, 32 * WARPS_IN_GROUP);
        }
        if warp == 2 && index < self.token_rings * self.token_slots {
            let readers = (3 - self.token_rings) * self.cluster;
            self.token_ring::<T>(0).slot(index).init(1, readers * WARPS_IN_GROUP);
        }
    }

    /// The grouped product's one ring of tokens, whose slots have `rows`.
    #[inline(always)]
    pub(super) fn gathered_ring(&self, rows: u32) -> Ring {
        Ring::new(staging_bytes(rows), rows * LINE_BYTES, self.token_slots)
            .with_barriers(self.barriers + 2 * self.weight_slots * BARRIER_BYTES)
    }

    /// [`Self::init_barriers`] for that ring, each of whose slots this many threads fill.
    #[inline(always)]
    pub(super) fn init_gathered_barriers(&self, gatherers: u32) {
        let (index, warp) = (block::thread() % 32, block::thread() / 32);
        if warp == 1 && index < 2 * self.weight_slots {
            self.weight_ring(0).slot(index).init(1, 32 * WARPS_IN_GROUP);
        }
        if warp == 2 && index < self.token_slots {
            self.gathered_ring(0).slot(index).init(gatherers, 2 * WARPS_IN_GROUP);
        }
    }
}
