//! A mixture of experts. The GPU routes and groups the rows, so the host never waits to learn how.

use std::sync::Arc;

use anyhow::Result;

use super::arguments::{CombineExperts, GroupExperts, Route};
use super::driver::{Gpu, Memory};
use super::matmul::{Grouping, Source, Target, multiply};
use super::matmul_tiling::SCRATCH_BYTES;
use super::queue::{Call, Queue};
use super::weights::{Buffer, Matrix, Vector};
use crate::device::operations::Precision;
use crate::model::{Mlp, Model, Routing, Scoring};

const COMBINE_THREADS: usize = 256;
const GROUP_BYTES: usize = 12;

pub struct LoadedRouting {
    routing: Routing,
    choice_bias: Vector,
}

impl LoadedRouting {
    pub fn load(gpu: &Arc<Gpu>, routing: &Routing) -> Result<Self> {
        Ok(Self { routing: routing.clone(), choice_bias: Vector::load(gpu, &routing.choice_bias)? })
    }
}

/// Each of these has an entry for every member: a row together with one of its experts.
pub struct MoE {
    choices: Memory,
    weights: Memory,
    members: Memory,
    groups: Memory,
    inner: Buffer,
    padded_inner: Buffer,
    results: Buffer,
}

impl MoE {
    pub fn new(gpu: &Arc<Gpu>, model: &Model, rows: usize) -> Result<Self> {
        let (mut chosen, mut inner) = (0, 0);
        for moe in model.layers.iter().flat_map(|layer| &layer.feed_forward.routed) {
            (chosen, inner) =
                (moe.routing.chosen.max(chosen), moe.experts.down.inputs().max(inner));
        }
        let members = rows * chosen;
        Ok(Self {
            choices: Memory::new(gpu, 4 * members)?,
            weights: Memory::new(gpu, 4 * members)?,
            members: Memory::new(gpu, 4 * members)?,
            groups: Memory::new(gpu, GROUP_BYTES * members)?,
            inner: Buffer::new(gpu, members, inner, Precision::Working)?,
            padded_inner: Buffer::new(gpu, members, inner, Precision::Working)?,
            results: Buffer::new(gpu, members, model.spec.hidden_size, Precision::Full)?,
        })
    }

    /// Adds the experts' outputs to the buffer that `source` reads.
    pub fn mix(
        &self,
        queue: &mut Queue,
        source: Source,
        router: &LoadedRouting,
        scores: &Buffer,
        experts: &Mlp<Matrix>,
    ) {
        let (rows, hidden, chosen) = (source.rows, source.buffer, router.routing.chosen);
        self.route(queue, rows, router, scores);
        let grouping = self.group(queue, rows, &router.routing, &experts.up);

        let target = |buffer| Target { buffer, column: 0, add: false };
        multiply(queue, source, &experts.up, Some(grouping), target(&self.inner));
        let (buffer, scratch) = (&self.inner, &self.padded_inner);
        let inner = Source { buffer, norm: None, rows: rows * chosen, scratch };
        let grouping = Grouping { fan_out: 1, ..grouping };
        multiply(queue, inner, &experts.down, Some(grouping), target(&self.results));

        let arguments = CombineExperts {
            results: self.results.address(),
            weights: self.weights.address(),
            hidden: hidden.address(),
            stride: hidden.stride as i32,
            width: hidden.width as i32,
            chosen: chosen as i32,
        };
        let grid = [rows, hidden.width.div_ceil(COMBINE_THREADS), 1];
        queue.push(grid, 0, Call::CombineExperts(arguments));
    }

    fn route(&self, queue: &mut Queue, rows: usize, router: &LoadedRouting, scores: &Buffer) {
        let routing = &router.routing;
        let arguments = Route {
            logits: scores.address(),
            choice_bias: router.choice_bias.address(),
            choices: self.choices.address(),
            weights: self.weights.address(),
            logits_stride: scores.stride as i32,
            experts: routing.experts as i32,
            chosen: routing.chosen as i32,
            use_sigmoid: (routing.scoring == Scoring::Sigmoid).into(),
            groups: routing.groups as i32,
            groups_kept: routing.groups_kept as i32,
            group_best: routing.group_best as i32,
            normalise: routing.normalise.into(),
            scale: routing.scale,
        };
        // The kernel keeps six lists with a word for each expert.
        queue.push([rows, 1, 1], SCRATCH_BYTES + 24 * routing.experts, Call::Route(arguments));
    }

    fn group(&self, queue: &mut Queue, rows: usize, routing: &Routing, up: &Matrix) -> Grouping {
        let count = rows * routing.chosen;
        let used = count.min(routing.experts);
        // Routing is uneven, so a group has room for twice the average.
        let tiling = queue.chooser(up).tiling(used, rows.min(2 * count.div_ceil(used)));
        let most_groups = used + (count - used) / tiling.rows();
        let arguments = GroupExperts {
            choices: self.choices.address(),
            members: self.members.address(),
            groups: self.groups.address(),
            count: count as i32,
            experts: routing.experts as i32,
            group_rows: tiling.rows() as i32,
            most_groups: most_groups as i32,
        };
        queue.push([1; 3], 8 * routing.experts, Call::GroupExperts(arguments));
        let (groups, members) = (arguments.groups, arguments.members);
        Grouping { tiling, groups, most_groups, members, fan_out: routing.chosen }
    }
}
