//! Attention against the oracle, over its shapes and options.

use wustite::DType;

use super::fixture::Fixture;
use super::problem::{Form, Layout, Problem};
use super::table::Pages;
use crate::harness::{Lab, Result, Rng, Workloads};

pub fn verify(lab: &mut Lab, problems: impl IntoIterator<Item = Problem>) -> Result<()> {
    problems.into_iter().try_for_each(|problem| Fixture::new(lab, problem)?.verify(lab))
}

/// A prompt, a chunk, decodes, and both kinds of padding.
pub fn mixed(lab: &Lab) -> Problem {
    let small = Problem::new([4, 1], &[[37, 37], [1, 300], [0, 5], [5, 150], [1, 0], [1, 16]]);
    let large = [[700, 700], [1, 9000], [0, 5], [130, 4001], [1, 0], [1, 16], [3, 1025], [1, 777]];
    lab.sized(small, Problem::new([16, 4], &large))
}

pub fn decode(lab: &mut Lab) -> Result<()> {
    let long = lab.sized(900, 40_000);
    let batch: Vec<_> = (0..lab.sized(9, 300)).map(|index| [1, 1 + index * 37 % lab.sized(140, 2000)]).collect();
    let table = Problem { form: Form::Table, peak: 8.0, ..Problem::new([4, 2], &batch) };
    verify(lab, [Problem::new([2, 2], &[[1, 1]]), Problem::new([8, 1], &[[1, long]]), table])
}

pub fn prefill(lab: &mut Lab) -> Result<()> {
    let [length, chunk, context] = lab.sized([140, 33, 700], [2100, 257, 9000]);
    let whole = Problem::new(lab.sized([2, 1], [8, 2]), &[[length, length], [16, 16]]);
    let chunk = Problem { peak: 8.0, ..Problem::new([4, 1], &[[chunk, context]]) };
    verify(lab, [whole.clone(), whole.ragged(), chunk.clone(), chunk.ragged()])
}

pub fn mixed_batch(lab: &mut Lab) -> Result<()> {
    verify(lab, [mixed(lab), Problem { form: Form::Table, ..mixed(lab) }])
}

pub fn types_and_head_sizes(lab: &mut Lab) -> Result<()> {
    let all = lab.dtypes().iter().flat_map(|&dtype| [64, 128, 256].map(|dim| Problem { dtype, dim, ..mixed(lab) }));
    let problems: Vec<_> = all.filter(|problem| (problem.dtype, problem.dim) != (DType::BF16, 128)).collect();
    verify(lab, problems)
}

pub fn groups(lab: &mut Lab) -> Result<()> {
    let requests = lab.sized(vec![[3, 20], [1, 33]], vec![[150, 400], [1, 3000], [19, 19]]);
    let dim = lab.sized(64, 128);
    verify(
        lab,
        [[40, 8], [24, 4], [28, 4], [9, 3], [64, 1]].map(|heads| Problem { dim, ..Problem::new(heads, &requests) }),
    )
}

pub fn layouts(lab: &mut Lab) -> Result<()> {
    let base = Problem::new([4, 2], &lab.sized([[9, 140], [1, 70]], [[300, 1400], [1, 7000]]));
    let layouts =
        [(Layout::Hnd, 16), (Layout::SharedRow, 64), (Layout::Layers, 48), (Layout::Nhd, 1), (Layout::Hnd, 7)];
    verify(lab, layouts.map(|(layout, page_size)| Problem { layout, page_size, ..base.clone() }))?;
    // Large pages, and a window that starts in the second half of 32 keys.
    let windowed = Problem { page_size: 32, window: Some(200), ..Problem::new([4, 1], &[[20, 400]]) };
    verify(lab, [windowed.clone(), windowed.ragged()])
}

/// Three requests read the same first pages.
pub fn shared_pages(lab: &mut Lab) -> Result<()> {
    let problem = Problem::new([4, 2], &[[1, 70], [20, 84], [1, 64]]);
    let mut pages = Pages::deal(&problem, &mut lab.rng, 1);
    let prefix = pages.of_request[0][..4].to_vec();
    pages.of_request.iter_mut().for_each(|pages| pages[..4].copy_from_slice(&prefix));
    Fixture::with_pages(lab, problem, pages)?.verify(lab)
}

pub fn options(lab: &mut Lab) -> Result<()> {
    let (base, window) = (mixed(lab), lab.sized(70, 1000));
    verify(
        lab,
        [
            Problem { window: Some(window), sinks: true, ..base.clone() },
            Problem { window: Some(1), base_2: true, ..base.clone() },
            Problem { soft_cap: Some(5.0), peak: 8.0, sinks: true, ..base.clone() },
            Problem { causal: false, ..base.clone() }.ragged(),
            Problem { causal: false, window: Some(window), ..base.clone() },
            Problem { invariant: true, ..base },
        ],
    )
}

/// More requests than the planning kernel has threads.
pub fn many_requests(lab: &mut Lab) -> Result<()> {
    let (count, stride) = lab.sized((530, 41), (4096, 1));
    let requests: Vec<_> = (0..count).map(|index| [usize::from(index % stride == 0), index % 50]).collect();
    verify(lab, [Problem { dim: 64, form: Form::Table, ..Problem::new([2, 1], &requests) }])
}

/// The batches that the `sweep` suite times.
pub fn sweep_problems() -> Vec<Problem> {
    let mut rng = Rng::new(7);
    (0..24).map(|_| Problem::random(&mut rng, 128, 16_384)).collect()
}

pub fn sweep(lab: &mut Lab) -> Result<()> {
    let small = |rng: &mut Rng| Problem { heads: [rng.in_range(1..8), 1], dim: 64, ..Problem::random(rng, 12, 600) };
    let problems = if lab.large { sweep_problems() } else { (0..8).map(|_| small(&mut lab.rng)).collect() };
    verify(lab, problems)
}

/// Every row that is timed, with the algorithm that it is timed with.
pub fn workloads(lab: &mut Lab) -> Result<()> {
    Workloads::load().attention.iter().try_for_each(|row| {
        lab.case(&row.name, |lab| {
            let problem = Problem::of_row(row);
            let workspace = problem.spec().workspace_bytes(&lab.device)?;
            lab.check("workspace in MiB", workspace as f64 / f64::from(1 << 20), 64.0)?;
            let fixture = Fixture::new(lab, problem)?;
            fixture.expected(lab).check(&fixture.solve(lab)?, lab)
        })
    })
}
