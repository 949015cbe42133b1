//! A reply as a list of blocks, each of which begins, grows and ends before the next. Anthropic's
//! messages and OpenAI's responses both have this form.

use wingbeat_text::CallPart;

use super::chat::call_id;
use crate::completion::choice::Part;

#[derive(Clone, PartialEq)]
pub enum Kind {
    Thoughts,
    Text,
    /// A call of the tool with this name. The block's text is the call's arguments.
    Call(String),
}

pub struct Block {
    pub kind: Kind,
    pub id: String,
    pub text: String,
}

/// What happened to a block.
pub enum Change {
    Began,
    Grew(String),
    Ended,
}

#[derive(Default)]
pub struct Blocks {
    pub all: Vec<Block>,
    /// Pairs of a block's index and its change.
    changes: Vec<(usize, Change)>,
}

impl Blocks {
    /// Adds a part, or a whole reply, and says what that changed. A reply has at least one block,
    /// and its blocks do not depend on how it is divided into parts.
    pub fn push(&mut self, part: &Part) -> Vec<(usize, Change)> {
        let leading = part.calls.partition_point(|call| call.index < part.leading_calls);
        self.push_calls(&part.calls[..leading]);
        for (kind, text) in [(Kind::Thoughts, &part.thoughts), (Kind::Text, &part.text)] {
            if !text.is_empty() && self.all.last().is_none_or(|last| last.kind != kind) {
                self.begin(kind);
            }
            self.grow(text);
        }
        self.push_calls(&part.calls[leading..]);
        if part.end.is_some() {
            if self.all.is_empty() {
                self.begin(Kind::Text);
            }
            self.end();
        }
        std::mem::take(&mut self.changes)
    }

    fn push_calls(&mut self, calls: &[CallPart]) {
        for call in calls {
            if let Some(name) = &call.name {
                self.begin(Kind::Call(name.clone()));
            }
            self.grow(&call.arguments);
        }
    }

    fn begin(&mut self, kind: Kind) {
        self.end();
        self.changes.push((self.all.len(), Change::Began));
        self.all.push(Block { kind, id: call_id(), text: String::new() });
    }

    fn grow(&mut self, text: &str) {
        if let Some(last) = self.all.last_mut().filter(|_| !text.is_empty()) {
            last.text += text;
            self.changes.push((self.all.len() - 1, Change::Grew(text.into())));
        }
    }

    fn end(&mut self) {
        self.changes.extend(self.all.len().checked_sub(1).map(|last| (last, Change::Ended)));
    }
}
