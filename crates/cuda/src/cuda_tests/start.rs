//! The checks of a GPU, on emulated ones with planted flaws.

use std::ffi::CStr;

use super::emulated::{Counts, plant_flaw};
use super::*;
use crate::check::self_check;
use crate::check::self_check::Verdict;

fn check(flaw: &CStr, indices: &[usize]) -> Result<Verdict> {
    plant_flaw(flaw);
    let gpus = placement::selection::resolve(Gpus::of(indices).unwrap())?;
    let formats = Formats { dtype: Dtype::Bf16 };
    self_check::run(&gpus, formats, Tuning::USUAL, &synthetic::model(Style::Llama, Shape::TINY, 1))
}

#[test]
#[ignore = "needs the emulated GPU"]
fn the_check_runs_the_matmuls_of_a_real_model() {
    let counts = Counts::of(|| drop(check(c"", &[0]).unwrap()));
    let missed = ["stream", "short", "small", "large"].into_iter();
    let missed = Vec::from_iter(missed.filter(|kernel| counts.sum(kernel, "launches") == 0));
    assert!(missed.is_empty(), "{missed:?} in {counts:?}");
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_feature_that_fails_is_turned_off_alone() {
    for (flaw, indices, choice, cause) in [
        (c"overlap", &[0][..], "overlap", "the bits differ"),
        (c"frequent-race", &[0], "overlap", "the bits differ"),
        (c"spoilt-captures", &[0], "graph_rows", "no graph could be captured"),
        (c"no-overlap", &[0], "overlap", "NOT_SUPPORTED"),
        (c"graphs", &[0], "graph_rows", "the bits differ"),
        (c"peer-copies", &[0, 1], "peer_copies", "failed with them"),
    ] {
        let Verdict { tuning, complaints } = check(flaw, indices).unwrap();
        assert_eq!(Some(tuning), Tuning::USUAL.with(choice, 0), "{flaw:?}");
        let [complaint] = &complaints[..] else { panic!("{complaints:?}") };
        assert!(complaint.contains(choice) && complaint.contains(cause), "{complaint}");
    }
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_fault_that_does_not_recur_turns_every_feature_off() {
    let verdict = check(c"one-race", &[0]).unwrap();
    assert_eq!(verdict.tuning, Tuning { overlap: 0, graph_rows: 0, ..Tuning::USUAL });
    assert_eq!(verdict.complaints.len(), 2);
}

#[test]
#[ignore = "needs the emulated GPU"]
fn nothing_more_is_loaded_onto_a_gpu_that_has_hung() {
    let error = format!("{:#}", check(c"hanging-overlap", &[0]).unwrap_err());
    for cause in ["has not answered", "overlap=0", "a GPU has hung"] {
        assert!(error.contains(cause), "{error}");
    }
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
fn a_gpu_that_is_wrong_or_lost_is_refused_by_name() {
    for (flaw, indices, causes) in [
        (c"sums", &[2][..], ["cuda:2 (Emulated GPU) failed", "log-probabilities err"]),
        (c"sums", &[0, 2], ["cuda:2 (Emulated GPU) failed", "log-probabilities err"]),
        (c"fatal-overlap", &[0], ["WINGBEAT_CUDA_TUNING=overlap=0", "ILLEGAL_ADDRESS"]),
    ] {
        let error = format!("{:#}", check(flaw, indices).unwrap_err());
        assert!(causes.iter().all(|cause| error.contains(cause)), "{error}");
    }
}

#[test]
#[ignore = "needs the emulated GPU"]
fn sound_gpus_keep_every_feature_for_every_kind_of_model() {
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
        let verdict = self_check::run(&gpus, Formats { dtype }, Tuning::USUAL, &like);
        assert_eq!(verdict.unwrap().tuning, Tuning::USUAL, "{style:?}");
    }
}
