//! The number formats, and how the GPU's memory is shared between the weights and the cache.

use std::ops::Range;

use anyhow::{Result, ensure};
use wingbeat_device::DeviceSettings;
use wingbeat_device::part::Part;
use wingbeat_device::pools::{MOST_GAIN, Units};
use wingbeat_device::sharing::MemoryShare;
use wingbeat_model::{Convert, Dtype, Linear, Model, Norm, Routing, Spec};

use crate::attention::page_bytes;
use crate::attention::tiles::{PAGE_TOKENS, SPLIT_TOKENS};
use crate::driver::Properties;
use crate::layers::recurrence;
use crate::matmul::packing::Packing;

/// A default cache leaves this much free for graphs and other programs, or 5% of the GPU if that is more.
const LEAST_SPARE_BYTES: usize = 512 << 20;
/// A cache of a given size must leave this much free, because the step buffer may have to grow.
const RESERVED_BYTES: usize = 64 << 20;
/// A cache that sizes itself stops at this many whole contexts.
pub const MOST_CONTEXTS: usize = 256;

#[derive(Clone, Copy)]
pub struct Formats {
    pub dtype: Dtype,
}

impl Formats {
    /// All of the GPUs compute in the same type, so the oldest decides.
    pub fn choose(gpus: &[Properties], model: &Model, settings: &DeviceSettings) -> Result<Self> {
        let gpu = gpus.iter().min_by_key(|gpu| gpu.architecture).expect("there is a GPU");
        ensure!(
            settings.dtype != Some(Dtype::F32),
            "a GPU computes in bf16 or f16; for --dtype f32 use --device cpu"
        );
        ensure!(
            settings.dtype != Some(Dtype::Bf16) || !gpu.is_turing(),
            "{} computes in f16 alone; for --dtype bf16 use --device cpu",
            gpu.name,
        );
        let own = if model.spec.stored == Dtype::F16 { Dtype::F16 } else { Self::widest(gpu) };
        Ok(Self { dtype: settings.dtype.unwrap_or(own) })
    }

    /// The type with the widest range that the GPU computes in.
    pub fn widest(gpu: &Properties) -> Dtype {
        if gpu.is_turing() { Dtype::F16 } else { Dtype::Bf16 }
    }

    /// The size of the weights of a stage with these layers.
    pub fn weight_bytes(self, model: &Model, layers: Range<usize>) -> usize {
        let mut total = Total { formats: self, bytes: 0 };
        Part::convert(model, layers, &mut total).expect("counting cannot fail");
        total.bytes
    }
}

pub fn units(spec: &Spec) -> Units {
    Units {
        page_tokens: PAGE_TOKENS,
        page_bytes: page_bytes(&spec.attention),
        state_bytes: spec.delta_net.as_ref().map_or(0, recurrence::state_bytes),
        journal: spec.delta_net.as_ref().map_or(0, recurrence::journal),
        overreach: SPLIT_TOKENS,
    }
}

/// A GPU's memory beside the weights, and how many layers' cache it is to hold.
#[derive(Clone, Copy)]
pub struct Room {
    pub free: usize,
    pub total: usize,
    pub layers: usize,
    /// The most that a cache which sizes itself may take beside other models.
    pub share: usize,
}

impl Room {
    pub fn new(free: usize, total: usize, layers: usize) -> Self {
        Self { free, total, layers, share: usize::MAX }
    }

    /// The models leave one margin between them, and divide the rest of what was free `before`.
    pub fn shared(self, memory: MemoryShare, before: usize) -> Self {
        if memory.is_all() {
            return self;
        }
        let divided = before - spare_bytes(before, self.total);
        Self { share: memory.cache_room(divided, before.saturating_sub(self.free)), ..self }
    }

    /// What a cache that sizes itself may take.
    pub fn allowance(&self) -> usize {
        self.free.saturating_sub(self.left_free())
    }

    fn left_free(&self) -> usize {
        spare_bytes(self.free, self.total).max(self.free.saturating_sub(self.share))
    }
}

/// What a cache that sizes itself leaves free.
pub fn spare_bytes(free: usize, total: usize) -> usize {
    LEAST_SPARE_BYTES.max(total / 20).min(free / 2)
}

/// Every layer has as many pages, so the GPU with the least room for each layer limits them all.
fn largest_cache(rooms: &[Room], left_free: impl Fn(&Room) -> usize) -> usize {
    let layers: usize = rooms.iter().map(|room| room.layers).sum();
    let each = |room: &Room| room.free.saturating_sub(left_free(room)) * layers / room.layers;
    rooms.iter().map(each).min().unwrap_or(0)
}

pub fn check_cache(asked: usize, rooms: &[Room]) -> Result<()> {
    let room = largest_cache(rooms, |_| RESERVED_BYTES);
    ensure!(
        asked <= room,
        "--kv-cache-size asks for {} MiB, and the model leaves at most {} MiB of GPU memory for it; lower it, or leave it out to take what is free",
        mebibytes(asked),
        room >> 20,
    );
    Ok(())
}

struct Total {
    formats: Formats,
    bytes: usize,
}

impl Convert for Total {
    type Linear = ();
    type Norm = ();
    type Routing = ();
    type Vector = ();

    fn convert_linear(&mut self, linear: &Linear) -> Result<()> {
        self.bytes += Packing::new(linear, self.formats.dtype).bytes();
        Ok(())
    }

    fn convert_norm(&mut self, _: &Norm) -> Result<()> {
        Ok(())
    }

    fn convert_vector(&mut self, _: &[f32]) -> Result<()> {
        Ok(())
    }

    fn convert_routing(&mut self, _: &Routing) -> Result<()> {
        Ok(())
    }
}

/// The size that is asked for, and that of a page, are over all layers and all GPUs.
pub fn cache_pages(
    asked: Option<usize>,
    rooms: &[Room],
    page_bytes: usize,
    context_length: usize,
) -> Result<usize> {
    // The kernels count slots in an `int`.
    let most = i32::MAX as usize / PAGE_TOKENS / MOST_GAIN;
    let Some(asked) = asked else {
        let pages = largest_cache(rooms, Room::left_free) / page_bytes;
        ensure!(
            pages > 0,
            "the weights leave no GPU memory for a KV cache; use --quantize, more GPUs in --device, or a larger --memory-share"
        );
        let useful = context_length.div_ceil(PAGE_TOKENS).saturating_mul(MOST_CONTEXTS);
        return Ok(pages.min(useful).min(most));
    };
    check_cache(asked, rooms)?;
    ensure!(
        asked >= page_bytes,
        "a KV cache of {asked} bytes cannot hold one page of {PAGE_TOKENS} tokens; --kv-cache-size must be at least {} KiB",
        page_bytes.div_ceil(1 << 10),
    );
    Ok((asked / page_bytes).min(most))
}

fn mebibytes(bytes: usize) -> usize {
    bytes.div_ceil(1 << 20)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_takes_what_is_free_but_for_a_margin() {
        const MIB: usize = 1 << 20;
        let pages = |asked, free, total| {
            let room = Room::new(free * MIB, total * MIB, 3);
            cache_pages(asked, &[room], MIB, 32_768)
        };
        assert_eq!(pages(None, 3000, 8000).unwrap(), 3000 - 512);
        assert_eq!(pages(None, 70_000, 80_000).unwrap(), 70_000 - 4000);
        assert_eq!(pages(None, 600, 80_000).unwrap(), 300);
        assert_eq!(pages(Some(100 * MIB), 3000, 8000).unwrap(), 100);
        assert_eq!(pages(Some(2936 * MIB), 3000, 8000).unwrap(), 2936);
        for (asked, free, cause) in [
            (Some(2937 * MIB), 3000, "at most 2936 MiB"),
            (None, 1, "no GPU memory"),
            (Some(200 * MIB), 100, "asks for 200 MiB"),
            (Some(100), 100, "at least 1024 KiB"),
        ] {
            assert!(pages(asked, free, 8000).unwrap_err().to_string().contains(cause));
        }
    }

    #[test]
    fn a_small_share_does_not_pay_for_the_whole_margin() {
        use wingbeat_device::{DeviceShare, Gpus, Kind};
        const MIB: usize = 1 << 20;
        let memory = DeviceShare::at(Kind::Cuda(Gpus::one(99)), Some(5)).memory();
        let room = Room::new(79_000 * MIB, 80_000 * MIB, 3).shared(memory, 80_000 * MIB);
        assert_eq!(cache_pages(None, &[room], MIB, 32_768).unwrap(), 3800 - 1000);
    }

    #[test]
    fn the_gpu_with_the_least_room_for_each_layer_limits_the_cache() {
        const MIB: usize = 1 << 20;
        let rooms =
            [(2512, 1), (3512, 3)].map(|(free, layers)| Room::new(free * MIB, 8000 * MIB, layers));
        assert_eq!(cache_pages(None, &rooms, 4 * MIB, 32_768).unwrap(), 1000);
        assert_eq!(cache_pages(Some(4596 * MIB), &rooms, 4 * MIB, 32_768).unwrap(), 1149);
        assert!(cache_pages(Some(4598 * MIB), &rooms, 4 * MIB, 32_768).is_err());
    }
}
