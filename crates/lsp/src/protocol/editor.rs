//! What an editor says about itself in `initialize`, and the capabilities that it gets in return.

use serde::Deserialize;
use serde_json::{Value, json};

use super::Encoding;

/// An editor with only a completion menu asks after these, as well as inside a word.
const MENU_TRIGGERS: [&str; 7] = [" ", ".", "(", "[", "{", ":", "="];

#[derive(Clone)]
pub struct Editor {
    pub name: String,
    /// Copilot's plugins name themselves in their initialization options, and so does our
    /// extension for VS Code.
    pub plugin: Option<String>,
    pub encoding: Encoding,
    pub shows_progress: bool,
    has_inline_completion: bool,
}

impl Editor {
    pub fn read(params: &Value) -> Self {
        let text = |path| params.pointer(path).and_then(Value::as_str).map(str::to_owned);
        let plugin = text("/initializationOptions/editorPluginInfo/name");
        let capabilities = &params["capabilities"];
        let offered = capabilities["general"]["positionEncodings"].as_array().into_iter().flatten();
        // Copilot's plugins for Neovim pass on its offer of UTF-8, but always count in UTF-16.
        let mut offered = offered.filter(|_| plugin.is_none());
        Self {
            name: text("/clientInfo/name")
                .or(text("/initializationOptions/editorInfo/name"))
                .unwrap_or_else(|| "unknown".into()),
            encoding: offered.find_map(|name| Encoding::deserialize(name).ok()).unwrap_or_default(),
            shows_progress: capabilities["window"]["workDoneProgress"] == true,
            has_inline_completion: plugin.is_some()
                || !capabilities["textDocument"]["inlineCompletion"].is_null(),
            plugin,
        }
    }

    pub fn initialize_result(&self) -> Value {
        const INCREMENTAL: u8 = 2;
        let mut capabilities = json!({
            "positionEncoding": self.encoding,
            "textDocumentSync": {"openClose": true, "change": INCREMENTAL, "save": true},
            "inlineCompletionProvider": {},
            "workspace": {"workspaceFolders": {"supported": true, "changeNotifications": true}},
        });
        // An editor that has both kinds would show each suggestion twice.
        if !self.has_inline_completion {
            capabilities["completionProvider"] = json!({"triggerCharacters": MENU_TRIGGERS});
        }
        json!({
            "capabilities": capabilities,
            "serverInfo": {"name": "wingbeat", "version": env!("CARGO_PKG_VERSION")},
        })
    }
}
