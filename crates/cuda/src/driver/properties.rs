//! What a GPU is, and what it has room for.

use std::ffi::CStr;

use anyhow::{Result, ensure};
use cudarc::driver::sys::{self, CUdevice_attribute};

use super::{checked, count, library};

/// CUDA 12.8 has every call that is made here.
const OLDEST_DRIVER: i32 = 12_080;
/// The shared memory that the driver takes beside each block's own, from Ampere on.
const RESERVED_SHARED_BYTES: usize = 1024;
/// A block's shared memory is rounded up to a multiple of this, or of half of it.
const SHARED_UNIT_BYTES: usize = 256;

/// What can be known of a GPU without making a context on it.
#[derive(Clone, Debug)]
pub struct Properties {
    pub(super) device: sys::CUdevice,
    /// The N of `--device cuda:N`.
    pub index: usize,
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
            index,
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
            index: 0,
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

    /// From Hopper on, a kernel can start before the previous one has ended.
    pub fn overlaps_kernels(&self) -> bool {
        self.architecture >= 90
    }

    /// The most shared memory that each of this many blocks on a multiprocessor may have.
    fn shared_bytes_each(&self, blocks: usize) -> usize {
        let reserved = if self.is_turing() { 0 } else { RESERVED_SHARED_BYTES };
        ((self.shared_bytes + reserved) / blocks).saturating_sub(reserved)
    }

    /// Whether a multiprocessor has the shared memory for this many blocks at once.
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
