//! The paged KV cache. It is stored in the matmul kernel's panel layout, so that attention
//! multiplies directly from it.
//!
//! A page is contiguous and holds, for each layer and head, the keys (a column for each token) and
//! then the values (a row for each token).

use anyhow::Result;
use wingbeat_device::PageCopy;
use wingbeat_model::AttentionSpec;

use crate::matmul::layout::{PanelFormat, Panels};
use crate::matmul::prefetch::{Ahead, RUNS};
use crate::runtime::memory::Region;

pub const PAGE_TOKENS: usize = 64;
/// Attention reads the cache in splits of this many pages, at fixed positions.
pub const SPLIT_PAGES: usize = 4;
pub const SPLIT: usize = SPLIT_PAGES * PAGE_TOKENS;

#[derive(Clone, Copy)]
pub struct PageLayout {
    pub keys: Panels,
    pub values: Panels,
    pub value_panels: usize,
    value_size: usize,
    key_bytes: usize,
    head_bytes: usize,
    kv_heads: usize,
    pub bytes: usize,
}

impl PageLayout {
    /// Turns a one-layer layout into the layout for `layers` layers.
    pub fn times(self, layers: usize) -> Self {
        Self { bytes: layers * self.bytes, ..self }
    }

    /// The layout of a page for one layer.
    pub fn new(attention: &AttentionSpec, format: PanelFormat, panel_width: usize) -> Self {
        let keys = Panels::sequential(format, panel_width, attention.key_size);
        let values = Panels::sequential(format, panel_width, PAGE_TOKENS);
        let value_panels = attention.value_size.div_ceil(panel_width);
        let key_bytes = PAGE_TOKENS / panel_width * keys.strides.panel;
        let head_bytes = key_bytes + value_panels * values.strides.panel;
        let kv_heads = attention.kv_heads;
        Self {
            keys,
            values,
            value_panels,
            value_size: attention.value_size,
            key_bytes,
            head_bytes,
            kv_heads,
            bytes: kv_heads * head_bytes,
        }
    }
}

/// Every value in the cache must be finite, even in unwritten slots, because attention multiplies
/// masked values by zero.
pub struct Cache {
    pub layout: PageLayout,
    memory: Region,
}

/// One head of one layer.
#[derive(Clone, Copy)]
pub struct Head {
    pub layer: usize,
    pub index: usize,
}

impl Cache {
    pub fn new(layout: PageLayout, pages: usize) -> Result<Self> {
        Ok(Self { layout, memory: Region::new(pages * layout.bytes)? })
    }

    pub fn release(&mut self) -> Result<()> {
        self.memory.release()
    }

    pub fn keys(&self, page: u32, head: Head) -> *const u8 {
        let PageLayout { bytes, kv_heads, head_bytes, .. } = self.layout;
        let start = page as usize * bytes + (head.layer * kv_heads + head.index) * head_bytes;
        self.memory.pointer(start..start + head_bytes)
    }

    pub fn keys_ahead(&self, pages: [u32; RUNS], head: Head) -> Ahead {
        let runs = pages.map(|page| self.keys(page, head).addr());
        Ahead::runs(runs, self.layout.key_bytes)
    }

    pub fn values_ahead(&self, pages: [u32; RUNS], head: Head) -> Ahead {
        let runs = pages.map(|page| self.values(page, head).addr());
        Ahead::runs(runs, self.layout.head_bytes - self.layout.key_bytes)
    }

    pub fn values(&self, page: u32, head: Head) -> *const u8 {
        self.keys(page, head).wrapping_add(self.layout.key_bytes)
    }

    /// Writes one token's key and value. Without `value`, the value is the start of the key. If
    /// either has overflowed, the key is stored as NaN, which fails every row that attends to it,
    /// and the value as 0, so that it cannot affect any other row.
    ///
    /// # Safety
    ///
    /// `key` and `value` must have the model's sizes, and no other thread may be using this slot.
    pub unsafe fn write(
        &self,
        page: u32,
        slot: usize,
        head: Head,
        key: &mut [f32],
        value: Option<&mut [f32]>,
    ) {
        assert!(slot < PAGE_TOKENS);
        let is_sound = |part: &[f32]| part.iter().fold(true, |sound, x| sound & (x.abs() < 1e30));
        let overflowed = !(is_sound(key) && value.as_deref().is_none_or(is_sound));
        let PageLayout { keys, values, value_size, .. } = self.layout;
        let value = value.unwrap_or(&mut key[..value_size]);
        if overflowed {
            value.fill(0.0);
        }
        // SAFETY: a head's panels hold a value for each slot, and the caller guarantees the rest.
        unsafe { values.write_row(self.values(page, head).cast_mut(), slot, value) };
        if overflowed {
            key.fill(f32::NAN);
        }
        // SAFETY: a head's panels hold a key for each slot too.
        unsafe { keys.write_column(self.keys(page, head).cast_mut(), slot, 0, key) };
    }

    pub fn copy(&mut self, copy: &PageCopy) {
        let start = |page: u32| page as usize * self.layout.bytes;
        let (from, to) = (start(copy.from), start(copy.to));
        self.memory.as_mut_slice::<u8>().copy_within(from..from + self.layout.bytes, to);
    }
}
