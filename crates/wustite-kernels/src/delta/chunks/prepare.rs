//! Everything about a chunk that does not depend on the state.
//!
//! A warpgroup takes one key head of a chunk with all its value heads, and each warp has 16 of the tokens. The four
//! warpgroups of a block share nothing. They are one block so that the kernel can leave whole multiprocessors to the
//! scan, which starts on each chunk as soon as its flag is raised.

use wustite_simt::math::{exp2, opaque};
use wustite_simt::{
    Accumulator, Bf16, F16, Fragment, Global, Half, LINE_BYTES, N, Shared, block, grid, keep_rolled, kernel, tma, warp,
    wgmma,
};

use super::inverse::{self, Sums};
use super::{
    DECAYS, KEYS, MIXER, QUERIES, SOLVER, Square, Tokens, VALUES, fresh_lane, prepared_keys, prepared_values, ready,
};
use crate::delta::gates::{Gates, quick_silu};
use crate::delta::params::Params;
use crate::delta::request::{CONTINUES, Request};
use crate::delta::window::{Channels, Four, narrow, normalized};
use crate::delta::{CHUNK, MAX_GROUP};

const TEAMS: u32 = 4;
const THREADS: u32 = 128 * TEAMS;
/// The tokens of a warp.
const RUN: u32 = 16;
/// Nothing is left of a state after such a decay, and sums of it keep their precision.
const LEAST_LOG2_DECAY: f32 = -40.0;

// A team's shared memory starts with the queries and keys.
const BLOCKS: u32 = 2 * Tokens::BYTES;
const STAGING: u32 = BLOCKS + Square::BYTES;
/// For each value head, the tokens' summed log decays and then their betas.
const GATES: u32 = STAGING + Square::BYTES;
const TEAM_BYTES: u32 = GATES + MAX_GROUP * 8 * CHUNK;
pub const SHARED_BYTES: u32 = TEAMS * TEAM_BYTES;

/// A warp's place in its block, and the chunk that it has.
#[derive(Clone, Copy)]
struct Work {
    team: u32,
    warp: u32,
    chunk: u32,
    key_head: u32,
    request: Request,
}

impl Work {
    /// The same work, hidden from the optimiser as in [`fresh_lane`]. The shuffle shows what is the same across the warp.
    #[inline(always)]
    fn afresh(self) -> Self {
        let (request, warp) =
            (Request::from_words(self.request.words().map(opaque)), warp::shuffle(opaque(block::thread()) / 32, 0));
        Self { team: warp / 4, warp: warp % 4, request, ..self }
    }

    #[inline(always)]
    fn start(self, offset: u32) -> u32 {
        self.team * TEAM_BYTES + offset
    }

    #[inline(always)]
    fn sync(self) {
        block::barrier_sync(1 + self.team, 128);
    }

    #[inline(always)]
    fn head(self, params: &Params, member: u32) -> u32 {
        self.key_head * params.group.get() + member
    }

    #[inline(always)]
    fn gates(self, member: u32) -> Shared<f32> {
        Shared::at(self.start(GATES)).offset(member * 2 * CHUNK)
    }

    /// The queries are number 0, the keys 1, and each value head follows.
    #[inline(always)]
    fn channels(self, params: &Params, number: u32) -> Channels {
        Channels::new(params, number.min(2), if number < 2 { self.key_head } else { self.head(params, number - 2) })
    }
}

/// Sums one value head's log decays along the chunk. A lane has two tokens.
#[inline(always)]
fn prepare_gates<H: Half>(params: &Params, work: Work, member: u32) {
    let (lane, head, Request { first_token, tokens, .. }) = (fresh_lane(), work.head(params, member), work.request);
    let load = |position: u32| {
        let Gates { log2_decay, beta } = Gates::load::<H>(params, first_token + position.min(tokens - 1), head);
        let log2_decay = if log2_decay < LEAST_LOG2_DECAY { LEAST_LOG2_DECAY } else { log2_decay };
        if position < tokens { (log2_decay, beta) } else { (0.0, 0.0) }
    };
    let ((first, first_beta), (second, second_beta)) = (load(2 * lane), load(2 * lane + 1));
    let from = |value: f32, lane: u32| f32::from_bits(warp::shuffle(value.to_bits(), lane % 32));
    let mut sum = first + second;
    for step in 0..5 {
        let below = from(sum, lane.wrapping_sub(1 << step));
        sum += if lane >= 1 << step { below } else { 0.0 };
    }
    let (before, total) = (from(sum, lane.wrapping_sub(1)), from(sum, 31));
    let sums = [if lane == 0 { first } else { before + first }, sum];
    let gates = work.gates(member).cast::<[f32; 2]>().offset(lane);
    gates.store(sums);
    gates.offset(CHUNK / 2).store([first_beta, second_beta]);
    let decays = prepared_values(params, work.chunk, head).offset(DECAYS).cast::<[f32; 2]>().offset(lane);
    decays.store(sums.map(exp2));
    decays.offset(CHUNK / 2).store(sums.map(|sum| exp2(total - sum)));
}

/// Convolves this warp's tokens of the [`Work::channels`] with this number. Those past the request's end are copies of
/// finite values, which their beta of zero keeps from the state.
#[inline(always)]
fn prepare_tokens<H: Half>(params: &Params, work: Work, number: u32) {
    let (channels, request, lane) = (work.channels(params, number), work.request.after(RUN * work.warp), fresh_lane());
    let mut tokens = [[0.0; 4]; RUN as usize];
    if request.tokens > 0 {
        tokens = channels.load::<H, { RUN as usize }>(params, request, 0, quick_silu);
    }
    if number < 2 && params.normalize != 0 {
        for token in &mut tokens {
            *token = normalized(*token);
        }
    }
    let prepared = match number {
        0 | 1 => prepared_keys(params, work.chunk, work.key_head).offset(number * Tokens::BYTES),
        _ => prepared_values(params, work.chunk, work.head(params, number - 2)).offset(VALUES),
    };
    const { assert!(QUERIES == 0 && KEYS == Tokens::BYTES) };
    let (origin, tile) = (Tokens::at(0), Shared::<u8>::at(work.start(number * Tokens::BYTES)));
    let first = origin.chunk(RUN * work.warp, lane / 2).address() - origin.chunk(0, 0).address() + lane % 2 * 8;
    for row in 0..RUN {
        // The swizzle apart, each row is a constant distance on.
        let (swizzled, four) = (first ^ (row % 8 * 16), narrow::<F16>(tokens[row as usize]));
        prepared.offset(swizzled).offset(row * LINE_BYTES).cast::<Four>().store(four);
        if number < 2 {
            tile.offset(swizzled).offset(row * LINE_BYTES).cast::<Four>().store(four);
        }
    }
    if params.is_fused() && request.source != CONTINUES {
        let work = work.afresh();
        work.channels(params, number).keep_history(params, work.request);
    }
}

/// Copies this warp's rows of the staging tile out, in whole lines.
#[inline(always)]
fn store_staged(work: Work, to: Global<u8>) {
    let first = RUN * work.warp * LINE_BYTES + 16 * fresh_lane();
    let (from, to) = (Shared::<[u32; 4]>::at(work.start(STAGING) + first), to.offset(first).cast::<[u32; 4]>());
    warp::sync();
    for at in 0..4u32 {
        to.offset(32 * at).store(from.offset(32 * at).load());
    }
    warp::sync();
}

/// Works out `T` and `M` for one value head, from this warp's rows of `Q K^T` and `K K^T`.
#[inline(always)]
fn prepare_squares(params: &Params, work: Work, member: u32, [scores, overlaps]: &[Fragment<F16, N<CHUNK>>; 2]) {
    let (blocks, staging) = (Square::at(work.start(BLOCKS)), Square::at(work.start(STAGING)));
    let (sums, betas) = (work.gates(member), work.gates(member).offset(CHUNK));
    let prepared = prepared_values(params, work.chunk, work.head(params, member));
    let of_rows =
        |vector: Shared<f32>| [0, 8].map(|half| vector.offset(RUN * work.warp + fresh_lane() / 4 + half).load());
    let of_columns = |vector: Shared<f32>, block: u32| {
        [0, 8].map(|half| vector.offset(16 * block + half + fresh_lane() % 4 * 2).cast::<[f32; 2]>().load())
    };
    let (row_sums, row_betas) = (of_rows(sums), of_rows(betas));
    let (mut diagonal, mut decayed_scores) = (inverse::ZERO, Fragment::<F16, N<CHUNK>>::from_fn(|_| [0; 4]));
    for block in 0..4 {
        let mut weights = inverse::ZERO;
        if block <= work.warp {
            let (column_sums, lead) = (of_columns(sums, block), 16 * (work.warp - block));
            let element = |of: &Fragment<F16, N<CHUNK>>, tile: usize, at: usize| {
                F16::unpack(opaque(of[block as usize][2 * tile + at / 2]))[at % 2]
            };
            let decays = inverse::each(|[tile, at], _, _| exp2(row_sums[at / 2] - column_sums[tile][at % 2]));
            weights = inverse::each(|[tile, at], row, column| match column <= row + lead {
                true => decays[tile][at] * element(scores, tile, at),
                false => 0.0,
            });
            // The last time round, this is the block on the diagonal.
            diagonal = inverse::each(|[tile, at], row, column| match column < row + lead {
                true => -row_betas[at / 2] * decays[tile][at] * element(overlaps, tile, at),
                false => 0.0,
            });
            if block < work.warp {
                inverse::store(blocks, [work.warp, block], inverse::round(diagonal));
            }
        }
        decayed_scores[block as usize] = inverse::round(weights);
    }
    let diagonal = inverse::invert_diagonal(diagonal);
    inverse::store(blocks, [work.warp, work.warp], inverse::round(diagonal));
    work.sync();
    // What rounding takes from `T`. The queries are done with.
    let remainders = Square::at(work.start(QUERIES));
    inverse::solve_row(blocks, work.warp, diagonal, |block, solved: Sums| {
        let betas = of_columns(betas, block);
        let scaled = inverse::each(|[tile, at], _, _| solved[tile][at] * betas[tile][at % 2]);
        let rounded = inverse::round(scaled);
        let lost = inverse::each(|[tile, at], _, _| scaled[tile][at] - F16::unpack(rounded[2 * tile + at / 2])[at % 2]);
        inverse::store(staging, [work.warp, block], rounded);
        inverse::store(remainders, [work.warp, block], inverse::round(lost));
    });
    store_staged(work, prepared.offset(SOLVER));
    tma::fence_async_proxy();
    work.sync();

    let mut mixer = Accumulator::<N<CHUNK>>::zero();
    wgmma::settle(&mut mixer);
    wgmma::fence();
    wgmma::add_product(&mut mixer, &decayed_scores, remainders);
    wgmma::add_product(&mut mixer, &decayed_scores, staging);
    wgmma::commit();
    wgmma::wait::<0>();
    wgmma::settle(&mut mixer);
    work.sync();
    let mixer = mixer.round::<F16>();
    for block in 0..4 {
        inverse::store(staging, [work.warp, block], mixer[block as usize]);
    }
    store_staged(work, prepared.offset(MIXER));
    work.sync();
}

#[inline(always)]
fn prefetch_inputs(params: &Params, work: Work) {
    // The lanes of a warp cover both lines of each of its tokens.
    let token = work.request.first_token + (RUN * work.warp + fresh_lane() % RUN).min(work.request.tokens - 1);
    for number in 0..2 + params.group.get() {
        keep_rolled();
        work.channels(params, number).at(token).prefetch();
    }
    [params.a, params.b].into_iter().for_each(|gates| gates.first.row(token).prefetch());
}

/// `meanwhile` is called once the inputs have been read.
#[inline(always)]
fn prepare_chunk<H: Half>(params: &Params, work: Work, meanwhile: impl FnOnce()) {
    let group = params.group.get();
    let mut member = 3 - work.warp;
    while member < group {
        prepare_gates::<H>(params, work, member);
        member += 4;
    }
    for number in 0..2 + group {
        keep_rolled();
        prepare_tokens::<H>(params, work.afresh(), number);
    }
    meanwhile();
    let work = work.afresh();
    tma::fence_async_proxy();
    work.sync();

    let (queries, keys) = (Tokens::at(work.start(QUERIES)), Tokens::at(work.start(KEYS)));
    let (mut scores, mut overlaps) = (Accumulator::zero(), Accumulator::zero());
    wgmma::fence();
    wgmma::multiply_transposed(&mut scores, queries, 0, keys);
    wgmma::multiply_transposed(&mut overlaps, keys, 0, keys);
    wgmma::commit();
    wgmma::wait::<0>();
    wgmma::settle(&mut scores);
    wgmma::settle(&mut overlaps);
    let products = [scores.round(), overlaps.round()];
    for member in 0..group {
        keep_rolled();
        prepare_squares(params, work.afresh(), member, &products);
    }
    if work.afresh().warp == 3 && fresh_lane() < group {
        ready(params, work.chunk, work.head(params, fresh_lane())).raise_for_tma();
    }
}

#[inline(always)]
fn prepare<H: Half>(params: &Params) {
    grid::wait_for_previous();
    // The scan does not wait for this kernel, so it may start only now.
    grid::launch_dependents();
    let chunks = warp::shuffle(params.counts().chunks, 0);
    if chunks == 0 {
        return;
    }
    let longest = Request::load(params.lists.chunks, 0).tokens.div_ceil(CHUNK);
    let blocks = warp::shuffle(grid::blocks() - if 2 * longest > chunks { params.spared } else { 0 }, 0);
    let (team, warp) = (block::warp() / 4, block::warp() % 4);
    let (mut item, items) = (team * blocks + grid::block(), chunks * params.key_heads.get());
    if grid::block() >= blocks {
        return;
    }
    let work_of = |item: u32| {
        let (chunk, key_head) = params.key_heads.div_rem(item);
        Work { team, warp, chunk, key_head, request: Request::load(params.lists.chunks, chunk) }.afresh()
    };
    let prefetch = |item: u32| {
        if item < items {
            prefetch_inputs(params, work_of(item));
        }
    };
    prefetch(item);
    while item < items {
        let work = work_of(item);
        item += TEAMS * blocks;
        prepare_chunk::<H>(params, work, || prefetch(item));
    }
}

kernel!(delta_prepare_bf16(Params), threads = THREADS, min_blocks = 1, prepare::<Bf16>);
kernel!(delta_prepare_f16(Params), threads = THREADS, min_blocks = 1, prepare::<F16>);

#[cfg(not(target_arch = "nvptx64"))]
pub static KERNELS: crate::Table<1, Params> =
    &[(wustite_simt::Format::Bf16, [&delta_prepare_bf16]), (wustite_simt::Format::F16, [&delta_prepare_f16])];
