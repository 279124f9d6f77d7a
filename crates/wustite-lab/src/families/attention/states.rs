//! Merging attention states.

use wustite::{AttentionState, DType, StateMergeSpec};

use crate::harness::accuracy::LSE;
use crate::harness::{Lab, Result};

fn oracle(values: [&[f32]; 2], lse: [f32; 2], base: f64) -> (Vec<f64>, f64) {
    let weights = lse.map(|lse| base.powf(lse.into()));
    let total = weights[0] + weights[1];
    let term = |side: usize, at: usize| {
        if weights[side] == 0.0 { 0.0 } else { weights[side] / total * f64::from(values[side][at]) }
    };
    ((0..values[0].len()).map(|at| term(0, at) + term(1, at)).collect(), total.log(base))
}

/// Row 0 is empty on both sides. Row 1 is empty, with NaN values, and meets one whose log-sum-exp is 3.
pub fn merge(lab: &mut Lab) -> Result<()> {
    for &dtype in lab.dtypes() {
        for (dim, base_2, in_place) in [(128, false, false), (264, true, true)] {
            lab.case(format!("{dtype}, head size {dim}, base 2 {base_2}, in place {in_place}"), |lab| {
                let shape = [lab.sized(3, 500), 3, dim];
                let rows = shape[0] * shape[1];
                let (mut values, mut lse) =
                    (lab.rng.normals(rows * dim, 1.0), [0, 1].map(|_| lab.rng.normals(rows, 30.0)));
                values[..2 * dim].fill(f32::NAN);
                lse[0][..2].fill(f32::NEG_INFINITY);
                lse[1][..2].copy_from_slice(&[f32::NEG_INFINITY, 3.0]);
                lse[1][2] = lse[0][2] + 0.5;
                let values = [lab.input(dtype, &shape, values)?, lab.normal(dtype, &shape, 1.0)?];
                let [first, second] = lse.map(|lse| lab.input(DType::F32, &shape[..2], lse));
                let lse = [first?, second?];
                let (mut out, mut out_lse) = if in_place {
                    (lab.in_place(&values[0])?, lab.in_place(&lse[0])?)
                } else {
                    (lab.output(dtype, &shape)?, lab.output(DType::F32, &shape[..2])?)
                };
                let merge = StateMergeSpec::new(dtype, dim).lse_base_2(base_2).plan(&lab.device)?;
                lab.run(|s| {
                    let state = |side: usize| AttentionState::new(values[side].view(), lse[side].view());
                    let out = AttentionState::new(out.fresh(s)?, out_lse.fresh(s)?);
                    merge.run(s, if in_place { out } else { state(0) }, state(1), out)
                })?;
                let base = if base_2 { 2.0 } else { std::f64::consts::E };
                let row = |row: usize| {
                    let values = values.each_ref().map(|input| &input.values[row * dim..][..dim]);
                    oracle(values, lse.each_ref().map(|input| input.values[row]), base)
                };
                let (expected, expected_lse): (Vec<_>, Vec<_>) = (0..rows).map(row).unzip();
                let (out, out_lse) = (out.values()?, out_lse.values()?);
                lab.check_equal("the state beside an empty one", &out[dim..2 * dim], &values[1].values[dim..2 * dim])?;
                lab.check_l2("out", &out, &expected.concat(), dim)?;
                lab.check_absolute("lse", &out_lse, &expected_lse, LSE)
            })?;
        }
    }
    Ok(())
}
