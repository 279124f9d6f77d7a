//! How much memory the model and its KV cache take, settled before anything is allocated.

use std::time::Duration;

use wustite::Device;

use crate::model::{Capacity, PAGE_SIZE, Precision, class_of};
use crate::{Error, ModelConfig, Options, Result};

const CPU_CACHE_BYTES: usize = 4 << 30;
/// Left for workspaces, graphs and the driver.
const RESERVE_BYTES: usize = 768 << 20;

/// What an engine took at start-up.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Footprint {
    /// Bytes of weights.
    pub weight_bytes: usize,
    /// Bytes of KV cache.
    pub kv_cache_bytes: usize,
    /// How far the GPU's free memory fell while the graphs were captured and instantiated.
    pub graph_bytes: usize,
    /// How long that took.
    pub capture_time: Duration,
}

pub(super) fn budget(
    config: &ModelConfig,
    precision: Precision,
    options: &Options,
    device: &Device,
) -> Result<(Capacity, Footprint)> {
    let rows = class_of(options.max_sequences.min(options.max_batched_tokens));
    let tokens = options.max_batched_tokens.max(rows);
    let context_pages = config.context.min(options.max_context).div_ceil(PAGE_SIZE);
    let element = precision.activations.size();
    let weight_bytes = config.parameters() * precision.weights.size();
    let page_bytes = 2 * config.layers * PAGE_SIZE * config.kv_heads * config.head_dim * element;
    let token_width = 3 * config.hidden + 2 * config.qkv_width() + 3 * config.intermediate;
    let fixed = weight_bytes + tokens * token_width * element + rows * config.vocabulary * size_of::<f32>();

    let free = if device.is_cpu() { available_host_memory() } else { device.free_memory()? }.unwrap_or(usize::MAX);
    let too_little = |what, needed| Error::Memory { device: device.to_string(), what, needed, free };
    if fixed + page_bytes > free {
        return Err(too_little("the model", fixed + page_bytes));
    }
    let pool_pages = match options.kv_cache_tokens.map(|tokens| tokens.div_ceil(PAGE_SIZE)) {
        Some(pages) if fixed + pages * page_bytes > free => {
            return Err(too_little("the model and its KV cache", fixed + pages * page_bytes));
        }
        Some(pages) => pages,
        None => {
            let left = free - fixed;
            let share = match device.is_cpu() {
                true => CPU_CACHE_BYTES.min(left / 2),
                false => (left.saturating_sub(RESERVE_BYTES) / 10 * 9).max(left / 4),
            };
            let (sequences, tokens) = options.kv_cache_demand.unwrap_or((usize::MAX, usize::MAX));
            let demand = sequences.min(options.max_sequences) * tokens.div_ceil(PAGE_SIZE).min(context_pages);
            (share / page_bytes).min(demand).clamp(1, i32::MAX as usize / PAGE_SIZE)
        }
    };
    let capacity = Capacity { tokens, rows, pages_per_row: context_pages.min(pool_pages), pool_pages };
    Ok((capacity, Footprint { weight_bytes, kv_cache_bytes: pool_pages * page_bytes, ..Footprint::default() }))
}

/// Linux grants more memory than it has, and kills the process later, so the allocator cannot be relied on to refuse.
fn available_host_memory() -> Option<usize> {
    let report = std::fs::read_to_string("/proc/meminfo").ok()?;
    let kibibytes =
        |key| report.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse::<usize>().ok());
    Some((kibibytes("MemAvailable:")? + kibibytes("SwapFree:")?) << 10)
}
