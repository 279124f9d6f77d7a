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
    /// All the keys and then all the values, each packed at its own size.
    Apart,
    /// Each value is the start of its key.
    Latent,
}

/// The scales of an FP8 cache.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fp8 {
    Unscaled,
    Tensor,
    Heads,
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
    pub value_dim: Option<usize>,
    pub latent: bool,
    pub fp8: Option<Fp8>,
    /// For each query token.
    pub parents: Option<Vec<i32>>,
    pub scale: Option<f32>,
    /// Each one's query length and KV length.
    pub requests: Vec<[usize; 2]>,
    pub page_size: usize,
    pub layout: Layout,
    pub form: Form,
    pub causal: bool,
    pub window: Option<usize>,
    pub soft_cap: Option<f32>,
    pub sinks: bool,
    /// Whether the output is gated. Each query is its own gate, so values must have its size.
    pub gated: bool,
    pub base_2: bool,
    pub invariant: bool,
    /// The deviation of the queries: large for sharply peaked scores.
    pub peak: f32,
    pub algorithm: Option<AttentionAlgorithm>,
    pub stages: Option<u32>,
}

impl Problem {
    pub fn new(heads: [usize; 2], requests: &[[usize; 2]]) -> Self {
        Self {
            dtype: DType::BF16,
            heads,
            dim: HEAD_DIM,
            value_dim: None,
            latent: false,
            fp8: None,
            parents: None,
            scale: None,
            requests: requests.to_vec(),
            page_size: PAGE_SIZE,
            layout: Layout::Nhd,
            form: Form::Csr,
            causal: true,
            window: None,
            soft_cap: None,
            sinks: false,
            gated: false,
            base_2: false,
            invariant: false,
            peak: 1.0,
            algorithm: None,
            stages: None,
        }
    }

    pub fn of_row(row: &AttentionRow) -> Self {
        let requests: Vec<_> = row.requests.iter().flat_map(|&[count, q, kv]| vec![[q, kv]; count]).collect();
        let layout = if row.layout.as_deref() == Some("HND") { Layout::Hnd } else { Layout::Nhd };
        let (dim, fp8) = (row.dim.unwrap_or(HEAD_DIM), row.fp8.then_some(Fp8::Tensor));
        let paged = Self { layout, dim, fp8, ..Self::new(row.heads, &requests) };
        let paged = row.latent.into_iter().fold(paged, |paged, value_dim| paged.latent(dim, value_dim));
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

    pub fn latent(self, dim: usize, value_dim: usize) -> Self {
        Self { dim, value_dim: Some(value_dim), latent: true, layout: Layout::Latent, ..self }
    }

    pub fn cache_dtype(&self) -> DType {
        if self.fp8.is_some() { DType::F8E4M3 } else { self.dtype }
    }

    /// Of a key, and of a value.
    pub fn sizes(&self) -> [usize; 2] {
        [self.dim, self.value_dim.unwrap_or(self.dim)]
    }

    /// Whether Hopper has a `Warpgroups` kernel for it.
    pub fn has_warpgroups(&self) -> bool {
        let sizes = self.sizes();
        let is_plain = [[64; 2], [128; 2], [256; 2]].contains(&sizes);
        !self.invariant || !self.latent && (is_plain || self.fp8.is_some() && sizes[0].max(sizes[1]) <= 256)
    }

    pub fn out_shape(&self) -> [usize; 3] {
        [self.tokens(), self.heads[0], self.sizes()[1]]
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
            .cache_dtype(self.cache_dtype())
            .value_dim(self.sizes()[1])
            .trees(self.parents.is_some())
            .output_gate(self.gated)
            .causal(self.causal)
            .lse_base_2(self.base_2)
            .batch_invariant(self.invariant);
        spec = if self.form == Form::Ragged { spec.ragged() } else { spec };
        spec = if self.latent { spec.latent(self.sizes()[1]) } else { spec };
        spec = self.scale.map_or(spec, |scale| spec.scale(scale));
        spec = self.stages.map_or(spec, |stages| spec.stages(stages));
        spec = self.window.map_or(spec, |keys| spec.window(keys));
        spec = self.soft_cap.map_or(spec, |cap| spec.soft_cap(cap));
        self.algorithm.map_or(spec, |algorithm| spec.algorithm(algorithm))
    }

    /// The shape of the buffer that holds a pool.
    pub fn pool_shape(&self, pages: usize) -> Vec<usize> {
        let (size, heads, [key_size, value_size]) = (self.page_size, self.heads[1], self.sizes());
        let dim = key_size.max(value_size);
        match self.layout {
            Layout::Nhd => vec![2, pages, size, heads, dim],
            Layout::Hnd => vec![2, pages, heads, size, dim],
            Layout::SharedRow => vec![pages, size, heads, 2, dim],
            Layout::Layers => vec![pages, 2, 2, size, heads, dim],
            Layout::Apart => vec![pages * size * heads * (key_size + value_size)],
            Layout::Latent => vec![pages, size, heads, dim],
        }
    }

    /// Where in that buffer a head's key (side 0) or value (side 1) starts.
    pub fn pool_offset(&self, pages: usize, side: usize, page: usize, slot: usize, head: usize) -> usize {
        let (shape, row) = (self.pool_shape(pages), (page * self.page_size + slot) * self.heads[1] + head);
        let index: &[usize] = match self.layout {
            Layout::Apart => {
                return side * pages * self.page_size * self.heads[1] * self.dim + row * self.sizes()[side];
            }
            Layout::Latent => &[page, slot, head],
            Layout::Nhd => &[side, page, slot, head],
            Layout::Hnd => &[side, page, head, slot],
            Layout::SharedRow => &[page, slot, head, side],
            Layout::Layers => &[page, 1, side, slot, head],
        };
        shape.iter().zip(index).fold(0, |offset, (size, at)| offset * size + at) * shape[shape.len() - 1]
    }

    pub fn cache<'a>(&self, pool: View<'a>) -> wustite::Result<KvCache<'a>> {
        let (sizes, page) = (self.sizes(), self.page_size * self.heads[1]);
        let rows = |side: usize| match self.layout {
            Layout::Nhd => pool.select(0, side),
            Layout::Hnd => pool.select(0, side)?.permute(&[0, 2, 1, 3]),
            Layout::SharedRow => pool.select(3, side),
            Layout::Layers => pool.select(1, 1)?.select(1, side),
            Layout::Apart => {
                let pages = pool.len() / (page * (sizes[0] + sizes[1]));
                let start = self.pool_offset(pages, side, 0, 0, 0);
                let own = pool.narrow(0, start..start + pages * page * sizes[side])?;
                own.reshape(&[pages, self.page_size, self.heads[1], sizes[side]])
            }
            Layout::Latent => Ok(pool),
        };
        let side = |side: usize| rows(side)?.narrow(3, 0..sizes[side]);
        if self.form == Form::Ragged {
            return KvCache::ragged(side(0)?.select(1, 0)?, side(1)?.select(1, 0)?);
        }
        KvCache::paged(side(0)?, side(1)?)
    }

    /// The keys that query `index` of request number `request` sees, in a tree too.
    pub fn seen(&self, request: usize, index: usize) -> Vec<usize> {
        let lengths @ [queries, keys] = self.requests[request];
        let Some(parents) = &self.parents else { return self.visible(lengths, index).collect() };
        let parents = &parents[self.requests[..request].iter().map(|earlier| earlier[0]).sum()..];
        let path = std::iter::successors(Some(index), |&node| usize::try_from(parents[node]).ok());
        let latest_first = path.map(|node| keys - queries + node).chain((0..keys - queries).rev());
        latest_first.take(self.window.unwrap_or(usize::MAX)).collect()
    }

    /// The keys that query `index` of a request sees, in a chain.
    pub fn visible(&self, [queries, keys]: [usize; 2], index: usize) -> std::ops::Range<usize> {
        let through_own = (keys + index + 1).saturating_sub(queries);
        self.window.map_or(0, |window| through_own.saturating_sub(window))..if self.causal { through_own } else { keys }
    }

    /// The least that a call must move, and its multiplications and additions.
    pub fn bytes_and_flops(&self) -> (usize, usize) {
        let keys: usize = self.requests.iter().map(|&request| request[1] - self.visible(request, 0).start).sum();
        let pairs = |&request: &[usize; 2]| (0..request[0]).map(move |index| self.visible(request, index).len());
        let pairs: usize = self.requests.iter().flat_map(pairs).sum();
        let both = self.dim + self.sizes()[1];
        let cached = keys * self.heads[1] * if self.latent { self.dim } else { both } * self.cache_dtype().size();
        (cached + 2 * both * self.tokens() * self.heads[0], 2 * both * self.heads[0] * pairs)
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dtype, heads: [query_heads, kv_heads], dim, requests, page_size, layout, form, .. } = self;
        write!(f, "{dtype} {query_heads}/{kv_heads}x{dim} {form:?} {layout:?} page {page_size}, ")?;
        write!(f, "{} requests from {:?}", requests.len(), &requests[..requests.len().min(3)])?;
        self.value_dim.iter().try_for_each(|size| write!(f, ", values of {size}"))?;
        self.fp8.iter().try_for_each(|scales| write!(f, ", FP8 {scales:?}"))?;
        self.stages.iter().try_for_each(|stages| write!(f, ", {stages} stages"))?;
        self.window.iter().try_for_each(|keys| write!(f, ", window {keys}"))?;
        self.soft_cap.iter().try_for_each(|cap| write!(f, ", cap {cap}"))?;
        let flags = [
            (!self.causal, "non-causal"),
            (self.sinks, "sinks"),
            (self.parents.is_some(), "trees"),
            (self.gated, "gated"),
            (self.peak > 1.0, "peaked"),
            (self.invariant, "invariant"),
        ];
        flags.iter().filter(|flag| flag.0).try_for_each(|(_, name)| write!(f, ", {name}"))
    }
}
