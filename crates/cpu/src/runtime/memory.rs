//! Zeroed memory on huge pages, and views through which threads write disjoint parts of it.

use std::marker::PhantomData;
use std::ops::{Deref, Range};

use anyhow::{Context, Result};
use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};
use wingbeat_system::os;

use super::thread_pool::ThreadPool;
use crate::matmul::prefetch::CACHE_LINE;

const SMALL_PAGE: usize = 4 << 10;
const HUGE_PAGE: usize = 2 << 20;

/// An anonymous mapping, which becomes resident only as it is touched.
pub struct Region {
    map: MmapRaw,
    start: usize,
    bytes: usize,
}

impl Region {
    pub fn new(bytes: usize) -> Result<Self> {
        let map =
            MmapOptions::new().len(bytes.saturating_add(HUGE_PAGE)).no_reserve_swap().map_anon();
        let map = MmapRaw::from(
            map.with_context(|| format!("cannot reserve {} MiB of memory", bytes >> 20))?,
        );
        let start = map.as_ptr().align_offset(HUGE_PAGE);
        os::advise_huge_pages(&map, start..start + bytes);
        Ok(Self { map, start, bytes })
    }

    /// Zeroes the region and returns its pages to the system. It maps a new region for this,
    /// because no `madvise` does both on every platform.
    pub fn release(&mut self) -> Result<()> {
        Self::new(self.bytes).map(|fresh| *self = fresh)
    }

    /// The start of `bytes`, which must lie within the region.
    pub fn pointer(&self, bytes: Range<usize>) -> *mut u8 {
        assert!(bytes.start <= bytes.end && bytes.end <= self.bytes);
        self.map.as_mut_ptr().wrapping_add(self.start + bytes.start)
    }

    /// Writes a zero to each page of the first `bytes`. Until then they all map to the OS's shared
    /// zero page, and reading them would not measure memory bandwidth.
    ///
    /// # Safety
    ///
    /// Nothing else may be using those bytes.
    pub unsafe fn make_resident(&self, bytes: usize, pool: &mut ThreadPool) {
        pool.run(bytes.div_ceil(HUGE_PAGE), &|_, huge| {
            for at in (huge * HUGE_PAGE..bytes).take(HUGE_PAGE).step_by(SMALL_PAGE) {
                // SAFETY: `pointer` checks the bounds, and each page is in one task.
                unsafe { self.pointer(at..at + 1).write_volatile(0) };
            }
        });
    }

    pub fn as_slice<T: Pod>(&self) -> &[T] {
        // SAFETY: the bytes are mapped and initialised. Code that writes through `pointer` must
        // ensure that no slice is alive at the time.
        bytemuck::cast_slice(unsafe {
            std::slice::from_raw_parts(self.pointer(0..self.bytes), self.bytes)
        })
    }

    pub fn as_mut_slice<T: Pod>(&mut self) -> &mut [T] {
        // SAFETY: the bytes are mapped and initialised, and `self` is borrowed exclusively.
        bytemuck::cast_slice_mut(unsafe {
            std::slice::from_raw_parts_mut(self.pointer(0..self.bytes), self.bytes)
        })
    }
}

/// A stride of at least `bytes` that spreads eight streams evenly over the sets of the L1 and L2
/// caches, whose ways are 4 KiB and 64 KiB long.
pub fn stream_stride(bytes: usize) -> usize {
    bytes.next_multiple_of(64 << 10) + (64 << 10) / 8 + (4 << 10) / 8
}

/// A slice whose parts are handed to different tasks.
pub struct Shared<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it only gives out `&mut [T]` for parts that its callers guarantee to be disjoint.
unsafe impl<T: Send> Sync for Shared<'_, T> {}

impl<'a, T> Shared<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// A raw pointer to a range in which several tasks write interleaved values.
    pub fn pointer(&self, start: usize, len: usize) -> *mut T {
        assert!(start + len <= self.len);
        self.start.wrapping_add(start)
    }

    /// # Safety
    ///
    /// No two parts that are alive at once may overlap.
    #[inline(always)]
    pub unsafe fn part(&self, start: usize, len: usize) -> &'a mut [T] {
        assert!(start + len <= self.len);
        // SAFETY: the part is within the borrowed slice, and the caller keeps it exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}

/// Rows of activations, each starting on a cache line.
pub struct Buffer {
    region: Region,
    width: usize,
    pub stride: usize,
}

impl Buffer {
    pub fn new(rows: usize, width: usize) -> Result<Self> {
        // Use an odd number of cache lines, so that a column's values do not all map to one cache
        // set.
        let stride = (width.div_ceil(16) | 1) * 16;
        Ok(Self { region: Region::new(rows * stride * 4)?, width, stride })
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.region.as_slice()[row * self.stride..][..self.width]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.region.as_mut_slice()[row * self.stride..][..self.width]
    }

    pub fn copy_row(&mut self, from: usize, to: usize) {
        if from != to {
            let start = from * self.stride;
            let values = self.region.as_mut_slice::<f32>();
            values.copy_within(start..start + self.width, to * self.stride);
        }
    }

    pub fn shared(&mut self) -> Shared<'_, f32> {
        Shared::new(self.region.as_mut_slice())
    }
}

/// Makes `vector` at least `len` long. Steps of a size seen before allocate nothing.
pub fn at_least<T: Default>(vector: &mut Vec<T>, len: usize) -> &mut [T] {
    if vector.len() < len {
        vector.resize_with(len, T::default);
    }
    &mut vector[..len]
}

/// A buffer aligned to a cache line, so that no vector load spans two lines.
#[derive(Default)]
pub struct Aligned<T>(Vec<T>);

impl<T: Default> Aligned<T> {
    /// Allocates only when `len` is larger than any before. The contents are lost when it grows.
    pub fn at_least(&mut self, len: usize) -> &mut [T] {
        at_least(&mut self.0, len + CACHE_LINE / size_of::<T>());
        let start = self.0.as_ptr().align_offset(CACHE_LINE);
        &mut self.0[start..start + len]
    }
}

impl<T> Deref for Aligned<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0[self.0.as_ptr().align_offset(CACHE_LINE)..]
    }
}
