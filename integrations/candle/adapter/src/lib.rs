//! Runs Wustite's operators on candle's CUDA tensors, in place and on candle's stream.
//!
//! ```no_run
//! use candle_core::{DType, Device, Error, Tensor};
//!
//! let gpu = Device::new_cuda(0)?;
//! let (x, weight) = (Tensor::ones((8, 1024), DType::BF16, &gpu)?, Tensor::ones(1024, DType::BF16, &gpu)?);
//! let out = x.zeros_like()?;
//! let spec = wustite::RmsNormSpec::new(wustite::DType::BF16, 1024);
//! let norm = spec.plan(wustite_candle::device(&gpu)?).map_err(Error::wrap)?;
//! // SAFETY: the plan is used on this stream alone.
//! unsafe { wustite_candle::enqueue([&x, &weight, &out], |s, [x, weight, out]| norm.run(s, x, weight, out))? };
//! # Ok::<(), Error>(())
//! ```
#![warn(missing_docs)]

use std::cell::RefCell;
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::driver::{CudaStream, DevicePtr};
use candle_core::{Device, Error, Result, Storage, Tensor, bail};
use wustite::{DType, Scope, Stream, View};

thread_local! {
    /// For each thread, because candle's default stream is a different one on each.
    static STREAMS: RefCell<Vec<(Stream, Arc<CudaStream>)>> = const { RefCell::new(Vec::new()) };
}

/// The same GPU, to make plans for. It stays open for the life of the process.
pub fn device(device: &Device) -> Result<&'static wustite::Device> {
    static OPEN: Mutex<Vec<(usize, &wustite::Device)>> = Mutex::new(Vec::new());
    let ordinal = device.as_cuda_device()?.cuda_stream().context().ordinal();
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(&(_, known)) = open.iter().find(|known| known.0 == ordinal) {
        return Ok(known);
    }
    let opened = Box::leak(Box::new(wustite::Device::cuda(ordinal).map_err(Error::wrap)?));
    open.push((ordinal, opened));
    Ok(opened)
}

/// The type of a tensor's view. U32, which candle uses for indices, is read as I32.
pub fn dtype(dtype: candle_core::DType) -> Result<DType> {
    use candle_core::DType::*;
    Ok(match dtype {
        BF16 => DType::BF16,
        F16 => DType::F16,
        F32 => DType::F32,
        I32 | U32 => DType::I32,
        I64 => DType::I64,
        U8 => DType::U8,
        other => bail!("no operator of Wustite's takes {other:?}"),
    })
}

/// Issues `body` on the tensors' stream, with a writable view of each. It copies nothing and never waits.
///
/// Bad metadata that a kernel finds fails a later call on this thread, which then issues nothing.
///
/// # Safety
/// That of [`Stream::enqueue`], for the plans and tensors of Wustite's that `body` uses. The views are used only in
/// `body`'s scope, and no other stream uses a tensor that `body` writes, except in an order that the caller arranges.
pub unsafe fn enqueue<const N: usize, T>(
    tensors: [&Tensor; N],
    body: impl FnOnce(&mut Scope<'_>, [View<'_>; N]) -> wustite::Result<T>,
) -> Result<T> {
    let Some(first) = tensors.first() else { bail!("there is no tensor to take the stream from") };
    if let Some(other) = tensors.iter().find(|tensor| !tensor.device().same_device(first.device())) {
        bail!("the tensors are on both {:?} and {:?}", first.device(), other.device());
    }
    let (gpu, theirs) = (device(first.device())?, first.device().as_cuda_device()?.cuda_stream());
    let storages = tensors.map(Tensor::storage_and_layout);
    // Dropped after the launch, which lets cudarc record the use when it manages several streams.
    let mut uses = Vec::with_capacity(N);
    let mut views = [View::from_slice::<u8>(&[]); N];
    for ((view, tensor), (storage, layout)) in views.iter_mut().zip(tensors).zip(&storages) {
        let (Storage::Cuda(storage), dtype) = (&**storage, dtype(tensor.dtype())?) else {
            bail!("a tensor is not on a GPU")
        };
        let (start, usage) = match &storage.slice {
            CudaStorageSlice::BF16(slice) => slice.device_ptr(&theirs),
            CudaStorageSlice::F16(slice) => slice.device_ptr(&theirs),
            CudaStorageSlice::F32(slice) => slice.device_ptr(&theirs),
            CudaStorageSlice::I32(slice) => slice.device_ptr(&theirs),
            CudaStorageSlice::U32(slice) => slice.device_ptr(&theirs),
            CudaStorageSlice::I64(slice) => slice.device_ptr(&theirs),
            CudaStorageSlice::U8(slice) => slice.device_ptr(&theirs),
            _ => bail!("a tensor's storage does not have its type"),
        };
        uses.push(usage);
        let address = start + (layout.start_offset() * dtype.size()) as u64;
        // SAFETY: the layout lies in the storage, which candle frees in the order of this stream.
        *view = unsafe { View::from_raw(gpu, address, dtype, layout.dims(), layout.stride()) }.map_err(Error::wrap)?;
    }
    // SAFETY: the device is never closed, and the caller vouches for the rest.
    with_stream(gpu, &theirs, |stream| unsafe { stream.enqueue(|scope| body(scope, views)) }).map_err(Error::wrap)
}

fn with_stream<T>(
    gpu: &wustite::Device,
    theirs: &Arc<CudaStream>,
    body: impl FnOnce(&mut Stream) -> wustite::Result<T>,
) -> wustite::Result<T> {
    STREAMS.with_borrow_mut(|streams| {
        let index = match streams.iter().position(|known| Arc::ptr_eq(&known.1, theirs)) {
            Some(index) => index,
            None => {
                streams.retain(|known| Arc::strong_count(&known.1) > 1);
                // SAFETY: the entry keeps candle's stream alive, and stays on this thread.
                streams
                    .push((unsafe { Stream::from_raw(gpu, theirs.cu_stream().expose_provenance())? }, theirs.clone()));
                streams.len() - 1
            }
        };
        let stream = &mut streams[index].0;
        stream.take_rejection().map_or_else(|| body(stream), |rejection| Err(rejection.into()))
    })
}
