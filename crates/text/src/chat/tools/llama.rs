//! The calls of Llama 3.1 and later. Their templates take one call a turn.

use super::CallFormat;

pub const JSON: CallFormat = CallFormat {
    family: "Llama",
    opener: "{\"name\": \"",
    after_name: "\", \"parameters\": ",
    after_arguments: "}",
    lead: Some("<|python_tag|>"),
    ..CallFormat::PLAIN
};
