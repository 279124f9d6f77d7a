//! Batch invariance: a query gives the same bits in whatever step it comes.
//!
//! A problem's requests are run once, and checked against the oracle. Parts of them then come again in other steps,
//! each under a plan of its own size.

use std::ops::Range;

use wustite::{AttentionAlgorithm, DType};

use super::fixture::{Fixture, Outputs};
use super::problem::{Form, Fp8, Layout, Problem};
use crate::harness::{Lab, Result, ensure};

/// Some of a request's queries, with the keys up to the last of them.
type Part = (usize, Range<usize>);

/// The bytes of each token's output and log-sum-exp.
type Tokens = Vec<[Vec<u8>; 2]>;

fn invariant(heads: [usize; 2], requests: &[[usize; 2]]) -> Problem {
    // Peaked, so that the softmax's references move, and those of neighbouring rows at different blocks.
    Problem { invariant: true, dim: 64, peak: 8.0, ..Problem::new(heads, requests) }
}

/// Each of these queries of a request as a decode.
fn decodes(request: usize, queries: impl IntoIterator<Item = usize>) -> Vec<Part> {
    queries.into_iter().map(|query| (request, query..query + 1)).collect()
}

fn by_token(outputs: &Outputs, problem: &Problem) -> Result<Tokens> {
    let ([tokens, heads, dim], out, lse) = (problem.out_shape(), outputs.out.bytes()?, outputs.lse.bytes()?);
    let each = out.chunks(heads * dim * problem.dtype.size()).zip(lse.chunks(heads * size_of::<f32>()));
    Ok(each.take(tokens).map(|(out, lse)| [out.to_vec(), lse.to_vec()]).collect())
}

/// Runs one step, and counts the tokens whose bits are not those in `whole`.
fn differing(lab: &mut Lab, fixture: &mut Fixture, whole: &Tokens, parts: &[Part]) -> Result<usize> {
    let (problem, pages) = (fixture.problem.clone(), fixture.pages.clone());
    let mut tokens = Vec::new();
    (fixture.problem.requests, fixture.pages.of_request) = (Vec::new(), Vec::new());
    for (request, range) in parts {
        let ([queries, keys], first) = (problem.requests[*request], problem.requests[..*request].iter().map(|r| r[0]));
        let (lengths, first) = ([range.len(), keys + range.end - queries], first.sum::<usize>());
        let mut own = pages.of_request[*request][..lengths[1].div_ceil(problem.page_size)].to_vec();
        if problem.form != Form::Ragged {
            // The pages that the window has passed are freed. Page 0 holds NaN.
            own[..problem.visible(lengths, 0).start / problem.page_size].fill(0);
        }
        fixture.problem.requests.push(lengths);
        fixture.pages.of_request.push(own);
        tokens.extend(first + range.start..first + range.end);
    }
    let (row, values) = (problem.heads[0] * problem.dim, &fixture.queries.values);
    let elements = tokens.iter().flat_map(|token| token * row..(token + 1) * row).map(|at| values[at % values.len()]);
    let queries = lab.input(problem.dtype, &fixture.problem.query_shape(), elements.collect())?;
    let queries = std::mem::replace(&mut fixture.queries, queries);
    let results = by_token(&fixture.solve(lab)?, &fixture.problem)?;
    (fixture.problem, fixture.pages, fixture.queries) = (problem, pages, queries);
    Ok(tokens.iter().zip(results).filter(|(token, result)| whole[**token] != *result).count())
}

/// With each algorithm, runs the problem and then each of the steps. Those come from `moved` if it is given.
fn compare(lab: &mut Lab, mut fixture: Fixture, mut moved: Option<Fixture>, steps: &[Vec<Part>]) -> Result<()> {
    let expected = fixture.expected(lab);
    fixture.for_each_algorithm(lab, |lab, fixture| {
        let outputs = fixture.solve(lab)?;
        expected.check(&outputs, lab)?;
        let (whole, algorithm) = (by_token(&outputs, &fixture.problem)?, fixture.problem.algorithm);
        let fixture = moved.as_mut().unwrap_or(fixture);
        // On Hopper, `Warpgroups` is what every capacity must choose by itself.
        fixture.problem.algorithm = algorithm.filter(|&algorithm| algorithm == AttentionAlgorithm::Warps);
        steps.iter().enumerate().try_for_each(|(index, parts)| {
            let count = differing(lab, fixture, &whole, parts)?;
            lab.check(&format!("tokens that differ in step {index}"), count as f64, 0.0)
        })
    })
}

fn compare_problem(lab: &mut Lab, problem: Problem, steps: &[Vec<Part>]) -> Result<()> {
    let fixture = Fixture::new(lab, problem)?;
    compare(lab, fixture, None, steps)
}

/// A chunk whose queries lie on both sides of a segment's end, and a short prompt. They come again as a lone decode, in
/// other chunks, and at other slots among decodes.
fn chunk_and_prompt(lab: &Lab) -> (Problem, Vec<Vec<Part>>) {
    let (heads, [chunk, keys], prompt) = lab.sized(([4, 1], [24, 524], 9), ([32, 8], [700, 4400], 1300));
    let cuts = vec![(0, 13..chunk), (1, 2..prompt), (0, 0..13), (1, 0..2)];
    let among = [decodes(1, (0..prompt).step_by(7)), decodes(0, [11, 12])].concat();
    (invariant(heads, &[[chunk, keys], [prompt, prompt]]), vec![decodes(0, [chunk - 1]), cuts, among])
}

/// The keys move too, to pages that TMA cannot load.
pub fn any_batch(lab: &mut Lab) -> Result<()> {
    let (problem, steps) = chunk_and_prompt(lab);
    let fixture = Fixture::new(lab, problem.clone())?;
    let moved = fixture.moved(lab, Problem { page_size: 7, layout: Layout::Hnd, form: Form::Table, ..problem })?;
    compare(lab, fixture, Some(moved), &steps)
}

/// Without the mode, the same comparison finds other bits.
pub fn varies_by_default(lab: &mut Lab) -> Result<()> {
    let (problem, steps) = chunk_and_prompt(lab);
    Fixture::new(lab, Problem { invariant: false, ..problem })?.for_each_algorithm(lab, |lab, fixture| {
        let whole = by_token(&fixture.solve(lab)?, &fixture.problem)?;
        let counts = steps.iter().map(|parts| differing(lab, fixture, &whole, parts));
        ensure!(counts.sum::<Result<usize>>()? > 0, "no bit differs, so the comparison shows nothing");
        Ok(())
    })
}

pub fn options(lab: &mut Lab) -> Result<()> {
    let (heads, [queries, keys], window) = lab.sized(([2, 1], [20, 520], 250), ([16, 2], [900, 5000], 1100));
    let base = invariant(heads, &[[queries, keys]]);
    let last = decodes(0, [queries - 1]);
    let steps = [[decodes(0, [0, 11, 12]), vec![(0, 5..queries)]].concat(), last.clone()];
    for problem in [
        Problem { window: Some(window), sinks: true, ..base.clone() },
        Problem { window: Some(3), base_2: true, ..base.clone() },
        Problem { soft_cap: Some(5.0), sinks: true, dtype: DType::F16, ..base.clone() },
    ] {
        compare_problem(lab, problem, &steps)?;
    }
    compare_problem(lab, Problem { causal: false, ..base.clone() }.ragged(), &[last])?;
    // The first query sees no key, and the last is padding.
    compare_problem(lab, invariant(heads, &[[3, 2], [1, 0]]), &[decodes(0, [0, 2])])?;

    // A prompt's rows multiply later values by a weight of zero, where a decode has none. The tensor cores must ignore
    // such a product even when they align a sum of tiny terms. The scores are mild, since F16 has no precision left for
    // the weight that a sharp one would give the large value.
    let mut fixture = Fixture::new(lab, Problem { dtype: DType::F16, peak: 1.0, ..invariant(heads, &[[9, 9]]) })?;
    let noise = lab.rng.normals(16 * 64, 1e-3);
    fixture.edit(lab, |side, key, row| match (side, key) {
        (1, 8) => row.fill(6e4),
        (1, _) => row.copy_from_slice(&noise[64 * key..][..64]),
        _ => {}
    })?;
    compare(lab, fixture, None, &[decodes(0, 0..8)])
}

/// Every kernel, with a whole tile that folds as it goes, and a split one.
pub fn shapes(lab: &mut Lab) -> Result<()> {
    let (heads, [queries, keys]) = lab.sized(([3, 1], [6, 260]), ([12, 2], [150, 1600]));
    let steps = [decodes(0, lab.sized(vec![queries - 1], vec![0, 85, 86, queries - 1]))];
    for &dtype in lab.dtypes() {
        let base = Problem { dtype, ..invariant(heads, &[[queries, keys]]) };
        let sized = |dim, fp8| Problem { dim, fp8, ..base.clone() };
        let floats = [64, 128, 256, 512].map(|dim| sized(dim, None));
        let codes = [128, 256, 512].map(|dim| sized(dim, Some(Fp8::Heads)));
        let latent = Problem { heads: [heads[0], 1], ..base.clone() }.latent(576, 512);
        let unequal = Problem { value_dim: Some(48), ..sized(80, None) };
        let gated = Problem { gated: true, ..sized(256, None) };
        for problem in floats.into_iter().chain(codes).chain([latent, unequal, gated]) {
            compare_problem(lab, problem, &steps)?;
        }
    }
    Ok(())
}

/// Whether the planner splits a tile follows the batch: here it decides each way, for few rows and for many.
pub fn splits(lab: &mut Lab) -> Result<()> {
    let workers = if lab.device.is_cpu() { 2 } else { 2 * lab.device.info().multiprocessors as usize };
    // Alone, a chunk over many keys is split, into more segments than are folded at once.
    let (heads, keys) = lab.sized(([4, 1], 4100), ([8, 2], 70_000));
    compare_problem(lab, invariant(heads, &[[6, keys]]), &[decodes(0, [0, 5])])?;
    // Among many, a decode is whole. Among fewer, some are split, and dealt in several rounds.
    let some = |count: usize| decodes(0, (0..count).map(|index| index % 8));
    let steps = [some(lab.sized(2, 5) * workers), some(workers / 2 + 1)];
    compare_problem(lab, invariant([4, 1], &[[8, lab.sized(262, 1200)]]), &steps)?;
    // Two heads' segments are described together.
    compare_problem(lab, invariant([4, 2], &[[9, 300]]), &[decodes(0, [8])])
}

/// Seeded batches at full size, cut at random.
pub fn sweep(lab: &mut Lab) -> Result<()> {
    for _ in 0..12 {
        let rng = &mut lab.rng;
        let mut problem = Problem { invariant: true, peak: 4.0, ..Problem::random(rng, 24, 12_000) };
        problem.requests.iter_mut().for_each(|[queries, keys]| *queries = (*queries + 2).min(*keys).min(600));
        problem.dim = [64, 128, 256][rng.in_range(0..3)];
        let mut part = || {
            let request = rng.in_range(0..problem.requests.len());
            let start = rng.in_range(0..problem.requests[request][0]);
            let extra = rng.in_range(0..problem.requests[request][0] - start) >> (4 * rng.in_range(0..4));
            (request, start..start + 1 + extra)
        };
        let steps = [1, 7, 32, 128].map(|count| (0..count).map(|_| part()).collect());
        compare_problem(lab, problem, &steps)?;
    }
    Ok(())
}
