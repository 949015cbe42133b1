//! Lays out other files, and the current file's path, as each family saw repositories in training.

use wingbeat_core::Error;

use super::cursor::{Cursor, Snippet};
use super::excerpt::with_lf;
use super::other_files::last_that_fit;
use super::ruler::Ruler;

/// These stand in for the names that no client gives.
const REPOSITORY: &str = "project";
const CURRENT_FILE: &str = "current";
/// Anything longer is not a path.
const PATH_BYTES: usize = 256;
/// Copilot sends the current file's path only if its own budget has room left, so in a long file
/// the path comes and goes. It stands first in the prompt, and each change would miss the cache. So
/// it is used only if the text around the cursor is at most this long.
const COPILOT_PATH_TEXT_BYTES: usize = 4096;
const COPILOT_FILE_HEADINGS: [&str; 2] =
    ["Compare this snippet from ", "Compare these snippets from "];

/// A family's markers, as names or as ids.
#[derive(Clone, Copy)]
pub struct Repository<Marker> {
    /// The marker before the repository's name and the text after it, if the family has a name.
    pub name: Option<(Marker, &'static str)>,
    /// This comes before each file's path.
    pub file: Marker,
    /// Whether the current file's path follows the prefix marker, and not the file marker.
    pub has_path_in_prefix: bool,
}

/// What a client has sent beside the text at its cursor.
#[derive(Default)]
pub struct Files<'a> {
    pub current_path: Option<&'a str>,
    /// Each is a path and a text.
    named: Vec<(&'a str, &'a str)>,
    pub unnamed: Vec<&'a str>,
}

impl<'a> Files<'a> {
    /// Copilot writes paths into its texts, where other clients have a field.
    pub fn read(cursor: &'a Cursor, labelled_path: Option<&'a str>) -> Self {
        let (mut files, mut given) = (Self::default(), cursor.path.as_deref());
        for snippet @ Snippet { path, text } in steady_snippets(cursor) {
            match (path, copilots_path(snippet)) {
                (Some(path), _) => files.named.push((path, text)),
                (None, Some(path)) => given = Some(path),
                (None, None) => files.add_quotes(text),
            }
        }
        files.current_path = given.or(labelled_path).filter(|path| can_be_path(path));
        files
    }

    pub fn have_paths(&self) -> bool {
        self.current_path.is_some() || !self.named.is_empty()
    }

    /// Copilot quotes several files in one text, each below a line that names it.
    fn add_quotes(&mut self, text: &'a str) {
        let (mut path, mut start, mut end) = (None, 0, 0);
        for line in text.split_inclusive('\n') {
            let named = COPILOT_FILE_HEADINGS.iter().find_map(|words| line.strip_prefix(words));
            if let Some(next) = named.and_then(|rest| rest.strip_suffix(":\n")) {
                self.add(path.replace(next), &text[start..end]);
                start = end + line.len();
            }
            end += line.len();
        }
        self.add(path, &text[start..]);
    }

    fn add(&mut self, path: Option<&'a str>, text: &'a str) {
        match path {
            Some(path) => self.named.push((path, text)),
            None => self.unnamed.extend(Some(text).filter(|text| !text.is_empty())),
        }
    }
}

/// The cursor's snippets, without a path from Copilot that may be gone at the next keystroke.
pub fn steady_snippets(cursor: &Cursor) -> impl Iterator<Item = &Snippet> {
    let bytes = cursor.before.len() + cursor.after.as_ref().map_or(0, String::len);
    let is_short = bytes <= COPILOT_PATH_TEXT_BYTES;
    cursor.snippets.iter().filter(move |snippet| is_short || copilots_path(snippet).is_none())
}

fn copilots_path(Snippet { path, text }: &Snippet) -> Option<&str> {
    text.strip_prefix("Path: ").map(str::trim).filter(|text| path.is_none() && can_be_path(text))
}

fn can_be_path(text: &str) -> bool {
    (1..=PATH_BYTES).contains(&text.len()) && !text.contains('\n')
}

impl Repository<&'static str> {
    pub fn with_ids(self, id: impl Fn(&'static str) -> Option<u32>) -> Option<Repository<u32>> {
        let name = match self.name {
            Some((marker, end)) => Some((id(marker)?, end)),
            None => None,
        };
        Some(Repository { name, file: id(self.file)?, has_path_in_prefix: self.has_path_in_prefix })
    }

    pub fn markers(self) -> impl Iterator<Item = &'static str> {
        self.name.map(|(marker, _)| marker).into_iter().chain([self.file])
    }

    /// Moves the files that a client has laid out in `preamble` into `cursor`.
    pub fn read(self, preamble: &str, cursor: &mut Cursor) {
        for file in preamble.split(self.file).skip(1) {
            match file.split_once('\n').unwrap_or((file, "")) {
                (path, "") => cursor.path = Some(path.trim().into()),
                (path, text) => cursor
                    .snippets
                    .push(Snippet { path: Some(path.trim().into()), text: text.into() }),
            }
        }
    }
}

impl Repository<u32> {
    /// Gives the tokens before the fill-in-the-middle markers, and those that begin the prefix. They
    /// hold the last of the named files, and are at most `room` together.
    pub fn lay_out(self, ruler: Ruler, files: &Files, room: usize) -> Result<[Vec<u32>; 2], Error> {
        let mut front = Vec::new();
        if let Some((marker, end)) = self.name {
            front.push(marker);
            front.extend(ruler.encode(&format!("{REPOSITORY}{end}"), true)?);
        }
        let path =
            ruler.encode(&format!("{}\n", files.current_path.unwrap_or(CURRENT_FILE)), true)?;
        let Some(room) = room.checked_sub(front.len() + 1 + path.len()) else {
            return Ok(Default::default());
        };
        let texts = files.named.iter().map(|(path, text)| format!("{path}\n{}", with_lf(text)));
        front.extend(last_that_fit(ruler, texts, &[self.file], room)?);
        front.push(self.file);
        Ok(if self.has_path_in_prefix {
            [front, path]
        } else {
            [[front, path].concat(), Vec::new()]
        })
    }
}
