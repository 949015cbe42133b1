//! Rewrites `llguidance`'s errors into messages that a client can act on.

use wingbeat_core::{Error, QUOTING};

use crate::boundary;

const DETAIL_BYTES: usize = 200;

const TOO_COMPLEX: &str = "is too large or too complex to compile; simplify its patterns, \
                           lengths and alternatives, or split it up";

/// If an error contains one of an entry's substrings, the client gets that entry's message instead.
const CAUSES: [(&[&str], &str); 8] = [
    (
        &["too big", "too large", "fuel", "precomputation", "stack level", "out of range"],
        TOO_COMPLEX,
    ),
    (&["oneOf constraints"], "has a oneOf whose branches may overlap; use anyOf"),
    (&["Regex is empty"], "has a pattern that no string of the allowed length and format matches"),
    (&["Unable to determine", "can't determine"], "has patterns that are too complex to combine"),
    (&["Failed to generate regex"], "has a minimum or a maximum that is too large to enforce"),
    (&["are not disjoint"], "has patternProperties that can match the same key"),
    (
        &["circular references with sibling"],
        "has a $ref that leads back to itself and stands beside other keywords",
    ),
    (&["panic", "Internal error"], "cannot be compiled"),
];

pub fn too_complex() -> Error {
    Error::invalid("grammar", TOO_COMPLEX)
}

pub fn refusal(error: anyhow::Error) -> Error {
    let whole = error.to_string();
    // The later lines quote the generated grammar, or a regular expression.
    let (line, first) = without_position(whole.lines().next().unwrap_or_default());
    let in_schema = first.strip_prefix("failed to compile JSON schema: ");
    let first = in_schema.unwrap_or(first);
    let known = CAUSES.iter().find(|(signs, _)| signs.iter().any(|sign| first.contains(sign)));
    let (problem, detail) = if first.starts_with("invalid regex") || first.contains("regex parse") {
        let cause = whole.lines().find_map(|line| line.strip_prefix("error: "));
        ("has a regular expression that cannot be used".into(), cause)
    } else if let Some(keywords) = first.strip_prefix("Unimplemented keys: ") {
        ("has keywords that cannot be enforced".into(), Some(keywords.trim_matches(['[', ']'])))
    } else if let Some(reason) = first.strip_prefix("Unsatisfiable schema: ") {
        let is_readable = known.is_none();
        ("is a schema that no value satisfies".into(), is_readable.then_some(reason))
    } else if let Some((_, problem)) = known {
        (problem.to_string(), None)
    } else {
        match (in_schema, line) {
            (Some(_), _) => ("is not a valid schema".into(), Some(first)),
            (None, Some(line)) => (format!("is not valid in line {line}"), Some(first)),
            (None, None) => ("is not valid".into(), Some(first)),
        }
    };
    let quote = |text: &str| format!("{QUOTING}{}", &text[..boundary(text, DETAIL_BYTES)]);
    Error::invalid("grammar", problem + &detail.map(quote).unwrap_or_default())
}

/// Splits `at 3(14): text` into the line's number and the text.
fn without_position(message: &str) -> (Option<u32>, &str) {
    let split = || {
        let (position, text) = message.trim_start_matches("at ").split_once("): ")?;
        Some((Some(position.split_once('(')?.0.parse().ok()?), text))
    };
    split().unwrap_or((None, message))
}
