//! The activation, and a token's decay and beta.

use core::f32::consts::{LN_2, LOG2_E};

use wustite_simt::Half;
use wustite_simt::math::{exp2, fma, log2, sigmoid};

use super::params::{Params, Terms};

/// Added to the squared length of a query or a key.
pub const L2_EPSILON: f32 = 1e-6;

#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

/// With one special function for two, which would otherwise set a chunk's pace. A far negative `x` loses precision.
#[cfg(any(not(target_arch = "nvptx64"), feature = "hopper"))]
#[inline(always)]
pub fn quick_silu(x: f32) -> f32 {
    let half = 0.5 * x;
    fma(half, wustite_simt::math::rough_tanh(half), half)
}

#[inline(always)]
fn softplus(x: f32) -> f32 {
    let small = exp2(x.abs() * -LOG2_E);
    // Adding 1 would lose a small term, and with it a slow decay, whose error adds up over a long request.
    let series = small * fma(small, fma(small, fma(small, -0.25, 1.0 / 3.0), -0.5), 1.0);
    x.max(0.0) + if small < 1.0 / 32.0 { series } else { LN_2 * log2(1.0 + small) }
}

#[derive(Clone, Copy)]
pub struct Gates {
    pub log2_decay: f32,
    pub beta: f32,
}

impl Gates {
    #[inline(always)]
    pub fn load<H: Half>(params: &Params, token: u32, head: u32) -> Self {
        if params.is_fused() {
            let (a, b) = (params.a.get::<H>(token, head), params.b.get::<H>(token, head));
            let (a_log, dt_bias) = (params.a_log.get::<H>(head), params.dt_bias.get::<H>(head));
            Self { log2_decay: exp2(a_log * LOG2_E) * softplus(a + dt_bias) * -LOG2_E, beta: sigmoid(b) }
        } else {
            let input = |from: Terms| from.first.row(token).cast::<f32>().offset(head).load();
            Self { log2_decay: input(params.a) * LOG2_E, beta: input(params.b) }
        }
    }
}
