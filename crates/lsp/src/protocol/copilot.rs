//! What Copilot's open plugins (copilot.lua, copilot.vim and copilot.el) ask of their language
//! server besides suggestions. There is no account, so the user always counts as signed in.

use serde_json::{Value, json};

const USER: &str = "wingbeat";

/// The result of a request, if it is one of these.
pub fn result(method: &str) -> Option<Value> {
    Some(match method {
        "checkStatus" | "signInConfirm" => json!({"status": "OK", "user": USER}),
        "signIn" | "signInInitiate" => json!({"status": "AlreadySignedIn", "user": USER}),
        "signOut" => json!({"status": "NotSignedIn"}),
        "getVersion" => json!({"version": env!("CARGO_PKG_VERSION")}),
        // These are GitHub's own lists and features, which the plugins can do without.
        "copilot/models" => json!([]),
        "textDocument/copilotInlineEdit" => json!({"edits": []}),
        // These report to GitHub's telemetry. Wingbeat has none.
        "setEditorInfo"
        | "notifyShown"
        | "notifyAccepted"
        | "notifyRejected"
        | "workspace/executeCommand"
        | "telemetry/exception" => json!("OK"),
        _ => return None,
    })
}
