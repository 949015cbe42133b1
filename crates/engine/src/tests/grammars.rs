//! Requests with grammars, over a vocabulary of a few letters.

use std::sync::{Arc, LazyLock, Mutex};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory, TokenParser};
use wingbeat_core::{CompiledGrammar, Error, Finish, Grammar, Interrupt, Request};

use super::toy::{NOISE, POISON, VOCAB};
use super::workload::Workload;
use super::{greedy, plain, text, toy, with};

const END: u32 = POISON - 1;
const GRAMMARS: [&str; 4] = [
    r#"start: "abcabcabd" /[a-d]{2,9}/ "eeefff" /[a-d]*/"#,
    r#"start: item+
item: "e" (item | /[a-c]+/) "fab""#,
    r#"start: head "dddd"
head[lazy]: /[a-f]*ab/"#,
    "start: /(ab|cd)*/",
];

/// A mask that forces this text waits for `GATE`.
const GATED: &str = "fedcfedc";
static GATE: Mutex<()> = Mutex::new(());

struct Letters(TokTrie);

impl TokenizerEnv for Letters {
    fn tok_trie(&self) -> &TokTrie {
        &self.0
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        if bytes.ends_with(GATED.as_bytes()) {
            drop(GATE.lock());
        }
        self.0.greedy_tokenize(bytes)
    }
}

static LETTERS: LazyLock<TokEnv> = LazyLock::new(|| {
    let words = "a b c d e f ab bc cd de ef fa abc dd ee ba".split(' ');
    let mut words: Vec<Vec<u8>> = words.map(Into::into).collect();
    words.resize(VOCAB, Vec::new());
    words[END as usize] = b"\xff<end>".into();
    Arc::new(Letters(TokTrie::from(&TokRxInfo::new(VOCAB as u32, END), &words)))
});

fn parser(lark: &str) -> TokenParser {
    let mut factory = ParserFactory::new(&LETTERS, Default::default(), &[]).unwrap();
    factory.quiet().create_parser(TopLevelGrammar::from_lark(lark.into())).unwrap()
}

/// `llguidance`'s own matcher, which the engine's must agree with.
pub fn plain_matcher(lark: &str) -> Matcher {
    Matcher::new(Ok(parser(lark)))
}

fn following(lark: &str, request: Request) -> Request {
    let compiled = CompiledGrammar::new(parser(lark), 0, &Interrupt::default()).unwrap();
    let grammar = Grammar::new(lark.into(), 0).compiled_to(compiled.into());
    Request {
        grammar: Some(grammar),
        end_tokens: vec![END],
        opening: Vec::new(),
        beam_search: None,
        ..request
    }
}

#[test]
fn an_answer_under_a_grammar_matches_the_reference_under_all_conditions() {
    let mut accepted = 0;
    for seed in 0..60 {
        let mut workload = Workload::new(seed, 40, 30);
        let model = toy::Model { echo: workload.among([0.0, 9.0]) };
        let mut rig = model.rig(with(|conditions| {
            conditions.speculation = seed % 4 > 0;
            conditions.capacity.asynchronous = workload.random.bool();
            conditions.capacity.pages = workload.among([6, 512]);
            conditions.capacity.max_rows = workload.among([5, 64]);
        }));
        let mut asked = Vec::new();
        for index in 0..6 {
            let mut request = workload.request();
            if index % 3 < 2 {
                request = following(workload.among(GRAMMARS), request);
            }
            let expected = plain::answer(model, &request);
            workload.predict(&mut request, &expected.tokens);
            asked.push((rig.submit(&request), expected, request));
            (0..workload.random.usize(..4)).for_each(|_| rig.turn());
        }
        rig.finish();
        for (client, expected, request) in asked {
            assert_eq!(client.answer(), expected, "seed {seed}: {request:?}");
        }
        accepted += rig.stats().accepted_tokens;
    }
    assert!(accepted > 500, "{accepted}");
}

#[test]
fn the_fixed_parts_of_a_grammar_take_no_steps_of_their_own() {
    let lark = r#"start: "cacacaca" /[ab]/ "ccccccccdcdcdcdcdcacacac" /[ab]/ "cccccccc""#;
    let mut rig = NOISE.rig(with(|conditions| conditions.speculation = true));
    let answer = rig.run(&following(lark, greedy(&text(1, 9), 99))).answer();
    assert_eq!(answer.end, Some(Ok(Finish::EndToken)));
    assert_eq!(LETTERS.tok_trie().decode(&answer.tokens[..answer.tokens.len() - 1]).len(), 42);
    assert!(answer.tokens.len() > 30 && rig.stats().steps <= 4, "{}", rig.stats().steps);
}

#[test]
fn a_grammar_does_not_stop_other_requests_from_overlapping_steps() {
    let mut rig = NOISE.rig(with(|conditions| conditions.capacity.asynchronous = true));
    let constrained = following("start: /[a-d]{300}/", greedy(&text(1, 9), 40));
    rig.run(&constrained);
    assert_eq!((rig.stats().steps, rig.overlapped_steps()), (40, 0));
    let client = rig.submit(&constrained);
    rig.run(&greedy(&text(2, 9), 80));
    assert_eq!((client.tokens(), rig.stats().steps, rig.overlapped_steps()), (40, 120, 79));
}

#[test]
fn a_mask_that_takes_for_ever_delays_only_its_own_sequence() {
    let mut rig = NOISE.rig(with(|conditions| conditions.speculation = false));
    let slow = following(&format!("start: /[ab]{{3}}/ \"{GATED}\""), greedy(&text(1, 9), 20));
    let others = [greedy(&text(2, 9), 20), following(GRAMMARS[0], greedy(&text(3, 9), 20))];
    let (expected, gate) = (plain::answer(NOISE, &slow), GATE.lock().unwrap());
    let [stuck, abandoned] = [(); 2].map(|()| rig.submit(&slow));
    while stuck.tokens() == 0 {
        rig.turn_without_waiting();
    }
    abandoned.cancel();
    let clients = others.each_ref().map(|request| rig.submit(request));
    while clients.iter().any(|client| client.answer().end.is_none()) {
        rig.turn_without_waiting();
    }
    assert_eq!(
        [&stuck, &abandoned].map(|each| each.answer().end),
        [None, Some(Ok(Finish::Cancelled))]
    );
    drop(gate);
    rig.finish();
    assert_eq!(
        clients.map(|client| client.answer()),
        others.map(|each| plain::answer(NOISE, &each))
    );
    assert_eq!(stuck.answer(), expected);
}

#[test]
fn a_grammar_that_allows_no_next_token_fails_only_its_own_request() {
    let mut rig = NOISE.rig(with(|conditions| conditions.speculation = true));
    let stuck = rig.submit(&following("start: /[ab]{3}[xy]/", greedy(&text(1, 9), 20)));
    assert_eq!(rig.run(&greedy(&text(2, 9), 20)).tokens(), 20);
    assert!(matches!(stuck.answer().end, Some(Err(Error::Invalid { field: "grammar", .. }))));
}
