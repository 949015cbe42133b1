//! What stays in a prompt, and how little of it changes, as someone edits a long file.

use std::collections::HashSet;

use super::editor::{SEED, cursor, prompt};
use super::*;
use crate::{Cursor, Snippet};

const ROOM: usize = 1500;

/// Lines of the sample in a random order, each with its own number. The first is not indented.
fn lines(count: usize) -> Vec<String> {
    let (sample, mut random) = (Vec::from_iter(SAMPLE.lines()), fastrand::Rng::with_seed(1));
    let line = |number| format!("{}  # {number}\n", sample[random.usize(..sample.len())]);
    ["import top\n".into()].into_iter().chain((1..count).map(line)).collect()
}

/// How many of each prompt's tokens after the first differ from those of the prompt before it.
fn recomputed(model: &TextModel, cursors: impl Iterator<Item = Cursor>) -> Vec<usize> {
    let prompts: Vec<_> = cursors.map(|cursor| prompt(model, &cursor, ROOM)).collect();
    assert!(prompts.iter().all(|prompt| (ROOM / 2..=ROOM).contains(&prompt.len())));
    let common =
        |pair: &[Vec<u32>]| pair[0].iter().zip(&pair[1]).take_while(|(a, b)| a == b).count();
    prompts.windows(2).map(|pair| pair[1].len() - common(pair)).collect()
}

fn count_above(most: usize, counts: &[usize]) -> usize {
    counts.iter().filter(|&&count| count > most).count()
}

#[test]
fn typing_changes_only_the_end_of_the_prompt_whatever_the_text_and_the_format() {
    let code = lines(900).concat();
    let texts = [
        ("code", code.clone()),
        ("CRLF", code.replace('\n', "\r\n")),
        ("minified", code.split_whitespace().collect::<Vec<_>>().join(";")),
        (
            "without words",
            code.chars().map(|c| char::from_u32(0x4e00 + c as u32).unwrap()).collect(),
        ),
        ("repeated lines", "    total += 1\n".repeat(2000)),
    ];
    for (name, text) in texts {
        let characters: Vec<char> = text.chars().collect();
        let middle = characters.len() / 2;
        let after: String = characters[middle + 500..].iter().collect();
        for markers in [QWEN, SEED, &[]] {
            let model = model(Kind::ByteLevel, markers);
            let at = |typed| cursor(&String::from_iter(&characters[..middle + typed]), &after);
            let counts = recomputed(&model, (0..150).step_by(3).map(at));
            assert!(count_above(100, &counts) <= 4, "{name}, {markers:?}: {counts:?}");
        }
    }
}

#[test]
fn a_cursor_that_walks_down_seldom_moves_the_start() {
    let (file, model) = (lines(900), model(Kind::ByteLevel, QWEN));
    let shown = |at: usize| {
        let cursor = cursor(&file[..at].concat(), &file[at..].concat());
        // This small tokenizer needs as much room for the lines that a real one fits in 2,048.
        show(&model, &prompt(&model, &cursor, 3 * ROOM))
    };
    let prompts: Vec<_> = (400..440).map(shown).collect();
    let moves = prompts.windows(2).filter(|pair| pair[0].lines().next() != pair[1].lines().next());
    assert!(moves.count() <= 5);
}

#[test]
fn a_whole_file_that_fits_keeps_its_top_and_a_window_that_fits_is_steadied() {
    let (file, model) = (lines(900), model(Kind::ByteLevel, QWEN));
    let start = |before: &[String]| {
        let tokens = prompt(&model, &cursor(&before.concat(), &file[800..860].concat()), 20_000);
        show(&model, &tokens).lines().next().unwrap().to_owned()
    };
    assert!((250..256).all(|end| start(&file[..end]).ends_with("import top")));
    let mut starts: Vec<_> = (400..430).map(|end| start(&file[end - 256..end])).collect();
    starts.dedup();
    assert!(starts.len() <= 3, "{starts:?}");
}

#[test]
fn a_window_of_any_number_of_characters_is_steadied() {
    let model = model(Kind::ByteLevel, QWEN);
    let [rust, prose] = [
        include_str!("../../../../tests/data/languages/words.rs").repeat(8),
        include_str!("../../../../tests/data/languages/notes.md").repeat(16),
    ];
    for text in [lines(300).concat(), rust, prose] {
        let characters: Vec<char> = text.chars().collect();
        for size in [2345, 3210] {
            let start = |end: usize| {
                let before = String::from_iter(&characters[end - size..end]);
                prompt(&model, &cursor(&before, "\n"), 20_000)[..20].to_vec()
            };
            // Each new start is a prompt that must be computed whole.
            let starts: HashSet<_> = (6000..6300).step_by(3).map(start).collect();
            assert!(starts.len() <= 6, "{size}: {} starts in 100 keystrokes", starts.len());
        }
    }
}

#[test]
fn files_of_every_language_keep_their_top() {
    let model = model(Kind::ByteLevel, QWEN);
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data/languages");
    for entry in std::fs::read_dir(folder).unwrap() {
        let text = std::fs::read_to_string(entry.unwrap().path()).unwrap().repeat(4);
        let shown = show(&model, &prompt(&model, &cursor(&text, ""), 20_000));
        assert!(shown.starts_with(&format!("«<|fim_prefix|>»{}", &text[..100])), "{text:.60}");
    }
}

#[test]
fn a_short_window_is_never_cut() {
    let (file, model) = (lines(100), model(Kind::ByteLevel, QWEN));
    for at in 10..90 {
        let (before, after) =
            (file[at - 9..at].concat(), format!("a{}b", file[at..at + 9].concat()));
        let tokens = prompt(&model, &cursor(&before, &after), 2048);
        let shown = show(&model, &tokens);
        assert!(shown.starts_with(&format!("«<|fim_prefix|>»{}", file[at - 9])), "{shown}");
        assert!(shown.contains(&after), "{shown}");
    }
}

#[test]
fn both_sides_keep_enough_of_a_long_file() {
    let (file, model) = (lines(900), model(Kind::ByteLevel, QWEN));
    let [suffix, middle] = [QWEN[1], QWEN[2]].map(|name| model.tokenizer.id(name).unwrap());
    for (room, at) in [1024, 2048].into_iter().flat_map(|room| (400..440).map(move |at| (room, at)))
    {
        let tokens = prompt(&model, &cursor(&file[..at].concat(), &file[at..].concat()), room);
        let place = |marker| tokens.iter().position(|&token| token == marker).unwrap();
        let after = place(middle) - place(suffix) - 1;
        assert!((200..=256).contains(&after), "{after}");
        assert!(tokens.len() - after >= room * 42 / 100, "{} of {room}", tokens.len());
    }
}

#[test]
fn closers_that_an_editor_adds_only_append_to_the_prompt() {
    let (file, model) = (lines(900), model(Kind::ByteLevel, QWEN));
    let (above, below) = (file[..402].concat(), format!("\n}}\n\n{}", file[402..].concat()));
    let suffix = |cursor: &Cursor| {
        let shown = show(&model, &prompt(&model, cursor, ROOM));
        shown.split(['«', '»']).nth(4).unwrap().to_owned()
    };
    let at = |line: &str| {
        let (left, right) = line.split_once('¦').unwrap();
        suffix(&cursor(&format!("{above}{left}"), &format!("{right}{below}")))
    };
    assert!(at("x¦").starts_with(&format!("\n\n{}", file[402])));
    for line in ["f(¦)", "f(a[\"¦\"])", "f({¦ })\r", "f(() => {\n  ¦\n});", "f('¦')"] {
        assert_eq!(at(line), at("x¦"), "{line:?}");
    }
    assert_eq!(at("f(a['¦']) + 1"), at("x¦ + 1"));
    assert_eq!(at("    \"\"\"Adds¦\"\"\""), at("x¦"));
    for opening in ["\"\"\"", "'''", "\"\")", "''"] {
        assert!(at(&format!("f(¦{opening}")).starts_with(opening), "{opening}");
    }
    assert!(at("f(¦\"a\")").starts_with("\"a\")") && at("{¦\n} else {").starts_with("\n} else"));

    let copilots =
        |after: &str| suffix(&Cursor { next_line_indent: Some(0), ..cursor(&above, after) });
    assert_eq!(copilots("})\n    go()\n"), copilots("go()\n"));
}

#[test]
fn copilots_path_may_come_and_go_in_a_long_file() {
    let cursor = cursor(&lines(400).concat(), "a");
    let snippets = vec![Snippet { path: None, text: "Path: src/app.py".into() }];
    let with_path = Cursor { snippets, ..cursor.clone() };
    for markers in [QWEN, SEED, &[]] {
        let model = model(Kind::ByteLevel, markers);
        assert_eq!(prompt(&model, &with_path, ROOM), prompt(&model, &cursor, ROOM));
    }
}

#[test]
fn a_short_file_keeps_its_top_at_every_length() {
    let (file, model) = (lines(100).concat(), model(Kind::ByteLevel, QWEN));
    for end in [512, 1023, 1024, 2048] {
        let tokens = prompt(&model, &cursor(&String::from_iter(file.chars().take(end)), ""), 9000);
        assert!(show(&model, &tokens).contains("import top"), "{end}");
    }
}

#[test]
fn what_a_plugin_puts_first_stays_first() {
    let file = lines(900)[300..].concat();
    for heading in [
        "# Path: src/app.py\n",
        "// language: rust\n// indentation: use 4 spaces for a tab\n",
        "#!/usr/bin/env python3\n",
        "# Path: a.py\n# Compare this snippet from b.py:\n# B = 1\n",
        "// Path: b.ts\n// const b = 1;\n// src/a.ts\n",
    ] {
        for markers in [QWEN, &[]] {
            let model = model(Kind::ByteLevel, markers);
            let tokens = prompt(&model, &cursor(&format!("{heading}{file}"), "\n"), ROOM);
            let shown = show(&model, &tokens);
            let shown = shown.split_once("«<|fim_prefix|>»").map_or(&*shown, |(_, prefix)| prefix);
            assert!(shown.starts_with(heading) && !shown.contains("# 301\n"), "{heading:?}");
        }
    }
}

#[test]
fn other_files_have_their_share_however_long_the_file_is() {
    let file = lines(900);
    let snippet = |(index, lines): (usize, &[String])| Snippet {
        path: Some(format!("other{index}.py")),
        text: lines.concat(),
    };
    let snippets: Vec<_> = file.chunks(8).take(16).enumerate().map(snippet).collect();
    for markers in [QWEN, SEED, &[]] {
        let model = model(Kind::ByteLevel, markers);
        let with_others = |before: &[String], after: &[String]| {
            let cursor = cursor(&before.concat(), &after.concat());
            prompt(&model, &Cursor { snippets: snippets.clone(), ..cursor }, ROOM)
        };
        let warm_up = with_others(&[], &[]);
        assert!((ROOM / 4..ROOM / 3 + 4).contains(&warm_up.len()), "{}", warm_up.len());
        assert!(show(&model, &warm_up).contains("# 127\n"));
        for end in [301, 330, 700] {
            // Only the markers that end the warm-up come later in a keystroke's prompt.
            let keystroke = with_others(&file[300..end], &file[end..]);
            assert!(keystroke.starts_with(&warm_up[..warm_up.len() - 3]), "{markers:?}");
        }
    }
}
