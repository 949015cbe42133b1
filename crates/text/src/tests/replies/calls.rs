//! Tests that the grammar allows the tool calls that models write, and that they are parsed
//! correctly.

use std::collections::HashSet;

use serde_json::{Value, json};
use wingbeat_core::Grammar;

use super::{read, source};
use crate::chat::tools::format_of;
use crate::tests::grammars::{can_write, compile, numbered};
use crate::tests::{Kind, model};
use crate::{Chat, ReplyForm, TextModel, Tool};

/// A chat with one tool, `run`, under the template that writes `example`.
struct Bench {
    model: TextModel,
    form: ReplyForm,
    chat: Chat,
    grammar: Grammar,
}

impl Bench {
    fn new(example: &str, parameters: &Value, is_strict: bool) -> Self {
        let function = json!({"parameters": parameters, "strict": is_strict});
        let tool = Tool { name: "run".into(), function: function.as_object().unwrap().clone() };
        let chat = Chat { tools: vec![tool], ..Chat::default() };
        let form = ReplyForm::new(None, format_of(example, "run"), "", None);
        let model = model(Kind::ByteLevel, &["<tool_call>"]);
        let grammar = compile(&model, source(form, &chat, None)).unwrap();
        Self { model, form, chat, grammar }
    }

    /// The answer and each call's arguments, if the grammar allows the reply.
    fn delta(&self, reply: &str) -> Option<(String, Vec<Value>)> {
        can_write(&self.model, &self.grammar, reply).then(|| {
            let delta = read(self.form, &self.chat, reply);
            assert!(delta.calls.iter().zip(0..).all(|(call, index)| call.index == index));
            let parsed =
                delta.calls.iter().map(|call| serde_json::from_str(&call.arguments).unwrap());
            (delta.answer, parsed.collect())
        })
    }

    fn arguments(&self, reply: &str) -> Option<Value> {
        self.delta(reply).map(|(_, mut calls)| calls.remove(0))
    }
}

fn json_call(arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"run\", \"arguments\": {arguments}}}\n</tool_call>")
}

fn tagged_call(arguments: &[(&str, &str)]) -> String {
    let tag = |(key, value): &(&str, &str)| format!("<parameter={key}>\n{value}\n</parameter>\n");
    let tags: String = arguments.iter().map(tag).collect();
    format!("<tool_call>\n<function=run>\n{tags}</function>\n</tool_call>")
}

#[test]
fn json_arguments_come_in_any_order_at_any_depth_unless_the_tool_is_strict() {
    let count = json!({"type": "integer", "minimum": 0});
    let edit = json!({"type": "object", "properties": {"all": {"type": "boolean"}, "old": {}, "next": {"$ref": "#/$defs/edit"}}, "required": ["old"]});
    let flat = json!({
        "properties": {
            "path": {"type": "string"}, "offset": count, "limit": {"$ref": "#/properties/offset"},
            "edits": {"type": "array", "items": {"$ref": "#/$defs/edit"}, "maxItems": 2},
            "env": {"type": "object", "patternProperties": {"^A": {"$ref": "#/properties/offset"}}},
        },
        "required": ["path"],
        "$defs": {"edit": edit},
    });
    let mut branching = flat.clone();
    branching["anyOf"] = json!([{"required": ["offset"]}, {"required": ["edits"]}]);
    let reordered = [
        r#"{"path": "a.txt", "limit": 50, "offset": 200}"#,
        r#"{"edits": [{"old": 1, "more": [], "next": {"old": "é", "all": false}, "all": true}], "env": {"A": 1}, "path": ""}"#,
    ];
    for parameters in [&flat, &branching] {
        let bench = Bench::new(&json_call(""), parameters, false);
        for arguments in reordered {
            assert_eq!(bench.arguments(&json_call(arguments)), arguments.parse().ok());
        }
        for wrong in [
            r#"{"offset": 1}"#,
            r#"{"path": "a", "offset": 1, "offset": 2}"#,
            r#"{"path": "a", "offset": 1, "limit": -1}"#,
            r#"{"path": "a", "offset": 1, }"#,
            r#"{"path": "a", "offset": 1, "env": {"A": "b"}}"#,
            r#"{"path": "a", "edits": [{"all": true}]}"#,
            r#"{"path": "a", "edits": [{"old": 1, "all": 2}]}"#,
            r#"{"path": "a", "edits": [{"old": 1}, {"old": 1}, {"old": 1}]}"#,
        ] {
            assert_eq!(bench.arguments(&json_call(wrong)), None, "{wrong}");
        }
    }
    let strict = Bench::new(&json_call(""), &flat, true);
    assert!(strict.arguments(&json_call(r#"{"path": "a", "offset": 1, "limit": 2}"#)).is_some());
    assert_eq!(strict.arguments(&json_call(reordered[0])), None);
}

#[test]
fn a_tagged_value_is_a_string_unless_it_parses_as_another_allowed_type() {
    let long = "9".repeat(70);
    let parameters = json!({"properties": {
        "since": {"type": ["string", "integer"]},
        "any": {},
        "level": {"anyOf": [{"enum": ["auto", "1x"]}, {"type": "integer", "maximum": 5}]},
        "small": {"anyOf": [{"type": "string"}, {"type": "integer", "maximum": 5}]},
        "files": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "array", "items": {"type": "string"}}]},
    }});
    let [lenient, strict] =
        [false, true].map(|is_strict| Bench::new(&tagged_call(&[]), &parameters, is_strict));
    for (key, text, meant) in [
        ("since", "2024-05-01", Some(json!("2024-05-01"))),
        ("since", "2024", Some(json!(2024))),
        ("since", "1.10", Some(json!("1.10"))),
        ("since", "007", Some(json!("007"))),
        ("since", "null", Some(json!("null"))),
        ("since", &long, Some(json!(long))),
        ("any", "1.22.3", Some(json!("1.22.3"))),
        ("any", "", Some(json!(""))),
        ("any", "True", Some(json!(true))),
        ("any", r#"{"a": [1.5]}"#, Some(json!({"a": [1.5]}))),
        ("level", "auto", Some(json!("auto"))),
        ("level", "1", Some(json!(1))),
        ("level", "1x", Some(json!("1x"))),
        ("level", "7", None),
        ("small", "7", Some(json!("7"))),
        ("files", "a.c", Some(json!("a.c"))),
        ("files", r#"["a", "</parameter>"]"#, Some(json!(["a", "</parameter>"]))),
        ("files", "[1]", None),
    ] {
        for bench in [&lenient, &strict] {
            let arguments = bench.arguments(&tagged_call(&[(key, text)]));
            assert_eq!(arguments, meant.as_ref().map(|meant| json!({key: meant})), "{key} {text}");
        }
    }
    assert_eq!(
        lenient.arguments(&tagged_call(&[("any", "[WIP] a")])),
        Some(json!({"any": "[WIP] a"}))
    );

    let typed = |is_text: bool| {
        "<^function_calls>\n<^invoke name=\"run\">\n<^parameter name=\"since\" string=\"$\">2024</^parameter>\n</^invoke>\n</^function_calls>"
            .replace('^', "｜DSML｜")
            .replace('$', &is_text.to_string())
    };
    let bench = Bench::new(&typed(true), &parameters, false);
    assert_eq!(bench.arguments(&typed(true)), Some(json!({"since": "2024"})));
    assert_eq!(bench.arguments(&typed(false)), Some(json!({"since": 2024})));
}

#[test]
fn a_value_that_its_schema_allows_is_never_changed() {
    let (text, pair) = (json!({"type": "string"}), json!({"properties": {"a": {}, "b": {}}}));
    let parameters = json!({
        "properties": {
            "note": {"type": "string", "nullable": true},
            "mode": {"enum": ["r", "w"], "nullable": true},
            "pair": {"allOf": [{"$ref": "#/$defs/pair"}], "nullable": true},
            "rate": {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
            "size": {"type": "number", "minimum": 1},
            "url": {"type": "string", "pattern": r"^https?://|[|(]\$|\.git$"},
            "tuple": {"type": "array", "prefixItems": [{"$ref": "#/$defs/pair"}]},
            "map": {"type": "object", "propertyNames": {"minLength": 1}, "additionalProperties": pair},
        },
        "additionalProperties": {"anyOf": [text, {"type": "integer"}]},
        "$defs": {"pair": {"type": "object", "properties": {"a": text, "b": text}}},
    });
    let [plain, tagged] =
        [json_call(""), tagged_call(&[])].map(|call| Bench::new(&call, &parameters, false));
    for (key, value, is_allowed) in [
        ("note", "null", true),
        ("mode", "null", true),
        ("mode", r#""x""#, false),
        ("pair", "null", true),
        ("pair", "1", false),
        ("rate", "1e-05", true),
        ("rate", "0.5", true),
        ("rate", "1", true),
        ("rate", "1e5", false),
        ("size", "2.5E+9", true),
        ("size", "1e-5", false),
        ("url", r#""https://a""#, true),
        ("url", r#""a.git""#, true),
        ("url", r#""a|$b""#, true),
        ("url", r#""a.git https://a""#, false),
        ("tuple", r#"[{"b": "1", "a": "2"}]"#, true),
        ("map", r#"{"k": {"b": 1, "a": 2}}"#, true),
        ("notes", r#""1.2.3""#, true),
        ("not", "7", true),
    ] {
        let parsed: Value = value.parse().unwrap();
        let meant = is_allowed.then(|| json!({key: parsed}));
        let call = json_call(&format!(r#"{{"{key}": {value}}}"#));
        assert_eq!(plain.arguments(&call), meant, "{call}");
        let call = tagged_call(&[(key, parsed.as_str().unwrap_or(value))]);
        assert_eq!(tagged.arguments(&call), meant, "{call}");
    }
    let call = tagged_call(&[("a", "x"), ("b", "[2]")]);
    let arguments = |parameters| Bench::new(&call, &parameters, false).arguments(&call);
    assert_eq!(arguments(json!({"type": "object"})), Some(json!({"a": "x", "b": [2]})));
    assert_eq!(arguments(json!({"properties": {"a": {}}})), None);
    assert_eq!(arguments(json!({})), None);
}

#[test]
fn a_tagged_call_needs_no_opener_and_keeps_its_text_when_it_is_cut() {
    let parameters = json!({"properties": {"path": {"type": "string"}}});
    let bench = Bench::new(&tagged_call(&[]), &parameters, false);
    let call = tagged_call(&[("path", "src/main.rs")]);
    let (short, meant) = (call.replace("<tool_call>\n", ""), json!({"path": "src/main.rs"}));
    let reply = format!("I will list it.\n\n{short}\n{short}\n{call}");
    assert_eq!(bench.delta(&reply), Some(("I will list it.".into(), vec![meant; 3])));
    assert_eq!(bench.delta(&short.replace("run", "walk")), None);
    let cut = read(bench.form, &bench.chat, call.split_once(".rs").unwrap().0);
    assert_eq!(cut.calls[0].arguments, r#"{"path": "src/main"#);
}

#[test]
fn a_reply_that_begins_with_json_that_names_a_tool_is_a_call() {
    let parameters = json!({"properties": {"n": {"type": "number"}}});
    let [lenient, strict] =
        [false, true].map(|is_strict| Bench::new(&json_call(""), &parameters, is_strict));
    let (call, meant) = (r#"{"name": "run", "arguments": {"n": -1.5e+3}}"#, json!({"n": -1.5e3}));
    for (reply, answer, count) in [
        ("@", "", 1),
        ("```json\n@\n```", "", 1),
        ("\n```\n@\n@\n```\n\n```json\n@\n```\nDone.", "Done.", 3),
        ("@\n<tool_call>\n@\n</tool_call>", "", 2),
    ] {
        for bench in [&lenient, &strict] {
            let delta = bench.delta(&reply.replace('@', call));
            assert_eq!(delta, Some((answer.into(), vec![meant.clone(); count])), "{reply}");
        }
    }
    let indented =
        "```json\n{\n  \"name\": \"run\",\n  \"arguments\": {\n    \"n\": 1\n  }\n}\n```\n";
    assert_eq!(lenient.delta(indented), Some((String::new(), vec![json!({"n": 1})])));
    assert_eq!(strict.delta(&call.replace("-1.5e+3", "true")), None);
    for text in [
        &call.replace("run", "runner"),
        &call.replace("}}", "}, \"age\": 3}"),
        &call[..call.len() - 1],
        &format!("For example:\n{call}"),
        " {\"name\": \"run\"}",
        "```python\nrun()\n```",
        "`",
    ] {
        assert_eq!(lenient.delta(text), Some((text.into(), vec![])));
    }
}

#[test]
fn a_tools_grammar_grows_in_proportion_to_its_schema() {
    let reference = |at: usize| json!({"$ref": format!("#/$defs/d{}", at % 1000)});
    let definition = |at| json!({"type": "object", "properties": {"id": {"type": "integer"}, "next": reference(at + 1)}, "additionalProperties": false});
    let parameters = json!({
        "properties": numbered(2000, |at| (format!("p{at}"), reference(at))),
        "$defs": numbered(1000, |at| (format!("d{at}"), definition(at))),
    });
    let value = r#"{"next": {"id": 2}, "id": 1}"#;
    let tagged = tagged_call(&[("p1999", value), ("p3", "{}")]);
    for call in [tagged, json_call(&format!(r#"{{"p1999": {value}, "p3": {{}}}}"#))] {
        let bench = Bench::new(&call, &parameters, false);
        assert!(bench.grammar.source.len() < 3 * parameters.to_string().len());
        assert_eq!(bench.arguments(&call).unwrap()["p1999"]["next"]["id"], 2);
    }
}

#[test]
fn a_tool_whose_schema_is_refused_keeps_its_names_and_types() {
    let inner =
        json!({"type": "object", "properties": {"to": {"type": "string", "pattern": "(?=a)"}}});
    let parameters = json!({"properties": {"mail": inner, "loop": {"$ref": "#/properties/loop"}}});
    for call in [tagged_call(&[("mail", r#"{"to": "b"}"#)]), json_call(r#"{"mail": {"to": "b"}}"#)]
    {
        let mut bench = Bench::new(&call, &json!({}), false);
        bench.chat.tools[0].function["parameters"] = parameters.clone();
        assert!(compile(&bench.model, source(bench.form, &bench.chat, None)).is_err());
        let types_only = bench.form.grammar(&bench.chat, None, &HashSet::from(["run".into()]));
        bench.grammar = compile(&bench.model, types_only.unwrap().unwrap()).unwrap();
        assert_eq!(bench.arguments(&call), Some(json!({"mail": {"to": "b"}})));
        assert_eq!(bench.arguments(&call.replace("\"b\"", "1")), None);
    }
}
