//! RoPE, and appending to a KV cache.

use pyo3::prelude::*;
use wustite::{AppendSpec, KvCache, RopeLayout, RopeScaling, RopeSpec, Rotation};

use crate::array::{Array, Object, view};
use crate::device::Place;
use crate::error::{Result, invalid};
use crate::names::{self, With};

/// Pages if the arrays have four dimensions, and single tokens if three.
pub fn kv_cache<'a>(keys: &'a Array<'_>, values: &'a Array<'_>) -> wustite::Result<KvCache<'a>> {
    let (keys, values) = (keys.view(), values.view());
    if keys.shape().len() == 3 { KvCache::ragged(keys, values) } else { KvCache::paged(keys, values) }
}

/// Rotary position embeddings.
#[pyclass(module = "wustite", subclass, frozen)]
pub struct Rope {
    plan: wustite::Rope,
    place: &'static Place,
}

/// From the `rope_scaling` or `rope_parameters` of a checkpoint's config.
fn scaling_from(config: &Object<'_>) -> Result<Option<RopeScaling>> {
    let missing = |key| invalid("scaling", format!("has no number `{key}`"));
    let number = |key| config.get_item(key).and_then(|value| value.extract::<f64>()).map_err(|_| missing(key));
    let kind = config.get_item("rope_type").or_else(|_| config.get_item("type"));
    match kind.map_err(|_| invalid("scaling", "has no `rope_type`"))?.to_string().as_str() {
        "default" => Ok(None),
        "linear" => Ok(Some(RopeScaling::Linear { factor: number("factor")? })),
        "llama3" => Ok(Some(RopeScaling::Llama3 {
            factor: number("factor")?,
            low_frequency_factor: number("low_freq_factor")?,
            high_frequency_factor: number("high_freq_factor")?,
            original_context: number("original_max_position_embeddings")? as usize,
        })),
        other => Err(invalid("scaling", format!("has type {other:?}; for any but linear and llama3, pass a `table`"))),
    }
}

/// The arrays of one [`Rotation`].
struct Rotating<'py> {
    positions: Array<'py>,
    table: Option<Array<'py>>,
    norms: Option<[Array<'py>; 2]>,
    epsilon: f32,
}

impl<'py> Rotating<'py> {
    fn new(
        positions: &Object<'py>,
        [table, q_weight, k_weight]: [Option<&Object<'py>>; 3],
        epsilon: f32,
    ) -> Result<Self> {
        let norms = match (q_weight, k_weight) {
            (Some(q), Some(k)) => Some([Array::new("q_weight", q)?, Array::new("k_weight", k)?]),
            (None, None) => None,
            _ => return Err(invalid("q_weight", "and `k_weight` must be given together")),
        };
        Ok(Self {
            positions: Array::new("positions", positions)?,
            table: Array::optional("table", table)?,
            norms,
            epsilon,
        })
    }

    fn by<'a>(&'a self, rope: &'a Rope) -> Rotation<'a> {
        Rotation::new(&rope.plan, self.positions.view())
            .with(view(&self.table), Rotation::table)
            .with(self.norms.as_ref(), |rotation, [q, k]| rotation.norms(q.view(), k.view(), self.epsilon))
    }
}

#[pymethods]
impl Rope {
    #[new]
    #[pyo3(signature = (dtype, head_dim, *, device, theta=10000.0, rotary_dim=None, interleaved=false, scaling=None))]
    fn new(
        dtype: &Object<'_>,
        head_dim: usize,
        device: &Object<'_>,
        theta: f64,
        rotary_dim: Option<usize>,
        interleaved: bool,
        scaling: Option<&Object<'_>>,
    ) -> Result<Self> {
        let spec = RopeSpec::new(names::dtype("dtype", dtype)?, head_dim)
            .theta(theta)
            .with(rotary_dim, RopeSpec::rotary_dim)
            .layout(if interleaved { RopeLayout::Interleaved } else { RopeLayout::SplitHalf })
            .scaling(scaling.map(scaling_from).transpose()?.flatten());
        let place = Place::named(device)?;
        Ok(Self { plan: spec.plan(&place.device)?, place })
    }

    /// Rotates `q` and `k`, both [tokens, heads, head_dim], in place.
    #[pyo3(signature = (positions, q, k, *, table=None, q_weight=None, k_weight=None, epsilon=1e-6))]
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
    ) -> Result<()> {
        let rotating = Rotating::new(positions, [table, q_weight, k_weight], epsilon)?;
        let (q, k) = (Array::new("q", q)?, Array::new("k", k)?);
        self.place.issue(py, |s| rotating.by(self).run(s, q.view(), k.view()))
    }

    fn __repr__(&self) -> String {
        format!("<{}>", self.plan)
    }
}

/// Writes new keys and values to a paged cache: `update` once for each step, then a run for each layer.
#[pyclass(module = "wustite", subclass)]
pub struct Append {
    plan: wustite::Append,
    place: &'static Place,
}

#[pymethods]
impl Append {
    #[new]
    #[pyo3(signature = (dtype, kv_heads, head_dim, *, device, page_size=16, max_tokens=16384))]
    fn new(
        dtype: &Object<'_>,
        kv_heads: usize,
        head_dim: usize,
        device: &Object<'_>,
        page_size: usize,
        max_tokens: usize,
    ) -> Result<Self> {
        let spec = AppendSpec::new(names::dtype("dtype", dtype)?, kv_heads, head_dim)
            .page_size(page_size)
            .capacity(max_tokens);
        let place = Place::named(device)?;
        Ok(Self { plan: spec.plan(&place.device)?, place })
    }

    /// Checks a step's slots against the reference count of each page, and keeps a copy of them.
    fn update(&mut self, py: Python<'_>, slots: &Object<'_>, reference_counts: &Object<'_>) -> Result<()> {
        let (slots, counts) = (Array::new("slots", slots)?, Array::new("reference_counts", reference_counts)?);
        self.place.issue(py, |s| self.plan.update(s, slots.view(), counts.view()))
    }

    /// Copies `k` and `v`, both [tokens, kv_heads, head_dim], to their slots in `keys` and `values`.
    fn run(
        &self,
        py: Python<'_>,
        k: &Object<'_>,
        v: &Object<'_>,
        keys: &Object<'_>,
        values: &Object<'_>,
    ) -> Result<()> {
        let (k, v, keys, values) =
            (Array::new("k", k)?, Array::new("v", v)?, Array::new("keys", keys)?, Array::new("values", values)?);
        self.place.issue(py, |s| self.plan.run(s, k.view(), v.view(), &kv_cache(&keys, &values)?))
    }

    /// In one kernel: rotates `q` in place, and appends the rotated `k`, and `v`.
    #[pyo3(signature = (rope, positions, q, k, v, keys, values, *, table=None, q_weight=None, k_weight=None, epsilon=1e-6))]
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
    ) -> Result<()> {
        let rotating = Rotating::new(positions, [table, q_weight, k_weight], epsilon)?;
        let (q, k, v) = (Array::new("q", q)?, Array::new("k", k)?, Array::new("v", v)?);
        let (keys, values) = (Array::new("keys", keys)?, Array::new("values", values)?);
        let cache = kv_cache(&keys, &values)?;
        self.place.issue(py, |s| self.plan.run_with_rope(s, rotating.by(rope), q.view(), k.view(), v.view(), &cache))
    }

    fn __repr__(&self) -> String {
        format!("<{}>", self.plan)
    }
}
