//! Shapes and strides, and whether two arrangements of elements touch.

use crate::{DType, Error, Result};

/// The most dimensions that a view has.
pub(crate) const MAX_RANK: usize = 6;

/// Larger than any memory, and small enough that sums of spans cannot overflow.
const MAX_BYTES: usize = 1 << 56;

/// Where each element lies, from the first. Its span and its size in bytes are at most `MAX_BYTES`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub dtype: DType,
    rank: u8,
    shape: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
}

impl Layout {
    pub fn contiguous(dtype: DType, shape: &[usize]) -> Result<Self> {
        let mut strides = [1usize; MAX_RANK];
        let rank = shape.len().min(MAX_RANK);
        for dim in (1..rank).rev() {
            strides[dim - 1] = strides[dim].saturating_mul(shape[dim].max(1));
        }
        Self::strided(dtype, shape, &strides[..rank])
    }

    pub fn strided(dtype: DType, shape: &[usize], strides: &[usize]) -> Result<Self> {
        let rank = shape.len();
        if rank > MAX_RANK {
            return Err(Error::argument("shape", format!("has {rank} dimensions, but the limit is {MAX_RANK}")));
        }
        if strides.len() != rank {
            return Err(Error::argument("strides", format!("has {} entries for {rank} dimensions", strides.len())));
        }
        let count = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size.max(1)));
        let reach = |last: usize, (size, stride): (&usize, &usize)| {
            last.saturating_add(size.saturating_sub(1).saturating_mul(*stride))
        };
        let largest = strides.iter().fold(count.max(shape.iter().zip(strides).fold(1, reach)), |a, &b| a.max(b));
        if largest > MAX_BYTES / dtype.size() {
            return Err(Error::argument("shape", format!("{shape:?} with strides {strides:?} is beyond any memory")));
        }
        let mut layout = Self { dtype, rank: rank as u8, shape: [1; MAX_RANK], strides: [0; MAX_RANK] };
        layout.shape[..rank].copy_from_slice(shape);
        layout.strides[..rank].copy_from_slice(strides);
        Ok(layout)
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank as usize]
    }

    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.rank as usize]
    }

    pub fn len(&self) -> usize {
        self.shape().iter().product()
    }

    /// Shortens a dimension.
    pub fn truncate(&mut self, dim: usize, size: usize) {
        self.shape[dim] = self.shape[dim].min(size);
    }

    /// The size and the stride in bytes of each dimension that has more than one element.
    fn steps(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + Clone {
        let dims = self.shape().iter().zip(self.strides());
        dims.filter(|dim| *dim.0 > 1).map(|(&size, &stride)| (size, stride * self.dtype.size()))
    }

    /// Bytes from the start of the first element to the end of the last.
    pub fn span(&self) -> usize {
        if self.len() == 0 { 0 } else { self.span_within(usize::MAX) }
    }

    /// The span of the dimensions whose strides are no multiple of `period`.
    fn span_within(&self, period: usize) -> usize {
        let inner = self.steps().filter(|&(_, stride)| period == usize::MAX || stride % period != 0);
        inner.fold(self.dtype.size(), |span, (size, stride)| span + (size - 1) * stride)
    }

    pub fn is_contiguous(&self) -> bool {
        let packed = |next, (size, stride)| (stride == next).then_some(next * size);
        self.len() == 0 || self.steps().rev().try_fold(self.dtype.size(), packed).is_some()
    }

    /// False only if every element has an address of its own.
    pub fn may_repeat(&self) -> bool {
        let clears_the_finer_ones = |(dim, (_, stride)): (usize, (usize, usize))| {
            let finer = self.steps().enumerate().filter(|&(other, step)| other != dim && step.1 <= stride);
            finer.fold(self.dtype.size(), |span, (_, (size, stride))| span + (size - 1) * stride) <= stride
        };
        self.len() > 0 && !self.steps().enumerate().all(clears_the_finer_ones)
    }

    /// False only if this layout at `address` and `other` at `other_address` share no byte. It sees that slices
    /// of the same rows, such as Q, K and V in one buffer, are apart.
    pub fn may_overlap(&self, address: u64, other: &Self, other_address: u64) -> bool {
        if other_address < address {
            return other.may_overlap(other_address, self, address);
        }
        let distance = (other_address - address) as usize;
        if distance >= self.span() || other.len() == 0 {
            return false;
        }
        let apart_within = |period: usize| {
            let start = distance % period;
            self.span_within(period) <= start && start + other.span_within(period) <= period
        };
        !self.steps().chain(other.steps()).any(|(_, stride)| stride > 0 && apart_within(stride))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn offsets(layout: &Layout, start: usize) -> Vec<usize> {
        layout.shape().iter().zip(layout.strides()).fold(vec![start], |all, (&size, &stride)| {
            all.iter().flat_map(|base| (0..size).map(move |index| base + index * stride)).collect()
        })
    }

    fn any_layout() -> impl Strategy<Value = Layout> {
        prop::collection::vec((0..4usize, 0..13usize), 0..4).prop_map(|dims| {
            let (shape, strides): (Vec<_>, Vec<_>) = dims.into_iter().unzip();
            Layout::strided(DType::U8, &shape, &strides).unwrap()
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_overlap_is_missed(a in any_layout(), b in any_layout(), a_start in 0..12usize, b_start in 0..12usize) {
            let touched: BTreeSet<_> = offsets(&a, a_start).into_iter().collect();
            prop_assert!(a.may_repeat() || touched.len() == a.len());
            let shared = offsets(&b, b_start).iter().any(|offset| touched.contains(offset));
            prop_assert!(a.may_overlap(a_start as u64, &b, b_start as u64) || !shared);
        }
    }

    #[test]
    fn slices_of_the_same_rows_are_apart() {
        let heads = |count| Layout::strided(DType::BF16, &[5, count, 64], &[768, 64, 1]).unwrap();
        assert!(!heads(8).may_overlap(0, &heads(2), 1024));
        assert!(heads(8).may_overlap(0, &heads(2), 1022));
        assert!(!heads(8).may_repeat());
    }
}
