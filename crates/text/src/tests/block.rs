use crate::{Block, BlockRule};

/// `generated` has a `¦` where the block should end, if it should.
#[track_caller]
fn check(rule: BlockRule, line: &str, after: &str, generated: &str) {
    let (mut block, mut text) = (Block::new(rule, line, after), String::new());
    let ended = block.push(&generated.replace('¦', ""), &mut text) || block.finish(&mut text);
    assert_eq!(text, generated.split('¦').next().unwrap());
    assert_eq!(ended, generated.contains('¦'));
}

fn next_at(next_indent: usize) -> BlockRule {
    BlockRule::AtCursor { next_indent }
}

#[test]
fn a_body_ends_where_the_indentation_falls() {
    check(next_at(0), "", "", "    a = 1\n\n    return a¦\n\n\ndef other():");
    check(next_at(0), "    ", "", "a = 1\n    if a:\n        b()¦\nprint(a)");
    check(next_at(0), "\tre", "", "sult = 1\n\treturn result¦\n}");
    check(next_at(0), "    ", "", "a = 1\n    b = 2\n");
}

#[test]
fn a_header_gets_its_body_and_what_carries_it_on() {
    check(next_at(0), "def f(", "", "a):\n    return a¦\n\ndef g():");
    check(next_at(0), "    if a", "", ":\n        b()\n    else:\n        c()¦\n    elsewhere()");
    check(next_at(0), "fn f() ", "", "{\n    a();\n}¦\nfn g() {");
    check(next_at(0), "@cache", "", "\ndef f():\n    pass¦\nf()");
}

#[test]
fn a_block_keeps_the_word_or_tag_that_ends_it() {
    check(next_at(0), "if [ -f b", "", " ]; then\n  rm b\nfi¦\n\necho done");
    check(next_at(0), "for a in b", "", "\ndo\n  c\ndone < list¦\nd");
    check(next_at(0), "<ul", "", ">\n  <li>a</li>\n</ul>¦\n<p>");
    check(next_at(0), "BEGIN", "", "\n  COMMIT;\nEND;¦\nSELECT");
    check(next_at(0), "def f", "", "\n  g\nrescue => e\n  h\nend");
    check(next_at(1), "\tswitch x ", "\n\tf()", "{\n\tcase 1:\n\t\tg()\n\tdefault:\n\t}¦\n\th()");
    check(next_at(0), "when 1", "", "\n  a¦\nwhen 2");
    for name in ["done = True", "done(1)", "end += 1", "when: x", "fix()", "do_it()", "< 1"] {
        check(next_at(0), "if a:", "", &format!("\n    b()¦\n{name}"));
    }
}

#[test]
fn what_the_file_already_has_below_is_not_suggested_again() {
    check(next_at(4), "    a = ", "\n    return a", "1¦\n    return a");
    check(next_at(0), "fn f() {", "\n}", "\n    a();¦\n}\n");
}

#[test]
fn a_least_indentation_applies_from_the_second_line() {
    check(BlockRule::AtLeast(4), "    a", "", "b\n    c\n\n      d¦\n  e");
}
