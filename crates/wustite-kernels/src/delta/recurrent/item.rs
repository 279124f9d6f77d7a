//! One value head of a request, and what both kernels do for it. Sharing this gives them the same bits.

use core::array::from_fn;

use wustite_simt::math::{exp2, fma, opaque, rsqrt};
use wustite_simt::{Half, Shared, block, copy, keep_rolled, warp};

use super::state::{State, THREADS};
use crate::delta::DIM;
use crate::delta::gates::{Gates, silu};
use crate::delta::params::Params;
use crate::delta::request::Request;
use crate::delta::slot::{ENTRIES, JOURNAL_ROWS, key_row};
use crate::delta::window::{Channels, Four, narrow, normalized, sum_of_squares, widen};

// What a token is prepared into, by a warp for each.
pub const QUERY: u32 = 0;
pub const KEY: u32 = 1;
pub const VALUE: u32 = 2;
pub const GATES: u32 = 3;

/// A row of shared memory, which is as long as a head.
#[inline(always)]
pub fn row(row: u32) -> Shared<f32> {
    Shared::at(4 * DIM * row)
}

/// This lane's part of a row.
#[inline(always)]
pub fn lane_of(index: u32) -> Shared<[f32; 4]> {
    row(index).cast().offset(warp::lane())
}

/// This lane's weights of the output norm.
#[inline(always)]
pub fn load_norm<H: Half>(params: &Params) -> [f32; 4] {
    let column = 4 * opaque(warp::lane());
    from_fn(|i| params.norm.get::<H>(column + i as u32))
}

/// What this lane's channels of a normalised output are multiplied by.
#[inline(always)]
pub fn output_factors<H: Half>(norm: [f32; 4], z: Four) -> [f32; 4] {
    let z = widen::<H>(z);
    from_fn(|i| norm[i] * silu(z[i]))
}

/// Takes in a journal that has landed in shared memory, and returns its number of entries.
#[inline(always)]
pub fn replay(state: &mut State, journal: Shared<f32>) -> u32 {
    let entries = journal.cast::<u32>().load().min(ENTRIES);
    for entry in 0..entries {
        keep_rolled();
        let key = journal.offset(key_row(entry) * DIM);
        state.replay(journal.offset(1 + entry).load(), key, key.offset(DIM));
    }
    entries
}

#[derive(Clone, Copy)]
pub struct Item {
    /// The request's place in its list.
    index: u32,
    pub request: Request,
    pub head: u32,
    key_head: u32,
}

impl Item {
    #[inline(always)]
    pub fn new(params: &Params, number: u32, load: impl Fn(u32) -> Request) -> Self {
        let (index, head) = params.value_heads.div_rem(number);
        Self { index, request: load(index), head, key_head: params.group.quotient(head) }
    }

    /// The same item, hidden from the optimiser, which would keep every address that follows from it in a register.
    #[inline(always)]
    pub fn afresh(self) -> Self {
        let request = Request::from_words(self.request.words().map(opaque));
        Self { request, head: opaque(self.head), key_head: opaque(self.key_head), ..self }
    }

    #[inline(always)]
    pub fn channels(self, params: &Params, part: u32) -> Channels {
        Channels::new(params, part, if part == VALUE { self.head } else { self.key_head })
    }

    #[inline(always)]
    pub fn has_journal(self, params: &Params) -> bool {
        params.journaled != 0 && self.request.source >= 0
    }

    /// Loads the source's state, and starts to copy any journal to `journal`.
    #[inline(always)]
    pub fn load_state(self, params: &Params, journal: Shared<f32>) -> State {
        let source = self.request.source;
        let state = if source >= 0 { State::load(params.state(source, self.head)) } else { State::ZERO };
        self.copy_journal(params, journal);
        state
    }

    #[inline(always)]
    pub fn copy_journal(self, params: &Params, journal: Shared<f32>) {
        let Self { request: Request { source, .. }, head, .. } = self;
        if self.has_journal(params) {
            for round in 0..2 {
                let at = round * THREADS + opaque(block::thread());
                if at < JOURNAL_ROWS * DIM / 4 {
                    copy::start(journal.offset(4 * at), params.journal(source, head).offset(4 * at), true);
                }
            }
            const { assert!(JOURNAL_ROWS * DIM / 4 <= 2 * THREADS) };
            copy::commit();
        }
    }

    /// Gives the destination this state, and an empty journal.
    #[inline(always)]
    pub fn store_state(self, params: &Params, state: &State) {
        state.store(params.state(self.request.destination, self.head));
        if opaque(params.journaled) != 0 && block::thread() == 0 {
            params.journal(self.request.destination, self.head).cast::<u32>().store(0);
        }
    }

    /// What the recurrence takes of a part, for `RUN` tokens from `position`.
    #[inline(always)]
    pub fn load_part<H: Half, const RUN: usize>(self, params: &Params, part: u32, position: u32) -> [[f32; 4]; RUN] {
        let mut tokens = self.channels(params, part).load::<H, RUN>(params, self.request, position, silu);
        if part != VALUE && params.normalize != 0 {
            for token in &mut tokens {
                *token = normalized(*token);
            }
        }
        if part == QUERY {
            tokens.as_flattened_mut().iter_mut().for_each(|x| *x *= params.scale);
        }
        tokens
    }

    /// A token's decay and beta.
    #[inline(always)]
    pub fn load_gates<H: Half>(self, params: &Params, position: u32) -> [f32; 2] {
        let gates = Gates::load::<H>(params, self.request.first_token + position, self.head);
        [exp2(gates.log2_decay), gates.beta]
    }

    #[inline(always)]
    pub fn load_z(self, params: &Params, position: u32) -> Four {
        let columns = params.z.columns(self.head * DIM + 4 * opaque(warp::lane()));
        columns.row(self.request.first_token + position).cast().load()
    }

    /// Stores what a token's query recalled, through the gated norm if the run has one.
    #[inline(always)]
    pub fn store_output<H: Half>(self, params: &Params, position: u32, mut out: [f32; 4], factors: [f32; 4]) {
        if params.is_fused() {
            let inverse = rsqrt(fma(sum_of_squares(out), 1.0 / DIM as f32, params.epsilon));
            out = from_fn(|i| out[i] * inverse * factors[i]);
        }
        let columns = params.out.columns(self.head * DIM + 4 * opaque(warp::lane()));
        columns.row(self.request.first_token + position).cast::<Four>().store(narrow::<H>(out));
    }

    /// This block's turn with the history of a part, in lane 0.
    ///
    /// Value heads share the history of their queries and keys, so in place their turns are the order in which they
    /// have read it. This warp must have used what it read.
    #[inline(always)]
    pub fn take_turn(self, params: &Params, part: u32) -> u32 {
        let last = params.group.get() - 1;
        let mut turn = if part == VALUE { last } else { self.head - self.key_head * params.group.get() };
        if part != VALUE && last > 0 && self.request.source == self.request.destination && warp::lane() == 0 {
            let readers = params.readers.offset(2 * (self.index * params.key_heads.get() + self.key_head) + part);
            turn = readers.take_ticket(last);
        }
        turn
    }

    /// Writes the history of a part, if this block's turn was the last.
    #[inline(always)]
    pub fn end_turn(self, params: &Params, part: u32, turn: u32) {
        if warp::shuffle(turn, 0) == params.group.get() - 1 {
            self.channels(params, opaque(part)).keep_history(params, self.request);
        }
    }
}
