//! Chooses a GPU's algorithm, and holds what its launches share.

mod direct;
mod grouped;
mod persistent;

use std::f32::consts::LOG2_E;
use std::fmt;

use wustite_kernels::common::bricks::{BRICK_INPUTS, PANEL_INPUTS, STRIP_ROWS};
use wustite_kernels::common::experts::Gate;
use wustite_kernels::common::status::Status;
use wustite_kernels::experts::choices::Choices;
use wustite_kernels::experts::entries::{KERNELS, Variant};
use wustite_kernels::experts::matrix::Matrix;
use wustite_kernels::experts::norm::Norm;
use wustite_simt::{Divisor, Global};

use self::direct::Direct;
use self::grouped::Grouped;
use super::spec::Gating;
use super::weights::Stack;
use super::{ExpertsSpec, Run};
use crate::gemm::gate_coefficients;
use crate::kernel_table::find;
use crate::{DType, Device, Result, Scope, Tensor, View};

/// How a GPU computes a layer. Internal: no stable API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// Each choice is a matrix-vector product.
    Direct,
    /// The choices are sorted by expert, and cut into bands. Hopper takes the least that it has of at least this many
    /// rows.
    Grouped(u32),
}

impl Algorithm {
    /// Direct products read an expert once for each of its tokens, the later times from L2. That costs less than three
    /// more launches for as long as most choices have an expert to themselves. With FP8 inputs, the grouped product
    /// catches up sooner.
    fn choose(spec: &ExpertsSpec, device: &Device) -> Self {
        let (choices, experts) = (spec.max_tokens * spec.routing.top_k, spec.routing.experts);
        // Twice an even share, so that few experts need a second band. But the tallest leave the rings shallow.
        let share = choices.div_ceil(experts);
        let grouped = Self::Grouped(if share <= 160 { (2 * share).min(128) } else { 256 } as u32);
        let is_few = spec.max_tokens <= 2 || choices * if grouped::quantizes(spec, device) { 4 } else { 2 } <= experts;
        spec.algorithm.unwrap_or(if is_few && Direct::fits(spec, device) { Self::Direct } else { grouped })
    }
}

pub(super) enum Pipeline {
    Direct(Box<Direct>),
    Grouped(Box<Grouped>),
}

impl Pipeline {
    pub fn plan(spec: &ExpertsSpec, device: &Device) -> Result<Self> {
        Ok(match Algorithm::choose(spec, device) {
            Algorithm::Direct => Self::Direct(Box::new(Direct::plan(spec, device)?)),
            Algorithm::Grouped(rows) => Self::Grouped(Box::new(Grouped::plan(spec, device, rows)?)),
        })
    }

    pub fn workspace_bytes(spec: &ExpertsSpec, device: &Device) -> Result<usize> {
        match Algorithm::choose(spec, device) {
            Algorithm::Direct => Ok(bytes_of(&Direct::buffers(spec))),
            Algorithm::Grouped(rows) => Grouped::workspace_bytes(spec, device, rows),
        }
    }

    pub fn quantizes(&self) -> bool {
        match self {
            Self::Direct(direct) => direct.quantizes,
            Self::Grouped(grouped) => grouped.quantizes(),
        }
    }

    pub fn run(&self, spec: &ExpertsSpec, scope: &mut Scope<'_>, run: &Run<'_>) -> Result<()> {
        match self {
            Self::Direct(direct) => direct.run(spec, scope, run),
            Self::Grouped(grouped) => grouped.run(spec, scope, run),
        }
    }
}

impl fmt::Display for Pipeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Direct(direct) => direct.fmt(f),
            Self::Grouped(grouped) => grouped.fmt(f),
        }
    }
}

/// The type and shape of a part of the workspace.
type Buffer = (DType, [usize; 2]);

fn bytes_of(buffers: &[Buffer]) -> usize {
    buffers.iter().map(|(dtype, [rows, width])| dtype.size() * rows * width).sum()
}

fn allocate(device: &Device, (dtype, shape): Buffer) -> Result<Tensor> {
    Tensor::zeros(device, dtype, &shape)
}

fn lend<T>(scope: &mut Scope<'_>, buffer: &Tensor) -> Result<Global<T>> {
    scope.write("workspace", &buffer.workspace_view())
}

/// Null if the choices can hold no bad value, which saves the scope a launch.
fn status_for(scope: &mut Scope<'_>, choices: &Choices) -> Result<Status> {
    let has_metadata = [choices.ids, choices.map, choices.live_tokens].iter().any(|array| !array.is_null());
    if has_metadata { scope.status() } else { Ok(Status(Global::NULL)) }
}

impl ExpertsSpec {
    fn kernels(&self) -> Result<&'static Variant> {
        find(KERNELS, (self.dtype.format()?, self.weight_format.map(|format| format.layout().0)))
    }

    fn norm(&self, scope: &mut Scope<'_>, weight: Option<View<'_>>) -> Result<Norm> {
        Ok(Norm {
            weight: weight.map_or(Ok(Global::NULL), |weight| scope.read("norm", &weight))?,
            weight_offset: self.norm_weight_offset,
            epsilon: self.epsilon.unwrap_or_default(),
        })
    }

    fn gate(&self) -> Gate {
        match self.gating {
            Gating::Plain(activation) => {
                let coefficients = gate_coefficients(activation).expect("the spec has been checked");
                Gate { coefficients, limit: f32::INFINITY, offset: 0.0 }
            }
            Gating::Clamped { alpha, limit } => Gate { coefficients: [-alpha * LOG2_E, 0.0], limit, offset: 1.0 },
        }
    }

    /// The gate and up matrix, and the down one, with no addresses yet.
    fn matrices(&self) -> [Matrix; 2] {
        [[2 * self.width, self.hidden], [self.hidden, self.width]].map(|[rows, inputs]| {
            let plain = (STRIP_ROWS as usize * inputs * self.dtype.size(), PANEL_INPUTS);
            let (strip_bytes, step) = self.weight_format.map_or(plain, |it| (it.strip_bytes(inputs), BRICK_INPUTS));
            Matrix {
                w: Global::NULL,
                row_scales: Global::NULL,
                bias: Global::NULL,
                bricks: self.weight_format.map(|format| format.layout().1).unwrap_or_default(),
                rows: rows as u32,
                inputs: inputs as u32,
                strip_bytes: strip_bytes as u32,
                steps: Divisor::new((inputs as u32).div_ceil(step)),
            }
        })
    }
}

impl Stack<'_> {
    /// `matrix` with these addresses.
    fn fill(&self, scope: &mut Scope<'_>, matrix: Matrix) -> Result<Matrix> {
        Ok(Matrix {
            w: scope.read("w", &self.matrix)?,
            row_scales: self.packed.map_or(Ok(Global::NULL), |w| scope.read("w", &w.row_scales.view()))?,
            bias: self.bias.map_or(Ok(Global::NULL), |bias| scope.read("bias", &bias))?,
            ..matrix
        })
    }
}
