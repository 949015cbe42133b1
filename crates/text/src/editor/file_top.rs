//! Tells whether a text begins at the top of a file, or is a window that begins anywhere.
//!
//! No plugin says which it sent, and users choose the sizes of their windows. But files begin in
//! few ways, and a window that is cut at a random character seldom begins in one of them.

use super::suggestion::nesting::{Effect, Nesting, is_word};

/// The first words of source files.
const WORDS: &str = "\
    class cmake_minimum_required const def defmodule export extends extern fn from function import \
    include interface library local mod module namespace package pragma pub public require \
    require_relative syntax terraform typedef use using var \
    BEGIN CREATE DROP FROM SELECT create select";
/// Comments, directives, docstrings, decorators, headings, and the first forms of Lisp and HTML.
const SYMBOLS: &[&str] = &[
    "#",
    "//",
    "/*",
    "--",
    ";;",
    "% ",
    "{-",
    "(* ",
    "\"\"\"",
    "'''",
    "r\"\"\"",
    "\"use ",
    "'use ",
    "@",
    "<!",
    "<?",
    "<html",
    "<script",
    "<template",
    "(ns ",
    "(def",
    "(require ",
    "(in-package ",
];
/// The second line of a file is indented by one level at most.
const INDENT_COLUMNS: usize = 4;
/// Only this much of a line is looked at.
const LINE_CHARACTERS: usize = 256;

pub fn begins_like_a_file(text: &str) -> bool {
    let mut lines = text.lines().map(str::trim_end).filter(|line| !line.is_empty());
    let Some(first) = lines.next() else { return true };
    let second = lines.next().unwrap_or_default();
    let word = &first[..first.find(|character| !is_word(character)).unwrap_or(first.len())];
    let is_usual = SYMBOLS.iter().any(|symbol| first.starts_with(symbol))
        || (WORDS.split(' ').any(|each| each == word) && !first[word.len()..].starts_with(['.', ',', '[']))
        || begins_like_data(first, second)
        // An underlined title.
        || second.starts_with("===");
    let mut nesting = Nesting::default();
    let closes = nesting.read(first).take(LINE_CHARACTERS).any(|(_, it)| it == Effect::ClosesOuter);
    // Nearly every `import` is near a file's top, however its next line is indented.
    let is_import = first.split(' ').take(3).any(|word| word == "import");
    // A window's start may slide along a rule such as `------` for many keystrokes.
    let is_rule =
        first.as_bytes().get(..4).is_some_and(|start| start.iter().all(|&byte| byte == start[0]));
    is_usual
        && !is_rule
        && !closes
        && columns(first) == 0
        && (columns(second) <= INDENT_COLUMNS || is_import)
}

/// JSON, a section of TOML or INI, or a key of YAML.
fn begins_like_data(first: &str, second: &str) -> bool {
    let is_key = |key: &str| key.chars().all(|c| is_word(c) || "$-".contains(c)) && key.len() > 1;
    let (item, entry) = first.strip_prefix("- ").map_or((0, first), |entry| (2, entry));
    match entry.split_once(':').filter(|(key, _)| is_key(key)) {
        Some((_, "")) => columns(second) <= item + 2,
        Some((_, value)) => value.starts_with(' ') && columns(second) == item,
        None if first == "{" || first == "[" => second.trim_start().starts_with(['"', '{']),
        None => first.starts_with('[') && first.ends_with(']'),
    }
}

fn columns(line: &str) -> usize {
    let width = |character| match character {
        ' ' => Some(1),
        '\t' => Some(INDENT_COLUMNS),
        _ => None,
    };
    line.chars().map_while(width).sum()
}
