//! The recurrence for long requests, with the bits that decode gives.
//!
//! A block draws one value head at a time, the longest request first. Eight warps keep its state, and do nothing but
//! take in tokens. While they go through one *batch*, four helpers prepare the next and write the outputs of the last.
//! All meet at a barrier after each batch.

use core::array::from_fn;

use wustite_simt::{Bf16, F16, Half, Shared, block, copy, grid, keep_rolled, kernel, warp};

use super::item::{GATES, Item, KEY, QUERY, VALUE, lane_of, load_norm, output_factors, replay, row};
use super::state::{self, ROW_LANES, add_parts};
use crate::delta::DIM;
use crate::delta::params::Params;
use crate::delta::request::Request;
use crate::delta::slot::JOURNAL_ROWS;

const HELPERS: u32 = GATES + 1;
const THREADS: u32 = state::THREADS + 32 * HELPERS;
/// Tokens. Twice as many would not fit in the shared memory of every GPU.
const BATCH: u32 = 8;
/// The tokens of a batch whose outputs one helper writes.
const OUTPUTS: usize = (BATCH / HELPERS) as usize;
const BARRIER: u32 = 1;

// Rows of shared memory. For each token of two batches there is what it recalled, and then its query, key and value.
const HELD: u32 = 2 * BATCH;
const INPUTS: u32 = HELD * ROW_LANES;
/// Each token's decay and beta, and then the next item's number.
const SCALARS: u32 = INPUTS + HELD * GATES;
/// It has been taken in before the second batch recalls anything.
const JOURNAL: u32 = BATCH * ROW_LANES;
pub const SHARED_BYTES: u32 = 4 * DIM * (SCALARS + 1);

const _: () = assert!(JOURNAL + JOURNAL_ROWS <= INPUTS && 2 * HELD < DIM);

#[inline(always)]
fn recalled(position: u32) -> Shared<f32> {
    row(position % HELD * ROW_LANES)
}

/// The number of a part's row.
#[inline(always)]
fn input(position: u32, part: u32) -> u32 {
    INPUTS + position % HELD * GATES + part
}

#[inline(always)]
fn gates(position: u32) -> Shared<[f32; 2]> {
    row(SCALARS).cast().offset(position % HELD)
}

#[inline(always)]
fn sync() {
    block::barrier_meet(BARRIER, THREADS);
}

#[inline(always)]
fn take_tokens(params: &Params, item: Item, tokens: u32) {
    let (mut state, mut first) = (item.load_state(params, row(JOURNAL)), 0);
    copy::wait::<0>();
    sync();
    if item.has_journal(params) {
        replay(&mut state, row(JOURNAL));
    }
    while first < tokens {
        for position in first..tokens.min(first + BATCH) {
            keep_rolled();
            let [decay, beta] = gates(position).load();
            state.learn(decay, beta, row(input(position, KEY)), row(input(position, VALUE)));
            state.recall_in_parts(row(input(position, QUERY)), recalled(position));
        }
        sync();
        first += BATCH;
    }
    item.afresh().store_state(params, &state);
}

/// A helper's part of the batch from `first` on.
#[inline(always)]
fn prepare<H: Half>(params: &Params, item: Item, first: u32, helper: u32) {
    if helper < GATES {
        let batch = item.load_part::<H, { BATCH as usize }>(params, helper, first);
        (0..BATCH).for_each(|token| lane_of(input(first, helper) + token * GATES).store(batch[token as usize]));
    } else if warp::lane() < BATCH && first + warp::lane() < item.request.tokens {
        gates(first + warp::lane()).store(item.load_gates::<H>(params, first + warp::lane()));
    }
}

#[inline(always)]
fn help<H: Half>(params: &Params, item: Item, tokens: u32, helper: u32) {
    let (norm, mut first) = (if params.is_fused() { load_norm::<H>(params) } else { [0.0; 4] }, 0);
    loop {
        keep_rolled();
        // In the first two rounds this wraps, and so is past the end.
        let done = |i: usize| (first + helper * OUTPUTS as u32 + i as u32).wrapping_sub(HELD);
        let load_z = |i| if params.is_fused() && done(i) < tokens { item.load_z(params, done(i)) } else { [0; 2] };
        let z: [_; OUTPUTS] = from_fn(load_z);
        if first < tokens {
            prepare::<H>(params, item, first, helper);
        }
        for i in 0..OUTPUTS {
            if done(i) < tokens {
                item.store_output::<H>(params, done(i), add_parts(recalled(done(i))), output_factors::<H>(norm, z[i]));
            }
        }
        if first >= tokens + BATCH {
            break;
        }
        sync();
        first += BATCH;
    }
    if params.is_fused() && helper < GATES {
        item.end_turn(params, helper, item.take_turn(params, helper));
    }
}

#[inline(always)]
fn recur<H: Half>(params: &Params) {
    let (warp, drawn) = (block::warp(), row(SCALARS).offset(2 * HELD).cast::<u32>());
    grid::wait_for_previous();
    grid::launch_dependents();
    let items = warp::shuffle(params.counts().long, 0) * params.value_heads.get();
    if items == 0 {
        return;
    }
    loop {
        if block::thread() == 0 {
            // Each block draws one ticket too many, and the last of those resets the count.
            drawn.store(params.ticket.take_ticket(items + grid::blocks() - 1));
        }
        sync();
        let number = warp::shuffle(drawn.load(), 0);
        if number >= items {
            return;
        }
        let load = |index| Request::load(params.lists.chunks, params.lists.long.offset(index).load_from_l2());
        let item = Item::new(params, number, load);
        let tokens = warp::shuffle(item.request.tokens, 0);
        match warp.checked_sub(state::THREADS / 32) {
            None => take_tokens(params, item, tokens),
            Some(helper) => help::<H>(params, item, tokens, helper),
        }
    }
}

kernel!(delta_long_bf16(Params), threads = THREADS, min_blocks = 1, recur::<Bf16>);
kernel!(delta_long_f16(Params), threads = THREADS, min_blocks = 1, recur::<F16>);

#[cfg(not(target_arch = "nvptx64"))]
pub static KERNELS: crate::Table<1, Params> =
    &[(wustite_simt::Format::Bf16, [&delta_long_bf16]), (wustite_simt::Format::F16, [&delta_long_f16])];
