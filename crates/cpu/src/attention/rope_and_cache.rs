//! Normalises and rotates a step's queries and keys, and writes its keys and values to the cache.

use std::f32::consts::LOG2_E;

use wingbeat_device::{Pool, Step};
use wingbeat_model::{AttentionSpec, Pairing, Rope};

use super::cache::{Cache, Head, PAGE_TOKENS};
use crate::matmul::layout::Partition;
use crate::runtime::kernels::Isa;
use crate::runtime::memory::Buffer;
use crate::runtime::thread_pool::ThreadPool;
use crate::{Cpu, LayerAttention};

/// Adjacent tokens' keys share cache lines, so each task handles several rows.
const TASK_ROWS: usize = 16;

/// The cache slots and rotary angles of a step's rows, for one kind of layer.
#[derive(Default)]
pub struct Placement {
    /// Each row's page and position.
    slots: Vec<(u32, usize)>,
    /// For each row, the cosine of each pair and then the sine of each.
    angles: Vec<f32>,
    /// Each row's page and slot, sorted in order to detect duplicates.
    sorted: Vec<(u32, usize)>,
}

impl Placement {
    pub fn update(&mut self, step: &Step, pool: Pool, rope: Option<&Rope>) {
        self.slots.clear();
        self.angles.clear();
        for (segment, position) in step.placed_rows() {
            self.slots.push((step.pages(pool, segment)[position / PAGE_TOKENS], position));
            let Some(rope) = rope else { continue };
            let (start, pairs) = (self.angles.len(), rope.frequencies.len());
            self.angles.resize(start + 2 * pairs, 0.0);
            for pair in 0..pairs {
                (self.angles[start + pair], self.angles[start + pairs + pair]) =
                    rope.cos_sin(position, pair);
            }
        }
        self.sorted.clear();
        self.sorted.extend(self.slots.iter().map(|&(page, at)| (page, at % PAGE_TOKENS)));
        self.sorted.sort_unstable();
        assert!(self.sorted.is_sorted_by(|a, b| a < b), "two rows would write one slot");
    }

    pub fn position(&self, row: usize) -> usize {
        self.slots[row].1
    }

    pub fn rotate_and_cache(
        &self,
        isa: Isa,
        pool: &mut ThreadPool,
        spec: &AttentionSpec,
        layer: &LayerAttention<Cpu>,
        qkv: &mut Buffer,
        cache: &mut Cache,
    ) {
        let (rows, stride, qkv) = (self.slots.len(), qkv.stride, qkv.shared());
        assert!(spec.input_width() <= stride);
        let angles_per_row = self.angles.len() / rows;
        let tasks = Partition::new(rows, TASK_ROWS.min(rows.div_ceil(pool.threads())));
        pool.run(tasks.count, &|_, task| {
            for row in tasks.rows(task) {
                // SAFETY: each row is in one task.
                let all = unsafe { qkv.part(row * stride, spec.input_width()) };
                let (heads, values) = all.split_at_mut(spec.query_width() + spec.key_width());
                for (index, head) in heads.chunks_exact_mut(spec.key_size).enumerate() {
                    if let Some(norm) =
                        if index < spec.heads { layer.query_norm } else { layer.key_norm }
                    {
                        isa.normalise(norm, head);
                    }
                    if let Some(rope) = spec.rope_of(layer.window) {
                        rotate(rope, &self.angles[row * angles_per_row..][..angles_per_row], head);
                    }
                }
                let (queries, keys) = heads.split_at_mut(spec.query_width());
                // Attention's softmax uses `exp2`, so the scale includes log2(e).
                let scale = layer.score_scale * spec.query_scale(self.position(row)) * LOG2_E;
                queries.iter_mut().for_each(|x| *x *= scale);
                let (page, slot) = (self.slots[row].0, self.position(row) % PAGE_TOKENS);
                for (index, key) in keys.chunks_exact_mut(spec.key_size).enumerate() {
                    let value = (!spec.values_in_keys)
                        .then(|| &mut values[index * spec.value_size..][..spec.value_size]);
                    let head = Head { layer: layer.index, index };
                    // SAFETY: the sizes are the model's, and `update` saw that no rows share a slot.
                    unsafe { cache.write(page, slot, head, key, value) };
                }
            }
        });
    }
}

fn rotate(rope: &Rope, angles: &[f32], head: &mut [f32]) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    let angles = cosines.iter().zip(sines);
    let head = &mut head[rope.offset..];
    let turn = |a: &mut f32, b: &mut f32, (cos, sin): (&f32, &f32)| {
        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin)
    };
    match rope.pairing {
        Pairing::Halves => {
            let (first, second) = head.split_at_mut(cosines.len());
            first.iter_mut().zip(second).zip(angles).for_each(|((a, b), angle)| turn(a, b, angle));
        }
        Pairing::Adjacent => head
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(angles)
            .for_each(|([a, b], angle)| turn(a, b, angle)),
    }
}
