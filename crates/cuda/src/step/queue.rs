//! The kernels, and the launches that a step lists before it starts or captures them.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use wingbeat_model::Dtype;

use super::arguments::{
    Attention, CopyPages, Embed, Gate, Gather, Matmul, Place, Prepare, Recur, Route, Sample,
};
use super::tuning::Tuning;
use crate::driver::{Function, Gpu, Memory, Module};
use crate::matmul::choice::{Chooser, Load, run_sums_bytes};
use crate::matmul::packing::WeightFormat;
use crate::matmul::tiling::Tiling;
use crate::matmul::weights::Matrix;

/// The sums of the smallest block that shares its runs, which have one counter.
const LEAST_RUN_SUMS_BYTES: usize = 4 * 2 * 8 * 8;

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

/// Lists every kernel but the matmuls: its parameter, its name and the threads in its blocks.
macro_rules! kernels {
    ($($call:ident($arguments:ident): $name:ident, $threads:literal;)*) => {
        pub enum Call {
            Matmul(Tiling, WeightFormat, Matmul),
            $($call($arguments)),*
        }

        struct Functions {
            matmuls: HashMap<(Tiling, WeightFormat), Function>,
            $($name: Function),*
        }

        impl Functions {
            fn find(
                architecture: usize,
                find: impl Fn(&str, usize, usize) -> Result<Function>,
            ) -> Result<Self> {
                let matmuls = Tiling::kernels(architecture).map(|(tiling, format)| {
                    let name = format!("{tiling:?}_{format:?}").to_lowercase();
                    Ok(((tiling, format), find(&name, tiling.threads(), size_of::<Matmul>())?))
                });
                Ok(Self {
                    matmuls: matmuls.collect::<Result<_>>()?,
                    $($name: find(stringify!($name), $threads, size_of::<$arguments>())?),*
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
                        Call::Matmul(tiling, format, arguments) => {
                            let function = &self.matmuls[&(*tiling, *format)];
                            function.launch(grid, shared_bytes, arguments, overlap)
                        }
                        $(Call::$call(arguments) => {
                            self.$name.launch(grid, shared_bytes, arguments, overlap)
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
    /// Where the blocks of one matmul that share runs meet.
    pub run_sums: Memory,
    pub run_counters: Memory,
    functions: Functions,
    launches: Vec<Launch>,
}

impl Queue {
    pub fn new(gpu: &Arc<Gpu>, dtype: Dtype, tuning: Tuning) -> Result<Self> {
        ensure!(!fatbin(dtype).is_empty(), "this build has no CUDA kernels");
        // SAFETY: an image that is not empty is what the build script had `nvcc` write.
        let module = unsafe { Module::load(gpu, fatbin(dtype)) };
        let module = Arc::new(module.context("cannot load the CUDA kernels")?);
        let functions =
            Functions::find(gpu.properties.architecture, |name, threads, argument_bytes| {
                let name = format!("{name}_{}", dtype.name());
                module.function(&name, threads, argument_bytes).context(name)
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

    pub fn chooser(&self, matrix: &Matrix, load: Load) -> Chooser<'_> {
        Chooser { gpu: &self.gpu.properties, tuning: &self.tuning, matrix: matrix.dimensions, load }
    }

    pub fn clear(&mut self) {
        self.launches.clear();
    }

    pub fn push(&mut self, grid: [usize; 3], shared_bytes: usize, call: Call) {
        self.launches.push(Launch { grid, shared_bytes, call });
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
        let overlap = self.tuning.overlap != 0 && self.gpu.properties.architecture >= 90;
        self.launches.iter().enumerate().try_for_each(|(index, launch)| {
            // SAFETY: the caller vouches for each launch.
            unsafe { self.functions.launch(launch, overlap && index > 0) }
        })
    }
}
