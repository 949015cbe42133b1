//! Fills in a config as Triton loads it. Triton passes it to the backend as JSON.

use serde_json::{Value, json};
use wingbeat_model::triton_folder::STREAMING_SUFFIX;
use wingbeat_wire::schema::text::TEXT_INPUT;
use wingbeat_wire::schema::{CACHE_SALT, TensorSpec, WINGBEAT_FIELDS, WINGBEAT_REPLY};

use super::{Interface, config_type, declares, unary_of_text_model};

/// Fills in what a config leaves out, and returns whether it changed anything.
pub fn complete(config: &mut Value) -> bool {
    let is_empty = |list: &Value| list.as_array().is_none_or(Vec::is_empty);
    let (no_inputs, no_outputs) = (is_empty(&config["input"]), is_empty(&config["output"]));
    let name = config["name"].as_str().unwrap_or_default().to_owned();
    let interface = match no_inputs {
        true if unary_of_text_model(&name).is_some() => Interface::Text,
        false if declares(&config["input"], TEXT_INPUT) => Interface::Text,
        _ if name.ends_with(STREAMING_SUFFIX) => Interface::Streaming,
        _ => Interface::Unary,
    };
    if no_outputs {
        config["output"] = interface.outputs().iter().copied().map(declare).collect();
    }
    if no_inputs {
        config["input"] = interface.inputs().iter().copied().map(declare).collect();
        if config["max_batch_size"].as_u64().unwrap_or(0) == 0 {
            config["max_batch_size"] = interface.max_batch_size().into();
        }
        if interface != Interface::Unary && config["model_transaction_policy"].is_null() {
            config["model_transaction_policy"] = json!({"decoupled": true});
        }
    }
    no_inputs || no_outputs
}

/// Adds the two tensors that the proxy needs to a config that an earlier `init` wrote, and returns
/// whether it changed anything. No other client uses them, so this is done even under
/// `--disable-auto-complete-config`.
pub fn add_proxy_tensors(config: &mut Value) -> bool {
    let (is_from_init, mut changed) = (declares(&config["input"], CACHE_SALT), false);
    for (list, spec) in [("input", WINGBEAT_FIELDS), ("output", WINGBEAT_REPLY)] {
        if is_from_init
            && !declares(&config[list], spec)
            && let Some(tensors) = config[list].as_array_mut()
        {
            tensors.push(declare(spec));
            changed = true;
        }
    }
    changed
}

fn declare(spec: &TensorSpec) -> Value {
    let mut tensor = json!({"name": spec.name, "data_type": config_type(spec), "dims": spec.dims});
    if spec.is_optional_input() {
        tensor["optional"] = true.into();
    }
    tensor
}
