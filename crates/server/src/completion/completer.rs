//! Runs jobs on a generator. It knows nothing of HTTP, so the terminal uses it too.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::FutureExt;
use tokio::sync::watch;
use wingbeat_core::{Error, Sampling, WORKING_MEMORY};
use wingbeat_text::TextModel;

use super::defaults::{Defaults, Purpose};
use super::grammars;
use super::job::Settings;
use super::plan::Plan;
use super::planner::Planner;
use super::precompute::Precomputer;
use super::run::Run;
use crate::backend::{Description, Generator};

pub struct Completer {
    /// What requests and replies call the model.
    pub name: Arc<str>,
    pub text: Arc<TextModel>,
    pub(crate) generator: Arc<dyn Generator>,
    pub(crate) precomputer: Arc<Precomputer>,
    defaults: Defaults,
    logged_editor_context: AtomicUsize,
    abandoned: watch::Sender<bool>,
}

impl Completer {
    pub fn new(
        name: Option<&str>,
        text: TextModel,
        generator: Arc<dyn Generator>,
        defaults: Defaults,
    ) -> Self {
        Self {
            name: name.unwrap_or(&text.card.name).into(),
            text: Arc::new(text),
            generator,
            precomputer: Arc::default(),
            defaults,
            logged_editor_context: AtomicUsize::new(0),
            abandoned: watch::Sender::new(false),
        }
    }

    pub async fn planner(&self) -> Result<Planner, Error> {
        let Description { bounds, editor_context, .. } = self.generator.describe().await?;
        let card = &self.text.card;
        if bounds.vocab_size != card.vocab_size {
            return Err(Error::Unavailable(format!(
                "Triton's model has {} tokens in its vocabulary and {} has {}; \
                 give the proxy the same --model as Triton",
                bounds.vocab_size, card.name, card.vocab_size
            )));
        }
        let editor_context = self.defaults.editor_context.unwrap_or(editor_context);
        // Triton may start after the proxy, or come back with another device.
        if self.logged_editor_context.swap(editor_context, Ordering::Relaxed) != editor_context {
            log::info!(
                "an editor's prompt gets at most {editor_context} tokens (--editor-context)"
            );
        }
        Ok(Planner {
            text: self.text.clone(),
            bounds,
            editor_context,
            defaults: self.defaults,
            group: None,
            sender: 0,
        })
    }

    pub async fn start(&self, mut plan: Plan) -> Result<Run, Error> {
        let bytes = plan.working_bytes(self.generator.prompt_copies());
        let mut memory = WORKING_MEMORY.take(bytes, plan.is_from_editor())?;
        let sources = grammars::compile(&self.text, plan.structures, &mut plan.requests).await?;
        if let copies @ 1.. = sources * self.generator.prompt_copies() {
            memory.merge(WORKING_MEMORY.take(copies, false)?);
        }
        let submitted = self.generator.submit(plan.requests, plan.call).await?;
        let mut flag = self.abandoned.subscribe();
        let abandoned = async move { flag.wait_for(|&abandoned| abandoned).await.is_ok() };
        let (name, text) = (self.name.clone(), self.text.clone());
        Ok(Run::new(name, text, plan.choices, submitted, plan.groups, memory, abandoned))
    }

    /// Logs the settings that a request gets when it names none.
    pub fn log_defaults(&self) {
        let of = |purpose| {
            self.defaults.sampling(&self.text.card.sampling, &Settings::default(), purpose)
        };
        let Sampling { temperature, top_k, top_p, min_p, repetition_penalty, .. } =
            of(Purpose::Other);
        let at_cursor = of(Purpose::Suggestion).temperature;
        log::info!(
            "sampling defaults: temperature {temperature} ({at_cursor} at a cursor), \
             top_k {top_k}, top_p {top_p}, min_p {min_p}, repetition_penalty {repetition_penalty}"
        );
        match self.text.fim_family() {
            Some(family) => log::info!("filling in the middle in the format of {family}"),
            None => log::info!("the model cannot fill in the middle, so suffixes are ignored"),
        }
        if let Some(family) = self.text.chat.call_family() {
            log::info!("calling tools in the format of {family}");
        }
        for warning in [self.text.fim_warning(), self.text.chat.fault()].into_iter().flatten() {
            log::warn!("{warning}");
        }
        // This logs the editor's context if it is known already, and does not wait for Triton.
        self.planner().now_or_never();
    }

    /// Whether a completion would succeed.
    pub(crate) async fn health(&self) -> Result<(), Error> {
        self.generator.health().await?;
        self.planner().await.map(drop)
    }

    /// This must be awaited before the process exits, once every run has been dropped.
    pub async fn settle(&self) {
        self.precomputer.clear();
        self.generator.settle().await;
    }

    /// Ends every run with an error.
    pub(crate) fn abandon(&self) {
        self.abandoned.send_replace(true);
    }
}
