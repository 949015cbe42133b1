//! Serves the playground's page and its files, which are all built into the program.

use axum::http::header;
use axum::response::IntoResponse;
use axum::routing::get;

use crate::http::route_table::RouteTable;

/// The files' routes start with this.
pub const FOLDER: &str = "/playground/";

/// The hash is that of the one script written in `index.html`.
const POLICY: &str = "default-src 'none'; connect-src 'self'; img-src 'self'; style-src 'self'; \
                      script-src 'self' 'sha256-PgW9sm1p3MymE6YBuJzMKcQVs3kHryGqiUrHpGw4EB0='; \
                      base-uri 'none'; frame-ancestors 'none'";

macro_rules! beside {
    ($name:literal) => {
        ($name, include_str!($name))
    };
}

const FILES: &[(&str, &str)] = &[
    // The page shows the manual's own settings, so that the two cannot differ.
    ("editors.md", include_str!("../../../../docs/editors.md")),
    beside!("dom.js"),
    beside!("editor.css"),
    beside!("editor.js"),
    beside!("figures.js"),
    beside!("files.js"),
    beside!("highlight.js"),
    beside!("history.js"),
    beside!("icon.svg"),
    beside!("indentation.js"),
    beside!("keyboard.js"),
    beside!("main.js"),
    beside!("page.css"),
    beside!("pointer.js"),
    beside!("samples.js"),
    beside!("server.js"),
    beside!("settings.js"),
    beside!("status.js"),
    beside!("storage.js"),
    beside!("suggestions.js"),
    beside!("view.js"),
];

pub fn add_routes(table: RouteTable) -> RouteTable {
    let page = get(async || file("index.html", include_str!("index.html")));
    FILES.iter().fold(table.route("/", page), |routes, &(name, text)| {
        routes.route(&format!("{FOLDER}{name}"), get(async move || file(name, text)))
    })
}

pub fn is_file(path: &str) -> bool {
    path.strip_prefix(FOLDER).is_some_and(|asked| FILES.iter().any(|&(name, _)| name == asked))
}

fn file(name: &str, text: &'static str) -> impl IntoResponse + use<> {
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/plain; charset=utf-8",
    };
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        // The page's address may hold the key.
        (header::REFERRER_POLICY, "no-referrer"),
        // A browser must not mix the files of two releases.
        (header::CACHE_CONTROL, "no-cache"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    (headers, text)
}
