//! The Hopper kernels' body: one more warp fills the ring by TMA, while the other eight multiply.

use wustite_simt::mbarrier::Barrier;
use wustite_simt::tma::MapRef;
use wustite_simt::{block, grid, warp};

use super::epilogue::Epilogue;
use super::{MAX_STAGES, Params, Patch, Product, Tiling, WARPS, flags};

#[inline(always)]
fn filled(slot: u32) -> Barrier {
    Barrier(Tiling::barriers().offset(slot))
}

#[inline(always)]
fn emptied(slot: u32) -> Barrier {
    filled(MAX_STAGES + slot)
}

/// A place in the ring, and whether the ring has gone round an odd number of times.
#[derive(Clone, Copy, Default)]
struct Cursor {
    slot: u32,
    parity: u32,
}

impl Cursor {
    #[inline(always)]
    fn next(self, stages: u32) -> Self {
        if self.slot + 1 == stages {
            Self { slot: 0, parity: self.parity ^ 1 }
        } else {
            Self { slot: self.slot + 1, ..self }
        }
    }
}

#[inline(always)]
pub fn gemm<P: Product>(params: &Params, maps: MapRef) {
    let (tiling, patch) = (&params.tiling, Patch::of_block(params));
    if block::warp() == WARPS {
        // SAFETY: `Params` starts with three maps.
        let (tokens, norm_weight) = unsafe { (maps.offset(1), maps.offset(2)) };
        return Producer { params, patch, norm: P::NORM, weights: maps, tokens, norm_weight }.run();
    }

    let epilogue = Epilogue::<P>::new(params, patch);
    let mut product = P::new(tiling, patch.tokens);
    params.wait_for_weights();
    epilogue.stage_bias();
    block::barrier_sync(2, 32 * (WARPS + 1));
    grid::wait_for_previous();
    grid::launch_dependents();
    prefetch_weights(params, patch);
    // A layer seldom has both a norm and a residual, and the norm needs the registers.
    let residual = (!P::NORM).then(|| epilogue.first_residual());
    let mut cursor = Cursor::default();
    for _ in 0..tiling.steps {
        filled(cursor.slot).wait(cursor.parity);
        product.add_stage(tiling, cursor.slot);
        warp::sync();
        if warp::lane() == 0 {
            emptied(cursor.slot).arrive(1);
        }
        cursor = cursor.next(tiling.stages);
    }
    epilogue.finish(&product, residual);
}

/// Keeps memory busy while the ring is full and waits for its first tokens.
#[inline(always)]
fn prefetch_weights(params: &Params, patch: Patch) {
    let tiling = &params.tiling;
    let wanted =
        block::thread() < tiling.weight_rows && grid::block() < params.prefetch_blocks && patch.first_token == 0;
    if let Some(row) = patch.weight_row(params, block::thread()).filter(|_| wanted) {
        let row = params.w.offset(row as u64 * params.w_stride);
        row.offset(tiling.stages * tiling.depth()).prefetch_span(2 * params.prefetch_inputs);
    }
}

struct Producer<'a> {
    params: &'a Params,
    patch: Patch,
    norm: bool,
    weights: MapRef,
    tokens: MapRef,
    norm_weight: MapRef,
}

impl Producer<'_> {
    #[inline(always)]
    fn run(&self) {
        let (Tiling { steps, stages, .. }, lane) = (self.params.tiling, warp::lane());
        if lane == 0 {
            self.weights.prefetch();
            self.tokens.prefetch();
        }
        if lane < stages {
            filled(lane).init(1);
            emptied(lane).init(WARPS);
        }
        warp::sync();
        block::barrier_arrive(2, 32 * (WARPS + 1));
        if lane != 0 {
            return;
        }

        self.params.wait_for_weights();
        (0..stages).for_each(|step| self.load_weights(step, step));
        grid::wait_for_previous();
        (0..stages).for_each(|step| self.load_tokens(step, step));
        let mut cursor = Cursor::default();
        for step in stages..steps {
            emptied(cursor.slot).wait(cursor.parity);
            self.load_weights(step, cursor.slot);
            self.load_tokens(step, cursor.slot);
            cursor = cursor.next(stages);
        }
    }

    /// Also announces the bytes of the step's tokens.
    #[inline(always)]
    fn load_weights(&self, step: u32, slot: u32) {
        let tiling = &self.params.tiling;
        let (stage, done, panel) = (tiling.stage(slot), filled(slot), step << tiling.panels_log2);
        done.expect_bytes(2 * tiling.depth() * (tiling.weight_rows + tiling.tokens + self.norm as u32));
        done.arrive(1);
        let corner = [0, self.patch.first_output, 0, panel];
        if self.params.has(flags::STREAM_WEIGHTS) {
            self.weights.load_streaming(stage, corner, done);
        } else {
            self.weights.load(stage, corner, done);
        }
        if self.norm {
            self.norm_weight.load(stage.offset(tiling.norm_start), [0, 0, 0, panel], done);
        }
    }

    #[inline(always)]
    fn load_tokens(&self, step: u32, slot: u32) {
        let tiling = &self.params.tiling;
        let corner = [0, self.patch.first_token, 0, step << tiling.panels_log2];
        self.tokens.load(tiling.stage(slot).offset(tiling.token_start), corner, filled(slot));
    }
}
