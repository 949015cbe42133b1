//! The default of `--editor-context`. It follows from the device and the model, and never from a
//! timing, so that a request gets the same prompt on every start and on every replica.

use wingbeat_device::Kind;

const SMALLEST: usize = 1024;
const LARGEST: usize = 8192;

/// Gives the largest power of two whose prefill stays within the device's budget of multiply-adds,
/// which is a few seconds' work on a small CPU and a fraction of a second's on a GPU.
pub fn default_for(device: Kind, active_parameters: usize) -> usize {
    let budget: usize = match device {
        Kind::Cpu => 1 << 40,
        Kind::Cuda(_) => 1 << 46,
    };
    1 << (budget / active_parameters.max(1)).clamp(SMALLEST, LARGEST).ilog2()
}

#[cfg(test)]
mod tests {
    use wingbeat_device::Gpus;
    use wingbeat_model::synthetic;
    use wingbeat_model::synthetic::{Shape, Style};

    use super::*;

    #[test]
    fn tables_and_idle_experts_are_not_counted() {
        let Shape { vocab, hidden, inner, layers, context, .. } = Shape::TINY;
        // Each layer chooses 3 of its 12 experts, and an expert has three matrices.
        let idle_experts = layers * 9 * 3 * hidden * inner;
        for (style, unused) in [
            (Style::Llama, 0),
            (Style::Positions, (vocab + context) * hidden),
            (Style::Experts, vocab * hidden + idle_experts),
        ] {
            let model = synthetic::model(style, Shape::TINY, 1);
            assert_eq!(model.active_parameters(), model.parameters() - unused, "{style:?}");
        }
    }

    #[test]
    fn a_larger_model_or_a_slower_device_gets_a_shorter_prompt() {
        for (parameters, on_cpu, on_gpu) in [
            (1_000_000, 8192, 8192),
            (135_000_000, 4096, 8192),
            (494_000_000, 2048, 8192),
            (1 << 29, 2048, 8192),
            ((1 << 29) + 1, 1024, 8192),
            (14_000_000_000, 1024, 4096),
            (400_000_000_000, 1024, 1024),
        ] {
            assert_eq!(default_for(Kind::Cpu, parameters), on_cpu, "{parameters}");
            assert_eq!(default_for(Kind::Cuda(Gpus::All), parameters), on_gpu, "{parameters}");
        }
    }
}
