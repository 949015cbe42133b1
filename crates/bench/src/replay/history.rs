//! Reads from git what each commit changed.

use std::ops::Range;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

const SOURCE_FILES: [&str; 16] = [
    "*.c", "*.cc", "*.cpp", "*.cs", "*.cu", "*.go", "*.h", "*.java", "*.js", "*.jsx", "*.kt",
    "*.py", "*.rb", "*.rs", "*.ts", "*.tsx",
];
const MODIFIED: [&str; 2] = ["--no-renames", "--diff-filter=M"];
/// These flags keep the user's git settings from changing the hunks.
const PLAIN_HUNKS: [&str; 7] = [
    "--unified=0",
    "--inter-hunk-context=0",
    "--diff-algorithm=myers",
    "--indent-heuristic",
    "--no-color",
    "--no-ext-diff",
    "--no-textconv",
];

pub struct ChangedFile {
    pub path: String,
    /// The file's lines before and after the commit. Each ends with LF.
    pub old: Vec<String>,
    pub new: Vec<String>,
    pub hunks: Vec<Hunk>,
}

/// Lines of the old file, and the lines of the new one that replace them.
pub struct Hunk {
    pub old: Range<usize>,
    pub new: Range<usize>,
}

/// The last `count` commits up to `revision` that modify a source file, oldest first.
pub fn commits(repo: &Path, revision: &str, count: usize) -> Result<Vec<String>> {
    let most = format!("--max-count={count}");
    let log = ["log", "--no-merges", "--no-show-signature", "--format=%H", &most];
    let range = ["--end-of-options", revision, "--"];
    let hashes = git(repo, &[&log[..], &MODIFIED, &range, &SOURCE_FILES].concat())?;
    Ok(hashes.lines().rev().map(String::from).collect())
}

/// The source files that `commit` modifies, as paths from `repo`.
pub fn modified_files(repo: &Path, commit: &str) -> Result<Vec<String>> {
    let diff = ["diff", "--name-only", "--relative", "-z", &format!("{commit}^"), commit];
    let names = git(repo, &[&diff[..], &MODIFIED, &["--"], &SOURCE_FILES].concat())?;
    Ok(names.split_terminator('\0').map(String::from).collect())
}

pub fn changed_file(repo: &Path, commit: &str, path: String) -> Result<ChangedFile> {
    let (old, new) = (format!("{commit}^:./{path}"), format!("{commit}:./{path}"));
    let lines = |version: &str| {
        let text = git(repo, &["cat-file", "blob", version])?;
        anyhow::Ok(text.lines().map(|line| format!("{line}\n")).collect())
    };
    let diff = git(repo, &[&["diff"][..], &PLAIN_HUNKS, &[&old, &new]].concat())?;
    let hunks = diff.lines().filter_map(hunk).collect();
    Ok(ChangedFile { old: lines(&old)?, new: lines(&new)?, hunks, path })
}

/// Reads a line such as `@@ -12,3 +12 @@`.
fn hunk(line: &str) -> Option<Hunk> {
    let range = |text: &str| {
        let (first, count) = text.split_once(',').unwrap_or((text, "1"));
        let (first, count) = (first.parse::<usize>().ok()?, count.parse::<usize>().ok()?);
        // Lines count from 1, and an empty range names the line before it.
        let start = first.saturating_sub(count.min(1));
        Some(start..start + count)
    };
    let (old, rest) = line.strip_prefix("@@ -")?.split_once(" +")?;
    Some(Hunk { old: range(old)?, new: range(rest.split_once(' ')?.0)? })
}

fn git(repo: &Path, arguments: &[&str]) -> Result<String> {
    let output = Command::new("git").arg("-C").arg(repo).args(arguments).output();
    let output = output.context("cannot run git, which the commit replay needs")?;
    ensure!(
        output.status.success(),
        "git cannot read the commits of {}; choose others with --repo and --revision: {}",
        repo.display(),
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
