//! Plans, kept from call to call, and the three ways in which callers describe a batch.

use std::cell::RefCell;
use std::sync::{Mutex, MutexGuard, PoisonError};

use candle_core::cuda::DeviceId;
use candle_core::{Error, Result, Tensor, bail};
use wustite::{Attention, AttentionSpec, Batch, KvCache, Scope, View};
use wustite_candle::enqueue;

const KEPT_PLANS: usize = 16;

/// What this process's calls have done. The original crate has no such thing.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Counters {
    /// Attention calls.
    pub calls: u64,
    /// Arguments that were copied, because their rows were not evenly spaced.
    pub copies: u64,
    /// Where the last call read its queries, keys and values.
    pub addresses: [u64; 3],
}

/// The counters, over all threads: an engine often runs its model on one of its own.
pub fn counters() -> Counters {
    *lock_counters()
}

fn lock_counters() -> MutexGuard<'static, Counters> {
    static COUNTERS: Mutex<Counters> = Mutex::new(Counters { calls: 0, copies: 0, addresses: [0; 3] });
    COUNTERS.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Plan {
    /// One of candle's devices is one stream.
    device: DeviceId,
    spec: AttentionSpec,
    attention: Attention,
    /// The offsets of the dense batch that it was last updated for, which the next layer will have too.
    offsets: Vec<i32>,
}

thread_local! {
    /// The latest first.
    static PLANS: RefCell<Vec<Plan>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Copy)]
pub struct Options {
    scale: f32,
    left: Option<usize>,
    causal: bool,
    soft_cap: f32,
}

impl Options {
    pub fn new(scale: f32, [left, right]: [Option<usize>; 2], soft_cap: f32, most_keys: usize) -> Result<Self> {
        if right.is_some_and(|right| (1..most_keys).contains(&right)) {
            bail!("Wustite's attention sees all the keys to the right of a query, or none")
        }
        Ok(Self { scale, left, causal: right == Some(0), soft_cap })
    }

    /// `q` is `(tokens, heads, head_size)`. Capacities are rounded up, so that few plans serve all steps.
    fn spec(self, q: &Tensor, kv_heads: usize, requests: usize, page_ids: usize) -> Result<AttentionSpec> {
        let (tokens, heads, head_size) = q.dims3()?;
        let [requests, tokens, page_ids] = [requests, tokens, page_ids].map(usize::next_power_of_two);
        let spec = AttentionSpec::new(wustite_candle::dtype(q.dtype())?, heads, kv_heads, head_size);
        let spec = spec.capacity(requests, tokens, page_ids).scale(self.scale).causal(self.causal);
        let spec = self.left.map_or(spec, |left| spec.window(left.saturating_add(1)));
        Ok(if self.soft_cap == 0.0 { spec } else { spec.soft_cap(self.soft_cap) })
    }
}

/// Calls `body` with the plan for `spec`, and with a new output for `q`.
fn with_plan(spec: AttentionSpec, q: &Tensor, body: impl FnOnce(&mut Plan, &Tensor) -> Result<()>) -> Result<Tensor> {
    let device = q.device().as_cuda_device()?.id();
    // SAFETY: it is memory of the GPU's, which the host can only read through a copy.
    let out = unsafe { Tensor::empty(q.shape(), q.dtype(), q.device())? };
    PLANS.with_borrow_mut(|plans| {
        match plans.iter().position(|plan| plan.device == device && plan.spec == spec) {
            Some(index) => plans[..=index].rotate_right(1),
            None => {
                let attention = spec.plan(wustite_candle::device(q.device())?).map_err(Error::wrap)?;
                plans.truncate(KEPT_PLANS - 1);
                plans.insert(0, Plan { device, spec, attention, offsets: Vec::new() });
            }
        }
        body(&mut plans[0], &out)
    })?;
    Ok(out)
}

impl Plan {
    fn run(&mut self, s: &mut Scope<'_>, [q, k, v, out]: [View<'_>; 4]) -> wustite::Result<()> {
        let cache = if k.shape().len() == 3 { KvCache::ragged(k, v) } else { KvCache::paged(k, v) };
        self.attention.run(s, q, &cache?, out)?;
        let mut counters = lock_counters();
        counters.calls += 1;
        counters.addresses = [q, k, v].map(|view| view.address());
        Ok(())
    }
}

/// Joins the batch and its tokens into one dimension.
fn flatten(tensor: &Tensor) -> Result<Tensor> {
    let (batch, length, ..) = tensor.dims4()?;
    match (batch, length) {
        (1, _) => tensor.squeeze(0),
        (_, 1) => tensor.squeeze(1),
        _ => {
            lock_counters().copies += u64::from(!tensor.is_contiguous());
            tensor.flatten_to(1)
        }
    }
}

pub fn dense(q: &Tensor, k: &Tensor, v: &Tensor, options: Options) -> Result<Tensor> {
    let ((batch, queries, ..), (key_batch, keys, kv_heads, _)) = (q.dims4()?, k.dims4()?);
    if batch != key_batch || k.dims() != v.dims() || i32::try_from(batch * queries.max(keys)).is_err() {
        bail!("attention cannot take q {:?}, k {:?} and v {:?}", q.dims(), k.dims(), v.dims())
    }
    let (shape, q, k, v) = (q.shape(), flatten(q)?, flatten(k)?, flatten(v)?);
    let offsets = [queries, keys].into_iter().flat_map(|length| (0..=batch).map(move |row| (row * length) as i32));
    let offsets: Vec<_> = offsets.collect();
    let attend = |plan: &mut Plan, s: &mut Scope<'_>, views: [View<'_>; 4]| {
        if plan.offsets != offsets {
            plan.offsets.clear();
            let (query_indptr, kv_indptr) = offsets.split_at(batch + 1);
            let step = Batch::ragged(View::from_slice(query_indptr), View::from_slice(kv_indptr), batch * keys);
            plan.attention.update(s, step)?;
            plan.offsets.clone_from(&offsets);
        }
        plan.run(s, views)
    };
    let spec = options.spec(&q, kv_heads, batch, 0)?.ragged();
    // SAFETY: the plan belongs to this thread and this stream, and only the new output is written.
    let out = with_plan(spec, &q, |plan, out| unsafe { enqueue([&q, &k, &v, out], |s, views| attend(plan, s, views)) });
    out?.reshape(shape)
}

pub fn ragged(q: &Tensor, k: &Tensor, v: &Tensor, [queries, keys]: [&Tensor; 2], options: Options) -> Result<Tensor> {
    let (tokens, kv_heads, _) = k.dims3()?;
    let spec = options.spec(q, kv_heads, queries.dims1()?.saturating_sub(1), 0)?.ragged();
    // SAFETY: as in `dense`.
    with_plan(spec, q, |plan, out| unsafe {
        enqueue([q, k, v, out, queries, keys], |s, [q, k, v, out, queries, keys]| {
            plan.offsets.clear();
            plan.attention.update(s, Batch::ragged(queries, keys, tokens))?;
            plan.run(s, [q, k, v, out])
        })
    })
}

pub fn paged(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    [queries, keys]: [&Tensor; 2],
    table: &Tensor,
    page_size: usize,
    options: Options,
) -> Result<Tensor> {
    let ((pages, _, kv_heads, _), (requests, _)) = (k.dims4()?, table.dims2()?);
    let lengths = (keys.narrow(0, 1, requests)? - keys.narrow(0, 0, requests)?)?;
    let spec = options.spec(q, kv_heads, requests, table.elem_count())?.page_size(page_size);
    // SAFETY: as in `dense`.
    with_plan(spec, q, |plan, out| unsafe {
        enqueue([q, k, v, out, queries, table, &lengths], |s, [q, k, v, out, queries, table, lengths]| {
            plan.attention.update(s, Batch::block_table(queries, table, lengths, pages))?;
            plan.run(s, [q, k, v, out])
        })
    })
}
