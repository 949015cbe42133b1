//! Converts each matrix to the format that the settings ask for, before any device sees it.

mod bits;
mod rounding;

use rounding::{INT8, fitted, rounded};
pub use rounding::{ROUNDER, larger};
use wingbeat_model::coding::Levels;
use wingbeat_model::{Dtype, Linear, Model, Role, Tensor};

use crate::{DeviceSettings, Kind, Quantization};

/// The default quantisation. A CPU runs int8 about twice as fast as 16 bits, at a cost of under
/// 0.5% in perplexity.
pub fn usual(kind: Kind, model: &Model) -> Option<Quantization> {
    let mut blocks = model.linears().into_iter().flat_map(|linear| &linear.blocks);
    let is_plain = blocks.all(|block| block.coded().is_none());
    (kind == Kind::Cpu && is_plain).then_some(Quantization::Int8)
}

/// Returns the model in the formats that the device will hold. No weights are read until the device
/// loads them.
pub fn apply(model: &Model, settings: &DeviceSettings) -> Model {
    apply_with(model, settings, |_, source| rounded(source, INT8))
}

/// Like [`apply`], for a device that has its own way to quantise a matrix to int8.
pub fn apply_with(
    model: &Model,
    settings: &DeviceSettings,
    int8: impl Fn(Role, Tensor) -> Tensor,
) -> Model {
    let model = in_order_where_needed(model.clone());
    let mut bits = bits::for_int4(&model).into_iter();
    model.map_linears(|role, linear| {
        let bits = bits.next().expect("each matrix has its bits");
        match (role, settings.quantization) {
            // A router is small, and quantising it would change which experts run.
            (Role::Router, _) => linear.with_blocks(Tensor::widened),
            (_, None) if settings.dtype == Some(Dtype::F32) => linear.with_blocks(Tensor::widened),
            (_, None) => linear.clone(),
            (_, Some(Quantization::Int8)) => at_most(8, linear, |source| int8(role, source)),
            (_, Some(Quantization::Int4)) => {
                at_most(bits, linear, |source| rounded(source, fitted(bits)))
            }
        }
    })
}

/// Dequantises the act-order matrices whose inputs cannot be permuted. An embedding table has no
/// inputs, and all of a layer's experts read the same copy of theirs.
fn in_order_where_needed(mut model: Model) -> Model {
    let routed = model.layers.iter_mut().flat_map(|layer| &mut layer.feed_forward.routed);
    let experts = routed.flat_map(|moe| [&mut moe.experts.up, &mut moe.experts.down]);
    for linear in experts.chain([&mut model.embedding]).chain(&mut model.positions) {
        if linear.coded().is_some_and(|coded| coded.order.is_some()) {
            *linear = linear.with_blocks(Tensor::widened);
        }
    }
    model
}

/// Quantises a matrix, unless it is already stored as integers of at most `bits` bits.
fn at_most(bits: usize, linear: &Linear, round: impl Fn(Tensor) -> Tensor) -> Linear {
    let is_as_small = |levels| levels != Levels::Fp8 && Levels::bits(levels) <= bits;
    if linear.coded().is_some_and(|stored| is_as_small(stored.coding.levels)) {
        return linear.clone();
    }
    linear.with_blocks(|block| round(block.clone()))
}

#[cfg(test)]
mod tests {
    use wingbeat_model::coding::Coding;
    use wingbeat_model::synthetic;
    use wingbeat_model::synthetic::{Shape, Style};

    use super::*;

    #[test]
    fn only_a_cpu_quantises_by_default_and_only_float_weights() {
        let [llama, gptj] =
            [Style::Llama, Style::GptJ].map(|style| synthetic::model(style, Shape::TINY, 1));
        let fp8 =
            synthetic::coded(&llama, &[None, None, None, Some(Coding::of(Levels::Fp8).into())]);
        assert_eq!(
            [&llama, &gptj, &fp8].map(|model| usual(Kind::Cpu, model)),
            [Some(Quantization::Int8), Some(Quantization::Int8), None]
        );
        assert_eq!(usual(Kind::Cuda(crate::Gpus::one(0)), &llama), None);
    }

    #[test]
    fn a_stored_format_is_rounded_again_only_to_a_smaller_one() {
        let plain = synthetic::model(Style::Llama, Shape::TINY, 1);
        let bits = |stored: Levels, quantization, dtype| {
            let model = synthetic::coded(&plain, &[Some(Coding::of(stored).into())]);
            let model =
                apply(&model, &DeviceSettings { quantization, dtype, ..Default::default() });
            model.layers[0].mixer_output.coded().map(|coded| coded.coding.levels)
        };
        let (int8, int4) = (Some(Quantization::Int8), Some(Quantization::Int4));
        assert_eq!(bits(Levels::Iq4, int8, None), Some(Levels::Iq4));
        assert_eq!(bits(Levels::Iq4, int4, None), Some(Levels::Iq4));
        assert_eq!(bits(Levels::Fp8, None, Some(Dtype::F16)), Some(Levels::Fp8));
        assert_eq!(bits(Levels::Fp8, int8, None), Some(Levels::signed(8)));
        assert_eq!(bits(Levels::signed(8), int4, None), Some(Levels::unsigned(4)));
        assert_eq!(bits(Levels::signed(8), None, Some(Dtype::F32)), None);
    }
}
