//! One warp's products, over its slab of the columns. FP8 is widened in registers on the way.

use wustite_simt::mma::multiply;
use wustite_simt::{Accumulator, Columns, Fragment, Half, N, Shared, Tile, block, warp};

use super::layout::{KeyTile, Layout, SHARES_START, Slab, SlabTile};
use super::{GeneralParams, Role};
use crate::attention::extras::{Options, Side};
use crate::attention::work::Piece;
use crate::common::bricks::power_of_two;
use crate::common::e4m3;
use crate::common::ring::Slot;

/// This thread's share of two rows, in steps of 16 columns: the slab, and then a share of a latent key's tail. A dot
/// product may take its terms in any order, so the columns are those that go with whole chunks of the keys.
pub type Queries = [[u32; 4]; Slab::STEPS + 1];

#[inline(always)]
fn widen<S: Layout>(codes: u32, which: [u32; 2]) -> u32 {
    if S::SKIPS_BIAS { e4m3::widen_bits::<S::Query>(codes, which) } else { e4m3::widen::<S::Query>(codes, which) }
}

/// Applies [`Layout::GAIN`] to a left factor.
#[inline(always)]
pub fn amplify<S: Layout>(steps: &mut [[u32; 4]]) {
    if S::GAIN > 0 {
        let gain = power_of_two::<S::Query>(S::GAIN);
        steps.as_flattened_mut().iter_mut().for_each(|pair| *pair = S::Query::multiply_pairs(*pair, gain));
    }
}

/// The chunk of a slab of keys that a lane loads in its turn. Neighbouring rows then fall in different banks.
#[inline(always)]
fn key_chunk(turn: u32) -> u32 {
    turn / 2 * 8 + warp::lane() % 4 * 2 + turn % 2
}

#[inline(always)]
pub fn load_queries<S: Layout>(GeneralParams { params, extras }: &GeneralParams, piece: &Piece, role: Role) -> Queries {
    let mut queries = [[0; 4]; _];
    for half in 0..2 {
        let row = role.first_row::<S>(piece) + 8 * half as u32 + warp::lane() / 4;
        let from = params.queries.base.offset(params.query_offset(piece, row)).cast::<[u32; 4]>();
        let has = |chunk: u32| row < piece.rows && extras.has_chunk(Side::Queries, chunk);
        for pair in 0..Slab::STEPS / 2 {
            let within = if S::FP8 { 2 * key_chunk(pair as u32 / 2) + pair as u32 % 2 } else { key_chunk(pair as u32) };
            let chunk = role.member * Slab::TILES as u32 + within;
            let words = if has(chunk) { from.offset(chunk).load() } else { [0; 4] };
            for word in 0..4 {
                queries[2 * pair + word / 2][word % 2 * 2 + half] = words[word];
            }
        }
        if S::LATENT && has(tail_chunk::<S>(role)) {
            let words: [u32; 2] = from.offset(tail_chunk::<S>(role)).cast().offset(warp::lane() % 2).load();
            [queries[Slab::STEPS][half], queries[Slab::STEPS][2 + half]] = words;
        }
    }
    queries
}

/// The chunk of a latent key's tail that this lane has half of.
#[inline(always)]
fn tail_chunk<S: Layout>(role: Role) -> u32 {
    S::OUTPUT_CHUNKS + 2 * role.member + warp::lane() % 4 / 2
}

/// This warp's share of `Q K^T`, for the keys from `first_key` on.
#[inline(always)]
pub fn score<S: Layout>(queries: &Queries, stage: Slot, role: Role, first_key: u32) -> Accumulator<S::TeamKeys> {
    let (mut scores, row) = (Accumulator::zero(), warp::lane() / 4);
    let keys: SlabTile<S> = stage.tile(role.member * SlabTile::<S>::BYTES);
    for turn in 0..2 * SlabTile::<S>::PANELS as usize {
        let first = keys.chunk(row, key_chunk(turn as u32 % 2));
        let first = first.offset(SlabTile::<S>::distance(first_key, turn as u32 / 2));
        for (index, tile) in scores.iter_mut().enumerate() {
            let key = first.offset(SlabTile::<S>::distance(8 * index as u32, 0)).load();
            let steps = if S::FP8 { 4 } else { 2 };
            for step in 0..steps {
                let right = match S::FP8 {
                    true => [widen::<S>(key[step], [0, 1]), widen::<S>(key[step], [2, 3])],
                    false => [key[2 * step % 4], key[(2 * step + 1) % 4]],
                };
                *tile = multiply::<S::Query>(queries[steps * turn + step], right, *tile);
            }
        }
    }
    if S::LATENT {
        let keys: KeyTile<S> = stage.tile(0);
        for (index, tile) in scores.iter_mut().enumerate() {
            let chunk = keys.chunk(row, tail_chunk::<S>(role));
            let chunk = chunk.offset(KeyTile::<S>::distance(first_key + 8 * index as u32, 0));
            *tile = multiply::<S::Query>(queries[Slab::STEPS], chunk.cast().offset(warp::lane() % 2).load(), *tile);
        }
    }
    scores
}

/// Adds up the team's shares. Every member adds them in the same order, and so gets the same bits.
#[inline(always)]
pub fn add_shares<S: Layout>(scores: &mut Accumulator<S::TeamKeys>, role: Role, first_in_block: bool) {
    let sync = || block::barrier_sync(1 + role.team, 32 * S::MEMBERS);
    let share = |member: u32, tile: usize| {
        let warp = role.team * S::MEMBERS + member;
        Shared::<[f32; 4]>::at(SHARES_START)
            .offset((warp * S::TeamKeys::TILES as u32 + tile as u32) * 32 + warp::lane())
    };
    // The others must have read the last shares. Between blocks, the pipeline's barrier sees to that.
    if !first_in_block {
        sync();
    }
    scores.iter().enumerate().for_each(|(index, &tile)| share(role.member, index).store(tile));
    sync();
    for (index, tile) in scores.iter_mut().enumerate() {
        *tile = share(0, index).load();
        for member in 1..S::MEMBERS {
            let other = share(member, index).load();
            *tile = core::array::from_fn(|element| tile[element] + other[element]);
        }
    }
}

/// `sums += weights V`. With FP8, each pair of tiles gets the even and the odd ones of its 16 columns.
#[inline(always)]
pub fn accumulate<S: Layout>(
    sums: &mut Accumulator<Slab>,
    weights: &Fragment<S::Query, S::TeamKeys>,
    stage: Slot,
    role: Role,
    first_key: u32,
) {
    // `ldmatrix` transposes 16-bit elements, so it takes two neighbouring codes for one.
    let values: Tile<S::Query, S::BlockKeys, N<64>> = stage.tile(S::VALUES_START + role.member * SlabTile::<S>::BYTES);
    for step in 0..S::TeamKeys::STEPS {
        for load in 0..4 * SlabTile::<S>::PANELS as usize {
            let factors = values.load_transposed::<S::Query>(first_key + 16 * step as u32, 0, load as u32);
            for side in 0..2 {
                let mut add = |tile: usize, right| sums[tile] = multiply::<S::Query>(weights[step], right, sums[tile]);
                if S::FP8 {
                    add(4 * load + 2 * side, factors[side].map(|codes| widen::<S>(codes, [0, 2])));
                    add(4 * load + 2 * side + 1, factors[side].map(|codes| widen::<S>(codes, [1, 3])));
                } else {
                    add(2 * load + side, factors[side]);
                }
            }
        }
    }
}
