//! `y = x * w^T`, with a norm before it and a bias, a gate and a residual after it.
//!
//! A block takes a few rows of `w` and of `x` over the whole inner dimension, so no sum crosses blocks. Weights lie on
//! the 16-row side of the matrix instruction and tokens on the 8-row side. The host's [`Tiling`] deals the eight
//! warps out over weight rows, tokens and depth: all over depth makes a GEMV, and none makes an ordinary tiled GEMM.

mod copy_loader;
pub mod entries;
mod epilogue;
mod product;
mod tiling;
#[cfg(any(not(target_arch = "nvptx64"), feature = "hopper"))]
mod tma_loader;

use wustite_simt::tma::TensorMap;
use wustite_simt::{Divisor, Global, Half, block, grid};

use epilogue::Epilogue;
use product::Product;
pub use tiling::{MAX_STAGES, MAX_WEIGHT_ROWS, PANEL, THREADS, Tiling, WARPS};

/// Bits of [`Params::flags`].
pub mod flags {
    /// No kernel in flight writes the weights, the bias or the norm's weight.
    pub const CONSTANT_WEIGHTS: u32 = 1;
    /// The result is added to `y`.
    pub const ACCUMULATE: u32 = 2;
    /// `y` holds `f32`.
    pub const WIDE_OUTPUT: u32 = 4;
    /// The next kernel may start before the previous one has finished.
    pub const EARLY_DEPENDENTS: u32 = 8;
    /// Each weight is read once, so L2 should give it up first.
    pub const STREAM_WEIGHTS: u32 = 16;
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// Of `w`, `x` and the norm's weight, for the TMA kernels. Their dimensions are a panel's inputs, rows, gate or
    /// not, and panels, and a box is what a stage holds.
    pub maps: [TensorMap; 3],
    pub x: Global<u16>,
    /// When gated, the gate's `outputs` rows and then as many more.
    pub w: Global<u16>,
    /// One for each row of `w`, or null.
    pub bias: Global<u16>,
    pub norm_weight: Global<u16>,
    pub y: Global<u8>,
    /// Row strides, in elements.
    pub x_stride: u64,
    pub w_stride: u64,
    pub y_stride: u64,
    pub tokens: u32,
    pub outputs: u32,
    pub inputs: u32,
    pub flags: u32,
    pub tiling: Tiling,
    /// Blocks along the tokens. They are neighbours in the grid, so that they share weights in L2.
    pub token_blocks: Divisor,
    /// Blocks below this index may start early, and bring `prefetch_inputs` more columns of their weights into L2.
    pub prefetch_blocks: u32,
    pub prefetch_inputs: u32,
    pub epsilon: f32,
    /// The gate's activation is `g / (1 + 2^(gate[0] * g + gate[1] * g^3))`.
    pub gate: [f32; 2],
    /// Equal captures must be equal to the byte.
    pub padding: [u32; 3],
}

const _: () = assert!(core::mem::offset_of!(Params, padding) + 12 == size_of::<Params>());

impl Params {
    #[inline(always)]
    fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }
}

/// The part of `y` that this block computes.
#[derive(Clone, Copy)]
struct Patch {
    first_output: u32,
    outputs: u32,
    first_token: u32,
    tokens: u32,
}

impl Patch {
    #[inline(always)]
    fn of_block(params: &Params) -> Self {
        let tiling = &params.tiling;
        let (output_block, token_block) = params.token_blocks.div_rem(grid::block());
        let (first_output, first_token) = (output_block * tiling.outputs.get(), token_block * tiling.tokens);
        let outputs = tiling.outputs.get().min(params.outputs - first_output);
        Self { first_output, outputs, first_token, tokens: tiling.tokens.min(params.tokens - first_token) }
    }
}

/// Brings the inputs of each step into a slot of the ring. The whole block makes each call.
trait Loader {
    /// Comes before any other call, and a block barrier comes before the first tokens.
    fn prepare(&self);
    fn load_weights(&self, step: u32, slot: u32);
    /// Comes after the step's weights, and also for steps past the last.
    fn load_tokens(&self, step: u32, slot: u32);
    /// Waits for the oldest step, in the ring's `round`th turn.
    fn wait(&self, slot: u32, round: u32);
}

/// Each warp has `R` tiles of 16 weight rows and `T` tiles of 8 tokens.
#[inline(always)]
fn gemm<H: Half, const R: usize, const T: usize, const NORM: bool>(params: &Params, patch: Patch, loader: impl Loader) {
    let Tiling { steps, stages, .. } = params.tiling;
    let epilogue = Epilogue::<H, NORM>::new(params, patch);

    if params.has(flags::EARLY_DEPENDENTS) {
        grid::launch_dependents();
    }
    loader.prepare();
    if !params.has(flags::CONSTANT_WEIGHTS) {
        grid::wait_for_previous();
    }
    for step in 0..stages {
        loader.load_weights(step, step);
    }
    prefetch_weights(params, patch);
    epilogue.stage_bias();
    let mut product = Product::<H, R, T, NORM>::new(&params.tiling, patch.tokens);
    block::sync();

    grid::wait_for_previous();
    for step in 0..stages {
        loader.load_tokens(step, step);
    }
    grid::launch_dependents();
    // The largest tiles have no registers to spare.
    let early_residuals = (R * T < 12).then(|| epilogue.load_residuals(0));

    let (mut slot, mut round) = (0, 0);
    for step in 0..steps {
        loader.wait(slot, round);
        product.add_stage(&params.tiling, slot);
        if step + stages < steps {
            block::sync();
            loader.load_weights(step + stages, slot);
        }
        loader.load_tokens(step + stages, slot);
        (slot, round) = if slot + 1 == stages { (0, round + 1) } else { (slot + 1, round) };
    }

    block::sync();
    product.store_partials(&params.tiling, patch.tokens);
    block::sync();
    epilogue.finish(early_residuals.unwrap_or_else(|| epilogue.load_residuals(0)));
}

/// Keeps memory busy past a full ring, for as long as the previous kernel runs.
#[inline(always)]
fn prefetch_weights(params: &Params, patch: Patch) {
    let tiling = &params.tiling;
    // The last warps, since the first ones issue the loads.
    let thread = THREADS - 1 - block::thread();
    let (half, row) = tiling.outputs.div_rem(thread);
    let live = thread < tiling.weight_rows && row < patch.outputs;
    if live && grid::block() < params.prefetch_blocks && patch.first_token == 0 {
        let row = params.w.offset((half * params.outputs + patch.first_output + row) as u64 * params.w_stride);
        row.offset(tiling.stages * tiling.depth()).prefetch_span(2 * params.prefetch_inputs);
    }
}
