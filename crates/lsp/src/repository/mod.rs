//! Chooses what a request quotes from the other files of its repository.
//!
//! Quoted files come first in a prompt, so any change to them makes the server compute the whole
//! prompt again. They are therefore chosen once for each place, and kept while the user works there.

mod choice;
mod index;
mod paths;
mod query;
mod scanner;
mod search;
#[cfg(test)]
mod tests;
mod words;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use choice::Choice;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, ready};
use index::Index;
use paths::Language;
pub use paths::{holds_a_key, names_a_secret};
use scanner::Scanner;
use serde_json::Value;

use crate::protocol::file_path;
use crate::text::Cursor;

/// A cursor that arrives within this many lines of where a choice was made gets that choice.
const ARRIVAL_LINES: usize = 12;
/// A cursor that types, or moves only a few lines at a time, keeps its choice for this many lines.
const STAY_LINES: usize = 40;
/// How many places are remembered, so that a return to one finds its prompt in the server's cache.
const PLACES: usize = 16;

/// A search, which runs on another thread when it is first awaited, and only once.
pub type OtherFiles = Shared<BoxFuture<'static, Arc<Choice>>>;

pub struct Repositories {
    is_enabled: bool,
    /// The editor's workspace folders, which are the roots of files that are in no Git repository.
    folders: Vec<PathBuf>,
    /// There is one for each root.
    scanners: HashMap<PathBuf, Scanner>,
    on_indexed: Arc<dyn Fn() + Send + Sync>,
    /// The most recently used comes last.
    places: Vec<Place>,
}

struct Place {
    path: PathBuf,
    chosen_at_line: usize,
    last_line: usize,
    other_files: OtherFiles,
    /// The index that they are chosen from.
    index: Option<Arc<Index>>,
    /// Whether the choice was made from a part of the repository, and nobody has typed here since.
    is_provisional: bool,
}

impl Repositories {
    /// `on_indexed` is called on another thread whenever a scan of a repository ends.
    pub fn new(is_enabled: bool, on_indexed: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            is_enabled,
            folders: Vec::new(),
            scanners: HashMap::new(),
            on_indexed: Arc::new(on_indexed),
            places: Vec::new(),
        }
    }

    /// Takes LSP's list of workspace folders.
    pub fn add_folders(&mut self, folders: &Value) {
        let folders = folders.as_array().into_iter().flatten();
        self.folders.extend(folders.filter_map(|folder| file_path(folder["uri"].as_str()?)));
    }

    /// Brings the index of this file's repository up to date, in the background.
    pub fn scan_around(&mut self, path: &Path) {
        // Only a source file starts an index, but any file may outdate one, as `.gitignore` does.
        if self.is_enabled
            && let Some(root) = self.root_of(path)
            && (Language::of(path).is_some() || self.scanners.contains_key(root))
        {
            let start = || Scanner::start(root.into(), self.on_indexed.clone());
            self.scanners.entry(root.into()).or_insert_with(start).scan_around(path);
        }
    }

    /// What the user has just written in one file is likely to be used in the others.
    pub fn note_edit(&mut self, path: &Path) {
        self.places.retain(|place| place.path == path);
    }

    pub fn forget_choices_for(&mut self, path: &Path) {
        self.places.retain(|place| place.path != path);
    }

    /// Forgets the choices that were made from an incomplete index, or that use a file which has
    /// since been ignored or deleted. Says whether there were any.
    pub fn forget_outdated_choices(&mut self) -> bool {
        let is_outdated = |place: &mut Place| {
            let made = place.other_files.peek().zip(place.index.as_ref());
            place.is_provisional || made.is_some_and(|(choice, index)| !choice.is_all_in(index))
        };
        self.places.extract_if(.., is_outdated).count() > 0
    }

    /// `open` has the path and text of each file that is open in the editor.
    pub fn other_files<'a>(
        &mut self,
        path: Option<&Path>,
        cursor: &Cursor,
        open: impl Iterator<Item = (&'a Path, &'a Arc<str>)>,
        is_typing: bool,
    ) -> OtherFiles {
        let Some(path) = path else { return ready(Arc::default()).boxed().shared() };
        let line = cursor.line_number();
        let mut place =
            match self.places.iter().rposition(|place| place.holds(path, line, is_typing)) {
                Some(known) => self.places.remove(known),
                None => self.new_place(path, cursor, open),
            };
        place.last_line = line;
        place.is_provisional &= !is_typing;
        let other_files = place.other_files.clone();
        self.places.drain(..self.places.len().saturating_sub(PLACES - 1));
        self.places.push(place);
        other_files
    }

    fn new_place<'a>(
        &self,
        path: &Path,
        cursor: &Cursor,
        open: impl Iterator<Item = (&'a Path, &'a Arc<str>)>,
    ) -> Place {
        let root = self.root_of(path);
        let name = root.or(path.parent()).and_then(|folder| path.strip_prefix(folder).ok());
        let name = name.unwrap_or(path).to_string_lossy().into_owned();
        let scanner = root.and_then(|root| self.scanners.get(root));
        let is_provisional = scanner.is_some_and(|scanner| !scanner.has_finished_once());
        let other_files = match scanner.zip(Language::of(path)) {
            Some((scanner, language)) => {
                let (index, cursor) = (scanner.index.clone(), cursor.clone());
                let open: HashMap<String, Arc<str>> = open
                    .filter_map(|(path, text)| Some((index.name_of(path)?.into(), text.clone())))
                    .collect();
                let search = move || Choice::search(&index, (name, language), &cursor, &open);
                async { Arc::new(tokio::task::spawn_blocking(search).await.unwrap_or_default()) }
                    .boxed()
            }
            None => ready(Arc::new(Choice::without_other_files(Some(name)))).boxed(),
        };
        let line = cursor.line_number();
        Place {
            path: path.into(),
            chosen_at_line: line,
            last_line: line,
            other_files: other_files.shared(),
            index: scanner.map(|scanner| scanner.index.clone()),
            is_provisional,
        }
    }

    /// The nearest folder above `path` that is a Git repository, or else a workspace folder. The
    /// home folder and those above it never count, since they hold much that is not the project's.
    fn root_of<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let home = std::env::home_dir().unwrap_or_else(|| "/".into());
        // The home folder may be reached through a link, and editors report either path.
        let homes = [home.canonicalize().unwrap_or_default(), home];
        let is_below_home = |folder: &&Path| !homes.iter().any(|home| home.starts_with(folder));
        let mut folders = path.ancestors().skip(1).take_while(is_below_home);
        let repository = folders.clone().find(|folder| folder.join(".git").exists());
        repository.or_else(|| folders.find(|folder| self.folders.iter().any(|it| it == folder)))
    }
}

impl Place {
    fn holds(&self, path: &Path, line: usize, is_typing: bool) -> bool {
        let is_staying = is_typing || line.abs_diff(self.last_line) <= ARRIVAL_LINES;
        let reach = if is_staying { STAY_LINES } else { ARRIVAL_LINES };
        self.path == path && line.abs_diff(self.chosen_at_line) <= reach
    }
}
