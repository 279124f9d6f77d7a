//! The `mma.sync` kernel for every shape that is not plain: FP8 and latent caches, other head sizes, and trees.
//!
//! Each warp takes a *slab* of 128 columns of the keys and of the values, so its registers do not grow with the head.
//! The warps that cover a head are a *team*, and add up their shares of the scores. In a narrow piece the teams take
//! different keys of each block. In a wide one they take 16 rows each, and all the keys.

#[cfg(not(wustite_family = "invariant"))]
pub mod entries;
mod finish;
mod invariant;
pub(crate) mod layout;
mod pipeline;
mod products;

use wustite_simt::{Accumulator, Size, block};

use self::layout::Layout;
use self::pipeline::Pipeline;
use self::products::{accumulate, add_shares, amplify, load_queries, score};
use super::extras::{Extras, Side};
use super::invariant::Carry;
use super::invariant::segments::Segments;
use super::params::Params;
use super::softmax::{Softmax, rescale};
use super::warps::{NARROW_ROWS, pin_registers};
use super::work::Piece;

const WARPS: u32 = 4;
pub(crate) const THREADS: u32 = 32 * WARPS;
pub const LEAST_STAGES: u32 = 2;
pub const MOST_STAGES: u32 = 4;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct GeneralParams {
    pub params: Params,
    pub extras: Extras,
}

#[derive(Clone, Copy)]
struct Role {
    team: u32,
    /// Which slab it has.
    member: u32,
}

impl Role {
    #[inline(always)]
    fn first_row<S: Layout>(&self, piece: &Piece) -> u32 {
        if !S::INVARIANT && piece.rows <= NARROW_ROWS { 0 } else { NARROW_ROWS * self.team }
    }
}

/// Brings what the next piece will wait for into L2: its queries, and the piece after it.
#[inline(always)]
fn prefetch(GeneralParams { params, extras }: &GeneralParams, next: &Piece) {
    let (row, chunk) = (block::thread() / 2, (block::thread() % 2 * 8).min(extras.chunks[Side::Queries as usize] - 1));
    params.queries.base.offset(params.query_offset(next, row.min(next.rows - 1))).offset(16 * chunk).prefetch();
    params.workspace.pieces.offset(next.next).prefetch();
}

#[inline(always)]
pub(crate) fn attend<S: Layout>(all @ GeneralParams { params, extras }: &GeneralParams) {
    let warp = block::warp() % WARPS;
    let role = Role { team: warp / S::MEMBERS, member: warp % S::MEMBERS };
    let mut piece = params.first_piece();
    if piece.rows == 0 {
        return;
    }
    let mut queries = load_queries::<S>(all, &piece, role);
    // Loaded with the queries, and so waited for once.
    let scales_of = |piece: &Piece| [Side::Keys, Side::Values].map(|side| extras.scale::<S>(side, piece));
    let mut scales = scales_of(&piece);
    let mut pipeline = Pipeline::<S>::start(all, piece);
    while piece.rows != 0 {
        let following = piece.following(&params.workspace);
        let (scaled, value_scale) = (&params.with_key_scale(scales[0] * S::SCALE_FACTOR), scales[1]);
        let first_row = role.first_row::<S>(&piece);
        let narrow = S::TEAMS == 1 || !S::INVARIANT && piece.rows <= NARROW_ROWS;
        let (mut softmax, mut sums) = (Softmax::<S>::new(params, &piece, first_row), Accumulator::zero());
        pin_registers(&mut queries, params, true);
        amplify::<S>(&mut queries);
        if S::FP8 && following.rows != 0 {
            prefetch(all, &following);
        }
        let mut start = piece.start;
        let last_stage = loop {
            let stage = pipeline.next_block(all);
            let mut first_key = if narrow { role.team * S::TeamKeys::VALUE } else { 0 };
            // A team with no rows goes along. A way round the loop would cost a copy of the sums for each block.
            loop {
                wustite_simt::keep_rolled();
                let scores = &mut score::<S>(&queries, stage, role, first_key);
                if S::MEMBERS > 1 {
                    add_shares::<S>(scores, role, narrow || first_key == 0);
                }
                softmax.prepare(scaled, scores, start + first_key);
                if !S::INVARIANT {
                    extras.hide_branches(params, || piece, first_row, scores, start + first_key);
                }
                rescale(&mut sums, softmax.weigh(scaled, scores));
                let mut weights = scores.round();
                amplify::<S>(&mut weights);
                accumulate::<S>(&mut sums, &weights, stage, role, first_key);
                first_key += S::TeamKeys::VALUE;
                if narrow || first_key == S::BlockKeys::VALUE {
                    break;
                }
            }
            start += S::BlockKeys::VALUE;
            if start >= piece.end {
                break stage;
            }
            if S::INVARIANT && Segments::new(params.mask).starts_at(start) {
                Carry::close_segment::<S>(params, &piece, softmax.restart(), &mut sums, invariant::seat(role), start);
            }
        };
        scales = scales_of(&following);
        queries = load_queries::<S>(all, &following, role);
        if S::INVARIANT {
            invariant::finish(all, &piece, &mut softmax, &mut sums, role);
        } else {
            finish::finish(all, &piece, &softmax, &sums, role, (last_stage, value_scale));
        }
        piece = following;
    }
}
