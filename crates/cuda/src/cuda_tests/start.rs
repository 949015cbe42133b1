//! The checks of a GPU, on emulated ones with planted flaws.

use std::ffi::CStr;

use super::emulated::{Counts, plant_flaw};
use super::*;
use crate::check::self_check;

fn check(flaw: &CStr, indices: &[usize]) -> Result<bool> {
    plant_flaw(flaw);
    let gpus = placement::selection::resolve(Gpus::of(indices).unwrap())?;
    let formats = Formats { dtype: Dtype::Bf16 };
    self_check::run(&gpus, formats, Tuning::USUAL, &synthetic::model(Style::Llama, Shape::TINY, 1))
}

#[test]
#[ignore = "needs the emulated GPU"]
fn the_check_runs_the_matmuls_of_a_real_model() {
    let counts = Counts::of(|| assert!(check(c"", &[0]).unwrap()));
    let missed = ["stream", "short", "small", "large"].into_iter();
    let missed = Vec::from_iter(missed.filter(|kernel| counts.sum(kernel, "launches") == 0));
    assert!(missed.is_empty(), "{missed:?} in {counts:?}");
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_feature_that_fails_is_refused_with_the_setting_that_turns_it_off() {
    for (flaw, indices, cause) in [
        (c"overlap", &[0][..], "the bits differ"),
        (c"graphs", &[0], "the bits differ"),
        (c"no-overlap", &[0], "NOT_SUPPORTED"),
        (c"hanging-overlap", &[0], "has not answered"),
        (c"fatal-overlap", &[0], "ILLEGAL_ADDRESS"),
        (c"peer-copies", &[0, 1], "graph_rows=0,peer_copies=0"),
    ] {
        let error = format!("{:#}", check(flaw, indices).unwrap_err());
        let advice = "WINGBEAT_CUDA_TUNING=overlap=0,graph_rows=0";
        assert!(error.contains(cause) && error.contains(advice), "{flaw:?}: {error}");
    }
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_capture_that_another_backend_spoils_does_not_stop_the_start() {
    assert!(!check(c"spoilt-captures", &[0]).unwrap());
}

#[test]
#[ignore = "needs the emulated GPU"]
fn all_gpus_means_those_that_can_be_opened() {
    plant_flaw(c"busy");
    let opened = placement::selection::open(Gpus::All).unwrap();
    assert_eq!(Vec::from_iter(opened.iter().map(|gpu| gpu.properties.index)), [1, 2]);
    let named = placement::selection::open(Gpus::of(&[0, 1]).unwrap()).err().unwrap();
    assert!(format!("{named:#}").contains("cannot open cuda:0"), "{named:#}");
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_gpu_that_is_wrong_is_refused_by_name() {
    for indices in [&[2][..], &[0, 2]] {
        let error = format!("{:#}", check(c"sums", indices).unwrap_err());
        let causes = ["cuda:2 (Emulated GPU) failed", "log-probabilities err"];
        assert!(causes.iter().all(|cause| error.contains(cause)), "{error}");
    }
}

#[test]
#[ignore = "needs the emulated GPU"]
fn sound_gpus_pass_for_every_kind_of_model() {
    let formats = [
        (Dtype::F16, None, 128, 8),
        (Dtype::F16, Some(Quantization::Int8), 256, 1),
        (Dtype::Bf16, Some(Quantization::Int4), 64, 2),
        (Dtype::F16, Some(Quantization::Int4), 64, 1),
        (Dtype::Bf16, Some(Quantization::Int8), 64, 3),
        (Dtype::Bf16, None, 256, 2),
        (Dtype::F16, None, 64, 1),
    ];
    for (style, (dtype, quantization, head_size, stages)) in Style::ALL.into_iter().zip(formats) {
        let like = synthetic::model(style, Shape { head_size, ..Shape::TINY }, 1);
        let like = quantize::apply(&like, &settings(dtype, quantization, 1));
        let gpus = Vec::from_iter((0..stages).map(|stage| usable(stage % 3).unwrap()));
        let took_graphs = self_check::run(&gpus, Formats { dtype }, Tuning::USUAL, &like);
        assert!(took_graphs.unwrap(), "{style:?}");
    }
}
