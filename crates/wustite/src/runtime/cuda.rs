//! The NVIDIA driver.

use std::collections::HashMap;
use std::collections::hash_map::Entry as MapEntry;
use std::ffi::{CStr, CString, c_void};
use std::ptr::{null, null_mut};
use std::sync::Mutex;
use std::time::Duration;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUfunction_attribute, CUresult};
use wustite_simt::Entry;
use wustite_simt::tma::{MapLayout, TensorMap};

use self::late::LATE;
use super::driver::{Driver, Handle, Launch, Memory, Rows};
use super::{images, lock};
use crate::graph::{Node, Refusal};
use crate::{DeviceInfo, Error, KernelSet, Result};

/// The portable set's PTX is older than this, but the runtime uses CUDA 12's entry points.
const PORTABLE_DRIVER: u32 = 12000;
/// The Hopper cubins come from CUDA 13.0's assembler.
const HOPPER_DRIVER: u32 = 13000;

/// Calls a driver function, and turns its status into a `Result`.
macro_rules! cuda {
    ($call:ident($($argument:expr),* $(,)?)) => {
        check(stringify!($call), sys::$call($($argument),*))
    };
}

mod late;
mod nodes;

/// What the driver has handed back from other libraries' graphs. It does so on a thread that may not call it, so the
/// resources wait here for the next allocation or capture.
static DETACHED: Mutex<Vec<Box<dyn Send + Sync>>> = Mutex::new(Vec::new());

unsafe extern "C" fn detach(resources: *mut c_void) {
    // SAFETY: `attach` leaked this box, and the driver hands it back once.
    lock(&DETACHED).push(*unsafe { Box::from_raw(resources.cast()) });
}

fn drop_detached() {
    let detached = std::mem::take(&mut *lock(&DETACHED));
    drop(detached);
}

fn missing(call: &'static str) -> Error {
    Error::Driver { call, cause: "the driver has no such function".to_owned() }
}

pub(crate) fn check(call: &'static str, status: CUresult) -> Result<()> {
    use CUresult::*;
    match status {
        CUDA_SUCCESS => Ok(()),
        // The driver documents these as ending the context.
        CUDA_ERROR_ILLEGAL_ADDRESS
        | CUDA_ERROR_LAUNCH_TIMEOUT
        | CUDA_ERROR_ASSERT
        | CUDA_ERROR_HARDWARE_STACK_ERROR
        | CUDA_ERROR_ILLEGAL_INSTRUCTION
        | CUDA_ERROR_MISALIGNED_ADDRESS
        | CUDA_ERROR_INVALID_ADDRESS_SPACE
        | CUDA_ERROR_INVALID_PC
        | CUDA_ERROR_LAUNCH_FAILED
        | CUDA_ERROR_ECC_UNCORRECTABLE => Err(Error::DeviceLost(format!("{call} reported {status:?}"))),
        _ => Err(Error::Driver { call, cause: format!("{status:?}") }),
    }
}

/// Starts the driver, and returns its version.
pub(crate) fn start() -> Result<u32> {
    // cudarc's own check is compiled out when another crate asks it to link the driver.
    // SAFETY: the driver's library is meant to be loaded at run time.
    let library = unsafe { libloading::Library::new(if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" }) };
    if library.is_err() {
        return Err(Error::NoDevice("the NVIDIA driver (libcuda) is not installed".to_owned()));
    }
    let mut version = 0;
    // SAFETY: the library is present, and every version of it has these two functions.
    let started = unsafe {
        cuda!(cuDriverGetVersion(&mut version))?;
        cuda!(cuInit(0))
    };
    if (1..PORTABLE_DRIVER).contains(&(version as u32)) {
        return Err(Error::DriverTooOld { found: version as u32, needed: PORTABLE_DRIVER });
    }
    started.map_err(|error| Error::NoDevice(error.to_string()))?;
    Ok(version as u32)
}

pub(super) fn device_count() -> Result<usize> {
    start()?;
    let mut count = 0;
    // SAFETY: the driver has started.
    unsafe { cuda!(cuDeviceGetCount(&mut count))? };
    Ok(count as usize)
}

fn choose_set(capability: (u32, u32), driver: u32, wanted: Option<KernelSet>) -> Result<KernelSet> {
    let (major, minor) = capability;
    let unfit = |need| Error::Unsupported(format!("this GPU has compute capability {major}.{minor}, but {need}"));
    match wanted {
        _ if major < 8 => Err(unfit("the kernels need 8.0 or later")),
        Some(KernelSet::Hopper) if capability != (9, 0) => Err(unfit("the Hopper kernels need 9.0")),
        Some(KernelSet::Hopper) if driver < HOPPER_DRIVER => {
            Err(Error::DriverTooOld { found: driver, needed: HOPPER_DRIVER })
        }
        Some(set) => Ok(set),
        None if capability == (9, 0) && driver >= HOPPER_DRIVER => Ok(KernelSet::Hopper),
        None => Ok(KernelSet::Portable),
    }
}

pub(super) struct CudaDriver {
    device: sys::CUdevice,
    context: Handle,
    set: KernelSet,
    shared_memory: u32,
    /// For zeroing and for the host's own copies. It never waits for another stream.
    service: Option<Handle>,
    modules: Mutex<HashMap<&'static str, Handle>>,
}

/// Keeps a context current, and puts back the one that the caller's thread had.
pub(crate) struct Bound(sys::CUcontext);

impl Drop for Bound {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: this context was current on this thread a moment ago.
            let _ = unsafe { sys::cuCtxSetCurrent(self.0) };
        }
    }
}

impl Handle {
    pub(crate) fn raw<T>(self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.0)
    }

    /// The handle that `create` writes.
    pub(crate) fn created<T>(create: impl FnOnce(*mut *mut T) -> Result<()>) -> Result<Self> {
        let mut raw = null_mut();
        create(&mut raw).map(|()| Self(raw.expose_provenance()))
    }
}

impl CudaDriver {
    pub fn open(ordinal: usize, wanted: Option<KernelSet>) -> Result<(Self, DeviceInfo)> {
        let (driver_version, count) = (start()?, device_count()?);
        if ordinal >= count {
            return Err(Error::NoDevice(format!("there is no GPU {ordinal}: the driver sees {count}")));
        }
        let (mut device, mut name, mut total_memory) = (0, [0u8; 256], 0);
        // SAFETY: the driver has started, and each pointer is to a local of the right size.
        unsafe {
            cuda!(cuDeviceGet(&mut device, ordinal as i32))?;
            cuda!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device))?;
            cuda!(cuDeviceTotalMem_v2(&mut total_memory, device))?;
        }
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: as above.
            unsafe { cuda!(cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value as u32)
        };
        let compute_capability = (
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        );
        let set = choose_set(compute_capability, driver_version, wanted)?;
        let shared_memory = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        let info = DeviceInfo {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            compute_capability,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_memory,
            total_memory,
            driver_version,
            kernel_set: Some(set),
        };
        // SAFETY: `device` is valid. `Drop` releases the context.
        let context = Handle::created(|context| unsafe { cuda!(cuDevicePrimaryCtxRetain(context, device)) })?;
        let mut driver = Self { device, context, set, shared_memory, service: None, modules: Mutex::default() };
        driver.service = Some(driver.create_stream()?);
        Ok((driver, info))
    }

    /// Runs `call` with this device's context current.
    fn bound<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut previous = null_mut();
        // SAFETY: the context is retained for as long as `self` lives.
        let _bound = unsafe {
            cuda!(cuCtxGetCurrent(&mut previous))?;
            if previous == self.context.raw() {
                Bound(null_mut())
            } else {
                cuda!(cuCtxSetCurrent(self.context.raw()))?;
                Bound(previous)
            }
        };
        call()
    }

    /// Runs `call` with the calls allowed that another library's capture would forbid, and fail on.
    fn relaxed<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: only swaps a setting of this thread's with a local.
        let mut exchange = || unsafe { cuda!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
        self.bound(|| {
            exchange()?;
            let result = call();
            let _ = exchange();
            result
        })
    }

    fn service(&self) -> sys::CUstream {
        self.service.map_or(null_mut(), Handle::raw)
    }

    fn module(&self, family: &'static str) -> Result<Handle> {
        match lock(&self.modules).entry(family) {
            MapEntry::Occupied(loaded) => Ok(*loaded.get()),
            MapEntry::Vacant(vacant) => {
                let image = images::unpack(family, self.set)?;
                // SAFETY: the image is a cubin or terminated PTX text, which the driver copies.
                let load = |module| unsafe { cuda!(cuModuleLoadData(module, image.as_ptr().cast())) };
                Ok(*vacant.insert(Handle::created(load)?))
            }
        }
    }
}

impl Drop for CudaDriver {
    fn drop(&mut self) {
        // SAFETY: everything that could use these holds a `Device`, and the last one has gone.
        unsafe {
            let _ = self.relaxed(|| lock(&self.modules).values().try_for_each(|m| cuda!(cuModuleUnload(m.raw()))));
            self.service.inspect(|&stream| self.destroy_stream(stream));
            let _ = sys::cuDevicePrimaryCtxRelease_v2(self.device);
        }
    }
}

/// Calls a driver function in this device's context.
macro_rules! bound {
    ($driver:ident, $($call:tt)*) => {
        // SAFETY: the contract of `Driver` covers handles and addresses. Other pointers are to live locals.
        $driver.bound(|| unsafe { cuda!($($call)*) })
    };
}

/// Like `bound`, for calls that allocate, free or wait.
macro_rules! relaxed {
    ($driver:ident, $($call:tt)*) => {
        // SAFETY: as in `bound`.
        $driver.relaxed(|| unsafe { cuda!($($call)*) })
    };
}

impl Driver for CudaDriver {
    fn allocate_zeroed(&self, memory: Memory, bytes: usize) -> Result<u64> {
        drop_detached();
        let full = |name| {
            move |error| match error {
                Error::Driver { cause, .. } if cause.ends_with("OUT_OF_MEMORY") => {
                    Error::OutOfMemory { memory: name, bytes }
                }
                other => other,
            }
        };
        if memory == Memory::Pinned {
            let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
            let allocate = |start| relaxed!(self, cuMemHostAlloc(start, bytes, flags));
            let start = Handle::created(allocate).map_err(full("pinned host"))?;
            // SAFETY: the allocation is new and this long.
            unsafe { start.raw::<u8>().write_bytes(0, bytes) };
            return Ok(start.0 as u64);
        }
        let mut address = 0;
        relaxed!(self, cuMemAlloc_v2(&mut address, bytes)).map_err(full("GPU"))?;
        let zeroed = bound!(self, cuMemsetD8Async(address, 0, bytes, self.service()))
            .and_then(|()| relaxed!(self, cuStreamSynchronize(self.service())));
        // SAFETY: nobody else has seen the address.
        zeroed.map(|()| address).inspect_err(|_| unsafe { self.free(memory, address) })
    }

    unsafe fn free(&self, memory: Memory, address: u64) {
        let _ = match memory {
            Memory::Device => relaxed!(self, cuMemFree_v2(address)),
            Memory::Pinned => relaxed!(self, cuMemFreeHost(Handle(address as usize).raw())),
        };
    }

    fn in_cuda_context(&self, call: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        self.relaxed(call)
    }

    fn free_memory(&self) -> Result<Option<usize>> {
        let (mut free, mut total) = (0, 0);
        bound!(self, cuMemGetInfo_v2(&mut free, &mut total)).map(|()| Some(free))
    }

    unsafe fn copy_now(&self, memory: Memory, to: u64, from: u64, bytes: usize) -> Result<()> {
        if memory == Memory::Pinned || bytes == 0 {
            // SAFETY: both are host ranges, which the caller vouches for.
            unsafe { super::host::copy_bytes(to, from, bytes) };
            return Ok(());
        }
        relaxed!(self, cuMemcpyAsync(to, from, bytes, self.service()))?;
        relaxed!(self, cuStreamSynchronize(self.service()))
    }

    fn create_stream(&self) -> Result<Handle> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        Handle::created(|stream| bound!(self, cuStreamCreate(stream, flags)))
    }

    unsafe fn destroy_stream(&self, stream: Handle) {
        let _ = bound!(self, cuStreamDestroy_v2(stream.raw()));
    }

    unsafe fn synchronize(&self, stream: Handle) -> Result<()> {
        relaxed!(self, cuStreamSynchronize(stream.raw()))
    }

    unsafe fn copy(&self, stream: Handle, rows: Rows) -> Result<()> {
        if rows.count == 1 {
            return bound!(self, cuMemcpyAsync(rows.to, rows.from, rows.bytes, stream.raw()));
        }
        let copy = sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            srcHost: null(),
            srcDevice: rows.from,
            srcArray: null_mut(),
            srcPitch: rows.from_pitch,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            dstHost: null_mut(),
            dstDevice: rows.to,
            dstArray: null_mut(),
            dstPitch: rows.to_pitch,
            WidthInBytes: rows.bytes,
            Height: rows.count,
        };
        bound!(self, cuMemcpy2DAsync_v2(&copy, stream.raw()))
    }

    unsafe fn fill(&self, stream: Handle, address: u64, byte: u8, bytes: usize) -> Result<()> {
        bound!(self, cuMemsetD8Async(address, byte, bytes, stream.raw()))
    }

    fn create_event(&self, timed: bool) -> Result<Handle> {
        let flags = if timed { 0 } else { sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32 };
        Handle::created(|event| bound!(self, cuEventCreate(event, flags)))
    }

    unsafe fn destroy_event(&self, event: Handle) {
        let _ = bound!(self, cuEventDestroy_v2(event.raw()));
    }

    unsafe fn record(&self, stream: Handle, event: Handle) -> Result<()> {
        bound!(self, cuEventRecord(event.raw(), stream.raw()))
    }

    unsafe fn has_happened(&self, event: Handle) -> Result<bool> {
        // SAFETY: the caller vouches for the event.
        self.relaxed(|| match unsafe { sys::cuEventQuery(event.raw()) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check("cuEventQuery", status).map(|()| true),
        })
    }

    unsafe fn wait(&self, event: Handle) -> Result<()> {
        relaxed!(self, cuEventSynchronize(event.raw()))
    }

    unsafe fn stream_wait(&self, stream: Handle, event: Handle) -> Result<()> {
        bound!(self, cuStreamWaitEvent(stream.raw(), event.raw(), 0))
    }

    unsafe fn elapsed(&self, start: Handle, end: Handle) -> Result<Duration> {
        // SAFETY: the caller vouches for the events.
        self.bound(|| match unsafe { cudarc::driver::result::event::elapsed(start.raw(), end.raw()) } {
            Ok(milliseconds) => Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3)),
            Err(error) => check("cuEventElapsedTime", error.0).map(|()| Duration::ZERO),
        })
    }

    fn load(&self, entry: &'static Entry) -> Result<Handle> {
        use CUfunction_attribute::*;
        let module = self.relaxed(|| self.module(entry.family()))?;
        let name = CString::new(entry.name).unwrap_or_default();
        let function = Handle::created(|found| bound!(self, cuModuleGetFunction(found, module.raw(), name.as_ptr())))?;
        let set = |attribute, value: u32| bound!(self, cuFuncSetAttribute(function.raw(), attribute, value as i32));
        set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, self.shared_memory)?;
        // One split of L1 and shared memory for all kernels: an SM must drain to change it, which would stop a
        // kernel from starting beside the one before it.
        set(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
        Ok(function)
    }

    fn encode_tensor_map(&self, layout: &MapLayout) -> Result<TensorMap> {
        #[repr(align(128))]
        struct Aligned(TensorMap);
        let mut map = Aligned(TensorMap::default());
        bound!(
            self,
            cuTensorMapEncodeTiled(
                (&raw mut map).cast(),
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                4,
                Handle(layout.address as usize).raw(),
                layout.sizes.as_ptr(),
                layout.strides.as_ptr(),
                layout.box_sizes.as_ptr(),
                [1; 4].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )?;
        Ok(map.0)
    }

    unsafe fn launch(&self, stream: Handle, launch: &Launch<'_>) -> Result<()> {
        // SAFETY: zeros are valid for the attribute's id and for its union of plain values.
        let mut early: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        early.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        early.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0],
            gridDimY: launch.grid[1],
            gridDimZ: 1,
            blockDimX: launch.entry.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes,
            hStream: stream.raw(),
            attrs: &mut early,
            numAttrs: launch.early as u32,
        };
        let mut params = [launch.params.as_ptr().cast::<c_void>().cast_mut()];
        bound!(self, cuLaunchKernelEx(&config, launch.function.raw(), params.as_mut_ptr(), null_mut()))
    }

    unsafe fn begin_capture(&self, stream: Handle) -> Result<()> {
        // Relaxed, so that allocating or dropping a tensor meanwhile, on any thread, does not spoil the capture.
        bound!(self, cuStreamBeginCapture_v2(stream.raw(), sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED))
    }

    unsafe fn end_capture(&self, stream: Handle) -> Result<Handle> {
        Handle::created(|graph| bound!(self, cuStreamEndCapture(stream.raw(), graph)))
    }

    unsafe fn capturing(&self, stream: Handle) -> Result<Option<Handle>> {
        const CALL: &str = "cuStreamGetCaptureInfo";
        const ACTIVE: u32 = 1;
        let (info, mut status, mut graph) = (LATE.capture_info.ok_or_else(|| missing(CALL))?, 0, null_mut());
        self.bound(|| {
            // SAFETY: the caller vouches for the stream, and the outputs are locals or left out.
            check(CALL, unsafe { info(stream.raw(), &mut status, null_mut(), &mut graph, null_mut(), null_mut()) })
        })?;
        Ok((status == ACTIVE).then(|| Handle(graph.expose_provenance())))
    }

    unsafe fn attach(&self, graph: Handle, resources: Box<dyn Send + Sync>) -> Result<()> {
        drop_detached();
        let resources = Box::into_raw(Box::new(resources)).cast();
        let flags = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let object =
            Handle::created(|object| bound!(self, cuUserObjectCreate(object, resources, Some(detach), 1, flags)))?;
        let flags = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        bound!(self, cuGraphRetainUserObject(graph.raw(), object.raw(), 1, flags))
    }

    unsafe fn nodes(&self, graph: Handle, describe: bool) -> Result<Vec<Node>> {
        // SAFETY: the caller vouches for the graph.
        self.bound(|| unsafe { nodes::read(graph.raw(), describe) })
    }

    unsafe fn clone_graph(&self, graph: Handle) -> Result<Handle> {
        Handle::created(|clone| bound!(self, cuGraphClone(clone, graph.raw())))
    }

    unsafe fn destroy_graph(&self, graph: Handle) {
        let _ = bound!(self, cuGraphDestroy(graph.raw()));
    }

    unsafe fn instantiate(&self, graph: Handle) -> Result<Handle> {
        Handle::created(|executable| bound!(self, cuGraphInstantiateWithFlags(executable, graph.raw(), 0)))
    }

    unsafe fn update(&self, executable: Handle, graph: Handle) -> Result<Option<Refusal>> {
        // `CUgraphExecUpdateResultInfo`, whose first 32 bits are the reason.
        let mut info = [0u64; 3];
        self.bound(|| {
            // SAFETY: the caller vouches for the handles, and `info` has the size and alignment of the driver's struct.
            match unsafe { sys::cuGraphExecUpdate_v2(executable.raw(), graph.raw(), info.as_mut_ptr().cast()) } {
                CUresult::CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE => Ok(Some(match info[0] as u32 {
                    2 => Refusal::Topology,
                    3 => Refusal::NodeType,
                    4 | 7 => Refusal::Function,
                    5 => Refusal::Parameters,
                    6 => Refusal::Unsupported,
                    8 => Refusal::Attributes,
                    _ => Refusal::Unknown,
                })),
                // Drivers also turn down some changes as bad calls. Instantiating the graph shows whether it is sound.
                CUresult::CUDA_ERROR_INVALID_VALUE | CUresult::CUDA_ERROR_NOT_SUPPORTED => Ok(Some(Refusal::Unknown)),
                status => check("cuGraphExecUpdate", status).map(|()| None),
            }
        })
    }

    unsafe fn upload(&self, stream: Handle, executable: Handle) -> Result<()> {
        bound!(self, cuGraphUpload(executable.raw(), stream.raw()))
    }

    unsafe fn launch_graph(&self, stream: Handle, executable: Handle) -> Result<()> {
        bound!(self, cuGraphLaunch(executable.raw(), stream.raw()))
    }

    unsafe fn destroy_executable(&self, executable: Handle) {
        let _ = bound!(self, cuGraphExecDestroy(executable.raw()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_set_follows_the_gpu_and_its_driver() {
        assert_eq!(choose_set((9, 0), 13000, None), Ok(KernelSet::Hopper));
        assert_eq!(choose_set((9, 0), 12080, None), Ok(KernelSet::Portable));
        assert_eq!(choose_set((12, 0), 13000, None), Ok(KernelSet::Portable));
        assert!(choose_set((7, 5), 13000, None).unwrap_err().to_string().contains("7.5"));
        assert_eq!(
            choose_set((9, 0), 12080, Some(KernelSet::Hopper)).unwrap_err().to_string(),
            "the NVIDIA driver supports CUDA 12.8, but the kernels need CUDA 13.0 or later"
        );
    }
}
