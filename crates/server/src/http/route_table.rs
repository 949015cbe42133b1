//! A router that remembers its paths. A client may put anything in a path, a key included, so the
//! log and the metrics show only what is in this table.

use std::sync::Arc;

use axum::Router;
use axum::routing::MethodRouter;

use crate::Proxy;

const SHOWN_SEGMENTS: usize = 8;

#[derive(Default)]
pub struct RouteTable {
    pub router: Router<Arc<Proxy>>,
    pub paths: Paths,
}

impl RouteTable {
    pub fn route(mut self, path: &str, handler: MethodRouter<Arc<Proxy>>) -> Self {
        self.paths.0.push(path.into());
        Self { router: self.router.route(path, handler), ..self }
    }
}

/// The routes' paths, in which a part such as `{*name}` stands for what the client puts there.
#[derive(Clone, Default)]
pub struct Paths(Vec<String>);

impl Paths {
    /// The route that `path` leads to, up to its first variable part.
    pub fn route_of(&self, path: &str) -> Option<&str> {
        self.0.iter().find_map(|route| match route.split_once("/{") {
            Some((fixed, _)) => path.starts_with(fixed).then_some(fixed),
            None => (route == path).then_some(route),
        })
    }

    /// Replaces with `***` each segment that is not part of a known route, and the segment after
    /// `key`.
    pub fn redact(&self, path: &str) -> String {
        let known = self.0.iter().flat_map(|route| route.split('/')).chain(["key"]);
        let (mut shown, mut follows_key) = (String::new(), false);
        for segment in path.split('/').skip(1).take(SHOWN_SEGMENTS) {
            let is_shown = !follows_key && known.clone().any(|word| word == segment);
            shown.extend(["/", if is_shown { segment } else { "***" }]);
            follows_key = segment.eq_ignore_ascii_case("key");
        }
        shown
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_segments_of_routes_are_shown() {
        let paths = Paths(["/", "/v1/chat", "/v1/models/{*model}"].map(String::from).into());
        for (path, shown, route) in [
            ("/", "/", Some("/")),
            ("/v1/v1/chat", "/v1/v1/chat", None),
            ("/v1/models/sesame", "/v1/models/***", Some("/v1/models")),
            ("/keys/correct-horse-staple/v1/chat", "/***/***/v1/chat", None),
            ("/v1/key/chat/chat", "/v1/key/***/chat", None),
            ("/a%0Ab", "/***", None),
        ] {
            assert_eq!((&*paths.redact(path), paths.route_of(path)), (shown, route));
        }
    }
}
