//! Loads kernels and launches them.

use std::ffi::{CString, c_void};
use std::path::Path;
use std::ptr::null_mut;
use std::sync::Arc;

use anyhow::{Result, ensure};
use cudarc::driver::sys::{self, CUfunction_attribute};

use super::{Gpu, checked, library};

pub struct Module {
    gpu: Arc<Gpu>,
    module: sys::CUmodule,
}

// SAFETY: the handle may be used from any thread.
unsafe impl Send for Module {}
// SAFETY: the driver's calls are thread-safe.
unsafe impl Sync for Module {}

/// A kernel, which keeps its module loaded.
pub struct Function {
    module: Arc<Module>,
    function: sys::CUfunction,
    argument_bytes: usize,
}

// SAFETY: the handle may be used from any thread.
unsafe impl Send for Function {}

impl Module {
    /// # Safety
    ///
    /// `fatbin` must be a whole image from `nvcc`, since the driver takes its length from its header.
    pub unsafe fn load(gpu: &Arc<Gpu>, fatbin: &'static [u8]) -> Result<Self> {
        let mut module = null_mut();
        // SAFETY: the caller vouches for the image, and it lasts. `drop` releases the handle.
        unsafe { call!(gpu => cuModuleLoadData(&mut module, fatbin.as_ptr().cast()))? };
        Ok(Self { gpu: gpu.clone(), module })
    }

    /// Loads a file that `nvcc` has written.
    pub fn load_file(gpu: &Arc<Gpu>, path: &Path) -> Result<Self> {
        let (path, mut module) = (CString::new(path.as_os_str().as_encoded_bytes())?, null_mut());
        // SAFETY: the path ends in a zero, and it writes one handle, which `drop` releases.
        unsafe { call!(gpu => cuModuleLoad(&mut module, path.as_ptr()))? };
        Ok(Self { gpu: gpu.clone(), module })
    }

    /// Finds a kernel whose one parameter has `argument_bytes`.
    pub fn function(self: &Arc<Self>, name: &str, argument_bytes: usize) -> Result<Function> {
        use CUfunction_attribute::*;
        let (symbol, shared_bytes) = (CString::new(name)?, self.gpu.properties.shared_bytes as i32);
        let (mut function, mut offset, mut bytes, mut fixed) = (null_mut(), 0, 0, 0);
        let _entered = self.gpu.enter()?;
        // SAFETY: the module is alive, and each call writes only the places that it is given.
        unsafe {
            call!(cuModuleGetFunction(&mut function, self.module, symbol.as_ptr()))?;
            call!(cuFuncGetParamInfo(function, 0, &mut offset, &mut bytes))?;
            call!(cuFuncGetAttribute(&mut fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))?;
            let most_shared = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            call!(cuFuncSetAttribute(function, most_shared, shared_bytes - fixed))?;
            // Two kernels can share a multiprocessor only if they want the same split of L1 and shared memory.
            let carveout = CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
            call!(cuFuncSetAttribute(function, carveout, 100))?;
        }
        ensure!(bytes == argument_bytes, "{name} takes {bytes} bytes, not {argument_bytes}");
        Ok(Function { module: self.clone(), function, argument_bytes })
    }
}

impl Function {
    /// With `overlap` the kernel may start before the one ahead of it has ended.
    ///
    /// # Safety
    ///
    /// With this grid and these arguments, the kernel must touch only `Memory` of this GPU that is
    /// alive now. A stray address need not fault: the GPU can reach the host's own memory.
    pub unsafe fn launch<A>(
        &self,
        grid: [usize; 3],
        threads: usize,
        shared_bytes: usize,
        arguments: &A,
        overlap: bool,
    ) -> Result<()> {
        assert_eq!(size_of::<A>(), self.argument_bytes);
        let mut attribute = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { pad: [0; 64] },
        };
        attribute.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: grid[0] as u32,
            gridDimY: grid[1] as u32,
            gridDimZ: grid[2] as u32,
            blockDimX: threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shared_bytes as u32,
            hStream: self.module.gpu.stream,
            attrs: &mut attribute,
            numAttrs: overlap.into(),
        };
        let mut parameter: *mut c_void = std::ptr::from_ref(arguments).cast_mut().cast();
        // SAFETY: the driver copies the parameter, whose size was checked, before it returns. The
        // caller vouches for its addresses, and no `Memory` is freed before the stream is idle.
        unsafe {
            call!(self.module.gpu => cuLaunchKernelEx(&config, self.function, &mut parameter, null_mut()))
        }
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: it is this value's own handle.
        self.gpu.when_idle(|| unsafe { (library().cuModuleUnload)(self.module) });
    }
}
