//! Writes a suggestion in the form that its request expects.

use serde_json::{Value, json};

use super::{Editor, MenuSelection, Position, PositionParams, Range};
use crate::text::Cursor;

/// Copilot's form repeats the cursor's line, but no more of it than this.
const REPEATED_LINE_BYTES: usize = 4096;

pub enum Form {
    /// LSP's inline completion, shown as grey text at the cursor.
    Inline(Option<MenuSelection>),
    /// An entry in the ordinary completion menu.
    Menu,
    /// Copilot's older `getCompletions`, which copilot.lua uses.
    Copilot,
}

impl Form {
    pub fn of_request(method: &str) -> Option<Self> {
        match method {
            "textDocument/inlineCompletion" => Some(Self::Inline(None)),
            "textDocument/completion" => Some(Self::Menu),
            "getCompletions" | "getCompletionsCycling" => Some(Self::Copilot),
            _ => None,
        }
    }

    /// Takes over the menu's highlighted entry, if the request has one that ends at its cursor.
    pub fn with_selection_of(self, params: &mut PositionParams) -> Self {
        let Self::Inline(_) = self else { return self };
        let selection = params.context.take().and_then(|it| it.selected_completion_info);
        Self::Inline(selection.filter(|MenuSelection { range, .. }| {
            range.start.line == params.position.line && range.end == params.position
        }))
    }

    /// The result of a request at `cursor`. An empty `suggestion` gives an empty list.
    pub fn result(&self, editor: &Editor, cursor: &Cursor, suggestion: &str) -> Value {
        let item = (!suggestion.trim().is_empty()).then(|| self.item(editor, cursor, suggestion));
        let items = Vec::from_iter(item);
        match self {
            Self::Inline(_) => json!({"items": items}),
            // "Incomplete" makes the editor ask again after each key.
            Self::Menu => json!({"isIncomplete": true, "items": items}),
            Self::Copilot => json!({"completions": items}),
        }
    }

    fn item(&self, editor: &Editor, cursor: &Cursor, suggestion: &str) -> Value {
        let (line, position) = (cursor.line_before(), cursor.position(editor.encoding));
        // The range of `typed`, which is an end of the line before the cursor.
        let range_of = |typed: &str| {
            let character = position.character - editor.encoding.width(typed);
            Range { start: Position { character, ..position }, end: position }
        };
        // Editors give an inline suggestion the file's line ends themselves, and Neovim would keep
        // a carriage return as text.
        let with_lf = suggestion.replace("\r\n", "\n");
        match self {
            Self::Inline(None) => json!({"insertText": with_lf, "range": range_of("")}),
            Self::Inline(Some(MenuSelection { range, text })) => {
                json!({"insertText": format!("{text}{with_lf}"), "range": range})
            }
            Self::Menu => {
                // The menu keeps only the entries that match the word before the cursor.
                let before_word = line.trim_end_matches(|c: char| c.is_alphanumeric() || c == '_');
                let word = &line[before_word.len()..];
                let text = format!("{word}{suggestion}");
                let lines: Vec<_> = text.trim().lines().collect();
                json!({
                    "label": format!("{}{}", lines[0], if lines.len() > 1 { " …" } else { "" }),
                    "detail": text,
                    "filterText": format!("{word}{}", suggestion.lines().next().unwrap_or_default()),
                    "preselect": true,
                    "textEdit": {"range": range_of(word), "newText": text},
                })
            }
            Self::Copilot => {
                // copilot.lua puts the cursor in the right place only if the range starts the line.
                let typed = if line.len() <= REPEATED_LINE_BYTES { line } else { "" };
                let mut text = format!("{typed}{with_lf}");
                // It also takes off any end that a one-line text has in common with the rest of the
                // line, so `f(x)` in `print(¦)` would lose its bracket. Give it that rest to take.
                let rest = cursor.line_after();
                if editor.plugin.as_deref() == Some("copilot.lua")
                    && !text.contains('\n')
                    && text.bytes().last() == rest.bytes().last()
                {
                    text.push_str(rest);
                }
                json!({
                    "uuid": format!("{}:{}", position.line, position.character),
                    "text": text,
                    "displayText": with_lf,
                    "position": position,
                    "range": range_of(typed),
                })
            }
        }
    }
}
