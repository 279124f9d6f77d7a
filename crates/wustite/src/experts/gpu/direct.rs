//! The two launches for few tokens.

use std::fmt;

use wustite_kernels::common::bricks::STRIP_ROWS;
use wustite_kernels::experts::direct::{Params, WARPS, rounded, shared_bytes};

use super::{Buffer, allocate, grouped, lend, status_for};
use crate::experts::{ExpertsSpec, Run};
use crate::kernel_table::find;
use crate::runtime::Function;
use crate::{DType, Device, Result, Scope, Tensor};

pub(in crate::experts) struct Direct {
    up: Function<Params>,
    down: Function<Params>,
    stages: [u32; 2],
    pub(super) quantizes: bool,
    gated: Tensor,
    verdict: Tensor,
}

impl Direct {
    pub(super) fn buffers(spec: &ExpertsSpec) -> [Buffer; 2] {
        [(spec.dtype, [spec.max_tokens * spec.slots(), spec.width]), (DType::I32, [1, 1])]
    }

    /// Of each launch's rings. Where one token needs a fifth stage for the second launch to hold all its weights
    /// while it waits, the first makes room for that.
    fn stages(spec: &ExpertsSpec) -> [u32; 2] {
        let [up, down] = spec.matrices();
        let whole = (spec.slots() as u32 * down.steps.get()).div_ceil(WARPS);
        let [first, second] = if spec.max_tokens == 1 && whole == 5 && !spec.batch_invariant { [2, 5] } else { [4, 4] };
        // The first's rings hold the norm's weight.
        [first.max((2 * up.inputs).div_ceil(WARPS * up.step_bytes())), second]
    }

    /// It does so only to keep a grouped plan's bits.
    fn quantizes(spec: &ExpertsSpec, device: &Device) -> bool {
        spec.batch_invariant && grouped::quantizes(spec, device)
    }

    fn shared_bytes(spec: &ExpertsSpec, device: &Device) -> [u32; 2] {
        let (matrices, stages, slots) = (&spec.matrices(), Self::stages(spec), spec.slots() as u32);
        match Self::quantizes(spec, device) {
            true => rounded::shared_bytes(matrices, stages, slots),
            false => shared_bytes(matrices, stages, slots, spec.batch_invariant),
        }
    }

    /// Only the ordered sums of a very large layer in FP8 may not.
    pub(super) fn fits(spec: &ExpertsSpec, device: &Device) -> bool {
        Self::shared_bytes(spec, device).iter().all(|&bytes| bytes <= device.info().shared_memory)
    }

    pub(super) fn plan(spec: &ExpertsSpec, device: &Device) -> Result<Self> {
        let (bytes, [gated, verdict]) = (Self::shared_bytes(spec, device), Self::buffers(spec));
        let quantizes = Self::quantizes(spec, device);
        let [up, down] = if quantizes {
            let [plain, normed, down] = *find(rounded::KERNELS, spec.dtype.format()?)?;
            [if spec.epsilon.is_some() { normed } else { plain }, down]
        } else if spec.batch_invariant {
            spec.kernels()?.ordered
        } else {
            spec.kernels()?.direct
        };
        Ok(Self {
            up: device.function(up, bytes[0])?,
            down: device.function(down, bytes[1])?,
            stages: Self::stages(spec),
            quantizes,
            gated: allocate(device, gated)?,
            verdict: allocate(device, verdict)?,
        })
    }

    pub(super) fn run(&self, spec: &ExpertsSpec, scope: &mut Scope<'_>, run: &Run<'_>) -> Result<()> {
        let (Run { choices, weights, .. }, [up, down]) = (*run, spec.matrices());
        let (x, y) = (scope.read_rows("x", &run.x)?.raw, scope.write_rows("y", &run.y)?.raw);
        let up = Params {
            choices,
            matrix: weights.gate_up.fill(scope, up)?,
            rows: x.base,
            row_stride: x.outer_stride,
            gated: lend(scope, &self.gated)?,
            status: status_for(scope, &choices)?,
            verdict: lend(scope, &self.verdict)?,
            norm: spec.norm(scope, weights.norm)?,
            gate: spec.gate(),
            interleaved: spec.interleaved.into(),
            constant_weights: spec.constant_weights.into(),
            scale: spec.scale,
            accumulate: spec.accumulate.into(),
            stages: self.stages[0],
            inverse_width: (spec.hidden as f32).recip(),
        };
        let down = Params {
            matrix: weights.down.fill(scope, down)?,
            rows: y.base,
            row_stride: y.outer_stride,
            stages: self.stages[1],
            ..up
        };
        // SAFETY: the kernels skip any expert that is not stored, and stay within the admitted rows and the workspace.
        unsafe {
            scope.launch(&self.up, [choices.tokens * choices.slots, spec.width as u32 / STRIP_ROWS], &up)?;
            scope.launch(&self.down, [choices.tokens, spec.hidden as u32 / STRIP_ROWS], &down)
        }
    }
}

impl fmt::Display for Direct {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "direct, {:?} then {:?}", self.up, self.down)
    }
}
