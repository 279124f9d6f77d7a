//! Threads of one block. A whole warp must reach each barrier together.

use crate::raw;
pub use crate::raw::{barrier_arrive, barrier_meet, barrier_sync, sync_threads as sync, thread_index as thread};

/// This thread's warp. It goes through a shuffle, so that the compiler knows it to be the same across the warp.
#[inline(always)]
pub fn warp() -> u32 {
    raw::shuffle(thread() / 32, 0)
}
