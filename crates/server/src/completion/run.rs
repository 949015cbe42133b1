//! The choices of one request, as they are generated. Dropping a run cancels them.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tokio::sync::OwnedSemaphorePermit;
use wingbeat_core::Error;
use wingbeat_model::identity::Fingerprint;
use wingbeat_text::TextModel;

use super::choice::{Choice, Part, Usage, cut_short};
use super::plan::Group;
use crate::backend::{Events, Submitted};

pub struct Run {
    pub model: Arc<str>,
    pub fingerprint: Arc<OnceLock<Fingerprint>>,
    pub text: Arc<TextModel>,
    pub id: String,
    /// The time at which the run began, in seconds since 1970.
    pub created: u64,
    started: Instant,
    first_part: Option<Instant>,
    parts: BoxStream<'static, Result<Part, Error>>,
    groups: Vec<Group>,
    /// The tokens that each choice has used so far.
    usages: Vec<Usage>,
    unfinished: usize,
    /// The run holds this share of the working memory.
    pub(crate) memory: Arc<OwnedSemaphorePermit>,
}

impl Run {
    /// Once `abandoned` is ready, the run ends with an error.
    pub(crate) fn new(
        model: Arc<str>,
        text: Arc<TextModel>,
        choices: Vec<Choice>,
        Submitted { events, fingerprint }: Submitted,
        groups: Vec<Group>,
        memory: OwnedSemaphorePermit,
        abandoned: impl Future + Send + 'static,
    ) -> Self {
        let count = choices.len();
        let each = choices.into_iter().zip(events);
        let parts = stream::select_all(each.map(|(c, events)| parts(c, events, text.clone())));
        Self {
            parts: parts.take_until(async { drop(abandoned.await) }).boxed(),
            model,
            fingerprint,
            text,
            id: format!("{:032x}", fastrand::u128(..)),
            created: unix_time(),
            started: Instant::now(),
            first_part: None,
            groups,
            usages: vec![Usage::default(); count],
            unfinished: count,
            memory: Arc::new(memory),
        }
    }

    /// Returns `None` once every choice has ended.
    pub async fn next(&mut self) -> Result<Option<Part>, Error> {
        if self.is_done() {
            return Ok(None);
        }
        let stopping = || Err(Error::Unavailable("the server is stopping".into()));
        let part = self.parts.next().await.unwrap_or_else(stopping)?;
        self.first_part.get_or_insert_with(Instant::now);
        self.usages[part.index] = part.usage;
        self.unfinished -= usize::from(part.end.is_some());
        Ok(Some(part))
    }

    pub fn is_done(&self) -> bool {
        self.unfinished == 0
    }

    /// Gives an empty part for each choice, to which its parts can be appended.
    pub fn blank_choices(&self) -> Vec<Part> {
        vec![Part::default(); self.usages.len()]
    }

    /// Applies `best_of`.
    pub fn keep_best(&self, choices: Vec<Part>) -> Vec<Part> {
        let (mut choices, mut best) = (choices.into_iter(), Vec::new());
        for group in &self.groups {
            let mut drawn: Vec<Part> = choices.by_ref().take(group.drawn).collect();
            if group.drawn > group.kept {
                drawn.sort_by(|a, b| b.mean_logprob().total_cmp(&a.mean_logprob()));
            }
            best.extend(drawn.into_iter().take(group.kept));
        }
        best.into_iter().enumerate().map(|(index, choice)| Part { index, ..choice }).collect()
    }

    /// Adds up the tokens used so far. Each prompt counts once, however many choices it has.
    pub fn usage(&self) -> Usage {
        let (mut total, mut rest) = (Usage::default(), &self.usages[..]);
        for group in &self.groups {
            let (usages, others) = rest.split_at(group.drawn);
            let begun = || usages.iter().filter(|usage| usage.prompt > 0);
            total.prompt += begun().next().map_or(0, |usage| usage.prompt);
            total.cached += begun().map(|usage| usage.cached).min().unwrap_or(0);
            total.completion += begun().map(|usage| usage.completion).sum::<usize>();
            total.predicted += begun().map(|usage| usage.predicted).sum::<usize>();
            total.accepted += begun().map(|usage| usage.accepted).sum::<usize>();
            rest = others;
        }
        total
    }

    /// The time until the first part, and the time since.
    pub fn times(&self) -> (Duration, Duration) {
        let first = self.first_part.unwrap_or_else(Instant::now);
        (first - self.started, first.elapsed())
    }
}

/// Lets go of `events` with the last part, so that a stop string also stops the generation.
fn parts(
    choice: Choice,
    events: Events,
    text: Arc<TextModel>,
) -> BoxStream<'static, Result<Part, Error>> {
    let next = |state: Option<(Choice, Events, Arc<TextModel>)>| async {
        let (mut choice, mut events, text) = state?;
        let event = events.next().await.ok_or_else(cut_short);
        let part = event.and_then(|event| choice.read(event, text.vocabulary()));
        let goes_on = part.as_ref().is_ok_and(|part| part.end.is_none());
        Some((part, goes_on.then_some((choice, events, text))))
    };
    stream::unfold(Some((choice, events, text)), next).boxed()
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
