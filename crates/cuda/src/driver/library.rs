//! Loads NVIDIA's driver and looks up its functions.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, bail};
use cudarc::driver::sys::{self, *};

/// The driver has this name. A toolkit's stub for the linker is called `libcuda.so`.
const NAME: &str = "libcuda.so.1";

static LIBRARY: OnceLock<Result<Option<Library>>> = OnceLock::new();

macro_rules! functions {
    ($($name:ident($($parameter:ty),*);)*) => {
        #[allow(non_snake_case, reason = "they are the driver's names")]
        pub struct Library {
            _loaded: libloading::Library,
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> CUresult),*
        }

        impl Library {
            fn look_up(loaded: libloading::Library) -> Result<Self> {
                $(const _: unsafe fn($($parameter),*) -> CUresult = sys::$name;)*
                let lacks = |name| format!("the NVIDIA driver has no {name}; update the driver");
                Ok(Self {
                    // SAFETY: the constants above hold each type to NVIDIA's header, and the
                    // library stays loaded beside its functions.
                    $($name: *unsafe { loaded.get(stringify!($name)) }
                        .with_context(|| lacks(stringify!($name)))?,)*
                    _loaded: loaded,
                })
            }
        }
    };
}

functions! {
    cuCtxEnablePeerAccess(CUcontext, c_uint);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuCtxPushCurrent_v2(CUcontext);
    cuDeviceCanAccessPeer(*mut c_int, CUdevice, CUdevice);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDevicePrimaryCtxRelease_v2(CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDriverGetVersion(*mut c_int);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventDestroy_v2(CUevent);
    cuEventElapsedTime_v2(*mut f32, CUevent, CUevent);
    cuEventQuery(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuFuncGetAttribute(*mut c_int, CUfunction_attribute, CUfunction);
    cuFuncGetParamInfo(CUfunction, usize, *mut usize, *mut usize);
    cuFuncSetAttribute(CUfunction, CUfunction_attribute, c_int);
    cuGetErrorString(CUresult, *mut *const c_char);
    cuGraphDestroy(CUgraph);
    cuGraphExecDestroy(CUgraphExec);
    cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64);
    cuGraphLaunch(CUgraphExec, CUstream);
    cuInit(c_uint);
    cuLaunchKernelEx(*const CUlaunchConfig, CUfunction, *mut *mut c_void, *mut *mut c_void);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFreeHost(*mut c_void);
    cuMemFree_v2(CUdeviceptr);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuMemcpyPeerAsync(CUdeviceptr, CUcontext, CUdeviceptr, CUcontext, usize, CUstream);
    cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuModuleLoad(*mut CUmodule, *const c_char);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleUnload(CUmodule);
    cuStreamBeginCapture_v2(CUstream, CUstreamCaptureMode);
    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamDestroy_v2(CUstream);
    cuStreamEndCapture(CUstream, *mut CUgraph);
    cuStreamQuery(CUstream);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
    cuThreadExchangeStreamCaptureMode(*mut CUstreamCaptureMode);
}

/// How many GPUs there are. A machine with no driver has none.
pub fn count() -> Result<usize> {
    let found = LIBRARY.get_or_init(load).as_ref().map_err(|error| anyhow!("{error:#}"))?;
    let Some(found) = found else { return Ok(0) };
    // SAFETY: the flags must be 0.
    match unsafe { (found.cuInit)(0) } {
        CUresult::CUDA_ERROR_NO_DEVICE => return Ok(0),
        CUresult::CUDA_ERROR_STUB_LIBRARY => bail!(
            "{NAME} is a CUDA toolkit's stub and not the NVIDIA driver; take the toolkit's stubs \
             folder out of LD_LIBRARY_PATH, or install the driver"
        ),
        status => checked("cuInit", status)?,
    }
    let mut count = 0;
    // SAFETY: it writes one integer.
    unsafe { call!(cuDeviceGetCount(&mut count))? };
    Ok(count as usize)
}

/// Panics unless [`count`] has found a driver, which it has if any of the driver's objects exists.
pub fn library() -> &'static Library {
    let found = LIBRARY.get().and_then(|found| found.as_ref().ok()?.as_ref());
    found.expect("a GPU has been counted")
}

pub fn checked(call: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = std::ptr::null();
    // SAFETY: it writes one pointer, which is null or names a string that lasts.
    let text = unsafe {
        (library().cuGetErrorString)(status, &mut text);
        if text.is_null() { c"" } else { CStr::from_ptr(text) }
    };
    bail!("{call} failed: {} ({status:?})", text.to_string_lossy())
}

fn load() -> Result<Option<Library>> {
    // SAFETY: loading NVIDIA's library has no precondition.
    unsafe { libloading::Library::new(NAME) }.ok().map(Library::look_up).transpose()
}
