//! What one attention case is made of.

use std::fmt;

use wustite::{AttentionAlgorithm, AttentionSpec, DType, KvCache, View};

use crate::harness::Rng;
use crate::harness::workloads::{AttentionRow, HEAD_DIM, PAGE_SIZE};

/// How keys and values lie in one buffer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    Nhd,
    Hnd,
    /// Each head's key and value side by side.
    SharedRow,
    /// Two layers in each page, of which the second is used.
    Layers,
}

/// How a request's keys are found.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Csr,
    Table,
    Ragged,
}

#[derive(Clone, Debug)]
pub struct Problem {
    pub dtype: DType,
    /// Of queries, and of keys and values.
    pub heads: [usize; 2],
    pub dim: usize,
    /// Each one's query length and KV length.
    pub requests: Vec<[usize; 2]>,
    pub page_size: usize,
    pub layout: Layout,
    pub form: Form,
    pub causal: bool,
    pub window: Option<usize>,
    pub soft_cap: Option<f32>,
    pub sinks: bool,
    pub base_2: bool,
    pub invariant: bool,
    /// The deviation of the queries: large for sharply peaked scores.
    pub peak: f32,
    pub algorithm: Option<AttentionAlgorithm>,
}

impl Problem {
    pub fn new(heads: [usize; 2], requests: &[[usize; 2]]) -> Self {
        Self {
            dtype: DType::BF16,
            heads,
            dim: HEAD_DIM,
            requests: requests.to_vec(),
            page_size: PAGE_SIZE,
            layout: Layout::Nhd,
            form: Form::Csr,
            causal: true,
            window: None,
            soft_cap: None,
            sinks: false,
            base_2: false,
            invariant: false,
            peak: 1.0,
            algorithm: None,
        }
    }

    pub fn of_row(row: &AttentionRow) -> Self {
        let requests: Vec<_> = row.requests.iter().flat_map(|&[count, q, kv]| vec![[q, kv]; count]).collect();
        let layout = if row.layout.as_deref() == Some("HND") { Layout::Hnd } else { Layout::Nhd };
        let paged = Self { layout, ..Self::new(row.heads, &requests) };
        if row.kind == "ragged" { paged.ragged() } else { paged }
    }

    /// Decode, prefill or a mix, with lengths of up to `longest` that are even or skewed.
    pub fn random(rng: &mut Rng, most_requests: usize, longest: usize) -> Self {
        let heads = [[32, 8], [28, 4], [8, 1], [16, 16], [64, 8], [40, 8], [12, 2]][rng.in_range(0..7)];
        let (count, skewed) = (1 + (rng.in_range(0..most_requests) >> rng.in_range(0..4)), rng.in_range(0..2) == 1);
        let prompts = [0, 0, 1, 3, 8][rng.in_range(0..5)];
        let count = if prompts == 8 { count.min(8) } else { count };
        let request = |index: usize| {
            let kv = 1 + (rng.in_range(longest / 8..longest) >> if skewed { rng.in_range(0..7) } else { 1 });
            [if index < prompts { 1 + (rng.in_range(0..kv) >> rng.in_range(0..5)) } else { 1 }, kv]
        };
        let requests: Vec<_> = (0..count).map(request).collect();
        Self { page_size: [1, 16, 64][rng.in_range(0..3)], ..Self::new(heads, &requests) }
    }

    pub fn ragged(self) -> Self {
        Self { form: Form::Ragged, page_size: 1, ..self }
    }

    pub fn tokens(&self) -> usize {
        self.requests.iter().map(|request| request[0]).sum()
    }

    pub fn query_shape(&self) -> [usize; 3] {
        [self.tokens(), self.heads[0], self.dim]
    }

    pub fn page_counts(&self) -> impl Iterator<Item = usize> {
        self.requests.iter().map(|request| request[1].div_ceil(self.page_size))
    }

    /// With the problem's own size as its capacity.
    pub fn spec(&self) -> AttentionSpec {
        let widest = self.page_counts().max().unwrap_or(0);
        let ids = if self.form == Form::Table { (widest + 1) * self.requests.len() } else { self.page_counts().sum() };
        let mut spec = AttentionSpec::new(self.dtype, self.heads[0], self.heads[1], self.dim)
            .page_size(self.page_size)
            .capacity(self.requests.len().max(1), self.tokens().max(1), ids)
            .causal(self.causal)
            .lse_base_2(self.base_2)
            .batch_invariant(self.invariant);
        spec = if self.form == Form::Ragged { spec.ragged() } else { spec };
        spec = self.window.map_or(spec, |keys| spec.window(keys));
        spec = self.soft_cap.map_or(spec, |cap| spec.soft_cap(cap));
        self.algorithm.map_or(spec, |algorithm| spec.algorithm(algorithm))
    }

    /// The shape of the buffer that holds a pool.
    pub fn pool_shape(&self, pages: usize) -> Vec<usize> {
        let (size, heads, dim) = (self.page_size, self.heads[1], self.dim);
        match self.layout {
            Layout::Nhd => vec![2, pages, size, heads, dim],
            Layout::Hnd => vec![2, pages, heads, size, dim],
            Layout::SharedRow => vec![pages, size, heads, 2, dim],
            Layout::Layers => vec![pages, 2, 2, size, heads, dim],
        }
    }

    /// Where in that buffer a head's key (side 0) or value (side 1) starts.
    pub fn pool_offset(&self, pages: usize, side: usize, page: usize, slot: usize, head: usize) -> usize {
        let index: &[usize] = match self.layout {
            Layout::Nhd => &[side, page, slot, head],
            Layout::Hnd => &[side, page, head, slot],
            Layout::SharedRow => &[page, slot, head, side],
            Layout::Layers => &[page, 1, side, slot, head],
        };
        self.pool_shape(pages).iter().zip(index).fold(0, |offset, (size, at)| offset * size + at) * self.dim
    }

    pub fn cache<'a>(&self, pool: View<'a>) -> wustite::Result<KvCache<'a>> {
        let side = |side: usize| match self.layout {
            Layout::Nhd => pool.select(0, side),
            Layout::Hnd => pool.select(0, side)?.permute(&[0, 2, 1, 3]),
            Layout::SharedRow => pool.select(3, side),
            Layout::Layers => pool.select(1, 1)?.select(1, side),
        };
        if self.form == Form::Ragged {
            return KvCache::ragged(side(0)?.select(1, 0)?, side(1)?.select(1, 0)?);
        }
        KvCache::paged(side(0)?, side(1)?)
    }

    /// The keys that query `index` of a request sees.
    pub fn visible(&self, [queries, keys]: [usize; 2], index: usize) -> std::ops::Range<usize> {
        let through_own = (keys + index + 1).saturating_sub(queries);
        self.window.map_or(0, |window| through_own.saturating_sub(window))..if self.causal { through_own } else { keys }
    }

    /// The least that a call must move, and its multiplications and additions.
    pub fn bytes_and_flops(&self) -> (usize, usize) {
        let keys: usize = self.requests.iter().map(|&request| request[1] - self.visible(request, 0).start).sum();
        let pairs = |&request: &[usize; 2]| (0..request[0]).map(move |index| self.visible(request, index).len());
        let pairs: usize = self.requests.iter().flat_map(pairs).sum();
        (4 * self.dim * (keys * self.heads[1] + self.tokens() * self.heads[0]), 4 * self.dim * self.heads[0] * pairs)
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dtype, heads: [query_heads, kv_heads], dim, requests, page_size, layout, form, .. } = self;
        write!(f, "{dtype} {query_heads}/{kv_heads}x{dim} {form:?} {layout:?} page {page_size}, ")?;
        write!(f, "{} requests from {:?}", requests.len(), &requests[..requests.len().min(3)])?;
        self.window.iter().try_for_each(|keys| write!(f, ", window {keys}"))?;
        self.soft_cap.iter().try_for_each(|cap| write!(f, ", cap {cap}"))?;
        let flags = [
            (!self.causal, "non-causal"),
            (self.sinks, "sinks"),
            (self.peak > 1.0, "peaked"),
            (self.invariant, "invariant"),
        ];
        flags.iter().filter(|flag| flag.0).try_for_each(|(_, name)| write!(f, ", {name}"))
    }
}
