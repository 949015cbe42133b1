//! Which files may be quoted, and which must never be read or sent.

use std::path::Path;

/// The extensions of source files. A file is quoted only for files of the same group.
const LANGUAGES: &[&str] = &[
    "c h cc cpp cxx hh hpp hxx cu cuh m mm",
    "js jsx mjs cjs ts tsx mts cts vue svelte astro",
    "java kt kts scala groovy",
    "py pyi pyx",
    "sh bash zsh",
    "css scss less",
    "ex exs",
    "erl hrl",
    "ml mli",
    "clj cljs cljc",
    "f f90 f95",
    "v sv svh",
    "pl pm",
    "cs",
    "dart",
    "el",
    "fs",
    "go",
    "hs",
    "html",
    "jl",
    "lua",
    "nim",
    "nix",
    "php",
    "proto",
    "ps1",
    "r",
    "rb",
    "rs",
    "sol",
    "sql",
    "swift",
    "tf",
    "vim",
    "zig",
];
const SECRET_EXTENSIONS: [&str; 9] =
    ["env", "pem", "key", "p8", "p12", "pfx", "jks", "keystore", "ppk"];
const SECRET_NAMES: [&str; 8] =
    [".env", ".envrc", ".netrc", ".npmrc", ".pgpass", ".pypirc", ".git-credentials", "credentials"];
const SECRET_NAME_STARTS: [&str; 6] =
    [".env.", ".env-", "id_rsa", "id_dsa", "id_ecdsa", "id_ed25519"];

#[derive(Clone, Copy, PartialEq)]
pub struct Language(usize);

impl Language {
    pub fn of(path: &Path) -> Option<Self> {
        let extension = path.extension()?.to_str()?.to_ascii_lowercase();
        LANGUAGES.iter().position(|group| group.split(' ').any(|it| it == extension)).map(Self)
    }
}

/// Whether this is an environment file or a key. Such a file gets no suggestions.
pub fn holds_secrets(path: Option<&Path>, text: &str) -> bool {
    text.trim_start_matches('\u{feff}').starts_with("-----BEGIN ")
        || path.is_some_and(has_secret_name)
}

/// Whether a source file may be read in order to quote it.
pub fn may_read(path: &Path) -> bool {
    let name = lowercase_name(path);
    !has_secret_name(path)
        && !["secret", "credential", ".env."].iter().any(|word| name.contains(word))
}

pub fn may_quote(text: &str) -> bool {
    !text.contains("PRIVATE KEY") && !text.contains('\0')
}

fn has_secret_name(path: &Path) -> bool {
    let name = lowercase_name(path);
    SECRET_NAMES.contains(&&*name)
        || SECRET_NAME_STARTS.iter().any(|start| name.starts_with(start))
        || name.rsplit_once('.').is_some_and(|(_, end)| SECRET_EXTENSIONS.contains(&end))
}

fn lowercase_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}
