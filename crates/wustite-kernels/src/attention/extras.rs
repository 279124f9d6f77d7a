//! What a general kernel learns at run time, and a plain one has no use for.

use wustite_simt::math::opaque;
use wustite_simt::{Global, warp};

use super::gather::Place;
use super::params::{Heads, Params};
use super::shape::Shape;
use super::tree::MAX_NODES;
use super::work::Piece;
use crate::common::e4m3::{Scales, is_scale};

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Extras {
    /// Within one page. Values of another size than the keys have their own strides.
    pub values: Heads,
    pub value_page_stride: u64,
    /// Of the keys, and of the values.
    pub scales: [Scales; 2],
    /// Each query token's [`hidden_keys`](super::tree::hidden_keys), or null if the plan has no trees.
    pub hidden: Global<u64>,
    /// Of 16 bytes, in a row of each [`Side`]. The rest of the kernel's head size is filled with zeros.
    pub chunks: [u32; 3],
    pub output_chunks: u32,
    /// The caller's. With trees, that of [`Params::mask`] is wider, to cover every depth.
    pub window: i32,
    /// Of the `mma.sync` kernel's pipeline.
    pub stages: u32,
}

/// The rows that a kernel copies.
#[derive(Clone, Copy)]
pub enum Side {
    Keys,
    Values,
    Queries,
}

/// [`Extras`], or nothing. Code that plain and general kernels share asks this.
///
/// Even a branch that the optimiser removes can change how it orders the rest, so such code tests `GENERAL` first.
pub trait Options {
    const GENERAL: bool;

    fn general(&self) -> Option<&Extras>;

    #[inline(always)]
    fn has_chunk(&self, side: Side, chunk: u32) -> bool {
        self.general().is_none_or(|extras| chunk < extras.chunks[side as usize])
    }

    #[inline(always)]
    fn has_output_chunk(&self, chunk: u32) -> bool {
        self.general().is_none_or(|extras| chunk < extras.output_chunks)
    }

    /// Whether a piece stores this chunk of its rows. A slot has the kernel's whole head size.
    #[inline(always)]
    fn stores_chunk(&self, piece: &Piece, chunk: u32) -> bool {
        self.has_output_chunk(chunk) || piece.split != 0
    }

    /// In bytes, from the start of the keys or of the values.
    #[inline(always)]
    fn offset(&self, params: &Params, side: Side, place: &Place, kv_head: u32) -> u64 {
        match (self.general(), side) {
            (Some(Extras { values, value_page_stride, .. }), Side::Values) => {
                (place.page as u64).wrapping_mul(*value_page_stride).wrapping_add(values.offset(place.token, kv_head))
            }
            _ => place.offset(params, kv_head),
        }
    }
}

impl Options for () {
    const GENERAL: bool = false;

    #[inline(always)]
    fn general(&self) -> Option<&Extras> {
        None
    }
}

impl Options for Extras {
    const GENERAL: bool = true;

    #[inline(always)]
    fn general(&self) -> Option<&Extras> {
        Some(self)
    }
}

impl Extras {
    /// The piece without the keys that only the trees' wider window took in, and that no query sees.
    #[inline(always)]
    pub fn trim(&self, piece: Piece) -> Piece {
        Piece { floor: (piece.floor as i32).max(piece.first_position + 1 - self.window) as u32, ..piece }
    }

    /// A bad scale spoils its head's results, so that it cannot pass unseen.
    #[inline(always)]
    pub fn scale<S: Shape>(&self, side: Side, piece: &Piece) -> f32 {
        if !S::FP8 {
            return 1.0;
        }
        let scale = self.scales[side as usize % 2].of(piece.kv_head, |at| at.load());
        if is_scale(scale) { scale } else { f32::NAN }
    }

    /// The parameters for a piece's softmax, whose products lack the keys' scale.
    #[inline(always)]
    pub fn for_softmax<S: Shape>(&self, params: &Params, piece: &Piece) -> Params {
        params.with_key_scale(self.scale::<S>(Side::Keys, piece))
    }

    /// Hides a tree's other branches, and what the window has passed at each row's depth. The warp has 16 rows from
    /// `first_row` on. Few blocks need this, so it keeps nothing in registers from one to the next.
    #[inline(always)]
    pub fn hide_branches(
        &self,
        params: &Params,
        piece: impl Fn() -> Piece,
        first_row: u32,
        scores: &mut [[f32; 4]],
        first_key: u32,
    ) {
        if self.hidden.is_null() {
            return;
        }
        let piece = &piece();
        let token_of = |row: u32| params.unpack_row(piece, (first_row + row).min(piece.rows - 1)).0;
        let root = piece.first_position - first_key as i32;
        let clear_keys = root + token_of(0).saturating_sub(MAX_NODES) as i32;
        if !warp::any((clear_keys < 8 * scores.len() as i32) | (root + token_of(15) as i32 >= self.window)) {
            return;
        }
        for half in 0..2 {
            let token = token_of(8 * half as u32 + warp::lane() / 4);
            let hidden = self.hidden.offset(piece.first_token + token).load();
            let reach = self.window + hidden.count_ones() as i32;
            // Opaque, or each column's distance takes a register all through the main loop.
            let own = opaque((root + token as i32 - (warp::lane() % 4 * 2) as i32) as u32) as i32;
            for (index, tile) in scores.iter_mut().enumerate() {
                for column in 0..2 {
                    let back = own - (8 * index + column) as i32;
                    let hides = (back >= reach) | (hidden.unbounded_shr(back as u32) & 1 != 0);
                    tile[2 * half + column] = if hides { f32::NEG_INFINITY } else { tile[2 * half + column] };
                }
            }
        }
    }
}
