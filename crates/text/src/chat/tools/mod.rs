//! How models write their calls of tools. Each family's file describes its form. From that
//! description, `rules` makes a grammar and `reader` takes the calls apart again.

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

pub use bare::{BareReader, Miss};
pub use reader::{CallPart, CallReader};
pub use rules::{call_rules, callable};
use serde_json::Value;

/// Llama's comes last, since others' calls hold its form.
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

/// The texts around a reply's calls, in the order in which they come.
#[derive(Debug)]
pub struct CallFormat {
    pub family: &'static str,
    /// Once this has been written, calls must follow.
    pub opener: &'static str,
    /// Models sometimes leave the opener out. This then opens the calls, and the name follows it.
    pub short_opener: Option<&'static str>,
    /// Whether a reply may also begin with calls that are [plain JSON](bare).
    pub has_bare_calls: bool,
    before_name: &'static str,
    after_name: &'static str,
    /// With `None`, the arguments are one JSON object.
    tags: Option<ArgumentTags>,
    after_arguments: &'static str,
    /// This leads on to the next call's name. With `None`, a reply holds only one call.
    between: Option<&'static str>,
    closer: &'static str,
    /// If there is one, a call is a whole reply, and may begin with this tag.
    pub lead: Option<&'static str>,
    pub has_short_ids: bool,
}

/// The texts around each argument, where a string is written as it is.
#[derive(Debug)]
struct ArgumentTags {
    before_key: &'static str,
    before_text: &'static str,
    before_json: &'static str,
    /// This may come before `end`, and is then no part of the value.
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

    /// What tells a model of its tools, if its template writes calls but lists no tools.
    pub fn instructions(&self, tools: &[Value]) -> String {
        let Self { opener, before_name, after_name, after_arguments, closer, .. } = self;
        let list: String = tools.iter().map(|tool| format!("{}\n", tool["function"])).collect();
        format!(
            "\n\n## Tools\nYou can call these tools:\n{list}\nWrite a call as:\n\
             {opener}{before_name}NAME{after_name}ARGUMENTS{after_arguments}{closer}\n"
        )
    }

    /// What leads on to the next call's name if its opener is left out.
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

/// The format in which `text` calls the tool `name`.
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
