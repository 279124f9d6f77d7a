//! Attention.

use wustite::{Attention, AttentionOptions, AttentionSpec, Batch, View};

use crate::options::{With, flags, set};
use crate::status::{Result, destroy, guard, handle, invalid, sized, wustite_status};
use crate::stream::{plan, wustite_stream};
use crate::tensor::{dtype, optional_dtype, wustite_dtype, wustite_tensor};

/// Every query sees every key. Otherwise query i of q sees keys 0 to kv - q + i.
pub const WUSTITE_NOT_CAUSAL: u32 = 1;
/// The log-sum-exp is in base 2, not the natural base.
pub const WUSTITE_LSE_BASE_2: u32 = 2;
/// A token gives the same bits in any batch, and wherever its prompt is cut.
pub const WUSTITE_BATCH_INVARIANT: u32 = 4;
/// There is one KV head, and each value is the first `value_dim` elements of its key.
pub const WUSTITE_LATENT: u32 = 32768;
/// A step may have trees of queries.
pub const WUSTITE_TREES: u32 = 65536;
/// Each run has a `gate` for its output.
pub const WUSTITE_OUTPUT_GATE: u32 = 131072;

/// Describes attention for decode, prefill or any mix.
#[repr(C)]
pub struct wustite_attention_spec {
    pub size: usize,
    /// BF16 or F16; on the CPU, F32 too.
    pub dtype: wustite_dtype,
    /// Any of `WUSTITE_NOT_CAUSAL`, `WUSTITE_LSE_BASE_2`, `WUSTITE_BATCH_INVARIANT`, `WUSTITE_LATENT`,
    /// `WUSTITE_TREES` and `WUSTITE_OUTPUT_GATE`.
    pub flags: u32,
    pub query_heads: usize,
    pub kv_heads: usize,
    /// On a GPU: a multiple of 16 up to 512, or up to 576 if latent.
    pub head_dim: usize,
    /// 0 if each request's keys lie one after another, with no pages.
    pub page_size: usize,
    /// The most requests in a step, up to 4,096.
    pub max_requests: usize,
    /// The most query tokens in a step. For decode, make it `max_requests`.
    pub max_tokens: usize,
    /// The most elements in a step's `page_ids`.
    pub max_page_ids: usize,
    /// The keys that a query sees, its own among them; 0 for all.
    pub window: usize,
    /// 0 for 1 / sqrt(head_dim).
    pub scale: f32,
    /// 0 for none.
    pub soft_cap: f32,
    /// 0 for `dtype`, or F8E4M3.
    pub cache_dtype: wustite_dtype,
    /// The head size of the values and of the output; 0 for `head_dim`.
    pub value_dim: u32,
}

/// A step's metadata, each I32 or I64. Which tensors are given says what kind it is:
/// a block table (`page_ids`, `lengths`), CSR (`kv_indptr`, `page_ids`, `lengths`) or ragged (`kv_indptr`).
#[repr(C)]
pub struct wustite_batch {
    pub size: usize,
    /// [requests + 1]: offsets into the queries.
    pub query_indptr: *const wustite_tensor,
    /// [requests + 1]: offsets into `page_ids`, or into the keys if ragged.
    pub kv_indptr: *const wustite_tensor,
    /// [requests, any] for a block table, and [any] for CSR.
    pub page_ids: *const wustite_tensor,
    /// [requests]: the keys of each for a block table, and those in its last page for CSR.
    pub lengths: *const wustite_tensor,
    /// The pages in the pool, or its tokens if ragged.
    pub pool: usize,
    /// Null, or [tokens] for trees: each query's parent among its request's queries, or -1.
    pub parents: *const wustite_tensor,
}

/// One layer's tensors, with any strides but the last.
#[repr(C)]
pub struct wustite_attention_args {
    pub size: usize,
    /// [tokens, query_heads, head_dim].
    pub queries: *const wustite_tensor,
    /// [pages, page_size, kv_heads, head_dim], or [tokens, kv_heads, head_dim].
    pub keys: *const wustite_tensor,
    /// Like `keys`, with the same strides unless it has a head size of its own.
    pub values: *const wustite_tensor,
    /// Like `queries`, with the head size of the values. It is written.
    pub out: *const wustite_tensor,
    /// Null, or F32 [tokens, query_heads]. It is written.
    pub lse: *const wustite_tensor,
    /// Null, or F32 [query_heads].
    pub sinks: *const wustite_tensor,
    /// Null, or F32 [1] or [kv_heads]: what the keys of an FP8 cache are multiplied by.
    pub key_scales: *const wustite_tensor,
    /// Like `key_scales`, and given with it.
    pub value_scales: *const wustite_tensor,
    /// With `WUSTITE_OUTPUT_GATE`, like `out`: the output is multiplied by its sigmoid. Otherwise null.
    pub gate: *const wustite_tensor,
}

/// Planned attention, with its workspace.
pub struct wustite_attention(Attention);

#[unsafe(no_mangle)]
pub unsafe extern "C" fn wustite_attention_create(
    device: i32,
    spec: *const wustite_attention_spec,
    out: *mut *mut wustite_attention,
) -> wustite_status {
    // SAFETY: the header's contract.
    unsafe {
        plan(device, spec, out, |given, device| {
            let known = [
                WUSTITE_NOT_CAUSAL,
                WUSTITE_LSE_BASE_2,
                WUSTITE_BATCH_INVARIANT,
                WUSTITE_LATENT,
                WUSTITE_TREES,
                WUSTITE_OUTPUT_GATE,
            ];
            let [not_causal, base_2, invariant, latent, trees, gated] = flags(given.flags, known)?;
            let spec =
                AttentionSpec::new(dtype("spec", given.dtype)?, given.query_heads, given.kv_heads, given.head_dim)
                    .capacity(given.max_requests, given.max_tokens, given.max_page_ids)
                    .causal(!not_causal)
                    .lse_base_2(base_2)
                    .batch_invariant(invariant)
                    .trees(trees)
                    .output_gate(gated)
                    .with(optional_dtype("cache_dtype", given.cache_dtype)?, AttentionSpec::cache_dtype)
                    .with(set(given.value_dim as usize), AttentionSpec::value_dim)
                    .with(latent.then_some(given.value_dim as usize), AttentionSpec::latent)
                    .with(set(given.window), AttentionSpec::window)
                    .with(set(given.scale), AttentionSpec::scale)
                    .with(set(given.soft_cap), AttentionSpec::soft_cap);
            let spec = if given.page_size == 0 { spec.ragged() } else { spec.page_size(given.page_size) };
            Ok(wustite_attention(spec.plan(device)?))
        })
    }
}

/// Once for each step: checks the metadata, keeps a copy, and divides the work. A bad value on the host is
/// `WUSTITE_REJECTED` at once, and one on the GPU comes from `wustite_stream_check`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wustite_attention_update(
    attention: *mut wustite_attention,
    stream: *mut wustite_stream,
    batch: *const wustite_batch,
) -> wustite_status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        let (attention, stream) = (handle("attention", attention)?, handle("stream", stream)?);
        let batch = batch_of(batch, stream);
        // The plan refuses this too, and so ends its last step.
        let nothing = View::from_slice::<u8>(&[]);
        let given = *batch.as_ref().unwrap_or(&Batch::ragged(nothing, nothing, 0));
        let updated = stream.issue(|s| attention.0.update(s, given));
        batch.and(updated)
    })
}

/// # Safety
/// The header's contract.
unsafe fn batch_of(batch: *const wustite_batch, on: &wustite_stream) -> Result<Batch<'static>> {
    // SAFETY: passed on from the caller.
    let (given, optional) = unsafe { (sized("batch", batch)?, |name, tensor| on.optional(name, tensor)) };
    // SAFETY: likewise.
    let queries = unsafe { on.view("query_indptr", given.query_indptr)? };
    let (indptr, ids) = (optional("kv_indptr", given.kv_indptr)?, optional("page_ids", given.page_ids)?);
    let batch = match (indptr, ids, optional("lengths", given.lengths)?) {
        (None, Some(table), Some(lengths)) => Ok(Batch::block_table(queries, table, lengths, given.pool)),
        (Some(indptr), Some(ids), Some(lengths)) => Ok(Batch::csr(queries, indptr, ids, lengths, given.pool)),
        (Some(indptr), None, None) => Ok(Batch::ragged(queries, indptr, given.pool)),
        _ => Err(invalid("batch", "needs `page_ids` with `lengths`, or `kv_indptr`, or all three")),
    };
    Ok(batch?.with(optional("parents", given.parents)?, Batch::parents))
}

/// Once for each layer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wustite_attention_run(
    attention: *mut wustite_attention,
    stream: *mut wustite_stream,
    args: *const wustite_attention_args,
) -> wustite_status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        let (attention, stream, args) =
            (handle("attention", attention)?, handle("stream", stream)?, sized("args", args)?);
        let options = AttentionOptions::new()
            .with(stream.optional("lse", args.lse)?, AttentionOptions::lse)
            .with(stream.optional("sinks", args.sinks)?, AttentionOptions::sinks)
            .with(stream.optional("gate", args.gate)?, AttentionOptions::gate);
        let (queries, out) = (stream.view("queries", args.queries)?, stream.view("out", args.out)?);
        let cache = stream.cache([args.keys, args.values], [args.key_scales, args.value_scales])?;
        stream.issue(|s| attention.0.run_with(s, queries, &cache, out, options))
    })
}

/// Null is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wustite_attention_destroy(attention: *mut wustite_attention) {
    // SAFETY: the header's contract.
    unsafe { destroy(attention) }
}
