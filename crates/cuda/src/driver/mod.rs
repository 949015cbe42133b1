//! The CUDA driver's objects as owned values. Each `Gpu` has one stream, and every wait has a time limit.

/// Calls the driver and checks its status. `call!(gpu => ...)` does so inside [`Gpu::enter`].
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        checked(stringify!($name), (library().$name)($($argument),*))
    };
    ($gpu:expr => $name:ident($($argument:expr),*)) => {
        $gpu.enter().and_then(|_entered| call!($name($($argument),*)))
    };
}

mod library;
mod link;
mod memory;
mod module;
mod properties;

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use cudarc::driver::sys::{self, CUresult};

pub use self::library::count;
use self::library::{checked, library};
pub use self::link::{Link, Span};
pub use self::memory::{Memory, Pinned};
pub use self::module::{Function, Module};
pub use self::properties::Properties;

/// In the GPU's memory; 0 is null.
pub type Address = u64;

/// Far longer than any step takes.
const TIMEOUT: Duration = Duration::from_secs(120);
/// A sleep overshoots by about 0.1 ms, which only matters to a short wait.
const SPIN: Duration = Duration::from_millis(20);

/// A context and its stream.
pub struct Gpu {
    pub properties: Properties,
    context: sys::CUcontext,
    stream: sys::CUstream,
    pub timeout: Duration,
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
        let mut gpu = Self { properties, context, stream: null_mut(), timeout: TIMEOUT, hung };
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: it writes one handle, which `drop` releases.
        unsafe { call!(gpu => cuStreamCreate(&mut gpu.stream, flags))? };
        Ok(gpu)
    }

    /// Prepares this thread for calls that concern this GPU, until the result is dropped.
    pub fn enter(&self) -> Result<Entered> {
        // SAFETY: the context lives as long as `self`.
        unsafe { call!(cuCtxPushCurrent_v2(self.context))? };
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: it swaps one integer, which is a valid mode.
        let exchanged = unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
        let entered = Entered { earlier_mode: mode, not_send: PhantomData };
        exchanged.map(|()| entered)
    }

    pub fn stream(&self) -> sys::CUstream {
        self.stream
    }

    /// The free and the total bytes.
    pub fn memory(&self) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes two integers.
        unsafe { call!(self => cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok((free, total))
    }

    /// Waits for all that has been started.
    pub fn finish(&self) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        self.wait(|| unsafe { (library().cuStreamQuery)(self.stream) })
    }

    fn wait(&self, query: impl Fn() -> CUresult) -> Result<()> {
        let _entered = self.enter()?;
        let started = Instant::now();
        while !self.has_hung() {
            match (query(), started.elapsed()) {
                (CUresult::CUDA_ERROR_NOT_READY, waited) if waited > self.timeout => {
                    self.hung.store(true, Ordering::Relaxed);
                }
                (CUresult::CUDA_ERROR_NOT_READY, waited) if waited > SPIN => {
                    std::thread::sleep(Duration::from_micros(50));
                }
                (CUresult::CUDA_ERROR_NOT_READY, _) => std::thread::yield_now(),
                (status, _) => return checked("the GPU's work", status),
            }
        }
        bail!("the GPU has not answered for {:?}", self.timeout)
    }

    /// Waits until no work is running, as none is after a fault either. False if the GPU has hung.
    fn becomes_idle(&self) -> bool {
        self.finish().is_ok() || !self.has_hung()
    }

    fn has_hung(&self) -> bool {
        self.hung.load(Ordering::Relaxed)
    }

    /// Calls `release` once no work can be using what it releases. Its status is ignored.
    fn when_idle(&self, release: impl FnOnce() -> CUresult) {
        if self.becomes_idle()
            && let Ok(_entered) = self.enter()
        {
            release();
        }
    }

    /// Records the launches that `work` makes, instead of running them.
    pub fn capture(self: &Arc<Self>, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let _entered = self.enter()?;
        let mut capture = Capture::begin(self)?;
        work()?;
        capture.end()?;
        let mut graph = null_mut();
        // SAFETY: the template is alive, and it writes one handle, which `Graph` releases.
        unsafe { call!(cuGraphInstantiateWithFlags(&mut graph, capture.template, 0))? };
        Ok(Graph { gpu: self.clone(), graph })
    }
}

/// While this lives, the thread has a GPU's context and the thread-local capture mode.
///
/// In the default mode, the driver refuses event queries and allocations while any other thread
/// captures a graph, as another backend of Triton may. Both settings are restored afterwards, because
/// the thread may be one of Triton's.
#[must_use]
pub struct Entered {
    earlier_mode: sys::CUstreamCaptureMode,
    not_send: PhantomData<*const ()>,
}

impl Drop for Entered {
    fn drop(&mut self) {
        let mut context = null_mut();
        // SAFETY: each call writes one value, and undoes what `Gpu::enter` did on this thread.
        unsafe {
            (library().cuThreadExchangeStreamCaptureMode)(&mut self.earlier_mode);
            (library().cuCtxPopCurrent_v2)(&mut context);
        }
    }
}

/// Ends a capture however its work ends. A stream that was left capturing would run nothing again.
struct Capture<'a> {
    /// This is `None` once the capture has ended.
    gpu: Option<&'a Gpu>,
    template: sys::CUgraph,
}

impl<'a> Capture<'a> {
    fn begin(gpu: &'a Gpu) -> Result<Self> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is alive. `Self` is not `Send`, so this thread ends the capture.
        unsafe { call!(cuStreamBeginCapture_v2(gpu.stream, mode))? };
        Ok(Self { gpu: Some(gpu), template: null_mut() })
    }

    fn end(&mut self) -> Result<()> {
        let Some(gpu) = self.gpu.take() else { return Ok(()) };
        // SAFETY: the stream is alive, and it writes one handle, which `drop` releases.
        unsafe { call!(cuStreamEndCapture(gpu.stream, &mut self.template)) }
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        // If it has not ended yet, its work has failed, and that is the error to report.
        let _ = self.end();
        if !self.template.is_null() {
            // SAFETY: it is this value's own handle, and an executable graph does not need it.
            unsafe { (library().cuGraphDestroy)(self.template) };
        }
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if !self.stream.is_null() {
            // SAFETY: it is this value's own handle.
            self.when_idle(|| unsafe { (library().cuStreamDestroy_v2)(self.stream) });
        }
        if !self.has_hung() {
            // SAFETY: whatever else uses the context holds an `Arc` of `self`, and so is gone.
            unsafe { (library().cuDevicePrimaryCtxRelease_v2)(self.properties.device) };
        }
    }
}

/// Marks a point in the stream, which the host can wait for.
pub struct Event {
    gpu: Arc<Gpu>,
    event: sys::CUevent,
}

// SAFETY: the handle may be used from any thread.
unsafe impl Send for Event {}

impl Event {
    pub fn new(gpu: &Arc<Gpu>, timed: bool) -> Result<Self> {
        let flags = if timed { 0 } else { sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32 };
        let mut event = null_mut();
        // SAFETY: it writes one handle, which `drop` releases.
        unsafe { call!(gpu => cuEventCreate(&mut event, flags))? };
        Ok(Self { gpu: gpu.clone(), event })
    }

    pub fn record(&self) -> Result<()> {
        // SAFETY: both handles are alive.
        unsafe { call!(self.gpu => cuEventRecord(self.event, self.gpu.stream)) }
    }

    /// Returns at once if it was never recorded.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the handle is alive.
        self.gpu.wait(|| unsafe { (library().cuEventQuery)(self.event) })
    }

    pub fn seconds_since(&self, start: &Self) -> Result<f64> {
        self.wait()?;
        let mut milliseconds = 0.0;
        // SAFETY: both handles are alive, and it writes one number.
        unsafe {
            call!(self.gpu => cuEventElapsedTime_v2(&mut milliseconds, start.event, self.event))?
        };
        Ok(f64::from(milliseconds) / 1e3)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is this value's own handle.
        self.gpu.when_idle(|| unsafe { (library().cuEventDestroy_v2)(self.event) });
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
        unsafe { call!(self.gpu => cuGraphLaunch(self.graph, self.gpu.stream)) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is this value's own handle.
        self.gpu.when_idle(|| unsafe { (library().cuGraphExecDestroy)(self.graph) });
    }
}
