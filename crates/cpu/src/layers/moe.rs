//! Routed experts: each one that is chosen runs once, on the rows that chose it.

use anyhow::Result;
use wingbeat_device::operations::Experts;
use wingbeat_device::routing::Router;
use wingbeat_model::{Mlp, Model};

use crate::Cpu;
use crate::matmul::{Matmul, Source, Target};
use crate::runtime::kernels::Isa;
use crate::runtime::memory::Buffer;
use crate::runtime::thread_pool::ThreadPool;

pub struct MoE {
    router: Router,
    /// Each choice is an expert, a row and a weight.
    choices: Vec<(usize, usize, f32)>,
    normed: Buffer,
    /// The rows routed to the current expert, and its intermediate activations and outputs.
    rows: Vec<usize>,
    inner: Buffer,
    outputs: Buffer,
}

impl MoE {
    pub fn new(model: &Model, rows: usize) -> Result<Self> {
        let experts = model.layers.iter().filter_map(|layer| layer.feed_forward.routed.as_ref());
        let inner = experts.map(|moe| moe.experts.up.outputs()).max().unwrap_or(0);
        Ok(Self {
            router: Router::default(),
            choices: Vec::new(),
            normed: Buffer::new(rows, model.spec.hidden_size)?,
            rows: Vec::new(),
            outputs: Buffer::new(rows, model.spec.hidden_size)?,
            inner: Buffer::new(rows, inner)?,
        })
    }

    pub fn route(
        &mut self,
        isa: Isa,
        pool: &mut ThreadPool,
        rows: usize,
        experts: &Experts<Cpu>,
        scores: &Buffer,
        hidden: &Buffer,
    ) {
        self.choices.clear();
        for row in 0..rows {
            let chosen = self.router.route(experts.routing, scores.row(row));
            self.choices.extend(chosen.iter().map(|&(expert, weight)| (expert, row, weight)));
        }
        let (width, stride, normed) =
            (hidden.row(0).len(), self.normed.stride, self.normed.shared());
        assert!(width <= stride);
        pool.run_unless_small(rows, rows * width, &|_, row| {
            // SAFETY: each row is one task.
            let normed = unsafe { normed.part(row * stride, width) };
            normed.copy_from_slice(hidden.row(row));
            isa.normalise(experts.norm, normed);
        });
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
        let (width, stride, hidden) = (hidden.row(0).len(), hidden.stride, hidden.shared());
        for choices in by_expert.clone() {
            let (expert, count) = (choices[0].0, choices.len());
            self.rows.clear();
            self.rows.extend(choices.iter().map(|&(_, row, _)| row));
            assert!(self.rows.is_sorted_by(|a, b| a < b), "a row chose one expert twice");
            let Mlp { up, down } = experts.weights;
            let chosen = Source { rows: Some(&self.rows), ..Source::plain(&self.normed) };
            matmul.run(pool, count, chosen, up, expert, Target::plain(&mut self.inner));
            let inner = Source::plain(&self.inner);
            matmul.run(pool, count, inner, down, expert, Target::plain(&mut self.outputs));
            pool.run_unless_small(count, count * width, &|_, index| {
                let (_, row, weight) = choices[index];
                // SAFETY: each task has a row of its own, as was just checked.
                let sums = unsafe { hidden.part(row * stride, width) };
                isa.blend(sums, 1.0, self.outputs.row(index), weight);
            });
        }
        by_expert.count()
    }
}
