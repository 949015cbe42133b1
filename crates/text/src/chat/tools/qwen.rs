//! The tool call format of Qwen2.5, Qwen3 and Hermes.

use super::CallFormat;

pub const JSON: CallFormat = CallFormat {
    family: "Qwen",
    opener: "<tool_call>",
    has_bare_calls: true,
    before_name: "\n{\"name\": \"",
    after_name: "\", \"arguments\": ",
    after_arguments: "}\n</tool_call>",
    between: Some("\n<tool_call>\n{\"name\": \""),
    ..CallFormat::PLAIN
};
