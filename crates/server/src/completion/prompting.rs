//! A job's text becomes tokens, and its settings the rules by which the answer is read.

use std::ops::Range;
use std::sync::Arc;

use wingbeat_core::{Error, MAX_PREDICTION_TOKENS, SUGGESTION_TOKENS};
use wingbeat_text::{
    Block, Chat, Cursor, Healing, LineEnds, Output, ReplyForm, ReplyReader, Room, Style,
    Suggestion, boundary, with_lf,
};

use super::choice::Echo;
use super::grammars::Structure;
use super::job::{Job, Prompt, Settings};
use super::limits;
use super::planner::Planner;

#[derive(Default)]
pub(crate) struct Encoded {
    pub tokens: Vec<u32>,
    pub healing: Healing,
    pub reply: ReplyForm,
}

impl Planner {
    pub(crate) fn encode(&self, Job { prompt, settings }: &Job) -> Result<Encoded, Error> {
        let (text, salt) = (&self.text, &settings.cache_salt[..]);
        let context = self.bounds.context_length;
        let check = |bytes| limits::check_prompt(bytes, context);
        let tokens = match prompt {
            Prompt::Tokens(tokens) => tokens.clone(),
            Prompt::Text(written) => {
                check(written.len())?;
                text.written_prompt(written, salt)?
            }
            Prompt::Chat(chat) => {
                check(chat.messages.iter().map(|message| message.content.len()).sum())?;
                let rendered = text.chat.render(&text.tokenizer, chat)?;
                check(rendered.text.len())?;
                let tokens = text.tokenizer.encode(&rendered.text, salt)?;
                return Ok(Encoded { tokens, reply: rendered.reply, ..Encoded::default() });
            }
            Prompt::Cursor(cursor) => {
                if settings.echo {
                    check(cursor.before.len())?;
                }
                let (tokens, healing) = self.lay_out(cursor, settings)?;
                return Ok(Encoded { tokens, healing, ..Encoded::default() });
            }
        };
        Ok(Encoded { tokens, ..Encoded::default() })
    }

    /// The constraints on the answer, if any, and the reader that splits it into thoughts, text and
    /// calls. `requests` are the indices of the job's requests in their plan.
    pub(crate) fn structure(
        &self,
        Job { prompt, settings }: &Job,
        reply: ReplyForm,
        requests: Range<usize>,
    ) -> (Option<Structure>, Option<ReplyReader>) {
        let chat = match prompt {
            Prompt::Chat(chat) => Chat {
                tools: chat.tools.clone(),
                calling: chat.calling.clone(),
                has_one_call: chat.has_one_call,
                ..Chat::default()
            },
            _ => Chat::default(),
        };
        let shape = settings.constraint.as_ref().map(|constraint| constraint.shape.clone());
        let reader = reply.reader(&chat, shape.is_some());
        let is_constrained = reply.has_calls() || shape.is_some();
        (is_constrained.then_some(Structure { requests, reply, chat, shape }), reader)
    }

    pub(crate) fn style(&self, settings: &Settings) -> Style {
        let is_suggestion = settings.constraint.is_none() && !settings.echo;
        Style {
            is_healed: is_suggestion && !settings.no_healing,
            omits_closers: is_suggestion,
            begun_lines: settings.begun_lines.or(self.defaults.begun_lines),
        }
    }

    /// Builds a cursor's prompt. The KV cache's size shortens it only if it would not fit otherwise.
    fn lay_out(&self, cursor: &Cursor, settings: &Settings) -> Result<(Vec<u32>, Healing), Error> {
        let style = self.style(settings);
        let most = self.editor_context.min(settings.editor_context.unwrap_or(usize::MAX));
        let room = |context| Room::new(context, settings.max_tokens, most);
        let lay_out = |room| self.text.cursor_prompt(cursor, room, style, &settings.cache_salt);
        let cached = room(self.bounds.context_length);
        let (prompt, healing) = lay_out(room(self.text.card.context_length))?;
        let leaves_enough = prompt.len() + SUGGESTION_TOKENS <= self.bounds.context_length;
        match leaves_enough || prompt.len() <= cached.tokens() {
            true => Ok((prompt, healing)),
            false => lay_out(cached),
        }
    }

    /// The tokens that the job's answer is expected to have, spelled as the model would write them.
    pub(crate) fn prediction(&self, job: &Job, healing: &Healing) -> Result<Arc<[u32]>, Error> {
        let Settings { prediction, unchanged, .. } = &job.settings;
        let Some(text) = prediction.as_ref().or(unchanged.as_ref()) else {
            return Ok(Arc::default());
        };
        let text = &text[..boundary(text, limits::PREDICTION_BYTES)];
        let (tokenizer, salt) = (&self.text.tokenizer, &job.settings.cache_salt);
        let mut tokens = match job.prompt {
            Prompt::Chat(_) => tokenizer.encode(text, salt)?,
            Prompt::Cursor(_) => {
                let respelled = String::from_utf8_lossy(&healing.removed);
                tokenizer.encode_continuation(&format!("{respelled}{}", with_lf(text)), salt)?
            }
            _ => tokenizer.encode_continuation(text, salt)?,
        };
        tokens.retain(|&token| (token as usize) < self.bounds.vocab_size);
        tokens.truncate(MAX_PREDICTION_TOKENS);
        Ok(tokens.into())
    }

    /// The tokens of `prediction` after those that only repeat what token healing removed.
    pub(crate) fn new_in(&self, prediction: &[u32], healing: &Healing) -> Arc<[u32]> {
        let mut spelled = 0;
        let is_old = |token: &&u32| {
            spelled += self.text.vocabulary().bytes(**token).len();
            spelled <= healing.removed.len()
        };
        prediction.iter().skip_while(is_old).copied().collect()
    }

    pub(crate) fn output(&self, Job { prompt, settings }: &Job, healing: &Healing) -> Output {
        if settings.constraint.is_some() {
            return Output::new(0, LineEnds::AsGenerated, &settings.stops, Suggestion::default());
        }
        let Prompt::Cursor(cursor) = prompt else {
            let is_rewrite = settings.unchanged.is_some() && settings.skips_markers != Some(false);
            let rules = if is_rewrite { Suggestion::of_next_edit() } else { Suggestion::default() };
            return Output::new(0, LineEnds::AsGenerated, &settings.stops, rules);
        };
        let after = cursor.after.as_deref().unwrap_or_default();
        let block = settings.block.map(|rule| Block::new(rule, cursor.line(), after));
        let suggestion = match settings.ignore_eos || settings.echo {
            // These ask for the model's own text, and not for something to put into a file.
            true => Suggestion::within(block),
            false => Suggestion::within(block).fitted_to(cursor),
        };
        Output::new(healing.removed.len(), cursor.line_ends(), &settings.stops, suggestion)
    }

    pub(crate) fn echo(&self, Job { prompt, settings }: &Job, tokens: &[u32]) -> Option<Arc<Echo>> {
        let text = match prompt {
            _ if !(settings.echo || settings.scores_prompt) => return None,
            _ if !settings.echo => String::new(),
            Prompt::Text(written) => written.clone(),
            Prompt::Cursor(cursor) => cursor.before.clone(),
            Prompt::Tokens(_) | Prompt::Chat(_) => self.text.tokenizer.decode(tokens),
        };
        let tokens = if settings.scores_prompt { tokens.to_vec() } else { Vec::new() };
        Some(Arc::new(Echo { text, tokens }))
    }
}
