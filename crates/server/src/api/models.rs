//! The models that are served, and which of them a request gets.

use axum::http::StatusCode;
use futures_util::future::select_ok;
use wingbeat_core::Error;
use wingbeat_text::has_middle_markers;

use super::error::ApiError;
use crate::completion::completer::Completer;
use crate::completion::job::{Job, Prompt};

/// There is at least one.
pub struct Models(pub Vec<Completer>);

/// What a route wants of a model.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Any,
    Middle,
    Chat,
}

impl Need {
    pub fn of(jobs: &[Job]) -> Self {
        match jobs.first().map(|job| &job.prompt) {
            Some(Prompt::Cursor(_)) => Self::Middle,
            Some(Prompt::Text(text)) if has_middle_markers(text) => Self::Middle,
            Some(Prompt::Chat(_)) => Self::Chat,
            _ => Self::Any,
        }
    }
}

impl Models {
    /// The model that the first known one of `names` stands for, or else the first that suits.
    /// Editors' plugins send fixed names of their own. But a chat's user has picked its model, so
    /// where there are several, a chat with an unknown name is refused.
    pub fn choose<'a>(
        &self,
        names: impl IntoIterator<Item = &'a str>,
        need: Need,
    ) -> Result<&Completer, ApiError> {
        let names = Vec::from_iter(names.into_iter().filter(|name| !name.trim().is_empty()));
        if let Some(model) = names.iter().find_map(|name| self.named(name)) {
            return Ok(model);
        }
        if need != Need::Chat || names.is_empty() || self.0.len() == 1 {
            return Ok(self.suiting(need));
        }
        let served = Vec::from_iter(self.0.iter().map(|model| &*model.name)).join(", ");
        let problem = format!("the server has no model of that name; its models are {served}");
        Err(ApiError::new(StatusCode::NOT_FOUND, "model_not_found", problem))
    }

    pub fn suiting(&self, need: Need) -> &Completer {
        let shortfall = |model: &&Completer| match need {
            Need::Any => 0,
            Need::Middle => model.text.fim_rank(),
            // Many a base model has its family's template.
            Need::Chat => {
                u8::from(model.text.chat.source().is_none())
                    + u8::from(!model.text.is_tuned_for_chat)
            }
        };
        self.0.iter().min_by_key(shortfall).expect("there is a model")
    }

    /// A model also answers to its checkpoint's name, and Ollama's clients add a tag to a bare one.
    fn named(&self, name: &str) -> Option<&Completer> {
        let name = name.trim();
        let find = |name: &str, own: fn(&Completer) -> &str| {
            self.0.iter().find(|model| own(model).eq_ignore_ascii_case(name))
        };
        [name, name.trim_end_matches(":latest")].into_iter().find_map(|name| {
            find(name, |model| &model.name).or_else(|| find(name, |model| &model.text.card.name))
        })
    }

    /// Whether a completion would succeed on at least one model. They are asked together, so that
    /// one that hangs does not delay the answer.
    pub async fn readiness(&self) -> Result<(), Error> {
        select_ok(self.0.iter().map(|model| Box::pin(model.health()))).await.map(drop)
    }

    /// Whether a completion would succeed on every model.
    pub async fn health(&self) -> Result<(), Error> {
        for model in &self.0 {
            match model.health().await {
                Err(Error::Unavailable(problem)) if self.0.len() > 1 => {
                    return Err(Error::Unavailable(format!("{}: {problem}", model.name)));
                }
                health => health?,
            }
        }
        Ok(())
    }
}
