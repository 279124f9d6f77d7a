//! How the transformers adapter reads a left-padded `[batch, heads, length, dim]` cache in place: as one run of tokens
//! whose heads overlap, with a request of no queries over each gap.

use wustite::{AttentionSpec, Batch, DType, Device, KernelSet, KvCache, Result, Stream, Tensor, View, f16};

const ROWS: usize = 3;
const HEADS: usize = 2;
const LENGTH: usize = 70;
const DIM: usize = 64;
const PITCH: usize = HEADS * LENGTH;
const PADDING: [usize; ROWS] = [0, 23, 69];

fn attend(device: &Device, queries: usize, max_tokens: usize) -> Result<Vec<f16>> {
    let wave = |shape: &[usize], step: f32| {
        let values = (0..shape.iter().product()).map(|index: usize| f16::from_f32((index as f32 * step).sin()));
        Tensor::from_slice(device, shape, &values.collect::<Vec<_>>())
    };
    let (keys, values) = (wave(&[ROWS, HEADS, LENGTH, DIM], 0.37)?, wave(&[ROWS, HEADS, LENGTH, DIM], 0.011)?);
    let shape = [ROWS * queries, 2 * HEADS, DIM];
    let (q, mut out, tokens) = (wave(&shape, 1.3)?, wave(&shape, 1.0)?, (ROWS - 1) * PITCH + LENGTH);
    // SAFETY: the views lie in the tensors, which outlive the scope below and are only read.
    let [keys, values] = [&keys, &values].map(|cache| unsafe {
        View::from_raw(device, cache.view().address(), DType::F16, &[tokens, HEADS, DIM], &[DIM, LENGTH * DIM, 1])
    });
    let offsets = |edges: &dyn Fn(usize) -> [usize; 2]| -> Vec<i32> {
        [0].into_iter().chain((0..ROWS).flat_map(edges)).map(|offset| offset as i32).collect()
    };
    let query_indptr = offsets(&|row| [row * queries, (row + 1) * queries]);
    let kv_indptr = offsets(&|row| [row * PITCH + PADDING[row], row * PITCH + LENGTH]);
    let mut attention =
        AttentionSpec::new(DType::F16, 2 * HEADS, HEADS, DIM).ragged().capacity(8, max_tokens, 0).plan(device)?;
    Stream::new(device)?.scope(|s| {
        attention.update(s, Batch::ragged(View::from_slice(&query_indptr), View::from_slice(&kv_indptr), tokens))?;
        attention.run(s, q.view(), &KvCache::ragged(keys?, values?)?, out.view_mut())
    })?;
    out.to_vec()
}

#[test]
fn the_kernels_skip_the_gaps_as_the_cpu_does() -> Result<()> {
    for (queries, max_tokens) in [(1, 4), (LENGTH, 4096)] {
        let expected = attend(&Device::cpu(), queries, max_tokens)?;
        let found = attend(&Device::emulated(KernelSet::Hopper), queries, max_tokens)?;
        assert!(found.iter().zip(&expected).all(|(found, expected)| (found.to_f32() - expected.to_f32()).abs() < 3e-3));
    }
    Ok(())
}
