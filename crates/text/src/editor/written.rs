//! Reads a prompt in which a client has written fill-in-the-middle markers back into a cursor.

use super::cursor::Cursor;
use super::fim::{Written, read_foreign};
use crate::TextModel;

impl TextModel {
    /// The cursor that a client means, if it has written fill-in-the-middle markers into `before`.
    pub fn read_cursor(&self, mut cursor: Cursor) -> Cursor {
        if cursor.after.is_some() {
            return cursor;
        }
        let text = std::mem::take(&mut cursor.before);
        let Written { prefix, suffix, middle, .. } =
            if let Some(own) = self.fim.as_ref().and_then(|fim| fim.read(&text)) {
                cursor.preamble = own.preamble.into();
                own
            } else if let Some((foreign, repository)) = read_foreign(&text) {
                if let Some(repository) = repository {
                    repository.read(foreign.preamble, &mut cursor);
                }
                foreign
            } else {
                return Cursor { before: text, ..cursor };
            };
        Cursor { before: [prefix, middle].concat(), after: Some(suffix.into()), ..cursor }
    }
}
