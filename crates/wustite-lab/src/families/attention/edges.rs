//! Inputs of the kinds that have broken other libraries.

use wustite::{DType, KvCache, Tensor};

use super::accuracy::mixed;
use super::fixture::Fixture;
use super::problem::{Form, Problem};
use super::table::Pages;
use crate::harness::{Lab, Result, ensure, expect_invalid};

/// The unused end of a last page holds NaN, infinity or zero, and the bits do not change.
pub fn unused_slots(lab: &mut Lab) -> Result<()> {
    Fixture::new(lab, Problem::new([4, 2], &[[2, 13]]))?.for_each_algorithm(lab, |lab, fixture| {
        let mut results = Vec::new();
        for filler in [0.0, f32::NAN, f32::INFINITY] {
            fixture.edit(lab, |_, key, row| row.iter_mut().filter(|_| key >= 13).for_each(|x| *x = filler))?;
            let outputs = fixture.solve(lab)?;
            fixture.expected(lab).check(&outputs, lab)?;
            results.push(outputs.out.bytes()?);
        }
        ensure!(results.iter().all(|bytes| *bytes == results[0]), "unused slots changed the output");
        Ok(())
    })
}

/// Values, and then keys too, whose every byte is 0xFF. That is what marks a split's result as not yet written.
pub fn all_bits_set(lab: &mut Lab) -> Result<()> {
    let cases = [(DType::BF16, [1, 2500], false), (DType::F16, [9, 2500], false), (DType::BF16, [1, 260], true)];
    for (dtype, lengths, invariant) in cases {
        let problem = Problem { dtype, dim: 64, invariant, ..Problem::new([4, 1], &[lengths]) };
        Fixture::new(lab, problem)?.for_each_algorithm(lab, |lab, fixture| {
            let (mut attention, mut outputs) = (fixture.problem.spec().plan(&lab.device)?, fixture.outputs(lab)?);
            let table = fixture.pages.table(&fixture.problem).upload(lab)?;
            let clean = lab.input(dtype, fixture.pool.tensor.shape(), fixture.pool.values.clone())?;
            for side in [1, 0] {
                lab.run(|s| {
                    s.fill_bytes(fixture.pool.tensor.view_mut().select(0, side)?, 0xff)?;
                    fixture.step(s, &mut attention, table.batch()?, &mut outputs)
                })?;
                ensure!(outputs.out.values()?.iter().all(|value| value.is_nan()), "NaN did not reach the output");
            }
            fixture.pool = clean;
            lab.run(|s| fixture.step(s, &mut attention, table.batch()?, &mut outputs))?;
            fixture.expected(lab).check(&outputs, lab)
        })?;
    }
    Ok(())
}

/// Every logit is far below any finite stand-in for -inf.
pub fn very_negative_scores(lab: &mut Lab) -> Result<()> {
    let mut fixture = Fixture::new(lab, Problem::new([1, 1], &[[1, 64]]))?;
    fixture.queries = lab.input(DType::BF16, &[1, 1, 128], vec![1.0; 128])?;
    fixture.edit(lab, |side, key, row| match (side, key) {
        (0, 0) => row.fill(-448.0),
        (0, _) => row.fill(-512.0),
        (_, 0) => row.fill(0.75),
        _ => {}
    })?;
    fixture.for_each_algorithm(lab, |lab, fixture| {
        let out = fixture.solve(lab)?.out.values()?;
        lab.check_equal("out", &out, &[0.75; 128])
    })
}

/// Late keys score far above the first block's: enough to overflow F16 weights, then on both sides of the limit on
/// BF16 ones, and then enough to overflow F32.
pub fn rising_scores(lab: &mut Lab) -> Result<()> {
    for (dtype, invariant) in [(DType::BF16, false), (DType::F16, false), (DType::F16, true)] {
        // Enough heads that no worker is idle, so the keys are not split. Segments are the same either way.
        let heads = if invariant { 1 } else { lab.device.info().multiprocessors as usize };
        let problem = Problem { dtype, dim: 64, invariant, ..Problem::new([heads, heads], &[[1, 500]]) };
        let mut fixture = Fixture::new(lab, problem)?;
        fixture.queries = lab.input(dtype, &[1, heads, 64], vec![1.0; heads * 64])?;
        for height in [1.25, 2.0, 3.3, 3.6, 40.0] {
            fixture.edit(lab, |side, key, row| {
                if side == 0 && (key == 200 || key == 450) {
                    row.fill(height);
                }
            })?;
            lab.case(format!("keys of {height}"), |lab| fixture.verify(lab))?;
        }
    }
    Ok(())
}

/// The oracle demands exactly 0 and -inf for rows with no keys.
pub fn rows_without_keys(lab: &mut Lab) -> Result<()> {
    let bucket = [9, 9, 9, 9, 9, 0, 0, 0].map(|keys| [1, keys]);
    Fixture::new(lab, Problem::new([2, 1], &[[34, 1]]))?.verify(lab)?;
    Fixture::new(lab, Problem::new([2, 1], &[[3, 0]]))?.verify(lab)?;
    Fixture::new(lab, Problem { form: Form::Table, ..Problem::new([4, 1], &bucket) })?.verify(lab)
}

/// Q, K and V are slices of one buffer's rows.
pub fn fused_buffer(lab: &mut Lab) -> Result<()> {
    let (tokens, dim) = (40, 128);
    let problem = Problem::new([4, 2], &[[33, 33], [7, 7]]).ragged();
    let pages = Pages::deal(&problem, &mut lab.rng, 0);
    Fixture::with_pages(lab, problem, pages)?.for_each_algorithm(lab, |lab, fixture| {
        let (packed, table) = (fixture.solve(lab)?.out.values()?, fixture.pages.table(&fixture.problem));
        for start in [0, 1] {
            let mut buffer = Tensor::zeros(&lab.device, DType::BF16, &[tokens, 8 * dim + 8])?;
            let heads = buffer.view_mut().narrow(1, start..start + 8 * dim)?.reshape(&[tokens, 8, dim])?;
            let (q, k, v) = (heads.narrow(1, 0..4)?, heads.narrow(1, 4..6)?, heads.narrow(1, 6..8)?);
            let side = |side| fixture.pool.view().select(0, side)?.select(1, 0);
            let (mut attention, mut outputs) = (fixture.problem.spec().plan(&lab.device)?, fixture.outputs(lab)?);
            let result = lab.run(|s| {
                [(fixture.queries.view(), q), (side(0)?, k), (side(1)?, v)]
                    .iter()
                    .try_for_each(|&(from, to)| s.copy(from, to))?;
                attention.update(s, table.batch()?)?;
                attention.run(s, q, &KvCache::ragged(k, v)?, outputs.out.view_mut())
            });
            if start == 0 || lab.device.is_cpu() {
                result?;
                lab.check_equal("out", &outputs.out.values()?, &packed)?;
            } else {
                expect_invalid(result, "queries")?;
                outputs.out.expect_untouched()?;
            }
        }
        Ok(())
    })
}

/// K and V of over 8 GiB each, with the pages moved beyond elements 2^31 and 2^32.
pub fn high_pages(lab: &mut Lab) -> Result<()> {
    let mut fixture = Fixture::new(lab, Problem::new([8, 8], &[[1, 500], [150, 150]]))?;
    let (low_pages, page_elements) = (fixture.pages.pool, 16 * 8 * 128);
    let pool_pages = (1 << 32) / page_elements + low_pages;
    let mut pool = Tensor::zeros(&lab.device, DType::BF16, &fixture.problem.pool_shape(pool_pages))?;
    fixture.for_each_algorithm(lab, |lab, fixture| {
        let low = fixture.solve(lab)?.out.values()?;
        for first in [(1 << 31) / page_elements, (1 << 32) / page_elements] {
            let moved = |pages: &Vec<i32>| pages.iter().map(|page| page + first as i32).collect();
            let pages = Pages { of_request: fixture.pages.of_request.iter().map(moved).collect(), pool: pool_pages };
            let table = pages.table(&fixture.problem).upload(lab)?;
            let (mut attention, mut outputs) = (fixture.problem.spec().plan(&lab.device)?, fixture.outputs(lab)?);
            lab.run(|s| {
                s.copy(fixture.pool.view(), pool.view_mut().narrow(1, first..first + low_pages)?)?;
                attention.update(s, table.batch()?)?;
                attention.run(
                    s,
                    fixture.queries.view(),
                    &fixture.problem.cache(pool.view())?,
                    outputs.out.view_mut(),
                )?;
                (0..2).try_for_each(|side| {
                    s.fill_bytes(pool.view_mut().select(0, side)?.narrow(0, first..first + low_pages)?, 0)
                })
            })?;
            lab.check_equal("out", &outputs.out.values()?, &low)?;
        }
        Ok(())
    })
}

/// Splits are merged by whichever block finishes last, and the bits must not show which.
pub fn repeatable(lab: &mut Lab) -> Result<()> {
    Fixture::new(lab, mixed(lab))?.for_each_algorithm(lab, |lab, fixture| {
        let first = fixture.solve(lab)?.out.values()?;
        (0..lab.sized(1, 20)).try_for_each(|_| {
            let again = fixture.solve(lab)?.out.values()?;
            lab.check_equal("out", &again, &first)
        })
    })
}
