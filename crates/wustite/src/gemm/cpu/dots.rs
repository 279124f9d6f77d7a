//! Dot products of rows, a small block at a time, with the weights widened as they are read.
//!
//! Each product adds up in eight lanes, in one order whatever its place in a block. So a row's result does not depend
//! on the other rows of the batch.

use half::{bf16, f16};

use crate::Element;

const LANES: usize = 8;
/// How far ahead of its use a weight is fetched. The hardware follows rows this short too late.
const PREFETCH_BYTES: usize = 8192;

/// An element type that widens to `f32`.
pub trait Weight: Element {
    fn widen(self) -> f32;
    fn load<V: Vector>(vector: V, values: &[Self; LANES]) -> V::Lanes;
}

macro_rules! weights {
    ($($type:ty => $load:ident),*) => {$(
        impl Weight for $type {
            #[inline(always)]
            fn widen(self) -> f32 {
                self.into()
            }

            #[inline(always)]
            fn load<V: Vector>(vector: V, values: &[Self; LANES]) -> V::Lanes {
                vector.$load(values)
            }
        }
    )*};
}
weights!(f32 => load_f32, bf16 => load_bf16, f16 => load_f16);

/// An instruction set. Holding a value shows that the CPU has it.
pub trait Vector: Copy {
    type Lanes: Copy;
    fn load_f32(self, values: &[f32; LANES]) -> Self::Lanes;
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Lanes;
    fn load_f16(self, values: &[f16; LANES]) -> Self::Lanes;
    fn multiply_add(self, a: Self::Lanes, b: Self::Lanes, sum: Self::Lanes) -> Self::Lanes;
    fn total(self, lanes: Self::Lanes) -> f32;
    fn prefetch(self, _address: *const u8) {}
}

/// Plain arrays, which the compiler turns into the target's baseline SIMD.
#[derive(Clone, Copy)]
struct Baseline;

impl Vector for Baseline {
    type Lanes = [f32; LANES];

    #[inline(always)]
    fn load_f32(self, values: &[f32; LANES]) -> Self::Lanes {
        *values
    }

    #[inline(always)]
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Lanes {
        values.map(|value| f32::from_bits((value.to_bits() as u32) << 16))
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Self::Lanes {
        let mut wide = [0.0; LANES];
        half::slice::HalfFloatSliceExt::convert_to_f32_slice(&values[..], &mut wide);
        wide
    }

    #[inline(always)]
    fn multiply_add(self, a: Self::Lanes, b: Self::Lanes, sum: Self::Lanes) -> Self::Lanes {
        // Without the instruction, `mul_add` is a slow call.
        let fused = cfg!(target_arch = "aarch64");
        std::array::from_fn(|i| if fused { a[i].mul_add(b[i], sum[i]) } else { a[i] * b[i] + sum[i] })
    }

    #[inline(always)]
    fn total(self, lanes: Self::Lanes) -> f32 {
        lanes.iter().sum()
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{LANES, Vector, Weight, bf16, f16};

    #[derive(Clone, Copy)]
    pub struct Avx2(());

    impl Avx2 {
        pub fn detect() -> Option<Self> {
            let present =
                is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
            present.then_some(Self(()))
        }

        #[target_feature(enable = "avx2,fma,f16c")]
        pub fn all_dots<W: Weight>(self, x: &[&[f32]], w: &[&[W]], sums: &mut [f32]) {
            super::with(self, x, w, sums);
        }
    }

    macro_rules! methods {
        ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
            #[inline(always)]
            fn $name(self, $($argument: $type),*) -> $result {
                // SAFETY: `detect` found the instructions, which touch no memory, and any bits make a vector.
                unsafe { $body }
            }
        )*};
    }

    impl Vector for Avx2 {
        type Lanes = __m256;

        // The load intrinsics have debug assertions, which would make the tests' model several times slower.
        methods! {
            fn load_f32(values: &[f32; LANES]) -> __m256 {
                transmute::<[f32; LANES], __m256>(*values)
            }
            fn load_bf16(values: &[bf16; LANES]) -> __m256 {
                let words = _mm256_cvtepu16_epi32(transmute::<[bf16; LANES], __m128i>(*values));
                _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words))
            }
            fn load_f16(values: &[f16; LANES]) -> __m256 {
                _mm256_cvtph_ps(transmute::<[f16; LANES], __m128i>(*values))
            }
            fn multiply_add(a: __m256, b: __m256, sum: __m256) -> __m256 {
                _mm256_fmadd_ps(a, b, sum)
            }
            fn total(lanes: __m256) -> f32 {
                let four = _mm_add_ps(_mm256_castps256_ps128(lanes), _mm256_extractf128_ps::<1>(lanes));
                let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
                _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
            }
            fn prefetch(address: *const u8) -> () {
                _mm_prefetch::<_MM_HINT_T0>(address.cast())
            }
        }
    }
}

pub fn instruction_set() -> &'static str {
    #[cfg(target_arch = "x86_64")]
    if avx2::Avx2::detect().is_some() {
        return "AVX2";
    }
    "baseline SIMD"
}

/// Sets `sums[i * w.len() + j]` to the product of `x[i]` and `w[j]`. All the rows have one length.
pub fn all_dots<W: Weight>(x: &[&[f32]], w: &[&[W]], sums: &mut [f32]) {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = avx2::Avx2::detect() {
        // SAFETY: the CPU has the instructions.
        return unsafe { avx2.all_dots(x, w, sums) };
    }
    with(Baseline, x, w, sums);
}

#[inline(always)]
fn with<V: Vector, W: Weight>(vector: V, x: &[&[f32]], w: &[&[W]], sums: &mut [f32]) {
    for (x, sums) in x.chunks(4).zip(sums.chunks_mut(4 * w.len())) {
        // Twelve sums at most, which leaves registers for the operands.
        match *x {
            [a] => strip::<V, W, 1, 4>(vector, [a], w, sums),
            [a, b] => strip::<V, W, 2, 4>(vector, [a, b], w, sums),
            [a, b, c] => strip::<V, W, 3, 3>(vector, [a, b, c], w, sums),
            [a, b, c, d, ..] => strip::<V, W, 4, 3>(vector, [a, b, c, d], w, sums),
            [] => {}
        }
    }
}

#[inline(always)]
fn strip<V: Vector, W: Weight, const M: usize, const N: usize>(v: V, x: [&[f32]; M], w: &[&[W]], sums: &mut [f32]) {
    for (index, rows) in w.chunks(N).enumerate() {
        // A short last block repeats its last row.
        let block = block::<V, W, M, N>(v, x, std::array::from_fn(|j| rows[j.min(rows.len() - 1)]));
        for (sums, block) in sums.chunks_mut(w.len()).zip(block) {
            sums[index * N..].iter_mut().zip(block).for_each(|(sum, value)| *sum = value);
        }
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "these loops unroll into registers")]
fn block<V: Vector, W: Weight, const M: usize, const N: usize>(v: V, x: [&[f32]; M], w: [&[W]; N]) -> [[f32; N]; M] {
    let len = x[0].len();
    let steps = len / LANES;
    let x_steps: [_; M] = std::array::from_fn(|i| &x[i].as_chunks().0[..steps]);
    let w_steps: [_; N] = std::array::from_fn(|j| &w[j].as_chunks().0[..steps]);
    let mut ahead = w[0].as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES.max(N * size_of_val(w[0])));
    let mut lanes = [[v.load_f32(&[0.0; LANES]); N]; M];
    for step in 0..steps {
        if M < 4 {
            v.prefetch(ahead);
            ahead = ahead.wrapping_add(N * LANES * size_of::<W>());
        }
        let mut weights = [lanes[0][0]; N];
        for j in 0..N {
            weights[j] = W::load(v, &w_steps[j][step]);
        }
        for i in 0..M {
            let inputs = v.load_f32(&x_steps[i][step]);
            for j in 0..N {
                lanes[i][j] = v.multiply_add(inputs, weights[j], lanes[i][j]);
            }
        }
    }
    let mut sums = [[0.0; N]; M];
    for i in 0..M {
        for j in 0..N {
            sums[i][j] = v.total(lanes[i][j]);
        }
    }
    for k in steps * LANES..len {
        for i in 0..M {
            for j in 0..N {
                sums[i][j] += x[i][k] * w[j][k].widen();
            }
        }
    }
    sums
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Small whole numbers, whose sums are exact in any order.
    fn check<W: Weight>(narrow: fn(f32) -> W) {
        let row = |seed: usize| (0..21).map(move |k| ((seed * 7 + k * k) % 11) as f32 - 5.0);
        let w: Vec<Vec<W>> = (0..7).map(|j| row(10 + j).map(narrow).collect()).collect();
        let w: Vec<_> = w.iter().map(Vec::as_slice).collect();
        for count in 1..=7 {
            let x: Vec<Vec<f32>> = (0..count).map(|i| row(i).collect()).collect();
            let x: Vec<_> = x.iter().map(Vec::as_slice).collect();
            let dot = |n: usize| row(n / 7).zip(row(10 + n % 7)).map(|(a, b)| a * b).sum();
            let expected: Vec<f32> = (0..count * 7).map(dot).collect();
            let (mut best, mut baseline) = (vec![f32::NAN; count * 7], vec![f32::NAN; count * 7]);
            all_dots(&x, &w, &mut best);
            with(Baseline, &x, &w, &mut baseline);
            assert_eq!((&best, &baseline), (&expected, &expected));
        }
    }

    #[test]
    fn every_instruction_set_and_block_shape_is_exact() {
        check(|value| value);
        check(bf16::from_f32);
        check(f16::from_f32);
    }
}
