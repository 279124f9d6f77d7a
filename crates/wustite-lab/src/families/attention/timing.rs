//! The attention benchmarks.

use wustite::AttentionAlgorithm;

use super::accuracy::sweep_problems;
use super::problem::Problem;
use super::table::Pages;
use crate::harness::{Bench, Lab, Measurement, Result, Workloads, copies_for};

pub fn benches(workloads: &Workloads) -> Vec<Bench> {
    let bench = |suite: &str, name: String, problem: Problem| Bench::new(suite, name, move |lab| time(lab, &problem));
    let rows = workloads.attention.iter();
    let mut benches: Vec<_> =
        rows.clone().map(|row| bench(&row.suite, row.name.clone(), Problem::of_row(row))).collect();
    // Beyond the peers' rows, to show that the speed holds.
    for row in rows.filter(|row| ["b1-8k", "b64-4k", "skewed", "4x4k", "chunk+63decodes"].contains(&row.name.as_str()))
    {
        let problem = Problem::of_row(row);
        let variants = [
            ("head-64", Problem { dim: 64, ..problem.clone() }),
            ("head-256", Problem { dim: 256, ..problem.clone() }),
            ("page-1", Problem { page_size: 1, ..problem.clone() }),
            ("window-1k", Problem { window: Some(1024), ..problem.clone() }),
            ("invariant", Problem { invariant: true, ..problem }),
        ];
        benches.extend(variants.map(|(name, problem)| bench("variants", format!("{}-{name}", row.name), problem)));
    }
    benches.extend(sweep_problems().into_iter().enumerate().map(|(index, problem)| {
        let Problem { heads: [query_heads, kv_heads], page_size, .. } = problem;
        let (requests, tokens) = (problem.requests.len(), problem.tokens());
        bench("sweep", format!("{index}-h{query_heads}:{kv_heads}-b{requests}-q{tokens}-p{page_size}"), problem)
    }));
    benches
}

fn time(lab: &mut Lab, problem: &Problem) -> Result<Measurement> {
    let problem = &Problem {
        algorithm: match std::env::var("KNOB_ALGO").as_deref() {
            Ok("w") => Some(AttentionAlgorithm::Warps),
            Ok("g") => Some(AttentionAlgorithm::Warpgroups),
            _ => None,
        },
        ..problem.clone()
    };
    let ((bytes, flops), pages) = (problem.bytes_and_flops(), Pages::deal(problem, &mut lab.rng, 0));
    let copies = copies_for(bytes);
    let pools = lab.noises(copies, problem.dtype, &problem.pool_shape(pages.pool))?;
    let caches = pools.iter().map(|pool| problem.cache(pool.view())).collect::<wustite::Result<Vec<_>>>()?;
    let [queries, out] = [(); 2].map(|()| lab.noise(problem.dtype, &problem.query_shape(), 1.0));
    let (queries, mut out, table) = (queries?, out?, pages.table(problem).upload(lab)?);
    let mut attention = problem.spec().plan(&lab.device)?;
    let plan_us = lab.time(8, |s, _| attention.update(s, table.batch()?))?.us();
    let measurement = lab.time(copies, |s, copy| attention.run(s, queries.view(), &caches[copy], out.view_mut()))?;
    Ok(Measurement { plan_us: Some(plan_us), ..measurement.of(attention, bytes, flops) })
}
