//! The launches of one layer on a GPU: the product, and whichever options it cannot fuse.

use std::fmt;

use wustite_kernels::common::bricks::STRIP_ROWS;
use wustite_kernels::gemm::entries::Loader;

use super::chain::Chain;
use super::cublaslt::CublasLt;
use super::native::{self, Native};
use super::order::Order;
use super::persistent::Persistent;
use super::{GemmSpec, Provider, Weights, tile};
use crate::activation::{GatedActivation, GatedActivationSpec};
use crate::norm::{RmsNorm, RmsNormSpec};
use crate::{Device, Error, Result, Scope, Tensor, View};

enum Product {
    Native(Box<Native>),
    Chain(Box<Chain>),
    Persistent(Box<Persistent>),
    CublasLt(Box<CublasLt>),
}

/// An option with a launch of its own, and the rows that pass between it and the product.
struct Stage<P> {
    plan: P,
    rows: Tensor,
}

pub(super) struct Pipeline {
    norm: Option<Stage<RmsNorm>>,
    product: Product,
    gate: Option<Stage<GatedActivation>>,
}

impl Pipeline {
    pub fn plan(spec: &GemmSpec, device: &Device) -> Result<Self> {
        match spec.provider {
            Some(provider) => Self::with(provider, spec, device),
            None if spec.weight_format.is_some() || spec.batch_invariant => Self::with(Provider::Native, spec, device),
            // For rows of `y` that are not aligned, cuBLASLt has only kernels that were written for older GPUs.
            None if !spec.outputs.is_multiple_of(4) && tile::choose_loader(spec, device.info()) == Loader::Tma => {
                Self::with(Provider::Native, spec, device)
            }
            None if tile::beats_cublaslt(spec, device.info()) => Self::with(Provider::Native, spec, device),
            None => match Self::with(Provider::CublasLt, spec, device) {
                Err(Error::Unsupported(_)) => Self::with(Provider::Native, spec, device),
                planned => planned,
            },
        }
    }

    fn with(provider: Provider, spec: &GemmSpec, device: &Device) -> Result<Self> {
        let is_native = provider == Provider::Native;
        let mut fused = *spec;
        // A block takes whole strips of packed weights from each half.
        let splits_strip = spec.weight_format.is_some() && !spec.outputs.is_multiple_of(STRIP_ROWS as usize);
        let gate = fused.gate.take_if(|gate| !is_native || splits_strip || native::gate_coefficients(*gate).is_none());
        if let Some(gate) = gate {
            if spec.accumulate || spec.output_dtype != spec.dtype || spec.scale != 1.0 {
                let options = "with accumulation, a scale or an F32 output";
                return Err(Error::Unsupported(format!("the {provider} provider has no {gate:?} gate {options}")));
            }
            fused.outputs = spec.weight_rows();
        }
        let product = if is_native && let Some(persistent) = Persistent::plan(&fused, device)? {
            fused.epsilon.take_if(|_| !persistent.quantizes());
            Product::Persistent(Box::new(persistent))
        } else if is_native && Order::of(&fused, tile::choose_loader(&fused, device.info())) == Order::Chain {
            let chain = Chain::plan(&fused, device)?;
            fused.epsilon.take_if(|_| !chain.quantizes());
            Product::Chain(Box::new(chain))
        } else if is_native {
            let native = Native::plan(&fused, device)?;
            fused.epsilon.take_if(|_| !native.fuses_norm());
            Product::Native(Box::new(native))
        } else {
            fused.epsilon = None;
            Product::CublasLt(Box::new(CublasLt::plan(&fused, device)?))
        };

        let rows = |width| Tensor::zeros(device, spec.dtype, &[spec.max_rows, width]);
        let norm = spec.epsilon.filter(|_| fused.epsilon.is_none()).map(|epsilon| {
            let norm = RmsNormSpec::new(spec.dtype, spec.inputs).epsilon(epsilon);
            let plan = norm.weight_offset(spec.norm_weight_offset).plan(device)?;
            Ok::<_, Error>(Stage { plan, rows: rows(spec.inputs)? })
        });
        let gate = gate.map(|activation| {
            let plan = GatedActivationSpec::new(spec.dtype, activation).plan(device)?;
            Ok::<_, Error>(Stage { plan, rows: rows(spec.weight_rows())? })
        });
        Ok(Self { norm: norm.transpose()?, product, gate: gate.transpose()? })
    }

    pub fn provider(&self) -> Provider {
        match self.product {
            Product::Native(_) | Product::Chain(_) | Product::Persistent(_) => Provider::Native,
            Product::CublasLt(_) => Provider::CublasLt,
        }
    }

    pub fn quantizes(&self) -> bool {
        match &self.product {
            Product::Chain(product) => product.quantizes(),
            Product::Persistent(product) => product.quantizes(),
            Product::Native(_) | Product::CublasLt(_) => false,
        }
    }

    pub fn workspace_bytes(&self) -> usize {
        let product = match &self.product {
            Product::Native(_) => 0,
            Product::Chain(product) => product.workspace_bytes(),
            Product::Persistent(product) => product.workspace_bytes(),
            Product::CublasLt(product) => product.workspace().map_or(0, Tensor::bytes),
        };
        let stages = [self.norm.as_ref().map(|norm| &norm.rows), self.gate.as_ref().map(|gate| &gate.rows)];
        product + stages.into_iter().flatten().map(Tensor::bytes).sum::<usize>()
    }

    /// The arguments have passed the plan's checks, and are not empty.
    pub fn run(&self, scope: &mut Scope<'_>, x: View<'_>, mut weights: Weights<'_>, y: View<'_>) -> Result<()> {
        let [rows, outputs] = [y.shape()[0], y.shape()[1]];
        let mut input = x;
        if let Some(norm) = &self.norm
            && let Some(weight) = weights.norm.take()
        {
            input = norm.rows.workspace_view().narrow(0, 0..rows)?;
            norm.plan.run(scope, x, weight, input)?;
        }
        let output = self.gate.as_ref().map_or(Ok(y), |gate| gate.rows.workspace_view().narrow(0, 0..rows))?;
        match &self.product {
            Product::Native(product) => product.run(scope, input, weights, output)?,
            Product::Chain(product) => product.run(scope, input, weights, output)?,
            Product::Persistent(product) => product.run(scope, input, weights, output)?,
            Product::CublasLt(product) => product.run(scope, input, weights, output)?,
        }
        let Some(gate) = &self.gate else { return Ok(()) };
        gate.plan.run(scope, output.narrow(1, 0..outputs)?, output.narrow(1, outputs..2 * outputs)?, y)
    }
}

impl fmt::Display for Pipeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.norm.is_some() { "norm, then " } else { "" })?;
        match &self.product {
            Product::Native(product) => product.fmt(f)?,
            Product::Chain(product) => product.fmt(f)?,
            Product::Persistent(product) => product.fmt(f)?,
            Product::CublasLt(product) => product.fmt(f)?,
        }
        f.write_str(if self.gate.is_some() { ", then gate" } else { "" })
    }
}
