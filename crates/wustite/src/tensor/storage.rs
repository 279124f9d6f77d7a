//! Allocations, and the leases that keep work in flight apart from everything else.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use crate::runtime::{Memory, lock};
use crate::{Device, Error, Result};

/// One allocation. It is freed when its tensor and all its leases are gone.
pub(crate) struct Storage {
    pub device: Device,
    pub address: u64,
    pub bytes: usize,
    pub memory: Memory,
    /// Keeps memory alive that is not ours to free.
    foreign: Option<Box<dyn Send + Sync>>,
    holders: Mutex<Vec<(Holder, Access)>>,
    /// The scope that leased this last, with its access: a repeat use in that scope skips the lock.
    latest: AtomicU64,
}

impl Storage {
    pub fn zeroed(device: &Device, memory: Memory, bytes: usize) -> Result<Arc<Self>> {
        let address = device.call(|driver| driver.allocate_zeroed(memory, bytes.max(1)))?;
        Ok(Self::new(device, memory, address, bytes, None))
    }

    pub fn foreign(device: &Device, address: u64, bytes: usize, owner: Box<dyn Send + Sync>) -> Arc<Self> {
        Self::new(device, Memory::Device, address, bytes, Some(owner))
    }

    fn new(
        device: &Device,
        memory: Memory,
        address: u64,
        bytes: usize,
        foreign: Option<Box<dyn Send + Sync>>,
    ) -> Arc<Self> {
        let (holders, latest) = Default::default();
        Arc::new(Self { device: device.clone(), address, bytes, memory, foreign, holders, latest })
    }

    /// Whether `scope` is known to hold at least this access already.
    pub fn is_held_by(&self, scope: u64, access: Access) -> bool {
        let latest = self.latest.load(Ordering::Relaxed);
        latest >> 1 == scope && latest & 1 >= access as u64
    }

    pub fn note_held_by(&self, scope: u64, access: Access) {
        self.latest.store(scope << 1 | access as u64, Ordering::Relaxed);
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        if self.foreign.is_none() {
            // SAFETY: the allocation is ours, and work in flight would hold a reference to it.
            unsafe { self.device.driver().free(self.memory, self.address) };
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    Read = 0,
    Write = 1,
}

/// A stream, or one access by the host. A holder's own uses are in order, so they never conflict.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Holder(u64);

impl Holder {
    pub fn unique() -> Self {
        Self(unique_id())
    }
}

/// Never zero, and never repeated.
pub(crate) fn unique_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// The right to use an allocation. A lease that is leaked keeps it alive and locked, which is safe.
pub(crate) struct Lease {
    storage: Arc<Storage>,
    holder: Holder,
    access: Access,
}

impl Lease {
    pub fn take(argument: &'static str, storage: &Arc<Storage>, holder: Holder, access: Access) -> Result<Self> {
        let mut holders = lock(&storage.holders);
        if holders.iter().any(|&(other, held)| other != holder && held.max(access) == Access::Write) {
            return Err(Error::InFlight { argument });
        }
        holders.push((holder, access));
        Ok(Self { storage: storage.clone(), holder, access })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut holders = lock(&self.storage.holders);
        if let Some(index) = holders.iter().position(|&entry| entry == (self.holder, self.access)) {
            holders.swap_remove(index);
        }
    }
}
