//! Uses the time between an editor's requests to compute the prompt that it is likely to send next.
//!
//! The result goes only into the prefix cache, under the editor's own salt, so it never changes an
//! answer. Each request leads to one such prompt at most, so an idle server goes quiet.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use tokio::sync::oneshot;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};
use wingbeat_system::sync::lock;
use wingbeat_text::{Cursor, Motion};

use super::job::{Job, Prompt, Settings};
use super::planner::Planner;
use crate::backend::{CallInfo, Generator};

/// An editor that asks again within this time leaves no pause to use.
const DELAY: Duration = Duration::from_millis(20);
/// A prompt that a busy device has not reached in this time is given up.
const PATIENCE: Duration = Duration::from_secs(30);
/// A prompt with at most this many new tokens is quick enough without help.
const FEW_TOKENS: usize = 64;
/// The last cursor is kept for this many editors, and for so many of one user or address.
const EDITORS: usize = 256;
const EDITORS_PER_SENDER: usize = 16;
/// A cursor with more text than this is not kept.
const CURSOR_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct Precomputer {
    /// The most recent last. Requests with the same cache salt count as one editor's.
    editors: Mutex<Vec<Editor>>,
    /// Each task holds a clone of this.
    tasks: Arc<()>,
}

struct Editor {
    sender: u64,
    last: Arc<CursorRequest>,
    /// How the user came to the last cursor.
    motion: Motion,
    /// Whether a later request has been passed over, and did not become `last`.
    has_skipped: bool,
    /// The last prompt that was computed ahead for this editor.
    precomputed: Arc<Mutex<Arc<[u32]>>>,
    /// Dropping this cancels the editor's task.
    task: JoinSet<()>,
}

/// All of an editor's request that shapes its prompt.
#[derive(Clone)]
pub struct CursorRequest {
    cursor: Cursor,
    settings: Settings,
}

/// Dropping this says that the editor's request has ended, so that its pause begins.
pub type InProgress = oneshot::Sender<()>;

impl CursorRequest {
    /// Returns `None` unless the jobs are one request at a cursor, for a suggestion or a warm-up.
    pub fn of(jobs: &[Job], planner: &Planner) -> Option<Self> {
        let [Job { prompt: Prompt::Cursor(cursor), settings }] = jobs else { return None };
        let is_plain = !(settings.precomputes || settings.echo || settings.constraint.is_some());
        let is_wanted = is_plain && !planner.defaults.no_precompute;
        (is_wanted && cursor.bytes() <= CURSOR_BYTES).then(|| Self {
            cursor: planner.text.read_cursor(cursor.clone()),
            settings: Settings {
                precomputes: true,
                max_tokens: settings.max_tokens,
                no_healing: settings.no_healing,
                editor_context: settings.editor_context,
                begun_lines: settings.begun_lines,
                cache_salt: settings.cache_salt.clone(),
                ..Settings::default()
            },
        })
    }

    /// llama.vim sends its other files with an empty cursor whenever they have changed.
    fn is_warm_up(&self) -> bool {
        let Cursor { before, after, .. } = &self.cursor;
        self.settings.max_tokens == Some(0)
            && before.is_empty()
            && after.as_ref().is_none_or(String::is_empty)
    }
}

impl Precomputer {
    /// Takes note of a request whose prompt is `asked`, and cancels what was being computed for its
    /// editor. Once the request has ended, it computes the editor's likely next prompt.
    pub fn follow(
        &self,
        request: CursorRequest,
        asked: Arc<[u32]>,
        planner: Planner,
        generator: Arc<dyn Generator>,
    ) -> Option<InProgress> {
        let mut editors = lock(&self.editors);
        let salt = &request.settings.cache_salt;
        let known = editors.iter().position(|editor| editor.last.settings.cache_salt == *salt);
        let is_warm_up = request.is_warm_up();
        let mut editor = match known {
            Some(index) => editors.remove(index).updated(request),
            None if is_warm_up => return None,
            None => Editor::new(planner.sender, request),
        };
        let is_predictable = match editor.motion {
            _ if is_warm_up => true,
            Motion::Jumped => false,
            // A suffix that follows text which has not been typed yet cannot be computed ahead.
            Motion::Typed => planner.text.typing_only_appends(planner.style(&editor.last.settings)),
            Motion::Down { .. } | Motion::DeletedLine => true,
        };
        let (in_progress, ended) = oneshot::channel();
        let task = Task {
            last: editor.last.clone(),
            motion: (!is_warm_up).then_some(editor.motion),
            asked,
            precomputed: editor.precomputed.clone(),
            planner,
            generator,
        };
        let counted = self.tasks.clone();
        editor.task = JoinSet::new();
        if is_predictable {
            editor.task.spawn(async move {
                let _counted = counted;
                ended.await.ok();
                sleep(DELAY).await;
                // If this fails, the editor's next request computes its prompt as it would have.
                timeout(PATIENCE, task.run()).await.ok();
            });
        }

        let is_senders = |other: &Editor| other.sender == editor.sender;
        if editors.iter().filter(|other| is_senders(other)).count() >= EDITORS_PER_SENDER {
            editors.extract_if(.., |other| is_senders(other)).next();
        } else if editors.len() >= EDITORS {
            editors.remove(0);
        }
        editors.push(editor);
        Some(in_progress)
    }

    /// How many prompts are waiting to be computed ahead, or are being computed.
    pub fn pending(&self) -> usize {
        Arc::strong_count(&self.tasks) - 1
    }

    /// Cancels all that is pending, and forgets every editor.
    pub fn clear(&self) {
        lock(&self.editors).clear();
    }
}

impl Editor {
    fn new(sender: u64, request: CursorRequest) -> Self {
        let (precomputed, task) = Default::default();
        let (last, motion) = (Arc::new(request), Motion::Jumped);
        Self { sender, last, motion, has_skipped: false, precomputed, task }
    }

    fn updated(mut self, request: CursorRequest) -> Self {
        if request.is_warm_up() {
            Arc::make_mut(&mut self.last).cursor.snippets = request.cursor.snippets;
            return self;
        }
        let motion = Motion::between(&self.last.cursor, &request.cursor);
        // llama.vim follows each suggestion with a request as if it had been accepted. That looks
        // like typing, and must not hide that the user is going down the file.
        let is_going_down = matches!(self.motion, Motion::Down { .. } | Motion::DeletedLine);
        self.has_skipped = motion == Motion::Typed && is_going_down && !self.has_skipped;
        if !self.has_skipped {
            (self.last, self.motion) = (Arc::new(request), motion);
        }
        self
    }
}

struct Task {
    last: Arc<CursorRequest>,
    /// What the user is expected to repeat. With `None`, the last cursor itself is computed.
    motion: Option<Motion>,
    /// The prompt of the request that has just ended.
    asked: Arc<[u32]>,
    precomputed: Arc<Mutex<Arc<[u32]>>>,
    planner: Planner,
    generator: Arc<dyn Generator>,
}

impl Task {
    async fn run(self) -> Option<()> {
        let Self { last, motion, asked, precomputed, planner, generator } = self;
        let plan = spawn_blocking(move || {
            let cursor = match motion {
                Some(motion) => motion.repeated_at(&last.cursor)?,
                None => last.cursor.clone(),
            };
            let job = Job { prompt: Prompt::Cursor(cursor), settings: last.settings.clone() };
            planner.plan(vec![job], || ()).ok()
        });
        let requests = plan.await.ok()??.requests;
        let prompt = requests.first()?.prompt.clone();
        let is_nearly = |cached: &[u32]| {
            let common = prompt.iter().zip(cached).take_while(|(one, other)| one == other).count();
            prompt.len() - common <= FEW_TOKENS
        };
        if is_nearly(&asked) || is_nearly(&lock(&precomputed)) {
            return None;
        }
        let mut events =
            generator.submit(requests, CallInfo::default()).await.ok()?.events.pop()?;
        events.next().await?.end?.ok()?;
        *lock(&precomputed) = prompt;
        Some(())
    }
}
