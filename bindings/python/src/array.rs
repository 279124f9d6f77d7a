//! The caller's tensors, in place, through DLPack.

use dlpark::DlpackFlags;
use dlpark::ffi::{DLDataTypeCode, DLDevice, DLDeviceType, DLPACK_MAJOR_VERSION, DLPackExchangeAPI, DLTensor};
use dlpark::python::consumer::stream;
use dlpark::python::{DlpackStream, ImportedDlpack, StreamArg, dlpack_device, from_dlpack};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;
use pyo3::{ffi, intern};
use wustite::{DType, View};

use crate::device::{Place, current_stream};
use crate::error::{Failure, Result, invalid};
use crate::names::dtype_name;

const MAX_RANK: usize = 6;

pub type Object<'py> = Bound<'py, PyAny>;

/// An argument, for the length of one call.
pub struct Array<'py> {
    pub object: Object<'py>,
    pub place: &'static Place,
    view: View<'static>,
    _export: Option<ImportedDlpack>,
}

/// The C functions that a tensor class offers in place of `__dlpack__`, which is ten times slower.
pub fn exchange_api(class: &Object<'_>) -> Option<&'static DLPackExchangeAPI> {
    let capsule = class.getattr(intern!(class.py(), "__dlpack_c_exchange_api__")).ok()?;
    // SAFETY: a capsule of this name holds the table, which lasts as long as the process.
    let api = unsafe {
        let name = c"dlpack_exchange_api".as_ptr();
        let is_table = ffi::PyCapsule_IsValid(capsule.as_ptr(), name) != 0;
        is_table.then(|| &*ffi::PyCapsule_GetPointer(capsule.as_ptr(), name).cast::<DLPackExchangeAPI>())?
    };
    (api.header.version.major == DLPACK_MAJOR_VERSION).then_some(api)
}

/// Asks a producer to order its pending work before the stream that we will use.
struct CurrentStream;

// SAFETY: it names the stream that `Place::issue` launches on.
unsafe impl DlpackStream for CurrentStream {
    fn as_python_arg(&self, py: Python<'_>, device: DLDevice) -> PyResult<StreamArg> {
        Ok(stream::cuda(std::ptr::with_exposed_provenance_mut(current_stream(py, device.device_id as usize)?)))
    }
}

impl<'py> Array<'py> {
    pub fn new(argument: &str, object: &Object<'py>) -> Result<Self> {
        let unreadable = |cause: PyErr| {
            let reason = cause.value(object.py()).to_string();
            let reason = reason.lines().next().unwrap_or_default();
            Failure::from(PyTypeError::new_err(format!(
                "`{argument}` cannot be read in place through DLPack: {reason}"
            )))
        };
        if let Some(describe) = exchange_api(&object.get_type()).and_then(|api| api.dltensor_from_py_object_no_sync) {
            let mut tensor = DLTensor::default();
            // SAFETY: the function is that of the object's own class, and the GIL is held.
            if unsafe { describe(object.as_ptr().cast(), &mut tensor) } != 0 {
                return Err(unreadable(PyErr::fetch(object.py())));
            }
            // SAFETY: the description lasts until control returns to Python, and we hold the object.
            let (place, view) = unsafe { view_of(argument, &tensor)? };
            return Ok(Self { object: object.clone(), place, view, _export: None });
        }
        let on_gpu = dlpack_device(object.as_borrowed()).map_err(unreadable)?.device_type == DLDeviceType::CUDA;
        let export =
            from_dlpack(object.as_borrowed(), on_gpu.then_some(&CurrentStream as _), None).map_err(unreadable)?;
        if export.flags().contains(DlpackFlags::IS_COPIED) {
            return Err(invalid(argument, "can only be exported as a copy"));
        }
        // SAFETY: the export keeps its description and its memory alive, and we hold it.
        let (place, view) = unsafe {
            match &export {
                ImportedDlpack::Legacy(managed) => view_of(argument, &(*managed.as_ptr()).dl_tensor)?,
                ImportedDlpack::Versioned(managed) => view_of(argument, &(*managed.as_ptr()).dl_tensor)?,
            }
        };
        let view = if export.flags().contains(DlpackFlags::READ_ONLY) { view.read_only() } else { view };
        Ok(Self { object: object.clone(), place, view, _export: Some(export) })
    }

    pub fn optional(argument: &str, object: Option<&Object<'py>>) -> Result<Option<Self>> {
        object.map(|object| Self::new(argument, object)).transpose()
    }

    /// The caller's output, or else a new array of this one's library and device.
    pub fn output(&self, argument: &str, given: Option<&Object<'py>>, dtype: DType, shape: &[usize]) -> Result<Self> {
        static EMPTY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        if let Some(given) = given {
            return Self::new(argument, given);
        }
        let py = self.object.py();
        let arguments = (argument, &self.object, dtype_name(dtype), PyTuple::new(py, shape)?);
        Self::new(argument, &EMPTY.import(py, "wustite._arrays", "empty")?.call1(arguments)?)
    }

    pub fn output_like(&self, argument: &str, given: Option<&Object<'py>>) -> Result<Self> {
        self.output(argument, given, self.view.dtype(), self.view.shape())
    }

    pub fn view(&self) -> View<'_> {
        self.view
    }

    /// The size of the first dimension. An operator refuses an array that has none.
    pub fn rows(&self) -> usize {
        self.view.shape().first().copied().unwrap_or(0)
    }

    /// The size of the last dimension.
    pub fn width(&self) -> usize {
        self.view.shape().last().copied().unwrap_or(0)
    }
}

/// The view of an argument that may be absent.
pub fn view<'a>(array: &'a Option<Array<'_>>) -> Option<View<'a>> {
    array.as_ref().map(Array::view)
}

/// # Safety
/// `tensor` is a valid description, of memory that outlives the view.
unsafe fn view_of(argument: &str, tensor: &DLTensor) -> Result<(&'static Place, View<'static>)> {
    let place = match tensor.device.device_type {
        DLDeviceType::CPU | DLDeviceType::CUDAHOST => Place::cpu(),
        DLDeviceType::CUDA => Place::gpu(tensor.device.device_id as usize)?,
        other => return Err(invalid(argument, format!("is on DLPack device type {}, not the CPU or CUDA", other.0))),
    };
    let dtype = match (tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes) {
        (DLDataTypeCode::BFLOAT, 16, 1) => DType::BF16,
        (DLDataTypeCode::FLOAT, 16, 1) => DType::F16,
        (DLDataTypeCode::FLOAT, 32, 1) => DType::F32,
        (DLDataTypeCode::INT, 32, 1) => DType::I32,
        (DLDataTypeCode::INT, 64, 1) => DType::I64,
        (DLDataTypeCode::UINT, 64, 1) => DType::U64,
        (DLDataTypeCode::UINT, 8, 1) => DType::U8,
        (code, bits, _) => {
            let kind = ["int", "uint", "float", "handle", "bfloat", "complex", "bool"].get(usize::from(code.0));
            return Err(invalid(
                argument,
                format!("has type {}{bits}, which no operator takes", kind.unwrap_or(&"float")),
            ));
        }
    };
    let rank = tensor.ndim as usize;
    if rank > MAX_RANK {
        return Err(invalid(argument, format!("has {rank} dimensions, but the limit is {MAX_RANK}")));
    }
    let (mut shape, mut strides, mut packed) = ([0; MAX_RANK], [0; MAX_RANK], 1i64);
    for dim in (0..rank).rev() {
        // SAFETY: `shape` has `ndim` entries, and so has `strides` unless it is null.
        let (size, stride) = unsafe {
            (*tensor.shape.add(dim), if tensor.strides.is_null() { packed } else { *tensor.strides.add(dim) })
        };
        if stride < 0 && size > 1 {
            return Err(invalid(argument, format!("has a negative stride in dimension {dim}")));
        }
        (shape[dim], strides[dim], packed) =
            (size as usize, stride.unsigned_abs() as usize, packed.saturating_mul(size));
    }
    let address = (tensor.data.expose_provenance() as u64).wrapping_add(tensor.byte_offset);
    // SAFETY: passed on from the caller. See `Place::issue` for work that is still in flight after the call.
    let view = unsafe { View::from_raw(&place.device, address, dtype, &shape[..rank], &strides[..rank]) };
    Ok((place, view.map_err(|error| invalid(argument, format!("is unusable: its {error}")))?))
}
