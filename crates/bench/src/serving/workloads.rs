//! What is asked of the server, and when.

use std::time::Duration;

use anyhow::Result;
use clap::builder::RangedU64ValueParser;
use clap::{Args, ValueEnum};
use fastrand::Rng;
use serde_json::{Map, json};

use super::corpus::Corpus;
use super::crowding;
use super::crowding::Load;
use super::editing::Window;
use super::job::Job;
use crate::replay::Commits;

/// The prompt and new tokens of six requests that a FauxPilot user sent at once.
const BURST: [(usize, usize); 6] =
    [(674, 500), (1361, 500), (598, 500), (406, 500), (1600, 442), (1377, 500)];
/// All that `noise` may write. With so few, short repeats keep tempting a drafter.
const NOISE_WORDS: &str = " red green blue black white north south east west up down left right \
    one two three four five six seven";

/// Sizes are prompt tokens + new tokens.
#[derive(Clone, Copy, ValueEnum)]
pub enum Workload {
    /// Six requests at once, of 406 to 1,600 + about 500
    Burst,
    /// One request of 135 + 500
    Single,
    /// One request of 1,600 + 1
    Prefill,
    /// 30 requests of about 1,400 + 24, each a few keystrokes after the last
    Typing,
    /// Six sampled requests of 32 + 200, one after another and then together
    Sampled,
    /// Requests of 256 + 32 that arrive at random, at each of --rates
    Sweep,
    /// Three requests of about 430 + 200 whose answers copy their prompts
    Copying,
    /// 36 requests of 500 or more + 16, at the ends of successive lines of three files
    Lines,
    /// Three requests of 64 + 200 whose answers are random words, so that drafts are wrong
    Noise,
    /// A repository's commits are typed, with moves, deletions and closed brackets, + 16 each time,
    /// in each of --windows. The server needs /infill, and a model that fills in the middle
    Editing,
    /// 20 keystrokes in a cached file of 200 KB, + 16 each time: alone, beside cold prompts, beside
    /// another editor's, beside four bodies of 7 MB, and beside the costliest grammars. It needs /infill too
    Crowding,
    /// Three cached prompts of about 430 + 300 whose answers copy them, each with a prediction that
    /// has one name wrong
    Rewriting,
    /// Three sampled requests of 64 + 200: as free text, as one JSON string, as records with free
    /// values, and as records that are mostly fixed
    Schemas,
}

#[derive(Args)]
pub struct Variants {
    /// The sweep's mean rates, in requests a second
    #[arg(long, value_name = "RATE,...", value_delimiter = ',', value_parser = parse_rate)]
    #[arg(default_value = "0.5,1,2,4")]
    rates: Vec<f64>,
    /// How many requests the sweep makes at each rate
    #[arg(long, value_name = "N", default_value = "32")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=10_000))]
    requests: usize,
    /// What the editing workload sends of a file
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "lines,characters,whole")]
    windows: Vec<Window>,
    #[command(flatten)]
    commits: Commits,
    /// How long the editing workload waits after each answer. The pauses are not timed
    #[arg(long, value_name = "MILLISECONDS", default_value = "0")]
    pause: u64,
    /// Has the crowding workload type beside chats with this other model of the server
    #[arg(long, value_name = "NAME")]
    chat_model: Option<String>,
}

pub enum Plan {
    /// Each is sent when the one before it is done.
    InTurn(Vec<Job>),
    /// Each is sent this long after the one before it is done.
    Paused(Vec<Job>, Duration),
    /// They are sent in turn, each with a prediction of its answer.
    Predicted(Vec<Job>),
    /// Each is sent this long after the start, whatever has become of the others.
    Arrivals(Vec<(Duration, Job)>),
    /// They are sent in turn with a typist's pauses, and the load runs from the second one on.
    Beside(Vec<Job>, Load),
}

impl Plan {
    fn together(jobs: Vec<Job>) -> Self {
        Self::Arrivals(jobs.into_iter().map(|job| (Duration::ZERO, job)).collect())
    }
}

impl Workload {
    /// One for each row of the table. They are the same whichever other workloads are run.
    pub fn plans(
        self,
        corpus: &Corpus,
        seed: u32,
        variants: &Variants,
    ) -> Result<Vec<(String, Plan)>> {
        let mut maker =
            Maker { corpus, random: Rng::with_seed(u64::from(seed) << 8 | self as u64) };
        let (name, plan) = match self {
            Self::Burst => ("burst", Plan::together(maker.greedy(&BURST)?)),
            Self::Single => ("single", Plan::InTurn(maker.greedy(&[(135, 500)])?)),
            Self::Prefill => ("prefill", Plan::InTurn(maker.greedy(&[(1600, 1)])?)),
            Self::Typing => ("typing", Plan::InTurn(maker.typing()?)),
            Self::Copying => ("copying", Plan::InTurn(maker.copying(200)?)),
            Self::Rewriting => ("rewriting", Plan::Predicted(maker.copying(300)?)),
            Self::Lines => ("lines", Plan::InTurn(maker.lines()?)),
            Self::Noise => ("noise", Plan::InTurn(maker.noise()?)),
            Self::Sampled => {
                return Ok(vec![
                    ("sampled-in-turn".into(), Plan::InTurn(maker.sampled()?)),
                    ("sampled-together".into(), Plan::together(maker.sampled()?)),
                ]);
            }
            Self::Schemas => {
                let rows = super::schemas::rows(&maker.greedy(&[(64, 200); 3])?);
                return Ok(rows.map(|(name, jobs)| (name.into(), Plan::InTurn(jobs))).into());
            }
            Self::Sweep => {
                let plan =
                    |&rate| Ok((format!("sweep-{rate}"), maker.sweep(rate, variants.requests)?));
                return variants.rates.iter().map(plan).collect();
            }
            Self::Editing => {
                let edits = variants.commits.edits(seed)?;
                let plan = |&window: &Window| {
                    let name = window.to_possible_value().expect("no window is hidden");
                    let name = format!("editing-{}", name.get_name());
                    let jobs = window.jobs(&edits, &format!("{seed} {name}"));
                    (name, Plan::Paused(jobs, Duration::from_millis(variants.pause)))
                };
                return Ok(variants.windows.iter().map(plan).collect());
            }
            Self::Crowding => {
                let keystrokes = crowding::keystrokes(corpus, &mut maker.random)?;
                let plan = |(name, load): (&str, Load)| {
                    // Each row has its own cache, or it would draft the answers of the one before.
                    let mut jobs = keystrokes.clone();
                    let salt = json!(format!("{seed} {name}"));
                    jobs.iter_mut().for_each(|job| job.settings["cache_salt"] = salt.clone());
                    (name.into(), Plan::Beside(jobs, load))
                };
                return Ok(match &variants.chat_model {
                    Some(model) => {
                        crowding::chats(corpus, &mut maker.random, model)?.map(plan).into()
                    }
                    None => crowding::loads(corpus, &mut maker.random)?.map(plan).into(),
                });
            }
        };
        Ok(vec![(name.into(), plan)])
    }
}

struct Maker<'a> {
    corpus: &'a Corpus,
    random: Rng,
}

impl Maker<'_> {
    fn greedy(&mut self, sizes: &[(usize, usize)]) -> Result<Vec<Job>> {
        let job =
            |&(prompt, new)| Ok(Job::greedy(self.corpus.prompt(&mut self.random, prompt)?, new));
        sizes.iter().map(job).collect()
    }

    fn typing(&mut self) -> Result<Vec<Job>> {
        let (text, mut end) = self.corpus.excerpt(&mut self.random, 1400)?;
        let mut jobs = vec![Job::opening(&text[..end])];
        for _ in 0..30 {
            let typed = text[end..].chars().take(self.random.usize(1..=6));
            end += typed.map(char::len_utf8).sum::<usize>();
            jobs.push(Job::greedy(&text[..end], 24));
        }
        Ok(jobs)
    }

    fn sampled(&mut self) -> Result<Vec<Job>> {
        let mut jobs = self.greedy(&[(32, 200); 6])?;
        for job in &mut jobs {
            job.settings = json!({"temperature": 0.8, "top_p": 0.95, "seed": self.seed()});
        }
        Ok(jobs)
    }

    /// A Poisson process.
    fn sweep(&mut self, rate: f64, requests: usize) -> Result<Plan> {
        let mut arrival = Duration::ZERO;
        let timed = self.greedy(&vec![(256, 32); requests])?.into_iter().map(|job| {
            let gap = Duration::from_secs_f64((1.0 - self.random.f64()).recip().ln() / rate);
            let next = arrival + gap;
            (std::mem::replace(&mut arrival, next), job)
        });
        Ok(Plan::Arrivals(timed.collect()))
    }

    /// A passage, and then its beginning again.
    fn copying(&mut self, new_tokens: usize) -> Result<Vec<Job>> {
        let mut jobs = self.greedy(&[(400, new_tokens); 3])?;
        for Job { prompt, .. } in &mut jobs {
            let beginning: String = prompt.chars().take(120).collect();
            *prompt = format!("{prompt}\n\n\n{}", beginning.trim_end());
        }
        Ok(jobs)
    }

    fn lines(&mut self) -> Result<Vec<Job>> {
        let mut jobs = Vec::new();
        for _ in 0..3 {
            let (text, start) = self.corpus.excerpt(&mut self.random, 500)?;
            let breaks = text.match_indices('\n').map(|(at, _)| at);
            let line_ends = breaks.filter(|&at| at > start && !text[..at].ends_with('\n'));
            jobs.push(Job::opening(&text[..start]));
            jobs.extend(line_ends.take(12).map(|end| Job::greedy(&text[..end], 16)));
        }
        Ok(jobs)
    }

    fn noise(&mut self) -> Result<Vec<Job>> {
        let words = self.corpus.token_ids(NOISE_WORDS)?;
        let bias: Map<_, _> = words.iter().map(|id| (id.to_string(), json!(100))).collect();
        let mut jobs = self.greedy(&[(64, 200); 3])?;
        for job in &mut jobs {
            // The penalty evens out the words, and keeps the model from settling into a loop.
            job.settings = json!({
                "temperature": 2, "frequency_penalty": 1, "logit_bias": bias, "seed": self.seed(),
            });
        }
        Ok(jobs)
    }

    /// Small enough for any server.
    fn seed(&mut self) -> i32 {
        self.random.i32(0..)
    }
}

fn parse_rate(text: &str) -> Result<f64, String> {
    let rate = text.trim().parse().ok().filter(|rate| (0.001..=1e6).contains(rate));
    rate.ok_or_else(|| "use a number from 0.001 to 1000000".into())
}
