//! `cp.async`: copies from global to shared memory that land while the thread goes on.

pub use crate::raw::{copy_commit as commit, copy_wait as wait};
use crate::{Global, Shared, raw};

/// Starts to copy 16 bytes. Unless `live`, it writes zeros and does not read `from`.
#[inline(always)]
pub fn start<T, U>(to: Shared<T>, from: Global<U>, live: bool) {
    raw::copy_async(to.address(), from.address(), live);
}

/// [`start`] for data that is read once, which Hopper's L2 then gives up first.
#[inline(always)]
pub fn start_streaming<T, U>(to: Shared<T>, from: Global<U>) {
    raw::copy_async_streaming(to.address(), from.address());
}
