//! The value of `--model`: `[NAME=]SOURCE`, or several of those with commas between them. A path
//! that exists is always taken whole, whatever it holds.

use crate::local_path;

pub fn split(list: &str) -> Vec<&str> {
    let (mut rest, mut entries) = (Some(list), Vec::new());
    while let Some(text) = rest {
        let mut ends = text.match_indices(',').map(|(at, _)| at).chain([text.len()]);
        let is_path =
            |&end: &usize| local_path(name_and_source(text[..end].trim_start()).1).exists();
        let end = ends.clone().rfind(is_path).or(ends.next()).unwrap_or(text.len());
        entries.push(&text[..end]);
        rest = text.get(end + 1..).map(str::trim_start).filter(|rest| !rest.is_empty());
    }
    entries
}

pub fn name_and_source(entry: &str) -> (Option<&str>, &str) {
    match entry.split_once('=') {
        Some((name, source)) if is_name(name) && !local_path(entry).exists() => {
            (Some(name), source)
        }
        _ => (None, entry),
    }
}

pub fn entry(name: Option<&str>, source: &str) -> String {
    name.map_or_else(|| source.into(), |name| format!("{name}={source}"))
}

pub const NAME_RULE: &str =
    "a name is letters, digits and . _ - : /, and starts with a letter or digit";

pub fn is_name(text: &str) -> bool {
    !text.is_empty() && text == to_name(text)
}

/// Turns `text` into a valid model name.
pub fn to_name(text: &str) -> String {
    let text = text.trim_start_matches(|letter: char| !letter.is_ascii_alphanumeric());
    text.replace(|letter: char| !letter.is_ascii_alphanumeric() && !"._-:/".contains(letter), "-")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_commas_are_read_unless_they_are_part_of_a_path() {
        let folder = tempfile::tempdir().unwrap();
        let odd = folder.path().join("lr=1,step=2").display().to_string();
        std::fs::create_dir(&odd).unwrap();
        let list = format!("code:1.5b=a/b:Q8_0, chat={odd},{odd},~/x=y,");
        let read = Vec::from_iter(split(&list).into_iter().map(name_and_source));
        let expected =
            [(Some("code:1.5b"), "a/b:Q8_0"), (Some("chat"), &odd), (None, &odd), (None, "~/x=y")];
        assert_eq!(read, expected);
        assert_eq!(to_name(".my model"), "my-model");
    }
}
