//! Tool call formats. Each model family's file describes its format. From that description, `rules`
//! builds a grammar and `reader` parses the calls.

mod arguments;
mod bare;
mod deepseek;
mod gpt_oss;
mod lark;
mod llama;
mod mistral;
mod qwen;
mod qwen_coder;
mod reader;
mod rules;
mod tagged;
mod values;

pub use bare::{BareReader, NotRead};
pub use reader::{CallPart, CallReader};
pub use rules::{call_rules, callable};
use serde_json::Value;

/// Llama's format must come last, since other formats contain it as a substring.
static FORMATS: [&CallFormat; 11] = [
    &qwen::JSON,
    &qwen_coder::XML,
    &qwen_coder::SEED,
    &mistral::NAMED,
    &mistral::LISTED,
    &deepseek::V3,
    &deepseek::V3_1,
    &deepseek::V3_2,
    &deepseek::V4,
    &gpt_oss::HARMONY,
    &llama::JSON,
];

/// The fixed strings around a reply's tool calls, in the order in which they appear.
#[derive(Debug)]
pub struct CallFormat {
    pub family: &'static str,
    /// Once this has been written, calls must follow.
    pub opener: &'static str,
    /// Models sometimes omit `opener`. This string then opens the calls, and the tool's name
    /// follows it.
    pub short_opener: Option<&'static str>,
    /// Whether a reply may also begin with calls that are [plain JSON](bare).
    pub has_bare_calls: bool,
    before_name: &'static str,
    after_name: &'static str,
    /// With `None`, the arguments are one JSON object.
    tags: Option<ArgumentTags>,
    after_arguments: &'static str,
    /// The text between one call and the next call's name. With `None`, a reply has at most one
    /// call.
    between: Option<&'static str>,
    closer: &'static str,
    /// If this is set, a call must be the whole reply, and may optionally begin with this tag.
    pub lead: Option<&'static str>,
    pub has_short_ids: bool,
}

/// The fixed strings around each argument, in formats where string values are written unquoted.
#[derive(Debug)]
struct ArgumentTags {
    before_key: &'static str,
    before_text: &'static str,
    before_json: &'static str,
    /// If this comes before `end`, it is not part of the value.
    padding: &'static str,
    /// A line feed follows this.
    end: &'static str,
}

impl ArgumentTags {
    /// Whether the tag says if its value is a string.
    fn name_the_type(&self) -> bool {
        self.before_text != self.before_json
    }
}

impl CallFormat {
    const PLAIN: Self = Self {
        family: "",
        opener: "",
        short_opener: None,
        has_bare_calls: false,
        before_name: "",
        after_name: "",
        tags: None,
        after_arguments: "",
        between: None,
        closer: "",
        lead: None,
        has_short_ids: false,
    };

    /// System message text that describes the tools, for a template that writes calls but does not
    /// list the tools.
    pub fn instructions(&self, tools: &[Value]) -> String {
        let Self { opener, before_name, after_name, after_arguments, closer, .. } = self;
        let list: String = tools.iter().map(|tool| format!("{}\n", tool["function"])).collect();
        format!(
            "\n\n## Tools\nYou can call these tools:\n{list}\nWrite a call as:\n\
             {opener}{before_name}NAME{after_name}ARGUMENTS{after_arguments}{closer}\n"
        )
    }

    /// Like `between`, for a next call that omits its opener.
    fn short_between(&self) -> Option<String> {
        self.short_opener.map(|opener| format!("\n{opener}"))
    }

    fn texts(&self) -> impl Iterator<Item = &'static str> {
        let fixed =
            [self.opener, self.before_name, self.after_name, self.after_arguments, self.closer];
        let tags = self.tags.iter().flat_map(|tags| [tags.before_key, tags.end]);
        fixed.into_iter().chain(self.between).chain(self.lead).chain(tags)
    }
}

/// Detects the format in which `text` calls the tool `name`.
pub fn format_of(text: &str, name: &str) -> Option<&'static CallFormat> {
    if gpt_oss::is_in_template(text, name) {
        return Some(&gpt_oss::HARMONY);
    }
    FORMATS.into_iter().find(|CallFormat { opener, before_name, after_name, .. }| {
        let start = format!("{opener}{before_name}{name}");
        text.split_once(&start).is_some_and(|(_, rest)| rest.contains(after_name))
    })
}

pub fn has_tag(tag: &str) -> bool {
    FORMATS.iter().flat_map(|format| format.texts()).any(|text| text.contains(tag))
}
