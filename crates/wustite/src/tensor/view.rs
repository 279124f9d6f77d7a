//! Typed, strided windows on memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use super::layout::{Layout, MAX_RANK};
use super::storage::Storage;
use crate::{DType, Device, Element, Error, Result};

/// Whose memory a view looks at.
#[derive(Clone, Copy)]
pub(crate) enum Origin<'a> {
    /// A tensor's. A scope that uses it takes a lease.
    Owned(&'a Arc<Storage>),
    /// A Rust slice. It is used only during the call that is given it.
    Slice,
    /// The caller's, under the contract of [`View::from_raw`].
    Raw(&'a Device),
}

/// An operator's argument: an element type, a shape and strides over memory that someone else owns.
///
/// A view is `Copy`, so that one buffer can be cut into several arguments. Operators check that what they write
/// overlaps nothing else that they are given. A view stays on the thread that made it.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub(crate) origin: Origin<'a>,
    pub(crate) layout: Layout,
    address: u64,
    writable: bool,
    not_send: PhantomData<*mut ()>,
}

impl<'a> View<'a> {
    pub(crate) fn new(origin: Origin<'a>, address: u64, layout: Layout, writable: bool) -> Self {
        Self { origin, layout, address, writable, not_send: PhantomData }
    }

    /// A read-only, one-dimensional view of host memory: an argument on the CPU device, metadata, or the source of
    /// a copy.
    pub fn from_slice<T: Element>(data: &'a [T]) -> Self {
        Self::of_host(data.as_ptr(), data.len(), false)
    }

    /// A writable, one-dimensional view of host memory, for the CPU device.
    pub fn from_mut_slice<T: Element>(data: &'a mut [T]) -> Self {
        Self::of_host(data.as_mut_ptr(), data.len(), true)
    }

    fn of_host<T: Element>(start: *const T, len: usize, writable: bool) -> Self {
        let layout = Layout::contiguous(T::DTYPE, &[len]).expect("a slice fits in memory");
        Self::new(Origin::Slice, start.expose_provenance() as u64, layout, writable)
    }

    /// A writable view of memory that another library owns. `strides` count elements.
    ///
    /// # Safety
    /// Every element is initialised memory of `device`. It stays so, and nothing else writes it (or reads it, if an
    /// operator writes it) except in stream order, until all work that was given the view has finished. For a
    /// captured graph, that is its last replay.
    pub unsafe fn from_raw(
        device: &'a Device,
        address: u64,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        let layout = Layout::strided(dtype, shape, strides)?;
        check_address(address, &layout)?;
        Ok(Self::new(Origin::Raw(device), address, layout, true))
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.layout.dtype
    }

    /// The size of each dimension, outermost first.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The step along each dimension, in elements.
    pub fn strides(&self) -> &[usize] {
        self.layout.strides()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.layout.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The address of the first element.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Whether an operator may write through this view.
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// The same view, which no operator may write through.
    pub fn read_only(self) -> Self {
        Self { writable: false, ..self }
    }

    /// The part of dimension `dim` in `range`.
    pub fn narrow(mut self, dim: usize, range: Range<usize>) -> Result<Self> {
        if self.shape().get(dim).is_none_or(|&size| range.start > range.end || range.end > size) {
            return Err(Error::argument(
                "range",
                format!("{range:?} is outside dimension {dim} of {:?}", self.shape()),
            ));
        }
        self.layout.truncate(dim, range.len());
        if !self.is_empty() {
            self.address += (range.start * self.strides()[dim] * self.dtype().size()) as u64;
        }
        Ok(self)
    }

    /// The slice at `index` of dimension `dim`, without that dimension.
    pub fn select(self, dim: usize, index: usize) -> Result<Self> {
        let slice = self.narrow(dim, index..index.saturating_add(1))?;
        let others = (0..self.shape().len()).filter(|&other| other != dim);
        slice.with_dims(others)
    }

    /// The view whose dimension `i` is this one's `order[i]`.
    pub fn permute(self, order: &[usize]) -> Result<Self> {
        let rank = self.shape().len();
        if order.len() != rank || !(0..rank).all(|dim| order.contains(&dim)) {
            return Err(Error::argument("order", format!("{order:?} is no ordering of {rank} dimensions")));
        }
        self.with_dims(order.iter().copied())
    }

    fn with_dims(self, dims: impl Iterator<Item = usize>) -> Result<Self> {
        let (mut shape, mut strides, mut rank) = ([0; MAX_RANK], [0; MAX_RANK], 0);
        for dim in dims {
            (shape[rank], strides[rank]) = (self.shape()[dim], self.strides()[dim]);
            rank += 1;
        }
        Ok(Self { layout: Layout::strided(self.dtype(), &shape[..rank], &strides[..rank])?, ..self })
    }

    /// The same elements in the same order, with another shape. It fails where strides cannot express that.
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        let packed = Layout::contiguous(self.dtype(), shape)?;
        let refuse = || Error::argument("shape", format!("{shape:?} does not fit {self:?}"));
        if packed.len() != self.len() {
            return Err(refuse());
        }
        if self.layout.is_contiguous() {
            return Ok(Self { layout: packed, ..self });
        }
        let mut old = self.shape().iter().zip(self.strides()).rev().filter(|dim| *dim.0 > 1);
        let mut strides = [0; MAX_RANK];
        // The evenly spaced elements that the new dimensions have not used yet.
        let (mut left, mut stride) = (1, 1);
        for (dim, &size) in shape.iter().enumerate().rev() {
            while left % size != 0 {
                let (&old_size, &old_stride) = old.next().ok_or_else(refuse)?;
                if left == 1 {
                    stride = old_stride;
                } else if old_stride != left * stride {
                    return Err(refuse());
                }
                left *= old_size;
            }
            strides[dim] = stride;
            (left, stride) = (left / size, stride * size);
        }
        Ok(Self { layout: Layout::strided(self.dtype(), shape, &strides[..shape.len()])?, ..self })
    }

    /// The bytes of a contiguous view as one dimension of another type.
    pub fn reinterpret(self, dtype: DType) -> Result<Self> {
        let bytes = self.len() * self.dtype().size();
        if !self.layout.is_contiguous() || !bytes.is_multiple_of(dtype.size()) {
            return Err(Error::argument("dtype", format!("{dtype} does not tile {self:?}")));
        }
        let layout = Layout::contiguous(dtype, &[bytes / dtype.size()])?;
        check_address(self.address, &layout)?;
        Ok(Self { layout, ..self })
    }
}

pub(super) fn check_address(address: u64, layout: &Layout) -> Result<()> {
    let size = layout.dtype.size();
    if !address.is_multiple_of(size as u64) {
        return Err(Error::argument("address", format!("{address:#x} is not aligned to {size} bytes")));
    }
    if layout.len() > 0 && (address == 0 || address.checked_add(layout.span() as u64).is_none()) {
        return Err(Error::argument("address", format!("{address:#x} cannot hold {:?}", layout.shape())));
    }
    Ok(())
}

impl fmt::Debug for View<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?} with strides {:?}", self.dtype(), self.shape(), self.strides())
    }
}
