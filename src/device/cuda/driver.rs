//! The CUDA driver's objects as owned values. Each GPU has one stream, and no wait is endless.

use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, CUdevice_attribute, CUfunction_attribute, CUresult};

/// In the GPU's memory; 0 is null.
pub type Address = u64;

/// CUDA 12.8 has every call that is made here.
const OLDEST_DRIVER: i32 = 12_080;
/// The shared memory that the driver takes beside each block's own, from Ampere on.
const RESERVED_SHARED_BYTES: usize = 1024;
/// A block's shared memory is rounded up to a multiple of this, or of half of it.
const SHARED_UNIT_BYTES: usize = 256;
/// Far longer than any step takes.
const PATIENCE: Duration = Duration::from_secs(120);
/// A sleep overshoots by about 0.1 ms, which only matters to a short wait.
const SPIN: Duration = Duration::from_millis(20);

macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        checked(stringify!($name), sys::$name($($argument),*))
    };
}

fn checked(call: &str, status: CUresult) -> Result<()> {
    status.result().map_err(|error: DriverError| {
        let text = error.error_string().unwrap_or_default().to_string_lossy();
        anyhow!("{call} failed: {text} ({status:?})")
    })
}

/// How many GPUs there are. A machine with no driver has none.
pub fn count() -> Result<usize> {
    // SAFETY: loading NVIDIA's library has no precondition.
    if !unsafe { sys::is_culib_present() } {
        return Ok(0);
    }
    // SAFETY: the library is present, and the flags must be 0.
    match unsafe { sys::cuInit(0) } {
        CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY => return Ok(0),
        status => checked("cuInit", status)?,
    }
    let mut count = 0;
    // SAFETY: it writes one integer.
    unsafe { call!(cuDeviceGetCount(&mut count))? };
    Ok(count as usize)
}

/// What can be known of a GPU without making a context on it.
#[derive(Clone, Debug)]
pub struct Properties {
    device: sys::CUdevice,
    pub name: String,
    /// 90 for sm_90.
    pub architecture: usize,
    pub multiprocessors: usize,
    /// The most that one block may have.
    pub shared_bytes: usize,
}

impl Properties {
    pub fn of(index: usize) -> Result<Self> {
        let count = count()?;
        ensure!(count > 0, "no NVIDIA GPU or driver was found");
        ensure!(index < count, "there is no cuda:{index}; the last GPU is cuda:{}", count - 1);
        let (mut device, mut name) = (0, [0u8; 256]);
        // SAFETY: each writes within the place that it is given.
        unsafe {
            call!(cuDeviceGet(&mut device, index as i32))?;
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device))?;
        }
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: it writes one integer.
            unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, device)) }
                .map(|()| value as usize)
        };
        use CUdevice_attribute::*;
        Ok(Self {
            device,
            name: CStr::from_bytes_until_nul(&name)?.to_string_lossy().into_owned(),
            architecture: 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        })
    }

    /// An H100, an A100, an RTX 4090, an RTX 5090 and a T4.
    #[cfg(test)]
    pub fn known() -> Vec<Self> {
        let gpus = [
            ("H100", 90, 132, 227),
            ("A100", 80, 108, 163),
            ("RTX 4090", 89, 128, 99),
            ("RTX 5090", 120, 170, 99),
            ("T4", 75, 40, 64),
        ];
        let gpu = |(name, architecture, multiprocessors, kib): (&str, _, _, usize)| Self {
            device: 0,
            name: name.into(),
            architecture,
            multiprocessors,
            shared_bytes: kib << 10,
        };
        gpus.map(gpu).into()
    }

    /// Turing has no bf16, and its copies to shared memory are not asynchronous.
    pub fn is_turing(&self) -> bool {
        self.architecture < 80
    }

    /// The most shared memory that each of so many blocks on a multiprocessor may have.
    fn shared_bytes_each(&self, blocks: usize) -> usize {
        let reserved = if self.is_turing() { 0 } else { RESERVED_SHARED_BYTES };
        ((self.shared_bytes + reserved) / blocks).saturating_sub(reserved)
    }

    /// Whether a multiprocessor has the shared memory for so many blocks at once.
    pub fn fits(&self, blocks: usize, shared_bytes: usize) -> bool {
        shared_bytes.next_multiple_of(SHARED_UNIT_BYTES) <= self.shared_bytes_each(blocks)
    }

    /// Fails unless the driver supports this version of CUDA.
    pub fn check_driver(&self, cuda: i32) -> Result<()> {
        let mut version = 0;
        // SAFETY: it writes one integer, and `self` shows that the library is present.
        unsafe { call!(cuDriverGetVersion(&mut version))? };
        let needed = OLDEST_DRIVER.max(cuda);
        let name = |version: i32| format!("CUDA {}.{}", version / 1000, version % 1000 / 10);
        ensure!(
            version >= needed,
            "the NVIDIA driver supports {} and this build needs {}; update the driver",
            name(version),
            name(needed),
        );
        Ok(())
    }
}

/// A context and its stream.
pub struct Gpu {
    pub properties: Properties,
    context: sys::CUcontext,
    stream: sys::CUstream,
    pub patience: Duration,
    /// Once set, nothing is released, because releasing would wait.
    hung: AtomicBool,
}

// SAFETY: the driver's handles may be used from any thread that has made the context current.
unsafe impl Send for Gpu {}
// SAFETY: the driver's calls are thread-safe.
unsafe impl Sync for Gpu {}

impl Gpu {
    pub fn open(properties: Properties) -> Result<Self> {
        let mut context = null_mut();
        // SAFETY: it writes one handle, which `drop` releases.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, properties.device))? };
        let hung = AtomicBool::new(false);
        let mut gpu = Self { properties, context, stream: null_mut(), patience: PATIENCE, hung };
        gpu.enter()?;
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: it writes one handle, which `drop` releases.
        unsafe { call!(cuStreamCreate(&mut gpu.stream, flags))? };
        Ok(gpu)
    }

    /// Makes the context current on this thread.
    pub fn enter(&self) -> Result<()> {
        // SAFETY: the context lives as long as `self`.
        unsafe { call!(cuCtxSetCurrent(self.context)) }
    }

    pub fn stream(&self) -> sys::CUstream {
        self.stream
    }

    /// The free and the total bytes.
    pub fn memory(&self) -> Result<(usize, usize)> {
        self.enter()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes two integers.
        unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok((free, total))
    }

    /// Waits for all that has been started.
    pub fn finish(&self) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        self.wait(|| unsafe { sys::cuStreamQuery(self.stream) })
    }

    fn wait(&self, query: impl Fn() -> CUresult) -> Result<()> {
        self.enter()?;
        let started = Instant::now();
        while !self.hung.load(Ordering::Relaxed) {
            match (query(), started.elapsed()) {
                (CUresult::CUDA_ERROR_NOT_READY, waited) if waited > self.patience => {
                    self.hung.store(true, Ordering::Relaxed);
                }
                (CUresult::CUDA_ERROR_NOT_READY, waited) if waited > SPIN => {
                    std::thread::sleep(Duration::from_micros(50));
                }
                (CUresult::CUDA_ERROR_NOT_READY, _) => std::thread::yield_now(),
                (status, _) => return checked("the GPU's work", status),
            }
        }
        bail!("the GPU has not answered for {:?}", self.patience)
    }

    /// Calls `release` once no work can be using what it releases. Its failure changes nothing.
    fn when_idle(&self, release: impl FnOnce() -> CUresult) {
        if self.finish().is_ok() || !self.hung.load(Ordering::Relaxed) {
            release();
        }
    }

    /// Records the launches that `work` makes, instead of running them.
    pub fn capture(self: &Arc<Self>, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        self.enter()?;
        let mut capture = Capture::begin(self)?;
        work()?;
        capture.end()?;
        let mut graph = null_mut();
        // SAFETY: the outline is alive, and it writes one handle, which `Graph` releases.
        unsafe { call!(cuGraphInstantiateWithFlags(&mut graph, capture.outline, 0))? };
        Ok(Graph { gpu: self.clone(), graph })
    }
}

/// Ends a capture however its work ends. A stream that was left capturing would run nothing again.
struct Capture<'a> {
    /// This is `None` once the capture has ended.
    gpu: Option<&'a Gpu>,
    outline: sys::CUgraph,
}

impl<'a> Capture<'a> {
    fn begin(gpu: &'a Gpu) -> Result<Self> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is alive. `Self` is not `Send`, so this thread ends the capture.
        unsafe { call!(cuStreamBeginCapture_v2(gpu.stream, mode))? };
        Ok(Self { gpu: Some(gpu), outline: null_mut() })
    }

    fn end(&mut self) -> Result<()> {
        let Some(gpu) = self.gpu.take() else { return Ok(()) };
        // SAFETY: the stream is alive, and it writes one handle, which `drop` releases.
        unsafe { call!(cuStreamEndCapture(gpu.stream, &mut self.outline)) }
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        // If it has not ended yet, its work has failed, and that is the error to report.
        let _ = self.end();
        if !self.outline.is_null() {
            // SAFETY: it is this value's own handle, and an executable graph does not need it.
            unsafe { sys::cuGraphDestroy(self.outline) };
        }
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: whatever else uses the context holds an `Arc` of `self`, and so is gone.
        self.when_idle(|| unsafe {
            if !self.stream.is_null() {
                sys::cuStreamDestroy_v2(self.stream);
            }
            sys::cuDevicePrimaryCtxRelease_v2(self.properties.device)
        });
    }
}

/// On the GPU.
pub struct Memory {
    gpu: Arc<Gpu>,
    address: Address,
    bytes: usize,
}

impl Memory {
    /// Its contents are undefined.
    pub fn new(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        gpu.enter()?;
        let mut address = 0;
        // SAFETY: it writes one address, which `drop` frees.
        unsafe { call!(cuMemAlloc_v2(&mut address, bytes.max(1))) }.with_context(|| {
            format!("cannot take {} MiB of GPU memory", bytes.div_ceil(1 << 20))
        })?;
        Ok(Self { gpu: gpu.clone(), address, bytes })
    }

    pub fn zeroed(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        let memory = Self::new(gpu, bytes)?;
        // SAFETY: the range is the allocation.
        unsafe { call!(cuMemsetD8Async(memory.address, 0, bytes, gpu.stream))? };
        Ok(memory)
    }

    pub fn holding<T: bytemuck::Pod>(gpu: &Arc<Gpu>, values: &[T]) -> Result<Self> {
        let memory = Self::new(gpu, size_of_val(values))?;
        memory.write(0, bytemuck::cast_slice(values))?;
        Ok(memory)
    }

    pub fn address(&self) -> Address {
        self.address
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        assert!(offset + bytes.len() <= self.bytes);
        self.gpu.enter()?;
        let (to, from) = (self.address + offset as u64, bytes.as_ptr().cast());
        // SAFETY: both ranges are in bounds, and `bytes` is borrowed until the copy has finished.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to, from, bytes.len(), self.gpu.stream))? };
        self.gpu.finish()
    }

    /// Starts to copy the whole of `from`.
    pub fn copy_from(&self, from: &Self) -> Result<()> {
        assert!(from.bytes <= self.bytes && Arc::ptr_eq(&from.gpu, &self.gpu));
        // SAFETY: both ranges are in bounds, and neither is freed before the stream is idle.
        unsafe {
            call!(cuMemcpyDtoDAsync_v2(self.address, from.address, from.bytes, self.gpu.stream))
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: it is this value's own allocation.
        self.gpu.when_idle(|| unsafe { sys::cuMemFree_v2(self.address) });
    }
}

/// Words of page-locked host memory, which the GPU copies while the host goes on.
pub struct Pinned {
    start: *mut u32,
    capacity: usize,
    /// Follows the last copy.
    copied: Event,
}

// SAFETY: the value owns its memory.
unsafe impl Send for Pinned {}

impl Pinned {
    pub fn new(gpu: &Arc<Gpu>, capacity: usize) -> Result<Self> {
        let (copied, mut start) = (Event::new(gpu, false)?, null_mut());
        // SAFETY: it writes one pointer, which `drop` frees.
        unsafe { call!(cuMemHostAlloc(&mut start, 4 * capacity, 0))? };
        // SAFETY: the allocation has so many words.
        unsafe { start.cast::<u32>().write_bytes(0, capacity) };
        Ok(Self { start: start.cast(), capacity, copied })
    }

    /// Waits for the last copy.
    pub fn words(&mut self) -> Result<&mut [u32]> {
        self.copied.wait()?;
        // SAFETY: the words are initialised, and no copy can start while they are borrowed.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.start, self.capacity) })
    }

    pub fn upload(&mut self, words: &[u32], to: &Memory) -> Result<()> {
        self.words()?[..words.len()].copy_from_slice(words);
        assert!(size_of_val(words) <= to.bytes && Arc::ptr_eq(&to.gpu, &self.copied.gpu));
        let (from, stream) = (self.start.cast(), to.gpu.stream);
        // SAFETY: both ranges are in bounds, and the host's next access waits for `copied`.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to.address, from, size_of_val(words), stream))? };
        self.copied.record()
    }

    pub fn download(&mut self, words: usize, from: &Memory) -> Result<()> {
        assert!(words <= self.capacity && 4 * words <= from.bytes);
        assert!(Arc::ptr_eq(&from.gpu, &self.copied.gpu));
        if words > 0 {
            let (to, stream) = (self.start.cast(), from.gpu.stream);
            // SAFETY: both ranges are in bounds, and the host's next access waits for `copied`.
            unsafe { call!(cuMemcpyDtoHAsync_v2(to, from.address, 4 * words, stream))? };
        }
        self.copied.record()
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: it is this value's own allocation.
        self.copied.gpu.when_idle(|| unsafe { sys::cuMemFreeHost(self.start.cast()) });
    }
}

/// A place in the stream.
pub struct Event {
    gpu: Arc<Gpu>,
    event: sys::CUevent,
}

impl Event {
    pub fn new(gpu: &Arc<Gpu>, timed: bool) -> Result<Self> {
        gpu.enter()?;
        let flags = if timed { 0 } else { sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32 };
        let mut event = null_mut();
        // SAFETY: it writes one handle, which `drop` releases.
        unsafe { call!(cuEventCreate(&mut event, flags))? };
        Ok(Self { gpu: gpu.clone(), event })
    }

    pub fn record(&self) -> Result<()> {
        // SAFETY: both handles are alive.
        unsafe { call!(cuEventRecord(self.event, self.gpu.stream)) }
    }

    /// Returns at once if it was never recorded.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the handle is alive.
        self.gpu.wait(|| unsafe { sys::cuEventQuery(self.event) })
    }

    pub fn seconds_since(&self, start: &Self) -> Result<f64> {
        self.wait()?;
        let mut milliseconds = 0.0;
        // SAFETY: both handles are alive, and it writes one number.
        unsafe { call!(cuEventElapsedTime_v2(&mut milliseconds, start.event, self.event))? };
        Ok(f64::from(milliseconds) / 1e3)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is this value's own handle.
        self.gpu.when_idle(|| unsafe { sys::cuEventDestroy_v2(self.event) });
    }
}

/// Launches to replay. It does not keep alive the memory that they name.
pub struct Graph {
    gpu: Arc<Gpu>,
    graph: sys::CUgraphExec,
}

// SAFETY: a graph may be used by any one thread at a time.
unsafe impl Send for Graph {}

impl Graph {
    /// # Safety
    ///
    /// What [`Function::launch`] asks must hold again for every launch that was captured, and
    /// their functions must still be alive.
    pub unsafe fn launch(&self) -> Result<()> {
        // SAFETY: both handles are alive, and the caller vouches for the launches.
        unsafe { call!(cuGraphLaunch(self.graph, self.gpu.stream)) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is this value's own handle.
        self.gpu.when_idle(|| unsafe { sys::cuGraphExecDestroy(self.graph) });
    }
}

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
    threads: usize,
    argument_bytes: usize,
}

// SAFETY: the handle may be used from any thread.
unsafe impl Send for Function {}

impl Module {
    /// # Safety
    ///
    /// `fatbin` must be a whole image from `nvcc`, since the driver takes its length from its header.
    pub unsafe fn load(gpu: &Arc<Gpu>, fatbin: &'static [u8]) -> Result<Self> {
        gpu.enter()?;
        let mut module = null_mut();
        // SAFETY: the caller vouches for the image, and it lasts. `drop` releases the handle.
        unsafe { call!(cuModuleLoadData(&mut module, fatbin.as_ptr().cast()))? };
        Ok(Self { gpu: gpu.clone(), module })
    }

    /// Finds a kernel whose one parameter has `argument_bytes`, to run in blocks of `threads`.
    pub fn function(
        self: &Arc<Self>,
        name: &str,
        threads: usize,
        argument_bytes: usize,
    ) -> Result<Function> {
        use CUfunction_attribute::*;
        let (symbol, shared_bytes) = (CString::new(name)?, self.gpu.properties.shared_bytes as i32);
        let (mut function, mut offset, mut bytes, mut fixed) = (null_mut(), 0, 0, 0);
        // SAFETY: the module is alive, and each call writes only the places that it is given.
        unsafe {
            call!(cuModuleGetFunction(&mut function, self.module, symbol.as_ptr()))?;
            call!(cuFuncGetParamInfo(function, 0, &mut offset, &mut bytes))?;
            call!(cuFuncGetAttribute(&mut fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))?;
            let most_shared = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            call!(cuFuncSetAttribute(function, most_shared, shared_bytes - fixed))?;
            // Two kernels can share a multiprocessor only if they divide its cache alike.
            let carveout = CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
            call!(cuFuncSetAttribute(function, carveout, 100))?;
        }
        ensure!(bytes == argument_bytes, "{name} takes {bytes} bytes, not {argument_bytes}");
        Ok(Function { module: self.clone(), function, threads, argument_bytes })
    }
}

impl Function {
    /// With `overlap` the kernel may start before the one ahead of it has ended.
    ///
    /// # Safety
    ///
    /// With this grid and these arguments, the kernel must touch only [`Memory`] of this GPU that is
    /// alive now. A stray address need not fault: the GPU can reach the host's own memory.
    pub unsafe fn launch<A>(
        &self,
        grid: [usize; 3],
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
            blockDimX: self.threads as u32,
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
        unsafe { call!(cuLaunchKernelEx(&config, self.function, &mut parameter, null_mut())) }
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: it is this value's own handle.
        self.gpu.when_idle(|| unsafe { sys::cuModuleUnload(self.module) });
    }
}
