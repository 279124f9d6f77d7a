//! Choosing tokens from logits.

use pyo3::prelude::*;
use wustite::{ArgmaxSpec, DType, SamplerSpec, Sampling};

use crate::array::{Array, Object, view};
use crate::device::Place;
use crate::error::Result;
use crate::names::{self, With};

/// Sampling with settings for each row: temperature, then top-k, then top-p, then min-p.
#[pyclass(module = "wustite", subclass)]
pub struct Sampler {
    plan: wustite::Sampler,
    place: &'static Place,
}

#[pymethods]
impl Sampler {
    #[new]
    #[pyo3(signature = (dtype, vocabulary, *, device, max_rows=256))]
    fn new(dtype: &Object<'_>, vocabulary: usize, device: &Object<'_>, max_rows: usize) -> Result<Self> {
        let (spec, place) = (SamplerSpec::new(names::dtype("dtype", dtype)?, vocabulary), Place::named(device)?);
        Ok(Self { plan: spec.capacity(max_rows).plan(&place.device)?, place })
    }

    /// Returns an int32 token for each row of `logits`. It depends on the row's seed and position, not on its place.
    #[pyo3(signature = (
        logits, seeds, positions, *, temperature=None, top_k=None, top_p=None, min_p=None, logprobs=None, faults=None,
        out=None,
    ))]
    fn run<'py>(
        &mut self,
        py: Python<'py>,
        logits: &Object<'py>,
        seeds: &Object<'py>,
        positions: &Object<'py>,
        temperature: Option<&Object<'py>>,
        top_k: Option<&Object<'py>>,
        top_p: Option<&Object<'py>>,
        min_p: Option<&Object<'py>>,
        logprobs: Option<&Object<'py>>,
        faults: Option<&Object<'py>>,
        out: Option<&Object<'py>>,
    ) -> Result<Object<'py>> {
        let (logits, seeds, positions) =
            (Array::new("logits", logits)?, Array::new("seeds", seeds)?, Array::new("positions", positions)?);
        let (temperature, top_k) = (Array::optional("temperature", temperature)?, Array::optional("top_k", top_k)?);
        let (top_p, min_p) = (Array::optional("top_p", top_p)?, Array::optional("min_p", min_p)?);
        let (logprobs, faults) = (Array::optional("logprobs", logprobs)?, Array::optional("faults", faults)?);
        let out = logits.output("out", out, DType::I32, &[logits.rows()])?;
        let sampling = Sampling::new(logits.view(), seeds.view(), positions.view(), out.view())
            .with(view(&temperature), Sampling::temperature)
            .with(view(&top_k), Sampling::top_k)
            .with(view(&top_p), Sampling::top_p)
            .with(view(&min_p), Sampling::min_p)
            .with(view(&logprobs), Sampling::logprobs)
            .with(view(&faults), Sampling::faults);
        self.place
            .issue(py, |s| self.plan.run(s, sampling))
            .map_err(|failure| failure.renaming(py, "tokens", "out"))?;
        Ok(out.object)
    }

    fn __repr__(&self) -> String {
        format!("<{}>", self.plan)
    }
}

/// The index of the largest logit in each row, the lowest among equals.
#[pyclass(module = "wustite", subclass)]
pub struct Argmax {
    plan: wustite::Argmax,
    place: &'static Place,
}

#[pymethods]
impl Argmax {
    #[new]
    #[pyo3(signature = (dtype, vocabulary, *, device, max_rows=256))]
    fn new(dtype: &Object<'_>, vocabulary: usize, device: &Object<'_>, max_rows: usize) -> Result<Self> {
        let (spec, place) = (ArgmaxSpec::new(names::dtype("dtype", dtype)?, vocabulary), Place::named(device)?);
        Ok(Self { plan: spec.capacity(max_rows).plan(&place.device)?, place })
    }

    /// Returns an int32 token for each row of `logits`.
    #[pyo3(signature = (logits, *, out=None))]
    fn run<'py>(&mut self, py: Python<'py>, logits: &Object<'py>, out: Option<&Object<'py>>) -> Result<Object<'py>> {
        let logits = Array::new("logits", logits)?;
        let out = logits.output("out", out, DType::I32, &[logits.rows()])?;
        let issued = self.place.issue(py, |s| self.plan.run(s, logits.view(), out.view()));
        issued.map_err(|failure| failure.renaming(py, "tokens", "out"))?;
        Ok(out.object)
    }

    fn __repr__(&self) -> String {
        format!("<{}>", self.plan)
    }
}
