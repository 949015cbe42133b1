//! `wingbeat bench quality`: how often a running server's suggestion is the text that is missing.

mod samples;

use std::path::PathBuf;
use std::thread;

use anyhow::{Context, Result};
use clap::Args;
use clap::builder::RangedU64ValueParser;
use samples::{CursorKind, Sample};
use serde_json::{Value, json};
use wingbeat_core::EDITOR_CONTEXT_RANGE;

use crate::server::{Address, Server, explain};

/// The server's answers do not depend on its load, so this changes only the time taken.
const AT_ONCE: usize = 12;
const MAX_TOKENS: usize = 48;
const KINDS: [(CursorKind, &str); 4] = [
    (CursorKind::Anywhere, "at random"),
    (CursorKind::AfterIndent, "after an indent"),
    (CursorKind::InsideLine, "inside a line"),
    (CursorKind::NothingMissing, "of nothing"),
];

#[derive(Args)]
#[command(
    after_help = "Each sample takes text out of a line, and asks for it back as an editor would: \
the rest of the line from a random character or from the indent, a few words inside the line, or \
nothing. The first row has the server's own settings, and each other row changes one of them."
)]
pub struct Arguments {
    /// Source files, or folders of them
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    address: Address,
    /// How many cuts to make of each of the four kinds
    #[arg(long, value_name = "N", default_value = "150")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=100_000))]
    samples: usize,
    /// Also try prompts of at most these lengths, where the server's --editor-context is larger
    #[arg(long, value_name = "TOKENS,...", value_delimiter = ',', default_value = "256,1024,4096")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(*EDITOR_CONTEXT_RANGE.start() as u64..=*EDITOR_CONTEXT_RANGE.end() as u64))]
    contexts: Vec<usize>,
    /// Chooses the cuts
    #[arg(long, value_name = "N", default_value = "0")]
    seed: u64,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let texts = samples::read_files(&arguments.paths)?;
    let sets =
        KINDS.map(|(place, _)| samples::draw(&texts, place, arguments.samples, arguments.seed));
    let server = Server::at(&arguments.address);
    let model = server.first_model()?;
    let context =
        model["editor_context"].as_u64().context("the server is not a Wingbeat")? as usize;

    let mut rows = vec![
        ("as served".to_owned(), json!({})),
        ("without healing".into(), json!({"token_healing": false})),
    ];
    if !model["fill_in_the_middle"].is_null() {
        let other = if model["begun_lines"] == "prefix" { "middle" } else { "prefix" };
        rows.push((format!("begun lines in {other}"), json!({"begun_lines": other})));
    }
    let smaller = arguments.contexts.iter().filter(|&&tokens| tokens < context);
    rows.extend(
        smaller.map(|tokens| (format!("{tokens} tokens"), json!({"editor_context": tokens}))),
    );

    let name = model["id"].as_str().unwrap_or_default();
    println!("{name}, with prompts of up to {context} tokens.");
    println!("Won and lost count the cuts at which a row differs from the first.\n");
    let title =
        |(set, (_, place)): (&Vec<_>, _)| format!("{:>26}", format!("{} cuts {place}", set.len()));
    println!("{:24}{}", "", sets.iter().zip(KINDS).map(title).collect::<String>());
    println!("{:24}{}", "", "   exact  share  won  lost".repeat(sets.len()));
    let mut first = None;
    for (name, settings) in rows {
        let scores = sets.iter().map(|set| score(&server, set, &settings));
        let scores = scores.collect::<Result<Vec<_>>>()?;
        let first = first.get_or_insert_with(|| scores.clone());
        let row: String = scores.iter().zip(first).map(|(now, first)| cells(now, first)).collect();
        println!("{name:24}{row}");
    }
    Ok(())
}

/// Whether each sample's suggestion was right.
fn score(server: &Server, samples: &[Sample], settings: &Value) -> Result<Vec<bool>> {
    let mut scores = Vec::new();
    for together in samples.chunks(AT_ONCE) {
        thread::scope(|scope| {
            let ask = |sample| scope.spawn(move || is_right(server, sample, settings));
            for call in together.iter().map(ask).collect::<Vec<_>>() {
                scores.push(call.join().expect("a call does not panic")?);
            }
            anyhow::Ok(())
        })?;
    }
    Ok(scores)
}

fn is_right(server: &Server, sample: &Sample, settings: &Value) -> Result<bool> {
    let mut body = settings.clone();
    (body["prompt"], body["suffix"]) = (json!(sample.before), json!(sample.after));
    (body["max_tokens"], body["stop"]) = (json!(MAX_TOKENS), json!("\n"));
    body["temperature"] = json!(0);
    let reply: Value =
        server.post("v1/completions").send_json(body).map_err(explain)?.into_json()?;
    let text = reply["choices"][0]["text"].as_str().context("the server's reply has no text")?;
    Ok(text.trim_end() == sample.wanted.trim_end())
}

fn cells(scores: &[bool], first: &[bool]) -> String {
    let count =
        |pair| scores.iter().zip(first).filter(|&(&now, &then)| (now, then) == pair).count();
    let (won, lost) = (count((true, false)), count((false, true)));
    let exact = won + count((true, true));
    let percent = 100.0 * exact as f64 / scores.len().max(1) as f64;
    format!("{exact:8}{percent:6.1}%{won:5}{lost:6}")
}
