//! SGLang's `/generate`.

use std::collections::HashMap;

use serde_json::{Value, json};
use wingbeat_text::{Cut, Vocabulary};

use super::openai::label;
use super::{Body, Dialect, Reading};
use crate::api::constraints;
use crate::api::error::Result;
use crate::api::fields::{Fields, Names};
use crate::api::settings::{cache_salt, priority};
use crate::completion::choice::{End, Part, Token};
use crate::completion::job::{Job, Prompt, Settings};
use crate::completion::run::Run;

const DEFAULT_MAX_TOKENS: usize = 128;

struct Generate {
    /// Whether the reply is a list.
    batched: bool,
    logprobs: Option<usize>,
    /// The first prompt position whose log-probability is wanted.
    scored_from: Option<usize>,
    with_labels: bool,
    /// A stream repeats all of a choice in each chunk.
    so_far: HashMap<usize, Part>,
}

const NAMES: Names = &[
    ("prompt", "text"),
    ("max_tokens", "max_new_tokens"),
    ("min_tokens", "min_new_tokens"),
    ("seed", "sampling_seed"),
    ("logprobs", "top_logprobs_num"),
];

pub fn read(body: Body) -> Result<Reading> {
    let mut fields = Fields::new(body, NAMES);
    let streamed = fields.is_set("stream")?;
    fields.refuse(&["lora_path", "image_data", "token_ids_logprob"])?;
    let (prompts, listed) =
        match (Prompt::read(&mut fields, "text")?, Prompt::read(&mut fields, "input_ids")?) {
            (Some(prompts), None) | (None, Some(prompts)) => prompts,
            _ => return Err(fields.invalid("text", "give either this or input_ids")),
        };
    let top = fields.count("logprobs")?.unwrap_or(0);
    let logprobs = fields.is_set("return_logprob")?.then_some(top);
    let scored_from = logprobs.and(fields.count_or_default("logprob_start_len")?);
    let cache_salt = cache_salt(&mut fields)?;
    let priority = priority(&fields);
    let constraint = constraints::read(&mut fields)?;
    let settings = |mut parameters: Fields| {
        let read = Settings::read(&mut parameters)?.or_max_tokens(DEFAULT_MAX_TOKENS);
        Ok(Settings {
            logprobs,
            scores_prompt: scored_from.is_some(),
            cache_salt: cache_salt.clone().unwrap_or(read.cache_salt),
            priority: priority.unwrap_or(read.priority),
            constraint: constraints::either(&parameters, constraint.clone(), read.constraint)?,
            ..read
        })
    };
    let settings: Vec<Settings> = match fields.peek("sampling_params").is_array() {
        true => {
            fields.objects("sampling_params")?.into_iter().map(settings).collect::<Result<_>>()?
        }
        false => vec![settings(fields.object("sampling_params")?)?; prompts.len()],
    };
    if settings.len() != prompts.len() {
        let problem = format!("has {} entries for {} prompts", settings.len(), prompts.len());
        return Err(fields.invalid("sampling_params", &problem));
    }
    let dialect = Generate {
        batched: listed || settings.iter().any(|settings| settings.n > Some(1)),
        logprobs,
        scored_from,
        with_labels: fields.is_set("return_text_in_logprobs")?,
        so_far: HashMap::new(),
    };
    let jobs = prompts.into_iter().zip(settings).map(|(prompt, settings)| Job { prompt, settings });
    Ok(Reading { dialect: Box::new(dialect), jobs: jobs.collect(), streamed })
}

impl Dialect for Generate {
    fn names(&self) -> Names {
        NAMES
    }

    fn whole(&self, run: &Run, choices: Vec<Part>) -> Value {
        let mut results = choices.iter().map(|part| self.result(run, part));
        if self.batched { results.collect() } else { results.next().into() }
    }

    fn chunk(&mut self, run: &Run, part: Part) -> Value {
        let index = part.index;
        self.so_far.entry(index).or_default().append(part);
        let mut result = self.result(run, &self.so_far[&index]);
        if self.batched {
            result["index"] = index.into();
        }
        result
    }
}

impl Generate {
    fn result(&self, run: &Run, part: &Part) -> Value {
        let finish_reason = part.end.as_ref().map(|end| match end {
            End::Length => json!({"type": "length", "length": part.usage.completion}),
            End::Token(id) => json!({"type": "stop", "matched": id}),
            End::Cut(Cut::Stop(text)) => json!({"type": "stop", "matched": text}),
            End::Cut(Cut::BlockEnd | Cut::Unfit) => json!({"type": "stop", "matched": null}),
        });
        let (waiting, generating) = run.times();
        let mut result = json!({
            "text": part.text,
            "output_ids": Value::from_iter(part.tokens.iter().map(|token| token.id)),
            "meta_info": {
                "id": run.id,
                "finish_reason": finish_reason,
                "prompt_tokens": part.usage.prompt,
                "completion_tokens": part.usage.completion,
                "cached_tokens": part.usage.cached,
                "e2e_latency": (waiting + generating).as_secs_f64(),
            },
        });
        if self.logprobs.is_some() {
            let prompt = part.prompt.get(self.scored_from.unwrap_or(0)..).unwrap_or_default();
            for (side, tokens) in [("input", prompt), ("output", &part.tokens)] {
                self.add_logprobs(&mut result["meta_info"], side, tokens, run.text.vocabulary());
            }
        }
        result
    }

    fn add_logprobs(
        &self,
        meta: &mut Value,
        side: &str,
        tokens: &[Token],
        vocabulary: &Vocabulary,
    ) {
        let entry = |id: u32, bytes: &[u8], score: Option<f32>| {
            json!([score, id, self.with_labels.then(|| label(bytes))])
        };
        let chosen = |token: &Token| entry(token.id, token.bytes(vocabulary), token.logprob());
        meta[format!("{side}_token_logprobs")] = tokens.iter().map(chosen).collect();
        if self.logprobs > Some(0) {
            let top = |token: &Token| {
                let top =
                    token.alternatives(vocabulary).map(|(id, b, score)| entry(id, b, Some(score)));
                token.logprob().map(|_| Value::from_iter(top))
            };
            meta[format!("{side}_top_logprobs")] = tokens.iter().map(top).collect();
        }
    }
}
