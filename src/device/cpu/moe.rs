//! Routed experts: each one that is chosen runs once, on the rows that chose it.

use anyhow::Result;

use super::Cpu;
use super::kernels::Isa;
use super::matmul::{Matmul, Source, Target};
use super::memory::Buffer;
use super::thread_pool::ThreadPool;
use crate::device::operations::Experts;
use crate::device::routing::Router;
use crate::model::Model;

pub struct MoE {
    router: Router,
    /// Expert, row and weight.
    choices: Vec<(usize, usize, f32)>,
    normed: Buffer,
    /// One expert's inputs, and then its outputs.
    gathered: Buffer,
    inner: Buffer,
}

impl MoE {
    pub fn new(model: &Model, rows: usize) -> Result<Self> {
        let experts = model.layers.iter().filter_map(|layer| layer.feed_forward.routed.as_ref());
        let inner = experts.map(|moe| moe.experts.up.outputs()).max().unwrap_or(0);
        Ok(Self {
            router: Router::default(),
            choices: Vec::new(),
            normed: Buffer::new(rows, model.spec.hidden_size)?,
            gathered: Buffer::new(rows, model.spec.hidden_size)?,
            inner: Buffer::new(rows, inner)?,
        })
    }

    pub fn route(
        &mut self,
        isa: Isa,
        rows: usize,
        experts: &Experts<Cpu>,
        scores: &Buffer,
        hidden: &Buffer,
    ) {
        self.choices.clear();
        for row in 0..rows {
            let chosen = self.router.route(experts.routing, scores.row(row));
            self.choices.extend(chosen.iter().map(|&(expert, weight)| (expert, row, weight)));
            self.normed.row_mut(row).copy_from_slice(hidden.row(row));
            isa.normalise(experts.norm, self.normed.row_mut(row));
        }
        self.choices.sort_unstable_by_key(|&(expert, row, _)| (expert, row));
    }

    /// Returns the number of experts used.
    pub fn mix(
        &mut self,
        isa: Isa,
        pool: &mut ThreadPool,
        matmul: &mut Matmul,
        experts: &Experts<Cpu>,
        hidden: &mut Buffer,
    ) -> usize {
        let by_expert = self.choices.chunk_by(|a, b| a.0 == b.0);
        for choices in by_expert.clone() {
            for (index, &(_, row, _)) in choices.iter().enumerate() {
                self.gathered.row_mut(index).copy_from_slice(self.normed.row(row));
            }
            let mut apply = |matrix, from: &Buffer, to: &mut Buffer| {
                let source = Source { buffer: from, column: 0, norm: None };
                matmul.run(
                    pool,
                    choices.len(),
                    source,
                    matrix,
                    choices[0].0,
                    Target { buffer: to, column: 0, add: false },
                );
            };
            apply(&experts.weights.up, &self.gathered, &mut self.inner);
            apply(&experts.weights.down, &self.inner, &mut self.gathered);
            for (index, &(_, row, weight)) in choices.iter().enumerate() {
                isa.blend(hidden.row_mut(row), 1.0, self.gathered.row(index), weight);
            }
        }
        by_expert.count()
    }
}
