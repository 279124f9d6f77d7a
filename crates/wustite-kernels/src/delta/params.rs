//! The parameters of a run, which all its kernels share.

use wustite_simt::{Divisor, Global, Half, block, grid};

use super::DIM;
use super::slot::JOURNAL_ROWS;
use crate::common::status::{Code, Status};

/// Dense rows, a number of bytes apart.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    pub base: Global<u8>,
    pub stride: u64,
}

impl Matrix {
    pub const NULL: Self = Self { base: Global::NULL, stride: 0 };

    #[inline(always)]
    pub fn row(self, row: u32) -> Global<u8> {
        self.base.offset(row as u64 * self.stride)
    }

    /// The 16-bit columns from `first` on.
    #[inline(always)]
    pub fn columns(self, first: u32) -> Self {
        Self { base: self.base.offset(2 * first), ..self }
    }
}

/// A matrix that is given as it is, or as the sum of two terms.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub first: Matrix,
    /// The bytes from an element of the first term to that of the last.
    pub apart: u64,
    /// 1 or 2.
    pub count: u64,
}

impl Terms {
    pub const NULL: Self = Self { first: Matrix::NULL, apart: 0, count: 0 };

    /// It has no branch, so that several loads are in flight together.
    #[inline(always)]
    pub fn get<H: Half>(self, row: u32, column: u32) -> f32 {
        let at = self.first.columns(column).row(row);
        let [first, last] = [at, at.offset(self.apart)].map(|term| H::unpack(term.cast::<u16>().load() as u32)[0]);
        first + if self.count == 2 { last } else { 0.0 }
    }
}

/// A vector of F32, or of the activations' type.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Floats {
    pub base: Global<u8>,
    /// 2 or 4.
    pub element_bytes: u64,
}

impl Floats {
    pub const NULL: Self = Self { base: Global::NULL, element_bytes: 0 };

    #[inline(always)]
    pub fn at(self, index: u32) -> Global<u8> {
        self.base.offset(index * self.element_bytes as u32)
    }

    /// It has no branch, so that several loads are in flight together.
    #[inline(always)]
    pub fn get<H: Half>(self, index: u32) -> f32 {
        let first = self.at(index);
        let last = first.offset(self.element_bytes - 2);
        let (low, high) = (first.cast::<u16>().load_from_l2() as u32, last.cast::<u16>().load_from_l2() as u32);
        if self.element_bytes == 4 { f32::from_bits(low | high << 16) } else { H::unpack(low)[0] }
    }
}

/// What `planner` leaves for the runs.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Lists {
    /// A [`Counts`], and then the step's tokens and its pool's slots. A rejected step has zeros.
    pub header: Global<[u32; 4]>,
    /// The requests of a few tokens.
    pub short: Global<[u32; 4]>,
    /// Each other request's first chunk, the longest request first.
    pub long: Global<u32>,
    /// Those requests' chunks in the same order, each as what is left of its request.
    pub chunks: Global<[u32; 4]>,
    /// For each chunk and value head, whether it is prepared and not yet taken.
    pub ready: Global<u32>,
}

/// The lengths of the [`Lists`].
#[derive(Clone, Copy)]
pub struct Counts {
    pub short: u32,
    pub long: u32,
    pub chunks: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    pub lists: Lists,
    pub states: Matrix,
    /// A row is a slot, whose tokens lie `history_stride` bytes apart.
    pub history: Matrix,
    pub history_stride: u64,
    /// `[channels, 4]`. It is absent for the bare recurrence, as are the other weights, `z` and `history`.
    pub conv: Global<u8>,
    pub a_log: Floats,
    pub dt_bias: Floats,
    pub norm: Floats,
    pub q: Matrix,
    pub k: Matrix,
    pub v: Matrix,
    pub z: Matrix,
    /// The bare recurrence has the log of the decay here and beta in `b`, both in F32 and in one term.
    pub a: Terms,
    pub b: Terms,
    pub out: Matrix,
    /// Two for each request of a list and each key head. They count the value heads that have read its history.
    pub readers: Global<u32>,
    /// Hands out the long requests' heads.
    pub ticket: Global<u32>,
    /// The prepared chunks of each key head, and of each value head.
    pub prepared_keys: Global<u8>,
    pub prepared_values: Global<u8>,
    /// Absent if the host knows that the run covers the step.
    pub status: Status,
    pub key_heads: Divisor,
    pub value_heads: Divisor,
    pub group: Divisor,
    pub tokens: u32,
    pub slots: u32,
    pub scale: f32,
    pub epsilon: f32,
    pub normalize: u32,
    pub journaled: u32,
    /// The multiprocessors that are left to the scan while a lone long request's chunks are prepared.
    pub spared: u32,
    /// Whether the recurrent kernel has shared memory for its next item's state.
    pub stages_states: u32,
    /// Equal captures must be equal to the byte.
    pub padding: u32,
}

impl Params {
    /// Whether the run has the convolution, the gates' formulas and the output norm.
    #[inline(always)]
    pub fn is_fused(&self) -> bool {
        !self.conv.is_null()
    }

    /// The step's work, or none if this run's arrays are too small for it.
    #[inline(always)]
    pub fn counts(&self) -> Counts {
        let [short, long, chunks, _] = self.lists.header.load_from_l2();
        let [tokens, slots] = self.lists.header.offset(1u32).cast::<[u32; 2]>().load_from_l2();
        if tokens <= self.tokens && slots <= self.slots {
            return Counts { short, long, chunks };
        }
        if grid::block() == 0 && block::thread() == 0 && !self.status.0.is_null() {
            match tokens > self.tokens {
                true => self.status.report(Code::TokenCount, self.tokens, tokens as i32),
                false => self.status.report(Code::StatePoolSize, self.slots, slots as i32),
            }
        }
        Counts { short: 0, long: 0, chunks: 0 }
    }

    /// The size of one head's state, with its journal if it has one.
    #[inline(always)]
    pub fn head_bytes(&self) -> u32 {
        4 * DIM * (DIM + self.journaled * JOURNAL_ROWS)
    }

    #[inline(always)]
    pub fn state(&self, slot: i32, head: u32) -> Global<f32> {
        self.states.row(slot as u32).offset(head * self.head_bytes()).cast()
    }

    #[inline(always)]
    pub fn journal(&self, slot: i32, head: u32) -> Global<f32> {
        self.state(slot, head).offset(DIM * DIM)
    }
}
