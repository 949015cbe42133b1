//! The messages that are exchanged with the editor.

pub mod copilot;
mod editor;
mod items;
mod transport;
mod types;

pub use editor::Editor;
pub use items::Form;
pub use transport::{fail, notify, read_messages, request, respond};
pub use types::*;
