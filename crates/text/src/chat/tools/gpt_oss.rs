//! gpt-oss's calls, each of which is a message of its own on the commentary channel.

use super::CallFormat;

pub const HARMONY: CallFormat = CallFormat {
    family: "gpt-oss",
    opener: "<|channel|>commentary to=functions.",
    after_name: " <|constrain|>json<|message|>",
    ..CallFormat::PLAIN
};

/// Its template names the recipient before the channel, where the model names it after.
pub fn is_in_template(text: &str, name: &str) -> bool {
    text.contains(&format!(" to=functions.{name}<|channel|>commentary"))
}
