//! Turns a tile's sums round as the plain product does, applies any gate, and stores whole sorted rows in 16 bits.

use core::array::from_fn;

use wustite_simt::math::{fma, opaque};
use wustite_simt::{Accumulator, Half, Size, block, keep_rolled};

use super::Params;
use crate::persistent::epilogue::{
    BARRIER, CONSUMERS, Eight, Factors, ROUND_TOKENS, TILE_ROWS, consumer_thread, load_both, stage, staged,
};
use crate::persistent::products::Product;
use crate::persistent::schedule::Patch;
use crate::persistent::{GROUP_ROWS, flags};

/// Both consumers call this.
#[inline(always)]
pub fn finish<P: Product>(params: &Params, patch: Patch, own: Factors, sums: &Accumulator<P::Tokens>) {
    // Opaque, or what follows from it takes registers all through the main loop.
    let (thread, factors) = (opaque(consumer_thread()), params.product.layout.factors());
    // The last tile's readers are done after this.
    block::barrier_sync(BARRIER, CONSUMERS);
    own.share::<P>(&params.product, thread);
    stage(sums, thread, 0);
    block::barrier_sync(BARRIER, CONSUMERS);
    let load_factors =
        || [0, TILE_ROWS].map(|start| load_both(thread, |quad| factors.offset(start).cast().offset(quad)));
    let kept = load_factors();
    let mut round = 0;
    loop {
        keep_rolled();
        let sides = load_both(thread, |quad| staged(round, thread / 8, quad));
        let (token, token_scale) = (round * ROUND_TOKENS + thread / 8, own.token_scale::<P>(thread, round));
        let more = P::Tokens::VALUE > ROUND_TOKENS && (round + 1) * ROUND_TOKENS < patch.tokens;
        if more {
            stage(sums, thread, round + 1);
        }
        // A product that widens its weights has no registers to keep them in.
        let [scales, biases] = if P::CODEC.is_some() && !P::QUANTIZED { load_factors() } else { kept };
        let project = |side: usize| from_fn(|i| fma(sides[side][i] * token_scale, scales[side][i], biases[side][i]));
        if token < patch.tokens {
            let output = patch.first_output + thread % 8 * 8;
            store::<P::Format>(params, patch.first_token + token, output, [project(0), project(1)]);
        }
        if !more {
            return;
        }
        round += 1;
        block::barrier_sync(BARRIER, CONSUMERS);
    }
}

#[inline(always)]
fn pack<H: Half>(values: Eight) -> [u32; 4] {
    from_fn(|i| H::pack(values[2 * i], values[2 * i + 1]))
}

/// `sides` has eight neighbouring rows of each consumer, of which the first's start at `output`.
#[inline(always)]
fn store<H: Half>(params: &Params, row: u32, output: u32, sides: [Eight; 2]) {
    let (product, gate) = (&params.product, &params.gate);
    let y = product.y.cast::<u16>().offset(row as u64 * product.y_stride);
    if params.interleaved != 0 {
        let [a, b, c, d] = pack::<H>(from_fn(|i| gate.apply(sides[i / 4][i % 4 * 2], sides[i / 4][i % 4 * 2 + 1])));
        y.offset(output / 2).cast().store([a, b]);
        y.offset(output / 2).offset(GROUP_ROWS / 2).cast().store([c, d]);
    } else if product.has(flags::GATED) {
        y.offset(output).cast().store(pack::<H>(from_fn(|i| gate.apply(sides[0][i], sides[1][i]))));
    } else {
        y.offset(output).cast().store(pack::<H>(sides[0]));
        if output + GROUP_ROWS < product.outputs {
            y.offset(output).offset(GROUP_ROWS).cast().store(pack::<H>(sides[1]));
        }
    }
}
