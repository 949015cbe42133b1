//! Which words each source file of a repository has. The text itself stays on disk.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, RwLock, RwLockReadGuard};
use std::time::SystemTime;

use ignore::WalkBuilder;

use super::paths::{Language, may_read};
use super::words::{Word, WordFilter, hash};

/// A larger file is generated code or data.
const FILE_BYTES: u64 = 256 << 10;
/// A scan starts at the open file and works outwards, so this leaves out the most distant files.
const INDEX_BYTES: usize = 96 << 20;
/// Roughly what a file takes in memory besides its path and its filter.
const ENTRY_BYTES: usize = 200;
/// Packages that a repository with no `.gitignore` might hold.
const SKIPPED_FOLDERS: [&str; 2] = ["node_modules", "site-packages"];
/// A file with one of these names is imported by the name of its folder.
const FOLDER_MODULES: [&str; 4] = ["index", "mod", "__init__", "init"];

pub struct Index {
    pub root: PathBuf,
    /// The keys are paths relative to the root.
    files: RwLock<BTreeMap<Arc<str>, File>>,
}

pub struct File {
    pub language: Language,
    /// The name by which other files import it.
    pub module: Word,
    pub words: WordFilter,
    modified: SystemTime,
    /// When the last scan that came across the file began.
    scanned: SystemTime,
}

impl Index {
    pub fn new(root: PathBuf) -> Self {
        Self { root, files: RwLock::default() }
    }

    pub fn files(&self) -> RwLockReadGuard<'_, BTreeMap<Arc<str>, File>> {
        self.files.read().expect("a scan does not panic")
    }

    /// Reads the files that are new or have changed, those nearest to `start` first, and forgets
    /// the ones that are gone or ignored. It follows no links, and skips hidden files.
    pub fn scan(&self, start: PathBuf) {
        let write = || self.files.write().expect("a scan does not panic");
        let mut walk = WalkBuilder::new(&self.root);
        // The root is a whole repository, so the ignore files of the folders above do not apply.
        walk.require_git(false)
            .parents(false)
            .sort_by_file_path(move |one, other| {
                start.starts_with(other).cmp(&start.starts_with(one))
            })
            .filter_entry(|entry| !SKIPPED_FOLDERS.iter().any(|name| entry.file_name() == *name));
        let (scanned, mut bytes) = (SystemTime::now(), 0);
        for entry in walk.build().flatten() {
            let path = entry.path();
            let Some(language) = Language::of(path).filter(|_| may_read(path)) else { continue };
            let Some(modified) = modified_if_small_file(path) else { continue };
            let Some(name) = self.name_of(path) else { continue };
            let unchanged =
                write().get_mut(name).filter(|it| it.modified == modified).map(|file| {
                    file.scanned = scanned;
                    file.words.bytes()
                });
            let filter_bytes = unchanged.unwrap_or_else(|| {
                let words = WordFilter::new(&self.read(name).unwrap_or_default());
                let (module, filter_bytes) = (module_name(path), words.bytes());
                write().insert(name.into(), File { language, module, words, modified, scanned });
                filter_bytes
            });
            bytes += ENTRY_BYTES + name.len() + filter_bytes;
            if bytes > INDEX_BYTES {
                break;
            }
        }
        write().retain(|_, file| file.scanned == scanned);
    }

    pub fn name_of<'a>(&self, path: &'a Path) -> Option<&'a str> {
        path.strip_prefix(&self.root).ok()?.to_str()
    }

    pub fn read(&self, name: &str) -> Option<String> {
        let path = self.root.join(name);
        // It may have been replaced since the scan.
        modified_if_small_file(&path)?;
        Some(String::from_utf8_lossy(&fs::read(path).ok()?).into_owned())
    }
}

fn modified_if_small_file(path: &Path) -> Option<SystemTime> {
    let metadata = fs::symlink_metadata(path).ok()?;
    metadata.modified().ok().filter(|_| metadata.is_file() && metadata.len() <= FILE_BYTES)
}

fn module_name(path: &Path) -> Word {
    let mut names = path.ancestors().filter_map(|it| it.file_stem()?.to_str());
    let name = names.find(|name| !FOLDER_MODULES.contains(name)).unwrap_or_default();
    // An import's words are split at dashes and dots, so `http-client` is known by its last word.
    hash(name.rsplit(['-', '.']).next().unwrap_or_default())
}
