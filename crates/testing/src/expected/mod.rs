//! What `transformers` computed for each checkpoint, and how close Wingbeat must come to it.

use std::collections::HashMap;
use std::path::Path;

use serde::Deserialize;
use wingbeat_device::conformance::scoring::Distance;
use wingbeat_model::{Checkpoint, read_json};

use crate::{family_folders, folders_in, oracle};

/// `tests/oracle/real.py` describes the fields.
#[derive(Deserialize)]
pub struct Expected {
    #[serde(default)]
    pub model: String,
    pub scored: HashMap<String, Scored>,
    pub greedy: Vec<Greedy>,
}

#[derive(Deserialize)]
pub struct Scored {
    pub tokens: Vec<u32>,
    pub f32: Vec<f32>,
    pub bf16: Vec<f32>,
}

#[derive(Deserialize)]
pub struct Greedy {
    pub prompt: Vec<u32>,
    pub repetition_penalty: f32,
    pub tokens: Vec<u32>,
}

impl Expected {
    pub fn real(name: &str) -> Self {
        read_json(&oracle("real").join(format!("{name}.json"))).unwrap()
    }

    pub fn in_folder(folder: &Path) -> Self {
        let expected = read_json(&folder.join("expected.json")).unwrap();
        Self { model: folder.to_str().unwrap().into(), ..expected }
    }

    pub fn compare(&self, what: &str, found: &[f32], scored: &Scored, factor: f32) {
        let [ours, theirs] = [found, &scored.bf16].map(|found| Distance {
            mean: mean_error(found, &scored.f32),
            max: errors(found, &scored.f32).fold(0.0, f32::max),
        });
        println!("{}: {what} is off by {ours}, and transformers by {theirs}", self.model);
        // In a mixture of experts, one different routing decision can dominate the largest error of
        // either run.
        let model = Checkpoint::locate(&self.model).unwrap().model().unwrap();
        let limit = Distance { mean: factor * theirs.mean, max: 1.5 * factor * theirs.max };
        assert!(ours.is_within(limit.allowing_for_experts(&model)), "{}", self.model);
    }
}

pub fn errors(found: &[f32], expected: &[f32]) -> impl Iterator<Item = f32> {
    assert_eq!(found.len(), expected.len());
    assert!(found.iter().all(|value| value.is_finite()));
    found.iter().zip(expected).map(|(found, expected)| (found - expected).abs())
}

pub fn mean_error(found: &[f32], expected: &[f32]) -> f32 {
    errors(found, expected).sum::<f32>() / found.len() as f32
}

pub fn families() -> impl Iterator<Item = Expected> {
    family_folders().into_iter().map(|folder| Expected::in_folder(&folder))
}

/// The checkpoints of AWQ, GPTQ and compressed-tensors, and the GGUFs that have every type.
pub fn quantised() -> impl Iterator<Item = Expected> {
    let ggufs = ["gguf-qwen2", "gguf-qwen2-iq3"].map(|name| oracle("gguf-files").join(name));
    let folders = folders_in("quantised").into_iter().chain(ggufs);
    folders.map(|folder| Expected::in_folder(&folder))
}
