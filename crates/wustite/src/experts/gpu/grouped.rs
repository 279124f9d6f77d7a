//! The launches for many tokens: routing with any norm, the sort, two grouped products, and the weighted sum.

use std::fmt;

use wustite_kernels::common::rounding;
use wustite_kernels::experts::{combine, route, route_rounding, sort, tiled};
use wustite_simt::{Divisor, Global};

use super::persistent::Persistent;
use super::{Buffer, allocate, bytes_of, lend, status_for};
use crate::experts::weights::Stack;
use crate::experts::{ExpertsSpec, Router, Run};
use crate::gemm::{GemmSpec, Quantizer, row_stride};
use crate::kernel_table::find;
use crate::limits::launch_count;
use crate::runtime::Function;
use crate::{DType, Device, KernelSet, Result, Scope, Tensor, View};

/// Every block of the sort counts all the choices, so more would not be quicker.
const MAX_SORT_BLOCKS: u32 = 64;

enum Product {
    Persistent(Persistent),
    Tiled(Function<tiled::Params>),
}

/// What becomes of `x` before the first product.
#[expect(clippy::large_enum_variant, reason = "a plan has one")]
enum Preparation {
    None,
    /// In the routing's launch.
    Norm(Function<route::NormParams>, Tensor),
    /// The second is for the gated rows. The first applies any norm, and for few tokens it shares the routing's launch.
    Quantize([(GemmSpec, Quantizer); 2], Option<Function<route_rounding::Params>>),
}

pub(in crate::experts) struct Grouped {
    preparation: Preparation,
    router: Router,
    sort: Function<sort::Params>,
    product: Product,
    combine: Function<combine::Params>,
    band_rows: u32,
    /// As [`buffers`] lists them.
    workspace: Vec<Tensor>,
}

fn is_hopper(device: &Device) -> bool {
    device.info().kernel_set == Some(KernelSet::Hopper)
}

fn band_rows(spec: &ExpertsSpec, device: &Device, wanted: u32) -> Result<u32> {
    if is_hopper(device) { Persistent::band_rows(spec, wanted) } else { Ok(tiled::BAND_ROWS) }
}

/// Each expert that has a choice may end with a band that is not full.
fn most_bands(spec: &ExpertsSpec, tokens: usize, band_rows: u32) -> usize {
    let choices = tokens * spec.slots();
    choices / band_rows as usize + choices.min(spec.stored_experts())
}

/// Each choice's expert, weight and sorted row; each sorted row's token, scale, gated values and results; the bands and
/// their summary.
fn buffers(spec: &ExpertsSpec, band_rows: u32) -> [Buffer; 9] {
    let (choices, bands) = (spec.max_tokens * spec.slots(), most_bands(spec, spec.max_tokens, band_rows));
    let [integers, floats] = [DType::I32, DType::F32].map(|dtype| (dtype, [choices, 1]));
    let [gated, results] = [spec.width, spec.hidden].map(|width| (spec.dtype, [choices, width]));
    [integers, floats, integers, integers, floats, gated, results, (DType::I32, [bands, 2]), (DType::I32, [1, 2])]
}

pub(super) fn quantizes(spec: &ExpertsSpec, device: &Device) -> bool {
    is_hopper(device) && spec.may_quantize()
}

/// The products whose inputs are rounded to FP8, if they are.
fn quantized_products(spec: &ExpertsSpec, device: &Device) -> Option<[GemmSpec; 2]> {
    let up = spec.product(spec.max_tokens, spec.width, spec.hidden).norm_weight_offset(spec.norm_weight_offset);
    let down = spec.product(spec.max_tokens * spec.slots(), spec.hidden, spec.width);
    quantizes(spec, device).then(|| [spec.epsilon.into_iter().fold(up, GemmSpec::rms_norm), down])
}

fn normed_rows(spec: &ExpertsSpec) -> Buffer {
    (spec.dtype, [spec.max_tokens, spec.hidden])
}

impl Preparation {
    fn plan(spec: &ExpertsSpec, device: &Device) -> Result<Self> {
        if let Some([up, down]) = quantized_products(spec, device) {
            let kernel = find(route_rounding::KERNELS, spec.dtype.format()?)?[usize::from(spec.epsilon.is_some())];
            // The routing's registers would leave many tokens too few blocks at once.
            let is_few = spec.max_tokens <= 2 * device.info().multiprocessors as usize;
            let shared = is_few.then(|| device.function(kernel, rounding::SHARED_BYTES)).transpose()?;
            let quantizers = [(up, Quantizer::plan(&up, device)?), (down, Quantizer::plan(&down, device)?)];
            return Ok(Self::Quantize(quantizers, shared));
        }
        if spec.epsilon.is_none() {
            return Ok(Self::None);
        }
        let function = device.function(find(route::NORM_KERNELS, spec.dtype.format()?)?[0], 0)?;
        Ok(Self::Norm(function, allocate(device, normed_rows(spec))?))
    }

    /// Routes the tokens too. It gives the first product's inputs, and their scales if they are in FP8.
    ///
    /// # Safety
    /// As for [`Router::launch`], with the choices of `run`.
    unsafe fn run<'a>(
        &'a self,
        spec: &ExpertsSpec,
        scope: &mut Scope<'_>,
        run: &Run<'a>,
        (router, routing): (&Router, route::Params),
    ) -> Result<(View<'a>, Global<f32>)> {
        let inputs = match self {
            Self::None => (run.x, Global::NULL),
            Self::Quantize([(spec, quantizer), _], None) => quantizer.run(spec, scope, run.x, run.weights.norm)?,
            Self::Quantize([(spec, quantizer), _], Some(function)) => {
                let (rounding, blocks, codes) = quantizer.prepare(spec, scope, run.x, run.weights.norm)?;
                let params = route_rounding::Params { routing, rounding, rounding_blocks: blocks.into() };
                let blocks = blocks + run.choices.tokens.div_ceil(route::TOKENS_IN_BLOCK);
                // SAFETY: beside the routing, it does what the quantiser's own kernel would.
                unsafe { scope.launch(function, [blocks, 1], &params) }?;
                return Ok((codes, rounding.scales));
            }
            Self::Norm(function, rows) => {
                let params = route::NormParams {
                    routing,
                    norm: spec.norm(scope, run.weights.norm)?,
                    x: scope.read("x", &run.x)?,
                    normed: lend(scope, rows)?,
                    x_stride: stride_of(&run.x)?,
                    inputs: spec.hidden as u32,
                };
                // SAFETY: beside the routing, it reads admitted rows and writes as many of the workspace.
                unsafe { scope.launch(function, [run.choices.tokens.div_ceil(route::TOKENS_IN_BLOCK), 1], &params) }?;
                return Ok((rows.workspace_view(), Global::NULL));
            }
        };
        // SAFETY: passed on from the caller.
        unsafe { router.launch(scope, &routing) }.map(|()| inputs)
    }
}

/// In bytes.
fn stride_of(x: &View<'_>) -> Result<u32> {
    launch_count("x", row_stride(x) * x.dtype().size())
}

impl Grouped {
    pub(super) fn workspace_bytes(spec: &ExpertsSpec, device: &Device, wanted_rows: u32) -> Result<usize> {
        let prepared = match quantized_products(spec, device) {
            Some(products) => products.iter().map(Quantizer::bytes_for).sum(),
            None => spec.epsilon.map_or(0, |_| bytes_of(&[normed_rows(spec)])),
        };
        Ok(prepared + bytes_of(&buffers(spec, band_rows(spec, device, wanted_rows)?)))
    }

    pub(super) fn plan(spec: &ExpertsSpec, device: &Device, wanted_rows: u32) -> Result<Self> {
        let band_rows = band_rows(spec, device, wanted_rows)?;
        let product = if is_hopper(device) {
            Product::Persistent(Persistent::plan(spec, device, band_rows)?)
        } else {
            Product::Tiled(device.function(spec.kernels()?.tiled, tiled::shared_bytes(&spec.matrices()[0]))?)
        };
        Ok(Self {
            preparation: Preparation::plan(spec, device)?,
            router: spec.routing.plan(device)?,
            sort: device.function(&sort::experts_sort, sort::SHARED_BYTES)?,
            product,
            combine: device.function(find(combine::KERNELS, spec.dtype.format()?)?[0], 0)?,
            band_rows,
            workspace: buffers(spec, band_rows).into_iter().map(|it| allocate(device, it)).collect::<Result<_>>()?,
        })
    }

    pub(super) fn quantizes(&self) -> bool {
        matches!(self.preparation, Preparation::Quantize(..))
    }

    pub(super) fn run(&self, spec: &ExpertsSpec, scope: &mut Scope<'_>, run: &Run<'_>) -> Result<()> {
        let [experts, weights, rows, sources, row_scales, gated, results, bands, summary] = &self.workspace[..] else {
            unreachable!("`buffers` lists nine");
        };
        let (choices, count) = (run.choices, run.choices.tokens * run.choices.slots);
        let routing = route::Params { choices, experts: lend(scope, experts)?, weights: lend(scope, weights)? };
        let mut sorting = sort::Params {
            choices,
            status: status_for(scope, &choices)?,
            experts: routing.experts,
            token_scales: Global::NULL,
            rows: lend(scope, rows)?,
            sources: lend(scope, sources)?,
            row_scales: lend(scope, row_scales)?,
            bands: lend(scope, bands)?,
            summary: lend(scope, summary)?,
            slots: Divisor::new(choices.slots),
            band_rows: self.band_rows,
            share: count.div_ceil(MAX_SORT_BLOCKS).next_multiple_of(sort::THREADS),
            padding: 0,
        };
        let (y, row_chunks) = (scope.write_rows("y", &run.y)?.raw, spec.hidden as u32 / 8);
        let combining = combine::Params {
            results: lend(scope, results)?,
            rows: sorting.rows,
            weights: routing.weights,
            summary: sorting.summary,
            y: y.base,
            y_stride: y.outer_stride,
            row_chunks: Divisor::new(row_chunks),
            tokens: choices.tokens,
            slots: choices.slots,
            scale: spec.scale,
            accumulate: spec.accumulate.into(),
            padding: 0,
        };

        // SAFETY: the choices are admitted, and the workspace has room for every one.
        let (x, token_scales) = unsafe { self.preparation.run(spec, scope, run, (&self.router, routing)) }?;
        sorting.token_scales = token_scales;
        let [up, down] = spec.matrices();
        let up = tiled::Params {
            matrix: run.weights.gate_up.fill(scope, up)?,
            x: scope.read("x", &x)?,
            sources: sorting.sources,
            bands: sorting.bands,
            band_count: sorting.summary.cast(),
            y: lend(scope, gated)?,
            x_stride: stride_of(&x)?,
            gated: 1,
            interleaved: spec.interleaved.into(),
            output_tiles: up.rows.div_ceil(tiled::WEIGHT_ROWS),
            gate: spec.gate(),
        };
        let sorted_scales = if self.quantizes() { sorting.row_scales } else { Global::NULL };
        // SAFETY: the workspace has room for every choice and band, and the routing gives only stored experts.
        unsafe {
            scope.launch(&self.sort, [count.div_ceil(sorting.share), 1], &sorting)?;
            self.multiply(spec, scope, (&up, &x, &run.weights.gate_up), sorted_scales, choices.tokens)?;
        }

        let gated = gated.workspace_view().narrow(0, 0..count as usize)?;
        let (gated, gated_scales) = match &self.preparation {
            Preparation::Quantize([_, (spec, quantizer)], _) => quantizer.run(spec, scope, gated, None)?,
            _ => (gated, Global::NULL),
        };
        let down = tiled::Params {
            matrix: run.weights.down.fill(scope, down)?,
            x: scope.read("workspace", &gated)?,
            sources: Global::NULL,
            y: combining.results.cast(),
            x_stride: stride_of(&gated)?,
            gated: 0,
            interleaved: 0,
            output_tiles: down.rows.div_ceil(tiled::WEIGHT_ROWS),
            ..up
        };
        // SAFETY: likewise, and the sum writes the admitted rows of `y`.
        unsafe {
            self.multiply(spec, scope, (&down, &gated, &run.weights.down), gated_scales, choices.tokens)?;
            scope.launch(&self.combine, [(choices.tokens * row_chunks).div_ceil(combine::THREADS), 1], &combining)
        }
    }

    /// # Safety
    /// As for [`Persistent::launch`].
    unsafe fn multiply(
        &self,
        spec: &ExpertsSpec,
        scope: &mut Scope<'_>,
        job: (&tiled::Params, &View<'_>, &Stack<'_>),
        row_scales: Global<f32>,
        tokens: u32,
    ) -> Result<()> {
        let bands = most_bands(spec, tokens as usize, self.band_rows) as u32;
        // SAFETY: passed on from the caller.
        unsafe {
            match &self.product {
                Product::Persistent(product) => product.launch(spec, scope, job, row_scales, bands),
                Product::Tiled(function) => scope.launch(function, [bands * job.0.output_tiles, 1], job.0),
            }
        }
    }
}

impl fmt::Display for Grouped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "grouped in bands of {}, ", self.band_rows)?;
        match &self.product {
            Product::Persistent(product) => write!(f, "{:?}", product.function),
            Product::Tiled(function) => write!(f, "{function:?}"),
        }
    }
}
