//! Fills the ring with TMA. One thread loads the weights, and a thread of another warp the tokens.

use wustite_simt::mbarrier::Barrier;
use wustite_simt::tma::MapRef;
use wustite_simt::{Shared, block, warp};

use super::{Loader, MAX_WEIGHT_ROWS, Params, Patch, flags};

const WEIGHT_THREAD: u32 = 0;
const TOKEN_THREAD: u32 = 32;

pub struct TmaLoader<'a, const NORM: bool> {
    params: &'a Params,
    patch: Patch,
    weights: MapRef,
    tokens: MapRef,
    norm_weight: MapRef,
}

impl<'a, const NORM: bool> TmaLoader<'a, NORM> {
    #[inline(always)]
    pub fn new(params: &'a Params, patch: Patch, maps: MapRef) -> Self {
        // SAFETY: `Params` starts with three maps.
        let (tokens, norm_weight) = unsafe { (maps.offset(1), maps.offset(2)) };
        Self { params, patch, weights: maps, tokens, norm_weight }
    }
}

#[inline(always)]
fn filled(slot: u32) -> Barrier {
    Barrier(Shared::at(4 * MAX_WEIGHT_ROWS).offset(slot))
}

impl<const NORM: bool> Loader for TmaLoader<'_, NORM> {
    #[inline(always)]
    fn prepare(&self) {
        if block::thread() == TOKEN_THREAD {
            self.weights.prefetch();
            self.tokens.prefetch();
        }
        if block::thread() < self.params.tiling.stages {
            filled(block::thread()).init(2);
        }
        warp::sync();
    }

    #[inline(always)]
    fn load_weights(&self, step: u32, slot: u32) {
        if block::thread() != WEIGHT_THREAD {
            return;
        }
        let tiling = &self.params.tiling;
        let (stage, done, panel) = (tiling.stage(slot), filled(slot), step << tiling.panels_log2);
        done.expect_bytes(2 * tiling.depth() * (tiling.weight_rows + NORM as u32));
        let corner = [0, self.patch.first_output, 0, panel];
        if self.params.has(flags::STREAM_WEIGHTS) {
            self.weights.load_streaming(stage, corner, done);
        } else {
            self.weights.load(stage, corner, done);
        }
        if NORM {
            self.norm_weight.load(stage.offset(tiling.norm_start), [0, 0, 0, panel], done);
        }
        done.arrive(1);
    }

    #[inline(always)]
    fn load_tokens(&self, step: u32, slot: u32) {
        let tiling = &self.params.tiling;
        if block::thread() == TOKEN_THREAD && step < tiling.steps {
            let (to, done) = (tiling.stage(slot).offset(tiling.token_start), filled(slot));
            done.expect_bytes(2 * tiling.depth() * tiling.tokens);
            self.tokens.load(to, [0, self.patch.first_token, 0, step << tiling.panels_log2], done);
            done.arrive(1);
        }
    }

    #[inline(always)]
    fn wait(&self, slot: u32, round: u32) {
        filled(slot).wait(round % 2);
    }
}
