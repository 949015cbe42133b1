//! The text of the editor's open files, and places in it.

mod cursor;
mod document;

pub use cursor::Cursor;
pub use document::{Document, char_start, offset_of};
