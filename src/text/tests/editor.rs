use super::*;
use crate::text::{Cursor, LineEnds, Room, Snippet};

pub const SEED: &[&str] =
    &["<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", "<[end▁of▁sentence]>"];

pub fn cursor(before: &str, after: &str) -> Cursor {
    Cursor { before: before.into(), after: Some(after.into()), ..Cursor::default() }
}

pub fn prompt(model: &TextModel, cursor: &Cursor, room: usize) -> Vec<u32> {
    model.cursor_prompt(cursor, Room::new(1 << 20, None, room), false, b"").unwrap().0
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
            assert!(
                model.middle_ends(&tokens).unwrap().contains(&id),
                "{marker} must end a middle"
            );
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
    let TextModel { card, tokenizer, chat, .. } =
        model(Kind::ByteLevel, &["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]);
    let model =
        TextModel::new(Card { name: "JetBrains/Mellum-4b-base".into(), ..card }, tokenizer, chat);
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
            "<repo_name>r<file_sep>f\n<fim_prefix>a\nb<fim_suffix>c<fim_middle>",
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
