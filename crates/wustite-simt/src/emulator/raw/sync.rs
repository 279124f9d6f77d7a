//! Indices, barriers and warp exchanges.

use std::panic::Location;

use crate::emulator::fault;
use crate::emulator::state::{collective, wait_until, with_block};

/// This thread's index in its block.
pub fn thread_index() -> u32 {
    with_block(|block| block.current as u32)
}

/// This block's index along the grid's first dimension.
pub fn block_index() -> u32 {
    with_block(|block| block.index[0])
}

/// This block's index along the grid's second dimension.
pub fn block_index_y() -> u32 {
    with_block(|block| block.index[1])
}

/// The number of blocks along the grid's first dimension.
pub fn grid_size() -> u32 {
    with_block(|block| block.grid_size)
}

/// Waits until the previous kernel in the stream has finished and its writes are visible.
///
/// A Hopper kernel may start early, so every block calls this before it reads anything that an earlier kernel
/// could write, before any store, and before it exits. It holds back only the thread that calls it.
pub fn wait_for_previous() {
    with_block(|block| block.thread().follows_previous = true);
}

/// States that the previous kernel waits before it lets this one start, so that all before it have finished. This
/// thread may then use whatever that kernel leaves alone or hands over with a flag. Some thread of the block must
/// still call [`wait_for_previous`] before it exits.
pub fn run_beside_previous() {
    wait_for_previous();
}

/// Lets the next kernel in the stream start its prologue, once every block has called this or exited.
pub fn launch_dependents() {}

#[derive(Default)]
pub struct NamedBarrier {
    expected: u32,
    arrived: u32,
    round: u64,
}

/// Returns the round that this warp arrived in.
#[track_caller]
fn arrive(id: u32, threads: u32) -> u32 {
    let [round, ..] = collective(("barrier", Some(Location::caller())), &[], |block, _, outputs| {
        let barrier = &mut block.barriers[id as usize];
        if barrier.arrived > 0 && barrier.expected != threads {
            fault(format!("mismatched barrier {id}: for {} threads and for {threads}", barrier.expected));
        }
        outputs.iter_mut().for_each(|output| output[0] = barrier.round as u32);
        (barrier.expected, barrier.arrived) = (threads, barrier.arrived + 32);
        if barrier.arrived == threads {
            (barrier.arrived, barrier.round) = (0, barrier.round + 1);
        }
    });
    round
}

/// Waits for every thread of the block.
#[track_caller]
pub fn sync_threads() {
    barrier_sync(0, with_block(|block| block.threads.len() as u32));
}

/// Waits until `threads` threads have reached barrier `id`, from 1 to 15.
#[track_caller]
pub fn barrier_sync(id: u32, threads: u32) {
    let round = arrive(id, threads);
    wait_until("barrier", |block| (block.barriers[id as usize].round as u32 != round).then_some(()));
}

/// [`barrier_sync`] for warps that come from different places in the code, which synccheck refuses of that one if they
/// are all that is left of the block.
#[track_caller]
pub fn barrier_meet(id: u32, threads: u32) {
    barrier_sync(id, threads);
}

/// Counts towards barrier `id` without waiting.
#[track_caller]
pub fn barrier_arrive(id: u32, threads: u32) {
    arrive(id, threads);
}

/// Waits for the warp, and orders its memory accesses.
pub fn sync_warp() {
    collective(("warp sync", None), &[], |_, _, _| {});
}

/// True in one lane, whose code the assembler then knows that no other runs. Hopper only.
pub fn elect() -> bool {
    collective(("elect", None), &[], |_, _, _| {});
    thread_index().is_multiple_of(32)
}

/// The `value` of lane `lane`.
pub fn shuffle(value: u32, lane: u32) -> u32 {
    collective(("shuffle", None), &[value, lane], |_, inputs, outputs| {
        for (output, input) in outputs.iter_mut().zip(inputs) {
            output[0] = inputs[input[1] as usize % 32][0];
        }
    })[0]
}

/// The `value` of lane `member` among this one's run of eight.
pub fn shuffle_in_eights(value: u32, member: u32) -> u32 {
    shuffle(value, thread_index() / 8 * 8 + member % 8)
}

/// The `value` of the lane whose index is this one's xor `mask`.
pub fn shuffle_xor(value: u32, mask: u32) -> u32 {
    shuffle(value, thread_index() ^ mask)
}

fn fold(name: &'static str, value: u32, combine: fn(u32, u32) -> u32) -> u32 {
    collective((name, None), &[value], |_, inputs, outputs| {
        let result = inputs.iter().map(|input| input[0]).fold(0, combine);
        outputs.iter_mut().for_each(|output| output[0] = result);
    })[0]
}

/// A bit for each lane whose `condition` holds.
pub fn ballot(condition: bool) -> u32 {
    fold("ballot", (condition as u32) << (thread_index() % 32), |a, b| a | b)
}

pub fn warp_sum(value: u32) -> u32 {
    fold("warp sum", value, u32::wrapping_add)
}

pub fn warp_max(value: u32) -> u32 {
    fold("warp max", value, u32::max)
}

/// Has the kernel start with `COUNT` registers a thread. One that trades them otherwise takes all that an SM has.
pub fn registers_at_start<const COUNT: u32>() {}

/// Raises this warpgroup's registers to `COUNT` a thread, once another has given them up.
pub fn registers_up<const COUNT: u32>() {}

/// Lowers this warpgroup's registers to `COUNT` a thread.
pub fn registers_down<const COUNT: u32>() {}

/// At the start of a loop's body, stops the assembler from unrolling the loop, which costs registers.
pub fn keep_rolled() {}
