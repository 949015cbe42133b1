//! A loaded Triton model, which reads each request and passes it on to the engine.

use std::sync::{Arc, Mutex, MutexGuard, Weak};

use anyhow::Result;
use wingbeat_core::Event;
use wingbeat_system::sync::lock;
use wingbeat_wire::fields::HOW_TO_UPGRADE;
use wingbeat_wire::probe::BackendInfo;
use wingbeat_wire::request::Defaults;
use wingbeat_wire::schema::WINGBEAT_FIELDS;
use wingbeat_wire::{Call, ResponseBuilder, WITH_HEARTBEATS, event, fields};

use super::api::{Model, Request};
use super::config;
use super::config::BackendConfig;
use super::engines::{SharedEngine, engine_for};
use super::grammars::Submission;
use super::pending::PendingRequest;
use super::reload::mark_for_reload;
use super::responder::Responder;

pub struct Served {
    shared: Arc<SharedEngine>,
    defaults: Defaults,
    streams: bool,
    /// The [`BackendInfo`] that answers a probe, as JSON.
    info: String,
    /// The model's identity, as JSON.
    identity: Arc<str>,
    /// The requests that can be cancelled by ticket, and some that have ended.
    tickets: Mutex<Vec<(u64, Weak<PendingRequest>)>>,
}

impl Served {
    pub fn load(model: &Model) -> Result<Self> {
        let mut config = model.config()?;
        if model.may_complete_config()? && config::complete(&mut config) {
            model.set_config(&config)?;
            // Triton keeps only the changes that its release allows.
            config = model.config()?;
        }
        if config::lacks_own_fields(&config) {
            log::warn!(
                "the config of {} lacks the input {}, so priorities are ignored; {HOW_TO_UPGRADE}",
                config["name"],
                WINGBEAT_FIELDS.name
            );
        }
        let (folder, version) = (model.folder()?, model.version()?);
        let settings = BackendConfig::read(&config, &folder, version)?;
        let (shared, identity) = engine_for(&settings.engine)?;
        log::info!("version {version} of {} is {identity}", config["name"]);
        mark_for_reload(&folder.join(version.to_string()));
        let identity = serde_json::to_string(&identity)?.into();
        let card = &shared.card;
        let defaults = Defaults {
            start_token: settings.start_token.or(card.start_token),
            end_tokens: settings.end_token.map_or_else(|| card.end_tokens.clone(), |id| vec![id]),
            tokenizer: shared.tokenizer,
        };
        let info = serde_json::to_string(&BackendInfo {
            editor_context: Some(shared.editor_context),
            tokenizer: shared.tokenizer,
            fields_version: fields::VERSION,
            takes_fields: config::declared_input(&config, WINGBEAT_FIELDS).is_some(),
        })?;
        Ok(Self {
            shared,
            defaults,
            streams: settings.streams,
            info,
            identity,
            tickets: Mutex::default(),
        })
    }

    pub fn health(&self) -> Result<()> {
        Ok(self.shared.engine.health()?)
    }

    pub fn execute(&self, request: Request, responder: &Responder) -> Result<()> {
        let engine = &self.shared.engine;
        let beats = self.streams && request.id().is_ok_and(|id| id == WITH_HEARTBEATS);
        let pending = Arc::new(PendingRequest::new(request, self.streams)?);
        let call = match pending.inputs() {
            Ok(inputs) => Call::read(&inputs, &self.defaults, engine.bounds()),
            Err(error) => Call::Refused(ResponseBuilder::failed(error)),
        };
        if beats || matches!(call, Call::Probe) {
            pending.identify_with(self.identity.clone());
        }
        match call {
            Call::Probe => {
                let health = engine.health().map(|()| engine.bounds());
                pending.answer_uncounted(&event::encode_health(health), Some(&self.info));
            }
            Call::Refused(answer) => {
                pending.expect(0, answer);
                pending.flush();
            }
            Call::Cancel(ticket) => {
                let tickets = self.tickets();
                let holders = tickets.iter().filter(|(held, _)| *held == ticket);
                holders
                    .filter_map(|(_, pending)| pending.upgrade())
                    .for_each(|pending| pending.cancel());
                pending.answer_uncounted(&event::encode(Event::default()), None);
            }
            Call::Generate { requests, answer, ticket } => {
                self.tickets().extend(ticket.map(|ticket| (ticket, Arc::downgrade(&pending))));
                pending.expect(requests.len(), answer);
                let sinks = (0..).map(|row| responder.sink(&pending, row));
                let submission = Submission {
                    rows: requests.into_iter().zip(sinks).collect(),
                    refusals: responder.sink(&pending, 0),
                };
                match submission.has_grammar() {
                    true => self.shared.grammars.submit(submission),
                    false => submission.submit(engine),
                }
                if beats {
                    responder.start_beating(&pending);
                }
            }
        }
        Ok(())
    }

    fn tickets(&self) -> MutexGuard<'_, Vec<(u64, Weak<PendingRequest>)>> {
        let mut tickets = lock(&self.tickets);
        tickets.retain(|(_, pending)| pending.strong_count() > 0);
        tickets
    }
}
