//! One grouped product on Hopper.

use wustite_kernels::experts::tiled;
use wustite_kernels::persistent::grouped::entries::{KERNELS, Variant};
use wustite_kernels::persistent::grouped::{BOX_ROWS, Params};
use wustite_kernels::persistent::{self as plain, GROUP_ROWS, Layout, flags};
use wustite_simt::tma::TensorMap;
use wustite_simt::{Divisor, Global};

use crate::experts::ExpertsSpec;
use crate::experts::weights::Stack;
use crate::gemm::{Cut, HALF_SM_BYTES, map_rows};
use crate::limits::launch_count;
use crate::runtime::Function;
use crate::{Device, Error, Result, Scope, View};

pub(super) struct Persistent {
    pub function: Function<Params>,
    layout: Layout,
    band_rows: u32,
    /// That run at once.
    blocks: u32,
}

/// The first kernel that has bands of `rows`, or else the one with the tallest.
fn variant(spec: &ExpertsSpec, rows: u32) -> Result<&'static Variant> {
    let key = (spec.dtype.format()?, spec.weight_format.map(|format| format.layout().0), spec.may_quantize());
    let mut variants = KERNELS.iter().filter(|row| row.0 == key).map(|row| &row.1);
    let found = variants.clone().find(|variant| variant.widths[3] >= rows).or(variants.next_back());
    found.ok_or_else(|| Error::Unsupported(format!("{spec} has no grouped kernel")))
}

impl Persistent {
    /// The kernel's least width of at least `wanted` rows, or else its greatest.
    pub fn band_rows(spec: &ExpertsSpec, wanted: u32) -> Result<u32> {
        let widths @ [.., widest] = variant(spec, wanted)?.widths;
        Ok(widths.into_iter().find(|&width| width >= wanted).unwrap_or(widest))
    }

    pub fn plan(spec: &ExpertsSpec, device: &Device, band_rows: u32) -> Result<Self> {
        let &Variant { kernel, blocks_on_an_sm, .. } = variant(spec, band_rows)?;
        let shared_bytes = if blocks_on_an_sm == 1 { device.info().shared_memory } else { HALF_SM_BYTES };
        let cut = Cut { tokens: band_rows, weight_rows: 2 * GROUP_ROWS, cluster: 1, shared_bytes };
        let layout = cut.layout(&spec.product(1, spec.width, spec.hidden));
        let layout = layout.ok_or_else(|| Error::Unsupported(format!("{spec} has no kernel with {cut:?}")))?;
        let blocks = blocks_on_an_sm * device.info().multiprocessors;
        Ok(Self { function: device.function(kernel, layout.shared_bytes())?, layout, band_rows, blocks })
    }

    /// Does what the portable kernel would with `job`, for at most `bands`. With `row_scales`, `x` is in FP8.
    ///
    /// # Safety
    /// As for a launch of that kernel, and `job` has the addresses of `x` and `stack`.
    pub unsafe fn launch(
        &self,
        spec: &ExpertsSpec,
        scope: &mut Scope<'_>,
        (job, x, stack): (&tiled::Params, &View<'_>, &Stack<'_>),
        row_scales: Global<f32>,
        bands: u32,
    ) -> Result<()> {
        let (matrix, has_halves) = (&job.matrix, job.gated != 0 && job.interleaved == 0);
        let weight_rows = spec.stored_experts() * matrix.rows as usize;
        let weight_map = match stack.packed {
            Some(_) => TensorMap::default(),
            None => map_rows(scope, "w", &stack.matrix.reshape(&[weight_rows, matrix.inputs as usize])?, GROUP_ROWS)?,
        };
        let token_map = job.sources.is_null().then(|| map_rows(scope, "x", x, BOX_ROWS)).transpose()?;
        // The kernel finds a row by its first chunk.
        let x_stride_chunks = job.x_stride / 16;
        launch_count("x", x.shape()[0] * x_stride_chunks as usize)?;
        // While an expert seldom has a second band, its weights are read once.
        let streams = spec.max_tokens * spec.routing.top_k < spec.routing.experts * self.band_rows as usize;
        // The down product starts only once the first has waited for the sort, and for all before that.
        let is_down = job.gated == 0;
        let switches =
            [(has_halves, flags::GATED), (streams, flags::STREAM_WEIGHTS), (is_down, flags::CONSTANT_WEIGHTS)];
        let product = plain::Params {
            maps: [token_map.unwrap_or_default(), weight_map],
            w: matrix.w,
            row_scales: matrix.row_scales,
            bias: matrix.bias,
            token_scales: row_scales,
            y: job.y.cast(),
            y_stride: (matrix.rows >> job.gated).into(),
            tokens: 0,
            outputs: matrix.rows >> u32::from(has_halves),
            weight_rows: weight_rows as u32,
            steps: matrix.steps.get(),
            strip_bytes: matrix.strip_bytes,
            flags: switches.into_iter().filter_map(|(on, flag)| on.then_some(flag)).sum(),
            bricks: matrix.bricks,
            layout: self.layout,
            tile_outputs: if has_halves { GROUP_ROWS } else { 2 * GROUP_ROWS },
            gate: [0.0; 2],
            scale: 1.0,
            padding: [0; 2],
        };
        let params = Params {
            product,
            x: job.x,
            sources: job.sources,
            bands: job.bands,
            band_count: job.band_count,
            gate: job.gate,
            output_tiles: Divisor::new(job.output_tiles),
            x_stride_chunks,
            row_bytes: if row_scales.is_null() { 2 * matrix.inputs } else { matrix.inputs },
            expert_rows: matrix.rows,
            band_rows: self.band_rows,
            interleaved: job.interleaved,
            last_band: bands - 1,
            padding: [0; 3],
        };
        const { assert!(tiled::WEIGHT_ROWS == 2 * GROUP_ROWS, "both kernels have the same tiles of weights") };
        let blocks = (bands * job.output_tiles).min(self.blocks);
        // SAFETY: it touches what that kernel would, and the sorted rows' scales.
        unsafe { scope.launch(&self.function, [blocks, 1], &params) }
    }
}
