//! Describes the model that the proxy was given. It lists the names that Triton may serve it under,
//! and checks that the model that answers is the right one.

use std::fmt;
use std::sync::{Arc, Mutex, Once};
use std::time::Instant;

use tokio::task::spawn_blocking;
use wingbeat_core::Error;
use wingbeat_model::identity::Identity;
use wingbeat_model::model_list::to_name;
use wingbeat_model::triton_folder::{STREAMING_SUFFIX, UNARY_MODEL, triton_name};
use wingbeat_model::{Checkpoint, local_path, triton_folder};
use wingbeat_system::sync::lock;

/// A streaming model in Triton's repository.
#[derive(Clone, Default, PartialEq)]
pub struct TritonModel {
    pub name: String,
    /// With `None`, Triton takes the latest.
    pub version: Option<u64>,
}

pub struct ExpectedModel {
    source: String,
    /// The Triton models that may serve it, in the order in which they are asked.
    pub candidates: Vec<Arc<TritonModel>>,
    /// Each identity that its files have had, oldest first. When weights are replaced, Triton and
    /// its replicas serve the earlier ones until they are reloaded.
    identities: Mutex<Vec<Identity>>,
    /// When the files were last read. The lock is held while they are.
    last_read: tokio::sync::Mutex<Instant>,
    warned_of_no_weights: Once,
}

impl ExpectedModel {
    pub fn new(name: Option<&str>, source: &str, checkpoint: &Checkpoint) -> anyhow::Result<Self> {
        let identity = checkpoint.identity(name)?;
        let given = name.map(|name| (triton_name(name), None));
        let in_repository = triton_folder::model_at(&local_path(source))
            .map(|(name, version)| (name.trim_end_matches(STREAMING_SUFFIX).into(), version));
        // `init` names a model after its checkpoint by default, but the first has a fixed name.
        let usual = [triton_name(&to_name(&identity.checkpoint)), UNARY_MODEL.into()];
        let names = given.into_iter().chain(in_repository).chain(usual.map(|name| (name, None)));
        let mut candidates = Vec::new();
        for (name, version) in names {
            let model = Arc::new(TritonModel { name: name + STREAMING_SUFFIX, version });
            if !candidates.contains(&model) {
                candidates.push(model);
            }
        }
        Ok(Self {
            source: source.into(),
            candidates,
            identities: Mutex::new(vec![identity]),
            last_read: Instant::now().into(),
            warned_of_no_weights: Once::new(),
        })
    }

    /// Fails unless `served`, the identity that Triton's `model` reports, matches the expected one.
    pub async fn check(&self, model: &TritonModel, served: &Identity) -> Result<(), Error> {
        let matching = || lock(&self.identities).iter().find(|own| own.matches(served)).cloned();
        if matching().is_none() {
            self.reread().await;
        }
        if let Some(own) = matching() {
            if own.fingerprint.is_none() && (own.hub.is_none() || served.hub.is_none()) {
                self.warned_of_no_weights.call_once(|| {
                    log::warn!(
                        "taking Triton's {served} for {own} by its config alone, since the proxy \
                         has no weights to compare"
                    );
                });
            }
            return Ok(());
        }
        Err(Error::Unavailable(format!(
            "Triton's {model} is {served}, but the proxy was given {}; give both the same \
             --model, under the same name",
            self.latest()
        )))
    }

    fn latest(&self) -> Identity {
        lock(&self.identities).last().expect("there is an identity").clone()
    }

    /// Looks for new weights at the source. Concurrent callers share one read of the files.
    async fn reread(&self) {
        let asked = Instant::now();
        let mut last_read = self.last_read.lock().await;
        if *last_read > asked {
            return;
        }
        *last_read = Instant::now();
        let (source, latest) = (self.source.clone(), self.latest());
        let read = spawn_blocking(move || {
            let identity = Checkpoint::locate(&source)?.identity(latest.name.as_deref())?;
            // Weights that are being replaced may be missing for a moment, so that state is not
            // recorded.
            let is_whole = identity.fingerprint.is_some() || latest.fingerprint.is_none();
            anyhow::Ok(is_whole.then_some(identity))
        });
        match read.await.map_err(anyhow::Error::from).flatten() {
            Ok(Some(identity)) if !lock(&self.identities).contains(&identity) => {
                log::info!(
                    "{} is now {identity}; restart the proxy if its chat template or sampling \
                     defaults have changed too",
                    self.source
                );
                lock(&self.identities).push(identity);
            }
            Ok(_) => {}
            Err(error) => log::debug!("cannot look for new weights: {error:#}"),
        }
    }
}

impl fmt::Display for TritonModel {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.name)?;
        self.version.map_or(Ok(()), |version| write!(out, " version {version}"))
    }
}
