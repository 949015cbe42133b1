//! Writes the text of a `config.pbtxt`, and upgrades one that an earlier release wrote.

use std::fmt::Write;

use anyhow::Result;
use wingbeat_model::pbtxt;
use wingbeat_wire::schema::{
    CACHE_SALT, RESPONSE_INPUT_LENGTHS, TensorSpec, WINGBEAT_FIELDS, WINGBEAT_REPLY,
};

use super::parameters::{OTHER_MODELS, parameter_layer};
use super::{Interface, config_type};
use crate::config::engine::EngineOptions;
use crate::config::{Options, ProxyOptions};

/// The tensors that earlier releases did not write, oldest first, and the list that each is in.
const LATER_TENSORS: [(&str, &TensorSpec); 3] =
    [("input", WINGBEAT_FIELDS), ("output", RESPONSE_INPUT_LENGTHS), ("output", WINGBEAT_REPLY)];

/// The text of `config.pbtxt` for the model called `name`.
pub fn render(name: &str, interface: Interface, parameters: &[(String, String)]) -> String {
    let rows = interface.max_batch_size();
    let mut text = format!("name: \"{name}\"\nbackend: \"wingbeat\"\nmax_batch_size: {rows}\n");
    text += "instance_group [ { count: 1 kind: KIND_CPU } ]  # also on a GPU: see the device parameter\n";
    if interface != Interface::Unary {
        text += "model_transaction_policy { decoupled: true }\n";
    }
    for (key, value) in parameters {
        let [key, value] = [key, value].map(|text| text.as_bytes().escape_ascii());
        writeln!(text, "parameters {{ key: \"{key}\" value {{ string_value: \"{value}\" }} }}")
            .ok();
    }
    for (list, specs) in [("input", interface.inputs()), ("output", interface.outputs())] {
        let listed = specs.iter().filter(|&&spec| !LATER_TENSORS.contains(&(list, spec)));
        let lines: Vec<_> = listed.map(|spec| format!("  {}", declaration(spec))).collect();
        write!(text, "\n{list} [\n{}\n]\n", lines.join(",\n")).ok();
    }
    if interface == Interface::Text {
        return text;
    }
    // These come last, so that a new config equals an upgraded one.
    text + &LATER_TENSORS.map(added_line).concat()
}

/// Brings the text of a config from an earlier release up to date, and keeps all that it says.
/// FauxPilot's configs, and those that leave their inputs to the backend, need no change.
pub fn upgrade(text: &str) -> Result<String> {
    let has = |list, spec: &TensorSpec| {
        pbtxt::tensor_names(text, list).map(|names| names.iter().any(|name| name == spec.name))
    };
    let mut upgraded = text.to_owned();
    for (list, spec) in LATER_TENSORS {
        let lists_any = !pbtxt::tensor_names(text, list)?.is_empty();
        if has("input", CACHE_SALT)? && lists_any && !has(list, spec)? {
            upgraded += &added_line((list, spec));
        }
    }
    Ok(upgraded)
}

/// Protobuf's text format adds a field that is written again to the list that it already has.
fn added_line((list, spec): (&str, &TensorSpec)) -> String {
    format!("\n{list} {}\n", declaration(spec))
}

/// Whether `present` is what some release of `init` wrote for the same settings as `new`. Their
/// spelling may differ, as `1024MiB` does from `1GiB`. A text model that `--upgrade` added counts
/// too, although it has none of the proxy's settings.
pub fn is_equivalent(present: &str, new: &str) -> bool {
    let meaning = |text: &str, with_proxy_settings: bool| {
        let mut parameters = pbtxt::parameters(text).ok()?;
        let others = parameters.remove(OTHER_MODELS);
        let mut layer = parameter_layer(parameters);
        layer.retain(|name, _| with_proxy_settings || ProxyOptions::setting(name).is_none());
        let options = EngineOptions::from_layer(&layer).ok()?;
        // `render` writes each parameter on a line of its own, with no comment after it.
        let is_parameter = |line: &str| line.starts_with("parameters {") && line.ends_with("} }");
        let upgraded = upgrade(text).ok()?;
        let rest =
            upgraded.lines().filter(|line| !is_parameter(line) && !is_retired_tensor(line, new));
        let rest = rest.map(|line| line.trim_end_matches(',').to_owned());
        // The engine's settings are compared by their meaning above, and any others by their text.
        let is_engines = |name: &str| EngineOptions::setting(name).is_some();
        let given =
            layer.into_iter().map(|(name, it)| ((!is_engines(&name)).then_some(it.text), name));
        Some((options, Vec::from_iter(given), others, Vec::from_iter(rest)))
    };
    let present = meaning(present, true);
    present.is_some() && (present == meaning(new, true) || present == meaning(new, false))
}

/// Whether the line declares a tensor that the config `new` no longer has.
fn is_retired_tensor(line: &str, new: &str) -> bool {
    let name = line.strip_prefix("  { name: ").and_then(|rest| rest.split(' ').next());
    name.is_some_and(|name| !new.contains(&format!("{{ name: {name} ")))
}

fn declaration(spec: &TensorSpec) -> String {
    let (name, data_type, dims) = (spec.name, config_type(spec), spec.dims);
    let optional = if spec.is_optional_input() { " optional: true" } else { "" };
    format!("{{ name: \"{name}\" data_type: {data_type} dims: {dims:?}{optional} }}")
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use wingbeat_model::triton_folder::UNARY_MODEL;

    use super::*;

    #[test]
    fn the_shipped_configs_are_what_init_writes() {
        for interface in Interface::ALL {
            let name = &interface.name(UNARY_MODEL);
            let root = Path::new(env!("CARGO_MANIFEST_DIR"));
            let path = root.join("model_repository").join(name).join("config.pbtxt");
            assert_eq!(std::fs::read_to_string(path).unwrap(), render(name, interface, &[]));
        }
    }
}
