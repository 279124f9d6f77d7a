//! Embedding lookup.

use wustite::{DType, EmbeddingSpec, RejectionKind};

use crate::harness::{Gate, Lab, Result, expect_rejection};

pub fn gates() -> Vec<Gate> {
    let gates = [Gate::device("embedding/lookup", lookup), Gate::device("embedding/bad-id", bad_id)];
    gates.into_iter().flat_map(|gate| [gate.in_graph(), gate]).collect()
}

fn oracle(ids: &[i32], table: &[f32], width: usize) -> Vec<f32> {
    let row = |&id: &i32| usize::try_from(id).ok().and_then(|id| table.chunks(width).nth(id));
    ids.iter().flat_map(|id| row(id).map_or(vec![0.0; width], <[f32]>::to_vec)).collect()
}

fn lookup(lab: &mut Lab) -> Result<()> {
    for dtype in [DType::BF16, DType::F16, DType::F32] {
        for width in [5, 576] {
            lab.case(format!("{dtype}, width {width}"), |lab| {
                let (vocabulary, tokens) = lab.sized((11, 7), (5003, 2000));
                let mut ids: Vec<_> = (0..tokens).map(|_| lab.rng.in_range(0..vocabulary) as i32).collect();
                ids[..2].copy_from_slice(&[0, vocabulary as i32 - 1]);
                // The CPU converts, so that a BF16 checkpoint serves any activations.
                let table = lab.normal(
                    if lab.device.is_cpu() && dtype == DType::F32 { DType::BF16 } else { dtype },
                    &[vocabulary, width],
                    1.0,
                )?;
                let (on_device, mut out) = (lab.vector(&ids)?, lab.output(dtype, &[tokens, width])?);
                let plan = EmbeddingSpec::new(dtype, width).plan(&lab.device)?;
                lab.run(|s| out.fresh(s).and_then(|out| plan.run(s, on_device.view(), table.view(), out)))?;
                lab.check_equal("out", &out.values()?, &oracle(&ids, &table.values, width))
            })?;
        }
    }
    Ok(())
}

fn bad_id(lab: &mut Lab) -> Result<()> {
    let (dtype, width) = (DType::BF16, 16);
    let (table, plan) = (lab.normal(dtype, &[4, width], 1.0)?, EmbeddingSpec::new(dtype, width).plan(&lab.device)?);
    for (ids, bad) in [([3, 4, 0], Some(1)), ([-1, 2, i32::MAX], Some(0)), ([1, 1, 2], None)] {
        lab.case(format!("{ids:?}"), |lab| {
            let (on_device, mut out) = (lab.vector(&ids)?, lab.output(dtype, &[3, width])?);
            let result = lab.run(|s| out.fresh(s).and_then(|out| plan.run(s, on_device.view(), table.view(), out)));
            match bad {
                Some(token) => expect_rejection(result, RejectionKind::TokenId, token, ids[token as usize])?,
                None => result?,
            }
            lab.check_equal("out", &out.values()?, &oracle(&ids, &table.values, width))
        })?;
    }
    Ok(())
}
