//! The warp that fills the ring: with the weights, and with the tokens in whichever form the chain takes them.

use wustite_simt::tma::{self, MapRef};
use wustite_simt::{LINE_BYTES, block, grid, keep_rolled, warp};

use super::Chain;
use crate::common::ring::Slot;
use crate::gemm::{Params, Patch, TokenFeed, WARPS, flags};

#[inline(always)]
pub(super) fn produce<C: Chain>(params: &Params, patch: Patch, weights: MapRef) {
    // SAFETY: `Params` starts with three maps.
    let (tokens, tiling, lane) = (unsafe { weights.offset(1) }, &params.tiling, warp::lane());
    let ring = tiling.ring();
    if lane == 0 && !C::PACKED {
        weights.prefetch();
    }
    if lane == 0 && C::TOKENS != TokenFeed::None {
        tokens.prefetch();
    }
    if lane < tiling.stages {
        ring.slot(lane).init(1, 32 * WARPS);
    }
    warp::sync();
    block::barrier_arrive(2, 32 * (WARPS + 1));
    if lane != 0 {
        return;
    }

    params.wait_for_weights();
    (0..tiling.stages).for_each(|step| load_weights::<C>(params, patch, weights, step, ring.slot(step)));
    grid::wait_for_previous();
    (0..tiling.stages).for_each(|step| load_tokens::<C>(params, patch, tokens, step, ring.slot(step)));
    let mut ring = ring.next_lap();
    for step in tiling.stages..tiling.steps {
        let stage = ring.take();
        stage.wait_empty_for_tma();
        load_weights::<C>(params, patch, weights, step, stage);
        load_tokens::<C>(params, patch, tokens, step, stage);
    }
}

/// Also announces the bytes of the step's tokens.
#[inline(always)]
fn load_weights<C: Chain>(params: &Params, patch: Patch, map: MapRef, step: u32, stage: Slot) {
    let (tiling, to, done) = (&params.tiling, stage.bytes(), stage.full());
    let (strip_bytes, streaming) = (params.strip_bytes(step), params.has(flags::STREAM_WEIGHTS));
    let bytes = if C::PACKED { tiling.strips() * strip_bytes } else { tiling.weight_rows * tiling.row_bytes() };
    done.expect_bytes(bytes + tiling.tokens * C::TOKENS.bytes(tiling.row_bytes()));
    done.arrive(1);
    let corner = [0, patch.first_output, 0, step << tiling.panels_log2];
    if C::PACKED {
        patch.for_each_strip(params, step, |number, from| {
            tma::load_bytes(to.offset(number * tiling.strip_bytes), from, strip_bytes, done, streaming);
        });
    } else if streaming {
        map.load_streaming(to, corner, done);
    } else {
        map.load(to, corner, done);
    }
}

#[inline(always)]
fn load_tokens<C: Chain>(Params { tiling, .. }: &Params, patch: Patch, map: MapRef, step: u32, stage: Slot) {
    let (to, panel) = (stage.bytes().offset(tiling.token_start), step << tiling.panels_log2);
    match C::TOKENS {
        TokenFeed::Halves => map.load(to, [0, patch.first_token, 0, panel], stage.full()),
        // Line by line, since a row may end in the middle of one.
        TokenFeed::Codes => (0..1 << (tiling.panels_log2 - 1)).for_each(|line| {
            keep_rolled();
            let corner = [(panel / 2 + line) * LINE_BYTES, patch.first_token, 0, 0];
            map.load(to.offset(line * tiling.tokens * LINE_BYTES), corner, stage.full());
        }),
        TokenFeed::None => {}
    }
}
