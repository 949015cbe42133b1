//! A model's config: writing one, completing a short one, and reading its parameters.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use clap::Command;
use serde_json::{Value, json};

use crate::flags::{self, Flags};
use crate::model::pbtxt;
use crate::options::EngineOptions;
use crate::wire::schema::{INPUTS, IS_RETURN_EVENTS, MAX_ROWS, OUTPUTS, Port, WINGBEAT_FIELDS};
use crate::wire::{DataType, STREAMING_MODEL, STREAMING_SUFFIX};

/// Each of the engine's flags is also a parameter, under its name without the leading dashes.
pub fn engine_parameters() -> Command {
    flags::command_of::<EngineOptions>().no_binary_name(true)
}

/// The first model's parameter that lists the repository's others in order, for `wingbeat launch`.
pub const OTHER_MODELS: &str = "other-models";

/// The text of `config.pbtxt` for the model called `name`.
pub fn render(name: &str, parameters: &[(String, String)]) -> String {
    let mut text = format!("name: \"{name}\"\nbackend: \"wingbeat\"\nmax_batch_size: {MAX_ROWS}\n");
    text += "instance_group [ { count: 1 kind: KIND_CPU } ]  # also on a GPU: see the device parameter\n";
    if name.ends_with(STREAMING_SUFFIX) {
        text += "model_transaction_policy { decoupled: true }\n";
    }
    for (key, value) in parameters {
        let [key, value] = [key, value].map(|text| text.as_bytes().escape_ascii());
        writeln!(text, "parameters {{ key: \"{key}\" value {{ string_value: \"{value}\" }} }}")
            .ok();
    }
    for (list, ports) in [("input", INPUTS), ("output", OUTPUTS)] {
        let listed = ports.iter().filter(|&&port| port != WINGBEAT_FIELDS);
        let lines: Vec<_> = listed.map(|port| format!("  {}", declaration(port))).collect();
        write!(text, "\n{list} [\n{}\n]\n", lines.join(",\n")).ok();
    }
    // This comes last, so that a new config equals an upgraded one.
    text + &own_fields_line()
}

/// Brings the text of a config from an earlier release up to date, and keeps all that it says.
/// FauxPilot's configs, and those that leave their inputs to the backend, need no change.
pub fn upgrade(text: &str) -> Result<String> {
    let inputs = pbtxt::input_names(text)?;
    let has = |port: &Port| inputs.iter().any(|name| name == port.name);
    let is_behind = has(IS_RETURN_EVENTS) && !has(WINGBEAT_FIELDS);
    Ok(if is_behind { text.to_owned() + &own_fields_line() } else { text.into() })
}

/// Protobuf's text format adds a field that is written again to the list that it already has.
fn own_fields_line() -> String {
    format!("\ninput {}\n", declaration(WINGBEAT_FIELDS))
}

fn declaration(port: &Port) -> String {
    let (name, data_type, dims) = (port.name, config_type(port), port.dims);
    let optional = if port.is_optional_input() { " optional: true" } else { "" };
    format!("{{ name: \"{name}\" data_type: {data_type} dims: {dims:?}{optional} }}")
}

pub fn declared_input<'a>(config: &'a Value, port: &Port) -> Option<&'a Value> {
    config["input"].as_array()?.iter().find(|input| input["name"] == port.name)
}

/// Whether the config declares Wingbeat's tensors as they were before `wingbeat_fields`.
pub fn lacks_own_fields(config: &Value) -> bool {
    declared_input(config, IS_RETURN_EVENTS).is_some()
        && declared_input(config, WINGBEAT_FIELDS).is_none()
}

/// Fills in what a config leaves out, and returns whether it changed anything.
pub fn complete(config: &mut Value) -> bool {
    let is_empty = |list: &Value| list.as_array().is_none_or(Vec::is_empty);
    let (no_inputs, no_outputs) = (is_empty(&config["input"]), is_empty(&config["output"]));
    let declare = |port: &&Port| json!({"name": port.name, "data_type": config_type(port), "dims": port.dims});
    if no_outputs {
        config["output"] = OUTPUTS.iter().map(declare).collect();
    }
    if no_inputs {
        config["input"] = INPUTS.iter().map(declare).collect();
        for (index, port) in INPUTS.iter().enumerate() {
            config["input"][index]["optional"] = port.is_optional_input().into();
        }
        if config["max_batch_size"].as_u64().unwrap_or(0) == 0 {
            config["max_batch_size"] = MAX_ROWS.into();
        }
        if config["name"] == STREAMING_MODEL && config["model_transaction_policy"].is_null() {
            config["model_transaction_policy"] = json!({"decoupled": true});
        }
    }
    let is_behind = lacks_own_fields(config);
    if is_behind && let Some(inputs) = config["input"].as_array_mut() {
        let mut input = declare(&WINGBEAT_FIELDS);
        input["optional"] = true.into();
        inputs.push(input);
    }
    no_inputs || no_outputs || is_behind
}

fn config_type(port: &Port) -> String {
    match port.data_type {
        DataType::Bytes => "TYPE_STRING".into(),
        other => format!("TYPE_{}", other.name()),
    }
}

/// The settings that the backend reads from a model's config.
#[derive(Debug, PartialEq)]
pub struct ModelConfig {
    pub engine: EngineOptions,
    pub streams: bool,
    pub start_token: Option<u32>,
    pub end_token: Option<u32>,
}

/// A config with either of these parameters was written for FasterTransformer.
pub const FASTERTRANSFORMER_PARAMETERS: [&str; 2] = ["model_checkpoint_path", "tensor_para_size"];

impl ModelConfig {
    /// `folder` is the directory that holds the config.
    pub fn read(config: &Value, folder: &Path) -> Result<Self> {
        let listed = config["parameters"].as_object().into_iter().flatten();
        let mut parameters: BTreeMap<&str, &str> = listed
            .map(|(key, value)| (key.as_str(), value["string_value"].as_str().unwrap_or("").trim()))
            .collect();
        let mut token = |key| {
            let text = parameters.remove(key);
            let id = text.map(str::parse).transpose();
            id.with_context(|| format!("the parameter {key} must be a token id"))
        };
        let (start_token, end_token) = (token("start_id")?, token("end_id")?);
        // Such a config's other parameters describe its weights, and the model's loader reads them.
        let is_checkpoint = FASTERTRANSFORMER_PARAMETERS.iter().any(|k| parameters.contains_key(k));
        let mut flags: Flags = parameters
            .into_iter()
            .map(|(key, value)| (key.replace('_', "-"), value.into()))
            .collect();
        flags.remove(OTHER_MODELS);
        if is_checkpoint {
            flags = flags::of::<EngineOptions>(&flags);
            let folder = folder.to_str().context("the path is not UTF-8")?;
            flags.entry("model".into()).or_insert(folder.into());
        }
        let engine = flags::parse(&flags).map_err(|problem| {
            anyhow!("in the parameters: {}", problem.replace("argument", "parameter"))
        })?;
        let streams = config["model_transaction_policy"]["decoupled"] == true;
        Ok(Self { engine, streams, start_token, end_token })
    }
}

#[cfg(test)]
mod tests {
    use clap::FromArgMatches;

    use super::*;
    use crate::wire::UNARY_MODEL;

    fn read(parameters: &[(&str, &str)]) -> Result<ModelConfig> {
        let entry = |&(key, value): &(&str, &str)| (key.into(), json!({"string_value": value}));
        let parameters: serde_json::Map<_, _> = parameters.iter().map(entry).collect();
        ModelConfig::read(
            &json!({"parameters": parameters}),
            Path::new("/models/fastertransformer"),
        )
    }

    #[test]
    fn parameters_are_the_engine_flags() {
        let options = read(&[
            ("model", "a/b"),
            ("kv_cache_size", " 1MiB "),
            ("max-batch-tokens", "61"),
            ("no-speculation", "True"),
            ("no_prefix_cache", "false"),
        ]);
        let flags = "--model a/b --kv-cache-size 1MiB --max-batch-tokens 61 --no-speculation";
        let matches = engine_parameters().get_matches_from(flags.split(' '));
        assert_eq!(options.unwrap().engine, EngineOptions::from_arg_matches(&matches).unwrap());
    }

    #[test]
    fn a_bad_parameter_is_named() {
        for (parameter, expected) in [
            (("dtyp", "f32"), "'dtyp' found; tip: a similar parameter exists: 'dtype'"),
            (("dtype", "f64"), "use auto, bf16, f16 or f32"),
            (("no-speculation", "perhaps"), "'no-speculation"),
            (("end_id", "-1"), "end_id must be a token id"),
        ] {
            let error = read(&[parameter]).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn a_fastertransformer_config_serves_its_own_folder() {
        let parameters =
            [("tensor_para_size", "2"), ("head_num", "16"), ("end_id", "50256"), ("threads", "3")];
        let settings = read(&parameters).unwrap();
        assert_eq!(settings.engine.model.as_deref(), Some("/models/fastertransformer"));
        assert_eq!((settings.engine.threads, settings.end_token), (Some(3), Some(50256)));
    }

    #[test]
    fn the_shipped_configs_are_what_init_writes() {
        for name in [UNARY_MODEL, STREAMING_MODEL] {
            let root = Path::new(env!("CARGO_MANIFEST_DIR"));
            let path = root.join("model_repository").join(name).join("config.pbtxt");
            assert_eq!(std::fs::read_to_string(path).unwrap(), render(name, &[]));
        }
    }
}
