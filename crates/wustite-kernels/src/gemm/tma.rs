//! The Hopper kernels' body: one more warp fills the ring by TMA, while the other eight multiply.

use wustite_simt::tma::{self, MapRef};
use wustite_simt::{block, grid, warp};

use super::epilogue::Epilogue;
use super::{Params, Patch, Product, Tiling, WARPS, flags};
use crate::common::bricks::STRIP_ROWS;
use crate::common::ring::Slot;

#[inline(always)]
pub fn gemm<P: Product, const PLUS_ONE: bool>(params: &Params, maps: MapRef) {
    let (tiling, patch) = (&params.tiling, Patch::of_block(params));
    if block::warp() == WARPS {
        // SAFETY: `Params` starts with three maps.
        let (tokens, norm_weight) = unsafe { (maps.offset(1), maps.offset(2)) };
        return Producer { params, patch, norm: P::NORM, packed: P::PACKED, weights: maps, tokens, norm_weight }.run();
    }

    let epilogue = Epilogue::<P>::new(params, patch);
    let mut product = P::new(tiling, patch.tokens);
    params.wait_for_weights();
    epilogue.stage_bias();
    block::barrier_sync(2, 32 * (WARPS + 1));
    grid::wait_for_previous();
    grid::launch_dependents();
    prefetch_weights::<P>(params, patch);
    let residual = P::HOLDS_RESIDUAL.then(|| epilogue.first_residual());
    let mut ring = tiling.ring();
    for _ in 0..tiling.steps {
        let stage = ring.take();
        stage.wait_full();
        product.add_stage::<PLUS_ONE>(tiling, stage);
        stage.empty().arrive(1);
    }
    epilogue.finish(&product, residual);
}

/// Keeps memory busy while the ring is full and waits for its first tokens.
#[inline(always)]
pub fn prefetch_weights<P: Product>(params: &Params, patch: Patch) {
    let (tiling, thread) = (&params.tiling, block::thread());
    if grid::block() >= params.prefetch_blocks || patch.first_token != 0 {
        return;
    }
    let row = thread * if P::PACKED { STRIP_ROWS } else { 1 };
    if let Some(row) = patch.weight_row(params, row).filter(|_| row < tiling.weight_rows) {
        let past_ring = if P::PACKED {
            let strip = params.w.cast::<u8>().offset((row / STRIP_ROWS) as u64 * params.w_stride);
            strip.offset(tiling.stages * tiling.strip_bytes)
        } else {
            params.w.offset(row as u64 * params.w_stride).offset(tiling.stages * tiling.depth()).cast()
        };
        past_ring.prefetch_span(params.prefetch_bytes);
    }
}

struct Producer<'a> {
    params: &'a Params,
    patch: Patch,
    norm: bool,
    packed: bool,
    weights: MapRef,
    tokens: MapRef,
    norm_weight: MapRef,
}

impl Producer<'_> {
    #[inline(always)]
    fn run(&self) {
        let (Tiling { steps, stages, .. }, lane) = (self.params.tiling, warp::lane());
        let ring = self.params.tiling.ring();
        if lane == 0 {
            if !self.packed {
                self.weights.prefetch();
            }
            self.tokens.prefetch();
        }
        if lane < stages {
            ring.slot(lane).init(1, 32 * WARPS);
        }
        warp::sync();
        block::barrier_arrive(2, 32 * (WARPS + 1));
        if lane != 0 {
            return;
        }

        self.params.wait_for_weights();
        (0..stages).for_each(|step| self.load_weights(step, ring.slot(step)));
        grid::wait_for_previous();
        (0..stages).for_each(|step| self.load_tokens(step, ring.slot(step)));
        let mut ring = ring.next_lap();
        for step in stages..steps {
            let stage = ring.take();
            stage.wait_empty_for_tma();
            self.load_weights(step, stage);
            self.load_tokens(step, stage);
        }
    }

    /// Also announces the bytes of the step's tokens.
    #[inline(always)]
    fn load_weights(&self, step: u32, stage: Slot) {
        let tiling = &self.params.tiling;
        let (stage, done, panel) = (stage.bytes(), stage.full(), step << tiling.panels_log2);
        let (strip_bytes, streaming) = (self.params.strip_bytes(step), self.params.has(flags::STREAM_WEIGHTS));
        let weight_bytes =
            if self.packed { tiling.strips() * strip_bytes } else { tiling.weight_rows * tiling.row_bytes() };
        done.expect_bytes(weight_bytes + tiling.row_bytes() * (tiling.tokens + self.norm as u32));
        done.arrive(1);
        let corner = [0, self.patch.first_output, 0, panel];
        if self.packed {
            self.patch.for_each_strip(self.params, step, |number, from| {
                tma::load_bytes(stage.offset(number * tiling.strip_bytes), from, strip_bytes, done, streaming);
            });
        } else if streaming {
            self.weights.load_streaming(stage, corner, done);
        } else {
            self.weights.load(stage, corner, done);
        }
        if self.norm {
            self.norm_weight.load(stage.offset(tiling.norm_start), [0, 0, 0, panel], done);
        }
    }

    #[inline(always)]
    fn load_tokens(&self, step: u32, stage: Slot) {
        let tiling = &self.params.tiling;
        let corner = [0, self.patch.first_token, 0, step << tiling.panels_log2];
        self.tokens.load(stage.bytes().offset(tiling.token_start), corner, stage.full());
    }
}
