//! DeepSeek's tool call formats, which differ from release to release.

use super::{ArgumentTags, CallFormat};

/// R1 has this form too.
pub const V3: CallFormat = CallFormat {
    before_name: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    after_name: "\n```json\n",
    after_arguments: "\n```<｜tool▁call▁end｜>",
    between: Some("\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>"),
    ..V3_1
};

pub const V3_1: CallFormat = CallFormat {
    family: "DeepSeek",
    opener: "<｜tool▁calls▁begin｜>",
    before_name: "<｜tool▁call▁begin｜>",
    after_name: "<｜tool▁sep｜>",
    after_arguments: "<｜tool▁call▁end｜>",
    between: Some("<｜tool▁call▁begin｜>"),
    closer: "<｜tool▁calls▁end｜>",
    ..CallFormat::PLAIN
};

pub const V3_2: CallFormat = CallFormat {
    family: "DeepSeek",
    opener: "<｜DSML｜function_calls>",
    before_name: "\n<｜DSML｜invoke name=\"",
    after_name: "\">\n",
    tags: Some(ArgumentTags {
        before_key: "<｜DSML｜parameter name=\"",
        before_text: "\" string=\"true\">",
        before_json: "\" string=\"false\">",
        padding: "",
        end: "</｜DSML｜parameter>",
    }),
    after_arguments: "</｜DSML｜invoke>\n",
    between: Some("<｜DSML｜invoke name=\""),
    closer: "</｜DSML｜function_calls>",
    ..CallFormat::PLAIN
};

pub const V4: CallFormat =
    CallFormat { opener: "<｜DSML｜tool_calls>", closer: "</｜DSML｜tool_calls>", ..V3_2 };
