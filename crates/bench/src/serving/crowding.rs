//! Someone types in a large file that is cached, while other clients load the server.

use anyhow::Result;
use fastrand::Rng;
use serde_json::{Value, json};

use super::corpus::Corpus;
use super::job::Job;

const FILE_BYTES: usize = 200 << 10;
const LEAST_LINES: usize = 300;
const KEYSTROKES: usize = 20;
const NEW_TOKENS: usize = 16;
const COLD_PROMPT_TOKENS: usize = 3000;
/// A large body has this many prompts of this many words, which makes 7 MB.
const LARGE_BODY: (usize, usize) = (255, 5400);
/// The grammars that cost most of those that are accepted: one whose lexer needs new states for
/// every mask, one that is as ambiguous as can be, and one that is slow to compile.
const GROWING_REGEX: &str = "(?s:.*)[aeiou](?s:.){20}!!";
const AMBIGUOUS_GRAMMAR: &str = "root ::= root root | [^x]";
const CASE_FOLDED_CLASSES: usize = 190;
const WORDS: [&str; 8] = [" red", " green", " blue", " black", " east", " west", " down", " left"];

/// A request that so many clients send again and again, each time under a new `cache_salt`.
pub struct Load {
    pub route: &'static str,
    /// It goes to the benchmark's model unless it names another.
    pub body: Value,
    pub clients: usize,
    /// The status that it must get.
    pub status: u16,
}

/// The first request opens the file, and the others type the start of a line into its middle.
pub fn keystrokes(corpus: &Corpus, random: &mut Rng) -> Result<Vec<Job>> {
    let mut lines = Vec::new();
    while lines.iter().map(|line: &&str| line.len()).sum::<usize>() < FILE_BYTES {
        lines.extend(corpus.long_files(random, LEAST_LINES)?.concat());
    }
    let (earlier, later) = lines.split_at(lines.len() / 2);
    let (before, after) = (earlier.concat(), format!("\n{}", later.concat()));
    let typed = "    result = collect(self.items, key=lambda item: item.name)";
    let job = |index: usize| Job {
        suffix: Some(after.clone()),
        timed: index > 0,
        ..Job::greedy(&format!("{before}{}", &typed[..4 + 2 * index]), NEW_TOKENS)
    };
    Ok((0..=KEYSTROKES).map(job).collect())
}

/// Each load, and the name of its row.
pub fn loads(corpus: &Corpus, random: &mut Rng) -> Result<[(&'static str, Load); 7]> {
    let cold = corpus.prompt(random, COLD_PROMPT_TOKENS)?;
    let (prompts, words) = LARGE_BODY;
    let mut text = || (0..words).map(|_| WORDS[random.usize(..WORDS.len())]).collect::<String>();
    // The last prompt has the body refused once it is tokenised, as computing it would take hours.
    let large: Vec<Value> =
        (0..prompts).map(|_| json!(text())).chain([json!([u32::MAX])]).collect();
    let load = |clients, status, body| Load { route: "v1/completions", body, clients, status };
    let constrained = |field: &str, constraint: Value, new_tokens: usize| {
        let body = json!({"prompt": "x", field: constraint, "n": 16, "max_tokens": new_tokens, "temperature": 1});
        load(1, 200, body)
    };
    let slow_to_compile = format!("(?i){}", r"[\s\S]".repeat(CASE_FOLDED_CLASSES));
    Ok([
        ("beside-nothing", load(0, 200, Value::Null)),
        ("beside-prompt", load(1, 200, json!({"prompt": cold, "max_tokens": 1}))),
        ("beside-editor", load(1, 200, json!({"prompt": cold, "suffix": "\n", "max_tokens": 1}))),
        ("beside-bodies", load(4, 400, json!({"prompt": large, "max_tokens": 1}))),
        ("beside-regex", constrained("regex", GROWING_REGEX.into(), 20)),
        ("beside-grammar", constrained("grammar", AMBIGUOUS_GRAMMAR.into(), 20)),
        ("beside-compiling", constrained("regex", slow_to_compile.into(), 1)),
    ])
}

/// A chat with the server's other model that is nearly all answer, and one that is nearly all prompt.
pub fn chats(corpus: &Corpus, random: &mut Rng, model: &str) -> Result<[(&'static str, Load); 3]> {
    let mut load = |clients, prompt_tokens, new_tokens: usize| {
        let messages = [json!({"role": "user", "content": corpus.prompt(random, prompt_tokens)?})];
        let body = json!({"model": model, "messages": messages, "max_tokens": new_tokens, "ignore_eos": true});
        anyhow::Ok(Load { route: "v1/chat/completions", body, clients, status: 200 })
    };
    Ok([
        ("beside-nothing", load(0, 20, 1)?),
        ("beside-chat", load(1, 20, 200)?),
        ("beside-chat-prompt", load(1, 1000, 1)?),
    ])
}
