//! The tool call format of Qwen3-Coder and Qwen3.5, and Seed-OSS's variant of it.

use super::{ArgumentTags, CallFormat};

pub const XML: CallFormat = CallFormat {
    family: "Qwen3-Coder",
    opener: "<tool_call>",
    short_opener: Some("<function="),
    before_name: "\n<function=",
    after_name: ">\n",
    tags: Some(TAGS),
    after_arguments: "</function>\n</tool_call>",
    between: Some("\n<tool_call>\n<function="),
    ..CallFormat::PLAIN
};

pub const SEED: CallFormat = CallFormat {
    family: "Seed-OSS",
    opener: "<seed:tool_call>",
    tags: Some(ArgumentTags { before_text: ">", before_json: ">", padding: "", ..TAGS }),
    after_arguments: "</function>\n</seed:tool_call>",
    between: Some("\n<seed:tool_call>\n<function="),
    ..XML
};

const TAGS: ArgumentTags = ArgumentTags {
    before_key: "<parameter=",
    before_text: ">\n",
    before_json: ">\n",
    padding: "\n",
    end: "</parameter>",
};
