//! Verifying the drafts of speculative decoding.

use pyo3::prelude::*;
use wustite::{DType, DraftVerifierSpec, Drafts};

use crate::array::{Object, together, view};
use crate::call::{Call, Shared};
use crate::device::{Place, lock};
use crate::error::{Result, with_keywords};
use crate::names::With;

/// Rejection sampling of chains of drafted tokens, or their comparison with the target's own tokens.
#[pyclass(module = "wustite", subclass, frozen)]
pub struct DraftVerifier(Shared<wustite::DraftVerifier>);

#[pymethods]
impl DraftVerifier {
    #[new]
    #[pyo3(signature = (vocabulary, *, device, max_requests=256))]
    fn new(vocabulary: usize, device: &Object<'_>, max_requests: usize) -> Result<Self> {
        let place = Place::named(device)?;
        let plan = DraftVerifierSpec::new(vocabulary)
            .capacity(max_requests)
            .plan(&place.device)
            .map_err(with_keywords(&[("capacity", "max_requests")]))?;
        Ok(Self(Shared::new(plan, place)))
    }

    /// Returns each request's accepted drafts, one token of the target's, and then -1. With `seeds` and `positions`,
    /// `target` holds probabilities; without them it holds the target's tokens.
    #[pyo3(signature = (
        drafts, target, seeds=None, positions=None, *, draft_probabilities=None, accepted=None, faults=None, out=None,
    ))]
    fn run<'py>(
        &self,
        py: Python<'py>,
        drafts: &Object<'py>,
        target: &Object<'py>,
        seeds: Option<&Object<'py>>,
        positions: Option<&Object<'py>>,
        draft_probabilities: Option<&Object<'py>>,
        accepted: Option<&Object<'py>>,
        faults: Option<&Object<'py>>,
        out: Option<&Object<'py>>,
    ) -> Result<Object<'py>> {
        let call = Call::new(py)?;
        let (drafts, target) = (call.read("drafts", drafts)?, call.read("target", target)?);
        let (seeds, positions) = (call.read_optional("seeds", seeds)?, call.read_optional("positions", positions)?);
        let drafter = call.read_optional("draft_probabilities", draft_probabilities)?;
        let (accepted, faults) = (call.write_optional("accepted", accepted)?, call.write_optional("faults", faults)?);
        let dtype = if drafts.view().dtype() == DType::I64 { DType::I64 } else { DType::I32 };
        let out = call.output("out", out, &drafts, dtype, &[drafts.rows(), drafts.width() + 1])?;
        let given = match together(["seeds", "positions"], [&seeds, &positions])? {
            Some([seeds, positions]) => Drafts::new(drafts.view(), target.view(), seeds, positions, out.view()),
            None => Drafts::greedy(drafts.view(), target.view(), out.view()),
        };
        let given = given
            .with(view(&drafter), Drafts::draft_probabilities)
            .with(view(&accepted), Drafts::accepted)
            .with(view(&faults), Drafts::faults);
        call.issue_with(&self.0, |plan, s| plan.run(s, given))
            .map_err(|failure| failure.renaming(py, "tokens", "out").renaming(py, "target_tokens", "target"))?;
        Ok(out.object)
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        format!("<{}>", lock(py, &self.0.plan))
    }
}
