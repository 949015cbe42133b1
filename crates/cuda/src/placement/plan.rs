//! Divides a model's layers among GPUs, from sizes alone.

use std::ops::Range;

use anyhow::{Error, Result, anyhow};
use wingbeat_device::{DeviceSettings, Gpus, quantize};
use wingbeat_model::Model;

use super::budget;
use super::budget::{Formats, Room};
use crate::attention::PARTIALS_SHARE;
use crate::attention::layout::CARRIED_BYTES;
use crate::driver::Properties;
use crate::matmul::choice::run_sums_bytes;
use crate::matmul::record::STEP_INPUTS;
use crate::{row_limits, widest_input};

/// These cover a row's part of the step buffer and the results, a sample's lists, and all counters.
const ROW_EXTRA_BYTES: usize = 8 << 10;
const SAMPLE_EXTRA_BYTES: usize = 272 << 10;

/// A GPU, and its memory before anything is loaded.
#[derive(Clone)]
pub struct Card {
    pub gpu: Properties,
    pub free: usize,
    pub total: usize,
}

/// What one card holds. Sizes are in bytes.
#[derive(Clone, Debug)]
pub struct Share {
    /// Its place in the list of cards.
    pub card: usize,
    pub layers: Range<usize>,
    pub weights: usize,
    /// At least what a step's buffers take.
    pub working: usize,
    free: usize,
    total: usize,
}

pub struct Plan {
    pub formats: Formats,
    /// A card is left out if the cache is larger without it.
    pub shares: Vec<Share>,
}

impl Plan {
    /// Takes the runs of layers that leave room for the largest cache. So each card's weights and
    /// cache are in proportion to its free memory, as nearly as whole layers can be.
    pub fn new(cards: &[Card], model: &Model, settings: &DeviceSettings) -> Result<Self> {
        let gpus = Vec::from_iter(cards.iter().map(|card| card.gpu.clone()));
        let (formats, model) =
            (Formats::choose(&gpus, model, settings)?, &quantize::apply(model, settings));
        let (all, needs) = (model.layers.len(), Working::of(model));
        let worth = |shares: &[Share]| shares.iter().map(Share::worth).min().unwrap_or(i64::MAX);
        // Entry `end` is the best way to put the layers before `end` on the cards so far.
        let mut best: Vec<Option<Vec<Share>>> = vec![None; all + 1];
        best[0] = Some(Vec::new());
        for (index, card) in cards.iter().enumerate() {
            let share = |layers: Range<usize>| Share {
                card: index,
                weights: formats.weight_bytes(model, layers.clone()),
                working: needs.bytes(card, row_limits(model, &layers, settings)),
                layers,
                free: card.free,
                total: card.total,
            };
            for end in (1..=all).rev() {
                let ways = (0..end).rev().filter_map(|start| {
                    Some([best[start].as_deref()?, &[share(start..end)]].concat())
                });
                // In a tie the last wins. That gives this card the most layers, which evens the cards out.
                best[end] = best[end].clone().into_iter().chain(ways).max_by_key(|way| worth(way));
            }
        }
        Ok(Self { formats, shares: best[all].take().expect("one card can be given all layers") })
    }

    pub fn holds_weights(&self) -> bool {
        self.shares.iter().all(|share| share.weights < share.free)
    }

    pub fn has_room_to_run(&self) -> bool {
        self.shares.iter().all(|share| share.weights + share.working < share.free)
    }

    /// The error for a plan that has no room to run. `enough` names GPUs that would have room.
    pub fn refusal(&self, enough: Option<Gpus>) -> Error {
        let needed: usize = self.shares.iter().map(|share| share.weights).sum();
        let free = Vec::from_iter(self.shares.iter().map(|share| (share.free >> 20).to_string()));
        anyhow!(
            "its weights need {} MiB and the {} {} MiB free; use {}--quantize int8 or int4, a \
             smaller model, or --device cpu",
            needed.div_ceil(1 << 20),
            if free.len() == 1 { "GPU has" } else { "GPUs, which take whole layers, have" },
            free.join(" + "),
            enough.map_or(String::new(), |gpus| format!("--device {gpus}, or else ")),
        )
    }

    /// The size is checked again once the buffers have taken their part.
    pub fn check_cache(&self, asked: Option<usize>) -> Result<()> {
        let rooms = Vec::from_iter(self.shares.iter().map(|share| share.room(share.weights)));
        asked.map_or(Ok(()), |asked| budget::check_cache(asked, &rooms))
    }
}

impl Share {
    fn room(&self, taken: usize) -> Room {
        Room::new(self.free.saturating_sub(taken), self.total, self.layers.len())
    }

    /// The bytes of cache that each layer can have, or below zero the bytes that are lacking.
    fn worth(&self) -> i64 {
        let taken = self.weights + self.working;
        let Room { free, total, layers, .. } = self.room(taken);
        match free {
            0 => self.free as i64 - taken as i64,
            _ => ((free - budget::spare_bytes(free, total)) / layers) as i64,
        }
    }
}

/// Upper bounds of the buffers' bytes.
struct Working {
    row: usize,
    sample: usize,
}

impl Working {
    fn of(model: &Model) -> Self {
        let padded = |width: usize| width.next_multiple_of(STEP_INPUTS);
        let (attention, hidden) = (&model.spec.attention, padded(model.spec.hidden_size));
        let halves = padded(attention.input_width())
            + attention.heads * padded(attention.key_size)
            + 2 * padded(attention.output_width())
            + model
                .spec
                .delta_net
                .map_or(0, |spec| padded(spec.input_width()) + padded(spec.value_width()))
            + 3 * padded(widest_input(model));
        let mixtures = model.layers.iter().flat_map(|layer| &layer.feed_forward.routed);
        let mixture = mixtures.map(|moe| {
            let member = hidden + padded(moe.experts.down.inputs());
            padded(moe.routing.experts) + moe.routing.chosen * member
        });
        // Two steps' rows may wait on a card for their turn.
        let floats = 3 * hidden + mixture.max().unwrap_or(0);
        Self {
            row: 2 * halves + 4 * floats + ROW_EXTRA_BYTES,
            sample: 4 * (hidden + 2 * padded(model.spec.vocab_size)) + SAMPLE_EXTRA_BYTES,
        }
    }

    fn bytes(&self, Card { gpu, total, .. }: &Card, (rows, samples): (usize, usize)) -> usize {
        let attention = total / PARTIALS_SHARE + 2 * gpu.multiprocessors * CARRIED_BYTES;
        rows * self.row + samples * self.sample + run_sums_bytes(gpu) + attention
    }
}

#[cfg(test)]
mod tests {
    use wingbeat_device::Quantization;
    use wingbeat_model::synthetic::{Shape, Style};
    use wingbeat_model::{Linear, Mlp, Projection, Tensor, synthetic};

    use super::*;
    use crate::attention::page_bytes;
    use crate::attention::tiles::PAGE_TOKENS;

    const GB: usize = 1_000_000_000;

    /// The CUDA context takes 600 MiB of each.
    fn cards(gigabytes: &[usize]) -> Vec<Card> {
        let gpu = &Properties::known()[0];
        let card =
            |size| Card { gpu: gpu.clone(), free: size * GB - (600 << 20), total: size * GB };
        gigabytes.iter().map(card).collect()
    }

    fn layers(plan: &Plan) -> Vec<usize> {
        plan.shares.iter().map(|share| share.layers.len()).collect()
    }

    fn cached_tokens(plan: &Plan, model: &Model) -> usize {
        let rooms = plan.shares.iter().map(|share| share.room(share.weights + share.working));
        let page = model.layers.len() * page_bytes(&model.spec.attention);
        let context = model.spec.context_length;
        PAGE_TOKENS * budget::cache_pages(None, &Vec::from_iter(rooms), page, context).unwrap()
    }

    fn codegen_16b() -> Model {
        let (hidden, inner, heads) = (6144, 24_576, 24);
        let shape = Shape { hidden, inner, heads, head_size: 256, layers: 34, ..Shape::TINY };
        synthetic::model(Style::GptJ, Shape { vocab: 51_200, ..shape }, 1)
    }

    fn deepseek_v3() -> Model {
        let (hidden, heads, rank, turned, still) = (7168, 128, 512, 64, 128);
        let (vocab, layers, context) = (129_280, 61, 163_840);
        let shape = Shape { vocab, hidden, layers, heads, context, ..Shape::TINY };
        let mut model = synthetic::model(Style::Latent, shape, 1);
        (model.spec.attention.key_size, model.spec.attention.value_size) = (rank + turned, rank);
        let blocks = |count, outputs, inputs| {
            Linear::of_blocks(vec![
                Tensor::new(outputs, inputs, |_, _| panic!("it was read"));
                count
            ])
        };
        let mlp = |count, inner| Mlp {
            up: Linear { gated: true, ..blocks(count, 2 * inner, hidden) },
            down: blocks(count, hidden, inner),
        };
        for (index, layer) in model.layers.iter_mut().enumerate() {
            layer.attention_mut().unwrap().projection = Projection::Latent {
                query_compression: Some((blocks(1, 1536, hidden), layer.mixer_norm.clone())),
                query: blocks(1, heads * (still + turned), 1536),
                query_to_latent: blocks(heads, rank + turned, still + turned),
                key: blocks(1, rank + turned, hidden),
                latent_to_value: blocks(heads, still, rank),
            };
            layer.mixer_output = blocks(1, hidden, heads * still);
            let feed_forward = &mut layer.feed_forward;
            feed_forward.dense = Some(mlp(1, if index < 3 { 18_432 } else { 2048 }));
            feed_forward.routed.take_if(|_| index < 3);
            if let Some(moe) = &mut feed_forward.routed {
                (moe.routing.experts, moe.routing.chosen) = (256, 8);
                (moe.router, moe.experts) = (blocks(1, 256, hidden), mlp(256, 2048));
            }
        }
        model
    }

    #[test]
    fn deepseek_v3_at_8_bits_fits_eight_cards_of_141_gb() {
        let (model, eight) = (deepseek_v3(), cards(&[141; 8]));
        assert_eq!(model.parameters() / GB, 671);
        let quantization = Some(Quantization::Int8);
        let int8 = DeviceSettings { quantization, ..DeviceSettings::default() };
        let plan = Plan::new(&eight, &model, &int8).unwrap();
        let tokens = cached_tokens(&plan, &model);
        println!("{:#?} with {tokens} tokens", plan.shares);
        assert!(plan.has_room_to_run() && tokens > 20 * model.spec.context_length);
        assert!(!Plan::new(&eight[..5], &model, &int8).unwrap().holds_weights());
        assert!(!Plan::new(&eight, &model, &DeviceSettings::default()).unwrap().holds_weights());
    }

    #[test]
    fn codegen_16b_fits_two_cards_of_24_gb_and_not_one() {
        let (model, usual) = (codegen_16b(), DeviceSettings::default());
        assert_eq!(model.parameters() / GB, 16);
        let plan = Plan::new(&cards(&[24, 24]), &model, &usual).unwrap();
        let tokens = cached_tokens(&plan, &model);
        println!("{:#?} with {tokens} tokens", plan.shares);
        assert_eq!(layers(&plan), [17, 17]);
        assert!(plan.has_room_to_run() && tokens > 5 * model.spec.context_length);
        assert!(!Plan::new(&cards(&[24]), &model, &usual).unwrap().holds_weights());
    }

    #[test]
    fn layers_follow_free_memory_and_a_full_card_gets_none() {
        let plan = |sizes| Plan::new(&cards(sizes), &codegen_16b(), &DeviceSettings::default());
        assert_eq!(layers(&plan(&[80, 40]).unwrap()), [23, 11]);
        assert_eq!(layers(&plan(&[40, 80, 40]).unwrap()), [8, 18, 8]);
        let shares = plan(&[1, 80, 1, 80]).unwrap().shares;
        let placed = Vec::from_iter(shares.into_iter().map(|share| (share.card, share.layers)));
        assert_eq!(placed, [(1, 0..17), (3, 17..34)]);
    }
}
