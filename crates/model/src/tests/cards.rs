//! Tests what is read from the config files, and the defaults for absent fields.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use wingbeat_testing::{Copied, oracle};

use crate::checkpoint::read::read_json;
use crate::families::FAMILIES;
use crate::{Card, Checkpoint, Dtype, Model, SamplingDefaults};

fn locate(folder: &Path) -> Result<Checkpoint> {
    Checkpoint::locate(folder.to_str().unwrap())
}

fn load(folder: &Path) -> Result<Model> {
    locate(folder)?.model()
}

fn card(copy: &Copied) -> Card {
    locate(copy.folder()).unwrap().card().unwrap()
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn defaults_are_those_of_transformers() {
    let theirs: Value = read_json(&oracle("families").join("defaults.json")).unwrap();
    for family in FAMILIES {
        let ours: serde_json::Map<_, _> = serde_json::from_str(family.defaults).unwrap();
        for (key, value) in ours {
            let own = family.renamed.iter().find(|(usual, _)| *usual == key).map(|names| names.1);
            let theirs = &theirs[family.model_type];
            let due = theirs.get(&key).or_else(|| theirs.get(own?));
            assert_eq!(Some(&value), due, "{key} of {}", family.model_type);
        }
    }
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn an_end_token_counts_in_whichever_file_it_is_named() {
    let silent = || {
        Copied::of_family("deepseek_v3")
            .set("config.json", json!({"eos_token_id": null}))
            .remove("generation_config.json")
            .remove("tokenizer_config.json")
    };
    let named = |text| json!({"eos_token": {"__type": "AddedToken", "content": text}});
    let cases = [
        ("config.json", json!({"eos_token_id": 7}), vec![7]),
        ("generation_config.json", json!({"eos_token_id": [9, 8, 9, -1, 9999]}), vec![9, 8]),
        ("tokenizer_config.json", named("<|im_end|>"), vec![2]),
        ("special_tokens_map.json", json!({"eos_token": "!"}), vec![6]),
    ];
    let mut all = silent();
    for (file, fields, due) in cases {
        assert_eq!(card(&silent().set(file, fields.clone())).end_tokens, due, "{file}");
        all = all.set(file, fields);
    }
    assert_eq!(card(&all).end_tokens, [7, 9, 8, 2]);
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn sampling_defaults_come_from_the_generation_config() {
    let read = |fields| card(&Copied::of_family("qwen2").set("generation_config.json", fields));
    let stated = json!({"temperature": 0.7, "top_k": 20, "top_p": null, "repetition_penalty": 1});
    let due = SamplingDefaults {
        temperature: Some(0.7),
        top_k: Some(20),
        repetition_penalty: Some(1.0),
        ..SamplingDefaults::default()
    };
    assert_eq!(read(stated).sampling, due);
    assert_eq!(read(json!({"do_sample": false, "temperature": 0.7})).sampling.temperature, None);
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn a_config_saved_on_windows_is_read() {
    let windows =
        |bytes| format!("\u{feff}{}", String::from_utf8(bytes).unwrap().replace('\n', "\r\n"));
    let copy = Copied::of_family("qwen2").edit("config.json", |bytes| windows(bytes).into());
    assert_eq!(card(&copy).vocab_size, 509);
    let copy = Copied::of(&oracle("fauxpilot").join("gptj-80-fp32-1gpu"))
        .edit("fastertransformer/config.pbtxt", |bytes| windows(bytes).into());
    assert_eq!(card(&copy).vocab_size, 307);
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn yarn_stretches_the_context() {
    let yarn = json!({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512});
    let copy = Copied::of_family("qwen2").set("config.json", json!({"rope_scaling": yarn}));
    assert_eq!(card(&copy).context_length, 2048);
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn the_stored_type_is_that_of_the_weights() {
    let data = oracle("families");
    let cases = [
        ("llama-yarn", Dtype::F32),
        ("codegen", Dtype::F16),
        ("mistral", Dtype::Bf16),
        ("deepseek_v3-fp8", Dtype::Bf16),
    ];
    for (name, dtype) in cases {
        assert_eq!(load(&data.join(name)).unwrap().spec.stored, dtype, "{name}");
    }
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn a_fauxpilot_config_may_state_fewer_tokens_than_its_files_hold() {
    let shrink = |bytes| String::from_utf8(bytes).unwrap().replace("51200", "50295").into();
    let copy = Copied::of(&oracle("fauxpilot").join("codegen-64-fp16-1gpu"))
        .edit("fastertransformer/config.pbtxt", shrink);
    let Card { name, vocab_size, context_length, start_token, end_tokens, .. } = card(&copy);
    assert_eq!((name.as_str(), vocab_size, context_length), ("codegen-64", 50_295, 2048));
    assert_eq!((start_token, end_tokens), (Some(50_256), vec![50_256]));
    let model = load(copy.folder()).unwrap();
    assert_eq!((model.embedding.outputs(), model.spec.stored), (50_295, Dtype::F16));
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn scaling_added_to_a_newer_config_keeps_its_rotary_base() {
    let rope = |copy: Copied| load(copy.folder()).unwrap().spec.attention.rope;
    let neutral = json!({"rope_scaling": {"type": "linear", "factor": 1.0}});
    let copy = || Copied::of_family("gpt_neox-serial");
    assert_eq!(rope(copy().set("config.json", neutral)), rope(copy()));
}
