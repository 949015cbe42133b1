use super::*;
use crate::{Block, BlockRule, Cursor, Cut, LineEnds, Output, Suggestion};

const PARTS: &[&str] =
    &["a", "b", "ab", " ", "  ", "\n", "\n  ", "é", "字", "🐦", "else", "}", "\r\n"];

/// What is shown after each push, the last entry being the whole.
fn shown(mut output: Output, pieces: &[&[u8]]) -> (Vec<String>, Option<Cut>) {
    let (mut text, mut stages) = (String::new(), Vec::new());
    let cut = pieces.iter().find_map(|piece| {
        let cut = output.push(piece, &mut text);
        stages.push(text.clone());
        cut
    });
    let cut = cut.or_else(|| output.finish(&mut text));
    stages.push(text);
    (stages, cut)
}

fn split<'a>(random: &mut fastrand::Rng, mut bytes: &'a [u8]) -> Vec<&'a [u8]> {
    let mut pieces = Vec::new();
    while !bytes.is_empty() {
        pieces.extend(bytes.split_off(..random.usize(..=bytes.len().min(6))));
    }
    pieces
}

#[test]
fn any_split_gives_the_text_before_the_first_stop() {
    let (mut random, mut stopped) = (fastrand::Rng::with_seed(3), 0);
    for _ in 0..20_000 {
        let text = random_text(&mut random, PARTS, 16);
        let stops: Vec<_> =
            (0..random.usize(..4)).map(|_| random_text(&mut random, PARTS, 3)).collect();
        // The reference rule: read one character at a time until the text ends with a stop string.
        let ends = text.char_indices().map(|(at, character)| &text[..at + character.len_utf8()]);
        let expected = ends.into_iter().find_map(|start| {
            let real = stops.iter().filter(|stop| !stop.is_empty());
            real.filter_map(|stop| start.strip_suffix(&**stop)).min_by_key(|rest| rest.len())
        });
        let output = Output::new(0, LineEnds::AsGenerated, &stops, Suggestion::default());
        let (stages, cut) = shown(output, &split(&mut random, text.as_bytes()));
        assert_eq!(stages.last().unwrap(), expected.unwrap_or(&text), "{text:?} {stops:?}");
        assert_eq!(cut.is_some(), expected.is_some());
        stopped += usize::from(cut.is_some());
    }
    assert!(stopped > 2_000);
}

#[test]
fn no_split_changes_a_suggestion() {
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..20_000 {
        let mut bytes = random_text(&mut random, PARTS, 20).into_bytes();
        if !bytes.is_empty() && random.bool() {
            bytes.remove(random.usize(..bytes.len()));
        }
        let stops = [random_text(&mut random, PARTS, 3)];
        let rule = BlockRule::AtCursor { next_indent: random.usize(..3) };
        let cursor = Cursor {
            before: ["", "  ", "  if a:"][random.usize(..3)].into(),
            after: Some(random_text(&mut random, PARTS, 4)),
            ..Cursor::default()
        };
        let block = random.bool().then(|| Block::new(rule, cursor.line(), ""));
        let suggestion = Suggestion::within(block).fitted_to(&cursor);
        let line_ends = [LineEnds::Lf, LineEnds::CrLf][random.usize(..2)];
        let output = Output::new(random.usize(..3), line_ends, &stops, suggestion);
        let (whole, split) =
            (shown(output.clone(), &[&bytes]), shown(output, &split(&mut random, &bytes)));
        assert_eq!((whole.0.last(), whole.1), (split.0.last(), split.1), "{bytes:?} {stops:?}");
    }
}

#[test]
fn text_is_held_only_while_it_is_uncertain() {
    let output = Output::new(0, LineEnds::AsGenerated, &["END".into()], Suggestion::default());
    let bird = "🐦".as_bytes();
    let (stages, _) = shown(output, &[b"aE", b"Nb", &bird[..2], &bird[2..], b"E", &bird[..3]]);
    assert_eq!(stages, ["a", "aENb", "aENb", "aENb🐦", "aENb🐦", "aENb🐦", "aENb🐦E"]);
}

#[test]
fn a_crlf_file_gets_its_own_line_ends_and_stops_in_either_form() {
    for stop in ["\n\n", "\r\n\r\n"] {
        let output = Output::new(0, LineEnds::CrLf, &[stop.into()], Suggestion::default());
        assert_eq!(shown(output, &[b"a\nb\r\nc\n\nd"]).0.last().unwrap(), "a\r\nb\r\nc");
    }
}

#[test]
fn a_marker_is_never_shown_but_can_be_a_stop_string() {
    let mut output =
        Output::new(0, LineEnds::AsGenerated, &["<|b|>".into()], Suggestion::default());
    let mut text = String::new();
    assert_eq!(output.push(b"x<", &mut text), None);
    assert_eq!(output.push_marker(b"<|a|>", &mut text), None);
    assert_eq!(output.push_marker(b"<|b|>", &mut text), Some(Cut::Stop("<|b|>".into())));
    assert_eq!(text, "x<");
}

#[test]
fn a_token_after_a_broken_character_starts_after_its_replacement() {
    let (mut output, mut text) =
        (Output::new(0, LineEnds::AsGenerated, &[], Suggestion::default()), String::new());
    let tokens: [&[u8]; 6] = [b"a", b"\xe5", b"\xad\x97", b"\xe5", b"b", b"\xff"];
    let offsets = tokens.map(|bytes| {
        let offset = output.offset_of(bytes);
        output.push(bytes, &mut text);
        offset
    });
    assert_eq!((offsets, text.as_str()), ([0, 1, 1, 2, 3, 4], "a字\u{fffd}b\u{fffd}"));
}
