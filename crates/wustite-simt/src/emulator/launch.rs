//! The scheduler.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, Yielder};

use super::state::{BLOCK, Block, with_block};
use super::{Fault, fault};
use crate::Entry;

const STACK_BYTES: usize = 128 << 10;

thread_local! {
    /// Mapping a stack costs more than most emulated threads do.
    static STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) };
}

/// Runs a kernel to its end.
///
/// # Safety
/// `params` points to the kernel's parameters, and nothing else uses the memory that the kernel writes.
pub unsafe fn launch(entry: &Entry, grid: [u32; 2], shared_bytes: u32, params: *const u8) -> Result<(), Fault> {
    let body = entry.host.ok_or_else(|| Fault(format!("{} has no host body", entry.name)))?;
    for index in (0..grid[1]).flat_map(|y| (0..grid[0]).map(move |x| [x, y])) {
        BLOCK.set(Some(Block::new(index, grid[0], entry.threads, shared_bytes)));
        // SAFETY: the caller vouches for `params`.
        let outcome = catch_unwind(AssertUnwindSafe(|| run_block(entry.threads, move || unsafe { body(params) })));
        let thread = BLOCK.take().map_or(0, |block| block.current);
        if let Err(payload) = outcome {
            let cause = payload.downcast::<Fault>().map_or("the kernel panicked".to_owned(), |fault| fault.0);
            return Err(Fault(format!("{}, block {index:?}, thread {thread}: {cause}", entry.name)));
        }
    }
    Ok(())
}

fn run_block(threads: u32, body: impl Fn() + Copy + 'static) {
    let spawn = |_| {
        let stack = STACKS.with_borrow_mut(Vec::pop);
        let stack = stack.unwrap_or_else(|| DefaultStack::new(STACK_BYTES).expect("memory for a thread's stack"));
        Coroutine::with_stack(stack, move |yielder: &Yielder<(), ()>, ()| {
            let yielder: *const Yielder<(), ()> = yielder;
            // SAFETY: only this coroutine calls it, and the yielder lives as long as the coroutine runs.
            let suspend = move || unsafe { (*yielder).suspend(()) };
            with_block(|block| block.thread().suspend = Some(&suspend as *const dyn Fn()));
            body();
            with_block(|block| block.progress += 1);
        })
    };
    let mut threads: Vec<_> = (0..threads).map(spawn).collect();
    let progress = || with_block(|block| block.progress);
    // Odd blocks start from the last warp, so that a race shows whichever side it favours.
    let mut warps: Vec<usize> = (0..threads.len() / 32).collect();
    if with_block(|block| block.index[0] % 2 == 1) {
        warps.reverse();
    }
    while let Some(waiting) = threads.iter().position(|thread| !thread.done()) {
        let pass_start = progress();
        for &warp in &warps {
            let mut seen = None;
            while seen.replace(progress()) != Some(progress()) {
                for (index, thread) in threads.iter_mut().enumerate().skip(warp * 32).take(32) {
                    if !thread.done() {
                        with_block(|block| block.current = index);
                        thread.resume(());
                    }
                }
            }
        }
        if progress() == pass_start {
            let waits = with_block(|block| {
                block.current = waiting;
                let wait = |warp: usize| (warp * 32..warp * 32 + 32).find(|&index| !threads[index].done());
                let name = |warp| wait(warp).map_or("exited", |index| block.threads[index].waits_for);
                (0..threads.len() / 32).map(name).collect::<Vec<_>>()
            });
            fault(format!("deadlock; the warps are at {waits:?}"));
        }
    }
    STACKS.with_borrow_mut(|stacks| stacks.extend(threads.into_iter().map(Coroutine::into_stack)));
}
