//! One editor's session: the loop that handles its messages, and the results of background work.

mod status;
mod suggestions;

use std::collections::HashMap;
use std::future::pending;
use std::time::Duration;

use anyhow::{Result, bail};
use lsp_server::{ErrorCode, Message, Notification, Request, RequestId};
use serde::Deserialize;
use serde_json::{Value, from_value};
use status::{Level, Status, show};
use suggestions::{Outcome, Suggestions, Waiting};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::{Instant, sleep_until};

use crate::Options;
use crate::protocol::{
    ChangeParams, DocumentParams, Editor, Form, OpenParams, PositionParams, copilot, fail,
    read_messages, respond,
};
use crate::repository::{OtherFiles, Repositories, holds_a_key};
use crate::server::{Client, Monitor, State};
use crate::text::{Cursor, Document, offset_of};

/// A cursor must rest this long before its prompt is computed, so that scrolling costs nothing.
const CURSOR_REST: Duration = Duration::from_millis(100);

/// What background tasks report to the session.
enum Event {
    Server(State),
    /// A scan of a repository has ended.
    Indexed,
    Finished(Outcome),
}

struct Session {
    editor: Editor,
    documents: HashMap<String, Document>,
    /// The URI of the document that the user is working in.
    current: Option<String>,
    /// Whether the editor reports where the cursor is, so that it need not be guessed.
    reports_cursor: bool,
    /// When to compute the prompt for the current document's cursor.
    precompute_at: Option<Instant>,
    repositories: Repositories,
    suggestions: Suggestions,
    monitor: Monitor,
    status: Status,
}

pub async fn run(options: Options) -> Result<()> {
    let mut messages = read_messages();
    let (sender, mut events) = unbounded_channel();
    let mut session = loop {
        match messages.recv().await.transpose()? {
            Some(Message::Request(Request { id, method, params })) if method == "initialize" => {
                match Session::start(options, &params, sender) {
                    Ok(session) => {
                        respond(id, session.editor.initialize_result());
                        break session;
                    }
                    Err(error) => {
                        fail(id, ErrorCode::RequestFailed, format!("Wingbeat: {error:#}"));
                        bail!(error);
                    }
                }
            }
            Some(Message::Request(Request { id, .. })) => {
                fail(id, ErrorCode::ServerNotInitialized, "send initialize first");
            }
            Some(_) => {}
            None => return Ok(()),
        }
    };
    loop {
        tokio::select! {
            message = messages.recv() => match message.transpose()? {
                Some(Message::Request(request)) => session.on_request(request),
                Some(Message::Notification(message)) if message.method == "exit" => return Ok(()),
                Some(Message::Notification(message)) => session.on_notification(message),
                Some(Message::Response(_)) => {}
                None => return Ok(()),
            },
            Some(event) = events.recv() => session.on_event(event),
            () = wait_until(session.precompute_at) => session.precompute(),
        }
    }
}

async fn wait_until(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => pending().await,
    }
}

impl Session {
    fn start(options: Options, params: &Value, events: UnboundedSender<Event>) -> Result<Self> {
        let editor = Editor::read(params);
        let client = Client::new(&options, &editor)?;
        let mut status = Status::new(editor.clone());
        status.is_tracing = is_tracing(&params["trace"]);
        let (from_monitor, from_index) = (events.clone(), events.clone());
        let on_state = move |state| drop(from_monitor.send(Event::Server(state)));
        let on_indexed = move || drop(from_index.send(Event::Indexed));
        let mut repositories = Repositories::new(options.quotes_other_files, on_indexed);
        repositories.add_folders(&params["workspaceFolders"]);
        repositories.add_folders(&serde_json::json!([{"uri": params["rootUri"]}]));
        Ok(Self {
            documents: HashMap::new(),
            current: None,
            reports_cursor: false,
            precompute_at: None,
            repositories,
            suggestions: Suggestions::new(client.clone(), editor.clone(), events),
            monitor: Monitor::start(client, options.server, on_state),
            status,
            editor,
        })
    }

    fn on_request(&mut self, Request { id, method, params }: Request) {
        if let Some(form) = Form::of_request(&method) {
            match from_value(params) {
                Ok(params) => self.suggest(id, form, params),
                Err(error) => fail(id, ErrorCode::InvalidParams, error.to_string()),
            }
        } else if method == "shutdown" {
            self.suggestions.cancel();
            respond(id, Value::Null);
        } else if let Some(result) = copilot::result(&method) {
            respond(id, result);
        } else {
            fail(id, ErrorCode::MethodNotFound, format!("Wingbeat does not support {method}"));
        }
    }

    fn on_notification(&mut self, Notification { method, params }: Notification) {
        let outcome = match &*method {
            "textDocument/didOpen" => from_value(params).map(|params| self.open(params)),
            "textDocument/didChange" => ChangeParams::deserialize(&params)
                .map(|params| self.change(params))
                // After a lost change our copy is wrong, and its suggestions would be misplaced.
                .inspect_err(|_| drop(from_value(params).map(|params| self.close(params)))),
            "textDocument/didSave" => from_value(params).map(|params| self.save(params)),
            "textDocument/didClose" => from_value(params).map(|params| self.close(params)),
            // Copilot's plugins send this one, with no document when the editor loses the focus.
            "textDocument/didFocus" if !params["textDocument"].is_null() => from_value(params)
                .map(|params: DocumentParams| self.focus(params.text_document.uri)),
            "wingbeat/didMoveCursor" => {
                self.reports_cursor = true;
                from_value(params).map(|params| self.move_cursor(&params))
            }
            "$/cancelRequest" => {
                RequestId::deserialize(&params["id"]).map(|id| self.suggestions.cancel_request(&id))
            }
            "$/setTrace" => return self.status.is_tracing = is_tracing(&params["value"]),
            "workspace/didChangeWorkspaceFolders" => {
                return self.repositories.add_folders(&params["event"]["added"]);
            }
            _ => return,
        };
        if let Err(error) = outcome {
            show(Level::Error, &format!("cannot read the editor's {method}: {error}"));
        }
    }

    fn on_event(&mut self, event: Event) {
        match event {
            Event::Server(state) => {
                if state == State::Ready {
                    self.precompute_soon();
                }
                self.status.set_server(state);
            }
            Event::Indexed => {
                if self.repositories.forget_outdated_choices() {
                    self.precompute_soon();
                }
            }
            Event::Finished(outcome) => {
                self.suggestions.finish(outcome, &mut self.status, &self.monitor);
            }
        }
    }

    fn open(&mut self, OpenParams { text_document: opened }: OpenParams) {
        let document = Document::new(&opened.uri, opened.text);
        // An editor that reloads a file may open it again without closing it.
        self.suggestions.cancel_requests_in(&opened.uri);
        if let Some(path) = &document.path {
            self.repositories.scan_around(path);
        }
        self.documents.insert(opened.uri.clone(), document);
        self.guess_focus(opened.uri);
    }

    fn change(&mut self, ChangeParams { text_document, content_changes }: ChangeParams) {
        let Some(document) = self.documents.get_mut(&text_document.uri) else { return };
        let is_one_edit = content_changes.len() == 1;
        document.apply(content_changes, self.editor.encoding);
        self.suggestions.cancel_requests_in(&text_document.uri);
        if let Some(path) = &document.path {
            self.repositories.note_edit(path);
        }
        let cursor = document.cursor();
        if is_one_edit && self.current.as_ref() == Some(&text_document.uri) {
            // The user is typing, and the editor will ask once its own delay has passed.
            self.precompute_at = None;
            self.start_suggestion(cursor);
        } else {
            self.guess_focus(text_document.uri);
        }
    }

    fn save(&mut self, DocumentParams { text_document }: DocumentParams) {
        if let Some(path) = self.documents.get(&text_document.uri).and_then(|it| it.path.as_ref()) {
            self.repositories.scan_around(path);
        }
    }

    fn close(&mut self, DocumentParams { text_document }: DocumentParams) {
        self.suggestions.cancel_requests_in(&text_document.uri);
        if let Some(path) = self.documents.remove(&text_document.uri).and_then(|it| it.path) {
            self.repositories.forget_choices_for(&path);
        }
    }

    /// A document that opens or changes is usually the user's, but an editor's other extensions
    /// also open and change documents in the background.
    fn guess_focus(&mut self, uri: String) {
        if !self.reports_cursor || self.current.as_ref() == Some(&uri) {
            self.focus(uri);
        }
    }

    fn focus(&mut self, uri: String) {
        self.current = Some(uri);
        self.precompute_soon();
    }

    fn move_cursor(&mut self, PositionParams { text_document, position, .. }: &PositionParams) {
        if let Some(document) = self.documents.get_mut(&text_document.uri) {
            document.offset = offset_of(&document.text, *position, self.editor.encoding);
            self.focus(text_document.uri.clone());
        }
    }

    fn suggest(&mut self, id: RequestId, form: Form, mut params: PositionParams) {
        self.move_cursor(&params);
        self.precompute_at = None;
        let Some(document) = self.documents.get(&params.text_document.uri) else {
            return fail(id, ErrorCode::InvalidParams, "the editor has not opened this document");
        };
        let (form, mut cursor) = (form.with_selection_of(&mut params), document.cursor());
        if let Form::Inline(Some(selection)) = &form {
            let start = offset_of(&cursor.text, selection.range.start, self.editor.encoding);
            cursor = cursor.after_replacing(start, &selection.text);
        }
        if self.start_suggestion(cursor.clone()) {
            self.suggestions.answer(Waiting { id, form, cursor });
        } else {
            respond(id, form.result(&self.editor, &cursor, ""));
        }
    }

    /// Makes sure that a suggestion for `cursor` is there or on its way, unless it may have none.
    fn start_suggestion(&mut self, cursor: Cursor) -> bool {
        if !self.suggestions.covers(&cursor) {
            let Some(other_files) = self.other_files(&cursor, true) else { return false };
            self.suggestions.start(cursor, other_files);
        }
        true
    }

    fn precompute_soon(&mut self) {
        self.precompute_at = Some(Instant::now() + CURSOR_REST);
    }

    fn precompute(&mut self) {
        self.precompute_at = None;
        let document = self.current.as_ref().and_then(|uri| self.documents.get(uri));
        if let Some(cursor) = document.map(Document::cursor)
            && !self.suggestions.covers(&cursor)
            && let Some(other_files) = self.other_files(&cursor, false)
        {
            self.suggestions.precompute(cursor, other_files);
        }
    }

    /// What to quote in a request at `cursor`, or `None` if its file must not be sent at all.
    fn other_files(&mut self, cursor: &Cursor, is_typing: bool) -> Option<OtherFiles> {
        let document = self.documents.get_mut(&*cursor.uri)?;
        if document.has_secret_name || holds_a_key(&cursor.text) {
            if !std::mem::replace(&mut document.is_reported_as_secret, true) {
                show(Level::Log, &format!("{} may hold secrets, so it is never sent", cursor.uri));
            }
            return None;
        }
        let path = self.documents[&*cursor.uri].path.as_deref();
        let open = self.documents.values().filter_map(|it| Some((it.path.as_deref()?, &it.text)));
        Some(self.repositories.other_files(path, cursor, open, is_typing))
    }
}

fn is_tracing(level: &Value) -> bool {
    level.as_str().is_some_and(|level| level != "off")
}
