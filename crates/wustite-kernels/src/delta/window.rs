//! The causal convolution of one head by one warp. Each lane has four neighbouring channels.

use core::array::from_fn;

use wustite_simt::math::{fma, rsqrt};
use wustite_simt::{Global, Half, warp};

use super::gates::L2_EPSILON;
use super::params::{Matrix, Params};
use super::request::{CONTINUES, Request};
use super::{DIM, HISTORY};

/// A lane's channels of one token, as they are stored.
pub type Four = [u32; 2];

#[inline(always)]
pub fn widen<H: Half>(four: Four) -> [f32; 4] {
    let ([a, b], [c, d]) = (H::unpack(four[0]), H::unpack(four[1]));
    [a, b, c, d]
}

#[inline(always)]
pub fn narrow<H: Half>([a, b, c, d]: [f32; 4]) -> Four {
    [H::pack(a, b), H::pack(c, d)]
}

/// The sum of the squares of a head's channels.
#[inline(always)]
pub fn sum_of_squares([a, b, c, d]: [f32; 4]) -> f32 {
    warp::reduce::<32>(fma(a, a, b * b) + fma(c, c, d * d), |a, b| a + b)
}

/// Scales a head to unit length.
#[inline(always)]
pub fn normalized(head: [f32; 4]) -> [f32; 4] {
    let factor = rsqrt(sum_of_squares(head) + L2_EPSILON);
    head.map(|x| x * factor)
}

/// This lane's channels of the queries, the keys or the values.
#[derive(Clone, Copy)]
pub struct Channels {
    input: Matrix,
    /// The first one's number among all three parts.
    pub index: u32,
}

impl Channels {
    /// `part` is 0 for queries, 1 for keys and 2 for values.
    #[inline(always)]
    pub fn new(params: &Params, part: u32, head: u32) -> Self {
        let input = match part {
            0 => params.q,
            1 => params.k,
            _ => params.v,
        };
        let column = head * DIM + 4 * warp::lane();
        Self { input: input.columns(column), index: part * params.key_heads.get() * DIM + column }
    }

    #[inline(always)]
    pub fn at(self, token: u32) -> Global<Four> {
        self.input.row(token).cast()
    }

    /// The convolution's four weights for each channel.
    #[inline(always)]
    pub fn weights(self, params: &Params) -> Global<[u32; 4]> {
        params.conv.offset(8 * self.index).cast()
    }

    #[inline(always)]
    pub fn history(self, params: &Params, slot: i32) -> Matrix {
        Matrix { base: params.history.row(slot as u32), stride: params.history_stride }.columns(self.index)
    }

    /// The inputs just before token `position` of a request, the oldest first.
    #[inline(always)]
    fn before(self, params: &Params, request: Request, position: u32) -> [Four; HISTORY as usize] {
        from_fn(|age| {
            let row = position + age as u32;
            let is_input = row >= HISTORY || request.source == CONTINUES;
            let at = match is_input {
                true => self.at((request.first_token + row).wrapping_sub(HISTORY)),
                false => self.history(params, request.source).row(row).cast(),
            };
            if is_input || request.source >= 0 { at.load() } else { [0; 2] }
        })
    }

    /// `RUN` tokens from `position`, which is within the request, through the convolution and its activation if the
    /// run has them. What it gives past the request's end is finite, and means nothing.
    #[inline(always)]
    pub fn load<H: Half, const RUN: usize>(
        self,
        params: &Params,
        request: Request,
        position: u32,
        silu: impl Fn(f32) -> f32,
    ) -> [[f32; 4]; RUN] {
        let last = request.first_token + request.tokens - 1;
        let inputs: [Four; RUN] = from_fn(|i| self.at(last.min(request.first_token + position + i as u32)).load());
        let mut outputs = [[0.0; 4]; RUN];
        if params.is_fused() {
            let mut window = self.before(params, request, position).map(widen::<H>);
            let ([a, b, c, d], [e, f, g, h]) = (self.weights(params).load(), self.weights(params).offset(1u32).load());
            let taps = [[a, b], [c, d], [e, f], [g, h]].map(widen::<H>);
            for i in 0..RUN {
                let ([oldest, older, old], new) = (window, widen::<H>(inputs[i]));
                for at in 0..4 {
                    let [w0, w1, w2, w3] = taps[at];
                    outputs[i][at] = silu(fma(new[at], w3, fma(old[at], w2, fma(older[at], w1, oldest[at] * w0))));
                }
                window = [older, old, new];
            }
        } else {
            for i in 0..RUN {
                outputs[i] = widen::<H>(inputs[i]);
            }
        }
        outputs
    }

    /// Gives the destination the request's last inputs. Every other warp that reads the source's must have done so.
    #[inline(always)]
    pub fn keep_history(self, params: &Params, request: Request) {
        let latest = self.before(params, request, request.tokens);
        for age in 0..HISTORY {
            self.history(params, request.destination).row(age).cast::<Four>().store(latest[age as usize]);
        }
    }
}
