//! Attention, and merging its states.

use pyo3::prelude::*;
use wustite::{
    AttentionAlgorithm, AttentionOptions, AttentionSpec, AttentionState, Batch, Scope, StateMergeSpec, View,
};

use crate::array::{Object, view};
use crate::cache::Cache;
use crate::call::{Call, Shared, Stepped};
use crate::device::{Place, lock};
use crate::error::{Result, invalid, with_keywords};
use crate::names::{self, With};
use crate::pointwise::Plans;

/// Attention for decode, prefill or any mix: one `update_*` for each step, then `run` for each layer.
#[pyclass(module = "wustite", subclass, frozen)]
pub struct Attention(Shared<wustite::Attention>);

impl Stepped for wustite::Attention {
    fn refuse(&mut self, scope: &mut Scope<'_>, nothing: View<'_>) -> wustite::Result<()> {
        self.update(scope, Batch::ragged(nothing, nothing, 0))
    }
}

impl Attention {
    fn start<'py>(&self, call: &Call<'py>, batch: Batch<'_>, parents: Option<&Object<'py>>) -> Result<()> {
        let parents = call.read_optional("parents", parents)?;
        call.issue_with(&self.0, |plan, s| plan.update(s, batch.with(view(&parents), Batch::parents)))
    }
}

#[pymethods]
impl Attention {
    #[new]
    #[pyo3(signature = (
        dtype, query_heads, kv_heads, head_dim, *, device, page_size=16, max_requests=256, max_tokens=16384,
        max_page_ids=1048576, causal=true, window=None, scale=None, soft_cap=None, lse_base_2=false,
        batch_invariant=false, algorithm=None, cache_dtype=None, value_dim=None, latent=None, trees=false,
        longest_query=None, output_gate=false,
    ))]
    fn new(
        dtype: &Object<'_>,
        query_heads: usize,
        kv_heads: usize,
        head_dim: usize,
        device: &Object<'_>,
        page_size: Option<usize>,
        max_requests: usize,
        max_tokens: usize,
        max_page_ids: usize,
        causal: bool,
        window: Option<usize>,
        scale: Option<f32>,
        soft_cap: Option<f32>,
        lse_base_2: bool,
        batch_invariant: bool,
        algorithm: Option<&str>,
        cache_dtype: Option<&Object<'_>>,
        value_dim: Option<usize>,
        latent: Option<usize>,
        trees: bool,
        longest_query: Option<usize>,
        output_gate: bool,
    ) -> Result<Self> {
        if latent.zip(value_dim).is_some_and(|(latent, value_dim)| latent != value_dim) {
            return Err(invalid("value_dim", "differs from `latent`, which is the size of the values too"));
        }
        let cache_dtype = cache_dtype.map(|name| names::dtype("cache_dtype", name)).transpose()?;
        let algorithms = [("warps", AttentionAlgorithm::Warps), ("warpgroups", AttentionAlgorithm::Warpgroups)];
        let algorithm = algorithm.map(|name| names::choose("algorithm", name, &algorithms)).transpose()?;
        let spec = AttentionSpec::new(names::dtype("dtype", dtype)?, query_heads, kv_heads, head_dim)
            .ragged()
            .with(page_size, AttentionSpec::page_size)
            .capacity(max_requests, max_tokens, max_page_ids)
            .with(longest_query, AttentionSpec::longest_query)
            .causal(causal)
            .with(window, AttentionSpec::window)
            .with(scale, AttentionSpec::scale)
            .with(soft_cap, AttentionSpec::soft_cap)
            .with(cache_dtype, AttentionSpec::cache_dtype)
            .with(value_dim, AttentionSpec::value_dim)
            .with(latent, AttentionSpec::latent)
            .trees(trees)
            .output_gate(output_gate)
            .lse_base_2(lse_base_2)
            .batch_invariant(batch_invariant)
            .with(algorithm, AttentionSpec::algorithm);
        let place = Place::named(device)?;
        let plan = spec.plan(&place.device).map_err(with_keywords(&[
            ("requests", "max_requests"),
            ("query_tokens", "max_tokens"),
            ("page_ids", "max_page_ids"),
        ]))?;
        Ok(Self(Shared::new(plan, place)))
    }

    /// Starts a step in which request r has the pages `page_ids[page_indptr[r]:page_indptr[r + 1]]`.
    #[pyo3(signature = (query_indptr, page_indptr, page_ids, last_page_lengths, pool_pages, *, parents=None))]
    fn update_csr<'py>(
        &self,
        py: Python<'py>,
        query_indptr: &Object<'py>,
        page_indptr: &Object<'py>,
        page_ids: &Object<'py>,
        last_page_lengths: &Object<'py>,
        pool_pages: &Object<'py>,
        parents: Option<&Object<'py>>,
    ) -> Result<()> {
        self.0.update(py, |call| {
            let pool_pages = pool_pages.extract()?;
            let (queries, indptr) = (call.read("query_indptr", query_indptr)?, call.read("page_indptr", page_indptr)?);
            let (ids, lengths) = (call.read("page_ids", page_ids)?, call.read("last_page_lengths", last_page_lengths)?);
            let batch = Batch::csr(queries.view(), indptr.view(), ids.view(), lengths.view(), pool_pages);
            self.start(call, batch, parents)
        })
    }

    /// Starts a step in which request r has `kv_lengths[r]` keys on the pages `table[r]`.
    #[pyo3(signature = (query_indptr, table, kv_lengths, pool_pages, *, parents=None))]
    fn update_block_table<'py>(
        &self,
        py: Python<'py>,
        query_indptr: &Object<'py>,
        table: &Object<'py>,
        kv_lengths: &Object<'py>,
        pool_pages: &Object<'py>,
        parents: Option<&Object<'py>>,
    ) -> Result<()> {
        self.0.update(py, |call| {
            let pool_pages = pool_pages.extract()?;
            let (queries, table) = (call.read("query_indptr", query_indptr)?, call.read("table", table)?);
            let lengths = call.read("kv_lengths", kv_lengths)?;
            let batch = Batch::block_table(queries.view(), table.view(), lengths.view(), pool_pages);
            self.start(call, batch, parents)
        })
    }

    /// Starts a step in which request r has the keys `kv_indptr[r]:kv_indptr[r + 1]`. It needs `page_size=None`.
    #[pyo3(signature = (query_indptr, kv_indptr, kv_tokens, *, parents=None))]
    fn update_ragged<'py>(
        &self,
        py: Python<'py>,
        query_indptr: &Object<'py>,
        kv_indptr: &Object<'py>,
        kv_tokens: &Object<'py>,
        parents: Option<&Object<'py>>,
    ) -> Result<()> {
        self.0.update(py, |call| {
            let kv_tokens = kv_tokens.extract()?;
            let (queries, indptr) = (call.read("query_indptr", query_indptr)?, call.read("kv_indptr", kv_indptr)?);
            self.start(call, Batch::ragged(queries.view(), indptr.view(), kv_tokens), parents)
        })
    }

    /// Attends for one layer, and returns `out`: [tokens, query_heads, the values' head size].
    #[pyo3(signature = (
        queries, keys, values, *, sinks=None, lse=None, out=None, key_scales=None, value_scales=None, gate=None,
    ))]
    fn run<'py>(
        &self,
        py: Python<'py>,
        queries: &Object<'py>,
        keys: &Object<'py>,
        values: &Object<'py>,
        sinks: Option<&Object<'py>>,
        lse: Option<&Object<'py>>,
        out: Option<&Object<'py>>,
        key_scales: Option<&Object<'py>>,
        value_scales: Option<&Object<'py>>,
        gate: Option<&Object<'py>>,
    ) -> Result<Object<'py>> {
        let call = Call::new(py)?;
        let queries = call.read("queries", queries)?;
        let cache =
            Cache::new(&call, [call.read("keys", keys)?, call.read("values", values)?], key_scales, value_scales)?;
        let (sinks, lse) = (call.read_optional("sinks", sinks)?, call.write_optional("lse", lse)?);
        let gate = call.read_optional("gate", gate)?;
        let heads = queries.view().shape().get(1).copied().unwrap_or(0);
        let (shape, cache) = ([queries.rows(), heads, cache.values.width()], cache.view()?);
        let out = call.output("out", out, &queries, queries.view().dtype(), &shape)?;
        let options =
            AttentionOptions::new().with(view(&sinks), AttentionOptions::sinks).with(view(&lse), AttentionOptions::lse);
        let options = options.with(view(&gate), AttentionOptions::gate);
        call.issue_with(&self.0, |plan, s| plan.run_with(s, queries.view(), &cache, out.view(), options))?;
        Ok(out.object)
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        format!("<{}>", lock(py, &self.0.plan))
    }
}

/// Merges two attention states over different keys, and returns `(out, out_lse)`.
#[pyfunction]
#[pyo3(signature = (first, first_lse, second, second_lse, *, lse_base_2=false, out=None, out_lse=None))]
pub fn merge_states<'py>(
    py: Python<'py>,
    first: &Object<'py>,
    first_lse: &Object<'py>,
    second: &Object<'py>,
    second_lse: &Object<'py>,
    lse_base_2: bool,
    out: Option<&Object<'py>>,
    out_lse: Option<&Object<'py>>,
) -> Result<(Object<'py>, Object<'py>)> {
    static PLANS: Plans<StateMergeSpec, wustite::StateMerge> = Plans::new();
    let call = Call::new(py)?;
    let (first, first_lse) = (call.read("first", first)?, call.read("first_lse", first_lse)?);
    let (second, second_lse) = (call.read("second", second)?, call.read("second_lse", second_lse)?);
    let spec = StateMergeSpec::new(first.view().dtype(), first.width()).lse_base_2(lse_base_2);
    let merge = PLANS.get(py, first.place, spec, StateMergeSpec::plan)?;
    let (out, out_lse) = (call.output_like("out", out, &first)?, call.output_like("out_lse", out_lse, &first_lse)?);
    let [a, b, merged] = [(&first, &first_lse), (&second, &second_lse), (&out, &out_lse)]
        .map(|(values, lse)| AttentionState::new(values.view(), lse.view()));
    call.issue(first.place, |s| merge.run(s, a, b, merged))?;
    Ok((out.object, out_lse.object))
}
