//! Chooses the native kernel's tile from the shape and the device.

use wustite_kernels::chain::single_bytes;
use wustite_kernels::common::bricks::STRIP_ROWS;
use wustite_kernels::gemm::entries::{KERNELS, Key, Loader, Variant};
use wustite_kernels::gemm::{MAX_STAGES, MAX_WEIGHT_ROWS, PANEL, Tiling, TokenFeed, WARPS};
use wustite_simt::{Divisor, LINE_BYTES};

use super::GemmSpec;
use super::order::Order;
use crate::kernel_table::find;
use crate::{DeviceInfo, KernelSet};

/// Half of a Hopper SM's, so that the next kernel's block fits beside this one.
pub(crate) const SHARED_BYTES: u32 = 113 << 10;

/// About what memory gives an SM in the time that its first tokens take to arrive.
pub(super) const PREFETCH_BYTES: u32 = 32 << 10;

pub(super) fn choose_loader(spec: &GemmSpec, info: &DeviceInfo) -> Loader {
    match spec.inputs {
        inputs if inputs % PANEL as usize == 0 && info.kernel_set == Some(KernelSet::Hopper) => Loader::Tma,
        inputs if inputs % 8 == 0 => Loader::Aligned,
        _ => Loader::Unaligned,
    }
}

/// A block's outputs are a multiple of this.
pub(super) fn output_unit(spec: &GemmSpec) -> u32 {
    if spec.weight_format.is_some() { STRIP_ROWS } else { 4 }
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
    /// Weights past the ring to bring into L2 at the start.
    pub prefetch_bytes: u32,
}

/// What a kernel asks of a tile.
#[derive(Clone, Copy)]
pub(super) struct Form {
    /// Whether a tile's `warp` is a warpgroup's, with exactly the block's tokens.
    pub warpgroups: bool,
    pub order: Order,
    pub tokens: TokenFeed,
}

impl Form {
    pub fn of(variant: &Variant, order: Order) -> Self {
        Self { warpgroups: variant.warpgroups, order, tokens: TokenFeed::Halves }
    }

    pub fn shared_bytes(self, tiling: &Tiling) -> u32 {
        tiling.shared_bytes() + if self.tokens == TokenFeed::None { single_bytes(tiling) } else { 0 }
    }

    /// The fewest tokens that a block can have, if it needs these. Kernels that repeat the last token take any number.
    /// In the others every warp reads a whole tile, and the warps over tokens are a power of two.
    pub fn round_tokens(self, spec: &GemmSpec, warp_tokens: u32, tokens: u32) -> u32 {
        let reads_whole_tiles = spec.weight_format.is_some() && warp_tokens > 8 && self.order != Order::Chain;
        match self.warpgroups || reads_whole_tiles {
            true => warp_tokens * tokens.div_ceil(warp_tokens).next_power_of_two(),
            false => tokens,
        }
    }

    /// The warps, or warpgroups, of a block.
    pub fn units(self) -> u32 {
        if self.warpgroups { WARPS / 4 } else { WARPS }
    }
}

/// A way to cut `y` into blocks.
#[derive(Clone, Copy)]
struct Cut {
    tokens: u32,
    weight_rows: u32,
    blocks_on_an_sm: u64,
}

impl Cut {
    /// The cut that brings the fewest bytes to the busiest SM.
    fn best(spec: &GemmSpec, loader: Loader, info: &DeviceInfo) -> Self {
        let most = (spec.max_rows as u32).min(if loader == Loader::Unaligned { 64 } else { 128 });
        let cuts = [128, 64, 32, 16, 8].map(|tokens| Self::with_tokens(most.min(tokens), false, spec, info));
        let best = cuts.into_iter().min_by_key(|cut| cut.rows_through_an_sm()).expect("there are cuts");
        Self::with_tokens(best.tokens, true, spec, info)
    }

    fn with_tokens(tokens: u32, may_pair: bool, spec: &GemmSpec, info: &DeviceInfo) -> Self {
        let (sms, all_rows) = (info.multiprocessors as u64, spec.weight_rows() as u64);
        let token_blocks = (spec.max_rows as u64).div_ceil(tokens as u64);
        let whole_quads = |rows: u64| rows.next_multiple_of(4 * spec.halves() as u64);
        // A block of under 16 rows is no quicker, so a small matrix does not spread over every SM.
        let share = all_rows.div_ceil((sms / token_blocks).max(1)).max((all_rows / 32).min(16));
        let outgrows_ring = 2 * share * spec.inputs as u64 > 3 * SHARED_BYTES as u64 / 2;
        // Two blocks on an SM keep memory busy while either starts or ends, but each reads the tokens. They also fill
        // every place: single blocks that follow a kernel of pairs crowd onto the SMs that it leaves first.
        let pair = may_pair
            && token_blocks == 1
            && outgrows_ring
            && share >= tokens.max(if tokens > 8 { 24 } else { 0 }) as u64;
        let most = match tokens {
            ..=8 => 192,
            ..=64 if share > 256 => 64,
            _ => 128,
        };
        let pieces = share.div_ceil(most).next_multiple_of(1 + pair as u64);
        let weight_rows = whole_quads(share.div_ceil(pieces));
        let blocks_on_an_sm = (all_rows.div_ceil(weight_rows) * token_blocks).div_ceil(sms);
        Self { tokens, weight_rows: weight_rows as u32, blocks_on_an_sm }
    }

    fn rows_through_an_sm(&self) -> u64 {
        self.blocks_on_an_sm * (self.weight_rows + self.tokens) as u64
    }
}

/// Whether the native kernel is expected to be the quicker. The limits come from timings on Hopper.
pub(super) fn beats_cublaslt(spec: &GemmSpec, info: &DeviceInfo) -> bool {
    let loader = choose_loader(spec, info);
    let rows = Cut::best(spec, loader, info).rows_through_an_sm();
    let most_bytes = if spec.epsilon.is_some() { 200 << 10 } else { 400 << 10 };
    let bound_by_latency = rows <= 128 && 2 * rows * spec.inputs as u64 <= most_bytes;
    match loader {
        Loader::Tma => spec.max_rows <= if spec.gate.is_some() { 64 } else { 32 } || bound_by_latency,
        Loader::Aligned => spec.max_rows <= 8,
        Loader::Unaligned => false,
    }
}

impl Tile {
    pub(super) fn choose(spec: &GemmSpec, loader: Loader, info: &DeviceInfo) -> Self {
        if let Order::Shares(shares) = Order::of(spec, loader) {
            return super::invariant_tile::for_shares(spec, shares, loader, info);
        }
        if let Some(format) = spec.weight_format {
            return super::packed_tile::choose(spec, format, loader, info);
        }
        let Cut { tokens, weight_rows, blocks_on_an_sm } = Cut::best(spec, loader, info);
        let warpgroups = loader == Loader::Tma && (tokens > 64 || tokens > 16 && weight_rows > 32);
        let tokens = if warpgroups { tokens.next_power_of_two() } else { tokens };
        // The widest warpgroup tile has too many registers to share an SM.
        let shared_bytes = info.shared_memory.min(if warpgroups && tokens > 64 { u32::MAX } else { SHARED_BYTES });
        // Deep stages take the fewest barriers, and three of them keep two in flight.
        let rows = weight_rows + tokens + spec.norm_is_fusable() as u32;
        let fitting = 1 << ((shared_bytes - 4096) / (3 * 2 * rows)).ilog2();
        let depth = (spec.inputs as u32).next_power_of_two().min(fitting).clamp(PANEL, 1024);
        let streams = 2 * rows as usize * spec.inputs > (shared_bytes + 2 * PREFETCH_BYTES) as usize;
        let prefetch_bytes = if streams && blocks_on_an_sm == 2 { PREFETCH_BYTES } else { 0 };
        let base = Self {
            tokens,
            outputs: weight_rows / spec.halves() as u32,
            depth,
            warp: [0; 2],
            shared_bytes,
            prefetch_bytes,
        };

        let fits = |(key, variant): &&(Key, Variant)| {
            (key.loader, key.codec, variant.warpgroups) == (loader, None, warpgroups)
                && Self { warp: key.tile, ..base }.tiling(spec, Form::of(variant, Order::Free), false).is_some()
        };
        let shared_reads = |&[r, t]: &[u32; 2]| weight_rows.div_ceil(r) * tokens.div_ceil(t) * (r + t);
        let warp = KERNELS.iter().filter(fits).map(|(key, _)| key.tile).min_by_key(shared_reads);
        Self { warp: warp.unwrap_or_default(), ..base }
    }

    pub(super) fn variant(&self, spec: &GemmSpec, loader: Loader, norm: bool) -> Option<&'static Variant> {
        let codec = spec.weight_format.map(|format| format.layout().0);
        let plus_one = norm && spec.norm_weight_offset == 1.0;
        find(KERNELS, Key { loader, tile: self.warp, format: spec.dtype.format().ok()?, codec, norm, plus_one }).ok()
    }

    /// What to bring into L2 of each row or strip of weights.
    pub(super) fn prefetch_bytes_each(&self, spec: &GemmSpec, tiling: &Tiling) -> u32 {
        let (whole, in_stage, runs) = match spec.weight_format {
            Some(format) => (format.strip_bytes(spec.inputs), tiling.strip_bytes, tiling.strips()),
            None => (spec.inputs * spec.dtype.size(), tiling.row_bytes(), tiling.weight_rows),
        };
        (whole as u32)
            .saturating_sub(tiling.stages * in_stage)
            .min(self.prefetch_bytes / runs / LINE_BYTES * LINE_BYTES)
    }

    /// What the kernel is told, unless the tile breaks one of its limits.
    pub(super) fn tiling(&self, spec: &GemmSpec, form: Form, norm: bool) -> Option<Tiling> {
        let weight_rows = self.outputs.checked_mul(spec.halves() as u32)?;
        let in_range = (1..=MAX_WEIGHT_ROWS).contains(&weight_rows) && (1..=256).contains(&self.tokens);
        if !in_range
            || !self.outputs.is_multiple_of(output_unit(spec))
            || !form.order.admits(spec, self.warp)
            || form.warpgroups && self.tokens != self.warp[1]
            || self.tokens != form.round_tokens(spec, self.warp[1], self.tokens)
            || !self.depth.is_power_of_two()
            || !(form.order.least_depth(spec)..=32 * PANEL).contains(&self.depth)
        {
            return None;
        }
        let warps_log2 = |size: u32, each: u32| size.div_ceil(each).next_power_of_two().ilog2();
        let token_warps_log2 = warps_log2(self.tokens, self.warp[1]);
        let spare_log2 = form.units().ilog2().checked_sub(warps_log2(weight_rows, self.warp[0]) + token_warps_log2)?;
        let mut tiling = Tiling {
            outputs: self.outputs,
            quads: Divisor::new(self.outputs / 4),
            weight_rows,
            tokens: self.tokens,
            panels_log2: (self.depth / PANEL).ilog2(),
            steps: (spec.inputs as u32).div_ceil(self.depth),
            stages: 0,
            depth_shares_log2: Some(form.order.shares_log2().unwrap_or(spare_log2))
                .filter(|&log2| log2 <= spare_log2)?,
            token_warps_log2,
            bricks: spec.weight_format.map(|format| format.layout().1).unwrap_or_default(),
            panels: (spec.inputs as u32).div_ceil(PANEL),
            token_start: 0,
            norm_start: 0,
            stage_bytes: 0,
            strip_bytes: 0,
        };
        tiling.lay_out(form.tokens, norm);
        let rings = (1..=tiling.steps.min(MAX_STAGES)).rev().map(|stages| Tiling { stages, ..tiling });
        rings.into_iter().find(|tiling| form.shared_bytes(tiling) <= self.shared_bytes)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::gemm::WeightFormat;
    use crate::{Activation, DType, Device};

    const FORMATS: [WeightFormat; 3] =
        [WeightFormat::Fp8Block, WeightFormat::Int4 { group: 32, zero_points: true }, WeightFormat::Mxfp4];

    fn any_size() -> impl Strategy<Value = usize> {
        prop_oneof![1..200usize, (1..200usize).prop_map(|n| 64 * n), 1..=1usize << 24]
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 20_000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn every_shape_gets_a_kernel_on_every_gpu(
            [rows, outputs, inputs] in [any_size(), any_size(), any_size()],
            [hopper, gated, invariant, quantize] in any::<[bool; 4]>(),
            format in prop::option::of(prop::sample::select(&FORMATS)),
            multiprocessors in 1..200u32,
            kibibytes in prop::sample::select(&[99u32, 163, 227]),
        ) {
            let kernel_set = Some(if hopper { KernelSet::Hopper } else { KernelSet::Portable });
            let info = DeviceInfo { multiprocessors, shared_memory: kibibytes << 10, kernel_set, ..Device::cpu().info().clone() };
            let inputs = if format.is_some() { inputs.next_multiple_of(64) } else { inputs };
            let spec = GemmSpec::new(DType::BF16, rows, outputs, inputs).rms_norm(0.0);
            let spec = format.into_iter().fold(spec, GemmSpec::weight_format);
            let spec = if gated { spec.gated(Activation::Silu) } else { spec };
            let spec = spec.batch_invariant(invariant).quantize_activations(quantize);
            let loader = choose_loader(&spec, &info);
            let order = Order::of(&spec, loader);
            if order == Order::Chain {
                prop_assert!(crate::gemm::chain::fits(&spec, &info), "{spec}");
                return Ok(());
            }
            let tile = Tile::choose(&spec, loader, &info);
            let tiling = tile.variant(&spec, loader, false).and_then(|variant| tile.tiling(&spec, Form::of(variant, order), true));
            prop_assert!(tiling.is_some_and(|tiling| tiling.shared_bytes() <= info.shared_memory), "{tile:?}");
        }
    }
}
