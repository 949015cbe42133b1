//! Mistral's tool call formats. The templates also write each call's id, but that is left out here
//! because the server assigns it.

use super::CallFormat;

/// Mistral Small 3.2, Devstral and Ministral 3 have this form.
pub const NAMED: CallFormat = CallFormat {
    family: "Mistral",
    opener: "[TOOL_CALLS]",
    after_name: "[ARGS]",
    between: Some("[TOOL_CALLS]"),
    has_short_ids: true,
    ..CallFormat::PLAIN
};

/// Mistral Nemo has this one.
pub const LISTED: CallFormat = CallFormat {
    before_name: "[{\"name\": \"",
    after_name: "\", \"arguments\": ",
    after_arguments: "}",
    between: Some(", {\"name\": \""),
    closer: "]",
    ..NAMED
};
