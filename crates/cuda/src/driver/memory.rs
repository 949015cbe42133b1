//! Memory on the GPU, and the host's memory that it copies to and from.

use std::ptr::null_mut;
use std::sync::Arc;

use anyhow::{Context, Result};
use cudarc::driver::sys;

use super::{Address, Event, Gpu, checked, library};

/// An allocation on the GPU.
pub struct Memory {
    gpu: Arc<Gpu>,
    address: Address,
    bytes: usize,
}

impl Memory {
    /// Its contents are undefined.
    pub fn new(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: it writes one address, which `drop` frees.
        unsafe { call!(gpu => cuMemAlloc_v2(&mut address, bytes.max(1))) }.with_context(|| {
            format!("cannot take {} MiB of GPU memory", bytes.div_ceil(1 << 20))
        })?;
        Ok(Self { gpu: gpu.clone(), address, bytes })
    }

    pub fn zeroed(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        let memory = Self::new(gpu, bytes)?;
        // SAFETY: the range is the allocation.
        unsafe { call!(gpu => cuMemsetD8Async(memory.address, 0, bytes, gpu.stream))? };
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
        let (to, from) = (self.address + offset as u64, bytes.as_ptr().cast());
        // SAFETY: both ranges are in bounds, and `bytes` is borrowed until the copy has finished.
        unsafe { call!(self.gpu => cuMemcpyHtoDAsync_v2(to, from, bytes.len(), self.gpu.stream))? };
        self.gpu.finish()
    }

    /// Starts to copy the whole of `from`.
    pub fn copy_from(&self, from: &Self) -> Result<()> {
        assert!(from.bytes <= self.bytes && Arc::ptr_eq(&from.gpu, &self.gpu));
        // SAFETY: both ranges are in bounds, and neither is freed before the stream is idle.
        unsafe {
            call!(self.gpu => cuMemcpyDtoDAsync_v2(self.address, from.address, from.bytes, self.gpu.stream))
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: it is this value's own allocation.
        self.gpu.when_idle(|| unsafe { (library().cuMemFree_v2)(self.address) });
    }
}

/// Words of page-locked host memory, which the GPU copies while the host goes on.
pub struct Pinned {
    pub(super) start: *mut u32,
    capacity: usize,
    /// Recorded after the last copy.
    copied: Event,
}

// SAFETY: the value owns its memory.
unsafe impl Send for Pinned {}

impl Pinned {
    pub fn new(gpu: &Arc<Gpu>, capacity: usize) -> Result<Self> {
        let (copied, mut start) = (Event::new(gpu, false)?, null_mut());
        // Every GPU may copy a portable allocation.
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE;
        // SAFETY: it writes one pointer, which `drop` frees.
        unsafe { call!(gpu => cuMemHostAlloc(&mut start, 4 * capacity, flags))? };
        // SAFETY: the allocation has this many words.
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
        unsafe {
            call!(to.gpu => cuMemcpyHtoDAsync_v2(to.address, from, size_of_val(words), stream))?
        };
        self.copied.record()
    }

    pub fn download(&mut self, words: usize, from: &Memory) -> Result<()> {
        assert!(words <= self.capacity && 4 * words <= from.bytes);
        assert!(Arc::ptr_eq(&from.gpu, &self.copied.gpu));
        if words > 0 {
            let (to, stream) = (self.start.cast(), from.gpu.stream);
            // SAFETY: both ranges are in bounds, and the host's next access waits for `copied`.
            unsafe {
                call!(from.gpu => cuMemcpyDtoHAsync_v2(to, from.address, 4 * words, stream))?
            };
        }
        self.copied.record()
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: it is this value's own allocation.
        self.copied.gpu.when_idle(|| unsafe { (library().cuMemFreeHost)(self.start.cast()) });
    }
}
