//! Loads, stores, atomics and `cp.async`.

use super::math::multiply_add_pairs;
use crate::HalfFormat;
use crate::emulator::state::{wait_until, with_block};

/// A lane may read a word again because another lane of its warp was too early. Beyond that, it is spinning.
const IDLE_POLLS: u32 = 2;

fn to_words(bytes: &[u8]) -> [u32; 4] {
    let mut padded = [0; 16];
    padded[..bytes.len()].copy_from_slice(bytes);
    let bits = u128::from_le_bytes(padded);
    std::array::from_fn(|i| (bits >> (32 * i)) as u32)
}

fn to_bytes(words: [u32; 4]) -> [u8; 16] {
    std::array::from_fn(|i| words[i / 4].to_le_bytes()[i % 4])
}

pub fn shared_base() -> u32 {
    0
}

/// The same value, hidden from the optimiser, so that what is computed from it is not hoisted into registers.
pub fn opaque(value: u32) -> u32 {
    value
}

pub fn load_global(address: u64, bytes: usize) -> [u32; 4] {
    with_block(|block| to_words(block.read_global(address, bytes)))
}

pub use load_global as load_global_l2;

pub fn store_global(address: u64, bytes: usize, bits: [u32; 4]) {
    with_block(|block| block.write_global(address, &to_bytes(bits)[..bytes]));
}

pub fn load_shared(address: u32, bytes: usize) -> [u32; 4] {
    with_block(|block| to_words(block.shared.read(address, bytes)))
}

pub fn store_shared(address: u32, bytes: usize, bits: [u32; 4]) {
    with_block(|block| block.shared.write(block.current, address, &to_bytes(bits)[..bytes]));
}

pub fn assume_constant(address: u64) {
    if address != 0 {
        with_block(|block| block.global.assume_constant(address));
    }
}

pub fn prefetch(address: u64) {
    with_block(|block| _ = block.global.read(address, 1));
}

pub fn prefetch_span(address: u64, bytes: u32) {
    for end in [address, address + bytes as u64 - 16] {
        with_block(|block| _ = block.global.read(end, 16));
    }
}

/// A thread that keeps reading one word while nothing is stored waits for a store, and lets other blocks run.
pub fn load_global_relaxed(address: u64, bytes: usize) -> [u32; 4] {
    let (stores, spins) = with_block(|block| {
        let stores = block.global.stores;
        let poll = &mut block.thread().poll;
        if poll.stores != Some(stores) {
            (poll.stores, poll.address, poll.repeats) = (Some(stores), address, 0);
        } else if poll.address == address {
            poll.repeats += 1;
        }
        (stores, poll.repeats > IDLE_POLLS)
    });
    if spins {
        wait_until("a poll of global memory", |block| (block.global.stores != stores).then_some(()));
    }
    load_global(address, bytes)
}

pub use store_global as store_global_relaxed;

pub fn load_global_hint(address: u64, bytes: usize) -> [u32; 4] {
    with_block(|block| to_words(block.global.read(address, bytes)))
}

pub fn global_raise_for_tma(address: u64) {
    store_global(address, 4, [1; 4]);
}

pub fn global_acquire_for_tma(_address: u64) {}

/// All but the holder of the last ticket are delayed, so that it finds the others' work undone.
pub fn global_take_ticket(address: u64, last: u32) -> u32 {
    let [old, ..] = load_global(address, 4);
    store_global(address, 4, [if old >= last { 0 } else { old + 1 }; 4]);
    if old < last {
        let ended = with_block(|block| {
            (block.progress, block.global.delayed) = (block.progress + 1, block.global.delayed + 1);
            block.global.delays_ended
        });
        wait_until("a ticket", |block| (block.global.delays_ended != ended).then_some(()));
    }
    old
}

pub fn global_max(address: u64, value: u64) {
    let [low, high, ..] = load_global(address, 8);
    let new = value.max(low as u64 | (high as u64) << 32);
    store_global(address, 8, [new as u32, (new >> 32) as u32, 0, 0]);
}

pub fn global_add_pairs(format: HalfFormat, address: u64, pairs: [u32; 4]) {
    let (old, ones) = (load_global(address, 16), super::pack(format, 1.0, 1.0));
    store_global(address, 16, std::array::from_fn(|i| multiply_add_pairs(format, old[i], ones, pairs[i])));
}

fn update_shared(address: u32, update: impl FnOnce(u32) -> u32) -> u32 {
    let [old, ..] = load_shared(address, 4);
    store_shared(address, 4, [update(old); 4]);
    old
}

pub fn shared_fetch_add(address: u32, value: u32) -> u32 {
    update_shared(address, |old| old.wrapping_add(value))
}

pub fn shared_fetch_max(address: u32, value: u32) -> u32 {
    update_shared(address, |old| old.max(value))
}

pub fn copy_async(to: u32, from: u64, live: bool) {
    let data = if live { to_bytes(load_global(from, 16)) } else { [0; 16] };
    with_block(|block| {
        let transfer = block.shared.start(to, data);
        block.thread().open_copies.push(transfer);
    });
}

pub fn copy_async_streaming(to: u32, from: u64) {
    copy_async(to, from, true);
}

/// Closes this thread's copies since the last commit into a group, which may be empty.
pub fn copy_commit() {
    with_block(|block| {
        let thread = block.thread();
        thread.copy_groups.push_back(std::mem::take(&mut thread.open_copies));
    });
}

/// Waits for all but this thread's latest `PENDING` groups. Other threads' copies need a barrier as well.
pub fn copy_wait<const PENDING: u32>() {
    with_block(|block| {
        let groups = &mut block.threads[block.current].copy_groups;
        let done = groups.len().saturating_sub(PENDING as usize);
        block.shared.land(groups.drain(..done).flatten());
    });
}
