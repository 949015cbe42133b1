//! Builds the prompt for a cursor in a file, and fits the model's output into that file.

mod closers;
pub mod cursor;
pub mod cuts;
pub mod excerpt;
mod file_top;
pub mod fim;
pub mod healing;
pub mod layout;
pub mod motion;
pub mod next_edit;
pub mod other_files;
pub mod repository;
pub mod ruler;
pub mod suggestion;
mod written;
