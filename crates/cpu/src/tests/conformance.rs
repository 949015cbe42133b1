//! The CPU passes `wingbeat check`, and a CPU with a planted fault does not.

use wingbeat_device::DeviceSettings;
use wingbeat_device::conformance::{Task, scoring, tolerance};
use wingbeat_model::Model;

use crate::conformance_cases;

#[test]
fn the_cpu_passes() {
    for case in conformance_cases() {
        let result = case.run(&crate::open);
        assert!(result.is_ok(), "{}: {result:?}", case.name);
    }
}

#[test]
fn a_device_that_is_wrong_in_a_few_rows_fails() {
    let mut cases = conformance_cases().into_iter();
    let long = cases.find(|case| case.name.starts_with("a long context")).unwrap();
    let Task::Scoring(model, count) = &long.task else { panic!("it scores") };
    // The last rows miss the start of their context.
    let mut wrong = Model::clone(model);
    wrong.layers[0].attention_mut().unwrap().window = Some(count - 100);
    let mut runner = crate::open(&wrong, &long.settings).unwrap();
    let tokens = scoring::random_tokens(model, *count, 2);
    let error = scoring::distance_from_reference(model, runner.as_mut(), &tokens).unwrap();
    assert!(
        error.mean < tolerance(long.settings.dtype).mean
            && !error.is_within(tolerance(long.settings.dtype)),
        "{error}"
    );
}

#[test]
fn a_device_with_a_wrong_score_scale_fails_at_attention_first() {
    let open = |model: &Model, settings: &DeviceSettings| {
        let mut model = model.clone();
        let all = model.layers.iter_mut().filter_map(|layer| layer.attention_mut());
        all.for_each(|attention| attention.score_scale *= 1.1);
        crate::open(&model, settings)
    };
    let failed = conformance_cases().into_iter().find(|case| case.run(&open).is_err());
    assert_eq!(failed.unwrap().name, "attention (f16)");
}
