//! The attention benchmarks.

use std::time::Instant;

use wustite::AttentionAlgorithm;

use super::accuracy::sweep_problems;
use super::fixture::Fixture;
use super::problem::{Fp8, Problem};
use super::table::Pages;
use crate::families::runtime::Foreign;
use crate::harness::{Bench, Lab, Measurement, Result, Workloads, copies_for, median};

fn bench(suite: &str, name: String, problem: Problem) -> Bench {
    Bench::new(suite, name, move |lab| time(lab, &problem))
}

pub fn benches(workloads: &Workloads) -> Vec<Bench> {
    let rows = workloads.attention.iter().map(|row| bench(&row.suite, row.name.clone(), Problem::of_row(row)));
    let others =
        [range_benches(workloads), prefill_variants(workloads), general_benches(workloads), invariant_benches()];
    rows.chain(others.into_iter().flatten()).collect()
}

/// Batch-invariant mode beside the default, on the steps that a served model takes. A decode also runs on `Warps`.
fn invariant_benches() -> Vec<Bench> {
    let decodes = |count: usize, keys: usize| (0..count).map(|index| [1, keys + index * 37 % 128]).collect::<Vec<_>>();
    let steps = [
        ("b1-1200", decodes(1, 1200)),
        ("b7-1200", decodes(7, 1200)),
        ("b32-1200", decodes(32, 1200)),
        ("b128-1200", decodes(128, 1200)),
        ("b1-32k", decodes(1, 32_000)),
        ("2x1k", vec![[1024, 1024]; 2]),
        ("1x16k", vec![[16_384, 16_384]]),
        ("1k+31decodes", [vec![[1024, 1024]], decodes(31, 1200)].concat()),
    ];
    let mut benches = Vec::new();
    for (heads, dim) in [([32, 8], 128), ([16, 2], 256)] {
        for (step, requests) in &steps {
            let default = Problem { dim, ..Problem::new(heads, requests) };
            let invariant = Problem { invariant: true, ..default.clone() };
            let warps = Problem { algorithm: Some(AttentionAlgorithm::Warps), ..invariant.clone() };
            let warps = (default.tokens() == requests.len()).then_some(("invariant-warps", warps));
            for (mode, problem) in [("default", default), ("invariant", invariant)].into_iter().chain(warps) {
                benches.push(bench("invariant-attention", format!("{step}-d{dim}-{mode}"), problem));
            }
        }
    }
    benches
}

/// What the general kernels cost beside the plain ones, and the choices in them that only a timing can settle.
fn general_benches(workloads: &Workloads) -> Vec<Bench> {
    let mut benches = Vec::new();
    for row in &workloads.attention {
        let problem = Problem::of_row(row);
        let mut add = |suite, name: &str, problem| benches.push(bench(suite, format!("{}-{name}", row.name), problem));
        let chains = problem.requests.iter().flat_map(|request| -1..request[0] as i32 - 1).collect();
        match (row.suite.as_str(), row.name.as_str()) {
            ("prefill" | "mixed", _) | ("decode", "b64-4k") => {
                add("general", "fp8", Problem { fp8: Some(Fp8::Tensor), ..problem.clone() });
                add("general", "trees", Problem { parents: Some(chains), ..problem.clone() });
                add("general", "head-192:128", Problem { dim: 192, value_dim: Some(128), ..problem });
            }
            ("mla", _) | ("fp8-kv", "b1-8k" | "b64-4k" | "d256-b64-4k") => {
                let warps = Problem { algorithm: Some(AttentionAlgorithm::Warps), ..problem.clone() };
                (2..=4)
                    .for_each(|n| add("tuning", &format!("stages-{n}"), Problem { stages: Some(n), ..warps.clone() }));
                add("tuning", "warpgroups", Problem { algorithm: Some(AttentionAlgorithm::Warpgroups), ..problem });
            }
            _ => {}
        }
    }
    benches
}

/// Each row of `prefill` as it is, with sharp scores, and over an FP8 cache.
fn prefill_variants(workloads: &Workloads) -> Vec<Bench> {
    let mut benches = Vec::new();
    for row in workloads.attention.iter().filter(|row| row.suite == "prefill") {
        let problem = Problem::of_row(row);
        let variants = [
            ("as-is", problem.clone()),
            ("deviation-12", Problem { peak: 12.0, ..problem.clone() }),
            ("fp8-cache", Problem { fp8: Some(Fp8::Tensor), ..problem }),
        ];
        benches
            .extend(variants.map(|(name, problem)| bench("prefill-variants", format!("{}-{name}", row.name), problem)));
    }
    benches
}

/// Variants of some rows, equal prompts and seeded random batches, to show that the speed holds where the peers were not timed.
pub fn range_benches(workloads: &Workloads) -> Vec<Bench> {
    let (rows, mut benches) = (workloads.attention.iter().filter(|row| !row.fp8), Vec::new());
    for row in rows.filter(|row| ["b1-8k", "b64-4k", "skewed", "4x4k", "chunk+63decodes"].contains(&row.name.as_str()))
    {
        let problem = Problem::of_row(row);
        let variants = [
            ("as-is", problem.clone()),
            ("head-64", Problem { dim: 64, ..problem.clone() }),
            ("head-256", Problem { dim: 256, ..problem.clone() }),
            ("page-1", Problem { page_size: 1, ..problem.clone() }),
            ("window-1k", Problem { window: Some(1024), ..problem.clone() }),
            ("invariant", Problem { invariant: true, ..problem }),
        ];
        benches.extend(variants.map(|(name, problem)| bench("variants", format!("{}-{name}", row.name), problem)));
    }
    let prompts = [[8, 512], [8, 1024], [4, 2048], [8, 2048]];
    for ([count, length], heads) in prompts.into_iter().flat_map(|size| [[32, 8], [16, 8], [12, 2]].map(|h| (size, h)))
    {
        let name = format!("{count}x{length}-h{}:{}", heads[0], heads[1]);
        benches.push(bench("prompts", name, Problem::new(heads, &vec![[length, length]; count])));
    }
    benches.extend(sweep_problems().into_iter().enumerate().map(|(index, problem)| {
        let Problem { heads: [query_heads, kv_heads], page_size, .. } = problem;
        let (requests, tokens) = (problem.requests.len(), problem.tokens());
        bench("sweep", format!("{index:02}-h{query_heads}:{kv_heads}-b{requests}-q{tokens}-p{page_size}"), problem)
    }));
    benches
}

fn time(lab: &mut Lab, problem: &Problem) -> Result<Measurement> {
    let ((bytes, flops), pages) = (problem.bytes_and_flops(), Pages::deal(problem, &mut lab.rng, 0));
    let copies = copies_for(bytes);
    let pools = lab.noises(copies, problem.cache_dtype(), &problem.pool_shape(pages.pool))?;
    let scale = lab.vector(&[1f32])?;
    let caches = pools.iter().map(|pool| match problem.fp8 {
        Some(_) => problem.cache(pool.view())?.scales(scale.view(), scale.view()),
        None => problem.cache(pool.view()),
    });
    let caches = caches.collect::<wustite::Result<Vec<_>>>()?;
    let queries = lab.noise(problem.dtype, &problem.query_shape(), problem.peak)?;
    let (mut out, table) = (lab.noise(problem.dtype, &problem.out_shape(), 1.0)?, pages.table(problem).upload(lab)?);
    let mut attention = problem.spec().plan(&lab.device)?;
    let plan_us = lab.time(8, |s, _| attention.update(s, table.batch()?))?.us();
    let measurement = lab.time(copies, |s, copy| attention.run(s, queries.view(), &caches[copy], out.view_mut()))?;
    Ok(Measurement { plan_us: Some(plan_us), ..measurement.of(attention, bytes, flops) })
}

/// The device's time to plan each of several steps of 256 requests.
pub fn planning_us(lab: &mut Lab) -> Result<Vec<(&'static str, f64)>> {
    let skewed: Vec<_> = (0..256).map(|index| [1, 100 + 32_768 / (1 + index * 77 % 256)]).collect();
    let random: Vec<_> = (0..256).map(|_| [1, lab.rng.in_range(1..8000)]).collect();
    let problems = [
        ("even", Problem::new([32, 8], &[[1, 512]; 256])),
        ("random", Problem::new([8, 1], &random)),
        ("skewed", Problem::new([32, 8], &skewed)),
        ("skewed, 16 KV heads", Problem::new([16, 16], &skewed)),
        ("skewed, page size 1", Problem { page_size: 1, ..Problem::new([32, 8], &skewed) }),
        ("skewed, with a prompt", Problem::new([32, 8], &[&[[2000, 4000]], &skewed[1..]].concat())),
    ];
    problems.into_iter().map(|(name, problem)| Ok((name, time(lab, &problem)?.plan_us.unwrap_or(f64::NAN)))).collect()
}

/// The host's median time for one eager run with each algorithm, and then for a bare launch, over nine bursts.
pub fn host_us(lab: &mut Lab) -> Result<[f64; 3]> {
    const BURST: u32 = 100;
    let (foreign, mut bare) = (Foreign::new(&lab.device)?, Vec::new());
    let mut time = |algorithm| {
        let problem = Problem { algorithm: Some(algorithm), ..Problem::new([32, 8], &[[1, 64]; 4]) };
        let fixture = Fixture::new(lab, problem.clone())?;
        let (mut attention, mut outputs) = (problem.spec().plan(&lab.device)?, fixture.outputs(lab)?);
        let (table, cache) = (fixture.pages.table(&problem).upload(lab)?, problem.cache(fixture.pool.view())?);
        let (queries, out) = (fixture.queries.view(), outputs.out.view_mut());
        let burst = |_| {
            let each = lab.stream.scope(|s| {
                attention.update(s, table.batch()?)?;
                let started = Instant::now();
                (0..BURST).try_for_each(|_| attention.run(s, queries, &cache, out))?;
                Ok(started.elapsed() / BURST)
            })?;
            bare.push(foreign.bare_launch_time(BURST)?.as_secs_f64() * 1e6);
            Ok(each.as_secs_f64() * 1e6)
        };
        anyhow::Ok(median(&(0..9).map(burst).collect::<Result<Vec<_>>>()?))
    };
    Ok([time(AttentionAlgorithm::Warps)?, time(AttentionAlgorithm::Warpgroups)?, median(&bare)])
}
