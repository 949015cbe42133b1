//! A mixture of experts. The GPU routes and groups the rows, so the host never waits to learn how.

use std::sync::Arc;

use anyhow::{Result, ensure};
use wingbeat_device::operations::{Experts, Precision};
use wingbeat_model::{Model, Routing, Scoring};

use crate::Cuda;
use crate::driver::{Gpu, Memory};
use crate::matmul::choice::Batch;
use crate::matmul::record::TILE_OUTPUTS;
use crate::matmul::tiling::{Layout, STREAM_WARPS, Tiling};
use crate::matmul::weights::{Buffer, Matrix, Vector};
use crate::matmul::{Source, Target, describe};
use crate::step::arguments;
use crate::step::arguments::{Destination, GroupExperts, Matmul, Mixture, Route};
use crate::step::queue::{Call, Queue};

const GROUP_BYTES: usize = 12;

pub struct LoadedRouting {
    routing: Routing,
    choice_bias: Vector,
}

impl LoadedRouting {
    pub fn load(gpu: &Arc<Gpu>, routing: &Routing) -> Result<Self> {
        let choice_bias = Vector::load(gpu, &routing.choice_bias)?;
        let loaded = Self { routing: routing.clone(), choice_bias };
        ensure!(
            gpu.properties.fits(1, loaded.shared_bytes()),
            "{} experts are too many for {}; use --device cpu",
            routing.experts,
            gpu.properties.name,
        );
        Ok(loaded)
    }

    /// Each warp has the `ExpertLists` of `kernels/choose_experts.cuh`.
    fn shared_bytes(&self) -> usize {
        let Routing { experts, groups, chosen, .. } = self.routing;
        4 * STREAM_WARPS * (2 * experts + groups + chosen)
    }

    fn argument(&self) -> arguments::Routing {
        let routing = &self.routing;
        arguments::Routing {
            choice_bias: self.choice_bias.address(),
            experts: routing.experts as i32,
            chosen: routing.chosen as i32,
            use_sigmoid: (routing.scoring == Scoring::Sigmoid).into(),
            groups: routing.groups as i32,
            groups_kept: routing.groups_kept as i32,
            group_best: routing.group_best as i32,
            normalise: routing.normalise.into(),
            scale: routing.scale,
        }
    }
}

/// All but the counters have an entry for every member: a row together with one of its experts.
pub struct MoE {
    choices: Memory,
    weights: Memory,
    members: Memory,
    groups: Memory,
    inner: Buffer,
    padded_inner: Buffer,
    results: Buffer,
    route_counters: Memory,
    mix_counters: Memory,
}

impl MoE {
    pub fn new(gpu: &Arc<Gpu>, model: &Model, rows: usize) -> Result<Self> {
        let (mut chosen, mut inner) = (0, 0);
        for moe in model.layers.iter().flat_map(|layer| &layer.feed_forward.routed) {
            (chosen, inner) =
                (moe.routing.chosen.max(chosen), moe.experts.down.inputs().max(inner));
        }
        let members = rows * chosen;
        let most_across =
            if chosen > 0 { 2 * model.spec.hidden_size.div_ceil(TILE_OUTPUTS) } else { 0 };
        Ok(Self {
            choices: Memory::new(gpu, 4 * members)?,
            weights: Memory::new(gpu, 4 * members)?,
            members: Memory::new(gpu, 4 * members)?,
            groups: Memory::new(gpu, GROUP_BYTES * members)?,
            inner: Buffer::new(gpu, members, inner, Precision::Working)?,
            padded_inner: Buffer::new(gpu, members, inner, Precision::Working)?,
            results: Buffer::new(gpu, members, model.spec.hidden_size, Precision::Full)?,
            route_counters: Memory::zeroed(gpu, 4 * (1 + rows))?,
            mix_counters: Memory::zeroed(gpu, 4 * rows * most_across)?,
        })
    }

    /// Adds the experts' outputs to the buffer that `source` reads. The router, the experts' first
    /// matrix and their second take a launch each.
    pub fn mix(&self, queue: &mut Queue, source: Source, experts: Experts<Cuda>, scores: &Buffer) {
        let (rows, hidden) = (source.rows, source.buffer);
        let (routing, up, down) =
            (&experts.routing.routing, &experts.weights.up, &experts.weights.down);
        let members = rows * routing.chosen;
        let used = members.min(routing.experts);
        // Routing is uneven, so a group has room for twice the average.
        let usual_rows = rows.min(2 * members.div_ceil(used));
        let batch =
            Batch { most_rows: rows, may_share: false, ..Batch::dense(used, usual_rows, false) };
        let layouts = |normed| {
            let batch = Batch { normed, ..batch };
            let router = queue.chooser(experts.router, Batch { blocks: 1, rows, ..batch });
            [
                router.choose_among(|tiling| tiling == Tiling::Stream),
                queue.chooser(up, batch).choose(),
            ]
        };
        // The router and the experts read the same normed rows.
        let inside = layouts(source.is_normed_for(up));
        let [router_layout, up_layout] =
            if inside.iter().all(|layout| layout.norms_inside) { inside } else { layouts(false) };
        let source = source.readable(queue, up_layout, 1, up);

        let group_rows = up_layout.tiling.rows();
        let grouping = GroupExperts {
            choices: self.choices.address(),
            members: self.members.address(),
            groups: self.groups.address(),
            count: members as i32,
            experts: routing.experts as i32,
            group_rows: group_rows as i32,
            most_groups: (used + (members - used) / group_rows) as i32,
        };
        let target = |buffer| Target { buffer, column: 0, add: false };
        let route = Route {
            logits: describe(queue, router_layout, source, experts.router, target(scores)),
            routing: experts.routing.argument(),
            grouping,
            weights: self.weights.address(),
            counters: self.route_counters.address(),
        };
        let shared_bytes = router_layout.shared_bytes.max(experts.routing.shared_bytes());
        queue.push(
            [rows.div_ceil(Tiling::Stream.rows()), router_layout.across, 1],
            shared_bytes,
            Call::Route(route),
        );

        let expand = describe(queue, up_layout, source, up, target(&self.inner));
        push_grouped(
            queue,
            up_layout,
            up,
            grouping,
            Matmul { fan_out: routing.chosen as i32, ..expand },
        );

        let layout = queue.chooser(down, batch).choose_among(|tiling| tiling.rows() == group_rows);
        let inner =
            Source { buffer: &self.inner, norm: None, rows: members, scratch: &self.padded_inner };
        let inner = inner.readable(queue, layout, 1, down);
        let contract = Matmul {
            fan_out: 1,
            destination: Destination::MixExperts,
            mixture: Mixture {
                weights: self.weights.address(),
                hidden: hidden.address(),
                counters: self.mix_counters.address(),
                chosen: routing.chosen as i32,
            },
            ..describe(queue, layout, inner, down, target(&self.results))
        };
        push_grouped(queue, layout, down, grouping, contract);
    }
}

fn push_grouped(
    queue: &mut Queue,
    layout: Layout,
    matrix: &Matrix,
    grouping: GroupExperts,
    matmul: Matmul,
) {
    let matmul = Matmul { groups: grouping.groups, members: grouping.members, ..matmul };
    let call = Call::Matmul(layout, matrix.dimensions.format, matmul);
    queue.push([grouping.most_groups as usize, layout.across, 1], layout.shared_bytes, call);
}
