//! RoPE, and appending to a KV cache.

use pyo3::prelude::*;
use wustite::{AppendSpec, KvCache, RopeLayout, RopeSpec, Rotation, Scope, View};

use crate::array::{Array, Object, together, view};
use crate::call::{Call, Shared, Stepped};
use crate::device::{Place, lock};
use crate::error::{Result, invalid, with_keywords};
use crate::names::{self, With};
use crate::rope_config::Angles;

/// The arrays of one [`KvCache`].
pub struct Cache<'py> {
    keys: Array<'py>,
    pub values: Array<'py>,
    scales: [Option<Array<'py>>; 2],
}

impl<'py> Cache<'py> {
    pub fn new(
        call: &Call<'py>,
        [keys, values]: [Array<'py>; 2],
        key_scales: Option<&Object<'py>>,
        value_scales: Option<&Object<'py>>,
    ) -> Result<Self> {
        let scales = [call.read_optional("key_scales", key_scales)?, call.read_optional("value_scales", value_scales)?];
        Ok(Self { keys, values, scales })
    }

    /// Pages if the arrays have four dimensions, and single tokens if three.
    pub fn view(&self) -> Result<KvCache<'_>> {
        let (keys, values) = (self.keys.view(), self.values.view());
        let cache = if keys.shape().len() == 3 { KvCache::ragged(keys, values) } else { KvCache::paged(keys, values) }?;
        let scales = together(["key_scales", "value_scales"], self.scales.each_ref())?;
        Ok(scales.map_or(Ok(cache), |[keys, values]| cache.scales(keys, values))?)
    }
}

/// Rotary position embeddings.
#[pyclass(module = "wustite", subclass, frozen)]
pub struct Rope {
    plan: wustite::Rope,
    place: &'static Place,
}

/// The arrays of one [`Rotation`].
struct Rotating<'py> {
    positions: Array<'py>,
    table: Option<Array<'py>>,
    norms: Option<[Array<'py>; 2]>,
    epsilon: f32,
    norm_weight_offset: f32,
}

impl<'py> Rotating<'py> {
    fn new(
        call: &Call<'py>,
        positions: &Object<'py>,
        [table, q_weight, k_weight]: [Option<&Object<'py>>; 3],
        epsilon: f32,
        norm_weight_offset: f32,
    ) -> Result<Self> {
        let norms = match (q_weight, k_weight) {
            (Some(q), Some(k)) => Some([call.read("q_weight", q)?, call.read("k_weight", k)?]),
            (None, None) => None,
            _ => return Err(invalid("q_weight", "and `k_weight` must be given together")),
        };
        Ok(Self {
            positions: call.read("positions", positions)?,
            table: call.read_optional("table", table)?,
            norms,
            epsilon,
            norm_weight_offset,
        })
    }

    fn by<'a>(&'a self, rope: &'a Rope) -> Rotation<'a> {
        Rotation::new(&rope.plan, self.positions.view())
            .with(view(&self.table), Rotation::table)
            .with(self.norms.as_ref(), |rotation, [q, k]| rotation.norms(q.view(), k.view(), self.epsilon))
            .norm_weight_offset(self.norm_weight_offset)
    }
}

#[pymethods]
impl Rope {
    #[new]
    #[pyo3(signature = (dtype, head_dim, *, device, theta=None, rotary_dim=None, interleaved=false, scaling=None))]
    fn new(
        dtype: &Object<'_>,
        head_dim: usize,
        device: &Object<'_>,
        theta: Option<f64>,
        rotary_dim: Option<usize>,
        interleaved: bool,
        scaling: Option<&Object<'_>>,
    ) -> Result<Self> {
        let mut angles = Angles { theta, rotary_dim, scaling: None };
        if let Some(config) = scaling {
            angles.configure(config, head_dim)?;
        }
        let spec = RopeSpec::new(names::dtype("dtype", dtype)?, head_dim)
            .with(angles.theta, RopeSpec::theta)
            .with(angles.rotary_dim, RopeSpec::rotary_dim)
            .layout(if interleaved { RopeLayout::Interleaved } else { RopeLayout::SplitHalf })
            .scaling(angles.scaling);
        let place = Place::named(device)?;
        Ok(Self { plan: spec.plan(&place.device)?, place })
    }

    /// Rotates `q` and `k`, both [tokens, heads, head_dim], in place.
    #[pyo3(signature = (
        positions, q, k, *, table=None, q_weight=None, k_weight=None, epsilon=1e-6, norm_weight_offset=0.0,
    ))]
    fn run<'py>(
        &self,
        py: Python<'py>,
        positions: &Object<'py>,
        q: &Object<'py>,
        k: &Object<'py>,
        table: Option<&Object<'py>>,
        q_weight: Option<&Object<'py>>,
        k_weight: Option<&Object<'py>>,
        epsilon: f32,
        norm_weight_offset: f32,
    ) -> Result<()> {
        let call = Call::new(py)?;
        let rotating = Rotating::new(&call, positions, [table, q_weight, k_weight], epsilon, norm_weight_offset)?;
        let (q, k) = (call.write("q", q)?, call.write("k", k)?);
        call.issue(self.place, |s| rotating.by(self).run(s, q.view(), k.view()))
    }

    fn __repr__(&self) -> String {
        format!("<{}>", self.plan)
    }
}

/// Writes new keys and values to a paged cache: `update` once for each step, then a run for each layer.
#[pyclass(module = "wustite", subclass, frozen)]
pub struct Append(Shared<wustite::Append>);

impl Stepped for wustite::Append {
    fn refuse(&mut self, scope: &mut Scope<'_>, nothing: View<'_>) -> wustite::Result<()> {
        self.update(scope, nothing, nothing)
    }
}

#[pymethods]
impl Append {
    #[new]
    #[pyo3(signature = (dtype, kv_heads, head_dim, *, device, page_size=16, max_tokens=16384, cache_dtype=None, latent=None))]
    fn new(
        dtype: &Object<'_>,
        kv_heads: usize,
        head_dim: usize,
        device: &Object<'_>,
        page_size: usize,
        max_tokens: usize,
        cache_dtype: Option<&Object<'_>>,
        latent: Option<usize>,
    ) -> Result<Self> {
        let cache_dtype = cache_dtype.map(|name| names::dtype("cache_dtype", name)).transpose()?;
        let spec = AppendSpec::new(names::dtype("dtype", dtype)?, kv_heads, head_dim)
            .with(cache_dtype, AppendSpec::cache_dtype)
            .with(latent, AppendSpec::latent)
            .page_size(page_size)
            .capacity(max_tokens);
        let place = Place::named(device)?;
        let plan = spec.plan(&place.device).map_err(with_keywords(&[("capacity", "max_tokens")]))?;
        Ok(Self(Shared::new(plan, place)))
    }

    /// Checks a step's slots against the reference count of each page, and keeps a copy of them.
    fn update<'py>(&self, py: Python<'py>, slots: &Object<'py>, reference_counts: &Object<'py>) -> Result<()> {
        self.0.update(py, |call| {
            let (slots, counts) = (call.read("slots", slots)?, call.read("reference_counts", reference_counts)?);
            call.issue_with(&self.0, |plan, s| plan.update(s, slots.view(), counts.view()))
        })
    }

    /// As `update`, for an engine with no reference counts to give. Only a slot outside the pool is rejected.
    fn update_without_counts<'py>(&self, py: Python<'py>, slots: &Object<'py>, pool_pages: &Object<'py>) -> Result<()> {
        self.0.update(py, |call| {
            let (slots, pool_pages) = (call.read("slots", slots)?, pool_pages.extract()?);
            call.issue_with(&self.0, |plan, s| plan.update_without_counts(s, slots.view(), pool_pages))
        })
    }

    /// Copies `k` and `v`, both [tokens, kv_heads, head_dim], to their slots in `keys` and `values`.
    #[pyo3(signature = (k, v, keys, values, *, key_scales=None, value_scales=None))]
    fn run<'py>(
        &self,
        py: Python<'py>,
        k: &Object<'py>,
        v: &Object<'py>,
        keys: &Object<'py>,
        values: &Object<'py>,
        key_scales: Option<&Object<'py>>,
        value_scales: Option<&Object<'py>>,
    ) -> Result<()> {
        let call = Call::new(py)?;
        let (k, v) = (call.read("k", k)?, call.read("v", v)?);
        let cache =
            Cache::new(&call, [call.write("keys", keys)?, call.write("values", values)?], key_scales, value_scales)?;
        let cache = cache.view()?;
        call.issue_with(&self.0, |plan, s| plan.run(s, k.view(), v.view(), &cache))
    }

    /// In one kernel: rotates `q` in place, and appends the rotated `k`, and `v`.
    #[pyo3(signature = (
        rope, positions, q, k, v, keys, values, *, table=None, q_weight=None, k_weight=None, epsilon=1e-6,
        norm_weight_offset=0.0, key_scales=None, value_scales=None,
    ))]
    fn run_with_rope<'py>(
        &self,
        py: Python<'py>,
        rope: &Rope,
        positions: &Object<'py>,
        q: &Object<'py>,
        k: &Object<'py>,
        v: &Object<'py>,
        keys: &Object<'py>,
        values: &Object<'py>,
        table: Option<&Object<'py>>,
        q_weight: Option<&Object<'py>>,
        k_weight: Option<&Object<'py>>,
        epsilon: f32,
        norm_weight_offset: f32,
        key_scales: Option<&Object<'py>>,
        value_scales: Option<&Object<'py>>,
    ) -> Result<()> {
        let call = Call::new(py)?;
        let rotating = Rotating::new(&call, positions, [table, q_weight, k_weight], epsilon, norm_weight_offset)?;
        let (q, k, v) = (call.write("q", q)?, call.read("k", k)?, call.read("v", v)?);
        let cache =
            Cache::new(&call, [call.write("keys", keys)?, call.write("values", values)?], key_scales, value_scales)?;
        let cache = cache.view()?;
        call.issue_with(&self.0, |plan, s| {
            plan.run_with_rope(s, rotating.by(rope), q.view(), k.view(), v.view(), &cache)
        })
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        format!("<{}>", lock(py, &self.0.plan))
    }
}
