use std::collections::HashMap;
use std::fs;

use tempfile::TempDir;

use super::choice::Choice;
use super::index::Index;
use super::paths::{Language, holds_a_key, names_a_secret};
use crate::text::Cursor;

fn repository(files: &[(&str, &str)]) -> (TempDir, Index) {
    let folder = tempfile::Builder::new().prefix("repository").tempdir().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let index = Index::new(folder.path().into());
    index.scan(folder.path().into());
    (folder, index)
}

/// The choice for the end of `text`, in `main.py`.
fn choose(index: &Index, text: &str, open: &[(&str, &str)]) -> Choice {
    let cursor = Cursor { uri: "".into(), text: text.into(), offset: text.len() };
    let open: HashMap<_, _> = open.iter().map(|&(name, text)| (name.into(), text.into())).collect();
    let language = Language::of("main.py".as_ref()).unwrap();
    Choice::search(index, ("main.py".into(), language), &cursor, &open)
}

fn quoted(choice: &Choice) -> Vec<&str> {
    choice.snippets.iter().rev().map(|snippet| &*snippet.filename).collect()
}

#[test]
fn rare_words_outrank_common_ones_and_other_languages_are_left_out() {
    let (_folder, index) = repository(&[
        ("a.py", "return value\n"),
        ("b.py", "return  value\n"),
        ("c.py", "return   value\n"),
        ("rare.py", "parse_invoice(x)\n"),
        ("rare.rs", "return parse_invoice(value)\n"),
        ("main.py", "return parse_invoice(value)\n"),
        ("unrelated.py", "nothing here\n"),
    ]);
    let choice = choose(&index, "return parse_invoice(value", &[]);
    assert_eq!(quoted(&choice), ["rare.py", "a.py", "b.py", "c.py"]);
}

#[test]
fn imported_and_open_files_come_first_and_unsaved_text_is_quoted() {
    let (_folder, index) = repository(&[
        ("a.py", "total(1)\n"),
        ("b.py", "total(2)\n"),
        ("c/__init__.py", "total(3)\n"),
    ]);
    assert_eq!(quoted(&choose(&index, "total(", &[]))[0], "a.py");
    assert_eq!(quoted(&choose(&index, "import c\ntotal(", &[]))[0], "c/__init__.py");
    let choice = choose(&index, "total(", &[("b.py", "total(22)\r\n")]);
    assert_eq!(choice.snippets.last().unwrap().text, "total(22)\n");
}

#[test]
fn ignored_files_secrets_and_links_are_never_quoted_even_if_open() {
    let text = "password = 1\n";
    let hidden = [
        "ignored.py",
        "build/out.py",
        "sub/local.py",
        ".env",
        ".env.py",
        ".venv/x.py",
        "node_modules/x.py",
        "Secrets.py",
        "aws_credentials.py",
        "server.key",
    ];
    let mut files = Vec::from(hidden.map(|name| (name, text)));
    files.extend([
        (".gitignore", "ignored.py\r\n/build\r\n"),
        ("sub/.gitignore", "local.py"),
        ("embedded.py", "password = '-----BEGIN RSA PRIVATE KEY-----'\n"),
        ("fine.py", "password = ask()\n"),
    ]);
    let (folder, index) = repository(&files);
    std::os::unix::fs::symlink(".env", folder.path().join("link.py")).unwrap();
    index.scan(folder.path().into());
    let choice = choose(&index, "password = ", &hidden.map(|name| (name, text)));
    assert_eq!(quoted(&choice), ["fine.py"]);
    assert_eq!(choice.prediction("password = "), Some("ask()\n"));
}

#[test]
fn environment_files_and_keys_are_recognised() {
    let in_project = |name: &str| names_a_secret(&format!("file:///project/{name}"));
    let secret = ".env a/.ENV.local .env_prod .env~ %23.env%23 %2Eenv .env.sh .envrc.local prod.env \
        prod.env.bak env.local .flaskenv .dev.vars .envs/.local/.django tls.PEM tls.key.old \
        id_ed25519 .ssh/deploy .kube/config .netrc prod.tfvars secrets.yaml credentials.json";
    for name in secret.split(' ') {
        assert!(in_project(name), "{name}");
    }
    for name in "env.py key.rs environment.yml credentials.go monkey.txt .env/lib/a.py".split(' ') {
        assert!(!in_project(name), "{name}");
    }
    for uri in ["scp://host//app/.env", "file://host/share/.env", "git:/a/.env?x", "untitled:.env"]
    {
        assert!(names_a_secret(uri), "{uri}");
    }

    let (label, line) = ("-----BEGIN RSA PRIVATE KEY-----", "Ab+/".repeat(16));
    assert!(holds_a_key(&format!("\u{feff}\r\n{label}\r\n")));
    assert!(holds_a_key(&format!(r#"{{"private_key": "{label}\n{line}\n"}}"#)));
    assert!(!holds_a_key(&format!("if text.starts_with('{label}'): é")));
}

#[test]
fn a_second_scan_finds_new_files_and_forgets_newly_ignored_ones() {
    let (folder, index) = repository(&[("old.py", "total(1)\n")]);
    fs::write(folder.path().join("new.py"), "total(2)\n").unwrap();
    fs::write(folder.path().join(".gitignore"), "old.py").unwrap();
    index.scan(folder.path().into());
    assert_eq!(quoted(&choose(&index, "total(", &[])), ["new.py"]);
}

#[test]
fn an_ignore_file_above_the_repository_has_no_effect() {
    let (home, _) = repository(&[(".gitignore", "*\n"), ("project/a.py", "total(1)\n")]);
    let index = Index::new(home.path().join("project"));
    index.scan(home.path().into());
    assert_eq!(quoted(&choose(&index, "total(", &[])), ["a.py"]);
}

#[test]
fn the_prediction_follows_the_longest_match() {
    let (_folder, index) = repository(&[(
        "a.py",
        "other = load_table(1)\nrows_of_today = load_table(\"é\", strict=True)\n",
    )]);
    let before = "x = 1\nrows_of_today = load_table(";
    let choice = choose(&index, before, &[]);
    assert_eq!(choice.prediction(before), Some("\"é\", strict=True)\n"));
    assert_eq!(choice.prediction("something_else("), None);
}
