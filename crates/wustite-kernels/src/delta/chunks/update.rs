//! The state's way through the chunks.
//!
//! Every matrix is transposed, with a row for each value channel. Rows then never meet, so each warp keeps 16 to
//! itself, and each product's result is the next one's left factor without leaving the registers.

use wustite_simt::math::fma;
use wustite_simt::{Accumulator, Columns, F16, Fragment, Global, Half, N, Shared, block, keep_rolled, warp, wgmma};

use super::scan::{arrive_in_two, read_record, recalled, stages};
use super::{DECAYS, KEY_HEAD_BYTES, KEYS, MIXER, QUERIES, SOLVER, Square, Tokens, VALUES, fresh_lane, output};
use crate::common::ring::Slot;
use crate::delta::params::Params;
use crate::delta::slot::{ENTRIES, key_row};
use crate::delta::{CHUNK, DIM};

pub const WARPS: u32 = 8;

type State = Accumulator<N<DIM>>;
type ByToken = Accumulator<N<CHUNK>>;

/// This lane's upper row, and its first column.
#[inline(always)]
fn corner(warp: u32) -> (u32, u32) {
    let lane = fresh_lane();
    (16 * warp + lane / 4, lane % 4 * 2)
}

/// Where this lane's pair of a tile of the state lies, in the top or the bottom half.
#[inline(always)]
fn place(state: Global<f32>, (row, column): (u32, u32), tile: usize, half: usize) -> Global<[f32; 2]> {
    state.offset(row * DIM + column).offset(8 * (half as u32 * DIM + tile as u32)).cast()
}

#[inline(always)]
fn load_state(params: &Params, slot: i32, head: u32, warp: u32) -> State {
    let mut state = State::zero();
    if slot < 0 {
        return state;
    }
    let (journal, (row, column)) = (params.journal(slot, head), corner(warp));
    let entries = if params.journaled != 0 { journal.cast::<u32>().load_from_l2().min(ENTRIES) } else { 0 };
    for tile in 0..N::<DIM>::TILES {
        let [[a, b], [c, d]] =
            [0, 1].map(|half| place(params.state(slot, head), (row, column), tile, half).load_from_l2());
        state[tile] = [a, b, c, d];
    }
    for entry in 0..warp::shuffle(entries, 0) {
        keep_rolled();
        let (decay, key) = (journal.offset(1 + entry).load_from_l2(), journal.offset(key_row(entry) * DIM));
        let corrections = [0u32, 8].map(|half| key.offset(DIM + row).offset(half).load_from_l2());
        for tile in 0..N::<DIM>::TILES {
            let pair: [f32; 2] = key.offset(column).offset(8 * tile as u32).cast().load_from_l2();
            for at in 0..4 {
                state[tile][at] = fma(corrections[at / 2], pair[at % 2], state[tile][at] * decay);
            }
        }
    }
    state
}

/// Multiplies each token's column by its element of `factors`.
#[inline(always)]
fn scale_tokens(sums: &mut ByToken, factors: Shared<f32>) {
    for tile in 0..N::<CHUNK>::TILES {
        let pair: [f32; 2] = factors.offset(warp::lane() % 4 * 2).offset(8 * tile as u32).cast().load();
        for at in 0..4 {
            sums[tile][at] *= pair[at % 2];
        }
    }
}

/// `V - diag(g) K S`: what the state before the chunk fails to recall.
#[inline(always)]
fn misses(known: &ByToken, values: Tokens, decays: Shared<f32>, warp: u32) -> Fragment<F16, N<CHUNK>> {
    let mut misses = Fragment::from_fn(|_| [0; 4]);
    for step in 0..N::<CHUNK>::STEPS {
        let [top, bottom] = values.load_transposed::<F16>(16 * step as u32, 0, warp);
        for side in 0..2 {
            let tile = 2 * step + side;
            let decays: [f32; 2] = decays.offset(warp::lane() % 4 * 2).offset(8 * tile as u32).cast().load();
            for half in 0..2 {
                let pair = [top[side], bottom[side]][half];
                let miss = |at: usize| fma(-decays[at], known[tile][2 * half + at], F16::unpack(pair)[at]);
                misses[step][2 * side + half] = F16::pack(miss(0), miss(1));
            }
        }
    }
    misses
}

/// The warpgroups take turns at a chunk's first products. In step, they would leave the tensor cores idle together.
#[inline(always)]
fn await_turn(warp: u32) {
    block::barrier_sync(2 + warp / 4, 32 * WARPS);
}

#[inline(always)]
fn pass_turn(warp: u32) {
    block::barrier_arrive(3 - warp / 4, 32 * WARPS);
}

/// Takes in a chunk, and gives what its queries recall.
#[inline(always)]
fn take_chunk(state: &mut State, stage: Slot, warp: u32) -> ByToken {
    let (queries, keys): (Tokens, Tokens) = (stage.tile(QUERIES), stage.tile(KEYS));
    let (solver, mixer): (Square, Square) = (stage.tile(KEY_HEAD_BYTES + SOLVER), stage.tile(KEY_HEAD_BYTES + MIXER));
    let since_start = stage.bytes().offset(KEY_HEAD_BYTES + DECAYS).cast::<f32>();

    let rounded = state.round::<F16>();
    let (mut known, mut recalled) = (ByToken::zero(), ByToken::zero());
    await_turn(warp);
    wgmma::fence();
    wgmma::set_product_transposed(&mut known, &rounded, keys);
    wgmma::set_product_transposed(&mut recalled, &rounded, queries);
    wgmma::commit();
    wgmma::wait::<0>();
    pass_turn(warp);
    wgmma::settle(&mut known);
    wgmma::settle(&mut recalled);

    let misses = misses(&known, stage.tile(KEY_HEAD_BYTES + VALUES), since_start, warp);
    let mut corrections = ByToken::zero();
    wgmma::fence();
    wgmma::set_product_transposed(&mut corrections, &misses, solver);
    wgmma::commit();
    let decay = since_start.offset(CHUNK - 1).load();
    for element in state.as_flattened_mut() {
        *element *= decay;
    }
    wgmma::settle(state);
    scale_tokens(&mut recalled, since_start);
    wgmma::settle(&mut recalled);
    wgmma::wait::<0>();
    wgmma::settle(&mut corrections);

    scale_tokens(&mut corrections, since_start.offset(CHUNK));
    let at_end = corrections.round::<F16>();
    wgmma::fence();
    wgmma::add_product_transposed(&mut recalled, &misses, mixer);
    wgmma::add_product(state, &at_end, keys);
    wgmma::commit();
    wgmma::wait::<0>();
    wgmma::settle(state);
    wgmma::settle(&mut recalled);
    recalled
}

#[inline(always)]
pub fn update(params: &Params, warp: u32) {
    let (mut stages, mut outputs) = (stages(), recalled());
    if warp >= 4 {
        pass_turn(warp);
    }
    loop {
        stages.peek().wait_full();
        let (request, head) = read_record(stages.peek());
        if request.tokens == 0 {
            if warp < 4 {
                await_turn(warp);
            }
            return;
        }
        let mut state = load_state(params, request.source, head, warp);
        let (request, head) = loop {
            keep_rolled();
            let stage = stages.take();
            stage.wait_full();
            let recalled = take_chunk(&mut state, stage, warp);
            // Read again, so that it takes no registers in the products.
            let (left, head) = read_record(stage);
            arrive_in_two(stage.empty());
            output::hand_over(outputs.take(), &recalled, warp);
            if left.tokens <= CHUNK {
                break (left, head);
            }
        };
        let corner = corner(warp);
        for tile in 0..N::<DIM>::TILES {
            for half in 0..2 {
                let pair = [state[tile][2 * half], state[tile][2 * half + 1]];
                place(params.state(request.destination, head), corner, tile, half).store(pair);
            }
        }
        if params.journaled != 0 {
            // Every warp must have read the journal's length, in case this is the same slot.
            block::barrier_sync(1, 32 * WARPS);
            if warp == 0 && warp::lane() == 0 {
                params.journal(request.destination, head).cast::<u32>().store(0);
            }
        }
    }
}
