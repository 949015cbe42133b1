use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use wingbeat_core::fair_pool::Pace;
use wingbeat_core::{Error, Grammar, Interrupt};

use super::{END, KINDS, Kind, QWEN, model};
use crate::grammar::grammar_list;
use crate::{Halt, Shape, TextModel, Turn};

pub fn compile(model: &TextModel, source: String) -> Result<Grammar, Error> {
    let grammar = Grammar::new(source.into(), 0);
    match model.grammars.compile(&grammar, b"", &mut Turn::new(Pace::Slow, &|| true)) {
        Ok(grammar) => Ok(grammar),
        Err(Halt::Failed(error)) => Err(error),
        Err(halt) => panic!("{halt:?}"),
    }
}

fn compile_shape(model: &TextModel, shape: &Shape) -> Result<Grammar, Error> {
    compile(model, grammar_list(None, Some(shape))?)
}

/// Whether the masks allow `text` followed by an end token. It takes the longest allowed token each
/// time.
pub fn can_write(model: &TextModel, grammar: &Grammar, text: &str) -> bool {
    let (mut matcher, mut rest, vocabulary) =
        (grammar.matcher().unwrap(), text.as_bytes(), model.vocabulary());
    let end = model.card.end_tokens[0];
    loop {
        let mask = matcher.mask(&Interrupt::default()).unwrap();
        let fitting = mask.iter().filter(|&id| id != end && rest.starts_with(vocabulary.bytes(id)));
        let Some(token) = fitting.max_by_key(|&id| vocabulary.bytes(id).len()) else {
            return rest.is_empty() && mask.is_allowed(end);
        };
        matcher.push(token);
        rest = &rest[vocabulary.bytes(token).len()..];
    }
}

fn written(text: &str) -> Shape {
    Shape::Grammar(text.into())
}

/// An object with `count` members.
pub fn numbered(count: usize, member: impl Fn(usize) -> (String, Value)) -> Value {
    (0..count).map(member).collect()
}

fn patterns(count: usize) -> Shape {
    let patterns = numbered(count, |at| (format!("^a{at}_.*x$"), json!({})));
    Shape::Schema(json!({"type": "object", "patternProperties": patterns}))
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
    let optional = numbered(1500, |at| (format!("p{at}"), json!({"type": "null"})));
    let part = |at: usize| json!({"type": "object", "$ref": format!("#/$defs/{}", at + 1)});
    let doubling = numbered(41, |at| {
        (
            at.to_string(),
            if at < 40 { json!({"properties": {"a": part(at), "b": part(at)}}) } else { json!({}) },
        )
    });
    let wide = json!({"properties": numbered(3000, |at| (format!("p{at}"), json!({}))), "anyOf": vec![json!({"type": "object"}); 3000]});
    for (shape, cause) in [
        (written("root ::= \"a\"\nb ::= (\"c\""), "line 2 should have a closing bracket"),
        (written("root ::= other"), "not defined; it said: other"),
        (written("start ::= \"a\""), "not defined; it said: root"),
        (written(&format!("root ::= {}", "(".repeat(9999))), "levels of nesting"),
        (written(&format!("root ::= \"a\"{}", "?".repeat(9999))), "levels of nesting"),
        (written(&"x".repeat(200_000)), "exceed the limit"),
        (written("root ::= \"a\" | b\nb ::= \"b\" b"), "can never end; it said: b"),
        (written("start: a\na: b"), "line 2; it said: unknown name"),
        (written("start: a{9000}\na: /a{9000}/"), "no choice for more than"),
        (written("start: a::0x0\na::_ : a::incr(_) \"x\" | \"y\""), "too many ways"),
        (written(&format!("start: {}\na: \"x\"?", "a ".repeat(60_000))), "too many ways"),
        (written(&format!("start: {}\na: \"x\"", "a{9,2000000000} ".repeat(5000))), "too complex"),
        (Shape::Regex("(?=a)b".into()), "look-around"),
        (Shape::Regex(r"\pL".repeat(40_000)), "too complex"),
        (patterns(150), "too complex"),
        (patterns(8000), "too complex"),
        (Shape::Schema(json!({"$ref": "#/$defs/0", "$defs": doubling})), "too complex"),
        (Shape::Schema(wide), "too complex"),
        (Shape::Schema(json!({"$ref": "#"})), "allows no next token"),
        (Shape::Schema(json!({"oneOf": [{"type": "string"}, {"maxLength": 3}]})), "use anyOf"),
        (
            Shape::Schema(json!({"type": "string", "pattern": "^abc$", "maxLength": 2})),
            "no value satisfies",
        ),
        (Shape::Schema(json!({"type": "array", "uniqueItems": true})), "uniqueItems"),
        (Shape::Schema(json!({"$ref": "https://example.com/a.json"})), "example.com"),
        (Shape::Schema(json!({"type": "integer", "minimum": 3, "maximum": 2})), "minimum"),
        (Shape::Schema(json!({"const": "x".repeat(2 << 20)})), "exceed the limit"),
    ] {
        let error = compile_shape(&model, &shape).unwrap_err().to_string();
        assert!(error.contains(cause), "{cause}: {error}");
        let internals =
            ["verbose", "fuel", "%json", "x-guidance", "lexer", "Regex", "coerce", "\n"];
        assert!(!internals.iter().any(|word| error.contains(word)), "{error}");
    }
    let object = json!({"type": "object", "properties": optional, "additionalProperties": false});
    let mut matcher =
        compile_shape(&model, &Shape::Schema(object)).and_then(|grammar| grammar.matcher());
    let failure = matcher.as_mut().map_err(|error| error.clone()).and_then(|matcher| {
        matcher.push(model.vocabulary().starting_with(b"{")[0]);
        matcher.mask(&Interrupt::default())
    });
    assert!(failure.unwrap_err().to_string().contains("fewer optional properties"));
    let foreign = Grammar::new(grammar_list(None, Some(&written("start: /a/"))).unwrap().into(), 7);
    let refusal = model.grammars.compile(&foreign, b"", &mut Turn::new(Pace::Slow, &|| true));
    assert!(matches!(refusal, Err(Halt::Failed(Error::Unavailable(_)))));
}

#[test]
fn a_grammar_is_compiled_once_for_each_salt_and_a_slow_one_waits_for_its_own_threads() {
    let model = model(Kind::ByteLevel, QWEN);
    let grammar = Grammar::new(grammar_list(None, Some(&patterns(30))).unwrap().into(), 0);
    let compile = |salt: &str, pace| {
        let compiled =
            model.grammars.compile(&grammar, salt.as_bytes(), &mut Turn::new(pace, &|| true));
        compiled.map(|grammar| grammar.compiled().unwrap().clone())
    };
    assert!(matches!(compile("", Pace::Quick), Err(Halt::Requeue(Pace::Slow))));
    let first = compile("", Pace::Slow).unwrap();
    assert!(Arc::ptr_eq(&first, &compile("", Pace::Quick).unwrap()));
    assert!(!Arc::ptr_eq(&first, &compile("other", Pace::Slow).unwrap()));
}

#[test]
fn a_compilation_whose_client_hangs_up_gives_no_verdict() {
    let model = model(Kind::ByteLevel, QWEN);
    let source = grammar_list(None, Some(&patterns(80))).unwrap();
    let halt = model.grammars.refusal(&source, b"", &mut Turn::new(Pace::Slow, &|| false));
    assert!(matches!(halt, Err(Halt::Failed(Error::Unavailable(_)))), "{halt:?}");
    compile(&model, source).unwrap();
}

#[test]
fn a_mask_that_would_never_end_stops_when_its_client_hangs_up() {
    let (model, started) = (model(Kind::ByteLevel, QWEN), Instant::now());
    let endless = written("start: \"x\" a::0x0\na::_ : a::incr(_) \"x\" | \"y\"");
    let source = grammar_list(None, Some(&endless)).unwrap();
    let is_wanted = || started.elapsed() < Duration::from_millis(500);
    let halt = model.grammars.refusal(&source, b"", &mut Turn::new(Pace::Slow, &is_wanted));
    assert!(
        matches!(&halt, Err(Halt::Failed(Error::Unavailable(why))) if why.contains("cancelled"))
    );
}

#[test]
fn masks_do_not_depend_on_cached_tables() {
    let (model, interrupt) = (model(Kind::ByteLevel, QWEN), Interrupt::default());
    let record = json!({"type": "array", "minItems": 99, "items": {"properties": {"name": {"maxLength": 9}}}});
    let mut random = fastrand::Rng::with_seed(1);
    for shape in
        [Shape::Regex("(?s:.*)[aeiou](?s:.){20}!!".into()), Shape::Schema(record), written(SUMS)]
    {
        let grammar = compile_shape(&model, &shape).unwrap();
        let [mut warm, mut cold] = [(); 2].map(|()| grammar.matcher().unwrap());
        for _ in 0..100 {
            let mask = warm.mask(&interrupt).unwrap();
            cold.drop_tables();
            assert_eq!(mask.as_slice(), cold.mask(&interrupt).unwrap().as_slice());
            let [draft_token, token] =
                [(); 2].map(|()| random.choice(Vec::from_iter(mask.iter())).unwrap());
            warm.look_ahead().unwrap().mask_after(draft_token, &interrupt);
            warm.push(token);
            cold.push(token);
        }
    }
}

#[test]
fn schemas_from_pydantic_and_zod_are_enforced() {
    let model = model(Kind::ByteLevel, QWEN);
    let string =
        |format: &str| json!({"type": "string", "format": format, "writeOnly": true, "title": "A"});
    let map = |names: Value| json!({"type": "object", "propertyNames": names, "additionalProperties": {"type": "integer"}});
    let pet = |kind: &str| json!({"type": "object", "properties": {"kind": {"const": kind, "default": kind}}});
    let pets = json!({
        "$defs": {"Cat": pet("cat"), "Dog": pet("dog")},
        "discriminator": {"propertyName": "kind"},
        "oneOf": [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}],
    });
    let email = json!({"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z.]+$"});
    let looking_ahead = |format: &str, pattern: &str| json!({"type": "string", "format": format, "pattern": pattern});
    let duration =
        looking_ahead("duration", r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?)$");
    let hostname = looking_ahead("hostname", r"^(?=.{1,253}\.?$)[a-zA-Z0-9][-.a-zA-Z0-9]*$");
    let long_name = format!(r#""{}a""#, "a.".repeat(127));
    let uuid = |version: u8| format!(r#""123e4567-e89b-{version}2d3-a456-426614174000""#);
    let described = ["path", "binary", "password", "ipvanyaddress", "regex"]
        .map(|format| (string(format), r#""a""#, "1"));
    for (schema, good, bad) in described.into_iter().chain([
        (string("uuid4"), &*uuid(4), &*uuid(1)),
        (email, r#""a.b@c.de""#, r#""a..b@c.de""#),
        (map(json!({"type": "string"})), r#"{"a": 1}"#, r#"{"a": "b"}"#),
        (map(json!({"enum": ["a", "b"]})), r#"{"b": 1}"#, r#"{"c": 1}"#),
        (map(json!({"type": "string", "pattern": "^a"})), r#"{"ab": 1}"#, r#"{"b": 1}"#),
        (map(json!({"type": "string", "minLength": 1})), r#"{"a": 1}"#, r#"{"": 1}"#),
        (map(json!({"maxLength": 2})), r#"{"ab": 1}"#, r#"{"abc": 1}"#),
        (duration, r#""P2D""#, r#""P""#),
        (hostname, r#""a.example""#, &*long_name),
        (json!({"anyOf": [{"not": {}}, {"type": "string"}]}), r#""a""#, "1"),
        (json!({"type": "integer", "minimum": 1, "nullable": true}), "null", "0"),
        (pets, r#"{"kind": "dog"}"#, "{}"),
        (
            json!({"type": "array", "uniqueItems": false, "deprecated": true, "maxContains": 0}),
            "[1, 1]",
            "1",
        ),
        (
            json!({"properties": {"format": {"const": {"title": 1}}}, "required": ["format"]}),
            r#"{"format": {"title": 1}}"#,
            r#"{"format": {}}"#,
        ),
    ]) {
        let grammar = compile_shape(&model, &Shape::Schema(schema.clone())).unwrap();
        assert!(can_write(&model, &grammar, good) && !can_write(&model, &grammar, bad), "{schema}");
    }
}

/// The lengths of the prefixes of `text` that a symbol of a random grammar matches.
fn matched(rules: &[Vec<Vec<usize>>], symbol: usize, text: &str) -> Vec<usize> {
    let run = |letters: &str| text.len() - text.trim_start_matches(|c| letters.contains(c)).len();
    match symbol {
        0..=2 => {
            Vec::from_iter(text.starts_with(["a", "b", "ab"][symbol]).then_some(1 + symbol / 2))
        }
        3 => (0..=run("a")).collect(),
        4 => (1..=run("ab")).collect(),
        5 => (0..=run("b").min(1)).collect(),
        6 => Vec::from_iter(text.starts_with('c').then_some(1)),
        _ => {
            let after = |ends: Vec<usize>, &symbol: &usize| {
                let further = |end: usize| {
                    matched(rules, symbol, &text[end..]).into_iter().map(move |more| end + more)
                };
                ends.into_iter().flat_map(further).collect()
            };
            rules[symbol - 7].iter().flat_map(|option| option.iter().fold(vec![0], after)).collect()
        }
    }
}

#[test]
fn a_gbnf_grammar_allows_just_its_language() {
    let model = model(Kind::ByteLevel, QWEN);
    let sums = written(
        "root ::= sum \"\\n\"\nsum ::= item (\"+\" item)*\nitem ::= [0-9]+ [ \\n]* | \"(\" sum \")\"",
    );
    assert!(can_write(&model, &compile_shape(&model, &sums).unwrap(), "5+(6 )+7\n"));
    let names =
        [r#""a""#, r#""b""#, r#""ab""#, r#""a"*"#, "[ab]+", r#""b"?"#, r#""c""#, "root", "other"];
    let (mut random, mut with_terminals) = (fastrand::Rng::with_seed(2), 0);
    let texts: Vec<String> = (0..=4)
        .flat_map(|length| {
            (0..3usize.pow(length)).map(move |n| {
                (0..length).map(|at| ['a', 'b', 'c'][n / 3usize.pow(at) % 3]).collect()
            })
        })
        .collect();
    for _ in 0..60 {
        // Rules are not left-recursive, and each has an alternative that ends.
        let mut rule = || {
            let ending = vec![random.usize(..7), random.usize(..7)];
            vec![
                ending,
                vec![[0, 2, 4, 6][random.usize(..4)], random.usize(7..9), random.usize(..7)],
            ]
        };
        let rules = [rule(), rule()];
        let spell = |option: &Vec<usize>| {
            Vec::from_iter(option.iter().map(|&symbol| names[symbol])).join(" ")
        };
        let [root, other] =
            rules.each_ref().map(|rule| Vec::from_iter(rule.iter().map(spell)).join(" | "));
        let shape = written(&format!("root ::= {root}\nother ::= {other}"));
        let grammar = compile_shape(&model, &shape).unwrap();
        with_terminals += usize::from(grammar.source.contains("PART"));
        for text in &texts {
            let is_allowed = matched(&rules, 7, text).contains(&text.len());
            assert_eq!(can_write(&model, &grammar, text), is_allowed, "{shape:?} {text}");
        }
    }
    assert!((3..57).contains(&with_terminals), "{with_terminals}");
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
        Shape::Grammar(format!(
            "start: a0\n{}a1500: \"1\"",
            chain(|at| format!("a{at}:{}a{}{}\n", "(".repeat(27), at + 1, ")".repeat(27)), 1500)
        )),
        Shape::Schema(json!({"$ref": "#/$defs/0", "$defs": definitions})),
        Shape::Schema(json!({"$ref": "#/$defs/19510", "$defs": definitions})),
    ] {
        match compile(&model, grammar_list(None, Some(&shape)).unwrap()) {
            Ok(grammar) => assert!(can_write(&model, &grammar, "1")),
            Err(error) => assert!(matches!(error, Error::Invalid { .. }), "{error}"),
        }
    }
}
