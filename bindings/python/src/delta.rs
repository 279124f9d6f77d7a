//! The gated delta rule.

use pyo3::prelude::*;
use wustite::{DeltaBatch, DeltaInputs, DeltaLayout, DeltaRecurrence, DeltaRuleSpec, DeltaWeights, Scope, View};

use crate::array::Object;
use crate::call::{Call, Shared, Stepped};
use crate::device::{Place, lock};
use crate::error::{Result, with_keywords};
use crate::names::{self, With};

/// The gated delta rule for decode, prefill or any mix: one `update` for each step, then `run` for each layer.
#[pyclass(module = "wustite", subclass, frozen)]
pub struct DeltaRule {
    shared: Shared<wustite::DeltaRule>,
    spec: DeltaRuleSpec,
}

impl Stepped for wustite::DeltaRule {
    fn refuse(&mut self, scope: &mut Scope<'_>, nothing: View<'_>) -> wustite::Result<()> {
        self.update(scope, DeltaBatch::new(nothing, nothing, nothing, 0))
    }
}

#[pymethods]
impl DeltaRule {
    #[new]
    #[pyo3(signature = (
        dtype, key_heads, value_heads, head_dim, *, device, max_requests=256, max_tokens=8192, longest_request=None,
        layout="plain", scale=None, epsilon=1e-6, normalize=true, batch_invariant=false,
    ))]
    fn new(
        dtype: &Object<'_>,
        key_heads: usize,
        value_heads: usize,
        head_dim: usize,
        device: &Object<'_>,
        max_requests: usize,
        max_tokens: usize,
        longest_request: Option<usize>,
        layout: &str,
        scale: Option<f32>,
        epsilon: f32,
        normalize: bool,
        batch_invariant: bool,
    ) -> Result<Self> {
        let layouts = [("plain", DeltaLayout::Plain), ("journaled", DeltaLayout::Journaled)];
        let spec = DeltaRuleSpec::new(names::dtype("dtype", dtype)?, key_heads, value_heads, head_dim)
            .capacity(max_requests, max_tokens)
            .with(longest_request, DeltaRuleSpec::longest_request)
            .layout(names::choose("layout", layout, &layouts)?)
            .with(scale, DeltaRuleSpec::scale)
            .epsilon(epsilon)
            .normalize(normalize)
            .batch_invariant(batch_invariant);
        let place = Place::named(device)?;
        let plan = spec
            .plan(&place.device)
            .map_err(with_keywords(&[("requests", "max_requests"), ("tokens", "max_tokens")]))?;
        Ok(Self { shared: Shared::new(plan, place), spec })
    }

    /// The shape of one slot in the float32 pool of states.
    #[getter]
    fn state_shape(&self) -> (usize, usize, usize) {
        self.spec.state_shape().into()
    }

    /// The shape of one slot in the pool of the convolution's latest inputs.
    #[getter]
    fn history_shape(&self) -> (usize, usize) {
        self.spec.history_shape().into()
    }

    /// Starts a step in which request r goes from slot `sources[r]`, or from zero if that is -1, to `destinations[r]`.
    fn update<'py>(
        &self,
        py: Python<'py>,
        query_indptr: &Object<'py>,
        sources: &Object<'py>,
        destinations: &Object<'py>,
        slots: &Object<'py>,
    ) -> Result<()> {
        self.shared.update(py, |call| {
            let (slots, offsets) = (slots.extract()?, call.read("query_indptr", query_indptr)?);
            let (sources, destinations) = (call.read("sources", sources)?, call.read("destinations", destinations)?);
            let batch = DeltaBatch::new(offsets.view(), sources.view(), destinations.view(), slots);
            call.issue_with(&self.shared, |plan, s| plan.update(s, batch))
        })
    }

    /// Runs one layer, from its projections to the gated norm, and returns `out`, of the shape of `z`.
    #[pyo3(signature = (qkv, z, a, b, conv, a_log, dt_bias, norm, states, history, *, out=None))]
    fn run<'py>(
        &self,
        py: Python<'py>,
        qkv: &Object<'py>,
        z: &Object<'py>,
        a: &Object<'py>,
        b: &Object<'py>,
        conv: &Object<'py>,
        a_log: &Object<'py>,
        dt_bias: &Object<'py>,
        norm: &Object<'py>,
        states: &Object<'py>,
        history: &Object<'py>,
        out: Option<&Object<'py>>,
    ) -> Result<Object<'py>> {
        let call = Call::new(py)?;
        let (qkv, z, a, b) = (call.read("qkv", qkv)?, call.read("z", z)?, call.read("a", a)?, call.read("b", b)?);
        let (conv, a_log) = (call.read("conv", conv)?, call.read("a_log", a_log)?);
        let (dt_bias, norm) = (call.read("dt_bias", dt_bias)?, call.read("norm", norm)?);
        let (states, history) = (call.write("states", states)?, call.write("history", history)?);
        let out = call.output_like("out", out, &z)?;
        let inputs = DeltaInputs::new(qkv.view(), z.view(), a.view(), b.view());
        let weights = DeltaWeights::new(conv.view(), a_log.view(), dt_bias.view(), norm.view());
        call.issue_with(&self.shared, |plan, s| {
            plan.run(s, inputs, weights, states.view(), history.view(), out.view())
        })?;
        Ok(out.object)
    }

    /// Runs the recurrence alone, and returns `out`, of the shape of `v`.
    #[pyo3(signature = (q, k, v, log_decay, beta, states, *, out=None))]
    fn run_recurrence<'py>(
        &self,
        py: Python<'py>,
        q: &Object<'py>,
        k: &Object<'py>,
        v: &Object<'py>,
        log_decay: &Object<'py>,
        beta: &Object<'py>,
        states: &Object<'py>,
        out: Option<&Object<'py>>,
    ) -> Result<Object<'py>> {
        let call = Call::new(py)?;
        let (q, k, v) = (call.read("q", q)?, call.read("k", k)?, call.read("v", v)?);
        let (log_decay, beta) = (call.read("log_decay", log_decay)?, call.read("beta", beta)?);
        let (states, out) = (call.write("states", states)?, call.output_like("out", out, &v)?);
        let inputs = DeltaRecurrence::new(q.view(), k.view(), v.view(), log_decay.view(), beta.view());
        call.issue_with(&self.shared, |plan, s| plan.run_recurrence(s, inputs, states.view(), out.view()))?;
        Ok(out.object)
    }

    /// Runs the convolution and its SiLU alone, and returns `out`, of the shape of `qkv`.
    #[pyo3(signature = (qkv, conv, history, *, out=None))]
    fn run_convolution<'py>(
        &self,
        py: Python<'py>,
        qkv: &Object<'py>,
        conv: &Object<'py>,
        history: &Object<'py>,
        out: Option<&Object<'py>>,
    ) -> Result<Object<'py>> {
        let call = Call::new(py)?;
        let (qkv, conv) = (call.read("qkv", qkv)?, call.read("conv", conv)?);
        let (history, out) = (call.write("history", history)?, call.output_like("out", out, &qkv)?);
        call.issue_with(&self.shared, |plan, s| {
            plan.run_convolution(s, qkv.view(), conv.view(), history.view(), out.view())
        })?;
        Ok(out.object)
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        format!("<{}>", lock(py, &self.shared.plan))
    }
}
