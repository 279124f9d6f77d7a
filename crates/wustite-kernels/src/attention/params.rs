//! The arguments of the work kernels.

use wustite_simt::{Divisor, Global, block, grid, warp};

use super::shape::Shape;
use super::work::{EARLY_PAGE_IDS, HEADER_FLAGS, Piece, Workspace};
use crate::common::status::{Code, Status};

/// An array indexed by token and head. Strides are in bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub base: Global<u8>,
    pub token_stride: u64,
    pub head_stride: u64,
}

impl Heads {
    #[inline(always)]
    pub fn offset(&self, token: u32, head: u32) -> u64 {
        (token as u64).wrapping_mul(self.token_stride).wrapping_add((head as u64).wrapping_mul(self.head_stride))
    }

    #[inline(always)]
    pub fn at<T>(&self, token: u32, head: u32) -> Global<T> {
        self.base.offset(self.offset(token, head)).cast()
    }
}

/// Which keys a query sees.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Mask {
    /// How far past its own position: 0 if causal, and otherwise beyond any length.
    pub ahead: i32,
    /// How many keys up to and including its own: beyond any length if there is no window.
    pub window: i32,
}

impl Mask {
    /// More than any length, and still safe to add to one.
    pub const UNLIMITED: i32 = 1 << 29;

    /// The keys, of those below `end`, that the query at `position` sees. The range may be empty or reversed.
    #[inline(always)]
    pub fn visible(&self, position: i32, end: u32) -> (u32, u32) {
        ((position + 1 - self.window).max(0) as u32, ((position + 1 + self.ahead).max(0) as u32).min(end))
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    pub queries: Heads,
    pub out: Heads,
    /// Its base is null if it is not wanted.
    pub lse: Heads,
    /// Within one page. Ragged keys are a single page.
    pub keys: Heads,
    /// With the strides of the keys.
    pub values: Global<u8>,
    pub page_stride: u64,
    /// One logit for each query head, or null.
    pub sinks: Global<f32>,
    pub workspace: Workspace,
    /// Null if the host has proved that `tokens` and `pool_pages` are enough for the step.
    pub status: Status,
    pub group: Divisor,
    pub page_size: Divisor,
    pub mask: Mask,
    pub tokens: u32,
    pub pool_pages: u32,
    /// How many slots there are for partial results.
    pub slots: u32,
    /// From a product, or its capped form, to a base-2 logit.
    pub scale: f32,
    /// From a product to the argument of the cap's tanh. 0 without a cap.
    pub cap_scale: f32,
    /// From a base-2 log-sum-exp to the caller's.
    pub lse_scale: f32,
    /// 64 bits, so that the struct has no padding.
    pub zero: u64,
    /// What [`Shape::GATES`] multiplies the output by the sigmoid of. Its base is null if there is none.
    pub gate: Heads,
}

impl Params {
    /// Waits for the previous kernel, and returns this worker's first piece. It has no rows if the step was rejected,
    /// or does not fit this run's arrays.
    #[inline(always)]
    pub fn first_piece(&self) -> Piece {
        // A small step is one chain of cache misses, so start those that need not wait: each line of the parameters
        // here, and the first page ids along with the piece. `zero` keeps the compiler from dropping the reads.
        let lines = [self.queries.token_stride, self.lse.token_stride, self.page_stride, self.status.0.address()];
        let touched = (lines[0] | lines[1] | lines[2] | lines[3]) as u32 | self.tokens;
        if touched & self.zero as u32 != 0 {
            return Piece::default();
        }
        grid::wait_for_previous();
        let (lane, page_ids) = (warp::lane(), self.workspace.page_ids);
        let piece = Piece::load(self.workspace.pieces.offset(grid::block()));
        let word = self.workspace.header.offset(lane).load();
        let id = if page_ids.is_null() { 0 } else { page_ids.offset(block::thread() * 8 % EARLY_PAGE_IDS).load() };
        grid::launch_dependents();
        let limit = if lane == 0 { self.tokens } else { self.pool_pages };
        if !warp::any(word > if lane < HEADER_FLAGS { limit } else { id & self.zero as u32 }) {
            return piece;
        }
        if word > limit && block::thread() < HEADER_FLAGS && !self.status.0.is_null() {
            self.status.report(if lane == 0 { Code::TokenCount } else { Code::PoolSize }, limit, word as i32);
        }
        Piece { rows: 0, ..piece }
    }

    /// A row of a slot: its log-sum-exp for the columns from `8 * first_chunk` on, and all its values. The
    /// same row of the next slot follows it.
    #[inline(always)]
    pub fn partial<S: Shape>(&self, slot: u32, row: u32, first_chunk: u32) -> (Global<u32>, Global<[u32; 4]>) {
        let (workspace, index) = (&self.workspace, row as u64 * self.slots as u64 + slot as u64);
        let half = const { if S::OUTPUT_CHUNKS > 32 { S::OUTPUT_CHUNKS as u64 / 2 } else { 16 } };
        (
            workspace.partial_lse.offset(2 * index + first_chunk as u64 / half),
            workspace.partial_out.offset(index * S::OUTPUT_CHUNKS as u64),
        )
    }

    /// The token within its request, and the query head, of a piece's row.
    #[inline(always)]
    pub fn unpack_row(&self, piece: &Piece, row: u32) -> (u32, u32) {
        let (token, member) = self.group.div_rem(piece.first_row + row);
        (token, piece.kv_head * self.group.get() + member)
    }

    /// The offset in bytes of a row's query.
    #[inline(always)]
    pub fn query_offset(&self, piece: &Piece, row: u32) -> u64 {
        let (token, head) = self.unpack_row(piece, row);
        self.queries.offset(piece.first_token + token, head)
    }

    /// For a softmax whose products lack this factor.
    #[inline(always)]
    pub fn with_key_scale(&self, factor: f32) -> Self {
        let scale = if self.cap_scale == 0.0 { self.scale * factor } else { self.scale };
        Self { scale, cap_scale: if self.cap_scale == 0.0 { 0.0 } else { self.cap_scale * factor }, ..*self }
    }
}
