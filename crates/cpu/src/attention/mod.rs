//! Attention over the paged cache.
//!
//! The context is cut into splits at fixed positions. A query gets a partial result for each split,
//! and these are merged in order, as in flash decoding. The arithmetic is the same whether one
//! thread does all of a query's splits or several share them, and the same in prefill as in decode.
//! The query heads that share a KV head go through the kernel together, so that they read each page
//! once.

pub mod cache;
pub mod rope_and_cache;
pub mod softmax;

use std::f32::consts::LN_2;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use cache::{Cache, Head, PAGE_TOKENS, SPLIT, SPLIT_PAGES};
use softmax::totals;
use wingbeat_device::{Pool, Segment, Step};
use wingbeat_model::AttentionSpec;

use crate::layers::math::SPAN;
use crate::matmul::layout::Partition;
use crate::matmul::prefetch::{Ahead, Part};
use crate::matmul::tile::Product;
use crate::runtime::kernels::Isa;
use crate::runtime::memory::{Aligned, Buffer, Shared, at_least};
use crate::runtime::thread_pool::{PerThread, ThreadPool};
use crate::{Cpu, LayerAttention};

/// The number of query tiles in a bundle. They all process a split while it is in the CPU's cache.
const BUNDLE_TILES: usize = 4;
/// With fewer bundles than this per thread, each split becomes a separate task.
const BUNDLES_PER_THREAD: usize = 12;
/// If the splits' partial results would exceed this many floats, one bundle per thread is enough to
/// keep whole bundles as tasks.
const MOST_PARTIALS: usize = 1 << 21;

/// A range of one segment's queries for one KV head. Queries are numbered by row and then by head.
struct Bundle {
    segment: usize,
    kv_head: usize,
    queries: Range<usize>,
    splits: Range<usize>,
    /// The offset of its splits' partial results, used if the splits are separate tasks.
    partials: usize,
    splits_left: AtomicUsize,
}

#[derive(Default)]
struct Scratch {
    queries: Aligned<u32>,
    scores: Aligned<f32>,
    weights: Aligned<u32>,
    totals: Vec<[f32; 2]>,
}

pub struct Attention {
    isa: Isa,
    bundles: Vec<Bundle>,
    /// Each task's bundle and split.
    tasks: Vec<(usize, usize)>,
    partials: Aligned<f32>,
    scratch: PerThread<(Scratch, Aligned<f32>)>,
}

pub struct Operands<'a> {
    pub step: &'a Step,
    pub spec: &'a AttentionSpec,
    pub layer: &'a LayerAttention<'a, Cpu>,
    pub cache: &'a Cache,
    pub pool: Pool,
    pub qkv: &'a Buffer,
}

impl Attention {
    pub fn new(isa: Isa, pool: &ThreadPool) -> Self {
        Self {
            isa,
            bundles: Vec::new(),
            tasks: Vec::new(),
            partials: Aligned::default(),
            scratch: PerThread::new(pool),
        }
    }

    pub fn run(&mut self, pool: &mut ThreadPool, operands: &Operands, out: &mut Buffer) {
        // These conditions ensure that the outputs of different bundles do not overlap.
        assert!(operands.step.segments_cover_rows() && operands.spec.output_width() <= out.stride);
        let partial_len = self.plan(operands);
        let (out_stride, out) = (out.stride, out.shared());
        let Self { isa, bundles, tasks, partials, scratch } = self;
        let work = |bundle: usize| Work { isa: *isa, operands, bundle: &bundles[bundle] };
        let keys_after = |bundle: usize, split: usize| match bundles.get(bundle + 1) {
            Some(next) if split + 1 == bundles[bundle].splits.end => {
                work(bundle + 1).keys(next.splits.start)
            }
            _ => work(bundle).keys(split + 1),
        };

        let enough = if partial_len > MOST_PARTIALS { 1 } else { BUNDLES_PER_THREAD };
        if pool.threads() == 1 || bundles.len() >= enough * pool.threads() {
            return pool.run(bundles.len(), &|thread, bundle| {
                let (work, (scratch, results)) = (work(bundle), &mut *scratch.get(thread));
                let (merged, partial) =
                    results.at_least(2 * work.result_len()).split_at_mut(work.result_len());
                work.pack_queries(scratch);
                let first = work.bundle.splits.start;
                work.split(first, keys_after(bundle, first), scratch, merged);
                for split in work.bundle.splits.clone().skip(1) {
                    work.split(split, keys_after(bundle, split), scratch, partial);
                    work.merge(merged, partial);
                }
                // SAFETY: each bundle is one task, and each head of each row is in one bundle.
                unsafe { work.store(merged, &out, out_stride) };
            });
        }

        tasks.clear();
        tasks.extend(
            bundles
                .iter()
                .enumerate()
                .flat_map(|(index, bundle)| bundle.splits.clone().map(move |split| (index, split))),
        );
        let partials = Shared::new(partials.at_least(partial_len));
        pool.run(tasks.len(), &|thread, task| {
            let (bundle, split) = tasks[task];
            let (work, (scratch, _)) = (work(bundle), &mut *scratch.get(thread));
            let (Bundle { splits, partials: start, splits_left, .. }, len) =
                (work.bundle, work.result_len());
            work.pack_queries(scratch);
            // SAFETY: each split of each bundle has its own part.
            work.split(split, keys_after(bundle, split), scratch, unsafe {
                partials.part(start + (split - splits.start) * len, len)
            });
            if splits_left.fetch_sub(1, Ordering::AcqRel) == 1 {
                // SAFETY: the bundle's other tasks have finished with their parts.
                let (merged, others) =
                    unsafe { partials.part(*start, splits.len() * len) }.split_at_mut(len);
                others.chunks_exact(len).for_each(|partial| work.merge(merged, partial));
                // SAFETY: only a bundle's last task gets here, and no other bundle has its heads.
                unsafe { work.store(merged, &out, out_stride) };
            }
        });
    }

    /// Builds the bundles, and returns how many floats all their partial results would take.
    fn plan(&mut self, operands: &Operands) -> usize {
        self.bundles.clear();
        let mut partials = 0;
        for (index, segment) in operands.step.segments.iter().enumerate() {
            let needed = operands.needed_queries(segment);
            let tiling = Partition::new(needed.len(), self.isa.tile_rows());
            let bundling = Partition::new(tiling.count, BUNDLE_TILES);
            for kv_head in 0..operands.spec.kv_heads {
                for tiles in (0..bundling.count).map(|bundle| bundling.rows(bundle)) {
                    let queries = needed.start + tiling.rows(tiles.start).start
                        ..needed.start + tiling.rows(tiles.end - 1).end;
                    let seen = operands.seen_by_any(segment, &queries);
                    let splits = seen.start / SPLIT..seen.end.div_ceil(SPLIT);
                    let (room, splits_left) = (
                        splits.len() * queries.len() * operands.result_stride(),
                        splits.len().into(),
                    );
                    self.bundles.push(Bundle {
                        segment: index,
                        kv_head,
                        queries,
                        splits,
                        partials,
                        splits_left,
                    });
                    partials += room;
                }
            }
        }
        partials
    }
}

impl Operands<'_> {
    /// The number of arithmetic operations, and the bytes of KV cache read.
    pub fn cost(&self) -> (usize, usize) {
        let AttentionSpec { heads, kv_heads, key_size, value_size, .. } = *self.spec;
        let (mut products, mut positions) = (0, 0);
        for segment in &self.step.segments {
            let queries = self.needed_queries(segment);
            if queries.is_empty() {
                continue;
            }
            positions += self.seen_by_any(segment, &queries).len();
            let rows = queries.step_by(self.spec.group_size());
            products += rows.map(|query| self.seen(segment, query).len()).sum::<usize>();
        }
        let (size, bits) = (key_size + value_size, self.cache.layout.keys.format.bits());
        (2 * products * heads * size, positions * kv_heads * size * bits / 8)
    }

    /// The range of a segment's queries for one KV head whose output is needed. In the last layer,
    /// it starts at the segment's first sampled row.
    fn needed_queries(&self, Segment { rows, .. }: &Segment) -> Range<usize> {
        let mut first = rows.start;
        if self.layer.is_last {
            let samples = &self.step.samples;
            let next = samples.get(samples.partition_point(|sample| sample.row < rows.start));
            first = next.map_or(rows.end, |sample| sample.row.min(rows.end));
        }
        (first - rows.start) * self.spec.group_size()..rows.len() * self.spec.group_size()
    }

    /// The positions that a query sees.
    fn seen(&self, segment: &Segment, query: usize) -> Range<usize> {
        let end = segment.position + query / self.spec.group_size() + 1;
        self.layer.window.map_or(0, |window| end.saturating_sub(window))..end
    }

    fn seen_by_any(&self, segment: &Segment, queries: &Range<usize>) -> Range<usize> {
        self.seen(segment, queries.start).start..self.seen(segment, queries.end - 1).end
    }

    /// A query's result is its weighted sum of values, its highest score, and its sum of weights.
    fn result_stride(&self) -> usize {
        self.padded_values() + SPAN
    }

    fn padded_values(&self) -> usize {
        (self.cache.layout.value_panels * self.cache.layout.values.width).next_multiple_of(SPAN)
    }
}

struct Work<'a> {
    isa: Isa,
    operands: &'a Operands<'a>,
    bundle: &'a Bundle,
}

impl Work<'_> {
    fn segment(&self) -> &Segment {
        &self.operands.step.segments[self.bundle.segment]
    }

    fn result_len(&self) -> usize {
        self.bundle.queries.len() * self.operands.result_stride()
    }

    /// Each tile's queries, counted from the bundle's first.
    fn tiles(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        let tiling = Partition::new(self.bundle.queries.len(), self.isa.tile_rows());
        (0..tiling.count).map(move |tile| tiling.rows(tile))
    }

    fn row_and_head(&self, query: usize) -> (usize, usize) {
        let (query, group) = (self.bundle.queries.start + query, self.operands.spec.group_size());
        (self.segment().rows.start + query / group, self.bundle.kv_head * group + query % group)
    }

    fn pack_queries(&self, scratch: &mut Scratch) {
        let (format, size) = (self.operands.cache.layout.keys.format, self.operands.spec.key_size);
        let packed = scratch.queries.at_least(self.bundle.queries.len() * format.row_words(size));
        for tile in self.tiles() {
            let packed = &mut packed[tile.start * format.row_words(size)..];
            for (index, (row, head)) in
                tile.clone().map(|query| self.row_and_head(query)).enumerate()
            {
                self.isa.pack_row(
                    format,
                    &self.operands.qkv.row(row)[head * size..][..size],
                    packed,
                    index,
                    tile.len(),
                );
            }
        }
    }

    fn pages(&self, split: usize) -> [u32; SPLIT_PAGES] {
        std::array::from_fn(|index| self.page(split * SPLIT + index * PAGE_TOKENS))
    }

    fn keys(&self, split: usize) -> Ahead {
        self.operands.cache.keys_ahead(self.pages(split), self.head())
    }

    /// Computes the partial results for one split. It prefetches the split's values while scoring
    /// its keys, and `next_keys` while summing its values.
    fn split(&self, split: usize, next_keys: Ahead, scratch: &mut Scratch, results: &mut [f32]) {
        let Operands { cache, spec, .. } = self.operands;
        let (format, stride) = (cache.layout.keys.format, self.operands.result_stride());
        let first = self.bundle.queries.start;
        let (tiles, values) =
            (self.tiles().len(), cache.values_ahead(self.pages(split), self.head()));
        for (turn, tile) in self.tiles().enumerate() {
            let parts = |whole| -> [Part; SPLIT_PAGES] {
                let (first, count) = (turn * SPLIT_PAGES, tiles * SPLIT_PAGES);
                std::array::from_fn(|page| Ahead::part(whole, first + page, count))
            };
            let results = &mut results[tile.start * stride..tile.end * stride];
            let seen =
                self.operands.seen_by_any(self.segment(), &(first + tile.start..first + tile.end));
            // Round the start down to a page and the end up to `SPAN`. The extra positions are
            // masked.
            let start = (seen.start / PAGE_TOKENS * PAGE_TOKENS).max(split * SPLIT);
            let span = start..seen.end.next_multiple_of(SPAN).min((split + 1) * SPLIT);
            if span.is_empty() {
                results.fill(0.0);
                continue;
            }

            let scores = scratch.scores.at_least(tile.len() * SPLIT);
            self.score(
                &scratch.queries[tile.start * format.row_words(spec.key_size)..],
                tile.len(),
                &span,
                &parts(&values),
                scores,
            );
            let weights = scratch.weights.at_least(tile.len() * format.row_words(span.len()));
            let scores = scores.as_chunks_mut::<SPLIT>().0;
            self.mask(first + tile.start, &span, scores);
            let totals = at_least(&mut scratch.totals, tile.len());
            self.isa.softmax(format, scores, span.len(), weights, totals);
            for (result, totals) in results.chunks_exact_mut(stride).zip(totals) {
                result[stride - 2..].copy_from_slice(totals);
            }
            self.mix(weights, tile.len(), &span, &parts(&next_keys), results);
        }
    }

    /// Masks the positions of `span` that each query cannot attend to. `scores` starts at query
    /// `first`.
    fn mask(&self, first: usize, span: &Range<usize>, scores: &mut [[f32; SPLIT]]) {
        let seen = |query| self.operands.seen(self.segment(), query);
        if seen(first + scores.len() - 1).start <= span.start && span.end <= seen(first).end {
            return;
        }
        let within = |position: usize| position.clamp(span.start, span.end) - span.start;
        for (seen, scores) in (first..).map(seen).zip(scores) {
            scores[..within(seen.start)].fill(f32::NEG_INFINITY);
            scores[within(seen.end)..span.len()].fill(f32::NEG_INFINITY);
        }
    }

    fn head(&self) -> Head {
        Head { layer: self.operands.layer.index, index: self.bundle.kv_head }
    }

    /// The page that holds `position`, or the sequence's last page if `position` is beyond it.
    fn page(&self, position: usize) -> u32 {
        let pages = self.operands.step.pages(self.operands.pool, self.segment());
        pages[(position / PAGE_TOKENS).min(pages.len() - 1)]
    }

    /// Fills `rows` rows of `SPLIT` scores.
    fn score(
        &self,
        queries: &[u32],
        rows: usize,
        span: &Range<usize>,
        ahead: &[Part],
        scores: &mut [f32],
    ) {
        let (cache, head) = (self.operands.cache, self.head());
        let keys = cache.layout.keys;
        assert!(
            queries.len() >= rows * keys.format.row_words(keys.depth)
                && scores.len() == rows * SPLIT
        );
        for start in span.clone().step_by(PAGE_TOKENS) {
            let next = start + PAGE_TOKENS;
            let product = Product {
                format: keys.format,
                rows,
                tile: queries.as_ptr(),
                depth: keys.format.padded(keys.depth),
                panels: cache.keys(self.page(start), head),
                panel_count: (next.min(span.end) - start).div_ceil(keys.width),
                strides: keys.strides,
                out: scores[start - span.start..].as_mut_ptr(),
                out_stride: SPLIT,
                resume: false,
                ahead: ahead[start % SPLIT / PAGE_TOKENS],
            };
            // SAFETY: the sizes are checked above, and a span is whole pages of one split at most.
            unsafe { self.isa.multiply(&product) };
        }
    }

    /// Writes the weighted sum of the span's values to the start of each of `rows` results.
    fn mix(
        &self,
        weights: &[u32],
        rows: usize,
        span: &Range<usize>,
        ahead: &[Part],
        results: &mut [f32],
    ) {
        let (cache, head, stride) =
            (self.operands.cache, self.head(), self.operands.result_stride());
        let values = cache.layout.values;
        assert!(
            weights.len() == rows * values.format.row_words(span.len())
                && results.len() == rows * stride
        );
        for start in span.clone().step_by(PAGE_TOKENS) {
            let next = start + PAGE_TOKENS;
            let product = Product {
                format: values.format,
                rows,
                tile: weights[rows * values.format.row_words(start - span.start)..].as_ptr(),
                depth: next.min(span.end) - start,
                panels: cache.values(self.page(start), head),
                panel_count: cache.layout.value_panels,
                strides: values.strides,
                out: results.as_mut_ptr(),
                out_stride: stride,
                resume: start > span.start,
                ahead: ahead[start % SPLIT / PAGE_TOKENS],
            };
            // SAFETY: the sizes are checked above, and a whole span is a whole number of groups.
            unsafe { self.isa.multiply(&product) };
        }
    }

    fn merge(&self, merged: &mut [f32], partial: &[f32]) {
        self.isa.merge(merged, partial, self.operands.result_stride());
    }

    /// # Safety
    ///
    /// Nothing else may be using the parts of `out` that belong to the bundle's queries.
    unsafe fn store(&self, merged: &[f32], out: &Shared<f32>, out_stride: usize) {
        let size = self.operands.spec.value_size;
        for (query, result) in merged.chunks_exact(self.operands.result_stride()).enumerate() {
            let ((row, head), [max, sum]) = (self.row_and_head(query), totals(result));
            // SAFETY: the part belongs to this query, and the caller has exclusive access to it.
            let out = unsafe { out.part(row * out_stride + head * size, size) };
            let sink = self
                .operands
                .layer
                .sinks
                .map_or(0.0, |sinks| self.isa.exp((sinks[head] - max * LN_2).min(80.0)));
            let scale = (sum + sink).recip();
            out.iter_mut().zip(result).for_each(|(out, value)| *out = value * scale);
        }
    }
}
