//! The general kernels against the oracle: FP8 and latent caches, other head sizes, and all the options together.

use wustite::{AttentionAlgorithm, AttentionSpec, DType, Error, KvCache, RejectionKind};

use super::accuracy::verify;
use super::fixture::Fixture;
use super::problem::{Form, Fp8, Layout, Problem};
use super::trees::random_parents;
use crate::harness::accuracy::LSE;
use crate::harness::{Lab, Result, Rng, ensure, expect_invalid, expect_rejection};

/// A chunk, a decode that is split, and a request with no keys. The larger the heads, the fewer the keys.
fn batch(lab: &Lab, dim: usize) -> Problem {
    let keys = if dim > 256 { 140 } else { 270 };
    let large = [[700, 700], [1, 9000], [0, 5], [130, 4001], [1, 0], [3, 1025]];
    Problem { dim, ..lab.sized(Problem::new([4, 1], &[[5, 70], [1, keys], [1, 0]]), Problem::new([16, 4], &large)) }
}

fn in_every_type(lab: &mut Lab, problems: &[Problem]) -> Result<()> {
    let each = |&dtype| problems.iter().map(move |problem| Problem { dtype, ..problem.clone() });
    verify(lab, lab.dtypes().iter().flat_map(each))
}

pub fn fp8(lab: &mut Lab) -> Result<()> {
    let sizes = [(128, Fp8::Heads), (256, Fp8::Tensor), (512, Fp8::Unscaled)];
    in_every_type(lab, &sizes.map(|(dim, fp8)| Problem { fp8: Some(fp8), ..batch(lab, dim) }))
}

/// Enough rows for both warpgroups, with a scale for each of several heads, and enough keys to go round the rings.
pub fn fp8_prompts(lab: &mut Lab) -> Result<()> {
    let requests = lab.sized([[34, 420], [1, 20]], [[2100, 2100], [257, 9000]]);
    let prompts = Problem { dim: 64, fp8: Some(Fp8::Heads), ..Problem::new([6, 3], &requests) };
    verify(lab, [Problem { soft_cap: Some(5.0), peak: 4.0, ..prompts }])
}

/// Worked by hand: logits of 0 and 1 weigh values of 0 and 4.
pub fn fp8_example(lab: &mut Lab) -> Result<()> {
    for layout in [Layout::Nhd, Layout::Hnd, Layout::SharedRow, Layout::Layers] {
        let problem = Problem { layout, fp8: Some(Fp8::Tensor), scale: Some(1.0), ..Problem::new([2, 2], &[[1, 2]]) };
        let mut fixture = Fixture::new(lab, problem)?;
        fixture.queries =
            lab.input(DType::BF16, &[1, 2, 128], (0..256).map(|at| f32::from(at % 128 == 0)).collect())?;
        fixture.scales = [lab.input(DType::F32, &[1], vec![0.25])?, lab.input(DType::F32, &[1], vec![0.5])?];
        fixture.edit(lab, |side, key, row| {
            row.fill(if (side, key) == (1, 1) { 8.0 } else { 0.0 });
            row[0] += if (side, key) == (0, 1) { 4.0 } else { 0.0 };
        })?;
        fixture.for_each_algorithm(lab, |lab, fixture| {
            let outputs = fixture.solve(lab)?;
            lab.check_l2("out", &outputs.out.values()?, &[2.9242; 256], 128)?;
            lab.check_absolute("lse", &outputs.lse.values()?, &[1.3133; 2], LSE)
        })?;
    }
    Ok(())
}

/// One key matches the query, with about as much weight as all the others together.
pub fn fp8_needle(lab: &mut Lab) -> Result<()> {
    let keys = lab.sized(1500, 131_072);
    let mut fixture = Fixture::new(lab, Problem { fp8: Some(Fp8::Unscaled), ..Problem::new([1, 1], &[[1, keys]]) })?;
    let (query, height) = (fixture.queries.values.clone(), (keys as f32).ln() / 128f32.sqrt());
    fixture.edit(lab, |side, key, row| {
        if (side, key) == (0, keys / 3) {
            row.iter_mut().zip(&query).for_each(|(element, query)| *element = height * query);
        }
    })?;
    fixture.verify(lab)
}

/// Scales near both ends of their range, with queries that make up for the keys'.
pub fn extreme_scales(lab: &mut Lab) -> Result<()> {
    for scale in [2e-18, 5e17] {
        let mut fixture = Fixture::new(lab, Problem { fp8: Some(Fp8::Tensor), ..Problem::new([2, 1], &[[1, 40]]) })?;
        fixture.queries = lab.normal(DType::BF16, &[1, 2, 128], 1.0 / (64.0 * scale))?;
        fixture.scales = [lab.input(DType::F32, &[1], vec![scale])?, lab.input(DType::F32, &[1], vec![scale])?];
        fixture.verify(lab)?;
    }
    Ok(())
}

/// The CPU refuses a bad scale. A GPU cannot before it runs, and gives NaN for that head alone.
pub fn bad_scales(lab: &mut Lab) -> Result<()> {
    let mut fixture = Fixture::new(lab, Problem { fp8: Some(Fp8::Heads), ..Problem::new([2, 2], &[[1, 9]]) })?;
    for (side, bad) in [(0, -1.0), (1, 0.0)] {
        fixture.scales[side] = lab.input(DType::F32, &[2], vec![0.05, bad])?;
        fixture.for_each_algorithm(lab, |lab, fixture| {
            if lab.device.is_cpu() {
                let error = fixture.solve(lab).err().and_then(|error| error.downcast::<Error>().ok());
                return expect_rejection(error.map_or(Ok(()), Err), RejectionKind::CacheScale, 1, bad.to_bits() as i32);
            }
            let out = fixture.solve(lab)?.out.values()?;
            ensure!(out.iter().enumerate().all(|(at, x)| x.is_nan() == (at >= 128)), "only head 1 should be NaN");
            Ok(())
        })?;
        fixture.scales[side] = lab.input(DType::F32, &[2], vec![0.05; 2])?;
    }
    Ok(())
}

pub fn head_sizes(lab: &mut Lab) -> Result<()> {
    let unequal = Problem { value_dim: Some(128), layout: Layout::Apart, ..batch(lab, 192) };
    in_every_type(lab, &[batch(lab, 96), batch(lab, 112), batch(lab, 208), batch(lab, 512), unequal])?;
    let every = (16..=512).step_by(16).filter(|_| lab.large).map(|dim| batch(lab, dim));
    let stages = [2, 4].map(|stages| Problem { stages: Some(stages), ..batch(lab, 16) });
    let problems: Vec<_> = every.chain(stages).collect();
    verify(lab, problems)
}

/// The prefill of a latent model, whose keys and values have been expanded.
pub fn unequal_prompts(lab: &mut Lab) -> Result<()> {
    let problem = Problem::new(lab.sized([1, 1], [16, 16]), &[lab.sized([70, 400], [3000, 3000])]);
    verify(lab, [Problem { dim: 192, value_dim: Some(128), layout: Layout::Apart, ..problem }.ragged()])
}

pub fn latent(lab: &mut Lab) -> Result<()> {
    let requests = lab.sized(vec![[1, 200], [2, 17]], vec![[1, 9000], [4, 4001], [1, 0], [1, 64], [70, 300]]);
    in_every_type(lab, &[Problem::new([16, 1], &requests).latent(576, 512)])?;
    let requests = lab.sized(vec![[1, 130]], requests);
    verify(
        lab,
        [Problem { form: Form::Table, page_size: 64, ..Problem::new([lab.sized(68, 128), 1], &requests) }
            .latent(576, 512)],
    )
}

/// An output gate, in whole tiles and in merged ones.
pub fn gate(lab: &mut Lab) -> Result<()> {
    let requests = lab.sized(vec![[1, 200], [9, 9], [1, 5]], vec![[1, 9000], [300, 700], [1, 5], [3, 0], [40, 4000]]);
    let base = Problem { dim: 256, gated: true, ..Problem::new(lab.sized([2, 1], [16, 2]), &requests) };
    let codes = Problem { fp8: Some(Fp8::Heads), dtype: DType::F16, ..base.clone() };
    verify(lab, [base.clone(), codes, Problem { invariant: true, ..base.clone() }, Problem { dim: 64, ..base }])
}

/// A tile of 512 columns in many pieces beside a whole one. Then one in few, which must find the slots vacant again.
pub fn wide_merge(lab: &mut Lab) -> Result<()> {
    let [many, few] = lab.sized([800, 290], [40_000, 200]).map(|keys| [[1, keys], [1, 3]]);
    let latent = |heads| Problem { sinks: true, ..Problem::new([heads, 1], &many) }.latent(576, 512);
    let narrower = Problem { dim: 320, dtype: DType::F16, ..Problem::new([3, 1], &many) };
    for problem in [latent(lab.sized(2, 16)), narrower].into_iter().chain(lab.large.then(|| latent(128))) {
        let later = Fixture::new(lab, Problem { requests: few.into(), ..problem.clone() })?;
        let mut first = Fixture::new(lab, problem)?;
        let expected = [first.expected(lab), later.expected(lab)];
        first.for_each_algorithm(lab, |lab, first| {
            let mut attention = first.problem.spec().plan(&lab.device)?;
            [&*first, &later].into_iter().zip(&expected).try_for_each(|(fixture, expected)| {
                let (table, mut outputs) = (fixture.pages.table(&fixture.problem).upload(lab)?, fixture.outputs(lab)?);
                lab.run(|s| fixture.step(s, &mut attention, table.batch()?, &mut outputs))?;
                expected.check(&outputs, lab)
            })
        })?;
    }
    Ok(())
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.in_range(0..choices.len())]
}

/// Each option is drawn apart from the others.
pub fn sweep(lab: &mut Lab) -> Result<()> {
    let (count, most_requests, longest) = lab.sized((14, 3, 130), (60, 32, 5000));
    let heads = lab.sized([[1, 1], [4, 2], [3, 1]], [[32, 8], [28, 4], [8, 8]]);
    let problem = |rng: &mut Rng| {
        let base = Problem { heads: pick(rng, &heads), ..Problem::random(rng, most_requests, longest) };
        let dim = 16 * pick(rng, &[1, 3, 4, 5, 6, 8, 9, 12, 16, 20]);
        let mut problem = Problem {
            dtype: pick(rng, &[DType::BF16, DType::F16]),
            dim,
            value_dim: pick(rng, &[None, None, Some(32), Some(144)]),
            fp8: pick(rng, &[None, None, Some(Fp8::Tensor), Some(Fp8::Heads)]),
            layout: pick(rng, &[Layout::Nhd, Layout::Hnd, Layout::SharedRow, Layout::Layers, Layout::Apart]),
            form: pick(rng, &[Form::Csr, Form::Table]),
            window: pick(rng, &[None, None, Some(3), Some(longest / 3)]),
            soft_cap: pick(rng, &[None, None, Some(4.0)]),
            sinks: pick(rng, &[false, true]),
            invariant: pick(rng, &[false, false, false, true]),
            ..base
        };
        match rng.in_range(0..6) {
            0 => problem.causal = false,
            1 => {}
            _ => {
                problem.requests.iter_mut().for_each(|[queries, keys]| *queries = (*queries + 5).min(*keys));
                problem.parents = Some(random_parents(rng, &problem.requests)).filter(|_| !problem.invariant);
            }
        }
        match rng.in_range(0..6) {
            0 => problem.ragged(),
            1 => Problem { heads: [problem.heads[0], 1], fp8: None, ..problem }.latent(dim + 32, dim),
            _ => problem,
        }
    };
    let problems: Vec<_> = (0..count).map(|_| problem(&mut lab.rng)).collect();
    verify(lab, problems)
}

/// What we lack is refused when it is planned, by name. A cache that is not the plan's is refused at the run.
pub fn refusals(lab: &mut Lab) -> Result<()> {
    let spec = |dim| AttentionSpec::new(DType::BF16, 4, 1, dim);
    let anywhere = [
        (spec(576).latent(512).cache_dtype(DType::F8E4M3), "a latent cache in FP8"),
        (spec(64).cache_dtype(DType::F16), "a cache in F16"),
        (spec(64).trees(true).causal(false), "trees in attention that is not causal"),
    ];
    let invariant = |dim| spec(dim).batch_invariant(true);
    let on_a_gpu = [
        (spec(72), "not 72"),
        (spec(528), "not 528"),
        (spec(64).value_dim(8), "values of 8"),
        (invariant(72), "not 72"),
        (invariant(64).trees(true), "trees in batch-invariant mode"),
        (invariant(96).algorithm(AttentionAlgorithm::Warpgroups), "the warpgroups algorithm"),
    ];
    for (spec, name) in anywhere.into_iter().chain(on_a_gpu.into_iter().filter(|_| !lab.device.is_cpu())) {
        let result = spec.workspace_bytes(&lab.device);
        ensure!(matches!(&result, Err(Error::Unsupported(why)) if why.contains(name)), "{name}: got {result:?}");
    }
    expect_invalid(spec(64).latent(80).plan(&lab.device), "value_dim")?;
    expect_invalid(AttentionSpec::new(DType::BF16, 4, 2, 576).latent(512).plan(&lab.device), "kv_heads")?;

    let fixture = Fixture::new(lab, Problem::new([4, 1], &[[1, 5]]).latent(64, 32))?;
    let (table, mut outputs) = (fixture.pages.table(&fixture.problem), fixture.outputs(lab)?);
    let (entries, scale) = (fixture.pool.view(), fixture.scales[0].view());
    let (keys_start, plain) = (entries.narrow(3, 0..32)?, Problem { latent: false, ..fixture.problem.clone() }.spec());
    for (spec, values, blamed) in [
        (fixture.problem.spec(), entries.narrow(3, 32..64)?, "values"),
        (fixture.problem.spec(), entries, "values"),
        (plain.cache_dtype(DType::F8E4M3), keys_start, "cache"),
    ] {
        let (mut attention, cache) = (spec.plan(&lab.device)?, KvCache::paged(entries, values)?);
        lab.run(|s| attention.update(s, table.batch()?))?;
        expect_invalid(lab.run(|s| attention.run(s, fixture.queries.view(), &cache, outputs.out.view_mut())), blamed)?;
    }
    expect_invalid(KvCache::paged(entries, entries)?.scales(scale, scale), "key_scales")?;
    let codes = entries.reinterpret(DType::F8E4M3)?.reshape(&[2, 16, 1, 128])?;
    expect_invalid(KvCache::paged(codes, codes)?.scales(scale, fixture.sinks.view()), "value_scales")?;
    outputs.out.expect_untouched()
}
