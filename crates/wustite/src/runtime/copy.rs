//! Copies and fills, in stream order.

use super::Scope;
use super::driver::{Memory, Rows};
use super::host::copy_bytes;
use crate::tensor::check::expect_disjoint;
use crate::tensor::storage::{Access, Holder, Lease, Storage};
use crate::tensor::view::Origin;
use crate::{Element, Error, Result, View};

const LEAST_STAGING_BYTES: usize = 64 << 10;

/// The driver refuses a larger pitch.
const MAX_PITCH: usize = i32::MAX as usize;

impl Scope<'_> {
    /// Copies between views of the same type and shape.
    ///
    /// On a GPU, each is device or pinned memory. `from` may also be contiguous host memory, which is read before
    /// this returns.
    pub fn copy(&mut self, from: View<'_>, to: View<'_>) -> Result<()> {
        if from.dtype() != to.dtype() || from.shape() != to.shape() {
            return Err(Error::argument("to", format!("is {to:?}, but `from` is {from:?}")));
        }
        expect_disjoint(&[("to", &to)], &[("from", &from)])?;
        let target = self.write::<u8>("to", &to)?.address();
        if to.is_empty() {
            return Ok(());
        }
        let source = if from.is_on_host() && !self.device().is_cpu() {
            self.stage(&from)?
        } else {
            self.read::<u8>("from", &from)?.address()
        };
        let size = from.dtype().size();
        let mut rows = Rows { to: target, from: source, bytes: size, count: 1, to_pitch: 0, from_pitch: 0 };
        let dims = (0..from.shape().len()).rev().filter(|&dim| from.shape()[dim] > 1);
        let mut dims =
            dims.map(|dim| [from.shape()[dim], to.strides()[dim] * size, from.strides()[dim] * size]).peekable();
        while let Some([count, ..]) = dims.next_if(|&[_, to, from]| to == rows.bytes && from == rows.bytes) {
            rows.bytes *= count;
        }
        let pitches = rows.bytes..=MAX_PITCH;
        if let Some(dim) = dims.next_if(|[_, to, from]| pitches.contains(to) && pitches.contains(from)) {
            [rows.count, rows.to_pitch, rows.from_pitch] = dim;
        }
        self.copy_each(rows, &dims.collect::<Vec<_>>())
    }

    /// Repeats a copy along outer dimensions, each a size and two strides in bytes.
    fn copy_each(&mut self, rows: Rows, outer: &[[usize; 3]]) -> Result<()> {
        let Some((&[count, to_stride, from_stride], inner)) = outer.split_last() else {
            // SAFETY: the rows lie in views that this scope has admitted, or in its staging memory.
            return self.device().call(|driver| unsafe { driver.copy(self.queue.handle, rows) });
        };
        (0..count).try_for_each(|index| {
            let (to, from) = (rows.to + (index * to_stride) as u64, rows.from + (index * from_stride) as u64);
            self.copy_each(Rows { to, from, ..rows }, inner)
        })
    }

    /// Copies `data` to a view with as many elements. `data` is read before this returns, so a captured graph
    /// writes these same values at every replay.
    pub fn upload<T: Element>(&mut self, data: &[T], to: View<'_>) -> Result<()> {
        if data.len() != to.len() {
            return Err(Error::argument("data", format!("has {} elements, but `to` has {}", data.len(), to.len())));
        }
        self.copy(View::from_slice(data).reshape(to.shape())?, to)
    }

    /// Sets every byte of a contiguous view.
    pub fn fill_bytes(&mut self, to: View<'_>, byte: u8) -> Result<()> {
        to.expect_contiguous("to")?;
        let address = self.write::<u8>("to", &to)?.address();
        if to.is_empty() {
            return Ok(());
        }
        // SAFETY: this scope has admitted the range for writing.
        self.device().call(|driver| unsafe { driver.fill(self.queue.handle, address, byte, to.layout.span()) })
    }

    /// Copies host memory to pinned memory that lasts as long as the scope's work, and returns its address.
    pub(crate) fn stage(&mut self, view: &View<'_>) -> Result<u64> {
        assert!(view.is_on_host());
        view.expect_contiguous("from")?;
        let _lease = match view.origin {
            Origin::Owned(storage) => Some(Lease::take("from", storage, Holder::unique(), Access::Read)?),
            Origin::Slice | Origin::Raw(_) => None,
        };
        let (device, bytes, ticket) = (self.device(), view.layout.span(), self.ticket());
        let (storage, taken) = match &mut ticket.staging {
            Some(staging) if staging.1 + bytes <= staging.0.bytes => staging,
            full => {
                let doubled = full.as_ref().map_or(LEAST_STAGING_BYTES, |(storage, _)| 2 * storage.bytes);
                let larger = Storage::zeroed(device, Memory::Pinned, doubled.max(bytes))?;
                ticket.retained.extend(full.take().map(|(storage, _)| storage as _));
                full.insert((larger, 0))
            }
        };
        let address = storage.address + *taken as u64;
        *taken += bytes.next_multiple_of(16);
        // SAFETY: the view is readable host memory, and no command uses this part of the staging memory yet.
        unsafe { copy_bytes(address, view.address(), bytes) };
        Ok(address)
    }
}
