//! Turns jobs into the engine's requests, each with the choice that will read its events.

use wingbeat_core::{Error, Grammar, Priority, Request, ValidRequest, random_bits};
use wingbeat_engine::IDLE_LEVEL;
use wingbeat_text::{Ending, ReplyForm};

use super::choice::Choice;
use super::defaults::Purpose;
use super::grammars::Structure;
use super::job::{Job, Prompt, Settings, is_from_editor};
use super::limits;
use super::planner::Planner;
use super::prompting::Encoded;
use crate::backend::CallInfo;

#[derive(Default)]
pub struct Plan {
    pub requests: Vec<ValidRequest>,
    pub call: CallInfo,
    /// One for each of `requests`.
    pub choices: Vec<Choice>,
    /// One for each job.
    pub groups: Vec<Group>,
    /// The grammars of `requests` are empty until these have been compiled.
    pub(crate) structures: Vec<Structure>,
    logprobs: usize,
    /// The bytes of the stop strings, and of the prompts that each choice echoes.
    text_bytes: usize,
    /// This counts each prompt once, since its sequences share it.
    prompt_bytes: usize,
}

impl Plan {
    /// Roughly the memory that it holds while it runs, if each sequence adds `prompt_copies` of its prompt. An
    /// opening and a prediction are each held twice, and a log-probability ends up as text.
    pub fn working_bytes(&self, prompt_copies: usize) -> usize {
        let copies = self.requests.iter().map(|request| {
            let predicted = size_of_val(&*request.prediction);
            let copied = size_of_val(&*request.prompt) + predicted;
            2 * (size_of_val(&request.opening[..]) + predicted) + prompt_copies * copied
        });
        copies.sum::<usize>() + self.prompt_bytes + 64 * self.logprobs + 2 * self.text_bytes
    }

    pub fn is_from_editor(&self) -> bool {
        self.requests.iter().all(|request| request.priority.is_editor)
    }
}

/// A job's consecutive choices, of which the likeliest are kept.
#[derive(Clone, Copy)]
pub struct Group {
    pub drawn: usize,
    pub kept: usize,
}

impl Planner {
    /// Tokenises, and so may take long. It calls `rest` before each job, to let the caller yield.
    pub fn plan(&self, jobs: Vec<Job>, mut rest: impl FnMut()) -> Result<Plan, Error> {
        let groups = jobs.iter().map(|job| group(&job.settings)).collect::<Result<Vec<_>, _>>()?;
        let sequences = groups.iter().map(|group| group.drawn).sum();
        let field =
            if groups.iter().any(|group| group.drawn > group.kept) { "best_of" } else { "n" };
        limits::check(field, sequences, limits::SEQUENCES, "sequences")?;
        let mut plan = Plan::default();
        let client = Priority {
            is_editor: is_from_editor(&jobs, &self.text),
            level: 0,
            group: self.group.unwrap_or_else(|| fastrand::u64(1..)),
            sender: self.sender,
        };
        for (mut job, group) in jobs.into_iter().zip(groups) {
            rest();
            if let (Prompt::Cursor(cursor), false) = (&mut job.prompt, job.settings.echo) {
                *cursor = self.text.read_cursor(std::mem::take(cursor));
            }
            if let Prompt::Chat(chat) = &job.prompt
                && job.settings.is_plain_unless_tuned
                && !self.text.is_tuned_for_chat
            {
                job.prompt = Prompt::Text(
                    chat.messages.last().map(|last| last.content.clone()).unwrap_or_default(),
                );
            }
            self.add(&mut plan, job, group, client)?;
        }
        Ok(plan)
    }

    /// A request that names no stop strings gets the model's own, unless a grammar decides where its
    /// answer ends. Imported models often list every tag of their template there, `<think>` included.
    fn add_model_stops(&self, settings: &mut Settings, reply: ReplyForm) {
        let has_grammar = settings.constraint.is_some() || reply.has_calls();
        if settings.stops.is_empty() && !has_grammar && !settings.ignore_eos {
            let stops = self.text.card.stops.iter();
            settings.stops =
                stops.filter(|stop| !reply.is_cut_at_a_tag_by(stop)).cloned().collect();
        }
    }

    /// `client` is the priority that the request's jobs share, apart from its level.
    fn add(
        &self,
        plan: &mut Plan,
        mut job: Job,
        group: Group,
        client: Priority,
    ) -> Result<(), Error> {
        let Encoded { tokens: prompt, healing, reply } = self.encode(&job)?;
        self.add_model_stops(&mut job.settings, reply);
        let settings = &job.settings;
        let places = plan.requests.len()..plan.requests.len() + group.drawn;
        let (structure, reader) = self.structure(&job, reply, places);
        let grammar = structure.as_ref().map(|_| Grammar::new("".into(), 0));
        match (structure, plan.structures.last_mut()) {
            (Some(new), Some(last)) if new.continues(last) => last.requests.end = new.requests.end,
            (structure, _) => plan.structures.extend(structure),
        }
        // A prompt that fills the context is refused, and does not get an empty answer.
        let room = self.bounds.context_length.saturating_sub(prompt.len()).max(1);
        let at_cursor = matches!(job.prompt, Prompt::Cursor(_));
        let purpose = match settings.unchanged {
            Some(_) => Purpose::NextEdit,
            None if at_cursor || self.text.asks_for_middle(&prompt) => Purpose::Suggestion,
            None => Purpose::Other,
        };
        let max_tokens = match settings.max_tokens {
            _ if settings.precomputes => 0,
            Some(asked)
                if !at_cursor && !settings.clamps_max_tokens && purpose != Purpose::NextEdit =>
            {
                asked
            }
            Some(asked) => asked.min(room),
            None => room.min(
                settings.logprobs.map_or(room, |top| limits::LOGPROBS / (group.drawn * (top + 1))),
            ),
        };
        let mut end_tokens = settings.stop_tokens.clone();
        if grammar.is_some() {
            end_tokens.extend(&self.text.card.end_tokens);
        } else if !settings.ignore_eos {
            end_tokens.extend(&self.text.card.end_tokens);
            end_tokens.extend(match purpose {
                _ if at_cursor => self.text.vocabulary().markers(),
                Purpose::Suggestion | Purpose::NextEdit => self.text.middle_ends(),
                Purpose::Other => &[],
            });
        }

        let reported = max_tokens + if settings.scores_prompt { prompt.len() } else { 0 };
        let output = self.output(&job, &healing);
        let echo = self.echo(&job, &prompt);
        let respelling = if max_tokens == 0 { 0 } else { healing.spelling_tokens };
        let prediction = self.prediction(&job, &healing)?;
        let predicted = self.new_in(&prediction, &healing);
        // Idle work may evict what editors have cached, so a chat or a batch must not become that.
        let is_for_editor =
            purpose != Purpose::Other && plan.requests.len() < limits::EDITOR_SEQUENCES;
        let level = match settings.precomputes {
            true if is_for_editor => IDLE_LEVEL,
            true => IDLE_LEVEL - 1,
            false => settings.priority.min(IDLE_LEVEL - 1),
        };
        let request = Request {
            max_tokens: (max_tokens + respelling).min(room.max(max_tokens)),
            min_tokens: settings.min_tokens,
            sampling: self.defaults.sampling(&self.text.card.sampling, settings, purpose),
            end_tokens,
            logprobs: settings.logprobs.or((group.drawn > group.kept).then_some(0)),
            prompt_logprobs: settings.logprobs.filter(|_| settings.scores_prompt),
            prediction,
            opening: if max_tokens == 0 { Vec::new() } else { healing.opening },
            grammar,
            cache_salt: settings.cache_salt.clone(),
            priority: Priority { level, ..client },
            prompt: prompt.into(),
            ..Request::default()
        };

        let seed = settings.seed.unwrap_or_else(|| fastrand::u64(..));
        for draw in 0..group.drawn {
            let mut request = request.clone();
            request.sampling.seed = if draw == 0 { seed } else { random_bits(seed, draw) };
            let request = request.validate(self.bounds)?;
            let mut choice = Choice::new(plan.choices.len(), &request, output.clone(), max_tokens);
            choice.compare_with(predicted.clone());
            choice.echo = echo.clone();
            choice.time_limit = settings.time_limit;
            // A next edit's client looks for its markers in the answer.
            choice.shows_markers = !settings.skips_markers.unwrap_or(purpose != Purpose::NextEdit);
            choice.shows_tags = request.grammar.is_some() || reader.is_some();
            choice.reader = reader.clone();
            choice.drops_space = settings.constraint.is_none()
                && matches!(&job.prompt, Prompt::Chat(chat) if chat.ending != Ending::Continued)
                && self.text.tokenizer.adds_space();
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
