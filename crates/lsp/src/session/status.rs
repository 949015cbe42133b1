//! Tells the user how the server is doing, in each of the ways that their editor can show.

use serde_json::{Value, json};

use crate::protocol::{Editor, notify, request};
use crate::server::State;

/// LSP's types of message.
#[derive(Clone, Copy)]
pub enum Level {
    Error = 1,
    Info = 3,
    Log = 4,
}

const PROGRESS_TOKEN: &str = "wingbeat/start";
/// Few editors show LSP's progress by default, so a download also gets a message this often.
const DOWNLOAD_STEP_PERCENT: u8 = 25;

pub struct Status {
    editor: Editor,
    /// This is unknown until the first check of the server has ended.
    server: Option<State>,
    /// Why the last request failed, if it did.
    request_error: Option<String>,
    /// The last message shown, so that a lasting problem is not reported at every keystroke.
    shown: Option<String>,
    download_step: Option<u8>,
    has_progress_begun: bool,
    /// Whether the editor has asked for a line about each request (LSP's trace).
    pub is_tracing: bool,
}

impl Status {
    pub fn new(editor: Editor) -> Self {
        Self {
            editor,
            server: None,
            request_error: None,
            shown: None,
            download_step: None,
            has_progress_begun: false,
            is_tracing: false,
        }
    }

    pub fn set_server(&mut self, state: State) {
        self.server = Some(state);
        self.request_error = None;
        self.publish();
    }

    pub fn set_request_error(&mut self, error: Option<String>) {
        if self.request_error != error {
            self.request_error = error;
            self.publish();
        }
    }

    pub fn trace(&self, message: String) {
        if self.is_tracing {
            notify("$/logTrace", json!({"message": message}));
        }
    }

    fn publish(&mut self) {
        match (self.server.clone(), self.request_error.clone()) {
            (Some(State::Starting { message, percent }), _) => {
                self.report_progress(&message, percent);
                self.notify_plugin("Normal", true, &message);
                let step = percent.map(|percent| percent / DOWNLOAD_STEP_PERCENT);
                if message.starts_with("downloading") && step != self.download_step {
                    self.download_step = step;
                    self.show_once(Level::Info, message);
                }
            }
            (Some(State::Down(problem)), _) | (_, Some(problem)) => {
                self.end_progress();
                self.notify_plugin("Error", false, &problem);
                self.show_once(Level::Error, problem);
            }
            (_, None) => {
                self.end_progress();
                self.notify_plugin("Normal", false, "");
                if self.shown.take().is_some() {
                    show(Level::Info, "ready");
                }
            }
        }
    }

    fn show_once(&mut self, level: Level, message: String) {
        if self.shown.as_ref() != Some(&message) {
            show(level, &message);
            self.shown = Some(message);
        }
    }

    /// Copilot's status notification, in its current form and its older one.
    fn notify_plugin(&self, kind: &str, is_busy: bool, message: &str) {
        if self.editor.plugin.is_some() {
            notify("didChangeStatus", json!({"kind": kind, "busy": is_busy, "message": message}));
            let status = if is_busy { "InProgress" } else { kind };
            notify("statusNotification", json!({"status": status, "message": message}));
        }
    }

    fn report_progress(&mut self, message: &str, percent: Option<u8>) {
        if !self.editor.shows_progress {
            return;
        }
        let mut value =
            json!({"kind": "report", "message": message, "percentage": percent.unwrap_or(0)});
        if !self.has_progress_begun {
            self.has_progress_begun = true;
            let params = json!({"token": PROGRESS_TOKEN});
            request(PROGRESS_TOKEN, "window/workDoneProgress/create", params);
            (value["kind"], value["title"]) = ("begin".into(), "Wingbeat".into());
        }
        progress(value);
    }

    fn end_progress(&mut self) {
        self.download_step = None;
        if std::mem::take(&mut self.has_progress_begun) {
            progress(json!({"kind": "end"}));
        }
    }
}

fn progress(value: Value) {
    notify("$/progress", json!({"token": PROGRESS_TOKEN, "value": value}));
}

pub fn show(level: Level, message: &str) {
    let method = match level {
        Level::Log => "window/logMessage",
        _ => "window/showMessage",
    };
    notify(method, json!({"type": level as u8, "message": format!("Wingbeat: {message}")}));
}
