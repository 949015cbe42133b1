//! OpenAI's completions, and Copilot's additions to them.

use serde_json::{Map, Value};
use wingbeat_text::echo_offsets::echo_offsets;
use wingbeat_text::{BlockRule, Cursor, Snippet, TextModel, unchanged_answer};

use super::openai::{Envelope, label};
use super::{Body, Dialect, Reading, openai};
use crate::api::error::Result;
use crate::api::fields::Fields;
use crate::completion::choice::{Part, Token};
use crate::completion::job::{Job, Prompt, Settings};
use crate::completion::limits;
use crate::completion::run::Run;

const OBJECT: &str = "text_completion";
const DEFAULT_MAX_TOKENS: usize = 16;

struct Completions {
    envelope: Envelope,
    with_logprobs: bool,
}

/// On this route, only a request with a `suffix` counts as an editor request.
pub fn read(body: Body) -> Result<Reading> {
    read_from(body, false)
}

/// On `/v1/engines/NAME/completions`, every request counts as an editor request.
pub fn read_copilots(body: Body) -> Result<Reading> {
    read_from(body, true)
}

fn read_from(body: Body, from_editor: bool) -> Result<Reading> {
    let mut fields = Fields::new(body, &[]);
    let streamed = fields.is_set("stream")?;
    let mut settings = Settings::read(&mut fields)?.or_max_tokens(DEFAULT_MAX_TOKENS);
    settings.best_of = fields.count("best_of")?;
    if streamed && settings.best_of > settings.n.or(Some(1)) {
        return Err(fields.invalid("best_of", "must equal n in a stream"));
    }
    settings.logprobs = fields.count("logprobs")?;
    settings.echo = fields.is_set("echo")?;
    settings.scores_prompt = settings.echo && settings.logprobs.is_some();

    let mut extra = fields.object("extra")?;
    let next_indent = extra.count_or_default("next_indent")?.unwrap_or(0);
    settings.block =
        extra.is_set("trim_by_indentation")?.then_some(BlockRule::AtCursor { next_indent });
    let context = extra.texts("context")?;
    limits::check("extra.context", context.len(), limits::PARTS, "entries")?;
    let cursor = Cursor {
        snippets: context.into_iter().map(|text| Snippet { path: None, text }).collect(),
        // Other clients also send `next_indent`, but only Copilot sends `suffix_tokens`.
        next_line_indent: extra.take("suffix_tokens").map(|_| next_indent),
        ..Cursor::default()
    };

    let dialect = Completions {
        envelope: Envelope::read(&mut fields, "cmpl")?,
        with_logprobs: settings.logprobs.is_some(),
    };
    let jobs = jobs(&mut fields, &settings, cursor, from_editor)?;
    Ok(Reading { dialect: Box::new(dialect), jobs, streamed })
}

impl Dialect for Completions {
    fn whole(&self, run: &Run, choices: Vec<Part>) -> Value {
        let choices = choices.iter().map(|part| self.choice(run, part));
        self.envelope.whole(run, OBJECT, choices.collect())
    }

    fn chunk(&mut self, run: &Run, part: Part) -> Value {
        self.envelope.chunk(run, OBJECT, self.choice(run, &part))
    }

    fn last_chunk(&self, run: &Run) -> Option<Value> {
        self.envelope.last_chunk(run, OBJECT)
    }
}

impl Completions {
    fn choice(&self, run: &Run, part: &Part) -> Value {
        let logprobs = self.with_logprobs.then(|| logprobs(part, &run.text));
        openai::choice(part, "text", part.text.as_str().into(), logprobs)
    }
}

/// Reads `prompt` and `suffix`. `cursor` holds the rest of an editor's context, such as other
/// files.
pub fn jobs(
    fields: &mut Fields,
    settings: &Settings,
    cursor: Cursor,
    from_editor: bool,
) -> Result<Vec<Job>> {
    let (prompts, _) =
        Prompt::read(fields, "prompt")?.ok_or_else(|| fields.invalid("prompt", "is required"))?;
    let suffix = fields.text("suffix")?;
    let context = cursor.snippets.iter().map(|snippet| &snippet.text);
    let shared: usize = context.chain(&suffix).map(|text| text.len() + 1).sum();
    limits::check("suffix", shared * prompts.len(), limits::BODY_BYTES, "bytes over all prompts")?;
    let predicted =
        settings.prediction.as_ref().map_or(0, |text| text.len().min(limits::PREDICTION_BYTES));
    limits::check(
        "prediction",
        predicted * prompts.len(),
        limits::BODY_BYTES,
        "bytes over all prompts",
    )?;
    let has_ids = prompts.iter().any(|prompt| matches!(prompt, Prompt::Tokens(_)));
    if has_ids && suffix.as_ref().is_some_and(|suffix| !suffix.is_empty()) {
        return Err(fields.invalid("suffix", "needs a prompt of text, not of token ids"));
    }
    let job = |prompt| job(prompt, suffix.clone(), settings, cursor.clone(), from_editor);
    Ok(prompts.into_iter().map(job).collect())
}

pub fn job(
    prompt: Prompt,
    suffix: Option<String>,
    settings: &Settings,
    cursor: Cursor,
    from_editor: bool,
) -> Job {
    let unchanged = match (&prompt, &suffix) {
        (Prompt::Text(written), None) => unchanged_answer(written).map(Into::into),
        _ => None,
    };
    let is_at_cursor = (from_editor || suffix.is_some()) && unchanged.is_none();
    let prompt = match prompt {
        Prompt::Text(before) if is_at_cursor => {
            Prompt::Cursor(Cursor { before, after: suffix, ..cursor })
        }
        other => other,
    };
    Job { prompt, settings: Settings { unchanged, ..settings.clone() } }
}

fn logprobs(part: &Part, model: &TextModel) -> Value {
    let vocabulary = model.vocabulary();
    let prompt: Vec<u32> = part.prompt.iter().map(|token| token.id).collect();
    let mut offsets = echo_offsets(model, &prompt, &part.text[..part.echoed]);
    offsets.extend(part.tokens.iter().map(|token| token.offset));
    let column = |cell: &dyn Fn(&Token) -> Value| -> Value {
        part.prompt.iter().chain(&part.tokens).map(cell).collect()
    };
    let top = |token: &Token| {
        let mut top = Map::new();
        let others = token.alternatives(vocabulary).map(|(_, bytes, score)| (bytes, score));
        for (bytes, score) in others.chain([(token.bytes(vocabulary), token.logprob()?)]) {
            top.entry(label(bytes)).or_insert(score.into());
        }
        Some(top)
    };
    Value::from_iter([
        ("tokens", column(&|token| label(token.bytes(vocabulary)).into())),
        ("token_logprobs", column(&|token| token.logprob().into())),
        ("top_logprobs", column(&|token| top(token).into())),
        ("text_offset", offsets.into()),
    ])
}
