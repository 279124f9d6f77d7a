//! Sums in the order of the grouped products, on the same operands, and so with their bits.
//!
//! A *segment* is what the tensor cores add up from zero in one chain: each step of a strip in FP8, and otherwise the
//! whole strip. Any warp may take a segment. It leaves the sums in shared memory, where they are then folded in order.

use wustite_simt::math::fma;
use wustite_simt::{Shared, warp};

use super::stream::Stream;
use super::{load_run, store_rows};
use crate::common::bricks::{Bricks, STRIP_ROWS, brick_scale};
use crate::experts::matrix::{Matrix, Reader, add_run};

/// A sum for each row, and then their scale.
const SEGMENT_FLOATS: u32 = STRIP_ROWS + 1;

/// Of a strip's segments.
pub fn strip_bytes(matrix: &Matrix) -> u32 {
    let is_fp8 = matrix.bricks.panel_bytes == Bricks::fp8(false).panel_bytes;
    4 * SEGMENT_FLOATS * if is_fp8 { matrix.steps.get() } else { 1 }
}

/// The segments of some strips, one strip after another.
#[derive(Clone, Copy)]
pub struct Segments(pub Shared<f32>);

impl Segments {
    /// Those from a later strip on.
    #[inline(always)]
    pub fn after<R: Reader>(self, matrix: &Matrix, strips: u32) -> Self {
        Self(self.0.offset(strips * SEGMENT_FLOATS * if R::SCALES_STEPS { matrix.steps.get() } else { 1 }))
    }

    /// The rows of one.
    #[inline(always)]
    pub fn at(self, number: u32) -> Shared<f32> {
        self.0.offset(number * SEGMENT_FLOATS)
    }

    #[inline(always)]
    pub fn store_scale(self, number: u32, scale: f32) {
        if warp::lane() == 0 {
            self.at(number).offset(STRIP_ROWS).store(scale);
        }
    }

    /// The stream has whole segments, and its steps count through the strips. `inputs` finds the token's for a step of
    /// a strip, given that and its stage.
    #[inline(always)]
    pub fn sum<R: Reader>(
        self,
        matrix: &Matrix,
        stream: Stream,
        start: impl Fn(u32, Shared<u8>),
        inputs: impl Fn(u32, Shared<u8>) -> Shared<u8>,
    ) {
        let mut chain = [0.0; 4];
        stream.for_each(start, |number, stage| {
            let (strip, step) = matrix.steps.div_rem(number);
            R::for_each_run(matrix, step, |run| {
                chain = add_run::<R::Format>(chain, R::read(matrix, stage, run), load_run(inputs(step, stage), run));
            });
            if R::SCALES_STEPS || step + 1 == matrix.steps.get() {
                store_rows(self.at(if R::SCALES_STEPS { number } else { strip }), [chain[0], chain[2]]);
                if R::SCALES_STEPS {
                    self.store_scale(number, brick_scale(stage, &matrix.bricks));
                }
                chain = [0.0; 4];
            }
        });
    }

    /// The sum of a row of the first strip.
    #[inline(always)]
    pub fn total<R: Reader>(self, matrix: &Matrix, row: u32) -> f32 {
        if !R::SCALES_STEPS {
            return self.0.offset(row).load() * R::SUM_FACTOR;
        }
        (0..matrix.steps.get()).fold(0.0, |sum, step| {
            let segment = self.at(step);
            fma(segment.offset(row).load(), segment.offset(STRIP_ROWS).load(), sum)
        })
    }
}
