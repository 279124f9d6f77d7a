//! Choosing tokens from logits.

use pyo3::prelude::*;
use wustite::{ArgmaxSpec, DType, Penalties, SamplerSpec, Sampling};

use crate::array::{Object, together, view};
use crate::call::{Call, Shared};
use crate::device::{Place, lock};
use crate::error::{Result, invalid, with_keywords};
use crate::names::{self, With};

/// Sampling with settings for each row: a bias, penalties and a mask, then temperature, then top-k, then top-p, then min-p.
#[pyclass(module = "wustite", subclass, frozen)]
pub struct Sampler(Shared<wustite::Sampler>);

#[pymethods]
impl Sampler {
    #[new]
    #[pyo3(signature = (dtype, vocabulary, *, device, max_rows=256, logit_processing=false, probabilities=false))]
    fn new(
        dtype: &Object<'_>,
        vocabulary: usize,
        device: &Object<'_>,
        max_rows: usize,
        logit_processing: bool,
        probabilities: bool,
    ) -> Result<Self> {
        let (spec, place) = (SamplerSpec::new(names::dtype("dtype", dtype)?, vocabulary), Place::named(device)?);
        let spec = spec.capacity(max_rows).logit_processing(logit_processing).probabilities(probabilities);
        let plan = spec.plan(&place.device).map_err(with_keywords(&[("capacity", "max_rows")]))?;
        Ok(Self(Shared::new(plan, place)))
    }

    /// Returns an int32 token for each row of `logits`. It depends on the row's seed and position, not on its place.
    #[pyo3(signature = (
        logits, seeds, positions, *, temperature=None, top_k=None, top_p=None, min_p=None, logprobs=None, faults=None,
        out=None, history=None, prompt_lengths=None, lengths=None, history_rows=None, repetition=None, presence=None,
        frequency=None, append=false, bias_offsets=None, bias_tokens=None, bias_values=None, masks=None, mask_rows=None,
        top_tokens=None, top_logprobs=None, top_counts=None, probabilities=None,
    ))]
    fn run<'py>(
        &self,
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
        history: Option<&Object<'py>>,
        prompt_lengths: Option<&Object<'py>>,
        lengths: Option<&Object<'py>>,
        history_rows: Option<&Object<'py>>,
        repetition: Option<&Object<'py>>,
        presence: Option<&Object<'py>>,
        frequency: Option<&Object<'py>>,
        append: bool,
        bias_offsets: Option<&Object<'py>>,
        bias_tokens: Option<&Object<'py>>,
        bias_values: Option<&Object<'py>>,
        masks: Option<&Object<'py>>,
        mask_rows: Option<&Object<'py>>,
        top_tokens: Option<&Object<'py>>,
        top_logprobs: Option<&Object<'py>>,
        top_counts: Option<&Object<'py>>,
        probabilities: Option<&Object<'py>>,
    ) -> Result<Object<'py>> {
        let call = Call::new(py)?;
        let (logits, seeds, positions) =
            (call.read("logits", logits)?, call.read("seeds", seeds)?, call.read("positions", positions)?);
        let (temperature, top_k) = (
            call.per_row("temperature", temperature, &logits, DType::F32)?,
            call.per_row("top_k", top_k, &logits, DType::I32)?,
        );
        let (top_p, min_p) =
            (call.per_row("top_p", top_p, &logits, DType::F32)?, call.per_row("min_p", min_p, &logits, DType::F32)?);
        let (logprobs, faults) = (call.write_optional("logprobs", logprobs)?, call.write_optional("faults", faults)?);
        let history =
            if append { call.write_optional("history", history)? } else { call.read_optional("history", history)? };
        let prompt_lengths = call.read_optional("prompt_lengths", prompt_lengths)?;
        let lengths = call.read_optional("lengths", lengths)?;
        let history_rows = call.read_optional("history_rows", history_rows)?;
        let repetition = call.per_row("repetition", repetition, &logits, DType::F32)?;
        let presence = call.per_row("presence", presence, &logits, DType::F32)?;
        let frequency = call.per_row("frequency", frequency, &logits, DType::F32)?;
        let bias_offsets = call.read_optional("bias_offsets", bias_offsets)?;
        let bias_tokens = call.read_optional("bias_tokens", bias_tokens)?;
        let bias_values = call.read_optional("bias_values", bias_values)?;
        let masks = call.read_optional("masks", masks)?;
        let mask_rows = call.read_optional("mask_rows", mask_rows)?;
        let top_tokens = call.write_optional("top_tokens", top_tokens)?;
        let top_logprobs = call.write_optional("top_logprobs", top_logprobs)?;
        let top_counts = call.read_optional("top_counts", top_counts)?;
        let probabilities = call.write_optional("probabilities", probabilities)?;

        let seen = together(["history", "prompt_lengths", "lengths"], [&history, &prompt_lengths, &lengths])?;
        let bias =
            together(["bias_offsets", "bias_tokens", "bias_values"], [&bias_offsets, &bias_tokens, &bias_values])?;
        let top = together(["top_tokens", "top_logprobs"], [&top_tokens, &top_logprobs])?;
        for (name, given, needed, present) in [
            ("history_rows", history_rows.is_some(), "history", seen.is_some()),
            ("repetition", repetition.is_some(), "history", seen.is_some()),
            ("presence", presence.is_some(), "history", seen.is_some()),
            ("frequency", frequency.is_some(), "history", seen.is_some()),
            ("append", append, "history", seen.is_some()),
            ("mask_rows", mask_rows.is_some(), "masks", masks.is_some()),
            ("top_counts", top_counts.is_some(), "top_tokens", top.is_some()),
        ] {
            if given && !present {
                return Err(invalid(needed, format!("must be given with `{name}`")));
            }
        }
        let penalties = seen.map(|[history, prompt_lengths, lengths]| {
            Penalties::new(history, prompt_lengths, lengths)
                .with(view(&history_rows), Penalties::history_rows)
                .with(view(&repetition), Penalties::repetition)
                .with(view(&presence), Penalties::presence)
                .with(view(&frequency), Penalties::frequency)
                .append(append)
        });
        let out = call.output("out", out, &logits, DType::I32, &[logits.rows()])?;
        let sampling = Sampling::new(logits.view(), seeds.view(), positions.view(), out.view())
            .with(view(&temperature), Sampling::temperature)
            .with(view(&top_k), Sampling::top_k)
            .with(view(&top_p), Sampling::top_p)
            .with(view(&min_p), Sampling::min_p)
            .with(view(&logprobs), Sampling::logprobs)
            .with(view(&faults), Sampling::faults)
            .with(view(&probabilities), Sampling::probabilities)
            .with(penalties, Sampling::penalties)
            .with(bias, |sampling, [offsets, tokens, values]| sampling.bias(offsets, tokens, values))
            .with(view(&masks), |sampling, masks| sampling.mask(masks, view(&mask_rows)))
            .with(top, |sampling, [tokens, logprobs]| sampling.top_logprobs(tokens, logprobs, view(&top_counts)));
        call.issue_with(&self.0, |plan, s| plan.run(s, sampling))
            .map_err(|failure| failure.renaming(py, "tokens", "out"))?;
        Ok(out.object)
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        format!("<{}>", lock(py, &self.0.plan))
    }
}

/// The index of the largest logit in each row, the lowest among equals.
#[pyclass(module = "wustite", subclass, frozen)]
pub struct Argmax(Shared<wustite::Argmax>);

#[pymethods]
impl Argmax {
    #[new]
    #[pyo3(signature = (dtype, vocabulary, *, device, max_rows=256))]
    fn new(dtype: &Object<'_>, vocabulary: usize, device: &Object<'_>, max_rows: usize) -> Result<Self> {
        let (spec, place) = (ArgmaxSpec::new(names::dtype("dtype", dtype)?, vocabulary), Place::named(device)?);
        let plan = spec.capacity(max_rows).plan(&place.device).map_err(with_keywords(&[("capacity", "max_rows")]))?;
        Ok(Self(Shared::new(plan, place)))
    }

    /// Returns an int32 token for each row of `logits`.
    #[pyo3(signature = (logits, *, out=None))]
    fn run<'py>(&self, py: Python<'py>, logits: &Object<'py>, out: Option<&Object<'py>>) -> Result<Object<'py>> {
        let call = Call::new(py)?;
        let logits = call.read("logits", logits)?;
        let out = call.output("out", out, &logits, DType::I32, &[logits.rows()])?;
        let issued = call.issue_with(&self.0, |plan, s| plan.run(s, logits.view(), out.view()));
        issued.map_err(|failure| failure.renaming(py, "tokens", "out"))?;
        Ok(out.object)
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        format!("<{}>", lock(py, &self.0.plan))
    }
}
