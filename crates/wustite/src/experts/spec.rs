//! The description of a layer of experts.

use std::fmt;

use wustite_kernels::common::bricks::PANEL_INPUTS;
use wustite_kernels::experts::choices::MAX_SHARED;

use super::gpu::{Algorithm, Pipeline};
use super::{Experts, Routing};
use crate::gemm::{GemmSpec, WeightFormat};
use crate::limits::{expect_float, expect_size};
use crate::norm::{expect_epsilon, expect_finite};
use crate::{Activation, DType, Device, Error, Result};

const MAX_TOKENS: usize = 1 << 19;
/// A token must fit in shared memory beside the ring, on any GPU.
const MAX_HIDDEN: usize = 1 << 14;
const MAX_WIDTH: usize = 1 << 15;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Gating {
    Plain(Activation),
    Clamped { alpha: f32, limit: f32 },
}

/// Describes a layer of experts. Its steps come in this order: norm, gate and up with their biases, activation, down
/// with its bias, weighted sum, scale, accumulation.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct ExpertsSpec {
    pub(super) dtype: DType,
    pub(super) weight_dtype: DType,
    pub(super) weight_format: Option<WeightFormat>,
    pub(super) max_tokens: usize,
    pub(super) hidden: usize,
    pub(super) width: usize,
    pub(super) routing: Routing,
    pub(super) gating: Gating,
    pub(super) interleaved: bool,
    pub(super) bias: bool,
    pub(super) epsilon: Option<f32>,
    pub(super) norm_weight_offset: f32,
    pub(super) shared_experts: usize,
    pub(super) shared_gate: bool,
    pub(super) local_experts: usize,
    pub(super) scale: f32,
    pub(super) accumulate: bool,
    pub(super) constant_weights: bool,
    pub(super) quantize_activations: bool,
    pub(super) batch_invariant: bool,
    pub(super) algorithm: Option<Algorithm>,
}

impl ExpertsSpec {
    /// `dtype` is BF16 or F16, or F32 on the CPU. `max_tokens` is at most 2^19. `hidden`, at most 16,384, and one
    /// expert's `width`, at most 32,768, are multiples of 64.
    pub fn new(dtype: DType, max_tokens: usize, hidden: usize, width: usize, routing: Routing) -> Self {
        Self {
            dtype,
            weight_dtype: dtype,
            weight_format: None,
            max_tokens,
            hidden,
            width,
            routing,
            gating: Gating::Plain(Activation::Silu),
            interleaved: false,
            bias: false,
            epsilon: None,
            norm_weight_offset: 0.0,
            shared_experts: 0,
            shared_gate: false,
            local_experts: routing.experts,
            scale: 1.0,
            accumulate: false,
            constant_weights: false,
            quantize_activations: true,
            batch_invariant: false,
            algorithm: None,
        }
    }

    /// The gate's: SiLU by default, or the tanh GELU.
    pub fn activation(self, activation: Activation) -> Self {
        Self { gating: Gating::Plain(activation), ..self }
    }

    /// gpt-oss's gate, in place of an activation: `g * sigmoid(alpha * g) * (u + 1)`, where `g` is at most `limit` and
    /// `u` is within `limit` of zero.
    pub fn clamped_gate(self, alpha: f32, limit: f32) -> Self {
        Self { gating: Gating::Clamped { alpha, limit }, ..self }
    }

    /// Whether the gate has the even rows of an expert's first matrix and bias, in place of the first half.
    pub fn interleaved(self, interleaved: bool) -> Self {
        Self { interleaved, ..self }
    }

    /// The type of the matrices, the biases and the norm's weight. Only on the CPU may it differ from that of `x`.
    pub fn weight_dtype(self, weight_dtype: DType) -> Self {
        Self { weight_dtype, ..self }
    }

    /// The matrices are quantised, and come [packed](super::ExpertWeights::packed).
    pub fn weight_format(self, format: WeightFormat) -> Self {
        Self { weight_format: Some(format), ..self }
    }

    /// Whether both matrices have biases.
    pub fn bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    /// Applies RMSNorm to each row of `x` first. `x` itself is left as it is.
    pub fn rms_norm(self, epsilon: f32) -> Self {
        Self { epsilon: Some(epsilon), ..self }
    }

    /// A number to add to each of the norm's weights: 0 by default.
    pub fn norm_weight_offset(self, norm_weight_offset: f32) -> Self {
        Self { norm_weight_offset, ..self }
    }

    /// Every token also takes this many more experts, at most 8, whose weights come last. A shared expert that is
    /// twice as wide as the others is two of them.
    pub fn shared_experts(self, shared_experts: usize) -> Self {
        Self { shared_experts, ..self }
    }

    /// Whether the shared experts are weighed by the sigmoid of one more logit, in place of 1.
    pub fn shared_gate(self, shared_gate: bool) -> Self {
        Self { shared_gate, ..self }
    }

    /// The weights hold only this many of the routed experts, and a [map](super::ExpertWeights::expert_map) says which.
    pub fn local_experts(self, local_experts: usize) -> Self {
        Self { local_experts, ..self }
    }

    /// A factor for the weighted sum: 1 by default.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Whether the result is added to what `y` holds, as in a residual connection.
    pub fn accumulate(self, accumulate: bool) -> Self {
        Self { accumulate, ..self }
    }

    /// Lets a kernel start to read the norm's weight while earlier kernels on the stream still run. The experts' own
    /// must wait for the routing in any case.
    pub fn constant_weights(self, constant_weights: bool) -> Self {
        Self { constant_weights, ..self }
    }

    /// Whether a plan for many tokens and FP8 weights may round both products' inputs to FP8 too, as it does by
    /// default on Hopper.
    pub fn quantize_activations(self, quantize_activations: bool) -> Self {
        Self { quantize_activations, ..self }
    }

    /// Gives a token the same bits in every such plan on one device, whatever its `max_tokens`. Inputs that a
    /// plan for many tokens would round to FP8 are then rounded for any number.
    pub fn batch_invariant(self, batch_invariant: bool) -> Self {
        Self { batch_invariant, ..self }
    }

    /// Forces a GPU's algorithm, for this project's tests and tuning.
    #[cfg(feature = "emulator")]
    #[doc(hidden)]
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        Self { algorithm: Some(algorithm), ..self }
    }

    /// Chooses the algorithm, and allocates its workspace.
    pub fn plan(&self, device: &Device) -> Result<Experts> {
        self.check(device)?;
        Experts::new(*self, device)
    }

    /// The device memory that such a plan would hold.
    pub fn workspace_bytes(&self, device: &Device) -> Result<usize> {
        self.check(device)?;
        let narrowed = size_of::<i32>() * self.integers().iter().sum::<usize>();
        if device.is_cpu() { Ok(0) } else { Ok(Pipeline::workspace_bytes(self, device)? + narrowed) }
    }

    /// The most given ids of a run, and its one count of live tokens.
    pub(super) fn integers(&self) -> [usize; 2] {
        [self.max_tokens * self.routing.top_k, 1]
    }

    fn check(&self, device: &Device) -> Result<()> {
        self.check_sizes()?;
        self.check_options()?;
        expect_float("a layer of experts", self.dtype, device, false)?;
        self.product(1, self.width, self.hidden).check_types(device)?;
        self.weight_format.iter().try_for_each(|format| format.check(self.dtype, self.hidden))
    }

    fn check_sizes(&self) -> Result<()> {
        self.routing.check()?;
        expect_size("max_tokens", self.max_tokens, MAX_TOKENS)?;
        for (argument, size, most) in [("hidden", self.hidden, MAX_HIDDEN), ("width", self.width, MAX_WIDTH)] {
            expect_size(argument, size, most)?;
            if !size.is_multiple_of(PANEL_INPUTS as usize) {
                return Err(Error::argument(argument, format!("is {size}, but must be a multiple of {PANEL_INPUTS}")));
            }
        }
        if self.shared_experts > 0 || self.shared_gate {
            expect_size("shared_experts", self.shared_experts, MAX_SHARED as usize)?;
        }
        expect_size("local_experts", self.local_experts, self.routing.experts)
    }

    fn check_options(&self) -> Result<()> {
        expect_finite("norm_weight_offset", self.norm_weight_offset)?;
        expect_finite("scale", self.scale)?;
        self.epsilon.map_or(Ok(()), expect_epsilon)?;
        match self.gating {
            Gating::Plain(Activation::Silu | Activation::GeluTanh) => Ok(()),
            Gating::Plain(other) => Err(Error::Unsupported(format!("experts take Silu or GeluTanh, not {other:?}"))),
            Gating::Clamped { alpha, limit } if limit > 0.0 => expect_finite("alpha", alpha),
            Gating::Clamped { limit, .. } => Err(Error::argument("limit", format!("is {limit}, but must be positive"))),
        }
    }

    /// One expert's product, with no options.
    pub(super) fn product(&self, rows: usize, outputs: usize, inputs: usize) -> GemmSpec {
        let spec = GemmSpec::new(self.dtype, rows, outputs, inputs).weight_dtype(self.weight_dtype);
        let spec = spec.quantize_activations(self.quantize_activations).batch_invariant(self.batch_invariant);
        self.weight_format.into_iter().fold(spec, GemmSpec::weight_format)
    }

    pub(super) fn may_quantize(&self) -> bool {
        self.product(1, self.width, self.hidden).may_quantize()
    }

    /// Those whose weights a run is given.
    pub(super) fn stored_experts(&self) -> usize {
        self.local_experts + self.shared_experts
    }

    /// The most experts that one token takes.
    pub(super) fn slots(&self) -> usize {
        self.routing.top_k + self.shared_experts
    }
}

impl fmt::Display for ExpertsSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {} {}x{}x{}", self.routing, self.dtype, self.max_tokens, self.hidden, self.width)?;
        self.weight_format.iter().try_for_each(|format| write!(f, " by {format}"))?;
        let options = [
            (self.epsilon.is_some(), "norm"),
            (self.bias, "bias"),
            (self.shared_experts > 0, "shared"),
            (self.accumulate, "accumulate"),
            (self.batch_invariant, "invariant"),
        ];
        options.into_iter().filter(|option| option.0).try_for_each(|(_, name)| write!(f, " +{name}"))
    }
}
