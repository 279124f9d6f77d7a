//! Emulated global memory: host allocations that are registered for kernels to use.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::fault;

static ALLOCATIONS: Mutex<BTreeMap<u64, u64>> = Mutex::new(BTreeMap::new());

fn allocations() -> MutexGuard<'static, BTreeMap<u64, u64>> {
    ALLOCATIONS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps an allocation open to emulated kernels until it is dropped.
#[derive(Debug)]
pub struct Registration(u64);

/// Opens `bytes` bytes at `start` to emulated kernels.
///
/// # Safety
/// They stay valid for reads and writes until the registration is dropped.
pub unsafe fn register(start: *mut u8, bytes: usize) -> Registration {
    let start = start.expose_provenance() as u64;
    allocations().insert(start, start + bytes as u64);
    Registration(start)
}

impl Drop for Registration {
    fn drop(&mut self) {
        allocations().remove(&self.0);
    }
}

/// One block's window on global memory. It remembers the allocations that it has met, to stay off the lock.
#[derive(Default)]
pub struct GlobalMemory(Vec<Range<u64>>);

impl GlobalMemory {
    pub fn bytes(&mut self, address: u64, len: usize) -> &mut [u8] {
        if !address.is_multiple_of(len as u64) {
            fault(format!("misaligned global access of {len} bytes at {address:#x}"));
        }
        let holds = |range: &Range<u64>| range.start <= address && address.saturating_add(len as u64) <= range.end;
        if !self.0.iter().any(holds) {
            let nearest = allocations().range(..=address).next_back().map(|(&start, &end)| start..end);
            match nearest.filter(holds) {
                Some(range) => self.0.push(range),
                None => fault(format!("out-of-bounds global access of {len} bytes at {address:#x}")),
            }
        }
        // SAFETY: the range is registered, and the launcher vouches that only this kernel uses it now.
        unsafe { std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(address as usize), len) }
    }
}
