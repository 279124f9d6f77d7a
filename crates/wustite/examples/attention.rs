//! One attention call, on a GPU if there is one: a prompt of three tokens beside a decode step.

use wustite::{AttentionSpec, Batch, DType, Device, KvCache, Stream, Tensor, View, bf16};

const PAGES: usize = 4;
const PAGE_SIZE: usize = 16;
const HEAD_DIM: usize = 64;

fn main() -> wustite::Result<()> {
    let device = Device::cuda(0).unwrap_or_else(|_| Device::cpu());
    let mut stream = Stream::new(&device)?;

    // Each value is the number of its slot. The keys are all zero, so attention takes a mean.
    let pool = [PAGES, PAGE_SIZE, 1, HEAD_DIM];
    let slots = (0..PAGES * PAGE_SIZE).flat_map(|slot| [bf16::from_f32(slot as f32); HEAD_DIM]);
    let values = Tensor::from_slice(&device, &pool, &slots.collect::<Vec<_>>())?;
    let keys = Tensor::zeros(&device, DType::BF16, &pool)?;
    let queries = Tensor::zeros(&device, DType::BF16, &[4, 2, HEAD_DIM])?;
    let mut out = Tensor::zeros(&device, DType::BF16, queries.shape())?;

    let spec = AttentionSpec::new(DType::BF16, 2, 1, HEAD_DIM).page_size(PAGE_SIZE).capacity(2, 4, PAGES);
    let mut attention = spec.plan(&device)?;
    println!("{attention}");

    // The first request has three queries and three keys on page 2. The second has one query and five keys on page 0.
    let table = View::from_slice(&[2, 0]).reshape(&[2, 1])?;
    let batch = Batch::block_table(View::from_slice(&[0, 3, 4]), table, View::from_slice(&[3, 5]), PAGES);
    stream.scope(|s| {
        attention.update(s, batch)?;
        attention.run(s, queries.view(), &KvCache::paged(keys.view(), values.view())?, out.view_mut())
    })?;

    let means: Vec<f32> = out.to_vec::<bf16>()?.iter().step_by(2 * HEAD_DIM).map(|mean| mean.to_f32()).collect();
    println!("{means:?}");
    assert_eq!(means, [32.0, 32.5, 33.0, 2.0]);
    Ok(())
}

#[test]
fn it_runs() -> wustite::Result<()> {
    main()
}
