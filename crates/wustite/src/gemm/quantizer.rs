//! The launch that rounds `x` to FP8, with the norm if there is one.

use wustite_kernels::chain::quantize::KERNELS;
use wustite_kernels::common::rounding::{HELD, Params, SHARED_BYTES, THREADS, UNIT};
use wustite_simt::Global;

use crate::gemm::{GemmSpec, row_stride};
use crate::kernel_table::find;
use crate::runtime::Function;
use crate::{DType, Device, Result, Scope, Tensor, View};

pub(crate) struct Quantizer {
    function: Function<Params>,
    /// For each row.
    threads: u32,
    codes: Tensor,
    scales: Tensor,
}

/// How a kernel with this many threads for each row rounds `x`, but for where it puts the result.
pub(super) fn rounding(
    spec: &GemmSpec,
    scope: &mut Scope<'_>,
    x: View<'_>,
    norm: Option<View<'_>>,
    threads: u32,
) -> Result<Params> {
    Ok(Params {
        x: scope.read("x", &x)?,
        gains: norm.map_or(Ok(Global::NULL), |norm| scope.read("norm", &norm))?,
        x_stride: (row_stride(&x) * x.dtype().size()) as u64,
        tokens: x.shape()[0] as u32,
        threads_log2: threads.ilog2(),
        units: spec.inputs as u32 / UNIT,
        inverse_width: (spec.inputs as f32).recip(),
        epsilon: spec.epsilon.unwrap_or_default(),
        gain_offset: spec.norm_weight_offset,
        ..Params::NONE
    })
}

impl Quantizer {
    pub fn plan(spec: &GemmSpec, device: &Device) -> Result<Self> {
        let kernel = find(KERNELS, spec.dtype.format()?)?[usize::from(spec.epsilon.is_some())];
        // Few rows want the least delay, and many want the most bytes in flight. The threads set the order of
        // the norm's squares.
        let keeps_order = spec.batch_invariant && spec.epsilon.is_some();
        let each =
            if keeps_order || spec.max_rows <= 4 * device.info().multiprocessors as usize { UNIT } else { HELD * UNIT };
        let threads = (spec.inputs as u32).div_ceil(each).next_power_of_two().clamp(32, THREADS);
        Ok(Self {
            function: device.function(kernel, SHARED_BYTES)?,
            threads,
            codes: Tensor::zeros(device, DType::U8, &[spec.max_rows, spec.inputs])?,
            scales: Tensor::zeros(device, DType::F32, &[spec.max_rows])?,
        })
    }

    /// What [`Self::workspace_bytes`] would be.
    pub fn bytes_for(spec: &GemmSpec) -> usize {
        spec.max_rows * (spec.inputs + size_of::<f32>())
    }

    pub fn workspace_bytes(&self) -> usize {
        self.codes.bytes() + self.scales.bytes()
    }

    /// Gives the rows of codes, and their scales.
    pub fn run(
        &self,
        spec: &GemmSpec,
        scope: &mut Scope<'_>,
        x: View<'_>,
        norm: Option<View<'_>>,
    ) -> Result<(View<'_>, Global<f32>)> {
        let (params, blocks, codes) = self.prepare(spec, scope, x, norm)?;
        // SAFETY: the kernel reads these rows of `x` and the norm's weight, and writes their codes and scales.
        unsafe { scope.launch(&self.function, [blocks, 1], &params) }?;
        Ok((codes, params.scales))
    }

    /// Admits a run's arguments. Gives the launch's parameters and blocks, and the rows of codes that it would write.
    pub fn prepare(
        &self,
        spec: &GemmSpec,
        scope: &mut Scope<'_>,
        x: View<'_>,
        norm: Option<View<'_>>,
    ) -> Result<(Params, u32, View<'_>)> {
        let rows = x.shape()[0];
        let codes = self.codes.workspace_view().narrow(0, 0..rows)?;
        let params = Params {
            codes: scope.write::<u8>("workspace", &codes)?.cast(),
            scales: scope.write("workspace", &self.scales.workspace_view())?,
            ..rounding(spec, scope, x, norm, self.threads)?
        };
        Ok((params, params.tokens.div_ceil(THREADS / self.threads), codes))
    }
}
