//! Turns a tile's sums round in shared memory, 32 tokens at a time, applies the fusions in `f32`, and stores `y`.
//!
//! A thread then has one token's sums for eight neighbouring rows of each consumer: two runs of outputs, or a gate and
//! what it gates, or two halves of the depth.

use core::array::from_fn;

use wustite_simt::math::{exp2, fma, opaque, recip};
use wustite_simt::{Accumulator, Columns, Global, Half, Shared, block, keep_rolled, warp};

use super::products::Product;
use super::schedule::Patch;
use super::{GROUP_ROWS, Params, flags};

pub const CONSUMERS: u32 = 256;
pub const BARRIER: u32 = 1;
pub const ROUND_TOKENS: u32 = 32;
pub const TILE_ROWS: u32 = 2 * GROUP_ROWS;
/// The rows' scales, and then their biases.
pub const FACTOR_BYTES: u32 = 2 * TILE_ROWS * 4;

pub type Eight = [f32; 8];

/// Rounds use two buffers in turn, so that each takes one barrier.
#[inline(always)]
pub fn staging_bytes(tokens: u32) -> u32 {
    tokens.clamp(ROUND_TOKENS, 2 * ROUND_TOKENS) * TILE_ROWS * 4
}

#[inline(always)]
pub fn consumer_thread() -> u32 {
    block::thread() - (super::THREADS - CONSUMERS)
}

/// One thread's share of a tile's factors. They come from far, so they are fetched before the main loop.
#[derive(Clone, Copy)]
pub struct Factors {
    /// The bits of a scale, or of a bias.
    row: u32,
    /// The eight lanes that have the same tokens hold the scale for a round each.
    token: f32,
}

impl Factors {
    #[inline(always)]
    pub fn load<P: Product>(params: &Params, patch: Patch, thread: u32) -> Self {
        let row = (params.first_row(patch, thread / GROUP_ROWS % 2) + thread % GROUP_ROWS).min(params.weight_rows - 1);
        let row = match thread < TILE_ROWS {
            true if P::CODEC.is_some() => params.row_scales.cast().offset(row).load(),
            true => 1f32.to_bits(),
            false if !params.bias.is_null() => params.bias.offset(row).load() as u32,
            false => 0,
        };
        let token = patch.first_token + (thread % 8 * ROUND_TOKENS + thread / 8).min(patch.tokens - 1);
        Self { row, token: if P::QUANTIZED { params.token_scales.offset(token).load() } else { 1.0 } }
    }

    /// Of this thread's token in a round.
    #[inline(always)]
    pub fn token_scale<P: Product>(self, thread: u32, round: u32) -> f32 {
        if P::QUANTIZED {
            f32::from_bits(warp::shuffle(self.token.to_bits(), thread & 24 | round))
        } else {
            P::SUM_FACTOR
        }
    }

    #[inline(always)]
    pub fn share<P: Product>(self, params: &Params, thread: u32) {
        let factors = params.layout.factors();
        let row = if thread < TILE_ROWS { f32::from_bits(self.row) } else { P::Format::unpack(self.row)[0] };
        let is_gate = params.has(flags::GATED) && thread % TILE_ROWS < GROUP_ROWS;
        factors.offset(thread).store(if is_gate { row } else { row * params.scale });
    }
}

/// Where a round has rows `4 * quad` to `4 * quad + 3` of the tile. Neither side meets a bank conflict.
#[inline(always)]
pub fn staged(round: u32, token: u32, quad: u32) -> Shared<[f32; 4]> {
    let within_consumer = quad % 2 * 8 + ((quad / 2) ^ (token & 6 | (quad % 2))) % 8;
    Shared::at(0).offset((round % 2 * ROUND_TOKENS + token) * (TILE_ROWS / 4) + quad / 16 * 16 + within_consumer)
}

#[inline(always)]
pub fn stage<T: Columns>(sums: &Accumulator<T>, thread: u32, round: u32) {
    let (row, token) = (thread / 32 * 16 + thread % 32 / 4, thread % 4 * 2);
    let places = [row, row + 8].map(|row| staged(round, token, row / 4).cast::<f32>().offset(row % 4));
    let store = |round: usize| {
        let places = places.map(Shared::opaque);
        for index in 0..ROUND_TOKENS as usize / 2 {
            let (tile, element) = (index / 4, index % 4);
            let place = places[element / 2].offset((8 * tile + element % 2) as u32 * TILE_ROWS);
            place.store(sums[(round * ROUND_TOKENS as usize / 8 + tile) % T::TILES][element]);
        }
    };
    // Registers have no index at run time, so each round has its own stores. A tree of branches beats a jump table.
    let has = |bit: u32| bit * ROUND_TOKENS < T::VALUE && round & bit != 0;
    let one_of_two = |first| if has(1) { store(first + 1) } else { store(first) };
    let one_of_four = |first| if has(2) { one_of_two(first + 2) } else { one_of_two(first) };
    if has(4) { one_of_four(4) } else { one_of_four(0) }
}

#[inline(always)]
pub fn load_both(thread: u32, quad: impl Fn(u32) -> Shared<[f32; 4]>) -> [Eight; 2] {
    from_fn(|consumer| {
        let quads = [0, 1].map(|half| quad(16 * consumer as u32 + thread % 8 * 2 + half).load());
        from_fn(|i| quads[i / 4][i % 4])
    })
}

/// What a thread's two runs of sums are, and how they are stored.
#[derive(Clone, Copy)]
struct Mode {
    gated: bool,
    splits_depth: bool,
    /// Whether `y` is whole, aligned runs of eight values in 16 bits.
    chunks: bool,
}

/// Both consumers call this.
#[inline(always)]
pub fn finish<P: Product>(params: &Params, patch: Patch, factors: Factors, sums: &Accumulator<P::Tokens>) {
    // Opaque, or what follows from it takes registers all through the main loop.
    let thread = opaque(consumer_thread());
    // The last tile's readers are done after this.
    block::barrier_sync(BARRIER, CONSUMERS);
    factors.share::<P>(params, thread);
    stage(sums, thread, 0);
    let chunks = params.outputs.is_multiple_of(8) && !params.has(flags::WIDE_OUTPUT);
    let (gated, splits_depth) = (params.has(flags::GATED), params.layout.splits_depth());
    // The tensor cores are idle meanwhile, so the usual modes get loops of their own, with few branches.
    let run = |gated, splits_depth, chunks| {
        rounds::<P>(params, patch, factors, sums, thread, Mode { gated, splits_depth, chunks })
    };
    match (chunks, gated, splits_depth) {
        (false, ..) => run(gated, splits_depth, false),
        (true, true, _) => run(true, false, true),
        (true, false, true) => run(false, true, true),
        (true, false, false) => run(false, false, true),
    }
}

#[inline(always)]
fn rounds<P: Product>(
    params: &Params,
    patch: Patch,
    own: Factors,
    sums: &Accumulator<P::Tokens>,
    thread: u32,
    mode: Mode,
) {
    let (factors, own_token) = (params.layout.factors(), thread / 8);
    let output = patch.first_output + thread % 8 * 8;
    let mut start = (patch.first_token + own_token) as u64 * params.y_stride + output as u64;
    let live = [0, GROUP_ROWS].map(|side| params.outputs.saturating_sub(output + side));
    block::barrier_sync(BARRIER, CONSUMERS);
    let scales = load_both(thread, |quad| factors.cast().offset(quad));
    let biases = load_both(thread, |quad| factors.offset(TILE_ROWS).cast().offset(quad));
    let mut round = 0;
    loop {
        keep_rolled();
        let token = round * ROUND_TOKENS + own_token;
        let mut sides = load_both(thread, |quad| staged(round, own_token, quad));
        let token_scale = own.token_scale::<P>(thread, round);
        let more = (round + 1) * ROUND_TOKENS < patch.tokens;
        if more {
            stage(sums, thread, round + 1);
        }
        if mode.splits_depth {
            sides[0] = from_fn(|i| sides[0][i] + sides[1][i]);
        }
        let project = |side: usize| from_fn(|i| fma(sides[side][i] * token_scale, scales[side][i], biases[side][i]));
        let (mut first, second): (Eight, Eight) = (project(0), project(1));
        if mode.gated {
            let activation = |g: f32| g * recip(1.0 + exp2(g * fma(params.gate[1] * g, g, params.gate[0])));
            first = from_fn(|i| activation(first[i]) * second[i]);
        }
        if token < patch.tokens && live[0] > 0 {
            store::<P::Format>(params, mode, start, live[0], first);
        }
        if token < patch.tokens && live[1] > 0 && !mode.gated && !mode.splits_depth {
            store::<P::Format>(params, mode, start + GROUP_ROWS as u64, live[1], second);
        }
        if !more {
            return;
        }
        (round, start) = (round + 1, start + ROUND_TOKENS as u64 * params.y_stride);
        block::barrier_sync(BARRIER, CONSUMERS);
    }
}

/// From element `start` of `y` on, whose row has `live` more.
#[inline(always)]
fn store<H: Half>(params: &Params, mode: Mode, start: u64, live: u32, values: Eight) {
    if mode.chunks {
        let target: Global<[u32; 4]> = params.y.cast::<u16>().offset(start).cast();
        let pairs = from_fn(|i| H::pack(values[2 * i], values[2 * i + 1]));
        if params.has(flags::ACCUMULATE) { target.add_pairs::<H>(pairs) } else { target.store(pairs) }
    } else if params.outputs.is_multiple_of(8) {
        for half in 0..2 {
            let target: Global<[f32; 4]> = params.y.cast::<f32>().offset(start + 4 * half as u64).cast();
            let old = if params.has(flags::ACCUMULATE) { target.load() } else { [0.0; 4] };
            target.store(from_fn(|i| values[4 * half + i] + old[i]));
        }
    } else {
        store_singly::<H>(params, start, live, values);
    }
}

#[inline(always)]
fn store_singly<H: Half>(params: &Params, start: u64, live: u32, mut values: Eight) {
    for element in start..start + live.min(8) as u64 {
        keep_rolled();
        if params.has(flags::WIDE_OUTPUT) {
            let target = params.y.cast::<f32>().offset(element);
            target.store(values[0] + if params.has(flags::ACCUMULATE) { target.load() } else { 0.0 });
        } else {
            let target = params.y.cast::<u16>().offset(element);
            let old = if params.has(flags::ACCUMULATE) { target.load() } else { 0 };
            target.store(H::pack(values[0] + H::unpack(old as u32)[0], 0.0) as u16);
        }
        values = from_fn(|i| values[(i + 1) % 8]);
    }
}
