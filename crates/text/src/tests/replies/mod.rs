mod calls;

use serde_json::{Value, json};

use super::grammars::{can_write, compile};
use super::{Kind, model};
use crate::chat::reply::{ReplyDelta, Thinking};
use crate::chat::tools::format_of;
use crate::{Calling, Chat, ReplyForm, Shape, Tool};

const TAGS: &[&str] =
    &["<tool_call>", "</think>", "<｜tool▁sep｜>", "<|python_tag|>", "<|fim_prefix|>"];
const ARGUMENTS: &str = r#"{"path": "a \"}\\\n</é>\n", "lines": [1, "</parameter>"], "mode": "w"}"#;

/// In each format, a call of `edit` with those arguments, and one of `stop` with none.
const REPLIES: [&str; 10] = [
    "<tool_call>\n{\"name\": \"edit\", \"arguments\": @}\n</tool_call>\n<tool_call>\n{\"name\": \"stop\", \"arguments\": {}}\n</tool_call>",
    "<tool_call>\n<function=edit>\n<parameter=mode>\nw\n</parameter>\n<parameter=path>\n$\n</parameter>\n<parameter=lines>\n%\n</parameter>\n</function>\n</tool_call>\n\
     <tool_call>\n<function=stop>\n</function>\n</tool_call>",
    "<seed:tool_call>\n<function=edit>\n<parameter=path>$</parameter>\n<parameter=lines>%</parameter>\n<parameter=mode>w</parameter>\n</function>\n</seed:tool_call>\n\
     <seed:tool_call>\n<function=stop>\n</function>\n</seed:tool_call>",
    "[TOOL_CALLS]edit[ARGS]@[TOOL_CALLS]stop[ARGS]{}",
    "[TOOL_CALLS][{\"name\": \"edit\", \"arguments\": @}, {\"name\": \"stop\", \"arguments\": {}}]",
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>edit\n```json\n@\n```<｜tool▁call▁end｜>\n\
     <｜tool▁call▁begin｜>function<｜tool▁sep｜>stop\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>edit<｜tool▁sep｜>@<｜tool▁call▁end｜>\
     <｜tool▁call▁begin｜>stop<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "<^function_calls>\n<^invoke name=\"edit\">\n<^parameter name=\"path\" string=\"true\">$</^parameter>\n<^parameter name=\"lines\" string=\"false\">%</^parameter>\n\
     <^parameter name=\"mode\" string=\"true\">w</^parameter>\n</^invoke>\n<^invoke name=\"stop\">\n</^invoke>\n</^function_calls>",
    "<^tool_calls>\n<^invoke name=\"edit\">\n<^parameter name=\"lines\" string=\"false\">%</^parameter>\n<^parameter name=\"mode\" string=\"true\">w</^parameter>\n\
     <^parameter name=\"path\" string=\"true\">$</^parameter>\n</^invoke>\n</^tool_calls>",
    "<|python_tag|>{\"name\": \"edit\", \"parameters\": @}",
];

fn written(reply: &str) -> String {
    let reply = reply.replace('^', "｜DSML｜").replace('%', r#"[1, "</parameter>"]"#);
    reply.replace('$', "a \"}\\\n</é>\n").replace('@', ARGUMENTS)
}

fn chat(calling: Calling) -> Chat {
    let parameters = json!({
        "properties": {
            "path": {"anyOf": [{"type": "string", "pattern": "^a ", "maxLength": 30}, {"type": "null"}]},
            "lines": {"$ref": "#/$defs/lines"},
            "mode": {"enum": ["r", "w"]},
            "note": {"type": "string"},
        },
        "required": ["path", "mode"],
        "$defs": {"lines": {"type": "array", "uniqueItems": true}},
    });
    let tool = |function: Value| Tool {
        name: function["name"].as_str().unwrap().into(),
        function: function.as_object().unwrap().clone(),
    };
    let tools = [
        json!({"name": "edit", "parameters": parameters}),
        json!({"name": "stop"}),
        json!({"name": "stop_all"}),
    ];
    Chat { tools: tools.map(tool).into(), calling, ..Chat::default() }
}

fn source(form: ReplyForm, chat: &Chat, shape: Option<&Shape>) -> String {
    form.grammar(chat, shape, &Default::default()).unwrap().unwrap()
}

/// Reads the text whole, and checks that any split of it gives the same.
fn read(form: ReplyForm, chat: &Chat, text: &str) -> ReplyDelta {
    let whole = form.reader(chat, false).unwrap().read(text, true);
    for size in [1, 2, 7] {
        let (mut reader, mut joined) = (form.reader(chat, false).unwrap(), ReplyDelta::default());
        let characters: Vec<char> = text.chars().collect();
        for piece in characters.chunks(size).map(String::from_iter).chain([String::new()]) {
            let delta = reader.read(&piece, piece.is_empty());
            joined.thoughts += &delta.thoughts;
            joined.answer += &delta.answer;
            delta.calls.into_iter().for_each(|call| call.join(&mut joined.calls));
        }
        assert_eq!(joined, whole, "{text:?}");
    }
    whole
}

#[test]
fn each_familys_calls_are_allowed_and_read_and_wrong_ones_are_not_allowed() {
    let model = model(Kind::ByteLevel, TAGS);
    for reply in REPLIES.map(written) {
        let format = format_of(&reply, "edit").unwrap();
        let form =
            ReplyForm::new(Thinking::of_template("</think>"), Some(format), "<think>\n", None);
        let plain = ReplyForm::new(None, Some(format), "", None);
        for calling in [Calling::Auto, Calling::Required, Calling::Named("edit".into())] {
            let chat = chat(calling.clone());
            let allows = |form: ReplyForm| {
                let grammar = compile(&model, source(form, &chat, None)).unwrap();
                let model = &model;
                move |text: &str| can_write(model, &grammar, text)
            };
            let (allows_thought, allows) = (allows(form), allows(plain));
            let is_single = !reply.contains("stop");
            assert_eq!(
                allows(&reply),
                is_single || !matches!(calling, Calling::Named(_)),
                "{reply}"
            );
            assert_eq!(allows("Hello <tool {"), calling == Calling::Auto);
            for (right, wrong) in [
                ("edit", "edits"),
                ("mode", "note"),
                ("w", "x"),
                ("a \\\"", "b \\\""),
                ("a \"", "b \""),
            ] {
                assert!(
                    !reply.contains(right) || !allows(&reply.replace(right, wrong)),
                    "{reply} {wrong}"
                );
            }
            let thought = format!("Hm, <b>.\n</think>\n\n{reply}");
            assert!(calling != Calling::Required || allows_thought(&thought), "{thought}");
            let delta = read(form, &chat, &thought);
            assert_eq!((&*delta.thoughts, &*delta.answer), ("Hm, <b>.", ""));
            let parsed = |json: &str| serde_json::from_str::<Value>(json).unwrap();
            let calls: Vec<_> = delta
                .calls
                .iter()
                .map(|call| (call.name.as_deref().unwrap(), parsed(&call.arguments)))
                .collect();
            assert_eq!(
                calls,
                [("edit", parsed(ARGUMENTS)), ("stop", json!({}))][..2 - usize::from(is_single)]
            );
        }
    }
}

#[test]
fn thoughts_answers_and_calls_are_told_apart() {
    let (reply, chat) = (written(REPLIES[0]), chat(Calling::Auto));
    let thinking = Thinking::of_template("</think>");
    for (prompt, text, expected) in [
        ("", "\n<think>\nSo.\n</think>\n\n  Yes. \n", ("So.", "  Yes. \n", 0)),
        ("", " <thin", ("", " <thin", 0)),
        ("", "No <think>a</think> <tool", ("", "No <think>a</think> <tool", 0)),
        ("<think>\n", "Cut </thi", ("Cut </thi", "", 0)),
        ("<think>\n\n</think>\n\n", "<think>a</think>", ("", "<think>a</think>", 0)),
        ("", "I will.\n\n@", ("", "I will.", 2)),
        ("<think>", "At once.\n@", ("At once.", "", 2)),
    ] {
        let form = ReplyForm::new(thinking, format_of(&reply, "edit"), prompt, None);
        let delta = read(form, &chat, &text.replace('@', &reply));
        assert_eq!((&*delta.thoughts, &*delta.answer, delta.calls.len()), expected);
    }
}

#[test]
fn a_schema_holds_for_the_answer_and_not_for_thoughts_or_calls() {
    let (model, reply) = (model(Kind::SentencePiece, TAGS), written(REPLIES[0]));
    let shape = Shape::Schema(json!({"type": "array", "items": {"type": "integer"}}));
    for calls in [None, format_of(&reply, "edit")] {
        let form = ReplyForm::new(Thinking::of_template("</think>"), calls, "", None);
        let grammar = compile(&model, source(form, &chat(Calling::Auto), Some(&shape))).unwrap();
        let allows = |text: &str| can_write(&model, &grammar, text);
        assert!(allows("[1, 2]") && allows("<think>\nAny [a].</think>\n\n[3]"));
        assert!(!allows("<think>a</think>b") && !allows("<think>a"));
        assert_eq!(allows(&format!("<think></think>{reply}")), calls.is_some());
    }
}

#[test]
fn gpt_oss_channels_are_parsed_as_reasoning_answer_or_call() {
    let model = model(
        Kind::ByteLevel,
        &["<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>"],
    );
    let thinking = Thinking::of_template("<|channel|>analysis<|message|>");
    let calls = format_of("<|start|>assistant to=functions.edit<|channel|>commentary json", "edit");
    let form = ReplyForm::new(thinking, calls, "Hi<|end|><|start|>assistant", None);
    let thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
    let call = written("<|channel|>commentary to=functions.edit <|constrain|>json<|message|>@");
    let odd = format!("{thought}{thought}<|channel|>final <|constrain|>json<|message|>[1]");
    let delta = read(ReplyForm::new(thinking, None, "", None), &Chat::default(), &odd);
    assert_eq!((&*delta.thoughts, &*delta.answer), ("Hm.Hm.", "[1]"));
    let list = Shape::Schema(json!({"type": "array"}));
    for (calling, shape) in
        [(Calling::Auto, None), (Calling::Auto, Some(&list)), (Calling::Required, None)]
    {
        let chat = chat(calling.clone());
        let grammar = compile(&model, source(form, &chat, shape)).unwrap();
        let allows = |text: &str| can_write(&model, &grammar, text);
        for (before, thoughts) in [(thought, "Hm."), ("", "")] {
            let [answered, called] =
                ["<|channel|>final<|message|>[1]", &call].map(|rest| format!("{before}{rest}"));
            assert!(allows(&called) && !allows(&called.replace("edit", "edits")));
            assert_eq!(allows(&answered), calling == Calling::Auto);
            assert_eq!(
                allows(&format!("{answered}.")),
                calling == Calling::Auto && shape.is_none()
            );
            let [answered, called] = [answered, called].map(|text| read(form, &chat, &text));
            assert_eq!(
                (&*answered.thoughts, &*answered.answer, answered.calls.len()),
                (thoughts, "[1]", 0)
            );
            assert_eq!(
                (&*called.thoughts, &*called.answer, &*called.calls[0].arguments),
                (thoughts, "", ARGUMENTS)
            );
        }
    }
}

#[test]
fn a_tagged_string_is_null_only_if_it_may_be_and_branches_give_their_arguments() {
    let model = model(Kind::ByteLevel, TAGS);
    let call = |key: &str, value: &str| {
        format!(
            "<tool_call>\n<function=edit>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>\n"
        )
    };
    let branches = [
        json!({"properties": {"mode": {"type": ["string", "null"], "enum": ["nul", null]}}}),
        json!({"properties": {"note": {"type": "string"}, "lines": {"type": "array"}}}),
    ];
    let function = json!({"parameters": {"anyOf": branches}}).as_object().unwrap().clone();
    let chat = Chat { tools: vec![Tool { name: "edit".into(), function }], ..Chat::default() };
    let form = ReplyForm::new(None, format_of(&call("a", ""), "edit"), "", None);
    let grammar = compile(&model, source(form, &chat, None)).unwrap();
    for (key, value, meant) in [
        ("mode", "null", "null"),
        ("mode", "None", "null"),
        ("mode", "nul", r#""nul""#),
        ("note", "null", r#""null""#),
        ("lines", r#"["\u00e9"]"#, r#"["\u00e9"]"#),
    ] {
        assert!(can_write(&model, &grammar, &call(key, value)), "{value}");
        assert_eq!(
            read(form, &chat, &call(key, value)).calls[0].arguments,
            format!(r#"{{"{key}": {meant}}}"#)
        );
    }
}
