//! The KV cache, and the launches that write it and attend over it.

pub mod layout;
pub mod tiles;

use std::f32::consts::LOG2_E;
use std::sync::Arc;

use anyhow::{Result, bail};
use layout::{CARRIED_BYTES, Layout, WARP_QUERIES};
use tiles::{PAGE_TOKENS, SPAN_SPLITS, SPLIT_TOKENS, Tiler};
use wingbeat_device::Step;
use wingbeat_device::operations::LayerAttention;
use wingbeat_device::pools::{LayerSlots, Pool, Pools};
use wingbeat_model::{AttentionSpec, Layer, Model, Pairing, Projection};

use crate::Cuda;
use crate::driver::{Gpu, Memory};
use crate::matmul::weights::{Buffer, Norm, Vector};
use crate::step::arguments;
use crate::step::arguments::{Destination, Heads, Placement};
use crate::step::buffer::Addresses;
use crate::step::queue::{Call, Queue};
use crate::step::tuning::Tuning;

const PLACE_WARPS: usize = 4;
/// The largest head that a matmul can norm.
const NORMED_HEAD: usize = 128;
/// Partial results take at most one part in this many of the GPU's memory.
pub const PARTIALS_SHARE: usize = 128;

pub struct Attention {
    spec: AttentionSpec,
    places: LayerSlots,
    layout: Layout,
    blocks: usize,
    partial_results: usize,
    frequencies: Vector,
    window_frequencies: Vector,
    queries: Memory,
    partials: Memory,
    counters: Memory,
    carried: Memory,
    head_counters: Memory,
    /// One for each of [`Pool::PAGED`], with its number of pages.
    caches: Vec<(Memory, usize)>,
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

/// The size of a page in one layer.
pub fn page_bytes(spec: &AttentionSpec) -> usize {
    2 * spec.kv_heads * PAGE_TOKENS * slot_pitch(spec)
}

impl Attention {
    pub fn new(gpu: &Arc<Gpu>, model: &Model, rows: usize) -> Result<Self> {
        let (spec, properties) = (&model.spec.attention, &gpu.properties);
        let Some(layout) = Layout::choose(properties, spec) else {
            let (size, name) = (spec.key_size, &properties.name);
            bail!("attention heads of size {size} are too large for {name}; use --device cpu");
        };
        // Every KV head has the same number of blocks.
        let blocks =
            (layout.together * properties.multiprocessors / spec.kv_heads).max(1) * spec.kv_heads;
        // This bounds the partial results of a step. Fewer tiles are cut than there are blocks. Only
        // small tiles keep a result for each split, and only while a block gets less than a span.
        let spans = model.spec.context_length.div_ceil(SPAN_SPLITS * SPLIT_TOKENS);
        let partial_bytes = 4 * (4 + value_pitch(spec));
        let partial_results = (blocks * layout.small_tile_queries())
            .saturating_mul(spans.max(SPAN_SPLITS / 2))
            .min(gpu.memory()?.1 / PARTIALS_SHARE / partial_bytes);
        let frequencies =
            |window| Vector::load(gpu, spec.rope_of(window).map_or(&[], |rope| &rope.frequencies));
        Ok(Self {
            spec: spec.clone(),
            places: LayerSlots::default(),
            layout,
            blocks,
            partial_results,
            frequencies: frequencies(None)?,
            window_frequencies: frequencies(Some(0))?,
            queries: Memory::zeroed(gpu, 2 * rows * spec.heads * key_pitch(spec))?,
            partials: Memory::new(gpu, partial_results * partial_bytes)?,
            counters: Memory::zeroed(gpu, 4 * partial_results)?,
            carried: Memory::new(gpu, blocks * CARRIED_BYTES)?,
            head_counters: Memory::zeroed(gpu, 4 * rows * (spec.heads + spec.kv_heads))?,
            caches: Vec::new(),
        })
    }

    pub fn tiler(&self, tuning: Tuning) -> Tiler {
        Tiler {
            group_size: self.spec.group_size(),
            kv_heads: self.spec.kv_heads,
            most_queries: self.layout.tile_queries,
            // A decode row's group stays in one tile, so that it reads the cache once.
            least_queries: self
                .spec
                .group_size()
                .max(2 * WARP_QUERIES)
                .min(self.layout.small_tile_queries()),
            blocks: self.blocks,
            partial_results: self.partial_results,
            split_percent: tuning.attention_split,
            piece_splits: tuning.attention_piece,
        }
    }

    pub fn allocate_cache(
        &mut self,
        gpu: &Arc<Gpu>,
        pools: Pools,
        places: &LayerSlots,
    ) -> Result<()> {
        let padded = [self.spec.key_size, self.spec.value_size].iter().any(|size| size % 16 != 0);
        let allocate = if padded { Memory::zeroed } else { Memory::new };
        for pool in Pool::PAGED {
            let pages = pools.size(pool);
            self.caches.push((
                allocate(gpu, places.layers(pool) * pages * page_bytes(&self.spec))?,
                pages,
            ));
        }
        self.places = places.clone();
        Ok(())
    }

    pub fn free_cache(&mut self) {
        self.caches.clear();
    }

    fn heads(&self, (pool, layer): (Pool, usize)) -> (Heads, usize) {
        let (spec, (cache, pages)) = (&self.spec, &self.caches[pool as usize]);
        let heads = Heads {
            cache: cache.address() + (layer * pages * page_bytes(spec)) as u64,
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

    fn placement(&self, addresses: &Addresses, layer: &LayerAttention<Cuda>) -> Placement {
        let frequencies = layer.window.map_or(&self.frequencies, |_| &self.window_frequencies);
        let rope =
            self.spec.rope_of(layer.window).map_or_else(Default::default, |rope| arguments::Rope {
                frequencies: frequencies.address(),
                offset: rope.offset as i32,
                pairs: rope.frequencies.len() as i32,
                adjacent: (rope.pairing == Pairing::Adjacent).into(),
                scale: rope.scale,
            });
        let place @ (pool, _) = self.places.of(layer.index);
        let (heads, _) = self.heads(place);
        Placement {
            heads,
            rope,
            rows: addresses.places[pool as usize],
            overflows: addresses.overflows,
        }
    }

    /// Returns whether it listed any launch.
    pub fn copy_pages(&self, queue: &mut Queue, addresses: &Addresses, step: &Step) -> bool {
        let has_work =
            |&pool: &Pool| !step.copies_in(pool).is_empty() && self.places.layers(pool) > 0;
        for pool in Pool::PAGED.into_iter().filter(has_work) {
            let ((heads, pages), copies) = (self.heads((pool, 0)), addresses.copies[pool as usize]);
            let count = step.copies_in(pool).len() as i32;
            let arguments =
                arguments::CopyPages { heads, copies, count, layer_pages: pages as i32 };
            queue.push(
                [self.places.layers(pool), self.spec.kv_heads, 1],
                0,
                Call::CopyPages(arguments),
            );
        }
        Pool::PAGED.iter().any(has_work)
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
        let to = self.placement(addresses, layer);
        let rope = to.rope;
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
        rows: usize,
        out: &Buffer,
    ) {
        let Layout { value_warps, key_slabs, value_slabs, shared_bytes, .. } = self.layout;
        let arguments = arguments::Attention {
            placement: self.placement(addresses, layer),
            step_buffer: addresses.start,
            tiles: addresses.tiles,
            sinks: layer.sinks.map_or(0, Vector::address),
            pool: self.places.of(layer.index).0 as i32,
            partials: self.partials.address(),
            counters: self.counters.address(),
            carried: self.carried.address(),
            output: out.address(),
            output_stride: out.stride as i32,
            window: layer.window.and_then(|window| window.try_into().ok()).unwrap_or(i32::MAX),
            rows: rows as i32,
            value_pitch: value_pitch(&self.spec) as i32,
            value_warps: value_warps as i32,
            slabs: (key_slabs + value_slabs) as i32,
            key_slabs: key_slabs as i32,
            shared_bytes: shared_bytes as i32,
            score_scale: layer.score_scale * LOG2_E,
        };
        let kv_heads = self.spec.kv_heads;
        queue.push([self.blocks / kv_heads, kv_heads, 1], shared_bytes, Call::Attention(arguments));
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

    let mut model = model.clone();
    model.spec.attention.rope.as_mut()?.pairing = Pairing::Adjacent;
    model.spec.attention.window_rope.iter_mut().for_each(|rope| rope.pairing = Pairing::Adjacent);
    for layer in model.layers.iter_mut().filter_map(Layer::attention_mut) {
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
        qkv.blocks[0] = qkv.blocks[0].select(sources[..qkv.blocks[0].rows].to_vec());
    }
    Some(model)
}
