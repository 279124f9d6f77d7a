//! The persistent product for a layer of experts: each [`Band`] of sorted rows meets its own expert's weights.
//!
//! The rings and the main loops are those of the plain product. Tokens are gathered as they are loaded, and each band
//! takes the narrowest `wgmma` that holds it, so a light expert or a remainder costs little.

pub mod entries;
mod epilogue;
mod producer;

use wustite_simt::math::opaque;
use wustite_simt::tma::MapRef;
use wustite_simt::{Divisor, Global, Size, block, grid, warp, wgmma};

use super::epilogue::{Factors, consumer_thread};
use super::products::{Feed, Product};
use super::schedule::Patch;
use crate::common::experts::{Band, Gate};

/// The most rows in a band.
const MAX_ROWS: u32 = 256;
/// Of a box of sorted rows: the least width.
pub const BOX_ROWS: u32 = 32;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// Its matrix is every expert's, one below another, and its tokens are the sorted rows. Its first map is used only if
    /// `x` is sorted, and its `outputs` are one expert's. With an interleaved gate it is not gated, and so has twice those
    /// of `y`. Constant weights mean that the bands are constant too.
    pub product: super::Params,
    pub x: Global<u8>,
    /// Each sorted row's place in `x`, or null if that is sorted.
    pub sources: Global<u32>,
    pub bands: Global<[u32; 2]>,
    pub band_count: Global<u32>,
    pub gate: Gate,
    /// For each band.
    pub output_tiles: Divisor,
    /// In chunks of 16 bytes, of which `x` spans under 2^32.
    pub x_stride_chunks: u32,
    pub row_bytes: u32,
    /// Of one expert's matrix.
    pub expert_rows: u32,
    /// What a slot of tokens holds: one of the kernel's widths, and no less than any band.
    pub band_rows: u32,
    pub interleaved: u32,
    /// That there is room for, so that bands can be fetched before their count is known.
    pub last_band: u32,
    /// Equal captures must be equal to the byte.
    pub padding: [u32; 3],
}

const _: () = assert!(core::mem::offset_of!(Params, padding) + 12 == size_of::<Params>(), "no padding");

impl Params {
    /// Calls `visit` with each of this block's tiles. Those of a band are neighbours, so its tokens stay in L2, and so
    /// are an expert's bands. Each lane fetches the band of one of the next 32 tiles.
    #[inline(always)]
    fn for_each_patch(&self, mut visit: impl FnMut(Patch)) {
        let fetch = |first: u32| {
            let band = self.output_tiles.quotient(first + warp::lane() * grid::blocks());
            self.bands.offset(band.min(self.last_band)).load_from_l2()
        };
        let (mut index, mut lane, mut fetched) = (grid::block(), 0, fetch(grid::block()));
        // Through shuffles, so that the compiler knows them to be the same across the warp.
        let tiles = warp::shuffle(self.band_count.load_from_l2(), 0) * self.output_tiles.get();
        while index < tiles {
            if lane == 32 {
                (lane, fetched) = (0, fetch(index));
            }
            let band = Band::decode([warp::shuffle(fetched[0], lane), warp::shuffle(fetched[1], lane)]);
            let first_output = self.output_tiles.div_rem(index).1 * self.product.tile_outputs;
            (index, lane) = (index + grid::blocks(), lane + 1);
            visit(Patch { group: band.expert, first_token: band.first_row, tokens: band.rows, first_output });
        }
    }

    /// The same patch, with its outputs counted through all the experts' weights.
    #[inline(always)]
    fn among_weights(&self, patch: Patch) -> Patch {
        Patch { first_output: patch.group * self.expert_rows + patch.first_output, ..patch }
    }
}

#[inline(always)]
fn consume<P: Product>(params: &Params, patch: Patch, feed: &mut Feed) {
    // Opaque, or what follows from it takes registers all through the main loop.
    let factors = Factors::load::<P>(&params.product, params.among_weights(patch), opaque(consumer_thread()));
    let sums = P::multiply(feed, params.product.steps);
    epilogue::finish::<P>(params, patch, factors, &sums);
}

/// The four products differ only in their tokens, which do not fall. A kernel with fewer widths repeats its last.
/// An SM has room for `BLOCKS` of it.
#[inline(always)]
fn gemm<const BLOCKS: u32, A: Product, B: Product, C: Product, D: Product>(params: &Params, maps: MapRef) {
    // SAFETY: the parameters start with two maps.
    let weight_map = unsafe { maps.offset(1) };
    let (warp, layout) = (block::warp(), &params.product.layout);
    let widths = [A::Tokens::VALUE, B::Tokens::VALUE, C::Tokens::VALUE, D::Tokens::VALUE];
    let width_for =
        |tokens: u32| widths.into_iter().rev().fold(widths[3], |wide, it| if tokens <= it { it } else { wide });
    if block::thread() == 0 && A::CODEC.is_none() {
        weight_map.prefetch();
    }
    let is_sorted = params.sources.is_null();
    if block::thread() == 0 && is_sorted {
        maps.prefetch();
    }
    layout.init_gathered_barriers(if is_sorted { 1 } else { producer::GATHERERS });
    block::sync();
    if warp < 4 {
        if BLOCKS == 1 {
            wgmma::registers_down::<40>();
        } else {
            wgmma::registers_down::<32>();
        }
        if warp < 2 {
            producer::load_weights::<A>(params, weight_map, warp);
        } else if !is_sorted {
            producer::gather_tokens::<A>(params, warp - 2, width_for);
        } else if warp == 2 {
            producer::load_tokens::<A>(params, maps, width_for);
        }
    } else {
        if BLOCKS == 1 {
            wgmma::registers_up::<232>();
        } else {
            wgmma::registers_up::<104>();
        }
        grid::wait_for_previous();
        grid::launch_dependents();
        let mut feed = Feed::gathered(&params.product, params.band_rows, warp / 4 - 1, warp % 4);
        params.for_each_patch(|patch| {
            let takes = |index: usize| widths[index] < widths[3] && patch.tokens <= widths[index];
            if takes(0) {
                consume::<A>(params, patch, &mut feed);
            } else if takes(1) {
                consume::<B>(params, patch, &mut feed);
            } else if takes(2) {
                consume::<C>(params, patch, &mut feed);
            } else {
                consume::<D>(params, patch, &mut feed);
            }
        });
    }
}
