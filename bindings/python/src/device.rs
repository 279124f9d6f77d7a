//! Devices, and the streams that the caller's framework runs on.

use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use dlpark::ffi::{DLDeviceType, DLPackCurrentWorkStream};
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;
use wustite::{Device, Scope, Stream};

use crate::array::exchange_api;
use crate::error::{Result, invalid};

const MAX_GPUS: usize = 64;

/// A device, open for the life of the process, as another library's graphs may hold its kernels.
pub struct Place {
    pub device: Device,
    /// None on the CPU.
    ordinal: Option<usize>,
    /// By `CUstream`. The GIL is held whenever this is, so it is never contended.
    streams: Mutex<Vec<(usize, Stream)>>,
}

static CPU: OnceLock<Place> = OnceLock::new();
static GPUS: [OnceLock<Place>; MAX_GPUS] = [const { OnceLock::new() }; MAX_GPUS];

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Place {
    pub fn cpu() -> &'static Self {
        CPU.get_or_init(|| Self { device: Device::cpu(), ordinal: None, streams: Mutex::default() })
    }

    pub fn gpu(ordinal: usize) -> Result<&'static Self> {
        let slot =
            GPUS.get(ordinal).ok_or_else(|| invalid("device", format!("is beyond the limit of {MAX_GPUS} GPUs")))?;
        if let Some(place) = slot.get() {
            return Ok(place);
        }
        let device = Device::cuda(ordinal)?;
        Ok(slot.get_or_init(|| Self { device, ordinal: Some(ordinal), streams: Mutex::default() }))
    }

    /// From `"cpu"`, `"cuda"`, `"cuda:1"`, `1` or a `torch.device`. Plain `"cuda"` is PyTorch's current GPU.
    pub fn named(device: &Bound<'_, PyAny>) -> Result<&'static Self> {
        let name = device.str()?.to_string();
        if let Ok(ordinal) = name.strip_prefix("cuda:").unwrap_or(&name).parse() {
            return Self::gpu(ordinal);
        }
        match name.as_str() {
            "cpu" => Ok(Self::cpu()),
            "cuda" => {
                Device::cuda_count()?;
                let current =
                    |torch: Bound<'_, PyAny>| torch.getattr("cuda")?.call_method0("current_device")?.extract();
                Self::gpu(imported_torch(device.py())?.map_or(Ok(0), current)?)
            }
            _ => Err(invalid("device", format!("is {name:?}, but must be cpu, cuda or cuda:N"))),
        }
    }

    /// Issues `body` on the current stream, unless earlier work on this device has been rejected since the last call.
    ///
    /// Like any of PyTorch's own kernels, it relies on the caller to order work on different streams, and on the
    /// framework's allocator to reuse memory only in stream order.
    pub fn issue(&self, py: Python<'_>, body: impl FnOnce(&mut Scope<'_>) -> wustite::Result<()>) -> Result<()> {
        let handle = self.ordinal.map_or(Ok(0), |ordinal| current_stream(py, ordinal))?;
        let mut streams = lock(&self.streams);
        take_rejection(&streams)?;
        let index = match streams.iter().position(|stream| stream.0 == handle) {
            Some(index) => index,
            None => {
                let stream = match self.ordinal {
                    // SAFETY: the value is used only while the framework names this handle as its current stream.
                    Some(_) => unsafe { Stream::from_raw(&self.device, handle)? },
                    None => Stream::new(&self.device)?,
                };
                streams.push((handle, stream));
                streams.len() - 1
            }
        };
        // SAFETY: the device is never dropped, the host never touches a plan's tensors, and the rest is as above.
        Ok(unsafe { streams[index].1.enqueue(body) }?)
    }
}

/// From any stream, because a graph reports to the one that captured it.
fn take_rejection(streams: &[(usize, Stream)]) -> wustite::Result<()> {
    streams.iter().find_map(|stream| stream.1.take_rejection()).map_or(Ok(()), |rejection| Err(rejection.into()))
}

/// Raises MetadataError if work that has finished on a GPU was rejected. It waits only then.
#[pyfunction]
pub fn check() -> Result<()> {
    Ok(GPUS.iter().filter_map(OnceLock::get).try_for_each(|place| take_rejection(&lock(&place.streams)))?)
}

fn imported_torch(py: Python<'_>) -> PyResult<Option<Bound<'_, PyAny>>> {
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    MODULES.import(py, "sys", "modules")?.get_item(intern!(py, "torch"))
}

/// PyTorch's current stream, or the default stream in a process without PyTorch.
pub fn current_stream(py: Python<'_>, ordinal: usize) -> PyResult<usize> {
    static QUERY: OnceLock<DLPackCurrentWorkStream> = OnceLock::new();
    if let Some(Some(query)) = QUERY.get() {
        let mut stream = null_mut();
        // SAFETY: DLPack's exchange API lasts as long as the process, and the GIL is held.
        return match unsafe { query(DLDeviceType::CUDA, ordinal as i32, &mut stream) } {
            0 => Ok(stream.expose_provenance()),
            _ => Err(PyErr::take(py).unwrap_or_else(|| PyRuntimeError::new_err("PyTorch has no current stream"))),
        };
    }
    let Some(torch) = imported_torch(py)? else { return Ok(0) };
    let _ = QUERY.set(exchange_api(&torch.getattr("Tensor")?).and_then(|api| api.current_work_stream));
    torch.getattr("cuda")?.call_method1("current_stream", (ordinal,))?.getattr("cuda_stream")?.extract()
}
