//! The KV cache, and the launches that write it and attend over it.

use std::f32::consts::LOG2_E;
use std::sync::Arc;

use anyhow::{Result, bail};

use super::Cuda;
use super::arguments::{self, Destination, Heads, Placement};
use super::attention_tiles::{PAGE_TOKENS, SPAN_PAGES, SPLIT_PAGES, Tiler};
use super::driver::{Address, Gpu, Memory};
use super::matmul_tiling::SCRATCH_BYTES;
use super::queue::{Call, Queue};
use super::step_buffer::Addresses;
use super::weights::{Buffer, Norm, Vector};
use crate::device::operations::LayerAttention;
use crate::model::{AttentionSpec, Model, Pairing, Projection, Tensor};

const WARPS: usize = 4;
const WARP_QUERIES: usize = 16;
const WARP_VALUES: usize = 128;
const PLACE_WARPS: usize = 4;
/// Blocks on a multiprocessor, and pages in each one's ring, best first.
const OCCUPANCIES: [(usize, usize); 6] = [(2, 4), (2, 3), (2, 2), (1, 4), (1, 3), (1, 2)];
/// The largest head that a matmul can norm.
const NORMED_HEAD: usize = 128;
/// Partial results take at most one part in this many of the GPU's memory.
const PARTIALS_SHARE: usize = 128;

pub struct Attention {
    spec: AttentionSpec,
    layers: usize,
    value_warps: usize,
    stages: usize,
    blocks: usize,
    partial_results: usize,
    frequencies: Vector,
    queries: Memory,
    partials: Memory,
    counters: Memory,
    carried: Memory,
    head_counters: Memory,
    /// With its number of pages.
    cache: Option<(Memory, usize)>,
}

fn key_pitch(spec: &AttentionSpec) -> usize {
    spec.key_size.next_multiple_of(16)
}

fn value_pitch(spec: &AttentionSpec) -> usize {
    spec.value_size.next_multiple_of(16)
}

fn slot_pitch(spec: &AttentionSpec) -> usize {
    key_pitch(spec) + if spec.values_in_keys { 0 } else { value_pitch(spec) }
}

fn shared_bytes(spec: &AttentionSpec, value_warps: usize, stages: usize) -> usize {
    let queries = WARP_QUERIES * WARPS / value_warps * (2 * key_pitch(spec) + 16);
    SCRATCH_BYTES + queries + stages * PAGE_TOKENS * (2 * slot_pitch(spec) + 16)
}

impl Attention {
    pub fn new(gpu: &Arc<Gpu>, model: &Model, rows: usize) -> Result<Self> {
        let (spec, properties) = (&model.spec.attention, &gpu.properties);
        let value_warps = spec.value_size.div_ceil(WARP_VALUES).next_power_of_two();
        let fits = |&(blocks, stages): &(usize, usize)| {
            value_warps <= WARPS && properties.fits(blocks, shared_bytes(spec, value_warps, stages))
        };
        let Some((together, stages)) = OCCUPANCIES.into_iter().find(fits) else {
            let (size, name) = (spec.key_size, &properties.name);
            bail!("attention heads of size {size} are too large for {name}; use --device cpu");
        };
        let blocks = together * properties.multiprocessors;
        // Fewer tiles are cut than there are blocks, and into splits only if that makes less than a
        // span for each block.
        let spans = model.spec.context_length.div_ceil(SPAN_PAGES * PAGE_TOKENS);
        let partial_bytes = 4 * (4 + value_pitch(spec));
        let partial_results = (blocks * WARP_QUERIES * WARPS / value_warps)
            .saturating_mul(spans.max(SPAN_PAGES / SPLIT_PAGES))
            .min(gpu.memory()?.1 / PARTIALS_SHARE / partial_bytes);
        let frequencies = spec.rope.as_ref().map_or(&[][..], |rope| &rope.frequencies);
        Ok(Self {
            spec: spec.clone(),
            layers: model.layers.len(),
            value_warps,
            stages,
            blocks,
            partial_results,
            frequencies: Vector::load(gpu, frequencies)?,
            queries: Memory::zeroed(gpu, 2 * rows * spec.heads * key_pitch(spec))?,
            partials: Memory::new(gpu, partial_results * partial_bytes)?,
            counters: Memory::zeroed(gpu, 4 * partial_results)?,
            carried: Memory::new(gpu, 4 * blocks * WARPS * WARP_QUERIES * WARP_VALUES)?,
            head_counters: Memory::zeroed(gpu, 4 * rows * (spec.heads + spec.kv_heads))?,
            cache: None,
        })
    }

    pub fn tiler(&self, split_percent: usize) -> Tiler {
        Tiler {
            group_size: self.spec.group_size(),
            kv_heads: self.spec.kv_heads,
            tile_queries: WARP_QUERIES * WARPS / self.value_warps,
            blocks: self.blocks,
            partial_results: self.partial_results,
            split_percent,
        }
    }

    /// Of all layers.
    pub fn page_bytes(&self) -> usize {
        2 * self.layers * self.spec.kv_heads * PAGE_TOKENS * slot_pitch(&self.spec)
    }

    pub fn allocate_cache(&mut self, gpu: &Arc<Gpu>, pages: usize) -> Result<()> {
        let padded = [self.spec.key_size, self.spec.value_size].iter().any(|size| size % 16 != 0);
        let allocate = if padded { Memory::zeroed } else { Memory::new };
        self.cache = Some((allocate(gpu, pages * self.page_bytes())?, pages));
        Ok(())
    }

    fn heads(&self, layer: usize) -> (Heads, usize) {
        let (spec, (cache, pages)) = (&self.spec, self.cache.as_ref().expect("it is allocated"));
        let heads = Heads {
            cache: cache.address() + (layer * pages * self.page_bytes() / self.layers) as u64,
            queries: self.queries.address(),
            heads: spec.heads as i32,
            kv_heads: spec.kv_heads as i32,
            key_size: spec.key_size as i32,
            value_size: spec.value_size as i32,
            key_pitch: key_pitch(spec) as i32,
            slot_pitch: slot_pitch(spec) as i32,
            value_start: if spec.values_in_keys { 0 } else { key_pitch(spec) as i32 },
        };
        (heads, *pages)
    }

    pub fn copy_pages(&self, queue: &mut Queue, copies: Address, count: usize) {
        let (heads, pages) = self.heads(0);
        let arguments =
            arguments::CopyPages { heads, copies, count: count as i32, layer_pages: pages as i32 };
        queue.push([self.layers, self.spec.kv_heads, 1], 0, Call::CopyPages(arguments));
    }

    /// Puts the rows of `qkv` where `attend` reads them. If it can, the matmul that was about to
    /// fill `qkv` does that instead.
    pub fn place(
        &self,
        queue: &mut Queue,
        addresses: &Addresses,
        layer: &LayerAttention<Cuda>,
        rows: usize,
        qkv: &Buffer,
    ) {
        let spec = &self.spec;
        let rope = spec.rope.as_ref().map_or_else(Default::default, |rope| arguments::Rope {
            frequencies: self.frequencies.address(),
            offset: rope.offset as i32,
            pairs: rope.frequencies.len() as i32,
            adjacent: (rope.pairing == Pairing::Adjacent).into(),
            scale: rope.scale,
        });
        let to = Placement { heads: self.heads(layer.index).0, rope, rows: addresses.places };
        let [query_norm, key_norm] = [layer.query_norm, layer.key_norm].map(Norm::argument);
        let normed = spec.key_size <= NORMED_HEAD
            && [query_norm, key_norm]
                .iter()
                .all(|norm| (norm.size as usize, norm.centred, norm.bias) == (spec.key_size, 0, 0));
        let simple = (normed || layer.query_norm.or(layer.key_norm).is_none())
            && spec.key_size.is_multiple_of(8)
            && spec.value_size.is_multiple_of(8)
            && (rope.pairs == 0 || rope.adjacent != 0 && rope.offset % 2 == 0);
        if let Some(Call::Matmul(.., matmul)) = queue.last_call()
            && simple
            && (matmul.output, matmul.outputs as usize) == (qkv.address(), qkv.width)
        {
            matmul.destination =
                if normed { Destination::NormHeads } else { Destination::PlaceHeads };
            (matmul.placement, matmul.head_counters) = (to, self.head_counters.address());
            (matmul.query_norm, matmul.key_norm) = (query_norm, key_norm);
            return;
        }
        let arguments = arguments::Place {
            to,
            input: qkv.address(),
            query_norm,
            key_norm,
            input_stride: qkv.stride as i32,
        };
        let heads = spec.heads + 2 * spec.kv_heads;
        queue.push([rows, heads.div_ceil(PLACE_WARPS), 1], 0, Call::Place(arguments));
    }

    pub fn attend(
        &self,
        queue: &mut Queue,
        addresses: &Addresses,
        layer: &LayerAttention<Cuda>,
        out: &Buffer,
    ) {
        let arguments = arguments::Attention {
            heads: self.heads(layer.index).0,
            step_buffer: addresses.start,
            tiles: addresses.tiles,
            partials: self.partials.address(),
            counters: self.counters.address(),
            carried: self.carried.address(),
            output: out.address(),
            output_stride: out.stride as i32,
            window: layer.window.and_then(|window| window.try_into().ok()).unwrap_or(i32::MAX),
            value_warps: self.value_warps as i32,
            stages: self.stages as i32,
            score_scale: layer.score_scale * LOG2_E,
        };
        let shared_bytes = shared_bytes(&self.spec, self.value_warps, self.stages);
        queue.push([self.blocks, 1, 1], shared_bytes, Call::Attention(arguments));
    }
}

/// The same model with each rotary pair's dimensions side by side, where one thread of the matmul
/// has both. Queries and keys are reordered alike, so their products stay the same.
pub fn with_adjacent_pairs(model: &Model) -> Option<Model> {
    let spec = &model.spec.attention;
    let rope = spec.rope.as_ref().filter(|rope| rope.pairing == Pairing::Halves)?;
    let mut sources: Vec<usize> = (0..spec.input_width()).collect();
    for head in (0..spec.heads + spec.kv_heads).map(|head| head * spec.key_size) {
        for pair in 0..rope.frequencies.len() {
            let (at, (first, second)) = (head + rope.offset + 2 * pair, rope.dimensions(pair));
            (sources[at], sources[at + 1]) = (head + first, head + second);
        }
    }
    let sources: Arc<[usize]> = sources.into();

    let mut model = model.clone();
    model.spec.attention.rope.as_mut()?.pairing = Pairing::Adjacent;
    for layer in &mut model.layers {
        let Projection::Fused(qkv) = &mut layer.projection else { return None };
        let reorder =
            |values: &Vec<f32>| sources[..values.len()].iter().map(|&at| values[at]).collect();
        qkv.bias = qkv.bias.as_ref().map(reorder);
        for norm in layer.query_norm.iter_mut().chain(&mut layer.key_norm) {
            if norm.weight.len() != spec.key_size {
                return None;
            }
            (norm.weight, norm.bias) = (reorder(&norm.weight), norm.bias.as_ref().map(reorder));
        }
        let (original, sources) = (qkv.blocks[0].clone(), sources.clone());
        qkv.blocks[0] = Tensor::new(original.rows, original.columns, move |rows, out| {
            let mut rows = sources[rows].iter().zip(out.chunks_mut(original.columns));
            rows.try_for_each(|(&row, out)| original.read(row..row + 1, out))
        });
    }
    Some(model)
}
