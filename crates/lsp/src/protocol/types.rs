//! The fields that this server reads from LSP's messages. Copilot's plugins leave out or reshape
//! fields that the specification requires, so only those that are used are declared.

use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

/// What the `character` of a position counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub enum Encoding {
    #[serde(rename = "utf-8")]
    Utf8,
    #[default]
    #[serde(rename = "utf-16")]
    Utf16,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Position {
    pub line: usize,
    pub character: usize,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Range {
    pub start: Position,
    pub end: Position,
}

#[derive(Deserialize)]
pub struct Identifier {
    pub uri: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DocumentParams {
    pub text_document: Identifier,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OpenParams {
    pub text_document: OpenedDocument,
}

#[derive(Deserialize)]
pub struct OpenedDocument {
    pub uri: String,
    pub text: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ChangeParams {
    pub text_document: Identifier,
    pub content_changes: Vec<Change>,
}

#[derive(Deserialize)]
pub struct Change {
    /// With no range, the text replaces the whole document.
    pub range: Option<Range>,
    pub text: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PositionParams {
    pub text_document: Identifier,
    pub position: Position,
    pub context: Option<CompletionContext>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CompletionContext {
    pub selected_completion_info: Option<MenuSelection>,
}

/// The highlighted entry of VS Code's completion menu. While the menu is open, VS Code shows only a
/// suggestion that begins with this entry.
#[derive(Deserialize)]
pub struct MenuSelection {
    pub range: Range,
    pub text: String,
}

/// The file that a URI names, unless it names something else, such as an unsaved buffer.
pub fn file_path(uri: &str) -> Option<PathBuf> {
    url::Url::parse(uri).ok().filter(|url| url.scheme() == "file")?.to_file_path().ok()
}

/// The path in any URI, such as that of a file on another machine or in an old commit. It need not
/// exist here.
pub fn path_in_any_scheme(uri: &str) -> PathBuf {
    let url = url::Url::parse(uri);
    let path = url.as_ref().map_or(uri, url::Url::path);
    percent_decode_str(path).decode_utf8_lossy().into_owned().into()
}
