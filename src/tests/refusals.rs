//! A checkpoint that cannot give the right answer stops the load, with the cause.

use std::fs::File;

use serde_json::{Value, json};
use wingbeat_device::DeviceSettings;
use wingbeat_model::Checkpoint;
use wingbeat_testing::{Copied, assert_fails, load, oracle};

const WEIGHTS: &str = "model.safetensors";

fn cut(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.truncate(bytes.len() - 100);
    bytes
}

/// In place, so the two must be of one length.
pub fn replace(old: &'static [u8], new: &'static [u8]) -> impl FnOnce(Vec<u8>) -> Vec<u8> {
    move |mut bytes| {
        let start = bytes.windows(old.len()).position(|window| window == old).unwrap();
        bytes[start..][..old.len()].copy_from_slice(new);
        bytes
    }
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn a_config_that_is_unknown_or_not_of_these_weights() {
    let cases: [(&str, Value, &[&str]); 18] = [
        ("qwen2", json!({"model_type": "mamba"}), &["mamba", "pick a model", "starcoder2"]),
        ("qwen2", json!({"model_type": null}), &["model_type"]),
        ("qwen2", json!({"rope_scaling": {"rope_type": "longrope"}}), &["longrope", "yarn"]),
        ("qwen2", json!({"rope_scaling": {"type": "linear"}}), &["factor is absent"]),
        ("qwen2", json!({"hidden_act": "relu2"}), &["relu2", "SiLU"]),
        ("qwen2", json!({"quantization_config": {"quant_method": "hqq"}}), &["hqq", "--quantize"]),
        (
            "qwen2",
            json!({"quantization_config": {"load_in_4bit": true}}),
            &["bitsandbytes", "--quantize"],
        ),
        ("qwen2", json!({"hidden_size": "140"}), &["config.json: hidden_size"]),
        ("qwen2", json!({"num_attention_heads": 0}), &["num_attention_heads is 0"]),
        ("qwen2", json!({"num_key_value_heads": 2}), &["num_key_value_heads", "divide"]),
        ("qwen2", json!({"num_hidden_layers": 4}), &["model.layers.3.", "missing"]),
        ("qwen2", json!({"num_hidden_layers": 2}), &["model.layers.2.", "unexpected"]),
        ("qwen2", json!({"intermediate_size": 200}), &["[203, 140], not [200, 140]"]),
        ("qwen2", json!({"tie_word_embeddings": false}), &["lm_head.weight is missing"]),
        ("qwen2", json!({"model_type": "llama"}), &["k_proj.bias is unexpected"]),
        ("codegen", json!({"head_dim": 14}), &["CodeGen2"]),
        ("deepseek_v3", json!({"num_experts_per_tok": 9}), &["only 8 experts"]),
        ("deepseek_v3-fp8", json!({"quantization_config": null}), &["is FP8"]),
    ];
    for (name, fields, phrases) in cases {
        assert_fails(load(Copied::of_family(name).set("config.json", fields).folder()), phrases);
    }
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn a_quantised_form_that_is_not_read() {
    let weights = |weights: Value| json!({"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": weights}}});
    let cases: [(Value, &[&str]); 8] = [
        (json!({"quant_method": "awq", "version": "gemv"}), &["version is \"gemv\"", "GPTQ"]),
        (json!({"quant_method": "awq", "group_size": 48}), &["group_size is 48", "power of two"]),
        (json!({"quant_method": "gptq", "checkpoint_format": "marlin"}), &["marlin"]),
        (json!({"quant_method": "gptq"}), &["qweight", "same model"]),
        (
            json!({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}),
            &["nvfp4"],
        ),
        (
            json!({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}),
            &["transform_config"],
        ),
        (weights(json!({"type": "float", "num_bits": 4})), &["num_bits is 4"]),
        (Value::Null, &["gate_proj.weight is missing"]),
    ];
    for (method, phrases) in cases {
        let copy = Copied::of(&wingbeat_testing::oracle("quantised").join("qwen2-awq"));
        assert_fails(
            load(copy.set("config.json", json!({"quantization_config": method})).folder()),
            phrases,
        );
    }
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn damaged_files() {
    let (qwen, codegen) = (|| Copied::of_family("qwen2"), || Copied::of_family("codegen"));
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n";
    let outside = json!({"weight_map": {"lm_head.weight": "../model.safetensors"}});
    let cases: [(Copied, &[&str]); 12] = [
        (qwen().remove("config.json"), &["has no config.json"]),
        (qwen().remove("config.json").write("adapter_config.json", "{}"), &["LoRA", "merge"]),
        (qwen().edit("config.json", cut), &["config.json is malformed"]),
        (qwen().remove(WEIGHTS), &["has no model.safetensors"]),
        (qwen().edit(WEIGHTS, cut), &[WEIGHTS, "cut short", "download it again"]),
        (qwen().write(WEIGHTS, ""), &["cut short"]),
        (qwen().write(WEIGHTS, "<!DOCTYPE html>"), &["not in the safetensors format"]),
        (qwen().write(WEIGHTS, pointer), &["git lfs pull"]),
        (qwen().edit(WEIGHTS, replace(b"\"F16\"", b"\"I16\"")), &["stored as I16"]),
        (
            qwen().remove(WEIGHTS).set("model.safetensors.index.json", outside),
            &["not a file inside"],
        ),
        (codegen().edit("pytorch_model.bin", cut), &["pytorch_model.bin", "cut short"]),
        (
            codegen().edit("pytorch_model.bin", replace(b"torch._utils", b"other.module")),
            &["other.module", "pickled code is never run"],
        ),
    ];
    for (copy, phrases) in cases {
        assert_fails(load(copy.folder()), phrases);
    }
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn a_weight_that_is_not_finite() {
    let spoil = |mut bytes: Vec<u8>| {
        let middle = bytes.len() / 2;
        bytes[middle..][..4].fill(0xff);
        bytes
    };
    let copy = Copied::of_family("qwen2").edit(WEIGHTS, spoil);
    let open = |model| wingbeat_cpu::open(&model, &DeviceSettings::default());
    assert_fails(load(copy.folder()).and_then(open), &["the weight model.", "not finite"]);
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn a_missing_shard() {
    let copy = Copied::of_family("gpt_bigcode-heads").remove("pytorch_model-1.bin");
    assert_fails(load(copy.folder()), &["has no pytorch_model-1.bin"]);
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn a_missing_or_short_fauxpilot_file() {
    let copy = || Copied::of(&oracle("fauxpilot").join("gptj-80-fp32-2gpu"));
    let cases = [
        ("model.layers.1.attention.query_key_value.weight.1.bin", "153600 bytes"),
        ("model.final_layernorm.bias.bin", "640 bytes"),
        ("model.wte.bin", "196480 bytes"),
    ];
    for (name, size) in cases {
        let file = format!("fastertransformer/1/2-gpu/{name}");
        assert_fails(load(copy().remove(&file).folder()), &[name, "missing", size]);
        assert_fails(load(copy().edit(&file, cut).folder()), &[name, size]);
    }
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn a_name_that_is_no_checkpoint() {
    assert_fails(Checkpoint::locate("/no/such/folder"), &["neither a folder nor a hub id"]);
    let file = oracle("tiny-llama").join(WEIGHTS);
    assert_fails(Checkpoint::locate(file.to_str().unwrap()), &["give the folder"]);
}

/// Its two terabytes are a hole in the file, which would take far too long to read.
#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn a_model_too_large_for_memory() {
    const SIZE: usize = 1 << 20;
    let config = json!({
        "model_type": "llama", "vocab_size": SIZE, "hidden_size": SIZE, "intermediate_size": 2,
        "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 2, "tie_word_embeddings": true
    });
    let weights: [(&[&str], &[usize]); 5] = [
        (&["embed_tokens"], &[SIZE, SIZE]),
        (&["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"], &[SIZE]),
        (&["layers.0.self_attn.q_proj", "layers.0.self_attn.k_proj"], &[2, SIZE]),
        (
            &["layers.0.self_attn.v_proj", "layers.0.mlp.gate_proj", "layers.0.mlp.up_proj"],
            &[2, SIZE],
        ),
        (&["layers.0.self_attn.o_proj", "layers.0.mlp.down_proj"], &[SIZE, 2]),
    ];
    let (mut header, mut end) = (json!({}), 0);
    for (names, shape) in weights {
        for name in names {
            let offsets = [end, end + 2 * shape.iter().product::<usize>()];
            header[format!("{name}.weight")] =
                json!({"dtype": "BF16", "shape": shape, "data_offsets": offsets});
            end = offsets[1];
        }
    }
    let header = header.to_string().into_bytes();
    let start = [&(header.len() as u64).to_le_bytes(), &header[..]].concat();
    let copy =
        Copied::of_family("qwen2").write("config.json", config.to_string()).write(WEIGHTS, &start);
    let file = File::options().write(true).open(copy.path(WEIGHTS)).unwrap();
    file.set_len((start.len() + end) as u64).unwrap();
    let model = load(copy.folder()).unwrap();
    assert_fails(wingbeat_cpu::open(&model, &DeviceSettings::default()), &["MiB", "--quantize"]);
}
