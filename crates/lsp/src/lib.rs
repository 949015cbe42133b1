//! `wingbeat lsp`: a language server that gets its suggestions from a Wingbeat server over HTTP.
//!
//! It keeps the editor's open files, chooses what to quote from the rest of the repository, and
//! starts work before the editor asks for it. The server lays out, trims and heals the prompt.

mod protocol;
mod repository;
mod server;
mod session;
mod text;

pub use server::{LocalServer, Server, split_url};

pub struct Options {
    pub server: Server,
    pub api_key: Option<String>,
    /// The model that requests name, which matters on a server that has several.
    pub model: Option<String>,
    /// Whether requests quote other files of the repository.
    pub quotes_other_files: bool,
}

/// Speaks LSP on standard input and output, until the editor exits or closes the input.
pub fn run(options: Options) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(session::run(options));
    // A scan of a large repository may still be running, and nobody needs its result.
    runtime.shutdown_background();
    outcome
}
