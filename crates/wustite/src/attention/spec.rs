//! The description of an attention operator.

use std::fmt;

use wustite_kernels::attention::params::Mask;
use wustite_kernels::attention::request::MAX_KEYS;
use wustite_kernels::attention::tree::MAX_NODES;

use super::Attention;
use super::schedule::Schedule;
use crate::kv_cache::expect_cache_format;
use crate::limits::{MAX_COUNT, expect_float, expect_size};
use crate::{DType, Device, Error, Result, Tensor};

/// The planning kernel sorts the requests in shared memory.
const MAX_REQUESTS: usize = 4096;
const MAX_HEADS: usize = 1024;
/// Query tokens times query heads.
const MAX_ROWS: usize = 1 << 28;
const MAX_CPU_HEAD_DIM: usize = 4096;

/// A way to compute attention on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AttentionAlgorithm {
    /// `mma.sync` on tiles of 16 or 64 rows: for decode and short prompts, and the only one in the portable set.
    Warps,
    /// `wgmma` and TMA on tiles of 128 rows: for prompts and mixed batches on Hopper.
    Warpgroups,
}

impl fmt::Display for AttentionAlgorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Warps { "warps" } else { "warpgroups" })
    }
}

/// Describes attention for decode, prefill or any mix of them.
///
/// Query `i` of a request's `q` has position `kv - q + i` among its `kv` keys. A row that sees no key gives an
/// output of 0 and a log-sum-exp of -inf.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct AttentionSpec {
    pub(super) dtype: DType,
    pub(super) query_heads: usize,
    pub(super) kv_heads: usize,
    pub(super) head_dim: usize,
    pub(super) value_dim: usize,
    pub(super) cache_dtype: DType,
    pub(super) latent: bool,
    pub(super) trees: bool,
    pub(super) output_gate: bool,
    /// None if ragged.
    pub(super) page_size: Option<usize>,
    pub(super) max_requests: usize,
    pub(super) max_tokens: usize,
    pub(super) max_page_ids: usize,
    longest_query: Option<usize>,
    pub(super) causal: bool,
    pub(super) window: Option<usize>,
    pub(super) scale: f32,
    pub(super) soft_cap: Option<f32>,
    pub(super) lse_base_2: bool,
    pub(super) batch_invariant: bool,
    pub(super) algorithm: Option<AttentionAlgorithm>,
    pub(super) stages: Option<u32>,
}

impl AttentionSpec {
    /// Causal attention over pages of 16 tokens. `query_heads` is any multiple of `kv_heads`, up to 1,024.
    ///
    /// A GPU takes BF16 or F16, and head sizes that are multiples of 16 up to 512. The CPU also takes F32, and any size
    /// up to 4,096.
    pub fn new(dtype: DType, query_heads: usize, kv_heads: usize, head_dim: usize) -> Self {
        Self {
            dtype,
            query_heads,
            kv_heads,
            head_dim,
            value_dim: head_dim,
            cache_dtype: dtype,
            latent: false,
            trees: false,
            output_gate: false,
            page_size: Some(16),
            max_requests: 256,
            max_tokens: 1 << 14,
            max_page_ids: 1 << 20,
            longest_query: None,
            causal: true,
            window: None,
            scale: (head_dim as f32).sqrt().recip(),
            soft_cap: None,
            lse_base_2: false,
            batch_invariant: false,
            algorithm: None,
            stages: None,
        }
    }

    /// The type of the cache: that of the queries, which is the default, or F8E4M3 with
    /// [`KvCache::scales`](crate::KvCache::scales). FP8 is widened before any product.
    pub fn cache_dtype(self, cache_dtype: DType) -> Self {
        Self { cache_dtype, ..self }
    }

    /// The head size of the values and of the output, if it is not that of the queries and keys.
    pub fn value_dim(self, value_dim: usize) -> Self {
        Self { value_dim, ..self }
    }

    /// Multi-head latent attention: there is one KV head, and each value is the first `value_dim` elements of its key,
    /// which are read once. A GPU takes keys of up to 576 and values of up to 512. Set the model's own
    /// [`scale`](Self::scale) too, since it does not follow from the latent size.
    pub fn latent(self, value_dim: usize) -> Self {
        Self { value_dim, latent: true, ..self }
    }

    /// Whether a step may have [trees of queries](super::Batch::parents). It must be causal.
    pub fn trees(self, trees: bool) -> Self {
        Self { trees, ..self }
    }

    /// Whether each run has a [gate](super::AttentionOptions::gate) for its output. A GPU takes values of up to 256,
    /// and runs smaller ones at that size: for those, a separate [sigmoid](crate::Activation::Sigmoid) is quicker.
    pub fn output_gate(self, output_gate: bool) -> Self {
        Self { output_gate, ..self }
    }

    /// Tokens in a page: any number from 1. Multiples of 16 are the fastest for prompts.
    pub fn page_size(self, page_size: usize) -> Self {
        Self { page_size: Some(page_size), ..self }
    }

    /// Each request's keys lie one after another, with no page table: see [`Batch::ragged`](super::Batch::ragged).
    pub fn ragged(self) -> Self {
        Self { page_size: None, ..self }
    }

    /// The largest step: its requests (at most 4,096), its query tokens, and the length of its array of page ids or
    /// the entries in its block table. The defaults are 256, 16,384 and 2^20.
    ///
    /// The algorithm and the workspace follow from these, and from the [`longest_query`](Self::longest_query).
    pub fn capacity(self, requests: usize, query_tokens: usize, page_ids: usize) -> Self {
        Self { max_requests: requests, max_tokens: query_tokens, max_page_ids: page_ids, ..self }
    }

    /// The most query tokens that one request is expected to have: 1 for decode. It only guides the choice of
    /// algorithm, so a longer query is still right.
    ///
    /// The default is what one request can have in a full step, where each of the others has a token. So a capacity
    /// of as many tokens as requests is taken for decode.
    pub fn longest_query(self, tokens: usize) -> Self {
        Self { longest_query: Some(tokens), ..self }
    }

    /// Whether a query is kept from the keys after its position. True by default.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Keeps a query from all but the last `keys` up to its position, its own among them. Keys that no query of a
    /// request sees are never read, though their page ids must still be in the pool.
    pub fn window(self, keys: usize) -> Self {
        Self { window: Some(keys), ..self }
    }

    /// The positive factor from a dot product to a logit. The default is `1 / sqrt(head_dim)`.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Replaces each logit `x` by `cap * tanh(x / cap)`.
    pub fn soft_cap(self, cap: f32) -> Self {
        Self { soft_cap: Some(cap), ..self }
    }

    /// Whether the log-sum-exp is in base 2, not the natural base.
    pub fn lse_base_2(self, base_2: bool) -> Self {
        Self { lse_base_2: base_2, ..self }
    }

    /// Makes a query's output and log-sum-exp depend, to the bit, only on its position and the keys and values that it
    /// sees: not on the batch, the pages, the capacity, or where a prompt is cut. So decode and prefill agree.
    ///
    /// A forced [`algorithm`](Self::algorithm) has bits of its own. A GPU refuses [`trees`](Self::trees).
    pub fn batch_invariant(self, invariant: bool) -> Self {
        Self { batch_invariant: invariant, ..self }
    }

    /// Uses this algorithm, or fails to plan, in place of the one that the capacity suggests.
    pub fn algorithm(self, algorithm: AttentionAlgorithm) -> Self {
        Self { algorithm: Some(algorithm), ..self }
    }

    /// Overrides the stages of the general `Warps` kernel's pipeline, from 2 to 4. For tuning.
    #[cfg(feature = "emulator")]
    #[doc(hidden)]
    pub fn stages(self, stages: u32) -> Self {
        Self { stages: Some(stages), ..self }
    }

    /// The workspace that a plan needs, or the reason why `device` cannot run this. It allocates and loads nothing.
    pub fn workspace_bytes(&self, device: &Device) -> Result<usize> {
        Ok(self.schedule(device)?.map_or(0, |schedule| schedule.layout.bytes))
    }

    /// Checks the description, allocates a workspace and loads the kernels.
    pub fn plan(&self, device: &Device) -> Result<Attention> {
        self.plan_in(Tensor::zeros(device, DType::U8, &[self.workspace_bytes(device)?])?)
    }

    /// Plans on the device of `workspace`, which has any type and contents, and at least
    /// [`workspace_bytes`](Self::workspace_bytes). The plan keeps it, so that what it has checked cannot change.
    pub fn plan_in(&self, workspace: Tensor) -> Result<Attention> {
        Attention::new(*self, self.schedule(workspace.device())?, workspace)
    }

    /// None on the CPU.
    fn schedule(&self, device: &Device) -> Result<Option<Schedule>> {
        expect_float("attention", self.dtype, device, false)?;
        expect_size("query_heads", self.query_heads, MAX_HEADS)?;
        expect_size("kv_heads", self.kv_heads, MAX_HEADS)?;
        if !self.query_heads.is_multiple_of(self.kv_heads) {
            let problem = format!("is {}, which is no multiple of the {} KV heads", self.query_heads, self.kv_heads);
            return Err(Error::argument("query_heads", problem));
        }
        expect_size("head_dim", self.head_dim, MAX_CPU_HEAD_DIM)?;
        expect_size("value_dim", self.value_dim, if self.latent { self.head_dim } else { MAX_CPU_HEAD_DIM })?;
        expect_cache_format(self.dtype, self.cache_dtype, self.latent, self.kv_heads)?;
        if self.trees && !self.causal {
            return Err(Error::Unsupported("trees in attention that is not causal".to_owned()));
        }
        expect_size("page_size", self.page_size.unwrap_or(1), MAX_KEYS as usize)?;
        expect_size("requests", self.max_requests, MAX_REQUESTS)?;
        expect_size("query_tokens", self.max_tokens, (MAX_ROWS / self.query_heads).min(MAX_KEYS as usize))?;
        expect_size("page_ids", self.max_page_ids.max(1), MAX_COUNT)?;
        expect_size("longest_query", self.longest_query.unwrap_or(1), usize::MAX)?;
        expect_size("window", self.window.unwrap_or(1), usize::MAX)?;
        for (argument, value) in [("scale", self.scale), ("soft_cap", self.soft_cap.unwrap_or(1.0))] {
            if !(1e-18..=1e18).contains(&value) {
                return Err(Error::argument(argument, format!("is {value}, but must be from 1e-18 to 1e18")));
            }
        }
        match self.algorithm {
            Some(algorithm) if device.is_cpu() => {
                Err(Error::Unsupported(format!("the {algorithm} algorithm on the CPU")))
            }
            _ if device.is_cpu() => Ok(None),
            _ => Schedule::new(self, device.info()).map(Some),
        }
    }

    pub(super) fn group(&self) -> usize {
        self.query_heads / self.kv_heads
    }

    /// The most rows that one request is expected to have for a KV head.
    pub(super) fn most_rows(&self) -> usize {
        let in_full_step = self.max_tokens.saturating_sub(self.max_requests) + 1;
        self.longest_query.unwrap_or(in_full_step).min(self.max_tokens) * self.group()
    }

    pub(super) fn describe_sizes(&self) -> String {
        let Self { head_dim, value_dim, .. } = self;
        match (self.latent, head_dim == value_dim) {
            (true, _) => format!("{head_dim} with latent values of {value_dim}"),
            (false, true) => head_dim.to_string(),
            (false, false) => format!("{head_dim} with values of {value_dim}"),
        }
    }

    /// The mask by position. A node of a tree lies after its depth, so its window reaches further back.
    pub(super) fn widest_mask(&self) -> Mask {
        let mask = self.mask();
        Mask { window: mask.window + if self.trees { MAX_NODES as i32 - 1 } else { 0 }, ..mask }
    }

    pub(super) fn mask(&self) -> Mask {
        let window = self.window.map_or(Mask::UNLIMITED, |keys| keys.min(Mask::UNLIMITED as usize) as i32);
        Mask { ahead: if self.causal { 0 } else { Mask::UNLIMITED }, window }
    }
}
