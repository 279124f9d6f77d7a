//! Few rows on Hopper, with the bits that the [persistent](crate::persistent) kernel gives when it does not split the
//! depth. The tiling and the stores are those of [`gemm`](mod@crate::gemm), but the loops are its own: even a branch
//! that is never taken changes how the tuned kernels there are compiled.
//!
//! Each sum is one *chain* of products over the whole depth. FP8 weights have a chain for each brick, and those are
//! scaled and added up in order.

pub mod entries;
mod epilogue;
mod fp8;
mod groups;
mod producer;
pub mod quantize;
mod single;
mod warps;

pub use single::extra_bytes as single_bytes;
use wustite_simt::tma::MapRef;
use wustite_simt::{Shared, block, grid};

use crate::common::bricks::Bricks;
use crate::common::rounding;
use crate::gemm::epilogue::Epilogue;
use crate::gemm::{self, Patch, Product, Tiling, TokenFeed, WARPS, tma};

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    pub product: gemm::Params,
    /// How `x` is rounded to FP8, or was. Otherwise all zeros.
    pub rounding: rounding::Params,
}

const _: () = assert!(size_of::<gemm::Params>() + size_of::<rounding::Params>() == size_of::<Params>(), "no padding");

trait Chain: Product {
    const TOKENS: TokenFeed = TokenFeed::Halves;

    /// Before the wait for the previous kernel.
    #[inline(always)]
    fn prefetch(_: &Params) {}

    /// After it, in all the threads of the product.
    #[inline(always)]
    fn prepare(&mut self, _: &Params, _: Patch) {}
}

#[inline(always)]
fn gemm<C: Chain>(all: &Params, maps: MapRef) {
    C::prefetch(all);
    let (params, tiling, patch) = (&all.product, &all.product.tiling, Patch::of_block(&all.product));
    if block::warp() == WARPS {
        return producer::produce::<C>(params, patch, maps);
    }

    let (epilogue, mut chain) = (Epilogue::<C>::new(params, patch), C::new(tiling, patch.tokens));
    params.wait_for_weights();
    epilogue.stage_bias();
    block::barrier_sync(2, 32 * (WARPS + 1));
    grid::wait_for_previous();
    grid::launch_dependents();
    tma::prefetch_weights::<C>(params, patch);
    let (residual, mut ring) = (epilogue.first_residual(), tiling.ring());
    chain.prepare(all, patch);
    for _ in 0..tiling.steps {
        let stage = ring.take();
        stage.wait_full();
        chain.add_stage::<false>(tiling, stage);
        stage.empty().arrive(1);
    }
    epilogue::finish(&epilogue, &chain, residual);
}

/// The panels that are still to come.
#[derive(Clone, Copy)]
struct Depth(u32);

/// A stage's share of them.
#[derive(Clone, Copy)]
struct Panels(u32);

impl Depth {
    #[inline(always)]
    fn next_stage(&mut self, tiling: &Tiling) -> Panels {
        let panels = self.0.min(1 << tiling.panels_log2);
        self.0 -= panels;
        Panels(panels)
    }
}

impl Panels {
    #[inline(always)]
    fn bricks(self) -> u32 {
        self.0.div_ceil(2)
    }

    /// One of a strip's FP8 bricks, and whether it has both its panels.
    #[inline(always)]
    fn brick(self, tiling: &Tiling, strip: Shared<u8>, brick: u32) -> (Shared<u8>, &Bricks, bool) {
        (strip.offset(brick * tiling.bricks.brick_bytes()), &tiling.bricks, 2 * brick + 1 < self.0)
    }

    /// Where packed weights have one of a brick's runs. A brick with one panel takes it twice, and meets zeros the
    /// second time, as in the persistent kernel.
    #[inline(always)]
    fn run(self, brick: u32, run: u32) -> u32 {
        if 2 * brick + 1 < self.0 { run } else { run % 2 }
    }
}
