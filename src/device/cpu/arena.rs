//! Lays a model's matrices end to end, so that even small ones lie on huge pages, and each of a
//! core's streams runs on from strip to strip.

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::Result;

use super::host::Lead;
use super::kernels::Isa;
use super::layout::{PanelFormat, Panels, STREAMS};
use super::matrix::{Matrix, Memory, STRIP, Strips};
use super::memory::{Region, at_least, stream_stride};
use super::thread_pool::{PerThread, ThreadPool};
use crate::model::Linear;
use crate::sync::lock;

#[derive(Clone, Copy, Default)]
pub struct Footprint {
    panel_bytes: usize,
    scales: usize,
}

impl Footprint {
    pub fn add(&mut self, linear: &Linear, format: PanelFormat) {
        let columns = linear.blocks.len() * strips(linear) * STRIP;
        self.panel_bytes += format.bytes(linear.inputs(), columns);
        self.scales += columns * format.scales(linear.inputs());
    }

    pub fn bytes(self) -> usize {
        self.panel_bytes + 2 * self.scales
    }
}

pub struct WeightArena {
    memory: Arc<Memory>,
    stream_bytes: usize,
    isa: Isa,
    room: Footprint,
    used: Footprint,
    last: Arc<OnceLock<Strips>>,
}

impl WeightArena {
    pub fn new(room: Footprint, isa: Isa) -> Result<Self> {
        let stream_bytes = stream_stride(room.panel_bytes / STREAMS);
        let (panels, scales) =
            (Region::new(STREAMS * stream_bytes)?, Region::new(2 * room.scales)?);
        Ok(Self {
            memory: Arc::new(Memory { lead: Lead::for_this_cpu(), panels, scales }),
            stream_bytes,
            isa,
            room,
            used: Footprint::default(),
            last: Arc::default(),
        })
    }

    pub fn load(
        &mut self,
        linear: &Linear,
        format: PanelFormat,
        pool: &mut ThreadPool,
    ) -> Result<Matrix> {
        let matrix = self.place(linear, format);
        let (scratch, result) = (PerThread::<Vec<f32>>::new(pool), Mutex::new(Ok(())));
        pool.run(matrix.blocks * matrix.strips.count, &|thread, task| {
            let (block, strip) = (task / matrix.strips.count, task % matrix.strips.count);
            let scratch = &mut scratch.get(thread);
            // SAFETY: no other task has this strip, and nothing reads a matrix while any is loading.
            if let Err(error) = unsafe { fill(self.isa, &matrix, linear, block, strip, scratch) } {
                *lock(&result) = Err(error);
            }
        });
        std::mem::replace(&mut *lock(&result), Ok(())).map(|()| matrix)
    }

    fn place(&mut self, linear: &Linear, format: PanelFormat) -> Matrix {
        let (width, depth, before) = (self.isa.panel_width(), linear.inputs(), self.used);
        self.used.add(linear, format);
        assert!(self.used.panel_bytes <= self.room.panel_bytes);
        let panels = Panels::interleaved(format, width, depth, self.stream_bytes);
        let strips = Strips {
            start: before.panel_bytes / STREAMS,
            stride: STRIP / width * panels.strides.panel,
            count: strips(linear),
        };
        std::mem::take(&mut self.last).get_or_init(|| strips);
        Matrix {
            panels,
            blocks: linear.blocks.len(),
            outputs: linear.outputs(),
            strips,
            gated: linear.gated,
            activation: linear.activation,
            bias: linear.bias.as_ref().map(|bias| in_order_of_strips(linear, bias)),
            memory: self.memory.clone(),
            first_scale: before.scales,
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
    let mut ordered = vec![0.0; strips(linear) * STRIP];
    for (strip, ordered) in ordered.chunks_mut(STRIP).enumerate() {
        for (column, rows) in sources(linear, strip) {
            ordered[column..][..rows.len()].copy_from_slice(&bias[rows]);
        }
    }
    ordered
}

/// # Safety
///
/// `matrix` must have been placed for `linear`, and no other thread may be using this strip.
unsafe fn fill(
    isa: Isa,
    matrix: &Matrix,
    linear: &Linear,
    block: usize,
    strip: usize,
    scratch: &mut Vec<f32>,
) -> Result<()> {
    let (panels, (base, scales)) = (matrix.panels, matrix.strip_at(block, strip));
    let Panels { format, depth, .. } = panels;
    for (first, rows) in sources(linear, strip) {
        let values = at_least(scratch, rows.len() * depth);
        linear.blocks[block].read(rows, values)?;
        // A little of the depth at a time, so that what the columns share stays in the cache.
        let run = if format.is_integer() { format.group() } else { 128 };
        for (index, start) in (0..depth).step_by(run).enumerate() {
            for (column, values) in (first..STRIP).zip(values.chunks(depth)) {
                let values = &values[start..depth.min(start + run)];
                if format.is_integer() {
                    let levels = &mut [0; PanelFormat::Int8.group()][..run];
                    let scale = isa.round_group(format, values, levels);
                    // SAFETY: a strip holds `STRIP` columns of this depth, and their scales.
                    unsafe {
                        panels.write_group(base, index, column, levels);
                        scales.add(panels.scale_index(index, column)).write(scale);
                    }
                } else {
                    // SAFETY: as above.
                    unsafe { panels.write_column(base, column, start, values) };
                }
            }
        }
    }
    Ok(())
}
