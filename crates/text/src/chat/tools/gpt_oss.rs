//! gpt-oss's tool call format. Each call is a separate message on the commentary channel.

use super::CallFormat;

pub const HARMONY: CallFormat = CallFormat {
    family: "gpt-oss",
    opener: "<|channel|>commentary to=functions.",
    after_name: " <|constrain|>json<|message|>",
    ..CallFormat::PLAIN
};

/// gpt-oss's template writes the recipient before the channel, although the model writes it after.
pub fn is_in_template(text: &str, name: &str) -> bool {
    text.contains(&format!(" to=functions.{name}<|channel|>commentary"))
}
