//! Which files may be quoted, and which must never be read or sent.

use std::path::Path;

use memchr::memmem;

use crate::protocol::{file_path, path_in_any_scheme};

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
/// These count as any part of a name between dots, so they also cover `server.key.bak`.
const SECRET_NAME_PARTS: &str = "env flaskenv git-credentials htpasswd jks key keystore kubeconfig \
    netrc _netrc npmrc p8 p12 pem pfx pgpass ppk pypirc tfstate tfvars vault-token";
const SECRET_NAME_STARTS: [&str; 5] = [".dev.vars", "id_rsa", "id_dsa", "id_ecdsa", "id_ed25519"];
const SECRET_WORDS: [&str; 2] = ["secret", "credential"];
const SECRET_FOLDERS: [&str; 5] = [".aws", ".envs", ".gnupg", ".kube", ".ssh"];

const KEY_LABEL: &str = "PRIVATE KEY";
/// A key's first line of Base64 has at least this length, and ends this near to its label.
const KEY_LINE_BYTES: usize = 60;
const KEY_START_BYTES: usize = 300;

#[derive(Clone, Copy, PartialEq)]
pub struct Language(usize);

impl Language {
    pub fn of(path: &Path) -> Option<Self> {
        let extension = path.extension()?.to_str()?.to_ascii_lowercase();
        LANGUAGES.iter().position(|group| group.split(' ').any(|it| it == extension)).map(Self)
    }
}

/// Whether the document is an environment file or a key, going by its own name or that of the file
/// that it links to. Such a file is never sent, so it gets no suggestions.
pub fn names_a_secret(uri: &str) -> bool {
    let target = file_path(uri).and_then(|path| path.canonicalize().ok());
    [path_in_any_scheme(uri)].into_iter().chain(target).any(|path| has_secret_name(&path))
}

/// Whether the text is a key or a certificate, or has a private key anywhere in it. Code that only
/// mentions the label of one does not count.
pub fn holds_a_key(text: &str) -> bool {
    let is_base64 = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/".contains(byte);
    text.trim_start_matches('\u{feff}').trim_start().starts_with("-----BEGIN ")
        || memmem::find_iter(text.as_bytes(), KEY_LABEL).any(|at| {
            let following = &text.as_bytes()[at..text.len().min(at + KEY_START_BYTES)];
            following.split(|byte| !is_base64(byte)).any(|run| run.len() >= KEY_LINE_BYTES)
        })
}

/// Whether a source file may be read in order to quote it.
pub fn may_read(path: &Path) -> bool {
    let name = lowercase_name(path);
    !has_secret_name(path) && !name.contains(".env.") && !has_secret_word(&name)
}

pub fn may_quote(text: &str) -> bool {
    !text.contains(KEY_LABEL) && !text.contains('\0')
}

fn has_secret_name(path: &Path) -> bool {
    let name = lowercase_name(path);
    // Editors put these around the name of a backup.
    let name = name.trim_matches(['#', '~']);
    // Source files such as `key.rs` and `credentials.go` are code about secrets, and hold none.
    if Language::of(path).is_some() {
        return name.starts_with(".env");
    }
    name.starts_with(".env")
        || SECRET_NAME_STARTS.iter().any(|start| name.starts_with(start))
        || name.split('.').any(|part| SECRET_NAME_PARTS.split(' ').any(|it| it == part))
        || has_secret_word(name)
        || path.iter().any(|folder| SECRET_FOLDERS.iter().any(|it| folder == *it))
}

fn has_secret_word(name: &str) -> bool {
    SECRET_WORDS.iter().any(|word| name.contains(word))
}

fn lowercase_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}
