//! Stores a model's matrices contiguously, so that even small ones are on huge pages and each
//! memory stream continues from one strip to the next.

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::Result;
use wingbeat_model::coding::{GROUP, Group};
use wingbeat_model::{Linear, Tensor};
use wingbeat_system::sync::lock;

use super::coded_layout::CodedPanels;
use super::layout::{MOST_STREAMS, PanelFormat, Panels};
use super::matrix::{Format, Layout, Matrix, Memory, ReadPattern, STRIP, Strips};
use crate::runtime::kernels::Isa;
use crate::runtime::memory::{Region, at_least, stream_stride};
use crate::runtime::thread_pool::{PerThread, ThreadPool};

#[derive(Clone, Copy, Default)]
pub struct Footprint {
    panel_bytes: usize,
    scaling_bytes: usize,
}

impl Footprint {
    pub fn add(&mut self, linear: &Linear, floats: PanelFormat) {
        let (format, count) = (Format::of(linear, floats), linear.blocks.len() * strips(linear));
        let (panel_bytes, scaling_bytes) = format.strip_bytes(linear.inputs());
        // Groups are assigned to the streams round-robin, so round up to keep the streams level.
        let turn = if scaling_bytes == 0 { 1 } else { MOST_STREAMS * format.strip_bytes(GROUP).0 };
        self.panel_bytes += (count * panel_bytes).next_multiple_of(turn);
        self.scaling_bytes += count * scaling_bytes;
    }

    pub fn bytes(self) -> usize {
        self.panel_bytes + self.scaling_bytes
    }

    fn stream_bytes(self) -> usize {
        stream_stride(self.panel_bytes / MOST_STREAMS)
    }
}

pub struct WeightArena {
    memory: Arc<Memory>,
    pattern: ReadPattern,
    isa: Isa,
    room: Footprint,
    used: Footprint,
    last: Arc<OnceLock<Strips>>,
}

impl WeightArena {
    pub fn new(room: Footprint, isa: Isa) -> Result<Self> {
        let panels = Region::new(MOST_STREAMS * room.stream_bytes())?;
        let memory = Arc::new(Memory { panels, scaling: Region::new(room.scaling_bytes)? });
        Ok(Self::over(memory, room, ReadPattern::default(), isa))
    }

    fn over(memory: Arc<Memory>, room: Footprint, pattern: ReadPattern, isa: Isa) -> Self {
        Self { memory, pattern, isa, room, used: Footprint::default(), last: Arc::default() }
    }

    /// Changes the read pattern. No matrix may have been loaded yet.
    pub fn with(self, pattern: ReadPattern) -> Self {
        assert_eq!(self.used.bytes(), 0);
        Self { pattern, ..self }
    }

    /// A matrix of zeros for timing, placed in the memory that the weights will use. It has blocks
    /// of about `block_bytes`, up to `most_bytes` in total. Returns `None` if fewer than four
    /// blocks fit.
    pub fn trial_matrix(
        &self,
        format: Format,
        depth: usize,
        pattern: ReadPattern,
        block_bytes: usize,
        most_bytes: usize,
        pool: &mut ThreadPool,
    ) -> Option<Matrix> {
        let rows = STRIP * block_bytes.div_ceil(format.strip_bytes(depth).0);
        let (block, floats) = match format {
            Format::Floats(floats) => (Tensor::new(rows, depth, |_, _| Ok(())), floats),
            Format::Codes(coding) => {
                (Tensor::of_groups(rows, depth, coding, |_, _| Ok(())), PanelFormat::F32)
            }
        };
        let footprint = |linear: &Linear| {
            let mut footprint = Footprint::default();
            footprint.add(linear, floats);
            footprint
        };
        let each = footprint(&Linear::plain(block.clone(), None));
        let blocks = (self.room.panel_bytes.min(most_bytes) / each.panel_bytes)
            .min(self.room.scaling_bytes.checked_div(each.scaling_bytes).unwrap_or(usize::MAX));
        if blocks < 4 {
            return None;
        }
        let linear = Linear::of_blocks(vec![block; blocks]);
        let room = footprint(&linear);
        // SAFETY: no matrix has been loaded, so nothing else uses the memory.
        unsafe {
            assert_eq!(self.used.bytes(), 0);
            self.memory.panels.make_resident(MOST_STREAMS * room.stream_bytes(), pool);
            self.memory.scaling.make_resident(room.scaling_bytes, pool);
        }
        Some(Self::over(self.memory.clone(), room, pattern, self.isa).place(&linear, floats))
    }

    /// `floats` is the format of a matrix that is not quantised.
    pub fn load(
        &mut self,
        linear: &Linear,
        floats: PanelFormat,
        pool: &mut ThreadPool,
    ) -> Result<Matrix> {
        let matrix = self.place(linear, floats);
        let (scratch, result) = (PerThread::<Scratch>::new(pool), Mutex::new(Ok(())));
        pool.run(matrix.blocks * matrix.strips.count, &|thread, task| {
            let (block, strip) = (task / matrix.strips.count, task % matrix.strips.count);
            let scratch = &mut scratch.get(thread);
            // SAFETY: no other task has this strip, and nothing reads a matrix while any is loading.
            if let Err(error) = unsafe { fill(&matrix, linear, block, strip, scratch) } {
                *lock(&result) = Err(error);
            }
        });
        std::mem::replace(&mut *lock(&result), Ok(())).map(|()| matrix)
    }

    fn place(&mut self, linear: &Linear, floats: PanelFormat) -> Matrix {
        let (width, depth, before) = (self.isa.panel_width(), linear.inputs(), self.used);
        self.used.add(linear, floats);
        assert!(self.used.panel_bytes <= self.room.panel_bytes);
        let (streams, stream_bytes) = (self.pattern.streams, self.room.stream_bytes());
        let layout = match linear.coded() {
            None if streams == 1 => Layout::Floats(Panels::sequential(floats, width, depth)),
            None => Layout::Floats(Panels::interleaved(floats, width, depth, stream_bytes)),
            Some(coded) => {
                let (coding, groups, byte_dot) =
                    (coded.coding, depth.div_ceil(GROUP), self.isa.byte_dot());
                let panels = CodedPanels { coding, width, groups, streams, stream_bytes, byte_dot };
                Layout::Codes(panels, coded)
            }
        };
        let strips = Strips {
            start: before.panel_bytes / streams,
            stride: Format::of(linear, floats).strip_bytes(depth).0 / streams,
            count: strips(linear),
        };
        std::mem::take(&mut self.last).get_or_init(|| strips);
        Matrix {
            layout,
            depth,
            blocks: linear.blocks.len(),
            outputs: linear.outputs(),
            strips,
            gated: linear.gated,
            activation: linear.activation,
            bias: linear.bias.as_ref().map(|bias| in_order_of_strips(linear, bias)),
            memory: self.memory.clone(),
            pattern: self.pattern,
            stream_bytes,
            scaling: before.scaling_bytes..self.used.scaling_bytes,
            successor: self.last.clone(),
        }
    }
}

fn strips(linear: &Linear) -> usize {
    linear.outputs().div_ceil(if linear.gated { STRIP / 2 } else { STRIP })
}

/// The runs of a block's rows that make up a strip, each with its first column.
fn sources(linear: &Linear, strip: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    let (parts, outputs) = (if linear.gated { 2 } else { 1 }, linear.outputs());
    let run = STRIP / parts;
    (0..parts).map(move |part| {
        (part * run, part * outputs + strip * run..part * outputs + outputs.min((strip + 1) * run))
    })
}

fn in_order_of_strips(linear: &Linear, bias: &[f32]) -> Vec<f32> {
    let mut ordered = vec![0.0; linear.blocks.len() * strips(linear) * STRIP];
    for (index, ordered) in ordered.chunks_mut(STRIP).enumerate() {
        let (bias, strip) =
            (&bias[index / strips(linear) * linear.blocks[0].rows..], index % strips(linear));
        for (column, rows) in sources(linear, strip) {
            ordered[column..][..rows.len()].copy_from_slice(&bias[rows]);
        }
    }
    ordered
}

#[derive(Default)]
struct Scratch {
    values: Vec<f32>,
    groups: Vec<Group>,
}

/// # Safety
///
/// `matrix` must have been placed for `linear`, and no other thread may be using this strip.
unsafe fn fill(
    matrix: &Matrix,
    linear: &Linear,
    block: usize,
    strip: usize,
    scratch: &mut Scratch,
) -> Result<()> {
    /// Copy a short range of the depth at a time, so that the cache lines shared by the columns
    /// stay in the cache.
    const RUN: usize = 128;
    let (tensor, depth) = (&linear.blocks[block], matrix.depth);
    for (first, rows) in sources(linear, strip) {
        match &matrix.layout {
            Layout::Floats(panels) => {
                let values = at_least(&mut scratch.values, rows.len() * depth);
                tensor.read(rows, values)?;
                let base = matrix.strip_at(block, strip);
                for start in (0..depth).step_by(RUN) {
                    for (column, values) in (first..STRIP).zip(values.chunks(depth)) {
                        let values = &values[start..depth.min(start + RUN)];
                        // SAFETY: a strip holds `STRIP` columns of this depth.
                        unsafe { panels.write_column(base, column, start, values) };
                    }
                }
            }
            Layout::Codes(panels, _) => {
                let groups = at_least(&mut scratch.groups, rows.len() * panels.groups);
                tensor.read_groups(rows, groups)?;
                let (codes, scaling) = matrix.codes_and_scaling();
                let before = matrix.index_of(block, strip) * STRIP;
                for (column, groups) in (first..STRIP).zip(groups.chunks(panels.groups)) {
                    // SAFETY: the column is one of this strip's.
                    unsafe { panels.write(codes, scaling, before + column, groups) };
                }
            }
        }
    }
    Ok(())
}
