use serde_json::json;

use super::{END, KINDS, Kind, QWEN, model};
use crate::generation::{Error, Grammar};
use crate::text::grammar::grammar_list;
use crate::text::{Shape, TextModel};

pub fn compile(model: &TextModel, source: String) -> Result<Grammar, Error> {
    model.grammars.compile(Grammar::new(source.into(), 0))
}

/// Whether the masks let a model write all of `text`, in the longest tokens that they allow, and end.
pub fn can_write(model: &TextModel, grammar: &Grammar, text: &str) -> bool {
    let (mut matcher, mut rest, vocabulary) =
        (grammar.matcher(), text.as_bytes(), model.vocabulary());
    let end = model.card.end_tokens[0];
    loop {
        let mask = matcher.compute_mask_or_eos().unwrap();
        let fitting = mask.iter().filter(|&id| id != end && rest.starts_with(vocabulary.bytes(id)));
        let Some(token) = fitting.max_by_key(|&id| vocabulary.bytes(id).len()) else {
            return rest.is_empty() && mask.is_allowed(end);
        };
        matcher.consume_token(token).unwrap();
        rest = &rest[vocabulary.bytes(token).len()..];
    }
}

const SUMS: &str = "\u{feff}# Sums\r\nroot ::= sum \"\\n\"\r\nsum ::= term (\r\n  [-+] term # more\r\n)*\r\n\
                    term ::= my-name | [0-9]{1,3} |\r\n \"(\" sum \")\"\r\nmy-name ::= [^\\x00-`{-\\U0010FFFF]+";

#[test]
fn each_notation_allows_just_what_it_describes() {
    let schema = json!({
        "properties": {"a": {"const": format!("é {END} <|fim_prefix|>")}, "b": {"type": "integer", "maximum": 9}},
        "type": "object", "required": ["a"], "additionalProperties": false,
    });
    let fixed = r#"{"a": "é </s> <|fim_prefix|>""#;
    let (short, long, bad) =
        (format!("{fixed}}}"), format!("{fixed}, \"b\": -12}}"), format!("{fixed}, \"b\": 12}}"));
    let cases: [(Shape, &[&str], &[&str]); 7] = [
        (Shape::Schema(schema), &[&short, &long], &[&bad, "{}"]),
        (Shape::Regex(r"^ \d+/[a-z]\n$".into()), &[" 12/x\n"], &["12/x\n", " ٣/x\n"]),
        (Shape::Choice(vec!["yes".into(), "yes \"sir\"".into()]), &["yes", "yes \"sir\""], &["ye"]),
        (Shape::Grammar(SUMS.into()), &["(ab+(123-c))-4\n"], &["1234\n", "(a\n", "A\n"]),
        (
            Shape::Grammar(r#"root ::= [a-z]+ "end" | "" | . "\"" [\]^-]?"#.into()),
            &["friendend", "", "\n\"^"],
            &["end"],
        ),
        (
            Shape::Grammar("root ::= ws \"[\" root? \"]\" ws\nws ::= \" \"*".into()),
            &["[[]]", " [ [] ] "],
            &["[[]"],
        ),
        (Shape::Grammar("start: A+ \"::=\"\r\nA: /x/".into()), &["xx::="], &["::="]),
    ];
    for model in KINDS.map(|kind| model(kind, QWEN)) {
        for (shape, good, bad) in &cases {
            let grammar = compile(&model, grammar_list(None, Some(shape)).unwrap()).unwrap();
            for text in good.iter().chain(*bad) {
                assert_eq!(
                    can_write(&model, &grammar, text),
                    good.contains(text),
                    "{shape:?} {text:?}"
                );
            }
        }
    }
}

#[test]
fn a_bad_grammar_is_refused_with_its_cause() {
    let model = model(Kind::ByteLevel, QWEN);
    let written = |text: &str| Shape::Grammar(text.into());
    for (shape, cause) in [
        (written("root ::= \"a\"\nb ::= (\"c\""), "line 2 should have a closing bracket"),
        (written("root ::= other"), "not defined; it said: other"),
        (written("start ::= \"a\""), "not defined; it said: root"),
        (written(&format!("root ::= {}", "(".repeat(9999))), "levels of nesting"),
        (written(&format!("root ::= \"a\"{}", "?".repeat(9999))), "levels of nesting"),
        (written(&"x".repeat(200_000)), "exceed the limit"),
        (Shape::Regex("(?=a)b".into()), "look-around"),
        (Shape::Schema(json!({"type": "array", "uniqueItems": true})), "uniqueItems"),
        (Shape::Schema(json!({"$ref": "https://example.com/a.json"})), "example.com"),
        (Shape::Schema(json!({"type": "integer", "minimum": 3, "maximum": 2})), "minimum"),
        (Shape::Schema(json!({"const": "x".repeat(1 << 20)})), "exceed the limit"),
    ] {
        let error = grammar_list(None, Some(&shape))
            .and_then(|source| compile(&model, source))
            .unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
    let foreign = Grammar::new(grammar_list(None, Some(&written("start: /a/"))).unwrap().into(), 7);
    assert!(matches!(model.grammars.compile(foreign), Err(Error::Unavailable(_))));
}

#[test]
fn the_longest_chains_of_rules_overflow_no_stack() {
    let model = model(Kind::ByteLevel, QWEN);
    let chain = |link: fn(usize) -> String, count| (0..count).map(link).collect::<String>();
    let definitions =
        (0..20_000).map(|at| (format!("{at}"), json!({"$ref": format!("#/$defs/{}", at + 1)})));
    let definitions: serde_json::Value =
        definitions.chain([("20000".into(), json!({"const": 1}))]).collect();
    for shape in [
        Shape::Grammar(format!(
            "start: a0\n{}a9000: \"1\"",
            chain(|at| format!("a{at}:a{}\n", at + 1), 9000)
        )),
        Shape::Grammar(format!(
            "start: A0\n{}A9000: \"1\"",
            chain(|at| format!("A{at}:A{}?\n", at + 1), 9000)
        )),
        Shape::Schema(json!({"$ref": "#/$defs/0", "$defs": definitions})),
    ] {
        match compile(&model, grammar_list(None, Some(&shape)).unwrap()) {
            Ok(grammar) => assert!(can_write(&model, &grammar, "1")),
            Err(error) => assert!(matches!(error, Error::Invalid { .. }), "{error}"),
        }
    }
}
