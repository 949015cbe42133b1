//! Jobs become the engine's requests, each with the reader of its events.

use std::sync::Arc;

use super::choice::{Choice, Echo};
use super::job::{Job, Prompt, Settings};
use super::limits;
use crate::generation::{
    Bounds, Error, Request, SUGGESTION_TOKENS, Sampling, Standing, ValidRequest, random_bits,
};
use crate::model::SamplingDefaults;
use crate::text::{Block, Cursor, Healing, LineEnds, Output, Room, TextModel};

/// For a suggestion at a cursor, when its client names no temperature.
pub const EDITOR_TEMPERATURE: f32 = 0.2;

#[derive(Default)]
pub struct Plan {
    pub requests: Vec<ValidRequest>,
    /// Beside `requests`.
    pub choices: Vec<Choice>,
    /// One for each job.
    pub groups: Vec<Group>,
    logprobs: usize,
    /// Of stop strings, and of the prompts that each choice echoes.
    text_bytes: usize,
    /// This counts each prompt once, since its sequences share it.
    prompt_bytes: usize,
}

impl Plan {
    /// About what it holds while it runs, if each sequence adds `prompt_copies` of its prompt. The
    /// engine has its own copy of an opening, and a log-probability ends up as text.
    pub fn working_bytes(&self, prompt_copies: usize) -> usize {
        let copies = self.requests.iter().map(|request| {
            2 * size_of_val(&request.opening[..]) + prompt_copies * size_of_val(&*request.prompt)
        });
        copies.sum::<usize>() + self.prompt_bytes + 64 * self.logprobs + 2 * self.text_bytes
    }

    pub fn is_editors(&self) -> bool {
        self.requests.iter().all(|request| request.standing.is_editor)
    }
}

/// A job's consecutive choices, of which the likeliest are kept.
#[derive(Clone, Copy)]
pub struct Group {
    pub drawn: usize,
    pub kept: usize,
}

#[derive(Clone)]
pub struct Planner {
    pub text: Arc<TextModel>,
    pub bounds: Bounds,
    /// The most tokens in a prompt that the proxy lays out.
    pub editor_context: usize,
}

impl Planner {
    /// Tokenises, and so may take long. It calls `rest` before each job.
    pub fn plan(&self, jobs: Vec<Job>, mut rest: impl FnMut()) -> Result<Plan, Error> {
        let groups = jobs.iter().map(|job| group(&job.settings)).collect::<Result<Vec<_>, _>>()?;
        let sequences = groups.iter().map(|group| group.drawn).sum();
        let field =
            if groups.iter().any(|group| group.drawn > group.kept) { "best_of" } else { "n" };
        limits::check(field, sequences, limits::SEQUENCES, "sequences")?;
        let mut plan = Plan::default();
        let is_editor = sequences <= limits::EDITOR_SEQUENCES;
        let client = Standing { is_editor, priority: 0, group: fastrand::u64(1..) };
        for (mut job, group) in jobs.into_iter().zip(groups) {
            rest();
            if let (Prompt::Cursor(cursor), false) = (&mut job.prompt, job.settings.echo) {
                *cursor = self.text.read_cursor(std::mem::take(cursor));
            }
            self.add(&mut plan, job, group, client)?;
        }
        Ok(plan)
    }

    /// `client` is the best standing that the job can have.
    fn add(&self, plan: &mut Plan, job: Job, group: Group, client: Standing) -> Result<(), Error> {
        let settings = &job.settings;
        let (prompt, healing) = self.encode(&job)?;
        let room = self.bounds.context_length.saturating_sub(prompt.len());
        let at_cursor = matches!(job.prompt, Prompt::Cursor(_));
        let max_tokens = match settings.max_tokens {
            Some(asked) if !at_cursor => asked,
            Some(asked) => asked.min(room),
            None => room.min(
                settings.logprobs.map_or(room, |top| limits::LOGPROBS / (group.drawn * (top + 1))),
            ),
        };
        let middle_ends = self.text.middle_ends(&prompt);
        let mut end_tokens = settings.stop_tokens.clone();
        if !settings.ignore_eos {
            end_tokens.extend(&self.text.card.end_tokens);
            let markers = self.text.vocabulary().markers();
            end_tokens.extend(if at_cursor { markers } else { middle_ends.unwrap_or_default() });
        }

        let reported = max_tokens + if settings.scores_prompt { prompt.len() } else { 0 };
        let output = self.output(&job, &healing);
        let echo = self.echo(&job, &prompt);
        let respelling = if max_tokens == 0 { 0 } else { healing.spelling_tokens };
        let is_suggestion = at_cursor || middle_ends.is_some();
        let request = Request {
            max_tokens: (max_tokens + respelling).min(room.max(max_tokens)),
            min_tokens: settings.min_tokens,
            sampling: sampling(&self.text.card.sampling, settings, is_suggestion),
            end_tokens,
            logprobs: settings.logprobs.or((group.drawn > group.kept).then_some(0)),
            prompt_logprobs: settings.logprobs.filter(|_| settings.scores_prompt),
            opening: healing.opening,
            cache_salt: settings.cache_salt.clone(),
            standing: Standing {
                // Nobody waits for a request that only warms the cache.
                is_editor: client.is_editor && is_suggestion && max_tokens > 0,
                priority: settings.priority,
                ..client
            },
            prompt: prompt.into(),
            ..Request::default()
        };

        let seed = settings.seed.unwrap_or_else(|| fastrand::u64(..));
        for draw in 0..group.drawn {
            let mut request = request.clone();
            request.sampling.seed = if draw == 0 { seed } else { random_bits(seed, draw) };
            let request = request.validate(self.bounds)?;
            let mut choice = Choice::new(plan.choices.len(), &request, output.clone(), max_tokens);
            choice.echo = echo.clone();
            choice.time_limit = settings.time_limit;
            choice.drops_space =
                matches!(job.prompt, Prompt::Chat(_)) && self.text.tokenizer.adds_space();
            plan.choices.push(choice);
            plan.requests.push(request);
        }
        plan.groups.push(group);
        plan.prompt_bytes += size_of_val(&*request.prompt);
        plan.text_bytes += settings.stops.iter().map(String::len).sum::<usize>();
        plan.text_bytes += echo.map_or(0, |echo| group.drawn * echo.text.len());
        plan.logprobs += settings.logprobs.map_or(0, |top| group.drawn * reported * (top + 1));
        limits::check("logprobs", plan.logprobs, limits::LOGPROBS, "log-probabilities in all")
    }

    fn encode(&self, Job { prompt, settings }: &Job) -> Result<(Vec<u32>, Healing), Error> {
        let (text, salt) = (&self.text, &settings.cache_salt[..]);
        let context = self.bounds.context_length;
        let unit = format!("bytes of text, for a context of {context} tokens,");
        let check = |bytes| limits::check("prompt", bytes, limits::prompt_bytes(context), &unit);
        let tokens = match prompt {
            Prompt::Tokens(tokens) => tokens.clone(),
            Prompt::Text(written) => {
                check(written.len())?;
                text.written_prompt(written, salt)?
            }
            Prompt::Chat(messages) => {
                check(messages.iter().map(|message| message.content.len()).sum())?;
                text.chat.prompt(&text.tokenizer, messages, salt)?
            }
            Prompt::Cursor(cursor) => {
                if settings.echo {
                    check(cursor.before.len())?;
                }
                return self.lay_out(cursor, settings);
            }
        };
        Ok((tokens, Healing::default()))
    }

    /// The size of the KV cache shapes a prompt only if it could not be served otherwise.
    fn lay_out(&self, cursor: &Cursor, settings: &Settings) -> Result<(Vec<u32>, Healing), Error> {
        let healed = !(settings.no_healing || settings.echo || settings.max_tokens == Some(0));
        let room = |context| Room::new(context, settings.max_tokens, self.editor_context);
        let lay_out = |room| self.text.cursor_prompt(cursor, room, healed, &settings.cache_salt);
        let cached = room(self.bounds.context_length);
        let (prompt, healing) = lay_out(room(self.text.card.context_length))?;
        let leaves_enough = prompt.len() + SUGGESTION_TOKENS <= self.bounds.context_length;
        match leaves_enough || prompt.len() <= cached.tokens() {
            true => Ok((prompt, healing)),
            false => lay_out(cached),
        }
    }

    fn output(&self, Job { prompt, settings }: &Job, healing: &Healing) -> Output {
        let Prompt::Cursor(cursor) = prompt else {
            return Output::new(0, LineEnds::AsGenerated, &settings.stops, None);
        };
        let after = cursor.after.as_deref().unwrap_or_default();
        let block = settings.block.map(|rule| Block::new(rule, cursor.line(), after));
        Output::new(healing.removed_bytes, cursor.line_ends(), &settings.stops, block)
    }

    fn echo(&self, Job { prompt, settings }: &Job, tokens: &[u32]) -> Option<Arc<Echo>> {
        let text = match prompt {
            _ if !(settings.echo || settings.scores_prompt) => return None,
            _ if !settings.echo => String::new(),
            Prompt::Text(text) => text.clone(),
            Prompt::Cursor(cursor) => cursor.before.clone(),
            Prompt::Tokens(_) | Prompt::Chat(_) => self.text.tokenizer.decode(tokens),
        };
        let tokens = if settings.scores_prompt { tokens.to_vec() } else { Vec::new() };
        Some(Arc::new(Echo { text, tokens }))
    }
}

/// What was asked for, and the model's defaults for the rest.
pub fn sampling(model: &SamplingDefaults, asked: &Settings, at_cursor: bool) -> Sampling {
    // OpenAI's clients expect a sample unless they ask otherwise, whatever the model prefers.
    let usual = model.temperature.filter(|&temperature| temperature > 0.0).unwrap_or(1.0);
    Sampling {
        temperature: asked.temperature.unwrap_or(if at_cursor {
            EDITOR_TEMPERATURE
        } else {
            usual
        }),
        top_k: asked.top_k.or(model.top_k).unwrap_or(0),
        top_p: asked.top_p.or(model.top_p).unwrap_or(1.0),
        min_p: asked.min_p.or(model.min_p).unwrap_or(0.0),
        repetition_penalty: asked.repetition_penalty.or(model.repetition_penalty).unwrap_or(1.0),
        presence_penalty: asked.presence_penalty,
        frequency_penalty: asked.frequency_penalty,
        logit_bias: asked.logit_bias.clone(),
        ..Sampling::default()
    }
}

fn group(settings: &Settings) -> Result<Group, Error> {
    let kept = settings.n.unwrap_or(1);
    let drawn = settings.best_of.unwrap_or(kept);
    if kept == 0 {
        return Err(Error::invalid("n", "must be at least 1"));
    }
    if drawn < kept {
        return Err(Error::invalid("best_of", format!("must be at least n, which is {kept}")));
    }
    Ok(Group { drawn, kept })
}
