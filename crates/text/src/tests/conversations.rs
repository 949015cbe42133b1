//! Tests chats of every structure on templates that imitate the restrictions of published ones.

use serde_json::{Value, json};

use super::{END, Kind, model};
use crate::{Call, Chat, ChatTemplate, Ending, Message, TextModel, Tokenizer, Tool};

const TOOLS: &str = "{% for tool in tools or [] %}{{ tool.function.name + ': ' + tool.function.description }}\
    {{ tool.function.parameters.properties.keys() | list }}\
    {% if tool.function.parameters.default %}{{ '=' + tool.function.parameters.default }}{% endif %}{% endfor %}";
const CALL: &str =
    "{% macro write(call) %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endmacro %}";

/// This template accepts any chat and keeps all of its text.
const TOLERANT: &str = "{% for m in messages %}[{{ m.role }}]{{ m.content }}\
    {% for call in m.tool_calls %}{{ write(call) }}{% endfor %}{% endfor %}";
/// This template requires alternating roles after one system message, not counting tool calls and
/// results.
const STRICT: &str = "{% set turn = namespace(users=true) %}{% for m in messages %}\
    {% if m.role == 'system' %}{% if not loop.first %}{{ raise_exception('late system') }}{% endif %}\
    {% elif m.role != 'tool' and not m.tool_calls %}\
      {% if (m.role == 'user') != turn.users %}{{ raise_exception('no alternation') }}{% endif %}\
      {% if m.role == 'assistant' and not m.content %}{{ raise_exception('empty') }}{% endif %}\
      {% set turn.users = not turn.users %}\
    {% endif %}[{{ m.role }}]{% if not m.tool_calls %}{{ m.content }}{% endif %}\
    {% for call in m.tool_calls %}{% set _ = call.function.arguments.items() %}{{ write(call) }}{% endfor %}{% endfor %}";
/// This template drops later system messages and later calls, and names each result after the last
/// call.
const LOSSY: &str = "{% set last = namespace(name=none) %}\
    {% for m in messages %}{% if m.role == 'tool' %}[{{ 'from ' + last.name }}]{{ m.content }}\
    {% elif m.role != 'system' or loop.first %}[{{ m.role }}]{{ m.content }}\
      {% if m.tool_calls %}{{ write(m.tool_calls[0]) }}{% set last.name = m.tool_calls[0].function.name %}{% endif %}\
    {% endif %}{% endfor %}";
/// This template supports only alternating user and assistant turns.
const BARE: &str = "{% for m in messages %}\
    {% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('no alternation') }}{% endif %}\
    [{{ m.role }}]{{ m.content }}{% endfor %}";

fn template(body: &str) -> ChatTemplate {
    ChatTemplate::new(Some([CALL, TOOLS, body].concat()), &json!({"eos_token": END}))
}

fn prompt(template: &ChatTemplate, tokenizer: &Tokenizer, chat: &Chat) -> String {
    let rendered =
        template.render(tokenizer, chat).unwrap_or_else(|why| panic!("{why}: {chat:#?}"));
    Tokenizer::unescape(&rendered.text)
}

fn tool(function: Value) -> Tool {
    Tool { name: "listed".into(), function: function.as_object().unwrap().clone() }
}

/// Each word is a role's first letter and then its text. `c` has calls, and `t` is a call's result.
fn chat(words: &str) -> Chat {
    let call = |name: &str| Call { id: Some(name.into()), name: name.into(), arguments: json!({}) };
    Chat::of(words.split(' ').map(|word| match word.split_once(':').unwrap() {
        ("s", text) => Message::new("system", text),
        ("u", text) => Message::new("user", text),
        ("a", text) => Message::new("assistant", text),
        ("c", names) => {
            Message { calls: names.split(',').map(call).collect(), ..Message::new("assistant", "") }
        }
        (_, id) => Message { call_id: Some(id.into()), ..Message::new("tool", id.to_uppercase()) },
    }))
}

#[test]
fn any_chat_is_rendered_with_all_its_text() {
    let (tokenizer, mut random) =
        (model(Kind::ByteLevel, &[]).tokenizer, fastrand::Rng::with_seed(1));
    let templates = [TOLERANT, STRICT, LOSSY, BARE].map(template);
    for _ in 0..400 {
        let mut texts = Vec::new();
        let mut text = || {
            texts.push(format!("text{}.", texts.len()));
            texts[texts.len() - 1].clone()
        };
        let mut chat = Chat::default();
        for _ in 0..random.usize(1..8) {
            let role =
                ["system", "user", "user", "assistant", "assistant", "tool"][random.usize(..6)];
            let mut message =
                Message::new(role, if random.u8(..5) == 0 { String::new() } else { text() });
            for _ in 0..if role == "assistant" { random.usize(..3) } else { 0 } {
                let arguments = if random.bool() { json!({"key": text()}) } else { text().into() };
                message.calls.push(Call { id: None, name: text(), arguments });
            }
            chat.messages.push(message);
        }
        chat.ending = [Ending::NewTurn, Ending::Closed, Ending::Continued][random.usize(..3)];
        for template in &templates {
            let has_tools = template.call_family().is_some() && random.bool();
            chat.tools = Vec::from_iter(has_tools.then(|| tool(json!({"name": "listed"}))));
            let prompt = prompt(template, &tokenizer, &chat);
            assert!(texts.iter().all(|text| prompt.contains(text)), "{prompt}\n{chat:#?}");
            assert_eq!(prompt.contains("listed"), has_tools, "{prompt}");
        }
    }
}

#[test]
fn a_chat_is_changed_only_where_its_template_needs_that() {
    let tokenizer = model(Kind::ByteLevel, &[]).tokenizer;
    for (body, words, expected) in [
        (TOLERANT, "s:A s:B u:C u:D s:E", "[system]A[system]B[user]C[user]D[system]E"),
        (STRICT, "s:A s:B u:C u:D s:E", "[system]A\n\nB[user]C\n\nD\n\nE"),
        (LOSSY, "s:A s:B u:C u:D s:E", "[system]A\n\nB[user]C[user]D[user]E"),
        (BARE, "s:A s:B u:C a:D", "[user]A\n\nB\n\nC[assistant]D"),
        (STRICT, "u:A c:f t:f u:B", "[user]A[assistant]f()[tool]F[assistant]Understood.[user]B"),
        (STRICT, "s:A a:B u:C a: u:D", "[system]A[user]Continue.[assistant]B[user]C\n\nD"),
        (LOSSY, "u:A c:f,g t:g t:f", "[user]A[assistant]f()[from f]F[assistant]g()[from g]G"),
        (LOSSY, "u:A t:f", "[user]A[user]Result of the tool:\nF"),
        (BARE, "u:A c:f t:f", "[user]A[assistant]Call of f: {}[user]Result of the tool:\nF"),
    ] {
        let prompt = prompt(&template(body), &tokenizer, &chat(words));
        let short = prompt.replace("<tool_call>\n{\"name\": \"", "");
        assert_eq!(short.replace("\", \"arguments\": {}}\n</tool_call>", "()"), expected);
    }
}

#[test]
fn a_schema_that_the_template_cannot_write_is_listed_in_the_system_message() {
    let odd = tool(json!({"name": "listed", "parameters": {"default": 7}}));
    let chat = Chat { tools: vec![odd], ..chat("s:A u:B") };
    let prompt = prompt(&template(STRICT), &model(Kind::ByteLevel, &[]).tokenizer, &chat);
    assert!(
        prompt.starts_with("[system]A\n\n## Tools") && prompt.contains(r#""default":7"#),
        "{prompt}"
    );
}

#[test]
fn a_template_that_drops_text_from_any_chat_refuses_it() {
    let tokenizer = model(Kind::ByteLevel, &[]).tokenizer;
    let refusal = template("{{ messages[-1].content }}").render(&tokenizer, &chat("u:A a:B u:C"));
    assert!(refusal.err().unwrap().to_string().contains("leaves out the text"));
}

#[test]
fn a_variable_cannot_replace_a_special_token() {
    let mut chat = chat("u:A");
    chat.variables.insert("eos_token".into(), "s>".into());
    let template = template("{{ messages[0].content + eos_token }}");
    assert_eq!(prompt(&template, &model(Kind::ByteLevel, &[]).tokenizer, &chat), "A</s>");
}

#[test]
fn a_model_that_ends_only_its_last_turn_with_an_end_token_is_tuned_for_chat() {
    let is_tuned = |end: &str| {
        let TextModel { card, tokenizer, .. } = model(Kind::ByteLevel, &[]);
        let body = format!("{{% for m in messages %}}{{{{ m.content }}}}{end}{{% endfor %}}");
        TextModel::new(card, tokenizer, template(&body)).is_tuned_for_chat
    };
    assert!(is_tuned("{{ eos_token if loop.last and not add_generation_prompt else '<end>' }}"));
    assert!(!is_tuned("<end>"));
}

#[test]
fn a_template_cannot_multiply_a_text_without_limit() {
    let template = template("{% for _ in range(100) %}{{ messages[0].content }}{% endfor %}");
    let chat = Chat::of([Message::new("user", "a".repeat(1 << 19))]);
    let refusal = template.render(&model(Kind::ByteLevel, &[]).tokenizer, &chat).err().unwrap();
    assert!(refusal.to_string().contains("the prompt exceeds the limit"), "{refusal}");
}
