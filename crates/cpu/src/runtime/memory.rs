//! Zeroed memory on huge pages, and views of it that threads write side by side.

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

/// Becomes resident only as it is touched.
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

    /// Writes a zero to each page of the first `bytes`. Until then they are all one page to the
    /// system, and reading them would say nothing of the memory's speed.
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
        // SAFETY: the bytes are mapped and initialised; whoever writes through `pointer` answers
        // for no slice being alive meanwhile.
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

/// A distance of at least `bytes` at which eight streams spread evenly over the sets of the first
/// two caches, whose ways are 4 KiB and 64 KiB long.
pub fn stream_stride(bytes: usize) -> usize {
    bytes.next_multiple_of(64 << 10) + (64 << 10) / 8 + (4 << 10) / 8
}

/// A slice whose parts are handed to different tasks.
pub struct Shared<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it only gives out `&mut [T]` for parts that its callers keep apart.
unsafe impl<T: Send> Sync for Shared<'_, T> {}

impl<'a, T> Shared<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// The start of a part that several tasks write between each other's values.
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
        // An odd number of cache lines, so that a column does not crowd into one cache set.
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

/// Numbers that start on a cache line, so that no vector of them lies across two.
#[derive(Default)]
pub struct Aligned<T>(Vec<T>);

impl<T: Default> Aligned<T> {
    /// Steps of a size seen before allocate nothing. What it holds is lost when it grows.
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
