//! Attention over a KV cache: one operator for decode, prefill and any mix.

mod batch;
mod cpu;
mod gpu;
mod kernels;
mod maps;
mod schedule;
mod spec;
mod states;

use std::fmt;

use wustite_kernels::attention::params::Heads;
use wustite_kernels::common::e4m3::Scales;
use wustite_kernels::common::status::Status;
use wustite_simt::Global;

pub use self::batch::Batch;
use self::cpu::Cpu;
use self::gpu::Gpu;
use self::schedule::Schedule;
pub use self::spec::{AttentionAlgorithm, AttentionSpec};
pub use self::states::{AttentionState, StateMerge, StateMergeSpec};
use crate::integers::Narrower;
use crate::tensor::check::{ANY, expect_disjoint};
use crate::{DType, Error, KvCache, Result, Scope, Tensor, View};

/// Planned attention: [`update`](Self::update) once for each step, then [`run`](Self::run) for each layer.
///
/// Neither allocates or waits for the device, and both can be captured. A captured update reads its metadata anew
/// at each replay, so one graph serves any batch within the capacity.
#[derive(Debug)]
pub struct Attention {
    spec: AttentionSpec,
    workspace: Tensor,
    backend: Backend,
    narrower: Narrower<5>,
    step: Option<Step>,
    /// Once a graph holds the workspace, the device may have a step other than the one that the host saw last.
    captured: bool,
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "a plan has one")]
enum Backend {
    Cpu(Cpu),
    Gpu(Gpu),
}

#[derive(Clone, Copy, Debug)]
struct Step {
    pool: usize,
    /// Known only if the metadata was on the host.
    tokens: Option<usize>,
}

/// The optional arguments of [`Attention::run_with`].
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct AttentionOptions<'a> {
    lse: Option<View<'a>>,
    sinks: Option<View<'a>>,
    gate: Option<View<'a>>,
}

impl<'a> AttentionOptions<'a> {
    /// None of them.
    pub fn new() -> Self {
        Self::default()
    }

    /// Writes each row's log-sum-exp, its sink included, to F32 `[tokens, query_heads]`.
    pub fn lse(self, lse: View<'a>) -> Self {
        Self { lse: Some(lse), ..self }
    }

    /// F32 `[query_heads]`: for each head, the logit of one more key, whose value is zero. It is neither scaled nor
    /// capped.
    pub fn sinks(self, sinks: View<'a>) -> Self {
        Self { sinks: Some(sinks), ..self }
    }

    /// Multiplies the output by the sigmoid of `gate`, which has its type and shape and lies apart from it. The plan
    /// must have an [`output_gate`](AttentionSpec::output_gate).
    pub fn gate(self, gate: View<'a>) -> Self {
        Self { gate: Some(gate), ..self }
    }
}

/// A run's admitted arguments.
#[derive(Clone, Copy)]
struct Arguments {
    queries: Heads,
    out: Heads,
    lse: Heads,
    gate: Heads,
    /// The keys and the values.
    cache: [Pool; 2],
    scales: [Scales; 2],
    sinks: Global<f32>,
    tokens: usize,
    pool: usize,
}

#[derive(Clone, Copy)]
struct Pool {
    /// The first.
    page: Heads,
    page_stride: u64,
}

impl Pool {
    fn admit(scope: &mut Scope<'_>, name: &'static str, view: &View<'_>) -> Result<Self> {
        let page_stride = (view.strides()[0] * view.dtype().size()) as u64;
        Ok(Self { page: heads(scope.read(name, view)?, view, 1), page_stride })
    }
}

const ABSENT: Heads = Heads { base: Global::NULL, token_stride: 0, head_stride: 0 };

/// `view` has its tokens in dimension `dim`, and its heads in the next.
fn heads(base: Global<u8>, view: &View<'_>, dim: usize) -> Heads {
    let bytes = |dim: usize| (view.strides()[dim] * view.dtype().size()) as u64;
    Heads { base, token_stride: bytes(dim), head_stride: bytes(dim + 1) }
}

impl Attention {
    fn new(spec: AttentionSpec, schedule: Option<Schedule>, mut workspace: Tensor) -> Result<Self> {
        let backend = match schedule {
            Some(schedule) => Backend::Gpu(Gpu::new(&spec, schedule, &mut workspace)?),
            None => Backend::Cpu(Cpu::default()),
        };
        let narrower = Batch::narrower(&spec, workspace.device())?;
        Ok(Self { spec, workspace, backend, narrower, step: None, captured: false })
    }

    /// The algorithm that runs; none on the CPU.
    pub fn algorithm(&self) -> Option<AttentionAlgorithm> {
        match &self.backend {
            Backend::Cpu(_) => None,
            Backend::Gpu(gpu) => Some(gpu.schedule.algorithm),
        }
    }

    fn admit_workspace(&mut self, scope: &mut Scope<'_>) -> Result<Global<u8>> {
        scope.expect_device(self.workspace.device())?;
        self.captured |= scope.may_be_recorded();
        scope.write("workspace", &self.workspace.view_mut())
    }

    /// Checks a step's metadata, keeps a copy of it, and divides the work for the runs that follow.
    ///
    /// If all of it is on the host, a rejection comes at once. Otherwise it comes when the scope settles, and the
    /// step's runs write nothing. A graph of runs follows the latest update, and writes nothing after one that failed.
    pub fn update(&mut self, scope: &mut Scope<'_>, batch: Batch<'_>) -> Result<()> {
        self.step = None;
        let workspace = self.admit_workspace(scope)?;
        match self.plan_step(scope, workspace, &batch) {
            Ok(step) => self.step = Some(step),
            // A graph of runs must not find the last step's page table.
            Err(error) => return self.plan_step(scope, workspace, &Batch::empty(&self.spec)).and(Err(error)),
        }
        Ok(())
    }

    fn plan_step(&mut self, scope: &mut Scope<'_>, workspace: Global<u8>, batch: &Batch<'_>) -> Result<Step> {
        // I64 page ids go straight to the plan's copy of them, where the planning kernel leaves each as it is.
        let page_ids = match &self.backend {
            Backend::Gpu(gpu) if batch.has_wide_page_ids() => {
                let bytes = self.workspace.workspace_view().reinterpret(DType::U8)?;
                Some(bytes.narrow(0, gpu.schedule.layout.page_ids())?.reinterpret(DType::I32)?)
            }
            _ => None,
        };
        let mut on_host = Vec::new();
        let batch = batch.narrowed(scope, &self.spec, &self.narrower, &mut on_host, page_ids)?;
        let (metadata, parents) = batch.admit(scope, &self.spec)?;
        // SAFETY: all is admitted and within the capacity, and the host reads only metadata that came from it.
        let tokens = unsafe {
            match &mut self.backend {
                Backend::Cpu(cpu) => Some(cpu.update(&metadata, parents)?),
                Backend::Gpu(gpu) => {
                    let tokens = batch.is_on_host().then(|| batch::check_on_host(&metadata, |_, _| {})).transpose()?;
                    tokens.map(|_| batch::check_trees(&metadata, parents)).transpose()?;
                    gpu.update(scope, &self.spec, workspace, metadata, parents)?;
                    tokens
                }
            }
        };
        Ok(Step { pool: batch.pool, tokens })
    }

    /// Attends for one layer. `queries` and `out` are `[tokens, query_heads, head_dim]`, with the values' head size
    /// for `out`.
    ///
    /// On a GPU, every head of them and of the cache starts on a multiple of 16 bytes. Keys and values of one size
    /// have the same strides. Rows of `out` that belong to no request are left as they are.
    pub fn run(&mut self, scope: &mut Scope<'_>, queries: View<'_>, cache: &KvCache<'_>, out: View<'_>) -> Result<()> {
        self.run_with(scope, queries, cache, out, AttentionOptions::new())
    }

    /// [`run`](Self::run), with sinks, a gate or a log-sum-exp.
    pub fn run_with(
        &mut self,
        scope: &mut Scope<'_>,
        queries: View<'_>,
        cache: &KvCache<'_>,
        out: View<'_>,
        options: AttentionOptions<'_>,
    ) -> Result<()> {
        let workspace = self.admit_workspace(scope)?;
        let step = self.step.ok_or_else(|| Error::argument("attention", "has no step: `update` must succeed first"))?;
        let arguments = self.admit(scope, &queries, cache, &out, &options)?;
        if arguments.pool < step.pool {
            let problem = format!("has {} pages, but the step was planned for {}", arguments.pool, step.pool);
            return Err(Error::argument("cache", problem));
        }
        if let Some(tokens) = step.tokens.filter(|&tokens| arguments.tokens < tokens) {
            return Err(Error::argument(
                "queries",
                format!("has {} tokens, but the step has {tokens}", arguments.tokens),
            ));
        }
        match &mut self.backend {
            // SAFETY: the arguments are admitted, and were just checked against the step.
            Backend::Cpu(cpu) => unsafe { cpu.run(&self.spec, &arguments) },
            Backend::Gpu(gpu) => {
                let proved = !self.captured && step.tokens.unwrap_or(self.spec.max_tokens) <= arguments.tokens;
                let status = if proved { Status(Global::NULL) } else { scope.status()? };
                // SAFETY: the arguments and the workspace are admitted.
                unsafe { gpu.run(scope, &self.spec, workspace, &arguments, status)? };
            }
        }
        Ok(())
    }

    fn admit(
        &self,
        scope: &mut Scope<'_>,
        queries: &View<'_>,
        cache @ KvCache { keys, values, .. }: &KvCache<'_>,
        out: &View<'_>,
        AttentionOptions { lse, sinks, gate }: &AttentionOptions<'_>,
    ) -> Result<Arguments> {
        let AttentionSpec { dtype, cache_dtype, query_heads, kv_heads, head_dim, value_dim, page_size, .. } = self.spec;
        let [tokens, ..] = queries.expect("queries", dtype, [ANY, query_heads, head_dim])?;
        out.expect("out", dtype, [tokens, query_heads, value_dim])?;
        let [pool, ..] = keys.expect("cache", cache_dtype, [ANY, page_size.unwrap_or(1), kv_heads, head_dim])?;
        values.expect("values", cache_dtype, [ANY, ANY, ANY, value_dim])?;
        if self.spec.latent {
            cache.expect_latent()?;
        } else if value_dim == head_dim && !cache.has_equal_strides() {
            return Err(Error::argument(
                "values",
                format!("is {values:?}, but must have the keys' {:?}", keys.strides()),
            ));
        }
        let views = [("out", out), ("queries", queries), ("keys", keys), ("values", values)];
        let alignment = if scope.device().is_cpu() { 1 } else { 16 };
        views.iter().try_for_each(|(name, view)| view.expect_aligned_rows(name, alignment))?;
        expect_disjoint(&views[..1], &views[1..])?;
        let mut arguments = Arguments {
            queries: heads(scope.read("queries", queries)?, queries, 0),
            out: heads(scope.write("out", out)?, out, 0),
            lse: ABSENT,
            gate: ABSENT,
            cache: [Pool::admit(scope, "keys", keys)?, Pool::admit(scope, "values", values)?],
            scales: cache.admit_scales(scope, &[("out", out), ("lse", lse.as_ref().unwrap_or(out))])?,
            sinks: Global::NULL,
            tokens,
            pool,
        };
        if let Some(lse) = lse {
            lse.expect("lse", DType::F32, [tokens, query_heads])?;
            expect_disjoint(&[("lse", lse)], &views)?;
            arguments.lse = heads(scope.write("lse", lse)?, lse, 0);
        }
        if let Some(sinks) = sinks {
            expect_disjoint(&[("out", out)], &[("sinks", sinks)])?;
            lse.iter().try_for_each(|lse| expect_disjoint(&[("lse", lse)], &[("sinks", sinks)]))?;
            arguments.sinks = scope.read_vector("sinks", sinks, query_heads)?;
        }
        match (gate, self.spec.output_gate) {
            (Some(gate), true) => {
                gate.expect("gate", dtype, [tokens, query_heads, value_dim])?;
                gate.expect_aligned_rows("gate", alignment)?;
                expect_disjoint(&[("out", out)], &[("gate", gate)])?;
                lse.iter().try_for_each(|lse| expect_disjoint(&[("lse", lse)], &[("gate", gate)]))?;
                arguments.gate = heads(scope.read("gate", gate)?, gate, 0);
            }
            (Some(_), false) => return Err(Error::argument("gate", "is given, but the plan has no `output_gate`")),
            (None, true) => return Err(Error::argument("gate", "is missing, but the plan has an `output_gate`")),
            (None, false) => {}
        }
        Ok(arguments)
    }
}

impl fmt::Display for Attention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let AttentionSpec { dtype, cache_dtype, query_heads, kv_heads, .. } = self.spec;
        write!(f, "attention, {dtype}, {query_heads}/{kv_heads} heads of {}", self.spec.describe_sizes())?;
        if cache_dtype != dtype {
            write!(f, ", cache in {cache_dtype}")?;
        }
        write!(f, "{}, on {}", if self.spec.trees { ", trees" } else { "" }, self.workspace.device())?;
        let Backend::Gpu(Gpu { schedule, .. }) = &self.backend else { return Ok(()) };
        let Schedule { algorithm, workers, tile_rows, block_keys, layout, .. } = schedule;
        write!(f, ": {algorithm}, {workers} workers, tiles of up to {tile_rows} rows by {block_keys} keys")?;
        write!(f, ", {} bytes of workspace", layout.bytes)
    }
}
