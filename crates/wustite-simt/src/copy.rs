//! `cp.async`: copies from global to shared memory that land while the thread goes on.

pub use crate::raw::{copy_commit as commit, copy_wait as wait};
use crate::{Global, Shared, raw};

/// Starts to copy 16 bytes. Unless `live`, it writes zeros and does not read `from`.
#[inline(always)]
pub fn start<T, U>(to: Shared<T>, from: Global<U>, live: bool) {
    raw::copy_async(to.address(), from.address(), live);
}
