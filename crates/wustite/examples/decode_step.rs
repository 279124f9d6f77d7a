//! A decode step, captured once and replayed for each token, on memory and a stream that an engine owns.
//!
//! With no GPU it runs on the CPU, which has no graphs, and issues the step afresh each time.

use wustite::pager::KvPager;
use wustite::{AppendSpec, AttentionSpec, Batch, DType, Device, KvCache, Scope, Stream, Tensor, View, bf16};

const PAGES: usize = 8;
const PAGE_SIZE: usize = 16;
const HEAD_DIM: usize = 64;
/// The graph's batch size. One request is live, and the other row is padding.
const BUCKET: usize = 2;
const PAGES_PER_ROW: usize = 2;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::cuda(0).unwrap_or_else(|_| Device::cpu());

    // These stand for the engine's stream and its pool, which holds K and V of each page together, by head (HND).
    let engines_stream = Stream::new(&device)?;
    let engines_pool = Tensor::zeros(&device, DType::BF16, &[PAGES, 2, 1, PAGE_SIZE, HEAD_DIM])?;
    let (handle, address) = (engines_stream.as_raw(), engines_pool.view().address());

    let mut stream = if device.is_cpu() {
        Stream::new(&device)?
    } else {
        // SAFETY: the engine's stream outlives this one.
        unsafe { Stream::from_raw(&device, handle)? }
    };
    let page = PAGE_SIZE * HEAD_DIM;
    let (shape, strides) = ([2, PAGES, PAGE_SIZE, 1, HEAD_DIM], [page, 2 * page, HEAD_DIM, page, 1]);
    // SAFETY: the pool outlives the graph, and the engine uses it only on that stream.
    let pool = unsafe { View::from_raw(&device, address, DType::BF16, &shape, &strides)? };
    let cache = KvCache::paged(pool.select(0, 0)?, pool.select(0, 1)?)?;

    // A graph fixes addresses, so everything that changes from step to step lives in device memory.
    let integers = |shape: &[usize]| Tensor::zeros(&device, DType::I32, shape);
    let (mut slots, mut counts, mut lengths) = (integers(&[BUCKET])?, integers(&[PAGES])?, integers(&[BUCKET])?);
    let (mut offsets, mut table) = (integers(&[BUCKET + 1])?, integers(&[BUCKET, PAGES_PER_ROW])?);
    let heads = || Tensor::zeros(&device, DType::BF16, &[BUCKET, 1, HEAD_DIM]);
    let (q, k, mut v, mut out) = (heads()?, heads()?, heads()?, heads()?);
    let [slots, counts, lengths, offsets, table, v] =
        [&mut slots, &mut counts, &mut lengths, &mut offsets, &mut table, &mut v].map(Tensor::view_mut);
    let mut result = Tensor::pinned(&device, DType::BF16, &[BUCKET, 1, HEAD_DIM])?;
    let out = out.view_mut();

    let mut append = AppendSpec::new(DType::BF16, 1, HEAD_DIM).capacity(BUCKET).plan(&device)?;
    let spec = AttentionSpec::new(DType::BF16, 1, 1, HEAD_DIM).capacity(BUCKET, BUCKET, BUCKET * PAGES_PER_ROW);
    let mut attention = spec.plan(&device)?;
    let mut step = |s: &mut Scope<'_>| {
        append.update(s, slots, counts)?;
        attention.update(s, Batch::block_table(offsets, table, lengths, PAGES))?;
        // A model repeats these two for each layer.
        append.run(s, k.view(), v, &cache)?;
        attention.run(s, q.view(), &cache, out)
    };
    let graph = if device.is_cpu() { None } else { Some(stream.capture(&mut step)?) };

    let mut pager = KvPager::new(PAGES, PAGE_SIZE)?;
    let sequence = pager.allocate(0)?;
    for position in 0..20 {
        pager.grow(sequence, 1)?;
        let slot = pager.slots(sequence, position..position + 1)?.next().ok_or("the position has a slot")?;
        let pages = pager.pages(sequence)?;
        let completion = stream.submit(|s| {
            s.upload(&[slot, -1], slots)?;
            s.upload(pager.ref_counts(), counts)?;
            s.upload(&[0, 1, 1], offsets)?;
            s.upload(&[position as i32 + 1, 0], lengths)?;
            s.upload(pages, table.select(0, 0)?.narrow(0, 0..pages.len())?)?;
            s.upload(&[bf16::from_f32(position as f32); BUCKET * HEAD_DIM], v)?;
            match &graph {
                Some(graph) => s.replay(graph)?,
                None => step(s)?,
            }
            s.copy(out, result.view_mut())
        })?;
        // An engine would prepare its next step here. Bad metadata would come back from this wait.
        completion.wait()?;
        // The keys are zero, so the output is the mean of the positions so far.
        assert_eq!(result.to_vec::<bf16>()?[0].to_f32(), position as f32 / 2.0);
    }
    println!("20 steps on {device}, {}", if graph.is_some() { "replayed from one graph" } else { "with no graph" });
    Ok(())
}

#[test]
fn it_runs() -> Result<(), Box<dyn std::error::Error>> {
    main()
}
