//! The few fields of a `config.pbtxt` that are read outside Triton, which itself checks the rest.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

#[derive(PartialEq)]
enum Token<'a> {
    Word(&'a str),
    Text(Vec<u8>),
    Open,
    Close,
}

pub fn parameters(text: &str) -> Result<BTreeMap<String, String>> {
    Ok(entries(text, "parameters", "key")?.into_iter().collect())
}

/// The names in the list `input` or `output`.
pub fn tensor_names(text: &str, list: &str) -> Result<Vec<String>> {
    Ok(entries(text, list, "name")?.into_iter().map(|(name, _)| name).collect())
}

/// Gives an empty string if the config has none.
pub fn default_model_filename(text: &str) -> Result<String> {
    let value =
        after_word(tokens(text)?, "default_model_filename").map_while(|token| match token {
            Token::Text(text) => Some(text),
            _ => None,
        });
    Ok(String::from_utf8_lossy(&Vec::from_iter(value.flatten())).into())
}

/// The versions that `version_policy { specific { .. } }` lists.
pub fn specific_versions(text: &str) -> Result<Vec<u64>> {
    let policy = after_word(tokens(text)?, "specific").take_while(|token| *token != Token::Close);
    let number = |token| if let Token::Word(word) = token { word.parse().ok() } else { None };
    Ok(policy.filter_map(number).collect())
}

fn after_word<'a>(tokens: Vec<Token<'a>>, word: &'a str) -> impl Iterator<Item = Token<'a>> {
    tokens.into_iter().skip_while(move |token| *token != Token::Word(word)).skip(1)
}

/// Gives the field `label` and any `string_value` of each entry in the top-level field `list`.
fn entries(text: &str, list: &str, label: &str) -> Result<Vec<(String, String)>> {
    let mut entries = Vec::new();
    // The brace depth, the current top-level field, and the parts of its entry read so far.
    let (mut depth, mut field) = (0usize, "");
    let (mut word, mut key, mut value) = ("", None::<Vec<u8>>, Vec::new());
    for token in tokens(text)? {
        match token {
            Token::Word(name) if depth == 0 => field = name,
            Token::Word(name) => word = name,
            Token::Text(text) if depth == 1 && word == label => {
                key.get_or_insert_default().extend(text)
            }
            Token::Text(text) if depth == 2 && word == "string_value" => value.extend(text),
            Token::Text(_) => {}
            Token::Open => depth += 1,
            Token::Close => {
                depth = depth.checked_sub(1).context("a brace closes that never opened")?;
                if depth == 0 {
                    let (key, value) = (key.take(), std::mem::take(&mut value));
                    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
                    entries.extend(
                        key.filter(|_| field == list).map(|key| (text(&key), text(&value))),
                    );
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

/// Gives bytes, since an escape may stand for part of a character.
fn quoted(rest: &mut &str, quote: char) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    loop {
        match take_character(rest)? {
            '\\' => bytes.extend(escaped(rest)?),
            character if character == quote => return Ok(bytes),
            character => bytes.extend(utf8(character)),
        }
    }
}

/// Reads what follows a backslash.
fn escaped(rest: &mut &str) -> Result<Vec<u8>> {
    if let Some(octal) = take_number(rest, 8, 3) {
        return Ok(vec![octal as u8]);
    }
    let letter = take_character(rest)?;
    let mut hex = |most| take_number(rest, 16, most).context("an escape has no digits");
    let character = |code| char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER);
    Ok(match letter {
        'x' | 'X' => vec![hex(2)? as u8],
        'u' => utf8(character(hex(4)?)),
        'U' => utf8(character(hex(8)?)),
        // These letters are the escapes for the character codes 7 to 13.
        _ => "abtnvfr".find(letter).map_or_else(|| utf8(letter), |index| vec![7 + index as u8]),
    })
}

fn take_character(rest: &mut &str) -> Result<char> {
    let first = rest.chars().next().filter(|&c| c != '\n').context("a string is never closed")?;
    *rest = &rest[first.len_utf8()..];
    Ok(first)
}

fn take_number(rest: &mut &str, radix: u32, most_digits: usize) -> Option<u32> {
    let count = rest.chars().take(most_digits).take_while(|c| c.is_digit(radix)).count();
    let (digits, after) = rest.split_at(count);
    *rest = after;
    u32::from_str_radix(digits, radix).ok()
}

fn utf8(character: char) -> Vec<u8> {
    character.to_string().into_bytes()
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
    fn escapes_are_read_as_protobuf_reads_them() {
        let text = r#"parameters { key: "a" 'b' value {
            string_value: "\xc3" "\xa9a \303\2511 \u00e9\U0001f426 \t\n\r\\\'\?" } }"#;
        assert_eq!(parameters(text).unwrap()["ab"], "éa é1 é🐦 \t\n\r\\'?");
    }

    #[test]
    fn a_cut_file_is_refused() {
        for text in ["parameters { key: \"on", "parameters { key: \"one\"", "}", "'\\", "'\\x'"] {
            assert!(parameters(text).is_err(), "{text}");
        }
    }
}
