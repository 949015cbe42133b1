//! A loaded Triton model, which reads each request and passes it on to the engine.

use std::sync::{Arc, Mutex, MutexGuard, Weak};

use anyhow::Result;
use serde_json::Value;
use wingbeat_core::Error;
use wingbeat_system::sync::lock;
use wingbeat_wire::request::Defaults;
use wingbeat_wire::{Call, Failure, HEALTH_CHECK, ModelInfo, Reply, ending_in, fields, schema};

use super::api::{Model, Request};
use super::draining;
use super::engines::{SharedEngine, engine_for};
use super::grammars::Submission;
use super::pending::PendingRequest;
use super::reload::mark_for_reload;
use super::responder::Responder;
use super::scheduling::{QueuePolicy, Scheduling};
use super::text_model::TextModel;
use crate::repository::auto_complete;
use crate::repository::parameters::BackendConfig;

pub struct LoadedModel {
    /// This is set if the model takes text, and not token ids.
    text: Option<TextModel>,
    queue_policy: QueuePolicy,
    shared: Arc<SharedEngine>,
    defaults: Defaults,
    streams: bool,
    /// The model's identity, as JSON.
    identity: String,
    /// The requests that can be cancelled by ticket, and some that have ended.
    tickets: Mutex<Vec<(u64, Weak<PendingRequest>)>>,
}

impl LoadedModel {
    pub fn load(model: &Model) -> Result<Self> {
        let mut config = model.config()?;
        let is_completed = model.may_complete_config()? && auto_complete::complete(&mut config);
        if auto_complete::add_proxy_tensors(&mut config) || is_completed {
            model.set_config(&config)?;
            // Triton keeps only the changes that its release allows.
            config = model.config()?;
        }
        let (folder, version) = (model.folder()?, model.version()?);
        let settings = BackendConfig::read(&config, &folder, version)?;
        let (shared, identity) = engine_for(&settings.engine)?;
        log::info!("version {version} of {} is {identity}", config["name"]);
        mark_for_reload(&folder.join(version.to_string()));
        let identity = serde_json::to_string(&identity)?;
        let card = &shared.card;
        let defaults = Defaults {
            start_token: settings.start_token.or(card.start_token),
            end_tokens: settings.end_token.map_or_else(|| card.end_tokens.clone(), |id| vec![id]),
            tokenizer: shared.tokenizer,
            priority: 0,
        };
        let text = settings.text.map(|proxy| TextModel::new(&shared, &settings.engine, &proxy));
        Ok(Self {
            text: text.transpose()?,
            queue_policy: QueuePolicy(config["dynamic_batching"].take()),
            shared,
            defaults,
            streams: settings.streams,
            identity,
            tickets: Mutex::default(),
        })
    }

    pub fn health(&self) -> Result<()> {
        Ok(self.shared.engine.health()?)
    }

    pub fn execute(&self, request: Request, responder: &Responder) -> Result<()> {
        let release_check = fields::check_request_id(&request.id()?);
        let parameters = request
            .parameters()
            .map(|mut parameters| (self.queue_policy.apply(&request, &mut parameters), parameters));
        let pending = Arc::new(PendingRequest::new(request, self.streams)?);
        let (scheduling, parameters) = parameters?;
        match (parameters.get(HEALTH_CHECK), release_check.and(scheduling), &self.text) {
            (Some(kind), ..) => pending.answer_uncounted(self.check_health(kind).map(|()| vec![])),
            (None, Err(error), _) => pending.refuse(Failure::Error(error)),
            (None, Ok(scheduling), Some(text)) => {
                text.execute(responder.hold(&pending), parameters, scheduling)
            }
            (None, Ok(scheduling), None) => self.execute_ids(pending, responder, scheduling),
        }
        Ok(())
    }

    fn execute_ids(
        &self,
        pending: Arc<PendingRequest>,
        responder: &Responder,
        scheduling: Scheduling,
    ) {
        let engine = &self.shared.engine;
        let defaults = Defaults { priority: scheduling.priority, ..self.defaults.clone() };
        let call = match pending.inputs(schema::INPUTS) {
            Ok(inputs) => Call::read(&inputs, &defaults, engine.bounds()),
            Err(error) => Call::refused(error),
        };
        match call {
            Call::Probe { tokenizer, from_proxy } => {
                let reply = match tokenizer.and_then(|()| engine.health()) {
                    Ok(()) => Reply { bounds: Some(engine.bounds()), ..Reply::default() },
                    Err(error) => Reply::of(ending_in(error)),
                };
                let model = from_proxy.then(|| self.info());
                pending.answer_uncounted(Ok(Reply { model, ..reply }.outputs()));
            }
            Call::Cancel(ticket) => {
                let tickets = self.tickets();
                let holders = tickets.iter().filter(|(held, _)| *held == ticket);
                holders
                    .filter_map(|(_, pending)| pending.upgrade())
                    .for_each(|pending| pending.cancel());
                pending.answer_uncounted(Ok(Vec::new()));
            }
            Call::Generate { requests, answer, ticket, from_proxy } => {
                if let Some(ticket) = ticket {
                    self.tickets().push((ticket, Arc::downgrade(&pending)));
                }
                if from_proxy && self.streams {
                    pending.respond(
                        Reply { model: Some(self.info()), ..Reply::default() }.outputs(),
                        false,
                    );
                    responder.start_heartbeats(&pending);
                }
                pending.expect(requests.len(), answer);
                if requests.is_empty() {
                    return pending.flush();
                }
                let sinks = (0..).map(|row| responder.sink(&pending, row));
                let submission = Submission {
                    rows: requests.into_iter().zip(sinks).collect(),
                    refusals: responder.sink(&pending, 0),
                    deadline: scheduling.deadline,
                };
                match submission.has_grammar() {
                    true => self.shared.grammars.submit(submission),
                    false => submission.submit(engine),
                }
            }
        }
    }

    fn check_health(&self, kind: &Value) -> Result<(), Error> {
        match kind.as_str() {
            Some("live") => self.shared.engine.health(),
            Some("ready") => self.shared.engine.health().and_then(|()| draining::check()),
            _ => Err(Error::invalid(HEALTH_CHECK, "must be live or ready")),
        }
    }

    fn info(&self) -> ModelInfo {
        ModelInfo {
            identity: self.identity.clone(),
            editor_context: self.shared.editor_context as u64,
        }
    }

    fn tickets(&self) -> MutexGuard<'_, Vec<(u64, Weak<PendingRequest>)>> {
        let mut tickets = lock(&self.tickets);
        tickets.retain(|(_, pending)| pending.strong_count() > 0);
        tickets
    }
}
