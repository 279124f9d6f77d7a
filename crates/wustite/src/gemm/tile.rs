//! Chooses the native kernel's tile from the shape and the device.

use wustite_kernels::gemm::entries::{self, Variant};
use wustite_kernels::gemm::{MAX_STAGES, MAX_WEIGHT_ROWS, PANEL, Tiling, WARPS};
use wustite_simt::Divisor;

use super::GemmSpec;
use crate::{DeviceInfo, KernelSet};

/// Half of a Hopper SM's, so that the next kernel's block fits beside this one.
const SHARED_BYTES: u32 = 113 << 10;

/// How the kernel reads its inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Loader {
    Tma,
    Aligned,
    Unaligned,
}

impl Loader {
    pub fn choose(spec: &GemmSpec, info: &DeviceInfo) -> Self {
        match spec.inputs {
            inputs if inputs % PANEL as usize == 0 && info.kernel_set == Some(KernelSet::Hopper) => Self::Tma,
            inputs if inputs % 8 == 0 => Self::Aligned,
            _ => Self::Unaligned,
        }
    }

    fn variants(self) -> &'static [Variant] {
        match self {
            Self::Tma => entries::TMA,
            Self::Aligned => entries::ALIGNED,
            Self::Unaligned => entries::UNALIGNED,
        }
    }
}

/// One block's share of the work. Internal: no stable API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tile {
    /// Rows of `y`.
    pub tokens: u32,
    /// Columns of `y`.
    pub outputs: u32,
    /// Inputs in a stage: a power of two.
    pub depth: u32,
    /// Weight rows and tokens for each warp. The warps left over share out the depth.
    pub warp: [u32; 2],
    /// The most that the ring may take.
    pub shared_bytes: u32,
    /// Weights past the ring to bring into L2 while the previous kernel runs.
    pub prefetch_bytes: u32,
    /// Whether the next kernel may start before the previous one has finished.
    pub early_dependents: bool,
    /// Whether L2 gives up the weights first.
    pub stream_weights: bool,
}

pub(super) fn beats_cublaslt(spec: &GemmSpec, _info: &DeviceInfo) -> bool {
    spec.max_rows <= 64
}

impl Tile {
    pub(super) fn choose(spec: &GemmSpec, loader: Loader, info: &DeviceInfo) -> Self {
        let halves = spec.halves() as u32;
        let tokens = spec.max_rows.min(if loader == Loader::Unaligned { 64 } else { 128 }) as u32;
        let share = (spec.outputs as u32).div_ceil(info.multiprocessors);
        let outputs = share.div_ceil(share.div_ceil(if tokens <= 8 { 64 } else { 128 } / halves));
        let rows = outputs * halves;
        let base = Self {
            tokens,
            outputs,
            depth: (12288 / (rows + tokens) + 1).next_power_of_two().clamp(2 * PANEL, 1024) / 2,
            warp: [0; 2],
            shared_bytes: SHARED_BYTES.min(info.shared_memory),
            prefetch_bytes: 0,
            early_dependents: false,
            stream_weights: false,
        };
        let tiles = loader.variants().iter().map(|variant| Self { warp: [variant.rows, variant.tokens], ..base });
        let cost = |tile: &Self| {
            let [r, t] = tile.warp;
            (rows.div_ceil(r) * tokens.div_ceil(t) * (r + t), r * t)
        };
        tiles.filter(|tile| tile.tiling(spec, true).is_some()).min_by_key(cost).unwrap_or(base)
    }

    pub(super) fn variant(&self, loader: Loader) -> Option<&'static Variant> {
        loader.variants().iter().find(|variant| [variant.rows, variant.tokens] == self.warp)
    }

    /// What the kernel is told, unless the tile breaks one of its limits.
    pub(super) fn tiling(&self, spec: &GemmSpec, norm: bool) -> Option<Tiling> {
        let weight_rows = self.outputs.checked_mul(spec.halves() as u32)?;
        let in_range = (1..=MAX_WEIGHT_ROWS).contains(&weight_rows) && (1..=256).contains(&self.tokens);
        if !in_range || !self.depth.is_power_of_two() || !(PANEL..=32 * PANEL).contains(&self.depth) {
            return None;
        }
        let warps_log2 = |size: u32, each: u32| size.div_ceil(each).next_power_of_two().ilog2();
        let token_warps_log2 = warps_log2(self.tokens, self.warp[1]);
        let mut tiling = Tiling {
            outputs: Divisor::new(self.outputs),
            weight_rows,
            tokens: self.tokens,
            panels_log2: (self.depth / PANEL).ilog2(),
            steps: (spec.inputs as u32).div_ceil(self.depth),
            stages: 0,
            depth_warps_log2: WARPS.ilog2().checked_sub(warps_log2(weight_rows, self.warp[0]) + token_warps_log2)?,
            token_warps_log2,
            token_start: 0,
            norm_start: 0,
            stage_bytes: 0,
        };
        tiling.lay_out(norm);
        let rings = (1..=tiling.steps.min(MAX_STAGES)).rev().map(|stages| Tiling { stages, ..tiling });
        rings.into_iter().find(|tiling| tiling.shared_bytes() <= self.shared_bytes)
    }
}
