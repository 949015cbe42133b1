//! The kernels, and the launches that a step lists before it starts or captures them.

use std::collections::HashMap;
use std::env;
use std::path::Path;
use std::sync::{Arc, Once};

use anyhow::{Context, Result, ensure};
use wingbeat_model::Dtype;

use super::arguments::{
    Attention, CopyPages, Embed, Gate, Gather, Matmul, Place, Prepare, Recur, Route, Sample,
};
use super::tuning::Tuning;
use crate::driver::{Function, Gpu, Memory, Module};
use crate::matmul::choice::{Batch, Chooser, run_sums_bytes};
use crate::matmul::packing::WeightFormat;
use crate::matmul::tiling::{Layout, Tiling};
use crate::matmul::weights::Matrix;

const KERNELS_VARIABLE: &str = "WINGBEAT_CUDA_KERNELS";
/// The size of the smallest tile of split-K sums. Each tile needs one counter.
const LEAST_RUN_SUMS_BYTES: usize = 4 * 2 * 8 * 8;

/// More than any L2 cache holds, and little enough for the kernel's 32-bit offsets.
const MOST_PREFETCH_MIB: usize = 256;
/// Each thread prefetches 128 bytes in a round, and the kernel counts a round's bytes in an `int`.
const MOST_PREFETCHING_THREADS: usize = 1 << 22;

/// The driver reads a fatbin's header as 64-bit words.
#[repr(C, align(16))]
struct Aligned<T: ?Sized>(T);

/// Empty in a build without `nvcc`.
pub fn fatbin(dtype: Dtype) -> &'static [u8] {
    static BF16: &Aligned<[u8]> =
        &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/bf16.fatbin")));
    static F16: &Aligned<[u8]> = &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/f16.fatbin")));
    if dtype == Dtype::F16 { &F16.0 } else { &BF16.0 }
}

/// The kernels in the folder that `$WINGBEAT_CUDA_KERNELS` names, or else the build's own.
fn load_kernels(gpu: &Arc<Gpu>, dtype: Dtype) -> Result<Module> {
    if let Some(folder) = env::var_os(KERNELS_VARIABLE).filter(|folder| !folder.is_empty()) {
        let path = Path::new(&folder).join(format!("{}.fatbin", dtype.name()));
        static LOGGED: Once = Once::new();
        LOGGED.call_once(|| log::warn!("using the CUDA kernels in {}", folder.display()));
        return Module::load_file(gpu, &path).with_context(|| {
            format!(
                "{KERNELS_VARIABLE}: cannot load {}; scripts/gpu-kernels writes it",
                path.display()
            )
        });
    }
    ensure!(!fatbin(dtype).is_empty(), "this build has no CUDA kernels");
    // SAFETY: an image that is not empty is what the build script had `nvcc` write.
    unsafe { Module::load(gpu, fatbin(dtype)) }.context("cannot load the CUDA kernels")
}

/// Lists every kernel but the matmuls: its parameter, its name and the threads in its blocks.
macro_rules! kernels {
    ($($call:ident($arguments:ident): $name:ident, $threads:literal;)*) => {
        pub enum Call {
            Matmul(Layout, WeightFormat, Matmul),
            $($call($arguments)),*
        }

        struct Functions {
            matmuls: HashMap<(Tiling, WeightFormat), Function>,
            $($name: Function),*
        }

        impl Functions {
            fn find(
                architecture: usize,
                find: impl Fn(&str, usize) -> Result<Function>,
            ) -> Result<Self> {
                let matmuls = Tiling::kernels(architecture).map(|(tiling, format)| {
                    let name = format!("{tiling:?}_{format:?}").to_lowercase();
                    Ok(((tiling, format), find(&name, size_of::<Matmul>())?))
                });
                Ok(Self {
                    matmuls: matmuls.collect::<Result<_>>()?,
                    $($name: find(stringify!($name), size_of::<$arguments>())?),*
                })
            }

            /// # Safety
            ///
            /// The launch must meet the terms of [`Function::launch`].
            unsafe fn launch(&self, launch: &Launch, overlap: bool) -> Result<()> {
                let Launch { grid, shared_bytes, ref call } = *launch;
                // SAFETY: each kernel gets its own type of parameter, and the caller vouches for it.
                unsafe {
                    match call {
                        Call::Matmul(layout, format, arguments) => {
                            let function = &self.matmuls[&(layout.tiling, *format)];
                            function.launch(grid, layout.threads, shared_bytes, arguments, overlap)
                        }
                        $(Call::$call(arguments) => {
                            self.$name.launch(grid, $threads, shared_bytes, arguments, overlap)
                        })*
                    }
                }
            }
        }
    };
}

kernels! {
    Attention(Attention): attention, 128;
    CopyPages(CopyPages): copy_pages, 256;
    Embed(Embed): embed, 256;
    Gate(Gate): gate, 256;
    Gather(Gather): gather, 256;
    Journal(Recur): journal, 256;
    Place(Place): place, 128;
    Prepare(Prepare): prepare, 256;
    Recur(Recur): recur, 256;
    Route(Route): route, 256;
    Sample(Sample): sample, 512;
    Scan(Sample): scan, 512;
}

struct Launch {
    grid: [usize; 3],
    shared_bytes: usize,
    call: Call,
}

pub struct Queue {
    pub gpu: Arc<Gpu>,
    pub tuning: Tuning,
    /// The partial sums and counters of a matmul whose blocks split K among them.
    pub run_sums: Memory,
    pub run_counters: Memory,
    functions: Functions,
    launches: Vec<Launch>,
}

impl Queue {
    pub fn new(gpu: &Arc<Gpu>, dtype: Dtype, tuning: Tuning) -> Result<Self> {
        let module = Arc::new(load_kernels(gpu, dtype)?);
        let functions = Functions::find(gpu.properties.architecture, |name, argument_bytes| {
            let name = format!("{name}_{}", dtype.name());
            module.function(&name, argument_bytes).context(name)
        })?;
        let sums_bytes = run_sums_bytes(&gpu.properties);
        Ok(Self {
            gpu: gpu.clone(),
            tuning,
            run_sums: Memory::new(gpu, sums_bytes)?,
            run_counters: Memory::zeroed(gpu, 4 * (sums_bytes / LEAST_RUN_SUMS_BYTES))?,
            functions,
            launches: Vec::new(),
        })
    }

    pub fn chooser(&self, matrix: &Matrix, batch: Batch) -> Chooser<'_> {
        Chooser {
            gpu: &self.gpu.properties,
            tuning: &self.tuning,
            matrix: matrix.dimensions,
            batch,
        }
    }

    pub fn clear(&mut self) {
        self.launches.clear();
    }

    pub fn push(&mut self, grid: [usize; 3], shared_bytes: usize, call: Call) {
        self.launches.push(Launch { grid, shared_bytes, call });
    }

    /// Has the last matmul so far prefetch the start of `matrix`, if it is a streaming one.
    pub fn prefetch(&mut self, matrix: &Matrix) {
        let last = self.launches.iter_mut().rev().find_map(|launch| match &mut launch.call {
            Call::Matmul(layout, _, matmul) => Some((*layout, launch.grid, matmul)),
            _ => None,
        });
        if let Some((layout, grid, matmul)) = last
            && layout.tiling.streams()
            && layout.threads * grid.iter().product::<usize>() <= MOST_PREFETCHING_THREADS
        {
            let bytes = matrix.bytes().min(self.tuning.prefetch_mib.min(MOST_PREFETCH_MIB) << 20);
            (matmul.next_weights, matmul.next_bytes) = (matrix.weights().records, bytes as i32);
        }
    }

    pub fn last_call(&mut self) -> Option<&mut Call> {
        self.launches.last_mut().map(|launch| &mut launch.call)
    }

    /// The first launch overlaps nothing, so that all of them may read the step buffer at any time.
    ///
    /// # Safety
    ///
    /// Every launch that was pushed since the last `clear` must meet the terms of
    /// [`Function::launch`].
    pub unsafe fn start(&self) -> Result<()> {
        let overlap = self.tuning.overlap != 0 && self.gpu.properties.overlaps_kernels();
        self.launches.iter().enumerate().try_for_each(|(index, launch)| {
            // SAFETY: the caller vouches for each launch.
            unsafe { self.functions.launch(launch, overlap && index > 0) }
        })
    }
}
