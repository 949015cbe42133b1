//! cuBLAS, where it is installed, as the yardstick in benchmarks. No answer depends on it.

use std::ffi::c_void;
use std::ptr::{from_ref, null_mut, without_provenance_mut};
use std::sync::Arc;

use anyhow::{Result, ensure};
use cudarc::cublas::sys::{self, cublasOperation_t, cublasStatus_t};
use wingbeat_model::Dtype;

use crate::driver::{Address, Gpu, Memory};
use crate::matmul::weights::{Buffer, Matrix};

/// What NVIDIA advises for Hopper. With its own workspace, a call can be captured.
const WORKSPACE_BYTES: usize = 32 << 20;

pub struct Cublas {
    gpu: Arc<Gpu>,
    handle: sys::cublasHandle_t,
    workspace: Memory,
}

fn checked(status: cublasStatus_t) -> Result<()> {
    ensure!(status == cublasStatus_t::CUBLAS_STATUS_SUCCESS, "cuBLAS failed: {status:?}");
    Ok(())
}

fn pointer(address: Address) -> *mut c_void {
    without_provenance_mut(address as usize)
}

impl Cublas {
    pub fn open(gpu: &Arc<Gpu>) -> Result<Self> {
        // SAFETY: loading NVIDIA's library has no precondition.
        ensure!(unsafe { sys::is_culib_present() }, "cuBLAS is not on the library path");
        let (workspace, mut handle) = (Memory::new(gpu, WORKSPACE_BYTES)?, null_mut());
        let _entered = gpu.enter()?;
        // SAFETY: the context is current, and it writes one handle, which `drop` releases.
        checked(unsafe { sys::cublasCreate_v2(&mut handle) })?;
        let cublas = Self { gpu: gpu.clone(), handle, workspace };
        let workspace = pointer(cublas.workspace.address());
        // SAFETY: the workspace outlives the handle, and it keeps the stream alive.
        unsafe {
            checked(sys::cublasSetStream_v2(handle, gpu.stream().cast()))?;
            checked(sys::cublasSetWorkspace_v2(handle, workspace, WORKSPACE_BYTES))?;
        }
        Ok(cublas)
    }

    /// Reads a plain matrix as if it were not packed, which changes the product but not the
    /// time that it takes.
    ///
    /// # Safety
    ///
    /// The matrix must be in 16 bits, and both buffers must have `rows` rows of its sizes.
    pub unsafe fn multiply(
        &self,
        dtype: Dtype,
        rows: usize,
        input: &Buffer,
        matrix: &Matrix,
        out: &Buffer,
    ) -> Result<()> {
        let (one, zero) = (1.0f32, 0.0f32);
        let half = if dtype == Dtype::F16 {
            sys::cudaDataType::CUDA_R_16F
        } else {
            sys::cudaDataType::CUDA_R_16BF
        };
        let _entered = self.gpu.enter()?;
        // SAFETY: the two scalars are on the host, and the caller vouches for the sizes.
        checked(unsafe {
            sys::cublasGemmEx(
                self.handle,
                cublasOperation_t::CUBLAS_OP_T,
                cublasOperation_t::CUBLAS_OP_N,
                matrix.outputs as i32,
                rows as i32,
                matrix.inputs as i32,
                from_ref(&one).cast(),
                pointer(matrix.weights().records),
                half,
                matrix.inputs as i32,
                pointer(input.address()),
                half,
                input.stride as i32,
                from_ref(&zero).cast(),
                pointer(out.address()),
                half,
                out.stride as i32,
                sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        })
    }
}

impl Drop for Cublas {
    fn drop(&mut self) {
        let _entered = self.gpu.enter();
        // SAFETY: it is this value's own handle.
        unsafe { sys::cublasDestroy_v2(self.handle) };
    }
}
