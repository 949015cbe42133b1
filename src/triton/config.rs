//! A model's config: writing one, completing a short one, and reading its parameters.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use wingbeat_model::pbtxt;
use wingbeat_model::triton_folder::{ModelFolder, STREAMING_MODEL, STREAMING_SUFFIX};
use wingbeat_wire::DataType;
use wingbeat_wire::schema::{
    CACHE_SALT, INPUTS, MAX_ROWS, OUTPUTS, Port, RESPONSE_INPUT_LENGTHS, WINGBEAT_FIELDS,
    WINGBEAT_REPLY,
};

use crate::config::Options;
use crate::config::engine::EngineOptions;
use crate::config::setting::{Assignment, Layer, Origin, from_variables};

/// The tensors that earlier releases did not write, oldest first, and the list that each is in.
const LATER_PORTS: [(&str, &Port); 3] =
    [("input", WINGBEAT_FIELDS), ("output", RESPONSE_INPUT_LENGTHS), ("output", WINGBEAT_REPLY)];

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
        let listed = ports.iter().filter(|&&port| !LATER_PORTS.contains(&(list, port)));
        let lines: Vec<_> = listed.map(|port| format!("  {}", declaration(port))).collect();
        write!(text, "\n{list} [\n{}\n]\n", lines.join(",\n")).ok();
    }
    // These come last, so that a new config equals an upgraded one.
    text + &LATER_PORTS.map(added_line).concat()
}

/// Brings the text of a config from an earlier release up to date, and keeps all that it says.
/// FauxPilot's configs, and those that leave their inputs to the backend, need no change.
pub fn upgrade(text: &str) -> Result<String> {
    let has = |list, port: &Port| {
        pbtxt::tensor_names(text, list).map(|names| names.iter().any(|name| name == port.name))
    };
    let mut upgraded = text.to_owned();
    for (list, port) in LATER_PORTS {
        let lists_any = !pbtxt::tensor_names(text, list)?.is_empty();
        if has("input", CACHE_SALT)? && lists_any && !has(list, port)? {
            upgraded += &added_line((list, port));
        }
    }
    Ok(upgraded)
}

/// Protobuf's text format adds a field that is written again to the list that it already has.
fn added_line((list, port): (&str, &Port)) -> String {
    format!("\n{list} {}\n", declaration(port))
}

/// Whether `present` is what some release of `init` wrote for the same settings as `new`. Their
/// spelling may differ, as `1024MiB` does from `1GiB`.
pub fn is_equivalent(present: &str, new: &str) -> bool {
    let meaning = |text: &str| {
        let mut parameters = pbtxt::parameters(text).ok()?;
        let others = parameters.remove(OTHER_MODELS);
        let layer = parameter_layer(parameters);
        let options = EngineOptions::from_layer(&layer).ok()?;
        // `render` writes each parameter on a line of its own, with no comment after it.
        let is_parameter = |line: &str| line.starts_with("parameters {") && line.ends_with("} }");
        let upgraded = upgrade(text).ok()?;
        let rest = upgraded.lines().filter(|line| !is_parameter(line) && !is_retired_tensor(line));
        let rest = rest.map(|line| line.trim_end_matches(',').to_owned());
        Some((options, Vec::from_iter(layer.into_keys()), others, Vec::from_iter(rest)))
    };
    meaning(present).is_some_and(|present| Some(present) == meaning(new))
}

/// Whether the line declares a tensor that an earlier release had and this one does not.
fn is_retired_tensor(line: &str) -> bool {
    let name = line.strip_prefix("  { name: \"").and_then(|rest| rest.split('"').next());
    name.is_some_and(|name| INPUTS.iter().chain(OUTPUTS).all(|port| port.name != name))
}

fn declaration(port: &Port) -> String {
    let (name, data_type, dims) = (port.name, config_type(port), port.dims);
    let optional = if port.is_optional_input() { " optional: true" } else { "" };
    format!("{{ name: \"{name}\" data_type: {data_type} dims: {dims:?}{optional} }}")
}

/// Adds the two tensors that the proxy needs to a config that an earlier `init` wrote, and returns
/// whether it changed anything. No other client uses them, so this is done even under
/// `--disable-auto-complete-config`.
pub fn add_proxy_tensors(config: &mut Value) -> bool {
    let has = |list: &Value, port: &Port| {
        list.as_array().into_iter().flatten().any(|tensor| tensor["name"] == port.name)
    };
    let (is_from_init, mut changed) = (has(&config["input"], CACHE_SALT), false);
    for (list, port) in [("input", WINGBEAT_FIELDS), ("output", WINGBEAT_REPLY)] {
        if is_from_init
            && !has(&config[list], port)
            && let Some(tensors) = config[list].as_array_mut()
        {
            tensors.push(declare(port));
            changed = true;
        }
    }
    changed
}

fn declare(port: &Port) -> Value {
    let mut tensor = json!({"name": port.name, "data_type": config_type(port), "dims": port.dims});
    if port.is_optional_input() {
        tensor["optional"] = true.into();
    }
    tensor
}

/// Fills in what a config leaves out, and returns whether it changed anything.
pub fn complete(config: &mut Value) -> bool {
    let is_empty = |list: &Value| list.as_array().is_none_or(Vec::is_empty);
    let (no_inputs, no_outputs) = (is_empty(&config["input"]), is_empty(&config["output"]));
    if no_outputs {
        config["output"] = OUTPUTS.iter().copied().map(declare).collect();
    }
    if no_inputs {
        config["input"] = INPUTS.iter().copied().map(declare).collect();
        if config["max_batch_size"].as_u64().unwrap_or(0) == 0 {
            config["max_batch_size"] = MAX_ROWS.into();
        }
        if config["name"] == STREAMING_MODEL && config["model_transaction_policy"].is_null() {
            config["model_transaction_policy"] = json!({"decoupled": true});
        }
    }
    no_inputs || no_outputs
}

fn config_type(port: &Port) -> String {
    match port.data_type {
        DataType::Bytes => "TYPE_STRING".into(),
        other => format!("TYPE_{}", other.name()),
    }
}

/// The settings that the backend reads from a model's config.
#[derive(Debug, PartialEq)]
pub struct BackendConfig {
    pub engine: EngineOptions,
    pub streams: bool,
    pub start_token: Option<u32>,
    pub end_token: Option<u32>,
}

/// Such a config's other parameters describe its weights, and the model's loader reads them.
pub fn is_for_fastertransformer(parameters: &BTreeMap<String, String>) -> bool {
    ["model_checkpoint_path", "tensor_para_size"].iter().any(|&key| parameters.contains_key(key))
}

impl BackendConfig {
    /// `path` is the folder that holds the config, and `version` the one that is being loaded.
    pub fn read(config: &Value, path: &Path, version: u64) -> Result<Self> {
        let text = |value: &Value| value.as_str().unwrap_or("").trim().to_owned();
        let listed = config["parameters"].as_object().into_iter().flatten();
        let folder = ModelFolder {
            path: path.into(),
            version,
            filename: text(&config["default_model_filename"]),
            parameters: listed.map(|(key, it)| (key.clone(), text(&it["string_value"]))).collect(),
        };
        let mut parameters = folder.parameters.clone();
        let mut token = |key| {
            let id = parameters.remove(key).map(|text| text.parse()).transpose();
            id.with_context(|| format!("the parameter {key} must be a token id"))
        };
        let (start_token, end_token) = (token("start_id")?, token("end_id")?);
        let (is_fastertransformers, mut layer) =
            (is_for_fastertransformer(&parameters), parameter_layer(parameters));
        layer.remove(OTHER_MODELS);
        if !is_fastertransformers {
            layer.keys().try_for_each(|name| check_parameter_name(name))?;
        }
        let variables = from_variables(&EngineOptions::flags());
        let mut engine = EngineOptions::from_layer(&variables.into_iter().chain(layer).collect())?;
        if let Some(source) = folder.source() {
            engine.name = folder.model_parameter().and_then(|(name, _)| name).map(Into::into);
            engine.source = Some(source);
        } else if is_fastertransformers || (engine.source.is_none() && folder.version_has_files()) {
            // Files that are no checkpoint must fail to load, not give way to the default model.
            let path = folder.version_path();
            engine.name = None;
            engine.source = Some(path.to_str().context("the path is not UTF-8")?.into());
        }
        folder.check_for_misplaced_checkpoint(engine.source())?;
        let streams = config["model_transaction_policy"]["decoupled"] == true;
        Ok(Self { engine, streams, start_token, end_token })
    }
}

/// Each of the engine's flags is also a parameter, in whose name `_` may stand for `-`.
fn parameter_layer(parameters: BTreeMap<String, String>) -> Layer {
    let assignment = |text| Assignment { text, origin: Origin::Parameter };
    parameters.into_iter().map(|(key, text)| (key.replace('_', "-"), assignment(text))).collect()
}

fn check_parameter_name(name: &str) -> Result<()> {
    if EngineOptions::setting(name).is_some() {
        return Ok(());
    }
    let known = EngineOptions::SETTINGS.iter().map(|setting| setting.name);
    let scored = known.map(|known| (strsim::jaro(name, known), known));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((0.7.., known)) => bail!("unknown parameter '{name}'; a similar one is '{known}'"),
        _ => bail!("unknown parameter '{name}'"),
    }
}

#[cfg(test)]
mod tests {
    use wingbeat_model::triton_folder::UNARY_MODEL;

    use super::*;

    fn read(parameters: &[(&str, &str)]) -> Result<BackendConfig> {
        let entry = |&(key, value): &(&str, &str)| (key.into(), json!({"string_value": value}));
        let parameters: serde_json::Map<_, _> = parameters.iter().map(entry).collect();
        BackendConfig::read(
            &json!({"parameters": parameters}),
            Path::new("/models/fastertransformer"),
            2,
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
        let expected = EngineOptions {
            source: Some("a/b".into()),
            kv_cache_size: Some(1 << 20),
            max_batch_tokens: Some(61),
            no_speculation: true,
            ..EngineOptions::default()
        };
        assert_eq!(options.unwrap().engine, expected);
    }

    #[test]
    fn every_setting_is_written_as_it_is_read() {
        let given = [
            ("model", "code=a/b"),
            ("device", "cuda:0,1"),
            ("dtype", "f16"),
            ("quantize", "int4"),
            ("threads", "3"),
            ("kv-cache-size", "1536MiB"),
            ("memory-share", "40"),
            ("max-batch-tokens", "61"),
            ("max-requests", "7"),
            ("no-prefix-cache", "true"),
            ("no-speculation", "true"),
        ];
        assert_eq!(given.len(), EngineOptions::SETTINGS.len());
        let written = read(&given).unwrap().engine.parameters();
        assert_eq!(written, given.map(|(name, text)| (name.to_owned(), text.to_owned())));
    }

    #[test]
    fn a_bad_parameter_is_named() {
        for (parameter, expected) in [
            (("dtyp", "f32"), "unknown parameter 'dtyp'; a similar one is 'dtype'"),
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
        assert_eq!(settings.engine.source(), "/models/fastertransformer/2");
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
