//! Every instruction set's arithmetic against `transformers`, whichever CPU runs the test.

use wingbeat_device::DeviceSettings;
use wingbeat_device::conformance::scoring;
use wingbeat_model::{Checkpoint, Dtype};
use wingbeat_testing::expected::{Expected, families, quantised};

use crate::runtime::kernels::emulations;

/// The mean error is at most `factor` times that of `transformers`' own bf16 run.
fn check_every_cpu(expected: &Expected, dtype: Dtype, factor: f32) {
    let model = Checkpoint::locate(&expected.model).unwrap().model().unwrap();
    let (cache_bytes, threads) = (Some(16 << 20), Some(1));
    let settings =
        DeviceSettings { dtype: Some(dtype), threads, cache_bytes, ..Default::default() };
    let scored = &expected.scored["long"];
    for isa in emulations() {
        let name = format!("{:?} and {:?} bytes", isa.bf16(), isa.byte_dot());
        let mut runner = crate::open_with(isa, &model, &settings).unwrap();
        let scores = scoring::score_alone(runner.as_mut(), &scored.tokens).unwrap();
        let found = Vec::from_iter(scores.into_iter().map(|(logprob, _)| logprob));
        expected.compare(&format!("{} with {name}", dtype.name()), &found, scored, factor);
    }
}

/// The CPU quantises activations to int8 for these, as llama.cpp does, which gives nearly twice
/// bf16's error.
#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn quantised_weights_as_they_are_stored() {
    quantised().for_each(|expected| check_every_cpu(&expected, Dtype::F16, 2.5));
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn every_family_in_16_bits() {
    for expected in families() {
        check_every_cpu(&expected, Dtype::Bf16, 1.0);
        check_every_cpu(&expected, Dtype::F16, 1.0);
    }
}
