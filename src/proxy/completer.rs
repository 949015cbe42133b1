//! Runs jobs on a generator. It knows nothing of HTTP, so the terminal uses it too.

use std::sync::Arc;

use tokio::sync::watch;

use super::generator::Generator;
use super::plan::{Plan, Planner};
use super::run::Run;
use crate::generation::Error;
use crate::text::TextModel;

pub struct Completer {
    pub text: Arc<TextModel>,
    pub(super) generator: Arc<dyn Generator>,
    editor_context: usize,
    abandoned: watch::Sender<bool>,
}

impl Completer {
    /// `editor_context` is the most tokens in a prompt that is laid out for a cursor.
    pub fn new(text: TextModel, generator: Arc<dyn Generator>, editor_context: usize) -> Self {
        Self {
            text: Arc::new(text),
            generator,
            editor_context,
            abandoned: watch::Sender::new(false),
        }
    }

    pub async fn planner(&self) -> Result<Planner, Error> {
        let (bounds, card) = (self.generator.bounds().await?, &self.text.card);
        if bounds.vocab_size != card.vocab_size {
            return Err(Error::Unavailable(format!(
                "Triton's model has {} tokens in its vocabulary and {} has {}; \
                 give the proxy the same --model as Triton",
                bounds.vocab_size, card.name, card.vocab_size
            )));
        }
        Ok(Planner { text: self.text.clone(), bounds, editor_context: self.editor_context })
    }

    pub async fn start(&self, plan: Plan) -> Result<Run, Error> {
        let events = self.generator.submit(plan.requests).await?;
        let mut flag = self.abandoned.subscribe();
        let abandoned = async move { flag.wait_for(|&abandoned| abandoned).await.is_ok() };
        Ok(Run::new(self.text.clone(), plan.choices, events, plan.groups, abandoned))
    }

    /// Whether a completion would succeed.
    pub(super) async fn health(&self) -> Result<(), Error> {
        self.generator.health().await?;
        self.planner().await.map(drop)
    }

    /// Ends every run with an error.
    pub(super) fn abandon(&self) {
        self.abandoned.send_replace(true);
    }
}
