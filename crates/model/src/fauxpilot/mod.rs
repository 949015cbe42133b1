//! FauxPilot's model folders: GPT-J as FasterTransformer stores it, described by a Triton config.
//! They become a GPT-J config and GPT-J's weight names, and then load like any other checkpoint.

pub mod pbtxt;
mod weights;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use crate::checkpoint::config::Config;
use crate::checkpoint::read::{entries, read_text};
use crate::checkpoint::triton_folder::{ModelFolder, version_number};
use crate::checkpoint::watch::Watch;

pub struct Folder {
    /// The folder that contains `config.pbtxt`.
    path: PathBuf,
    version: u64,
    parameters: Config,
}

impl Folder {
    /// `path` is the Triton repository, the model's folder in it, or a subfolder of that.
    pub fn find(path: &Path, watch: &Watch) -> Result<Option<Self>> {
        if path.join("config.json").exists() {
            return Ok(None);
        }
        let path =
            path.canonicalize().with_context(|| format!("cannot read {}", path.display()))?;
        let inside = path.join("fastertransformer");
        let mut places = inside.ancestors().take(4);
        let Some(path) = places.find(|place| place.join("config.pbtxt").is_file()) else {
            return Ok(None);
        };
        let named_version = inside.ancestors().take_while(|&each| each != path).last();
        let file = path.join("config.pbtxt");
        watch.add(&file)?;
        let found = pbtxt::parameters(&read_text(&file)?)
            .with_context(|| format!("{} is malformed", file.display()))?;
        // Without these parameters it is not a FasterTransformer config.
        if !found.contains_key("tensor_para_size") && !found.contains_key("head_num") {
            return Ok(None);
        }
        let typed = |text: String| text.trim().parse::<i64>().map_or(text.into(), Value::from);
        let fields = found.into_iter().map(|(key, text)| (key, typed(text))).collect();
        let parameters = Config::new(&file.to_string_lossy(), fields);
        let version = match named_version.and_then(version_number) {
            Some(version) => version,
            None => ModelFolder::read(path)?.version,
        };
        Ok(Some(Self { path: path.into(), version, parameters }))
    }

    pub fn name(&self) -> Option<String> {
        self.parameters.get("model_name").ok().flatten()
    }

    /// The equivalent of the model's `config.json`.
    pub fn config(&self) -> Result<Config> {
        let parameters = &self.parameters;
        ensure!(
            parameters.get::<String>("model_type")?.is_none_or(|kind| kind == "GPT-J"),
            parameters.fault("model_type", "only FasterTransformer's GPT-J folders are read")
        );
        let heads = parameters.size("head_num")?;
        let sizes = [
            ("n_head", heads),
            ("n_embd", heads * parameters.size("size_per_head")?),
            ("n_inner", parameters.size("inter_size")?),
            ("n_layer", parameters.size("decoder_layers")?),
            ("n_positions", parameters.optional_size("max_seq_len")?.unwrap_or(2048)),
            ("rotary_dim", parameters.size("rotary_embedding")?),
            ("vocab_size", parameters.size("vocab_size")?),
        ];
        let mut fields = Map::from_iter(sizes.map(|(key, size)| (key.into(), size.into())));
        fields.insert("model_type".into(), "gptj".into());
        for (key, own) in [("bos_token_id", "start_id"), ("eos_token_id", "end_id")] {
            fields.extend(parameters.get::<u32>(own)?.map(|id| (key.into(), id.into())));
        }
        Ok(Config::new("the model that config.pbtxt describes", fields))
    }

    pub fn weight_paths(&self) -> Result<Vec<PathBuf>> {
        let shards = self.parameters.optional_size("tensor_para_size")?.unwrap_or(1);
        let mut paths = entries(&self.weights_folder(shards)?);
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "bin"));
        ensure!(!paths.is_empty(), "{} has no weights", self.path.display());
        Ok(paths)
    }

    /// The config's path refers to a container, so the folder's own files take precedence. A
    /// version with no weights of its own uses those of version 1.
    fn weights_folder(&self, shards: usize) -> Result<PathBuf> {
        let stated = self.parameters.get::<String>("model_checkpoint_path")?.unwrap_or_default();
        let usual = PathBuf::from(format!("{shards}-gpu"));
        let names = Path::new(&stated).file_name().map(Path::new).into_iter().chain([&*usual]);
        let versions = [self.version, 1].map(|version| self.path.join(version.to_string()));
        let own = versions.iter().flat_map(|version| names.clone().map(|name| version.join(name)));
        let elsewhere = (!stated.is_empty()).then(|| self.path.join(&stated));
        match own.chain(elsewhere).find(|path| path.is_dir()) {
            Some(folder) => Ok(folder),
            None => bail!(
                "the weights are neither in {} nor in {stated:?}",
                versions[0].join(&usual).display()
            ),
        }
    }
}
