//! Arguments made of dense rows, as the pointwise kernels and their CPU paths take them.

use std::fmt;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use rayon::prelude::*;
use wustite_kernels::pointwise;
use wustite_simt::{Global, Kernel};

use crate::runtime::Function;
use crate::tensor::check::ANY;
use crate::{DType, Device, Element, Error, Result, Scope, View};

/// Kernels number their threads, and divide, in 31 bits.
pub(crate) const MAX_COUNT: usize = i32::MAX as usize;

/// Below this many elements, handing work to another thread costs more than doing it.
const ELEMENTS_FOR_A_THREAD: usize = 1 << 15;

/// An admitted view of up to three dimensions. Rows are numbered through all but the last.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rows {
    pub raw: pointwise::Rows,
    pub dtype: DType,
    /// Rows for each outer index.
    pub inner: usize,
    pub count: usize,
    pub width: usize,
    /// Whether every row starts on a multiple of 16 bytes.
    pub aligned: bool,
}

impl Scope<'_> {
    pub(crate) fn read_rows(&mut self, argument: &'static str, view: &View<'_>) -> Result<Rows> {
        Rows::new(argument, view, self.read(argument, view)?)
    }

    pub(crate) fn write_rows(&mut self, argument: &'static str, view: &View<'_>) -> Result<Rows> {
        Rows::new(argument, view, self.write(argument, view)?)
    }

    /// Admits a contiguous vector of `len` elements, or of [`ANY`] number.
    pub(crate) fn read_vector<T: Element>(
        &mut self,
        argument: &'static str,
        view: &View<'_>,
        len: usize,
    ) -> Result<Global<T>> {
        view.expect(argument, T::DTYPE, [len])?;
        view.expect_contiguous(argument)?;
        self.read(argument, view)
    }

    pub(crate) fn write_vector<T: Element>(
        &mut self,
        argument: &'static str,
        view: &View<'_>,
        len: usize,
    ) -> Result<Global<T>> {
        self.read_vector::<T>(argument, view, len)?;
        self.write(argument, view)
    }

    /// Admits a weight, or a table of them. The CPU takes any floating-point type, so that a checkpoint's own
    /// memory serves F32 activations.
    pub(crate) fn read_weight<const RANK: usize>(
        &mut self,
        argument: &'static str,
        view: &View<'_>,
        dtype: DType,
        shape: [usize; RANK],
    ) -> Result<Rows> {
        let converts = self.device().is_cpu() && is_float(view.dtype());
        view.expect(argument, if converts { view.dtype() } else { dtype }, shape)?;
        self.read_rows(argument, view)
    }
}

impl Rows {
    fn new(argument: &'static str, view: &View<'_>, base: Global<u8>) -> Result<Self> {
        view.expect_aligned_rows(argument, 1)?;
        let ([outer, inner, width], [outer_stride, inner_stride]) = match (view.shape(), view.strides()) {
            (&[width], _) => ([1, 1, width], [0, 0]),
            (&[outer, width], &[stride, _]) => ([outer, 1, width], [stride, 0]),
            (&[outer, inner, width], &[first, second, _]) => ([outer, inner, width], [first, second]),
            (shape, _) => return Err(Error::argument(argument, format!("has shape {shape:?}, not 1 to 3 dimensions"))),
        };
        let (dtype, bytes) = (view.dtype(), |stride: usize| (stride * view.dtype().size()) as u64);
        let raw = pointwise::Rows { base, outer_stride: bytes(outer_stride), inner_stride: bytes(inner_stride) };
        Ok(Self { raw, dtype, inner, count: outer * inner, width, aligned: view.has_aligned_rows(16) })
    }

    /// The address of a row.
    pub fn address(&self, row: usize) -> u64 {
        assert!(row < self.count);
        let (outer, inner) = ((row / self.inner) as u64, (row % self.inner) as u64);
        self.raw.base.address() + outer * self.raw.outer_stride + inner * self.raw.inner_stride
    }

    /// Widens a row.
    ///
    /// # Safety
    /// The rows are admitted on the CPU, and no other thread is writing this one.
    pub unsafe fn load(&self, row: usize, to: &mut [f32]) {
        // SAFETY: the row holds `width` elements of its type.
        unsafe { load_at(self.address(row), self.dtype, &mut to[..self.width]) }
    }

    /// Rounds values into a row.
    ///
    /// # Safety
    /// The rows are admitted for writing on the CPU, and no other thread is using this one.
    pub unsafe fn store(&self, row: usize, from: &[f32]) {
        // SAFETY: passed on from the caller.
        unsafe { store_at(self.address(row), self.dtype, &from[..self.width]) }
    }
}

/// Widens values from memory.
///
/// # Safety
/// `address` is host memory with as many elements of `dtype`, which nothing is writing.
pub(crate) unsafe fn load_at(address: u64, dtype: DType, to: &mut [f32]) {
    // SAFETY: passed on from the caller.
    unsafe {
        match dtype {
            DType::BF16 => host_slice::<bf16>(Global::at(address), to.len()).convert_to_f32_slice(to),
            DType::F16 => host_slice::<f16>(Global::at(address), to.len()).convert_to_f32_slice(to),
            DType::F32 => to.copy_from_slice(host_slice(Global::at(address), to.len())),
            other => unreachable!("{other} passed a check for floating point"),
        }
    }
}

/// Rounds values into memory.
///
/// # Safety
/// `address` is host memory for as many elements of `dtype`, which nothing else is using.
pub(crate) unsafe fn store_at(address: u64, dtype: DType, from: &[f32]) {
    // SAFETY: passed on from the caller.
    unsafe {
        match dtype {
            DType::BF16 => host_slice_mut::<bf16>(Global::at(address), from.len()).convert_from_f32_slice(from),
            DType::F16 => host_slice_mut::<f16>(Global::at(address), from.len()).convert_from_f32_slice(from),
            DType::F32 => host_slice_mut(Global::at(address), from.len()).copy_from_slice(from),
            other => unreachable!("{other} passed a check for floating point"),
        }
    }
}

/// # Safety
/// `start` is host memory that holds `len` elements, which nothing writes while the slice lives.
pub(crate) unsafe fn host_slice<'a, T>(start: Global<T>, len: usize) -> &'a [T] {
    let start = std::ptr::with_exposed_provenance(start.address() as usize);
    // SAFETY: passed on from the caller. An empty view may have any address.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, len) } }
}

/// # Safety
/// `start` is host memory that holds `len` elements, which nothing else uses while the slice lives.
pub(crate) unsafe fn host_slice_mut<'a, T>(start: Global<T>, len: usize) -> &'a mut [T] {
    let start = std::ptr::with_exposed_provenance_mut(start.address() as usize);
    // SAFETY: passed on from the caller. An empty view may have any address.
    if len == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(start, len) } }
}

/// Calls `body` once with each number below `count` and `scratch` floats, on several threads if that pays.
/// `cost` is the number of elements that a call touches.
pub(crate) fn for_each_row(count: usize, cost: usize, scratch: usize, body: impl Fn(usize, &mut [f32]) + Sync) {
    let least = ELEMENTS_FOR_A_THREAD.div_ceil(cost.max(1));
    if count < 2 * least {
        let mut scratch = vec![0.0; scratch];
        (0..count).for_each(|row| body(row, &mut scratch));
    } else {
        let rows = (0..count).into_par_iter().with_min_len(least);
        rows.for_each_init(|| vec![0.0; scratch], |scratch, row| body(row, scratch));
    }
}

fn is_float(dtype: DType) -> bool {
    matches!(dtype, DType::BF16 | DType::F16 | DType::F32)
}

/// Checks that an operator takes `dtype` on `device`. The CPU always takes F32.
pub(crate) fn expect_float(operator: &str, dtype: DType, device: &Device, f32_on_gpu: bool) -> Result<()> {
    let takes_f32 = f32_on_gpu || device.is_cpu();
    if is_float(dtype) && (dtype != DType::F32 || takes_f32) {
        return Ok(());
    }
    let types = if takes_f32 { "BF16, F16 or F32" } else { "BF16 or F16" };
    Err(Error::Unsupported(format!("{operator} on {device} takes {types}, not {dtype}")))
}

/// Checks a size in a spec.
pub(crate) fn expect_size(argument: &'static str, size: usize, most: usize) -> Result<()> {
    if (1..=most).contains(&size) {
        return Ok(());
    }
    Err(Error::argument(argument, format!("is {size}, but must be from 1 to {most}")))
}

/// Checks the number of rows, chunks or threads in one launch.
pub(crate) fn launch_count(argument: &'static str, count: usize) -> Result<u32> {
    if count <= MAX_COUNT {
        return Ok(count as u32);
    }
    Err(Error::argument(argument, format!("is too large for one call: {count} pieces of work, of {MAX_COUNT}")))
}

/// Checks that `view` has two dimensions, of which the last is `width` or [`ANY`], and returns the first.
pub(crate) fn expect_matrix(argument: &'static str, view: &View<'_>, dtype: DType, width: usize) -> Result<usize> {
    Ok(view.expect(argument, dtype, [ANY, width])?[0])
}

/// An operator's kernel for rows that are whole 16-byte chunks, and its kernel for any others.
#[derive(Debug)]
pub(crate) struct Kernels<P> {
    vector: Function<P>,
    scalar: Function<P>,
}

impl<P> Kernels<P> {
    /// None on the CPU.
    pub fn load(device: &Device, [vector, scalar]: [&'static Kernel<P>; 2], shared: u32) -> Result<Option<Self>> {
        if device.is_cpu() {
            return Ok(None);
        }
        Ok(Some(Self { vector: device.function(vector, shared)?, scalar: device.function(scalar, shared)? }))
    }

    /// The kernel, and the elements in its chunks.
    pub fn pick(&self, vector: bool) -> (&Function<P>, usize) {
        if vector { (&self.vector, 8) } else { (&self.scalar, 1) }
    }

    /// Ends the description of a plan.
    pub fn describe(kernels: &Option<Self>, device: &Device, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, " on {device}")?;
        kernels.iter().try_for_each(|Self { vector, scalar }| write!(f, ": {vector:?}, or {scalar:?} if unaligned"))
    }
}
