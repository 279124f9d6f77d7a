//! `mbarrier` and TMA.

use std::collections::BTreeMap;

use crate::LINE_BYTES;
use crate::emulator::fault;
use crate::emulator::shared::{Transfer, swizzle};
use crate::emulator::state::{Block, wait_until, with_block};
use crate::tma::{MapLayout, TensorMap};

pub type Mbarriers = BTreeMap<u32, Mbarrier>;

#[derive(Default)]
pub struct Mbarrier {
    arrivals: u32,
    arrived: u32,
    bytes_due: i64,
    parity: u32,
    /// Copies of the current phase.
    open: Vec<Transfer>,
    /// Copies of ended phases, which land when a thread waits.
    ended: Vec<Transfer>,
}

fn find(block: &mut Block, address: u32) -> &mut Mbarrier {
    block.mbarriers.get_mut(&address).unwrap_or_else(|| fault(format!("no mbarrier at shared address {address}")))
}

fn update(address: u32, change: impl FnOnce(&mut Mbarrier)) {
    with_block(|block| {
        block.progress += 1;
        let barrier = find(block, address);
        change(barrier);
        if barrier.arrived > barrier.arrivals {
            fault(format!("mismatched mbarrier at {address}: more than {} arrivals", barrier.arrivals));
        }
        if barrier.arrived == barrier.arrivals && barrier.bytes_due == 0 {
            (barrier.arrived, barrier.parity) = (0, barrier.parity ^ 1);
            barrier.ended.append(&mut barrier.open);
        }
    });
}

pub fn mbarrier_init(address: u32, arrivals: u32) {
    with_block(|block| {
        block.shared.write(block.current, address, &[0; 8]);
        block.mbarriers.insert(address, Mbarrier { arrivals, ..Mbarrier::default() });
    });
}

pub fn mbarrier_arrive(address: u32, arrivals: u32) {
    update(address, |barrier| barrier.arrived += arrivals);
}

pub fn mbarrier_expect(address: u32, bytes: u32) {
    update(address, |barrier| barrier.bytes_due += bytes as i64);
}

pub fn mbarrier_arrive_after_copies(address: u32) {
    let copies = with_block(|block| std::mem::take(&mut block.thread().open_copies));
    update(address, |barrier| {
        barrier.open.extend(copies);
        barrier.arrived += 1;
    });
}

pub fn mbarrier_wait(address: u32, parity: u32) {
    wait_until("mbarrier", |block| {
        let barrier = find(block, address);
        let landed = (barrier.parity != parity).then(|| std::mem::take(&mut barrier.ended))?;
        block.shared.land(landed);
        Some(())
    });
}

/// The emulator's own encoding of a tensor map, under the driver's rules.
pub fn encode_tensor_map(layout: &MapLayout) -> Option<TensorMap> {
    let valid = layout.address.is_multiple_of(16)
        && layout.strides.iter().all(|stride| stride.is_multiple_of(16) && *stride < 1 << 40)
        && layout.sizes.iter().all(|size| (1..=1 << 32).contains(size))
        && layout.box_sizes.iter().all(|size| (1..=256).contains(size))
        && layout.box_sizes[0] == LINE_BYTES;
    let mut map = TensorMap::default();
    // SAFETY: a layout is smaller than a map, no more aligned, and has no padding.
    unsafe { map.0.as_mut_ptr().cast::<MapLayout>().write(*layout) };
    valid.then_some(map)
}

pub fn tma_prefetch_map(_map: u64) {}

/// The chunks of a box, row by row.
pub(super) fn read_box(map: u64, corner: [u32; 4]) -> Vec<[u8; 16]> {
    // SAFETY: a `MapRef` points to a live map, and every bit pattern is a valid layout.
    let layout = unsafe { *std::ptr::with_exposed_provenance::<MapLayout>(map as usize) };
    let [_, y, z, w] = layout.box_sizes;
    with_block(|block| {
        let read = |chunk: u32| {
            let row = chunk / 8;
            let inside = [chunk % 8 * 16, row % y, row / y % z, row / y / z];
            let at: [u64; 4] = std::array::from_fn(|i| corner[i] as u64 + inside[i] as u64);
            let offset = || at[0] + (0..3).map(|i| at[i + 1] * layout.strides[i]).sum::<u64>();
            let inside = (0..4).all(|i| at[i] < layout.sizes[i]);
            if inside { read_for_tma(block, layout.address + offset()) } else { [0; 16] }
        };
        (0..8 * y * z * w).map(read).collect()
    })
}

pub(super) fn write_box(to: u32, chunks: &[[u8; 16]], barrier: u32) {
    if !to.is_multiple_of(1024) {
        fault(format!("misaligned TMA destination {to}"));
    }
    let places = (to..).step_by(16).map(swizzle).zip(chunks);
    count_on(
        barrier,
        with_block(|block| places.map(|(to, &data)| block.shared.start_by_tma(block.current, to, data)).collect()),
    );
}

pub fn tma_load(to: u32, map: u64, corner: [u32; 4], barrier: u32) {
    write_box(to, &read_box(map, corner), barrier);
}

pub fn tma_load_bytes(to: u32, from: u64, bytes: u32, barrier: u32, _streaming: bool) {
    if bytes == 0 || !bytes.is_multiple_of(16) {
        fault(format!("a bulk copy of {bytes} bytes"));
    }
    let transfers = with_block(|block| {
        let start = |offset: u32| {
            let data = read_for_tma(block, from + u64::from(offset));
            block.shared.start_by_tma(block.current, to + offset, data)
        };
        (0..bytes).step_by(16).map(start).collect()
    });
    count_on(barrier, transfers);
}

fn read_for_tma(block: &mut Block, address: u64) -> [u8; 16] {
    block.global.expect_not_stored(address);
    block.read_global(address, 16).try_into().expect("that many were read")
}

fn count_on(barrier: u32, transfers: Vec<Transfer>) {
    update(barrier, |barrier| {
        barrier.bytes_due -= 16 * transfers.len() as i64;
        barrier.open.extend(transfers);
    });
}

pub use tma_load as tma_load_streaming;

/// Orders this thread's ordinary stores to shared memory before later reads by `wgmma`, and the block's ordinary loads
/// so far before this thread's copies by TMA. A copy needs no fence before it is read, since its bytes are in shared
/// memory once its wait is over.
pub fn fence_async_proxy() {
    with_block(|block| block.shared.fence(block.current));
}
