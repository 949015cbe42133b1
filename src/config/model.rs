//! The settings of one model.

use std::collections::BTreeSet;

use anyhow::Result;
use clap::ValueEnum;
use wingbeat_core::EDITOR_CONTEXT_RANGE;
use wingbeat_server::Defaults;
use wingbeat_text::BegunLines;

use super::engine::EngineOptions;
use super::setting::{Form, Layer, Options, Setting, parse_number, parse_switch};

#[derive(Clone)]
pub struct ModelConfig {
    pub proxy: ProxyOptions,
    pub engine: EngineOptions,
    /// The settings that were given for this model alone, in its table of the config file.
    pub(super) own: BTreeSet<String>,
    /// All of its settings that were given anywhere.
    given: Layer,
}

impl ModelConfig {
    pub(super) fn resolve(shared: &Layer, own: &Layer) -> Result<Self> {
        let all = shared.clone().into_iter().chain(own.clone()).collect();
        Ok(Self {
            proxy: ProxyOptions::from_layer(&all)?,
            engine: EngineOptions::from_layer(&all)?,
            own: own.keys().cloned().collect(),
            given: all,
        })
    }

    /// The engine's settings as Triton's parameters. A default is left out, so that Triton's own
    /// variables still apply, unless the user asked for it.
    pub fn triton_parameters(&self) -> Vec<(String, String)> {
        let defaults = EngineOptions::default().parameters();
        let mut parameters = self.engine.parameters();
        parameters.retain(|each| self.given.contains_key(&each.0) || !defaults.contains(each));
        parameters
    }

    /// The proxy's settings that were given, as parameters of Triton's text model.
    pub fn text_parameters(&self) -> Vec<(String, String)> {
        let is_for_text = |name: &str| name != "triton" && ProxyOptions::setting(name).is_some();
        let given = self.given.iter().filter(|(name, _)| is_for_text(name));
        given.map(|(name, assignment)| (name.clone(), assignment.text.clone())).collect()
    }
}

/// The settings that the proxy applies to one model, wherever its engine runs.
#[derive(Clone, Default)]
pub struct ProxyOptions {
    pub triton: Option<String>,
    pub tokenizer: Option<String>,
    pub defaults: Defaults,
}

impl Options for ProxyOptions {
    const SETTINGS: &'static [Setting<Self>] = &[
        Setting {
            name: "temperature",
            form: Form::Value("T"),
            help: "The temperature of requests that name none, next edits aside [default: 0.2 at a cursor; otherwise the model's, or 1]",
            set: |options, text| {
                let number = text.trim().parse().ok().filter(|it| (0.0..=f32::MAX).contains(it));
                options.defaults.temperature = Some(number.ok_or("use a number of 0 or more")?);
                Ok(())
            },
        },
        Setting {
            name: "triton",
            form: Form::Value("HOST:PORT"),
            help: "Generate on this Triton server's gRPC port, and load only the tokenizer and configs here",
            set: |options, text| {
                options.triton = Some(text.into());
                Ok(())
            },
        },
        Setting {
            name: "tokenizer",
            form: Form::Value("HUB_ID|PATH"),
            help: "A hub id, a folder or a tokenizer.json [default: the model's own]",
            set: |options, text| {
                options.tokenizer = Some(text.into());
                Ok(())
            },
        },
        Setting {
            name: "editor-context",
            form: Form::Value("TOKENS"),
            help: "The most tokens around a cursor that go into a prompt; fewer make a file's first suggestion faster [default: 1024 to 8192, by device and model]",
            set: |options, text| {
                options.defaults.editor_context = Some(parse_number(text, EDITOR_CONTEXT_RANGE)?);
                Ok(())
            },
        },
        Setting {
            name: "begun-lines",
            form: Form::Value("middle|prefix"),
            help: "Where the last lines before a cursor go in a fill-in-the-middle prompt: after the middle marker, so that a keystroke computes only a few tokens, or in the prefix, as most clients put them [default: middle; prefix if the model's format has the suffix first, or if token healing is off]",
            set: |options, text| {
                let place = BegunLines::from_str(text, true).map_err(|_| "use middle or prefix")?;
                options.defaults.begun_lines = Some(place);
                Ok(())
            },
        },
        Setting {
            name: "no-precompute",
            form: Form::Switch,
            help: "Do not use an editor's pauses to compute its likely next prompt; answers stay the same",
            set: |options, text| {
                parse_switch(text).map(|is_on| options.defaults.no_precompute = is_on)
            },
        },
    ];
}
