//! The recurrence, token by token, for decode and other short requests. [`long`] gives the same bits for the others.
//!
//! A block takes one value head of a request at a time, so the output norm needs nothing from another. While the state
//! is on its way, three warps convolve the query, the key and the value, and a fourth works out the gates. That warp
//! also writes the output.

mod item;
pub mod long;
mod state;

use wustite_simt::math::opaque;
use wustite_simt::{Bf16, F16, Half, block, copy, grid, kernel, warp};

use self::item::{GATES, Item, KEY, QUERY, VALUE, lane_of, load_norm, output_factors, replay, row};
use self::state::{State, THREADS, store_rows};
use super::params::Params;
use super::request::Request;
use super::slot::{ENTRIES, JOURNAL_ROWS, key_row};
use super::{DIM, HISTORY};

pub const BLOCKS_PER_SM: u32 = 2;

pub const fn shared_bytes(stages_states: bool) -> u32 {
    4 * DIM * (STAGING + if stages_states { DIM } else { 0 })
}

// Rows of shared memory, after those of the token's parts and its gates.
const CORRECTION: u32 = 4;
const OUTPUT: u32 = 5;
const JOURNAL: u32 = 6;
const STAGING: u32 = JOURNAL + JOURNAL_ROWS;

/// Brings what the first item will probably read into L2, while the previous kernel is still running.
#[inline(always)]
fn prefetch(params: &Params, warp: u32) {
    let item =
        Item::new(params, grid::block(), |index| Request::from_words(params.lists.short.offset(index).load_hint()));
    let has_source = (item.request.source as u32) < params.slots;
    if has_source && block::thread() == THREADS - 1 {
        params.state(item.request.source, item.head).prefetch_span(params.head_bytes());
    }
    if params.is_fused() && warp < GATES {
        let channels = item.channels(params, warp);
        channels.weights(params).prefetch();
        if has_source {
            (0..HISTORY).for_each(|age| channels.history(params, item.request.source).row(age).prefetch());
        }
    } else if params.is_fused() && warp == GATES {
        params.a_log.at(item.head).prefetch();
        params.dt_bias.at(item.head).prefetch();
        params.norm.at(4 * warp::lane()).prefetch();
    }
}

/// Fills this warp's row for a token. It gives the row back, or for the gates' warp what the output is multiplied by.
#[inline(always)]
fn load_token<H: Half>(params: &Params, item: Item, position: u32, warp: u32) -> [f32; 4] {
    if warp < GATES {
        let [values] = item.load_part::<H, 1>(params, warp, position);
        lane_of(warp).store(values);
        return values;
    }
    // The gates are read in each arm, so that all of its loads are in flight together.
    let (z, norm, [decay, beta]) = if params.is_fused() {
        (item.load_z(params, position), load_norm::<H>(params), item.load_gates::<H>(params, position))
    } else {
        ([0; 2], [0.0; 4], item.load_gates::<H>(params, position))
    };
    lane_of(GATES).store([decay, beta, 0.0, 0.0]);
    output_factors::<H>(norm, z)
}

/// Adds the item's one token to a journal of `entries`.
#[inline(always)]
fn append(params: &Params, item: Item, entries: u32, warp: u32, key: [f32; 4]) {
    let journal = params.journal(item.request.destination, item.head);
    let own = journal.offset(key_row(entries) * DIM + 4 * opaque(warp::lane()));
    if warp == KEY {
        own.cast().store(key);
    } else if warp == GATES {
        own.offset(DIM).cast().store(lane_of(CORRECTION).load());
        if warp::lane() == 0 {
            journal.cast::<u32>().store(entries + 1);
            journal.offset(1 + entries).store(row(GATES).load());
        }
    }
}

/// Starts to copy an item's state to shared memory. Two blocks' loads alone would leave memory idle while they compute.
#[inline(always)]
fn stage_state(params: &Params, number: u32) {
    let item = Item::new(params, number, |index| Request::load(params.lists.short, index));
    if item.request.source >= 0 {
        State::stage(params.state(item.request.source, item.head), row(STAGING));
        copy::commit();
    }
}

/// Of the step's `items`, number `number`.
#[inline(always)]
fn run_item<H: Half>(params: &Params, item: Item, warp: u32, [number, items]: [u32; 2]) {
    let (request, has_journal) = (item.request, item.has_journal(params));
    let mut state = if params.stages_states != 0 && number >= grid::blocks() && request.source >= 0 {
        copy::wait::<0>();
        item.copy_journal(params, row(JOURNAL));
        State::load_staged(row(STAGING))
    } else {
        item.load_state(params, row(JOURNAL))
    };
    let (mut position, mut entries, mut own, mut turn) = (0, 0, [0.0; 4], u32::MAX);
    // A request with no tokens goes round once, for its journal.
    loop {
        let is_live = position < request.tokens;
        if is_live && warp <= GATES {
            own = load_token::<H>(params, item.afresh(), position, opaque(warp));
        }
        copy::wait::<0>();
        block::sync();
        // No sooner, or the token would queue behind it.
        if params.stages_states != 0 && position == 0 && number + grid::blocks() < items {
            stage_state(params, number + grid::blocks());
        }
        if params.is_fused() && warp < GATES && position + 1 >= request.tokens {
            turn = item.afresh().take_turn(params, opaque(warp));
        }
        if position == 0 && has_journal {
            entries = replay(&mut state, row(JOURNAL));
        }
        if is_live {
            let [decay, beta] = row(GATES).cast::<[f32; 2]>().load();
            store_rows(row(CORRECTION), state.learn(decay, beta, row(KEY), row(VALUE)));
            state.recall(row(QUERY), row(OUTPUT));
        }
        block::sync();
        if is_live && warp == GATES {
            item.afresh().store_output::<H>(params, position, lane_of(OUTPUT).load(), own);
        }
        position += 1;
        if position >= request.tokens {
            break;
        }
    }
    let item @ Item { request, .. } = item.afresh();
    if has_journal && request.source == request.destination && request.tokens == 1 && entries < ENTRIES {
        append(params, item, entries, warp, own);
    } else {
        item.store_state(params, &state);
    }
    item.end_turn(params, warp, turn);
}

#[inline(always)]
fn recur<H: Half>(params: &Params) {
    let warp = block::warp();
    prefetch(params, warp);
    grid::wait_for_previous();
    grid::launch_dependents();
    let load = |number| Item::new(params, number, |index| Request::load(params.lists.short, index));
    // The first record is read with the counts, and not after them: the grid is within the list's capacity.
    let (mut number, mut item) = (grid::block(), load(grid::block()));
    let items = params.counts().short * params.value_heads.get();
    while number < items {
        run_item::<H>(params, item, warp, [number, items]);
        number += grid::blocks();
        if number < items {
            item = load(number);
        }
    }
}

kernel!(delta_recurrent_bf16(Params), threads = THREADS, min_blocks = BLOCKS_PER_SM, recur::<Bf16>);
kernel!(delta_recurrent_f16(Params), threads = THREADS, min_blocks = BLOCKS_PER_SM, recur::<F16>);

#[cfg(not(target_arch = "nvptx64"))]
pub static KERNELS: crate::Table<1, Params> =
    &[(wustite_simt::Format::Bf16, [&delta_recurrent_bf16]), (wustite_simt::Format::F16, [&delta_recurrent_f16])];
