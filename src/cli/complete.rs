//! `wingbeat complete`.

use std::io::{self, BufRead, BufReader, IsTerminal, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap::{Arg, Args};
use serde_json::{Value, json};
use wingbeat_server::{Completer, Job, Prompt, Settings};
use wingbeat_text::{BlockRule, Cursor};

use super::remote::{Remote, printable};
use super::source;
use crate::config::{CommandLine, Flags};

#[derive(Args)]
#[command(after_help = "Examples:
  wingbeat complete app.py           at the end of the file
  wingbeat complete app.py:12        at the end of line 12
  wingbeat complete app.py:12:5      before the fifth character of line 12
  wingbeat complete app.py:12 --url localhost:5000")]
pub struct Arguments {
    /// Where the cursor is; lines and columns count from 1, and the file - is standard input
    #[arg(value_name = "FILE[:LINE[:COLUMN]]")]
    place: String,
    /// The most tokens to suggest; a suggestion also ends with its block
    #[arg(long, env = "WINGBEAT_MAX_TOKENS", value_name = "N", default_value = "128")]
    max_tokens: u32,
    /// 0 gives the likeliest suggestion; more gives variety
    #[arg(long, env = "WINGBEAT_TEMPERATURE", value_name = "T", default_value = "0")]
    temperature: f32,
    /// Makes a suggestion with a temperature repeatable
    #[arg(long, env = "WINGBEAT_SEED", value_name = "N")]
    seed: Option<u64>,
    /// Ask the Wingbeat server at this address, instead of loading a model
    #[arg(long, env = "WINGBEAT_URL", hide_env_values = true)]
    url: Option<String>,
    /// The key that the server at --url needs, if any
    #[arg(long, env = "WINGBEAT_API_KEY", value_name = "KEY", hide_env_values = true)]
    api_key: Option<String>,
    #[command(flatten)]
    model: CommandLine<ModelFlags>,
}

struct ModelFlags;

impl Flags for ModelFlags {
    /// This command has a `--temperature` of its own.
    fn all() -> Vec<Arg> {
        source::model_flags().filter(|flag| flag.get_id() != "temperature").collect()
    }
}

pub fn run(arguments: Arguments) -> Result<()> {
    let (path, numbers) = split_place(&arguments.place);
    let text = read(path).with_context(|| format!("cannot read {path}"))?;
    let text = text.trim_start_matches('\u{feff}');
    let (before, after) = text.split_at(offset(text, &numbers).context(path.to_owned())?);
    let cursor = Cursor { before: before.into(), after: Some(after.into()), ..Cursor::default() };
    let printed = match &arguments.url {
        Some(url) => ask_server(url, &arguments, &cursor),
        None => generate_here(arguments, cursor),
    };
    match printed {
        // The reader of a pipe may stop early, as `head` does.
        Err(error)
            if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) =>
        {
            Ok(())
        }
        // Output to a pipe is exactly the suggestion, ready to insert.
        Ok(()) if io::stdout().is_terminal() => print("\n"),
        printed => printed,
    }
}

fn ask_server(url: &str, arguments: &Arguments, cursor: &Cursor) -> Result<()> {
    ensure!(
        !arguments.model.has_flags(),
        "the server at --url (or WINGBEAT_URL) has its own model; leave out either that or the model's flags"
    );
    let server = Remote::new(url, arguments.api_key.as_deref())?;
    let body = json!({
        "prompt": cursor.before,
        "suffix": cursor.after,
        "max_tokens": arguments.max_tokens,
        "temperature": arguments.temperature,
        "seed": arguments.seed,
        "stream": true,
        "extra": {"trim_by_indentation": true, "next_indent": cursor.next_indent()},
    });
    let lines = BufReader::new(server.post("/v1/completions", &body)?.into_reader()).lines();
    for line in lines.map_while(Result::ok).filter(|line| !line.is_empty()) {
        let event: Value = match line.strip_prefix("data: ") {
            Some("[DONE]") => return Ok(()),
            data => {
                serde_json::from_str(data.unwrap_or_default()).context(server.not_wingbeat())?
            }
        };
        if let Some(message) = event["error"]["message"].as_str() {
            bail!("{} failed: {}", server.origin, printable(message));
        }
        print(event["choices"][0]["text"].as_str().unwrap_or_default())?;
    }
    bail!("the connection to {} was lost before the suggestion ended", server.origin)
}

fn generate_here(arguments: Arguments, cursor: Cursor) -> Result<()> {
    let settings = Settings {
        max_tokens: Some(arguments.max_tokens as usize),
        temperature: Some(arguments.temperature),
        seed: arguments.seed,
        block: Some(BlockRule::AtCursor { next_indent: cursor.next_indent() }),
        ..Settings::default()
    };
    let job = Job { prompt: Prompt::Cursor(cursor), settings };
    let config = arguments.model.resolve()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let completer = source::open(&config.models[0]).map_err(|error| config.explain(error))?;
        let printed = run_job(&completer, job).await;
        completer.settle().await;
        printed
    })
}

async fn run_job(completer: &Completer, job: Job) -> Result<()> {
    let plan = completer.planner().await?.plan(vec![job], || ())?;
    let mut run = completer.start(plan).await?;
    while let Some(part) = run.next().await? {
        print(&part.text)?;
    }
    Ok(())
}

fn print(text: &str) -> Result<()> {
    let mut out = io::stdout();
    Ok(out.write_all(text.as_bytes()).and_then(|()| out.flush())?)
}

fn read(path: &str) -> Result<String> {
    let mut bytes = Vec::new();
    match path {
        "-" => io::stdin().read_to_end(&mut bytes)?,
        _ => std::fs::File::open(path)?.read_to_end(&mut bytes)?,
    };
    String::from_utf8(bytes).context("it is not UTF-8 text")
}

/// Splits `FILE[:LINE[:COLUMN]]` into the file and up to two numbers. A compiler's trailing colon
/// is allowed.
fn split_place(place: &str) -> (&str, Vec<usize>) {
    let (mut path, mut numbers) = (place.strip_suffix(':').unwrap_or(place), Vec::new());
    while numbers.len() < 2 && !Path::new(path).exists() {
        let split = path.rsplit_once(':');
        let Some((rest, Ok(number))) = split.map(|(rest, last)| (rest, last.parse())) else {
            break;
        };
        numbers.insert(0, number);
        path = rest;
    }
    (path, numbers)
}

/// The cursor's byte offset, given its optional line and column.
fn offset(text: &str, numbers: &[usize]) -> Result<usize> {
    let Some(&number) = numbers.first() else { return Ok(text.len()) };
    ensure!(!numbers.contains(&0), "lines and columns count from 1");
    let mut starts = [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1));
    let start = starts.nth(number - 1).with_context(|| {
        format!("there is no line {number}; the file has {}", text.lines().count())
    })?;
    let line = text[start..].lines().next().unwrap_or_default();
    let Some(&column) = numbers.get(1) else { return Ok(start + line.len()) };
    let mut places = line.char_indices().map(|(at, _)| at).chain([line.len()]);
    let within = places.nth(column - 1).with_context(|| {
        let length = line.chars().count();
        format!("there is no column {column}; line {number} has {length} characters")
    })?;
    Ok(start + within)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_is_a_file_and_up_to_two_numbers() {
        assert_eq!(split_place("a.py"), ("a.py", vec![]));
        assert_eq!(split_place("a.py:3"), ("a.py", vec![3]));
        assert_eq!(split_place("a:1:3:14:"), ("a:1", vec![3, 14]));
        assert_eq!(split_place("a:b"), ("a:b", vec![]));
    }

    #[test]
    fn columns_count_characters_and_a_line_ends_before_its_line_end() {
        let text = "é = 1\r\nb\r\n";
        let before = |numbers: &[usize]| offset(text, numbers).map(|at| &text[..at]);
        assert_eq!(before(&[]).unwrap(), text);
        assert_eq!(before(&[1]).unwrap(), "é = 1");
        assert_eq!(before(&[1, 2]).unwrap(), "é");
        assert_eq!(before(&[2, 2]).unwrap(), "é = 1\r\nb");
        assert_eq!(before(&[3, 1]).unwrap(), text);
        for (numbers, cause) in [(&[4][..], "line 4"), (&[2, 3], "column 3"), (&[0], "from 1")] {
            assert!(before(numbers).unwrap_err().to_string().contains(cause));
        }
    }
}
