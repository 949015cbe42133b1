use super::*;
use crate::{BegunLines, Cursor, LineEnds, Room, Snippet, Style};

pub const SEED: &[&str] =
    &["<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", "<[end▁of▁sentence]>"];

pub fn cursor(before: &str, after: &str) -> Cursor {
    Cursor { before: before.into(), after: Some(after.into()), ..Cursor::default() }
}

pub fn prompt(model: &TextModel, cursor: &Cursor, room: usize) -> Vec<u32> {
    let style =
        Style { is_healed: false, omits_closers: true, begun_lines: Some(BegunLines::Middle) };
    model.cursor_prompt(cursor, Room::new(1 << 20, None, room), style, b"").unwrap().0
}

#[test]
fn each_family_gets_its_own_format() {
    use Kind::{ByteLevel, SentencePiece};
    let formats: [(Kind, &[&str], &str); 8] = [
        (ByteLevel, QWEN, "«<|fim_prefix|>»a\n«<|fim_suffix|>»c«<|fim_middle|>»b"),
        (
            ByteLevel,
            &["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<file_sep>"],
            "«<fim_prefix>»a\n«<fim_suffix>»c«<fim_middle>»b",
        ),
        (
            ByteLevel,
            &["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", "<|EOT|>"],
            "«<｜fim▁begin｜>»a\n«<｜fim▁hole｜>»c«<｜fim▁end｜>»b",
        ),
        (
            SentencePiece,
            &["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"],
            "«<s>»«<PRE>» a\n«<SUF>»c«<MID>»b",
        ),
        (SentencePiece, &["[PREFIX]", "[SUFFIX]", "[MIDDLE]"], "«<s>»«[SUFFIX]»c«[PREFIX]» a\nb"),
        (
            SentencePiece,
            &["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_separator|>"],
            "«<s>»«<|fim_prefix|>» a\n«<|fim_suffix|>»c«<|fim_middle|>»b",
        ),
        (ByteLevel, SEED, "«<[fim-suffix]>»c«<[fim-prefix]>»a\n«<[fim-middle]>»b"),
        (ByteLevel, &[], "a\nb"),
    ];
    for (kind, markers, expected) in formats {
        let model = model(kind, markers);
        let tokens = prompt(&model, &cursor("a\nb", "c"), 1000);
        assert_eq!(show(&model, &tokens), expected);
        for marker in markers {
            let id = model.tokenizer.id(marker).unwrap();
            assert!(model.asks_for_middle(&tokens));
            assert!(model.middle_ends().contains(&id), "{marker} must end a middle");
        }
    }
}

#[test]
fn markers_outside_the_models_vocabulary_are_not_used() {
    let TextModel { card, tokenizer, chat, .. } = model(Kind::ByteLevel, QWEN);
    let card = Card { vocab_size: card.vocab_size - QWEN.len(), ..card };
    let model = TextModel::new(card, tokenizer, chat);
    assert_eq!(show(&model, &prompt(&model, &cursor("a", "b"), 1000)), "a");
}

#[test]
fn mellum_has_starcoders_markers_with_the_suffix_first() {
    let model = named("model", "mellum", &["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]);
    let before = "<filename>x\n<fim_suffix>c<fim_prefix>a\nb<fim_middle>".into();
    let written = model.read_cursor(Cursor { before, ..Cursor::default() });
    let expected = "«<fim_suffix>»c«<fim_prefix>»a\n«<fim_middle>»b";
    assert_eq!(show(&model, &prompt(&model, &cursor("a\nb", "c"), 1000)), expected);
    assert_eq!(show(&model, &prompt(&model, &written, 1000)), format!("<filename>x\n{expected}"));
}

#[test]
fn a_prompt_in_any_models_format_is_laid_out_again_in_this_ones() {
    for markers in [QWEN, SEED, &[]] {
        let model = model(Kind::ByteLevel, markers);
        let read =
            |text: &str| model.read_cursor(Cursor { before: text.into(), ..Cursor::default() });
        for written in [
            "<|fim_prefix|>a\nb<|fim_suffix|>c<|fim_middle|>",
            "<fim_prefix>a\nb<fim_suffix>c<fim_middle>",
            "<[fim-prefix]>a\nb<[fim-suffix]>c<[fim-middle]>",
            "<[fim-suffix]>c<[fim-prefix]>a\nb<[fim-middle]>",
            "<｜fim▁begin｜>a\nb<｜fim▁hole｜>c<｜fim▁end｜>",
            "<PRE> a\nb <SUF>c <MID>",
            "[SUFFIX]c[PREFIX]a\nb",
        ] {
            let expected = prompt(&model, &cursor("a\nb", "c"), 1000);
            assert_eq!(prompt(&model, &read(written), 1000), expected, "{written:?}");
        }
        for file in [
            "a = '<fim_prefix>{}<fim_suffix>{}<fim_middle>",
            "<fim_prefix>, <fim_suffix> and <fim_middle> are markers",
            "usage: rename [SUFFIX] [PREFIX]",
        ] {
            assert_eq!(read(file).before, file);
        }
    }
}

#[test]
fn markers_in_a_file_stay_text_unless_the_client_laid_out_the_prompt() {
    let model = model(Kind::ByteLevel, QWEN);
    let shown = |cursor| show(&model, &prompt(&model, &cursor, 1000));
    assert_eq!(
        shown(cursor("</s>\n<|fim_suffix|>", "<|fim_middle|>")),
        "«<|fim_prefix|>»</s>\n«<|fim_suffix|>»<|fim_middle|>«<|fim_middle|>»<|fim_suffix|>"
    );
    assert_eq!(shown(Cursor { before: "a</s>".into(), ..Cursor::default() }), "a«</s>»");
}

#[test]
fn a_bom_and_crlf_change_only_the_line_ends() {
    let model = model(Kind::ByteLevel, QWEN);
    let (lf, crlf) = (cursor("a\nb\n", "\nc\n"), cursor("\u{feff}a\r\nb\r\n", "\r\nc\r\n"));
    assert_eq!(prompt(&model, &crlf, 100), prompt(&model, &lf, 100));
    assert_eq!((lf.line_ends(), crlf.line_ends()), (LineEnds::Lf, LineEnds::CrLf));
    assert_eq!(cursor("a", "b\r\n").line_ends(), LineEnds::CrLf);
}

#[test]
fn other_files_go_in_front() {
    let snippets = vec![Snippet { path: Some("k.py".into()), text: "K = 1\n".into() }];
    let cursor = Cursor { snippets, ..cursor("a", "") };
    let shown = |markers| {
        let model = model(Kind::ByteLevel, markers);
        show(&model, &prompt(&model, &cursor, 1000))
    };
    assert_eq!(shown(&[]), "K = 1\n\na");
    assert_eq!(
        shown(QWEN),
        "«<|repo_name|>»project\n«<|file_sep|>»k.py\nK = 1\n«<|file_sep|>»current\n\
         «<|fim_prefix|>»«<|fim_suffix|>»«<|fim_middle|>»a"
    );
}

const STARCODER: &[&str] =
    &["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<repo_name>", "<file_sep>", "<filename>"];

fn named(name: &str, model_type: &str, markers: &[&str]) -> TextModel {
    let TextModel { card, tokenizer, chat, .. } = model(Kind::ByteLevel, markers);
    TextModel::new(
        Card { name: name.into(), model_type: model_type.into(), ..card },
        tokenizer,
        chat,
    )
}

#[test]
fn each_family_gets_files_and_paths_as_in_its_training_from_any_client() {
    let snippet =
        |path: Option<&str>, text: &str| Snippet { path: path.map(Into::into), text: text.into() };
    let with = |snippets| Cursor { snippets, ..cursor("a", "c") };
    let written = |text: &str| Cursor { before: text.into(), ..Cursor::default() };
    let clients = [
        Cursor {
            path: Some("m.py".into()),
            ..with(vec![snippet(Some("j.py"), "J\n"), snippet(Some("k.py"), "K\n")])
        },
        with(vec![
            snippet(None, "Path: m.py"),
            snippet(
                None,
                "Compare this snippet from j.py:\nJ\nCompare these snippets from k.py:\nK\n",
            ),
        ]),
    ];
    let qwens = written(
        "<|repo_name|>r\n<|file_sep|>j.py\nJ\n<|file_sep|>k.py\nK\n<|file_sep|>m.py\n\
         <|fim_prefix|>a<|fim_suffix|>c<|fim_middle|>",
    );
    for (model, expected) in [
        (
            named("Qwen2.5-Coder", "qwen2", QWEN),
            "«<|repo_name|>»project\n«<|file_sep|>»j.py\nJ\n«<|file_sep|>»k.py\nK\n\
             «<|file_sep|>»m.py\n«<|fim_prefix|>»«<|fim_suffix|>»c«<|fim_middle|>»a",
        ),
        (
            named("starcoder2-3b", "starcoder2", STARCODER),
            "«<repo_name>»project«<file_sep>»j.py\nJ\n«<file_sep>»k.py\nK\n\
             «<file_sep>»«<fim_prefix>»m.py\n«<fim_suffix>»c«<fim_middle>»a",
        ),
        (
            named("Mellum-4b-base", "llama", STARCODER),
            "«<filename>»j.py\nJ\n«<filename>»k.py\nK\n«<filename>»m.py\n\
             «<fim_suffix>»c«<fim_prefix>»«<fim_middle>»a",
        ),
    ] {
        let relaid = model.read_cursor(qwens.clone());
        for cursor in
            clients.iter().chain([&relaid].into_iter().filter(|it| it.preamble.is_empty()))
        {
            assert_eq!(show(&model, &prompt(&model, cursor, 1000)), expected);
        }
        assert_eq!(relaid.preamble.is_empty(), !expected.contains("<|"));
    }
}

#[test]
fn a_path_in_a_heading_names_the_current_file() {
    let model = named("Mellum", "llama", STARCODER);
    for heading in ["# Path: src/m.py\n", "// Path: k.py\n// K\n// src/m.py\n"] {
        let shown = show(&model, &prompt(&model, &cursor(&format!("{heading}a"), ""), 1000));
        assert!(shown.starts_with("«<filename>»src/m.py\n«<fim_suffix>»"), "{shown}");
    }
}

#[test]
fn markers_in_other_files_and_their_paths_stay_text() {
    let model = model(Kind::ByteLevel, QWEN);
    for path in [None, Some(END.to_owned())] {
        for after in [None, Some(String::new())] {
            let snippets = [format!("Path: {END}"), format!("a{END}b")];
            let snippets = snippets.map(|text| Snippet { path: path.clone(), text }).into();
            let cursor = Cursor { before: "c".into(), after, snippets, ..Cursor::default() };
            let shown = show(&model, &prompt(&model, &cursor, 1000));
            assert!(shown.contains("a</s>b") && !shown.contains("«</s>»"), "{shown}");
        }
    }
}

#[test]
fn a_qwen_that_is_not_a_coder_gets_a_warning() {
    let warns = |name, model_type| named(name, model_type, QWEN).fim_warning().is_some();
    assert!(warns("Qwen/Qwen3-4B", "qwen3") && warns("my-model", "qwen3_moe"));
    assert!(
        !warns("Qwen/Qwen3-Coder-30B-A3B-Instruct", "qwen3_moe") && !warns("codegemma", "gemma")
    );
}

#[test]
fn mellum_is_known_by_its_config_and_not_by_its_name() {
    assert_eq!(named("model", "llama", STARCODER).fim_family(), Some("Mellum"));
    assert_eq!(named("not-mellum", "starcoder2", STARCODER).fim_family(), Some("StarCoder"));
    let TextModel { card, tokenizer, chat, .. } = named("granite", "llama", STARCODER);
    let granite = TextModel::new(Card { has_mlp_bias: true, ..card }, tokenizer, chat);
    assert_eq!(granite.fim_family(), Some("StarCoder"));
}

#[test]
fn models_that_only_have_the_markers_rank_behind_those_trained_on_them() {
    let mistrals = &["[PREFIX]", "[SUFFIX]", "[MIDDLE]"];
    let trained = [
        named("Codestral-22B", "mistral", mistrals),
        named("Qwen3-Coder", "qwen3_moe", QWEN),
        named("model", "starcoder2", STARCODER),
    ];
    assert!(trained.iter().all(|model| model.fim_rank() == 0 && model.fim_warning().is_none()));
    let renamed_coder = TextModel { is_tuned_for_chat: false, ..named("model", "qwen2", QWEN) };
    let devstral = named("Devstral-Small", "mistral", mistrals);
    assert!(devstral.fim_warning().unwrap().contains("serve Codestral"));
    for chat in [devstral, named("Qwen3-4B", "qwen3", QWEN), named("Qwen3.5", "qwen3_5", QWEN)] {
        assert!(renamed_coder.fim_rank() < chat.fim_rank(), "{}", chat.card.name);
        assert!(chat.fim_rank() < named("plain", "llama", &[]).fim_rank());
    }
}

#[test]
fn begun_lines_can_stay_in_the_prefix_but_for_what_is_healed() {
    let model = model(Kind::ByteLevel, QWEN);
    let laid_out = |is_healed| {
        let style = Style { is_healed, begun_lines: Some(BegunLines::Prefix), ..Style::default() };
        let room = Room::new(4096, None, 1000);
        let (tokens, healing) =
            model.cursor_prompt(&cursor("a\nb; retu", "c"), room, style, b"").unwrap();
        (show(&model, &tokens), healing.removed)
    };
    let shown = |prefix| format!("«<|fim_prefix|>»{prefix}«<|fim_suffix|>»c«<|fim_middle|>»");
    assert_eq!(laid_out(false), (shown("a\nb; retu"), Vec::new()));
    assert_eq!(laid_out(true), (shown("a\nb;"), b" retu".to_vec()));
}

#[test]
fn begun_lines_stay_in_the_prefix_without_healing_or_with_the_suffix_first() {
    for (markers, is_healed, end) in [
        (QWEN, true, "«<|fim_middle|>»b;"),
        (QWEN, false, "b; retu«<|fim_suffix|>»c«<|fim_middle|>»"),
        (SEED, true, "b;«<[fim-middle]>»"),
    ] {
        let (model, style) =
            (model(Kind::ByteLevel, markers), Style { is_healed, ..Style::default() });
        let laid_out =
            model.cursor_prompt(&cursor("a\nb; retu", "c"), Room::new(4096, None, 999), style, b"");
        assert!(show(&model, &laid_out.unwrap().0).ends_with(end), "{end}");
    }
}

#[test]
fn a_prompt_always_fits_and_ends_at_the_cursor() {
    let mut random = fastrand::Rng::with_seed(6);
    let parts = ["self", " ", "\n", "🐦", "x", "(", &"y".repeat(300)];
    for (kind, markers) in KINDS.into_iter().flat_map(|kind| [(kind, QWEN), (kind, &[])]) {
        let model = model(kind, markers);
        for _ in 0..100 {
            let room = random.usize(16..400);
            let mut text = || {
                let most = 1 << random.usize(..8);
                random_text(&mut random, &parts, most)
            };
            let snippets = vec![Snippet { path: Some("a".into()), text: text() }];
            let cursor = Cursor { snippets, ..cursor(&(text() + "="), &text()) };
            let tokens = prompt(&model, &cursor, room);
            assert!(tokens.len() <= room, "{} tokens in {room}", tokens.len());
            assert!(show(&model, &tokens).ends_with('='));
        }
    }
}

#[test]
fn a_client_s_own_markers_survive_trimming() {
    let model = model(Kind::ByteLevel, QWEN);
    let long = SAMPLE.repeat(3);
    let before = format!("<|fim_prefix|>{long}ab<|fim_suffix|>cd{long}<|fim_middle|>");
    let tokens = prompt(&model, &model.read_cursor(Cursor { before, ..Cursor::default() }), 200);
    let shown = show(&model, &tokens);
    assert!(tokens.len() <= 200 && shown.starts_with("«<|fim_prefix|>»"), "{shown}");
    assert!(shown.contains("«<|fim_suffix|>»cd") && shown.ends_with("ab"), "{shown}");
}
