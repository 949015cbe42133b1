//! The parameters and input names of a `config.pbtxt`. Triton itself checks the rest of the file.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

#[derive(PartialEq)]
enum Token<'a> {
    Word(&'a str),
    Text(String),
    Open,
    Close,
}

pub fn parameters(text: &str) -> Result<BTreeMap<String, String>> {
    Ok(entries(text, "parameters", "key")?.into_iter().collect())
}

pub fn input_names(text: &str) -> Result<Vec<String>> {
    Ok(entries(text, "input", "name")?.into_iter().map(|(name, _)| name).collect())
}

/// Gives the field `label` and any `string_value` of each entry in the top-level field `list`.
fn entries(text: &str, list: &str, label: &str) -> Result<Vec<(String, String)>> {
    let mut entries = Vec::new();
    // Within the braces at the top, which field they belong to, and what they have held so far.
    let (mut depth, mut field) = (0usize, "");
    let (mut word, mut key, mut value) = ("", None, String::new());
    for token in tokens(text)? {
        match token {
            Token::Word(name) if depth == 0 => field = name,
            Token::Word(name) => word = name,
            Token::Text(text) if depth == 1 && word == label => key = Some(text),
            Token::Text(text) if depth == 2 && word == "string_value" => value.push_str(&text),
            Token::Text(_) => {}
            Token::Open => depth += 1,
            Token::Close => {
                depth = depth.checked_sub(1).context("a brace closes that never opened")?;
                if depth == 0 {
                    let value = std::mem::take(&mut value);
                    entries.extend(key.take().filter(|_| field == list).zip(Some(value)));
                }
            }
        }
    }
    anyhow::ensure!(depth == 0, "a brace is never closed");
    Ok(entries)
}

/// Brackets, colons and commas are left out: the braces alone give the structure.
fn tokens(mut rest: &str) -> Result<Vec<Token<'_>>> {
    let in_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let mut tokens = Vec::new();
    while let Some(first) = rest.chars().next() {
        let mut after = &rest[first.len_utf8()..];
        match first {
            '#' => after = after.split_once('\n').map_or("", |(_, after)| after),
            '{' | '<' => tokens.push(Token::Open),
            '}' | '>' => tokens.push(Token::Close),
            '"' | '\'' => tokens.push(Token::Text(quoted(&mut after, first)?)),
            _ if in_word(first) => {
                after = rest.trim_start_matches(in_word);
                tokens.push(Token::Word(&rest[..rest.len() - after.len()]));
            }
            _ => {}
        }
        rest = after;
    }
    Ok(tokens)
}

fn quoted(rest: &mut &str, quote: char) -> Result<String> {
    let (mut text, mut characters) = (String::new(), rest.chars());
    let mut next = || characters.next().filter(|&c| c != '\n').context("a string is never closed");
    loop {
        match next()? {
            '\\' => text.push(next()?),
            character if character == quote => break,
            character => text.push(character),
        }
    }
    *rest = characters.as_str();
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::parameters;

    #[test]
    fn every_way_to_write_a_parameter_is_read() {
        let text = "name: \"a{\" # parameters { key: \"hidden\"\r\n\
            input [ { name: \"key\" dims: [ -1 ] reshape: { shape: [ ] } } ]\r\n\
            model_warmup { inputs { key: \"ids\" } }\r\n\
            cc_model_filenames { key: \"7.5\" value: \"plan\" }\r\n\
            parameters { key: \"one\" value: { string_value: \"1\" } }\r\n\
            parameters: [ { value { string_value: 'a#' \"\\\"b\" }, key: 'two' }, < key: \"empty\" > ]";
        let found: Vec<_> = parameters(text).unwrap().into_iter().collect();
        let expected = [("empty", ""), ("one", "1"), ("two", "a#\"b")];
        assert_eq!(found, expected.map(|(key, value)| (key.into(), value.into())));
    }

    #[test]
    fn a_cut_file_is_refused() {
        for text in ["parameters { key: \"on", "parameters { key: \"one\"", "}"] {
            assert!(parameters(text).is_err(), "{text}");
        }
    }
}
