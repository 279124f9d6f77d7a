//! Attention on the CPU. A row's bits never depend on the rest of the batch, or on how a prompt is cut into chunks.

#[cfg(test)]
mod tests;
mod tile;

use std::cmp::Reverse;
use std::f32::consts::LOG2_E;
use std::ops::Range;

use wustite_kernels::attention::request::{Metadata, Request};
use wustite_simt::Global;

use self::tile::{Head, MAX_ROWS, PANEL_ROWS, Shape, Source, Tile};
use super::batch::{check_on_host, check_trees};
use super::{Arguments, AttentionSpec, Pool};
use crate::cpu::simd::Job;
use crate::cpu::{for_each_task, host_slice, host_slice_mut, load_at, store_at, thread_count};
use crate::{Activation, DType, Result};

/// The checked copy of a step's metadata.
#[derive(Debug, Default)]
pub(super) struct Cpu {
    /// Each with `first_page` pointing into `page_ids`, unless ragged.
    requests: Vec<Request>,
    page_ids: Vec<i32>,
    /// For each token, if the step has trees: bit `n` hides the key `n` places before its own.
    hidden: Vec<u64>,
}

/// Some of a request's rows for one KV head. Its rows are numbered by token, and then by query head.
///
/// Only [`Cpu::run`] makes one: its arguments are admitted, and no other task has its rows.
struct Task<'a> {
    spec: &'a AttentionSpec,
    arguments: &'a Arguments,
    page_ids: &'a [i32],
    request: Request,
    kv_head: u32,
    rows: Range<u32>,
    /// If not 0, the rows are one node of a tree. Its keys are then numbered as if the hidden ones were not there.
    hidden: u64,
}

impl Cpu {
    /// Returns the query tokens that the step spans.
    ///
    /// # Safety
    /// The metadata and its parents are admitted on the CPU.
    pub unsafe fn update(&mut self, metadata: &Metadata, parents: Global<i32>) -> Result<usize> {
        self.requests.clear();
        self.page_ids.clear();
        let keep = |request: Request, pages: &[i32]| {
            let first_page = if pages.is_empty() { request.first_page } else { self.page_ids.len() as u32 };
            self.requests.push(Request { first_page, ..request });
            self.page_ids.extend_from_slice(pages);
        };
        // SAFETY: passed on from the caller.
        unsafe {
            let tokens = check_on_host(metadata, keep)?;
            self.hidden = check_trees(metadata, parents)?;
            Ok(tokens)
        }
    }

    /// # Safety
    /// The arguments are admitted on the CPU, have the spec's shapes, and cover the step's tokens and pool.
    pub unsafe fn run(&self, spec: &AttentionSpec, arguments: &Arguments) {
        let all_rows = self.requests.iter().map(|request| request.queries as usize).sum::<usize>() * spec.query_heads;
        let tile_rows = (all_rows / (4 * thread_count())).clamp(1, MAX_ROWS).next_multiple_of(PANEL_ROWS);
        let mut tasks = Vec::new();
        for &request in &self.requests {
            let hidden = |token: u32| self.hidden.get((request.first_token + token) as usize).copied().unwrap_or(0);
            let chain = (0..request.queries).find(|&token| hidden(token) != 0).unwrap_or(request.queries);
            let nodes = (chain..request.queries).map(|token| (token..token + 1, hidden(token)));
            for (tokens, hidden) in nodes.chain([(0..chain, 0)]) {
                let [start, end] = [tokens.start, tokens.end].map(|token| token * spec.group() as u32);
                for kv_head in 0..spec.kv_heads as u32 {
                    tasks.extend((start..end).step_by(tile_rows).map(|first| {
                        let rows = first..end.min(first + tile_rows as u32);
                        Task { spec, arguments, page_ids: &self.page_ids, request, kv_head, rows, hidden }
                    }));
                }
            }
        }
        // With the longest first, the threads finish together.
        tasks.sort_by_cached_key(|task| Reverse(task.cost()));
        let shape = Shape { dim: spec.head_dim, value_dim: spec.value_dim, scale: spec.scale, soft_cap: spec.soft_cap };
        let scratch = shape.scratch(tasks.iter().map(|task| task.rows.len()).max().unwrap_or(0));
        let cost = tasks.iter().map(Task::cost).fold(0, usize::saturating_add);
        for_each_task(tasks.len(), cost, scratch, |index, scratch| {
            Tile { shape, source: &tasks[index], rows: tasks[index].rows.len(), scratch }.dispatch();
        });
    }
}

impl Task<'_> {
    fn cost(&self) -> usize {
        self.rows.len() * (self.visible(self.rows.len() - 1).len() + 1) * self.spec.head_dim
    }

    /// A row's token and query head.
    #[inline]
    fn place(&self, row: usize) -> (u32, u32) {
        let (row, group) = (self.rows.start + row as u32, self.spec.group() as u32);
        (self.request.first_token + row / group, self.kv_head * group + row % group)
    }

    /// A row's place among the keys that are not hidden from it. Those before the first key do not count.
    #[inline]
    fn position(&self, row: usize) -> i32 {
        let Request { first_token, queries, keys, .. } = self.request;
        let slot = keys as i32 - queries as i32 + (self.place(row).0 - first_token) as i32;
        let before_first = u64::MAX.unbounded_shl((slot + 1).max(0) as u32);
        slot - (self.hidden & !before_first).count_ones() as i32
    }

    /// Where a key that the rows see lies among all the request's.
    #[inline]
    fn slot_of(&self, key: u32) -> u32 {
        if self.hidden == 0 {
            return key;
        }
        let Request { first_token, queries, keys, .. } = self.request;
        let (mut back, mut hidden) = (self.position(0) as u32 - key, self.hidden);
        while hidden != 0 && hidden.trailing_zeros() <= back {
            (back, hidden) = (back + 1, hidden & (hidden - 1));
        }
        keys + (self.place(0).0 - first_token) - queries - back
    }

    /// # Safety
    /// A head of an admitted input starts there.
    #[inline]
    unsafe fn head(&self, start: Global<u8>, dim: usize) -> Head<'_> {
        // SAFETY: passed on from the caller.
        unsafe {
            match self.spec.dtype {
                DType::BF16 => Head::Bf16(host_slice(start.cast(), dim)),
                DType::F16 => Head::F16(host_slice(start.cast(), dim)),
                DType::F32 => Head::F32(host_slice(start.cast(), dim)),
                other => unreachable!("{other} passed a check for floating point"),
            }
        }
    }
}

impl Source for Task<'_> {
    fn query(&self, row: usize) -> Head<'_> {
        let (token, head) = self.place(row);
        // SAFETY: a tile asks only for its own rows, and the queries cover the step's tokens.
        unsafe { self.head(self.arguments.queries.at(token, head), self.spec.head_dim) }
    }

    #[inline]
    fn key_and_value(&self, key: usize) -> [Head<'_>; 2] {
        let (key, first_page) = (self.slot_of(key as u32), self.request.first_page);
        let (page, token) = self.spec.page_size.map_or((first_page + key, 0), |size| {
            (self.page_ids[(first_page + key / size as u32) as usize] as u32, key % size as u32)
        });
        [(0, self.spec.head_dim), (1, self.spec.value_dim)].map(|(side, dim)| {
            let Pool { page: first, page_stride } = self.arguments.cache[side];
            let start = first.at::<u8>(token, self.kv_head).offset(u64::from(page) * page_stride);
            // SAFETY: a tile asks only for the request's keys, whose pages were checked against the pool. The scales
            // are admitted too.
            unsafe {
                if self.spec.cache_dtype != DType::F8E4M3 {
                    return self.head(start, dim);
                }
                Head::E4m3(
                    host_slice(start, dim),
                    self.arguments.scales[side].of(self.kv_head, |at| host_slice(at, 1)[0]),
                )
            }
        })
    }

    #[inline]
    fn visible(&self, row: usize) -> Range<usize> {
        let (from, to) = self.spec.mask().visible(self.position(row), self.request.keys);
        from.min(to) as usize..to as usize
    }

    fn sink(&self, row: usize) -> f32 {
        let sinks = self.arguments.sinks;
        // SAFETY: there is a sink for every query head, if there are any.
        if sinks.is_null() { f32::NEG_INFINITY } else { unsafe { host_slice(sinks.offset(self.place(row).1), 1)[0] } }
    }

    fn finish(&self, row: usize, out: &[f32], lse: f32) {
        let ((token, head), arguments) = (self.place(row), self.arguments);
        let (mut gated, mut out) = (Vec::new(), out);
        // SAFETY: the row is this task's own, and any gate has the output's shape.
        unsafe {
            if !arguments.gate.base.is_null() {
                gated.resize(out.len(), 0.0);
                load_at(arguments.gate.at::<u8>(token, head).address(), self.spec.dtype, &mut gated);
                Activation::Sigmoid.apply(&mut gated, out);
                out = &gated;
            }
            store_at(arguments.out.at::<u8>(token, head).address(), self.spec.dtype, out);
            if !arguments.lse.base.is_null() {
                host_slice_mut(arguments.lse.at(token, head), 1)[0] =
                    if self.spec.lse_base_2 { lse * LOG2_E } else { lse };
            }
        }
    }
}
