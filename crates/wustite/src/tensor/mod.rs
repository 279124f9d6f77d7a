//! Owned memory, and views of it.

pub(crate) mod check;
mod dtype;
mod layout;
pub(crate) mod storage;
pub(crate) mod view;

use std::fmt;
use std::sync::Arc;

pub use self::dtype::{DType, Element};
use self::layout::Layout;
use self::storage::{Access, Holder, Lease, Storage};
use self::view::Origin;
pub use self::view::View;
use crate::runtime::Memory;
use crate::{Device, Error, Result};

/// A contiguous array that owns its memory.
///
/// Work that uses it keeps the memory alive, so it may be dropped at any time. Until that work has settled,
/// conflicting use by the host or by another stream fails with [`Error::InFlight`].
pub struct Tensor {
    pub(crate) storage: Arc<Storage>,
    layout: Layout,
}

impl Tensor {
    /// Allocates zeros on `device`.
    pub fn zeros(device: &Device, dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::allocate(device, Memory::Device, dtype, shape)
    }

    /// Allocates zeros in host memory that `device` can copy to and from without making the host wait.
    pub fn pinned(device: &Device, dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::allocate(device, Memory::Pinned, dtype, shape)
    }

    fn allocate(device: &Device, memory: Memory, dtype: DType, shape: &[usize]) -> Result<Self> {
        let layout = Layout::contiguous(dtype, shape)?;
        Ok(Self { storage: Storage::zeroed(device, memory, layout.span())?, layout })
    }

    /// Copies `data` to a new tensor on `device`.
    pub fn from_slice<T: Element>(device: &Device, shape: &[usize], data: &[T]) -> Result<Self> {
        if Layout::contiguous(T::DTYPE, shape)?.len() != data.len() {
            return Err(Error::argument("data", format!("has {} elements, which is not {shape:?}", data.len())));
        }
        let mut tensor = Self::zeros(device, T::DTYPE, shape)?;
        tensor.write(0, data)?;
        Ok(tensor)
    }

    /// Adopts memory that another library allocated. `owner` is dropped once nothing here uses the memory.
    ///
    /// # Safety
    /// `address` is that of a contiguous, initialised array of this type and shape on `device`, valid while
    /// `owner` lives. Nothing else writes it while Wustite uses it, or reads it while Wustite writes it, except in
    /// stream order.
    pub unsafe fn from_raw(
        device: &Device,
        address: u64,
        dtype: DType,
        shape: &[usize],
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        let layout = Layout::contiguous(dtype, shape)?;
        view::check_address(address, &layout)?;
        Ok(Self { storage: Storage::foreign(device, address, layout.span(), Box::new(owner)), layout })
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.storage.device
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.layout.dtype
    }

    /// The size of each dimension, outermost first.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// Its size in bytes.
    pub fn bytes(&self) -> usize {
        self.storage.bytes
    }

    /// All of it, for an operator to read.
    pub fn view(&self) -> View<'_> {
        View::new(Origin::Owned(&self.storage), self.storage.address, self.layout, false)
    }

    /// All of it, for an operator to read or write.
    pub fn view_mut(&mut self) -> View<'_> {
        View::new(Origin::Owned(&self.storage), self.storage.address, self.layout, true)
    }

    /// All of it, for the plan that owns it to write. The lease keeps two streams from doing so at once.
    pub(crate) fn workspace_view(&self) -> View<'_> {
        View::new(Origin::Owned(&self.storage), self.storage.address, self.layout, true)
    }

    /// Copies all the elements to the host.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.expect_element::<T>()?;
        let mut data = vec![T::zeroed(); self.layout.len()];
        self.read(0, &mut data)?;
        Ok(data)
    }

    /// Fills `data` with the elements from number `start` on.
    pub fn read<T: Element>(&self, start: usize, data: &mut [T]) -> Result<()> {
        self.expect_element::<T>()?;
        let (address, _lease) =
            self.host_access(start.saturating_mul(size_of::<T>()), size_of_val(data), Access::Read)?;
        let to = data.as_mut_ptr().expose_provenance() as u64;
        // SAFETY: both ranges are valid, and the lease keeps writers away until the copy has finished.
        unsafe { self.copy_now(to, address, size_of_val(data)) }
    }

    /// Overwrites the elements from number `start` on with `data`.
    pub fn write<T: Element>(&mut self, start: usize, data: &[T]) -> Result<()> {
        self.expect_element::<T>()?;
        self.write_bytes(start.saturating_mul(size_of::<T>()), bytemuck::cast_slice(data))
    }

    /// Overwrites the bytes from number `start` on, whatever the element type.
    pub fn write_bytes(&mut self, start: usize, data: &[u8]) -> Result<()> {
        let (address, _lease) = self.host_access(start, data.len(), Access::Write)?;
        // SAFETY: both ranges are valid, and the lease keeps everyone else away until the copy has finished.
        unsafe { self.copy_now(address, data.as_ptr().expose_provenance() as u64, data.len()) }
    }

    fn expect_element<T: Element>(&self) -> Result<()> {
        if T::DTYPE == self.dtype() {
            return Ok(());
        }
        Err(Error::argument("data", format!("has type {}, but the tensor has type {}", T::DTYPE, self.dtype())))
    }

    fn host_access(&self, start: usize, bytes: usize, access: Access) -> Result<(u64, Lease)> {
        if start.saturating_add(bytes) > self.bytes() {
            let problem = format!("has {bytes} bytes for offset {start}, but the tensor has {}", self.bytes());
            return Err(Error::argument("data", problem));
        }
        Ok((self.storage.address + start as u64, Lease::take("tensor", &self.storage, Holder::unique(), access)?))
    }

    /// # Safety
    /// One range is in this tensor and leased. The other is valid host memory outside it.
    unsafe fn copy_now(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: passed on from the caller.
        self.device().call(|driver| unsafe { driver.copy_now(self.storage.memory, to, from, bytes) })
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({} {:?} on {})", self.dtype(), self.shape(), self.device())
    }
}
