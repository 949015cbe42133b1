//! Locates a model by name, in any of the supported storage formats.

pub mod card;
pub mod config;
pub mod files;
pub mod fingerprint;
pub mod identity;
pub mod model_list;
pub mod ollama;
pub mod progress;
pub mod read;
pub mod triton_folder;
pub mod watch;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use config::Config;
use files::{Files, Location};
use ollama::OllamaModel;
use serde_json::Value;

use self::identity::{Fingerprint, HubSource, Identity};
use crate::architecture::rope;
use crate::families::Family;
use crate::gguf::{Gguf, names};
use crate::hub::{Commit, HubName};
use crate::store::{Method, Store, WeightFile, WeightFiles};
use crate::{Card, Model, fauxpilot, gguf, read_json, tokenizer};

/// A model's files. Those of a hub repository are each fetched when first needed.
pub struct Checkpoint {
    files: Files,
    form: Form,
    /// The model's entry in Ollama's store, if it was named with `ollama:`.
    ollama: Option<OllamaModel>,
}

/// What a checkpoint is looked up for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Wanted {
    Model,
    Tokenizer,
}

impl Wanted {
    /// Whether `files` contains the wanted item in `transformers`' format.
    fn is_in(self, files: &Files) -> bool {
        self == Self::Tokenizer && files.has("tokenizer.json") || Store::is_in(files)
    }
}

enum Form {
    Transformers,
    FauxPilot(fauxpilot::Folder),
    Gguf(Gguf),
}

/// A `tokenizer.json`: either a file, or equivalent content built from another format.
pub enum TokenizerJson {
    File(PathBuf),
    Built(Value),
}

/// Expands a leading `~/`, since no shell has done so for a name from a config or environment file.
pub fn local_path(name: &str) -> PathBuf {
    match (name.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => PathBuf::from(name),
    }
}

/// A name with no owner that is not on the hub may be meant for Ollama, as `qwen2.5-coder:1.5b` is.
fn with_ollama_hint(name: &HubName, error: anyhow::Error) -> anyhow::Error {
    let HubName { id, quantization: tag, .. } = name;
    let written = tag.as_ref().map_or(id.clone(), |tag| format!("{id}:{tag}"));
    let is_in_ollama = OllamaModel::find(&written).is_ok();
    if !is_in_ollama && (id.contains('/') || tag.is_none()) {
        return error;
    }
    let first_step =
        if is_in_ollama { String::new() } else { format!("run `ollama pull {written}` and ") };
    anyhow!(
        "{written} cannot be downloaded from the hub, and looks like an Ollama model; \
         {first_step}name it as {}{written}",
        ollama::PREFIX
    )
}

impl Checkpoint {
    /// `name` is a hub id, a Hugging Face or FauxPilot folder, a GGUF file, a model of Ollama's, or
    /// a model's folder in a Triton repository.
    pub fn locate(name: &str) -> Result<Self> {
        Self::find(name, Wanted::Model)
    }

    /// Like [`Self::locate`], when only the tokenizer is needed. A `tokenizer.json` is then
    /// preferred to any GGUF.
    pub fn locate_tokenizer(name: &str) -> Result<Self> {
        Self::find(name, Wanted::Tokenizer)
    }

    fn find(name: &str, wanted: Wanted) -> Result<Self> {
        let served = triton_folder::source_of(&local_path(name))?;
        let name = served.as_deref().unwrap_or(name);
        let path = local_path(name);
        if path.is_dir() {
            return Self::of(Files::new(Location::Folder(path)), None, wanted);
        }
        if path.exists() {
            return Self::of_file(&path);
        }
        if let Some(name) = name.strip_prefix(ollama::PREFIX) {
            let model = OllamaModel::find(name)?;
            let gguf =
                Self::of_gguf(Files::new(Location::Alone(model.name.clone())), &[model.gguf()?])?;
            return Ok(Self { ollama: Some(model), ..gguf });
        }
        ensure!(!names::is_gguf(name), "there is no file {name}");
        let not_found = || format!("{name:?} is neither a folder nor a hub id such as owner/model");
        Self::on_hub(&HubName::parse(name).with_context(not_found)?, Commit::Cached, wanted)
    }

    /// Passes the hub's latest commit of `name` to `fetch`, and makes it the current one in the
    /// cache if that succeeds. Returns that commit and the previous one.
    pub fn pull(
        name: &str,
        fetch: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<(String, Option<String>)> {
        let name = HubName::parse(name).context("that is not a hub id such as owner/model")?;
        let checkpoint = Self::on_hub(&name, Commit::Latest, Wanted::Model)?;
        fetch(&checkpoint)?;
        let Location::Hub(repository) = &checkpoint.files.place else {
            bail!("{name} is a folder")
        };
        // Also update the other GGUFs that were already downloaded, so that they still work
        // offline.
        let others = repository.current_names().into_iter().filter(|name| names::is_gguf(name));
        others.map(|name| checkpoint.files.get(&name)).try_for_each(|fetched| fetched.map(drop))?;
        Ok((repository.commit().into(), repository.make_current()?))
    }

    fn on_hub(name: &HubName, commit: Commit, wanted: Wanted) -> Result<Self> {
        let files = Files::on_hub(name, commit).map_err(|error| with_ollama_hint(name, error))?;
        Self::of(files, name.quantization.as_deref(), wanted)
    }

    /// Detects the checkpoint's format. It picks a GGUF from `files` if `quantization` is given, or
    /// if the `transformers` files lack what is wanted.
    pub(crate) fn of(files: Files, quantization: Option<&str>, wanted: Wanted) -> Result<Self> {
        if let Location::Folder(path) = &files.place
            && let Some(folder) = fauxpilot::Folder::find(path, &files.watch)?
        {
            return Ok(Self { files, form: Form::FauxPilot(folder), ollama: None });
        }
        let listed =
            if quantization.is_none() && wanted.is_in(&files) { Vec::new() } else { files.names() };
        if quantization.is_none() && !listed.iter().any(|name| names::is_gguf(name)) {
            return Ok(Self { files, form: Form::Transformers, ollama: None });
        }
        let chosen = names::choose(&listed, quantization)
            .with_context(|| format!("cannot use {}", files.name()))?;
        let parts = names::parts(chosen);
        if let (Location::Hub(repository), Wanted::Model) = (&files.place, wanted) {
            for part in &parts {
                repository.check_start(part, gguf::HEADER_BYTES, gguf::check_header)?;
            }
        }
        let parts = parts.iter().map(|part| files.require(part)).collect::<Result<Vec<_>>>()?;
        Self::of_gguf(files, &parts)
    }

    fn of_file(path: &Path) -> Result<Self> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        // Ollama's files have no extension, and the hub cache's have none once links are followed.
        ensure!(
            names::is_gguf(&name) || path.extension().is_none(),
            "{} is a file; give the folder that holds config.json and the weights, or a GGUF",
            path.display()
        );
        let parts: Vec<_> =
            names::parts(&name).iter().map(|part| path.with_file_name(part)).collect();
        Self::of_gguf(Files::new(Location::Alone(names::stem(&name).0.into())), &parts)
    }

    fn of_gguf(files: Files, parts: &[PathBuf]) -> Result<Self> {
        Ok(Self { form: Form::Gguf(Gguf::open(parts, &files.watch)?), files, ollama: None })
    }

    /// A FauxPilot folder has no tokenizer.
    pub fn is_fauxpilot(&self) -> bool {
        matches!(self.form, Form::FauxPilot(_))
    }

    /// The local path of one of the checkpoint's files, if it has that file. A GGUF has no others.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        if let Form::Gguf(_) = self.form { Ok(None) } else { self.files.get(name) }
    }

    pub fn tokenizer(&self) -> Result<Option<TokenizerJson>> {
        Ok(match (&self.form, self.file("tokenizer.json")?) {
            (Form::Gguf(gguf), _) => Some(TokenizerJson::Built(gguf.tokenizer()?)),
            (_, Some(path)) => Some(TokenizerJson::File(path)),
            (Form::FauxPilot(_), None) => None,
            (Form::Transformers, None) => {
                tokenizer::from_older_files(&self.files)?.map(TokenizerJson::Built)
            }
        })
    }

    /// The content of `tokenizer_config.json` or its GGUF equivalent, or null if there is none.
    pub fn tokenizer_config(&self) -> Result<Value> {
        match &self.form {
            Form::Gguf(gguf) => gguf.tokenizer_config(),
            _ => {
                self.file("tokenizer_config.json")?.map_or(Ok(Value::Null), |path| read_json(&path))
            }
        }
    }

    /// Gives `None` if the checkpoint has no tokenizer that can be read. It can be served anyway.
    pub fn tokenizer_fingerprint(&self) -> Option<u64> {
        let fingerprint =
            self.tokenizer().transpose()?.and_then(|tokenizer| tokenizer.fingerprint());
        let warn = |error: &_| log::warn!("cannot compare the model's tokenizer: {error:#}");
        fingerprint.inspect_err(warn).ok()
    }

    /// `name` is the one that the user gave the model. No weights are downloaded for this.
    pub fn identity(&self, name: Option<&str>) -> Result<Identity> {
        let config = Fingerprint::of_config(match &self.form {
            Form::Transformers => read_json(&self.files.require("config.json")?)?,
            Form::FauxPilot(folder) => folder.config()?.into_json(),
            // A GGUF's config is in its header, which the fingerprint of the weights covers.
            Form::Gguf(_) => Value::Null,
        });
        // A repository of GGUFs holds several models, which only their weights tell apart.
        let hub = match (&self.files.place, &self.form) {
            (Location::Hub(repository), Form::Transformers) => Some(HubSource {
                name: format!("{}@{}", repository.id(), repository.revision()),
                commit: repository.commit().into(),
            }),
            _ => None,
        };
        let weights = self.weight_files().ok();
        Ok(Identity {
            checkpoint: self.card()?.name,
            name: name.map(Into::into),
            fingerprint: weights.map(|files| files.fingerprint(config)).transpose()?,
            config,
            hub,
        })
    }

    /// Fails if any weight file is missing from this machine or is incomplete.
    pub fn weight_files(&self) -> Result<WeightFiles> {
        match &self.form {
            Form::Transformers => Store::weight_files(&self.files),
            Form::FauxPilot(folder) => {
                // Each file holds one tensor.
                let open = |path: &PathBuf| {
                    Ok(WeightFile { file: self.files.watch.add(path)?, tensor_starts: vec![0] })
                };
                folder.weight_paths()?.iter().map(open).collect::<Result<_>>().map(WeightFiles)
            }
            Form::Gguf(gguf) => Ok(gguf.parts.clone()),
        }
    }

    pub fn card(&self) -> Result<Card> {
        let ((_, config), name) = (self.family()?, self.files.name());
        match &self.form {
            Form::Transformers => Card::read(&name, &config, &self.files),
            Form::FauxPilot(folder) => {
                Card::read(&folder.name().unwrap_or(name), &config, &self.files)
            }
            Form::Gguf(gguf) => {
                let card = Card::read(&name, &config, &Files::new(Location::Alone(name.clone())))?;
                let card = Card { sampling: gguf.sampling()?, ..card };
                self.ollama.iter().try_fold(card, |card, model| model.add_settings(card))
            }
        }
    }

    /// The hub's parameter count, for a model whose weights have not been downloaded yet.
    pub fn parameters_to_download(&self) -> Option<usize> {
        match (&self.files.place, &self.form) {
            (Location::Hub(repository), Form::Transformers) => repository.parameters_to_download(),
            _ => None,
        }
    }

    /// A lower estimate of the bits per weight, if the config says that the model is quantised.
    pub fn quantised_bits(&self) -> Option<usize> {
        Some(Method::of(&self.family().ok()?.1).ok()??.usual_bits())
    }

    /// Checks every weight's name and shape, and reads only the small ones.
    pub fn model(&self) -> Result<Model> {
        let (family, config) = self.family()?;
        // Refuses an unknown rotary type before the weights are downloaded.
        rope::context_length(&config)?;
        let store = match &self.form {
            Form::Transformers => Store::open(&self.files, &config)?,
            Form::FauxPilot(folder) => folder.store(&config, &self.files.watch)?,
            Form::Gguf(gguf) => gguf.store(&config)?,
        };
        family.build(&config, &store)
    }

    /// Passes the model to `open`, and fails if any of its files has changed by the end. Such a
    /// change is the likely cause of any other error, so it is reported first.
    pub fn load<T>(&self, open: impl FnOnce(Model) -> Result<T>) -> Result<T> {
        let opened = self.model().and_then(open);
        self.check_unchanged().and(opened)
    }

    /// Fails if a file has changed since it was first accessed.
    pub fn check_unchanged(&self) -> Result<()> {
        self.files.watch.check()
    }

    fn family(&self) -> Result<(&'static Family, Config)> {
        Family::of(match &self.form {
            Form::Transformers
                if !self.files.has("config.json") && self.files.has("adapter_config.json") =>
            {
                bail!(
                    "it is a LoRA adapter, not a whole model; merge it into its base model, as with PEFT's \
                 merge_and_unload, and serve the result"
                )
            }
            Form::Transformers => Config::read(&self.files.require("config.json")?)?,
            Form::FauxPilot(folder) => folder.config()?,
            Form::Gguf(gguf) => gguf.config()?,
        })
    }
}

impl TokenizerJson {
    pub fn fingerprint(&self) -> Result<u64> {
        match self {
            Self::File(path) => fingerprint::hash(&read_json(path)?)
                .with_context(|| format!("{} holds no vocabulary", path.display())),
            Self::Built(tokenizer) => {
                fingerprint::hash(tokenizer).context("the tokenizer has no vocabulary")
            }
        }
    }
}
