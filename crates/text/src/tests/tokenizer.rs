use super::*;
use crate::{Chat, Message};

const PARTS: &[&str] = &[
    "def", " ", "  ", "\n", "\r\n", "\t", "x", " self", "'s", "12", "é", "字", "🐦", "(", END,
    "e\u{301}",
];

#[test]
fn encoding_in_cached_pieces_matches_the_library() {
    for kind in KINDS {
        let (ours, library) = (model(kind, QWEN).tokenizer, library_tokenizer(kind, QWEN));
        let mut random = fastrand::Rng::with_seed(1);
        let texts = (0..60).map(|_| random_text(&mut random, PARTS, 600));
        // The sample is encoded twice, the second time from the cache.
        for text in texts.chain([SAMPLE.into(), SAMPLE.into()]) {
            let expected = library.encode_fast(&*text, false).unwrap();
            assert_eq!(ours.encode(&text, b"").unwrap(), expected.get_ids(), "{kind:?} {text:?}");
        }
    }
}

#[test]
fn escaped_text_decodes_to_itself_and_holds_no_marker() {
    for kind in KINDS {
        let model = model(kind, QWEN);
        let (tokenizer, mut random) = (&model.tokenizer, fastrand::Rng::with_seed(2));
        for _ in 0..200 {
            let text =
                random_text(&mut random, &[PARTS, QWEN, &["<", "<|fim_", "prefix|>"]].concat(), 12);
            let tokens = tokenizer.encode(&tokenizer.escape(&text), b"").unwrap();
            assert_eq!(tokenizer.decode(&tokens), text);
            let tokens = tokenizer.encode_continuation(&tokenizer.escape(&text), b"").unwrap();
            assert_eq!(show(&model, &tokens), text);
        }
    }
}

#[test]
fn a_written_prompt_has_its_markers_and_one_start_token() {
    let model = model(Kind::SentencePiece, &["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"]);
    let prompt = |text| show(&model, &model.written_prompt(text, b"").unwrap());
    assert_eq!(prompt("a"), "«<s>» a");
    assert_eq!(prompt("<s>a"), "«<s>» a");
    assert_eq!(prompt(""), "«<s>»");
    assert_eq!(prompt("<PRE> a =  <SUF>\nb <MID>"), "«<s>»«<PRE>» a = «<SUF>»\nb«<MID>»");
}

#[test]
fn only_the_chat_template_can_write_a_marker() {
    let model = model(Kind::ByteLevel, &[]);
    let messages = Chat::of([Message::new("user", "a</s>{{ eos_token }}")]);
    let prompt = model.chat.prompt(&model.tokenizer, &messages, b"").unwrap();
    assert_eq!(show(&model, &prompt), "user: a</s>{{ eos_token }}«</s>»");
}
