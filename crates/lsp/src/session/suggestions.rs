//! Runs the requests to the server, and answers the editor from their results.
//!
//! A session has at most one suggestion and one precomputed prompt in progress. Dropping either
//! closes its connection, which stops the server's work; what was computed stays in its cache.

use lsp_server::{ErrorCode, RequestId};
use serde_json::json;
use tokio::sync::mpsc::UnboundedSender;
use tokio::task::{AbortHandle, Id};
use tokio::time::Instant;

use super::Event;
use super::status::Status;
use crate::protocol::{Editor, Form, fail, respond};
use crate::repository::OtherFiles;
use crate::server::{Client, Failure, Monitor};
use crate::text::Cursor;

const MAX_TOKENS: u64 = 128;
/// LSP cannot stream a suggestion, so a block ends with the first line that ends after this long.
const BLOCK_MILLISECONDS: u64 = 400;

pub struct Suggestions {
    client: Client,
    editor: Editor,
    events: UnboundedSender<Event>,
    latest: Option<Suggestion>,
    precomputing: Option<Task>,
}

struct Suggestion {
    cursor: Cursor,
    task: Task,
    /// This is `None` until the server has answered.
    text: Option<String>,
    waiting: Option<Waiting>,
}

/// A request of the editor's that has not been answered yet.
pub struct Waiting {
    pub id: RequestId,
    pub form: Form,
    pub cursor: Cursor,
}

pub struct Outcome {
    task: Id,
    result: Result<Reply, Failure>,
}

struct Reply {
    text: String,
    /// A line for the trace.
    cost: String,
}

struct Task(AbortHandle);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Drop for Suggestion {
    fn drop(&mut self) {
        self.cancel_request();
    }
}

impl Suggestion {
    fn cancel_request(&mut self) {
        if let Some(Waiting { id, .. }) = self.waiting.take() {
            fail(id, ErrorCode::RequestCanceled, "the suggestion is no longer needed");
        }
    }

    /// What is left of the text, if the user has typed only its start to get to `cursor`.
    fn rest_at(&self, cursor: &Cursor) -> Option<&str> {
        let typed = cursor.typed_since(&self.cursor)?;
        let rest = self.text.as_ref()?.strip_prefix(typed)?;
        (typed.is_empty() || !rest.is_empty()).then_some(rest)
    }
}

impl Suggestions {
    pub(super) fn new(client: Client, editor: Editor, events: UnboundedSender<Event>) -> Self {
        Self { client, editor, events, latest: None, precomputing: None }
    }

    /// Whether the latest suggestion answers a request at `cursor`, now or once it arrives.
    pub fn covers(&self, cursor: &Cursor) -> bool {
        self.latest.as_ref().is_some_and(|latest| match latest.text {
            Some(_) => latest.rest_at(cursor).is_some(),
            None => cursor.typed_since(&latest.cursor) == Some(""),
        })
    }

    pub fn start(&mut self, cursor: Cursor, other_files: OtherFiles) {
        self.cancel();
        let task = self.spawn(cursor.clone(), other_files, false);
        self.latest = Some(Suggestion { cursor, task, text: None, waiting: None });
    }

    /// Has the server compute the prompt for `cursor` at its lowest priority, and generate nothing.
    pub fn precompute(&mut self, cursor: Cursor, other_files: OtherFiles) {
        // The cursor has left the place of a suggestion that the editor never asked for.
        self.latest.take_if(|latest| latest.text.is_none() && latest.waiting.is_none());
        self.precomputing = Some(self.spawn(cursor, other_files, true));
    }

    /// Answers from the latest suggestion, which must cover the request's cursor.
    pub fn answer(&mut self, request: Waiting) {
        let latest = self.latest.as_mut().expect("a suggestion has been started");
        match latest.rest_at(&request.cursor) {
            Some(rest) => request.respond(&self.editor, rest),
            None => {
                latest.cancel_request();
                latest.waiting = Some(request);
            }
        }
    }

    pub fn finish(&mut self, outcome: Outcome, status: &mut Status, monitor: &Monitor) {
        let text = match outcome.result {
            Ok(Reply { text, cost }) => {
                status.trace(cost);
                status.set_request_error(None);
                if !monitor.is_ready() {
                    monitor.check();
                }
                Some(text)
            }
            Err(Failure::Unreachable(problem)) => {
                // A server that is known to be down or starting has been reported already.
                if monitor.is_ready() {
                    status.set_request_error(Some(problem));
                }
                monitor.check();
                None
            }
            Err(Failure::Refused(problem)) => {
                status.set_request_error(Some(problem));
                None
            }
        };
        // A failure is not kept, so that the next request at this cursor tries again.
        let Some(mut latest) = self.latest.take_if(|it| it.task.0.id() == outcome.task) else {
            return;
        };
        if let Some(request) = latest.waiting.take() {
            request.respond(&self.editor, text.as_deref().unwrap_or_default());
        }
        if text.is_some() {
            latest.text = text;
            self.latest = Some(latest);
        }
    }

    pub fn cancel(&mut self) {
        (self.latest, self.precomputing) = (None, None);
    }

    pub fn cancel_request(&mut self, id: &RequestId) {
        self.latest.take_if(|latest| latest.waiting.as_ref().is_some_and(|it| it.id == *id));
    }

    /// An answer for an older version of a document would put its text in the wrong place.
    pub fn cancel_requests_in(&mut self, uri: &str) {
        self.latest.take_if(|latest| latest.text.is_none() && *latest.cursor.uri == *uri);
    }

    fn spawn(&self, cursor: Cursor, other_files: OtherFiles, is_precompute: bool) -> Task {
        let (client, events) = (self.client.clone(), self.events.clone());
        let task = tokio::spawn(async move {
            let result = ask(&client, &cursor, other_files, is_precompute).await;
            events.send(Event::Finished(Outcome { task: tokio::task::id(), result })).ok();
        });
        Task(task.abort_handle())
    }
}

impl Waiting {
    fn respond(self, editor: &Editor, text: &str) {
        respond(self.id, self.form.result(editor, &self.cursor, text));
    }
}

async fn ask(
    client: &Client,
    cursor: &Cursor,
    other_files: OtherFiles,
    is_precompute: bool,
) -> Result<Reply, Failure> {
    let (started, choice) = (Instant::now(), other_files.await);
    let mut body = json!({
        "filename": choice.current_path,
        "input_prefix": cursor.before(),
        "input_suffix": cursor.after(),
        "input_extra": choice.snippets,
        "n_predict": MAX_TOKENS,
        "temperature": 0,
    });
    if is_precompute {
        body["precompute"] = true.into();
    } else if let Some(content) = choice.prediction(cursor.before()) {
        body["prediction"] = json!({"type": "content", "content": content});
    }
    if cursor.starts_a_block() {
        body["trim_by_indentation"] = true.into();
        body["t_max_predict_ms"] = BLOCK_MILLISECONDS.into();
    } else {
        body["stop"] = "\n".into();
    }
    let reply = client.infill(body).await?;

    let mut text = reply["content"].as_str().unwrap_or_default();
    if reply["tokens_predicted"].as_u64() >= Some(MAX_TOKENS) {
        // The limit has cut the last line short.
        let whole_lines = text.rsplit_once('\n').map(|(lines, _)| lines.trim_end());
        text = whole_lines.filter(|lines| !lines.is_empty()).unwrap_or(text);
    }
    let cost = format!(
        "{}: computed {} of {} prompt tokens and generated {} in {} ms",
        if is_precompute { "precompute" } else { "suggestion" },
        reply["timings"]["prompt_n"],
        reply["tokens_evaluated"],
        reply["tokens_predicted"],
        started.elapsed().as_millis()
    );
    Ok(Reply { text: text.trim_end_matches(['\r', '\n']).into(), cost })
}
