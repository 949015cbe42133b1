//! Reads a config's parameters into the backend's settings.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail};
use serde_json::Value;
use wingbeat_model::triton_folder::ModelFolder;
use wingbeat_wire::schema::text::TEXT_INPUT;

use super::{declares, unary_of_text_model};
use crate::config::engine::EngineOptions;
use crate::config::setting::{Assignment, Layer, Origin, from_variables};
use crate::config::{Options, ProxyOptions};

/// The first model's parameter that lists the repository's others in order, for `wingbeat launch`.
pub const OTHER_MODELS: &str = "other-models";

/// The unary models that [`OTHER_MODELS`] lists. An entry that is not a folder's name is left out.
pub fn other_models(parameters: &BTreeMap<String, String>) -> impl Iterator<Item = &str> {
    let names = parameters.get(OTHER_MODELS).into_iter().flat_map(|list| list.split(','));
    names.map(str::trim).filter(|name| !name.is_empty() && !name.contains('/') && *name != "..")
}

/// The settings that the backend reads from a model's config.
pub struct BackendConfig {
    pub engine: EngineOptions,
    /// Only a text model has these. They have the same meaning as the proxy's flags.
    pub text: Option<ProxyOptions>,
    pub streams: bool,
    pub start_token: Option<u32>,
    pub end_token: Option<u32>,
}

/// Whether the config was written for FasterTransformer. Its other parameters then describe its
/// weights, and the model's loader reads them.
pub fn is_for_fastertransformer(parameters: &BTreeMap<String, String>) -> bool {
    ["model_checkpoint_path", "tensor_para_size"].iter().any(|&key| parameters.contains_key(key))
}

impl BackendConfig {
    /// `path` is the folder that holds the config, and `version` the one that is being loaded.
    pub fn read(config: &Value, path: &Path, version: u64) -> Result<Self> {
        let text = |value: &Value| value.as_str().unwrap_or("").trim().to_owned();
        let listed = config["parameters"].as_object().into_iter().flatten();
        let mut folder = ModelFolder {
            path: path.into(),
            version,
            filename: text(&config["default_model_filename"]),
            parameters: listed.map(|(key, it)| (key.clone(), text(&it["string_value"]))).collect(),
        };
        let is_text = declares(&config["input"], TEXT_INPUT);
        if is_text {
            share_unary_models_weights(&mut folder);
        }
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
            layer.keys().try_for_each(|name| check_parameter_name(name, is_text))?;
        }
        let variables = from_variables(&[EngineOptions::flags(), ProxyOptions::flags()].concat());
        let layer = variables.into_iter().chain(layer).collect();
        let mut engine = EngineOptions::from_layer(&layer)?;
        let text = is_text.then(|| ProxyOptions::from_layer(&layer)).transpose()?;
        if let Some(source) = folder.source() {
            engine.name = folder.model_parameter().and_then(|(name, _)| name).map(Into::into);
            engine.source = Some(source);
        } else if is_fastertransformers || (engine.source.is_none() && folder.version_has_files()) {
            // If the version's folder holds files that are not a checkpoint, the load must fail.
            // Serving the default model in their place would hide the mistake.
            let path = folder.version_path();
            engine.name = None;
            engine.source = Some(path.to_str().context("the path is not UTF-8")?.into());
        }
        folder.check_for_misplaced_checkpoint(engine.source())?;
        let streams = config["model_transaction_policy"]["decoupled"] == true;
        Ok(Self { engine, text, streams, start_token, end_token })
    }
}

/// A text model with no files of its own looks for weights in its unary model's folder, as a
/// streaming model does. So one copy serves all three.
fn share_unary_models_weights(folder: &mut ModelFolder) {
    let is_inside =
        |source: &str| Path::new(source).is_relative() && folder.path.join(source).exists();
    let has_own = folder.version_has_files()
        || folder.model_parameter().is_some_and(|(_, source)| is_inside(source));
    let unary = folder.path.file_name().and_then(|name| unary_of_text_model(name.to_str()?));
    if let Some(unary) = unary.map(|name| folder.path.with_file_name(name))
        && unary.is_dir()
        && !has_own
    {
        folder.path = unary;
    }
}

/// Each of the engine's flags is also a parameter, in whose name `_` may stand for `-`.
pub(super) fn parameter_layer(parameters: BTreeMap<String, String>) -> Layer {
    let assignment = |text| Assignment { text, origin: Origin::Parameter };
    parameters.into_iter().map(|(key, text)| (key.replace('_', "-"), assignment(text))).collect()
}

fn check_parameter_name(name: &str, is_text: bool) -> Result<()> {
    let for_text = ProxyOptions::SETTINGS.iter().map(|setting| setting.name);
    let known = EngineOptions::SETTINGS.iter().map(|setting| setting.name);
    let known = known.chain(for_text.filter(|name| is_text && *name != "triton"));
    if known.clone().any(|known| known == name) {
        return Ok(());
    }
    let scored = known.map(|known| (strsim::jaro(name, known), known));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((0.7.., known)) => bail!("unknown parameter '{name}'; a similar one is '{known}'"),
        _ => bail!("unknown parameter '{name}'"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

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
            ("idle-timeout", "90"),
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
            let error = read(&[parameter]).err().unwrap().to_string();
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
}
