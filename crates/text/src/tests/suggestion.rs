use super::editor::cursor;
use super::random_text;
use crate::{Cursor, Cut, Suggestion};

/// The text that is shown, and how many characters had been generated when it ended early.
fn fit(cursor: &Cursor, generated: &str) -> (String, Option<usize>) {
    let (mut suggestion, mut shown) = (Suggestion::default().fitted_to(cursor), String::new());
    let pieces = generated.chars().map(|character| (character.to_string(), false));
    for (count, (piece, is_last)) in (1..).zip(pieces.chain([(String::new(), true)])) {
        let (text, cut) = suggestion.push(&piece, is_last);
        shown += &text;
        if cut == Some(Cut::Unfit) {
            return (shown, Some(count));
        }
    }
    (shown, None)
}

/// `file` has a `¦` at its cursor, and `generated` has one where it should be cut, if it should.
#[track_caller]
fn check(file: &str, generated: &str) {
    let (before, after) = file.split_once('¦').unwrap();
    let (shown, ended) = fit(&cursor(before, after), &generated.replace('¦', ""));
    assert_eq!(shown, generated.split('¦').next().unwrap());
    assert_eq!(ended.is_some(), generated.contains('¦'));
}

#[test]
fn a_closer_that_the_line_has_is_not_written_again() {
    check("print(len(plu¦))", "ms¦))\nprint(1)");
    check("print(le¦)", "n(plums)¦)");
    check("print(len(plu¦)", "ms)¦)");
    check("rows[¦]\r\n", "index[0]¦] = 1");
    check("if (¦) {", "a && (b || c)¦) {\n  go();");
    check("    first,\n    se¦)", "cond¦)");
    check("call(¦)", "\n  a,\n  b\n¦)");
    check("print(\"hel¦\")", "lo¦\")");
    check("print(f'¦')", "it\\'s {x}¦')");
    check("print(\"hel¦)", "lo\"¦)");
    check("print(rows[¦]", "0¦])");
    check("print(\"hel¦\"", "lo¦\")");
    check("source \"$(¦)/lib.sh\"", "dirname \"$0\"¦)/lib.sh\"");
    check("\"\"\"¦\"\"\"", "The \"best\" one.\n¦\"\"\"\n");
}

#[test]
fn a_closer_that_the_suggestion_needs_stays() {
    check("print(¦)", "len(plums)");
    check("print(len(plu¦)", "ms)");
    check("print(len(plu¦\n", "ms))");
    check("print(¦)", "\":)\", ')'¦)");
    check("f(¦, \"a\")", "\"b\"");
    check("cd \"¦\"", "$(dirname \"$0\")/..");
    check("`${¦}`", "xs.map(x => `<li>${x}`)");
    check("puts \"¦\"", "Hi #{h[\"name\"]}");
    check("f\"{d[¦]}\"", "\"key\"");
    check("<div>¦</div>", "\n  <div>a</div>\n  <div>b</div>\n¦</div>\n");
    check("let v: Vec<¦>", "Option<u8>");
    check("fn get<'a>(¦)", "text: &'a str¦) -> &'a str");
    check("# don't (¦)", "it's so¦) now");
}

#[test]
fn a_closer_that_the_next_line_has_is_not_written_again() {
    check("(defun twice (x)\n  ¦\n  )\n", "(* 2 x)¦)\n");
    check("const o = {\n  a: ¦\n};", "1¦ };");
    check("const o = [{\r\n  a: ¦\r\n}];", "1 }, { b: 2¦ }];");
    check("foo(\n  bar(a,\n      ¦\n)", "b),");
    check("switch x {\ncase 1:\n\tif a {\n\t\t¦\n}", "b()\n\t}¦\n}\n");
}

#[test]
fn an_apostrophe_is_a_quote_only_if_it_is_closed() {
    check("(global-set-key [f7] ¦)", "'next-error¦)\n");
    check("(list ¦)", "(f 'a) '(b) #'c¦)");
    check("fn f(¦)", "a: impl Fn() + 'static, c: char = ')'¦) {");
    check("VALUES ('¦');", "O''Brien¦');");
    check("name: '¦'", "it''s¦'\n");
}

#[test]
fn the_rest_of_the_line_is_not_written_again() {
    check("total = add(¦, 2)", "1¦, 2)");
    check("total = add(¦, 2)", "1, 3¦)");
    check("let a = ¦;", "f(|| { b; })¦;\nlet c = 1;");
    check("for x in ¦:", "xs[1:]¦:\n    pass");
    check("x = ¦ + 1  ", "y + 10 + z¦ + 1");
    check("    ¦return x\n", "x += 1\n    ¦return x\n");
    check("x = tr¦e", "eble + u");
}

#[test]
fn the_lines_below_are_not_written_again() {
    let file = "    data = f.readl¦\n    f.close()\n    return data\n";
    check(file, "ines()¦\n    f.close()\n    return data\n");
    check(&file.replace('\n', "\r\n"), "ines()\n    log(data)¦\n\n    f.close()");
    check(file, "ines()\n    f.closed = 1\n        f.close()\n");
    check("    ¦\n    f.close()\n", "¦f.close()\n");
    check("if (a) {¦\n}\n", "\n  if (b) {\n  }¦\n}\nnext();");
    check("¦\n}\n", "if (b) {\n}");
    check("if (a) {\n  ¦\n}", "x();\n} else {\n  y();¦\n}");
    check("if a; then\n  ¦\nfi\necho done", "go¦\nfi\n\nother thing");
    check("f(() => {\n  ¦\n})", "x();¦\n});\n");
    let check_error = "if err != nil {\n\treturn err\n}\n";
    check(&format!("a()\n{check_error}b()¦\n{check_error}d()\n"), &format!("\n{check_error}c()"));
    check("¦\ndef next(a):\n    pass\n", "x = 1¦\ndef next(a):\n    return a\n");
    check("¦\n@slow\n@flaky\ndef old():\n", "@slow\n@flaky\ndef new():\n");
    let tests = "¦\n#[test]\nfn old() {\n";
    check(tests, "#[test]\nfn new() {}¦\n\n#[test]\nfn old() {\n");
    check(tests, "fn new() {}¦\n#[test]\nfn o");
}

#[test]
fn copilots_suffix_begins_on_a_later_line() {
    let file = Cursor { next_line_indent: Some(2), ..cursor("  a = f(", ")\n  go(a)\n") };
    assert_eq!(fit(&file, "g(1))").0, "g(1)");
    let with_rest_hidden = Cursor { next_line_indent: Some(2), ..cursor("  a = f(", "go(a)\n") };
    assert_eq!(fit(&with_rest_hidden, "g(1))").0, "g(1))");
    assert_eq!(fit(&file, "\n    1\n  )\n  go(a)").0, "\n    1");
}

#[test]
fn a_loop_is_cut_where_it_starts() {
    check("import os\nimport ¦\n", &format!("time¦{}", "\nimport time".repeat(10)));
    check("¦", &format!("a()\nb()¦{}", "\na()\nb()".repeat(5)));
    check("x = ¦", &format!("1¦{}", "\n".repeat(9)));
    check("¦", "next(it)\nnext(it)\nlast = next(it)\n\n\ndef f():\n");
    check("¦", &format!("{}[0, 1],", "[0, 0],\n".repeat(4)));
    check("x = [¦", &"0, ".repeat(64));
    check("¦", &format!("# {}\n", "-".repeat(118)));
    check("x = [¦", &format!("a, b, a, b, a¦{}", ", b, a".repeat(50)));
}

#[test]
fn it_ends_as_soon_as_that_is_certain() {
    let ended =
        |before, after, generated: &str| fit(&cursor(before, after), &generated.repeat(9)).1;
    assert_eq!(ended("f(g(", "))", "ab))"), Some(3));
    assert_eq!(ended("a", "\nf.close()\n", "\nf.close()"), Some(11));
    assert_eq!(ended("", "", "ab\n"), Some(18));
}

#[test]
fn a_marker_that_is_spelled_as_text_is_never_shown() {
    check("x = ¦", "1¦<|cursor|>\ny = 2");
    check("x = ¦", "1¦<|fim_mid");
    check("x = ¦", "f <| g <|");
    check("MARK = '<|cursor|>'\nx = ¦", "'<|cursor|>'");
    let rewrite = Suggestion::of_next_edit().push("a<|cursor|>b<|user_cursor|>\n<", true);
    assert_eq!(rewrite, ("ab<|user_cursor|>\n<".into(), None));
}

#[test]
fn what_is_shown_is_a_start_of_what_was_generated_and_all_of_it_unless_it_is_cut() {
    let parts = ["a", "b c", " ", "\t", "\n", "\n", "(", ")", "}", "\"", "'", "\\", "é", "<|", ";"];
    let (mut random, mut cuts) = (fastrand::Rng::with_seed(7), 0);
    for _ in 0..30_000 {
        let [before, after, generated] =
            [6, 6, 24].map(|most| random_text(&mut random, &parts, most));
        let (shown, ended) = fit(&cursor(&before, &after), &generated);
        let holds =
            if ended.is_some() { generated.starts_with(&shown) } else { shown == generated };
        assert!(holds, "{before:?} {after:?} {generated:?} {shown:?}");
        cuts += usize::from(ended.is_some());
    }
    assert!(cuts > 2_000, "{cuts}");
}
