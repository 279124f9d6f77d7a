//! Linear layers: `y = x * w^T`, with the steps around them as options.
//!
//! ```
//! use wustite::gemm::{GemmSpec, Weights};
//! use wustite::{DType, Device, Stream, Tensor};
//!
//! let device = Device::cpu();
//! let x = Tensor::from_slice(&device, &[1, 2], &[1.0f32, 2.0])?;
//! let w = Tensor::from_slice(&device, &[3, 2], &[1.0f32, 0.0, 0.0, 1.0, 1.0, 1.0])?;
//! let mut y = Tensor::zeros(&device, DType::F32, &[1, 3])?;
//! let gemm = GemmSpec::new(DType::F32, 1, 3, 2).plan(&device)?;
//! Stream::new(&device)?.scope(|s| gemm.run(s, x.view(), Weights::new(w.view()), y.view_mut()))?;
//! assert_eq!(y.to_vec::<f32>()?, [1.0, 2.0, 3.0]);
//! # Ok::<(), wustite::Error>(())
//! ```

mod chain;
mod cpu;
mod cublaslt;
mod format;
mod gpu;
mod invariant_tile;
mod native;
mod order;
mod packed;
mod packed_tile;
mod persistent;
mod quantizer;
mod spec;
mod tile;

use std::fmt;

pub(crate) use self::cpu::Matrix as HostMatrix;
pub use self::cublaslt::{CublasLtInfo, cublaslt};
pub use self::format::WeightFormat;
use self::gpu::Pipeline;
pub(crate) use self::native::gate_coefficients;
pub use self::packed::{PackedWeights, StoredWeights, WeightLayout};
#[cfg(feature = "emulator")]
#[doc(hidden)]
pub use self::persistent::Cut;
#[cfg(not(feature = "emulator"))]
pub(crate) use self::persistent::Cut;
pub(crate) use self::persistent::map_rows;
pub(crate) use self::quantizer::Quantizer;
pub use self::spec::{GemmSpec, Provider};
pub(crate) use self::tile::SHARED_BYTES as HALF_SM_BYTES;
#[cfg(feature = "emulator")]
#[doc(hidden)]
pub use self::tile::Tile;
use crate::tensor::check::{ANY, expect_disjoint};
use crate::{DType, Device, Error, Result, Scope, View};

/// The parameters of one layer.
#[derive(Clone, Copy, Debug)]
pub struct Weights<'a> {
    /// The strips, if it is packed.
    matrix: View<'a>,
    packed: Option<&'a PackedWeights>,
    bias: Option<View<'a>>,
    norm: Option<View<'a>>,
}

impl<'a> Weights<'a> {
    /// `w` is `[out_features, in_features]`. When gated it has twice the rows: the gate's, and then the others.
    pub fn new(w: View<'a>) -> Self {
        Self { matrix: w, packed: None, bias: None, norm: None }
    }

    /// A quantised matrix of that shape, for a plan with its [format](GemmSpec::weight_format).
    pub fn packed(w: &'a PackedWeights) -> Self {
        Self { packed: Some(w), ..Self::new(w.strips.view()) }
    }

    /// One value for each row of `w`.
    pub fn bias(self, bias: View<'a>) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// The norm's weight, `[in_features]`.
    pub fn norm(self, weight: View<'a>) -> Self {
        Self { norm: Some(weight), ..self }
    }
}

/// A planned linear layer. It serves every layer of its shape, and prints its provider and algorithm.
///
/// The algorithm depends on the spec and the device alone, never on the rows of one run.
pub struct Gemm {
    spec: GemmSpec,
    device: Device,
    pipeline: Option<Pipeline>,
}

impl Gemm {
    fn new(spec: GemmSpec, device: &Device) -> Result<Self> {
        let pipeline = if device.is_cpu() { None } else { Some(Pipeline::plan(&spec, device)?) };
        Ok(Self { spec, device: device.clone(), pipeline })
    }

    /// Whose code does the product.
    pub fn provider(&self) -> Provider {
        self.pipeline.as_ref().map_or(Provider::Native, Pipeline::provider)
    }

    /// Whether it rounds `x` to FP8, as [`GemmSpec::quantize_activations`] allows.
    pub fn quantizes_activations(&self) -> bool {
        self.pipeline.as_ref().is_some_and(Pipeline::quantizes)
    }

    /// The device memory that the plan holds. While that is not 0, the plan runs on one stream at a time.
    pub fn workspace_bytes(&self) -> usize {
        self.pipeline.as_ref().map_or(0, Pipeline::workspace_bytes)
    }

    /// Computes `y`, `[rows, out_features]`, from `x`, `[rows, in_features]`, for any `rows` up to the plan's.
    ///
    /// Rows are packed, and may have gaps between them. On a GPU, rows whose size is a multiple of 16 bytes must
    /// start on a multiple of 16 bytes. `y` overlaps no other argument.
    pub fn run(&self, scope: &mut Scope<'_>, x: View<'_>, weights: Weights<'_>, y: View<'_>) -> Result<()> {
        scope.expect_device(&self.device)?;
        self.check(scope, &x, &weights, &y)?;
        match &self.pipeline {
            _ if y.is_empty() => Ok(()),
            Some(pipeline) => pipeline.run(scope, x, weights, y),
            None => cpu::run(&self.spec, scope, x, weights, y),
        }
    }

    /// Admits every argument too, so that a run of several launches fails before the first or not at all.
    fn check(&self, scope: &mut Scope<'_>, x: &View<'_>, weights: &Weights<'_>, y: &View<'_>) -> Result<()> {
        let spec = &self.spec;
        let [rows, _] = x.expect("x", spec.dtype, [ANY, spec.inputs])?;
        if rows > spec.max_rows {
            return Err(Error::argument("x", format!("has {rows} rows, but the plan is for {}", spec.max_rows)));
        }
        self.expect_matrix(scope, weights)?;
        expect_option("bias", &weights.bias, spec.weight_dtype, spec.bias.then_some(spec.weight_rows()))?;
        expect_option("norm", &weights.norm, spec.weight_dtype, spec.epsilon.map(|_| spec.inputs))?;
        y.expect("y", spec.output_dtype, [rows, spec.outputs])?;

        let inputs = [("x", Some(x)), ("w", Some(&weights.matrix)), ("bias", weights.bias.as_ref())];
        for (argument, view) in inputs.into_iter().chain([("norm", weights.norm.as_ref())]) {
            let Some(view) = view else { continue };
            self.expect_rows(argument, view)?;
            expect_disjoint(&[("y", y)], &[(argument, view)])?;
            scope.read::<u8>(argument, view)?;
        }
        self.expect_rows("y", y)?;
        scope.write::<u8>("y", y).map(drop)
    }

    fn expect_matrix(&self, scope: &mut Scope<'_>, weights: &Weights<'_>) -> Result<()> {
        let (spec, shape) = (&self.spec, [self.spec.weight_rows(), self.spec.inputs]);
        match (weights.packed, spec.weight_format) {
            (None, None) => weights.matrix.expect("w", spec.weight_dtype, shape).map(drop),
            (Some(w), Some(format)) if (w.format, w.dtype, w.shape) == (format, spec.dtype, shape) => {
                scope.read::<u8>("w", &w.row_scales.view()).map(drop)
            }
            (Some(PackedWeights { format, dtype, shape, .. }), _) => {
                Err(Error::argument("w", format!("is {format} {shape:?} for {dtype}, but the plan is a {spec}")))
            }
            (None, Some(format)) => Err(Error::argument("w", format!("is not packed, but the plan takes {format}"))),
        }
    }

    fn expect_rows(&self, argument: &'static str, view: &View<'_>) -> Result<()> {
        let width = view.shape()[view.shape().len() - 1];
        if row_stride(view) < width && !view.is_empty() {
            return Err(Error::argument(argument, format!("has strides {:?}, so its rows overlap", view.strides())));
        }
        view.expect_aligned_rows(argument, if self.device.is_cpu() { 1 } else { row_alignment(view.dtype(), width) })
    }
}

/// What a GPU may assume of the address of a row, in bytes.
fn row_alignment(dtype: DType, width: usize) -> usize {
    if (width * dtype.size()).is_multiple_of(16) { 16 } else { dtype.size() }
}

/// In elements. A view of one row may have any stride, which a kernel or a library might refuse.
pub(crate) fn row_stride(view: &View<'_>) -> usize {
    match (view.shape(), view.strides()) {
        (&[rows, _], &[stride, _]) if rows > 1 => stride,
        (shape, _) => shape[shape.len() - 1],
    }
}

fn expect_option(argument: &'static str, view: &Option<View<'_>>, dtype: DType, len: Option<usize>) -> Result<()> {
    pair_option(argument, *view, len)?.map_or(Ok(()), |(view, len)| view.expect(argument, dtype, [len]).map(drop))
}

/// An optional argument with what the plan expects of it, if both are there or neither is.
pub(crate) fn pair_option<A, B>(
    argument: &'static str,
    given: Option<A>,
    expected: Option<B>,
) -> Result<Option<(A, B)>> {
    match (given, expected) {
        (Some(given), Some(expected)) => Ok(Some((given, expected))),
        (Some(_), None) => Err(Error::argument(argument, "is given, but the plan has none")),
        (None, Some(_)) => Err(Error::argument(argument, "is missing, but the plan has one")),
        (None, None) => Ok(None),
    }
}

impl fmt::Display for Gemm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}: ", self.spec, self.device)?;
        match &self.pipeline {
            Some(pipeline) => pipeline.fmt(f),
            None => write!(f, "native, {}", crate::cpu::simd::instruction_set()),
        }
    }
}

impl fmt::Debug for Gemm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
