//! The tool call format of Llama 3.1 and later. Their templates allow one call in each turn.

use super::CallFormat;

pub const JSON: CallFormat = CallFormat {
    family: "Llama",
    opener: "{\"name\": \"",
    after_name: "\", \"parameters\": ",
    after_arguments: "}",
    lead: Some("<|python_tag|>"),
    ..CallFormat::PLAIN
};
