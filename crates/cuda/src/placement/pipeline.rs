//! A model on one GPU or several, each of which has a run of whole layers and their cache.
//!
//! Every stage gets the whole step, and its stream waits for the rows of the stage before. So a
//! step can be on one GPU while the step ahead of it is on the next, unless it needs that one's picks.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use wingbeat_device::cache_size::reserve_cache;
use wingbeat_device::decoder::Decoder;
use wingbeat_device::pools::{LayerSlots, Pools};
use wingbeat_device::{Capacity, DeviceSettings, Outcome, Runner, Step, Token, quantize};
use wingbeat_model::Model;

use super::budget;
use super::budget::{Formats, Room};
use crate::driver::{Address, Gpu, Link, Span};
use crate::matmul::weights::Buffer;
use crate::step::buffer::{Addresses, PICKED_WORDS};
use crate::step::tuning::Tuning;
use crate::{Cuda, attention};

#[derive(Clone)]
pub struct Stage {
    pub gpu: Arc<Gpu>,
    pub layers: Range<usize>,
}

impl Stage {
    /// Divides the layers evenly. There must be at least one for each GPU.
    pub fn evenly(gpus: &[Arc<Gpu>], layers: usize) -> Vec<Self> {
        let start = |index| index * layers / gpus.len();
        let stage = |(index, gpu): (usize, &Arc<Gpu>)| Self {
            gpu: gpu.clone(),
            layers: start(index)..start(index + 1),
        };
        gpus.iter().enumerate().map(stage).collect()
    }
}

pub struct Pipeline {
    stages: Vec<Stage>,
    decoders: Vec<Decoder<Cuda>>,
    /// Carries the sampled tokens from the last stage back to the first, if there are several.
    picks: Option<Link>,
    through_host: bool,
}

/// How a stage gets its rows.
pub struct Inbound {
    link: Link,
    /// The residual streams of the stage before and of this one.
    hidden: [Address; 2],
    row_bytes: usize,
}

/// What passes between stages: the hidden rows, their tokens (which the last stage needs for
/// penalties) and the overflow flags. No kernel uses any of these as an unchecked index, so garbage from
/// a GPU that has failed cannot make the next one read out of bounds.
fn crossing(hidden: Address, row_bytes: usize, rows: usize, step: &Addresses) -> [Span; 3] {
    [
        Span { address: hidden, bytes: rows * row_bytes },
        Span { address: step.ids, bytes: 4 * rows },
        Span { address: step.overflows, bytes: 4 * (1 + rows) },
    ]
}

impl Inbound {
    /// # Safety
    ///
    /// The step must have this many rows, within the stage's limit, and be uploaded to `step`.
    pub unsafe fn receive(&mut self, rows: usize, step: &Addresses) -> Result<()> {
        let spans = crossing(self.hidden[1], self.row_bytes, rows, step);
        // SAFETY: the residual stream has room for the most rows, and the caller vouches for the rest.
        unsafe { self.link.receive(&spans) }
    }
}

impl Pipeline {
    /// The stages cover the model's layers in order.
    pub(crate) fn load(
        stages: &[Stage],
        formats: Formats,
        tuning: Tuning,
        model: &Model,
        settings: &DeviceSettings,
    ) -> Result<Self> {
        let model = &quantize::apply(model, settings);
        let reordered = attention::with_adjacent_pairs(model);
        let model = reordered.as_ref().unwrap_or(model);
        let load = |stage: &Stage| {
            let device = Cuda::new(stage, formats, tuning, model, settings)?;
            let mut decoder = Decoder::load_layers(model, stage.layers.clone(), device)?;
            decoder.device().staging = Vec::new();
            Ok(decoder)
        };
        let free_before =
            stages.iter().map(|stage| Ok(stage.gpu.memory()?.0)).collect::<Result<Vec<_>>>()?;
        let decoders = stages.iter().map(load).collect::<Result<_>>()?;
        let mut pipeline =
            Self { stages: stages.to_vec(), decoders, picks: None, through_host: false };
        pipeline.connect(tuning.peer_copies != 0)?;
        pipeline.allocate_cache(model, settings, &free_before)?;
        Ok(pipeline)
    }

    fn connect(&mut self, peer: bool) -> Result<()> {
        let (rows, last) = (self.capacity().max_rows, self.stages.len() - 1);
        let mut link = |from: usize, to: usize, bytes| {
            let link = Link::new(&self.stages[from].gpu, &self.stages[to].gpu, bytes, peer)?;
            self.through_host |= !link.is_peer_copy();
            anyhow::Ok(link)
        };
        for index in 1..=last {
            let hidden: [&Buffer; 2] = [index - 1, index].map(|at| self.decoders[at].hidden());
            let (row_bytes, hidden) = (4 * hidden[0].stride, hidden.map(Buffer::address));
            let largest = crossing(0, row_bytes, rows, &Addresses::default());
            let link = link(index - 1, index, largest.iter().map(|span| span.bytes).sum())?;
            self.decoders[index].device().inbound = Some(Inbound { link, hidden, row_bytes });
        }
        self.picks = (last > 0).then(|| link(last, 0, 4 * PICKED_WORDS * rows)).transpose()?;
        Ok(())
    }

    /// This comes last, so that the cache can take the memory that is left.
    fn allocate_cache(
        &mut self,
        model: &Model,
        settings: &DeviceSettings,
        free_before: &[usize],
    ) -> Result<()> {
        let mut rooms = BTreeMap::new();
        for (Stage { gpu, layers }, &before) in self.stages.iter().zip(free_before) {
            let (free, total) = gpu.memory()?;
            let empty = Room::new(free, total, 0).shared(settings.device_share.memory(), before);
            rooms.entry(gpu.properties.index).or_insert(empty).layers += layers.len();
        }
        let (units, rows) = (budget::units(&model.spec), self.capacity().max_rows);
        let (all, page_bytes) =
            (Vec::from_iter(rooms.values().copied()), units.whole_page_bytes(model));
        let mut pages =
            budget::cache_pages(settings.cache_bytes, &all, page_bytes, model.spec.context_length)?;
        // That assumed that all layers are alike, but one GPU may have more of those with large caches.
        let overflows = |pools: Pools| {
            let bytes = |stage: &Stage| {
                units.bytes(
                    pools,
                    &LayerSlots::new(&model.layers[stage.layers.clone()], pools.windows.is_some()),
                )
            };
            rooms.iter().any(|(&index, room)| {
                let own = self.stages.iter().filter(|stage| stage.gpu.properties.index == index);
                own.map(bytes).sum::<usize>() > room.allowance()
            })
        };
        while overflows(units.divide(model, pages, rows)?)
            && settings.cache_bytes.is_none()
            && pages > 1
        {
            pages -= pages.div_ceil(64);
        }
        let allocate = |pages| {
            let pools = units.divide(model, pages, rows)?;
            self.devices().for_each(Cuda::free_cache);
            let mut stages = self.stages.iter().zip(&mut self.decoders);
            stages.try_for_each(|(stage, decoder)| {
                decoder.device().allocate_cache(&model.layers[stage.layers.clone()], pools)
            })
        };
        reserve_cache(settings, pages, allocate).map(drop)
    }

    fn devices(&mut self) -> impl Iterator<Item = &mut Cuda> {
        self.decoders.iter_mut().map(Decoder::device)
    }

    pub(crate) fn has_graphs(&mut self) -> bool {
        self.devices().all(|device| device.exchange.has_graphs())
    }

    /// Changes every tuning choice but `peer_copies`, and keeps the weights and the cache. No step may
    /// be in flight.
    pub fn retune(&mut self, tuning: Tuning) -> Result<()> {
        self.devices().try_for_each(|device| device.retune(tuning))
    }

    /// Brings the picks of the step before to the first stage, which embeds them.
    fn return_picks(&mut self) -> Result<()> {
        let (Some(link), [first, .., last]) = (&mut self.picks, &mut self.decoders[..]) else {
            return Ok(());
        };
        let bytes = 4 * PICKED_WORDS * last.device().bounds.last_samples;
        let [from, to] = [last, first]
            .map(|decoder| Span { address: decoder.device().exchange.results(), bytes });
        // SAFETY: both lists of results have room for the picks of any step that was launched. The
        // step whose picks these are has passed the first stage, so all earlier picks have arrived.
        unsafe {
            link.send(&[from])?;
            link.receive(&[to])
        }
    }

    /// An error says which of several GPUs it came from.
    fn naming(&self, stage: usize, result: Result<()>) -> Result<()> {
        match &self.stages[..] {
            [_] => result,
            stages => {
                result.with_context(|| format!("cuda:{}", stages[stage].gpu.properties.index))
            }
        }
    }
}

impl Runner for Pipeline {
    fn describe(&self) -> String {
        if let [only] = &self.decoders[..] {
            return only.describe();
        }
        let each = self.stages.iter().zip(&self.decoders).map(|(stage, decoder)| {
            let (index, layers) = (stage.gpu.properties.index, stage.layers.len());
            let plural = if layers == 1 { "" } else { "s" };
            format!("{} as cuda:{index} with {layers} layer{plural}", decoder.describe())
        });
        let way = if self.through_host { "through the host" } else { "by peer copy" };
        format!("{}, joined {way}", Vec::from_iter(each).join(", "))
    }

    fn capacity(&self) -> Capacity {
        self.decoders[0].capacity()
    }

    fn launch(&mut self, step: &Step) -> Result<()> {
        if self.picks.is_some() && step.tokens.iter().any(|id| matches!(id, Token::Sampled(_))) {
            self.return_picks()?;
        }
        let mut before = Addresses::default();
        for index in 0..self.decoders.len() {
            let decoder = &mut self.decoders[index];
            if let Some(inbound) = &mut decoder.device().inbound {
                let spans = crossing(inbound.hidden[0], inbound.row_bytes, step.rows(), &before);
                // SAFETY: the stage before has just taken this step, which it does only if the rows
                // fit and the step before last has been collected from every stage.
                unsafe { inbound.link.send(&spans)? };
            }
            let launched = decoder.launch(step);
            before = decoder.device().addresses;
            self.naming(index, launched)?;
        }
        Ok(())
    }

    /// Only the last stage has picks. The others are asked too, as a GPU reports only its own fault.
    fn collect(&mut self, outcome: &mut Outcome) -> Result<()> {
        (0..self.decoders.len()).try_for_each(|index| {
            let collected = self.decoders[index].collect(outcome);
            self.naming(index, collected)
        })
    }
}
