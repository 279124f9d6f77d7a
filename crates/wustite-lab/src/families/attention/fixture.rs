//! A problem with its data, and the f64 oracle.

use std::borrow::Cow;
use std::f64::consts::LOG2_E;

use rayon::prelude::*;
use wustite::{Attention, AttentionAlgorithm, AttentionOptions, Batch, DType, KernelSet, KvCache, Scope};

use super::problem::{Fp8, Problem};
use super::table::Pages;
use crate::harness::accuracy::{LSE, dot};
use crate::harness::{Input, Lab, Output, Result, ensure, round_to};

/// Larger arrays repeat one block of noise, with no NaN in their unused slots.
const MOST_DISTINCT: usize = 1 << 23;
/// The length of the block that [`Lab::noise`] repeats.
const PERIOD: usize = 131_071;
/// The oracle's multiply-adds for one case. Past that, it checks a sample of the rows.
const ORACLE_BUDGET: usize = 1 << 27;

pub struct Fixture {
    pub problem: Problem,
    pub pages: Pages,
    /// The `values` of each may be only the block that it repeats.
    pub queries: Input,
    pub pool: Input,
    pub sinks: Input,
    /// Of the keys and of the values: 1 unless the problem has scales.
    pub scales: [Input; 2],
}

pub struct Outputs {
    pub out: Output,
    pub lse: Output,
}

fn repeating(lab: &mut Lab, dtype: DType, shape: &[usize], scale: f32) -> Result<Input> {
    // The same numbers as the block that is drawn next.
    let values = lab.rng.clone().normals(PERIOD, scale).into_iter().map(|value| round_to(dtype, value)).collect();
    Ok(Input { tensor: lab.noise(dtype, shape, scale)?, values })
}

impl Fixture {
    /// Page 0 belongs to nobody, and every slot that no query sees holds NaN.
    pub fn new(lab: &mut Lab, problem: Problem) -> Result<Self> {
        let pages = Pages::deal(&problem, &mut lab.rng, 1);
        Self::with_pages(lab, problem, pages)
    }

    pub fn with_pages(lab: &mut Lab, problem: Problem, pages: Pages) -> Result<Self> {
        let (query_shape, pool_shape) = (problem.query_shape(), problem.pool_shape(pages.pool));
        let large = |shape: &[usize]| problem.dtype == DType::BF16 && shape.iter().product::<usize>() > MOST_DISTINCT;
        let queries = if large(&query_shape) {
            repeating(lab, problem.dtype, &query_shape, problem.peak)?
        } else {
            lab.normal(problem.dtype, &query_shape, problem.peak)?
        };
        let scale_count = match problem.fp8 {
            None | Some(Fp8::Unscaled) => 0,
            Some(Fp8::Tensor) => 1,
            Some(Fp8::Heads) => problem.heads[1],
        };
        let deviation = if scale_count == 0 { 1.0 } else { 64.0 };
        let pool = if large(&pool_shape) {
            repeating(lab, problem.cache_dtype(), &pool_shape, deviation)?
        } else {
            let noise = lab.rng.normals(pool_shape.iter().product(), deviation);
            let mut values = vec![f32::NAN; noise.len()];
            for (index, &request) in problem.requests.iter().enumerate() {
                for key in problem.visible(request, 0).start..request[1] {
                    for (side, head) in (0..2 * problem.heads[1]).map(|at| (at % 2, at / 2)) {
                        let (start, size) = (offset(&problem, &pages, index, side, key, head), problem.sizes()[side]);
                        values[start..][..size].copy_from_slice(&noise[start..][..size]);
                    }
                }
            }
            lab.input(problem.cache_dtype(), &pool_shape, values)?
        };
        let sinks = lab.normal(DType::F32, &[problem.heads[0]], 3.0)?;
        let [key_scales, value_scales] = [(); 2].map(|()| {
            let scales: Vec<_> =
                (0..scale_count).map(|_| lab.rng.in_range(50..200) as f32 / (100.0 * deviation)).collect();
            lab.input(DType::F32, &[scale_count.max(1)], if scale_count == 0 { vec![1.0] } else { scales })
        });
        Ok(Self { problem, pages, queries, pool, sinks, scales: [key_scales?, value_scales?] })
    }

    /// Changes each key (side 0) and value (side 1) of request 0, given its side and its index.
    pub fn edit(&mut self, lab: &Lab, change: impl Fn(usize, usize, &mut [f32])) -> Result<()> {
        let (problem, len) = (&self.problem, self.pool.view().len());
        let mut values: Vec<_> = self.pool.values.iter().copied().cycle().take(len).collect();
        for key in 0..self.pages.of_request[0].len() * problem.page_size {
            for (side, head) in (0..2 * problem.heads[1]).map(|at| (at % 2, at / 2)) {
                change(
                    side,
                    key,
                    &mut values[offset(problem, &self.pages, 0, side, key, head)..][..problem.sizes()[side]],
                );
            }
        }
        self.pool = lab.input(problem.cache_dtype(), self.pool.tensor.shape(), values)?;
        Ok(())
    }

    /// The same numbers in other pages, for a problem that differs only in how its keys are kept.
    pub fn moved(&self, lab: &mut Lab, problem: Problem) -> Result<Self> {
        let pages = Pages::deal(&problem, &mut lab.rng, 1);
        let shape = problem.pool_shape(pages.pool);
        let (old, mut values) = (&self.pool.values, vec![f32::NAN; shape.iter().product()]);
        for (index, request) in problem.requests.iter().enumerate() {
            for (key, at) in (0..request[1]).flat_map(|key| (0..2 * problem.heads[1]).map(move |at| (key, at))) {
                let (side, head) = (at % 2, at / 2);
                let from = offset(&self.problem, &self.pages, index, side, key, head);
                let row = &mut values[offset(&problem, &pages, index, side, key, head)..][..problem.sizes()[side]];
                (from..).zip(row).for_each(|(from, value)| *value = old[from % old.len()]);
            }
        }
        let copy = |input: &Input| {
            let values = input.values.iter().copied().cycle().take(input.view().len()).collect();
            lab.input(input.tensor.dtype(), input.tensor.shape(), values)
        };
        Ok(Self {
            queries: copy(&self.queries)?,
            pool: lab.input(problem.cache_dtype(), &shape, values)?,
            sinks: copy(&self.sinks)?,
            scales: [copy(&self.scales[0])?, copy(&self.scales[1])?],
            problem,
            pages,
        })
    }

    pub fn outputs(&self, lab: &mut Lab) -> Result<Outputs> {
        let shape = &[self.queries.tensor.shape()[0], self.problem.heads[0], self.problem.sizes()[1]];
        Ok(Outputs { out: lab.output(self.problem.dtype, shape)?, lse: lab.output(DType::F32, &shape[..2])? })
    }

    fn cache(&self) -> wustite::Result<KvCache<'_>> {
        let (cache, [keys, values]) = (self.problem.cache(self.pool.view())?, &self.scales);
        if self.problem.fp8.is_some_and(|fp8| fp8 != Fp8::Unscaled) {
            cache.scales(keys.view(), values.view())
        } else {
            Ok(cache)
        }
    }

    /// Poisons the outputs, plans the step and runs it.
    pub fn step(
        &self,
        scope: &mut Scope<'_>,
        attention: &mut Attention,
        batch: Batch<'_>,
        outputs: &mut Outputs,
    ) -> wustite::Result<()> {
        let (out, lse) = (outputs.out.fresh(scope)?, outputs.lse.fresh(scope)?);
        let options = AttentionOptions::new().lse(lse);
        let options = if self.problem.sinks { options.sinks(self.sinks.view()) } else { options };
        let options = if self.problem.gated { options.gate(self.queries.view()) } else { options };
        attention.update(scope, batch)?;
        attention.run_with(scope, self.queries.view(), &self.cache()?, out, options)
    }

    /// Runs it once, from metadata on the device.
    pub fn solve(&self, lab: &mut Lab) -> Result<Outputs> {
        let (mut attention, mut outputs) = (self.problem.spec().plan(&lab.device)?, self.outputs(lab)?);
        let table = self.pages.table(&self.problem).upload(lab)?;
        lab.run(|s| self.step(s, &mut attention, table.batch()?, &mut outputs))?;
        Ok(outputs)
    }

    /// Calls `body` with the problem set to each algorithm that the device has.
    pub fn for_each_algorithm(
        &mut self,
        lab: &mut Lab,
        mut body: impl FnMut(&mut Lab, &mut Self) -> Result<()>,
    ) -> Result<()> {
        let both = [Some(AttentionAlgorithm::Warps), Some(AttentionAlgorithm::Warpgroups)];
        let has_both = lab.device.info().kernel_set == Some(KernelSet::Hopper) && self.problem.has_warpgroups();
        for &algorithm in if has_both { &both[..] } else { &[None] } {
            self.problem.algorithm = algorithm;
            let name = algorithm.map_or(self.problem.to_string(), |algorithm| format!("{}, {algorithm}", self.problem));
            lab.case(name, |lab| body(lab, self))?;
        }
        Ok(())
    }

    /// Checks every algorithm against the oracle.
    pub fn verify(&mut self, lab: &mut Lab) -> Result<()> {
        let expected = self.expected(lab);
        self.for_each_algorithm(lab, |lab, fixture| expected.check(&fixture.solve(lab)?, lab))
    }

    /// The oracle's results for every row, or for a sample that includes the first and the last.
    pub fn expected(&self, lab: &mut Lab) -> Expected {
        let ([_, heads, dim], requests) = (self.problem.out_shape(), &self.problem.requests);
        let each = |(request, &[queries, _]): (usize, &[usize; 2])| (0..queries).map(move |index| (request, index));
        let tokens: Vec<_> = requests.iter().enumerate().flat_map(each).collect();
        let (total, work) = (tokens.len() * heads, self.problem.bytes_and_flops().1 / 2);
        let rows: Vec<_> = if work <= ORACLE_BUDGET {
            (0..total).collect()
        } else {
            (0..total * ORACLE_BUDGET / work).map(|_| lab.rng.in_range(0..total)).chain([0, total - 1]).collect()
        };
        let results = rows.par_iter().map(|&row| self.oracle(row, tokens[row / heads], row % heads));
        let (out, lse): (Vec<_>, _) = results.unzip();
        Expected { rows, out: out.concat(), lse, dim, len: total * dim }
    }

    /// The output and the log-sum-exp of one head of query `index` of a request.
    fn oracle(&self, row: usize, (request, index): (usize, usize), head: usize) -> (Vec<f64>, f64) {
        let problem = &self.problem;
        let kv_head = head / (problem.heads[0] / problem.heads[1]);
        let cached = |side: usize, key| {
            run_of(&self.pool, offset(problem, &self.pages, request, side, key, kv_head), problem.sizes()[side])
        };
        let [key_scale, value_scale] =
            self.scales.each_ref().map(|scales| f64::from(scales.values[kv_head % scales.values.len()]));
        let scale = key_scale * problem.scale.map_or((problem.dim as f64).sqrt().recip(), f64::from);
        let query: Vec<f64> = run_of(&self.queries, row * problem.dim, problem.dim).iter().map(|&q| q.into()).collect();
        let keys = problem.seen(request, index);
        let logit = |key| {
            let plain = dot(&query, &cached(0, key)) * scale;
            problem.soft_cap.map_or(plain, |cap| f64::from(cap) * (plain / f64::from(cap)).tanh())
        };
        let sink = problem.sinks.then(|| f64::from(self.sinks.values[head]));
        let logits: Vec<_> = keys.iter().copied().map(logit).chain(sink).collect();
        let top = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let lse = top + logits.iter().map(|logit| (logit - top).exp()).sum::<f64>().ln();
        let mut out = vec![0.0; problem.sizes()[1]];
        for (key, logit) in keys.into_iter().zip(logits) {
            let weight = (logit - lse).exp() * value_scale;
            out.iter_mut().zip(&*cached(1, key)).for_each(|(sum, &value)| *sum += weight * f64::from(value));
        }
        if problem.gated {
            out.iter_mut().zip(&query).for_each(|(out, gate)| *out /= 1.0 + (-gate).exp());
        }
        (out, if problem.base_2 { lse * LOG2_E } else { lse })
    }
}

/// Elements of a tensor whose values may repeat.
fn run_of(input: &Input, start: usize, size: usize) -> Cow<'_, [f32]> {
    let rest = &input.values[start % input.values.len()..];
    rest.get(..size).map_or_else(|| rest.iter().chain(&input.values).take(size).copied().collect(), Cow::Borrowed)
}

fn offset(problem: &Problem, pages: &Pages, request: usize, side: usize, key: usize, head: usize) -> usize {
    let page = pages.of_request[request][key / problem.page_size] as usize;
    problem.pool_offset(pages.pool, side, page, key % problem.page_size, head)
}

pub struct Expected {
    rows: Vec<usize>,
    out: Vec<f64>,
    lse: Vec<f64>,
    dim: usize,
    /// Elements in all the rows, sampled or not.
    len: usize,
}

impl Expected {
    pub fn check(&self, outputs: &Outputs, lab: &mut Lab) -> Result<()> {
        let (out, lse) = (outputs.out.values()?, outputs.lse.values()?);
        let unwritten = out[..self.len].par_iter().position_first(|value| !value.is_finite());
        ensure!(unwritten.is_none(), "row {:?} is not finite", unwritten.map(|at| at / self.dim));
        let sample: Vec<_> = self.rows.iter().flat_map(|row| &out[row * self.dim..][..self.dim]).copied().collect();
        lab.check_l2("out", &sample, &self.out, self.dim)?;
        lab.check_absolute("lse", &self.rows.iter().map(|&row| lse[row]).collect::<Vec<_>>(), &self.lse, LSE)
    }
}
