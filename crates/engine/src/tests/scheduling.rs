//! Tests what each step contains: cache reuse, the order of prompts, drafts and overlap.

use wingbeat_core::{BeamSearch, Request, Sampling, Transition};
use wingbeat_device::{Capacity, Step, Token};

use super::toy::{Model, NOISE, POISON, ROOMY};
use super::{Conditions, Rig, greedy, plain, text, with};

const COPIER: Model = Model { echo: 100.0 };

/// The rows that the request costs, and the tokens that it reports as cached.
fn cost(rig: &mut Rig, request: &Request) -> (u64, usize) {
    let before = rig.stats().computed_tokens;
    let client = rig.run(request);
    assert_eq!(client.answer(), plain::answer(NOISE, request));
    (rig.stats().computed_tokens - before, client.cached_tokens())
}

#[test]
fn a_keystroke_costs_only_the_tokens_that_changed() {
    let mut rig = NOISE.rig(ROOMY);
    let mut prompt = text(1, 100);
    assert_eq!(cost(&mut rig, &greedy(&prompt, 1)), (100, 0));
    assert_eq!(cost(&mut rig, &greedy(&prompt, 1)), (1, 99));
    prompt.extend([1, 2, 3]);
    assert_eq!(cost(&mut rig, &greedy(&prompt, 1)), (3, 100));
    prompt[101] = 7;
    assert_eq!(cost(&mut rig, &greedy(&prompt, 1)), (2, 101));
    prompt[37] = (prompt[37] + 1) % POISON;
    assert_eq!(cost(&mut rig, &greedy(&prompt, 1)), (66, 37));
}

#[test]
fn a_prompt_that_is_cancelled_keeps_what_it_has_computed() {
    let (file, mut rig) = (text(1, 1000), NOISE.rig(ROOMY));
    for typed in 990..995 {
        let keystroke = rig.submit(&greedy(&file[..typed], 1));
        (0..3).for_each(|_| rig.turn());
        keystroke.cancel();
    }
    assert_eq!(cost(&mut rig, &greedy(&file, 1)), (1000 - 15 * 64, 15 * 64));
}

#[test]
fn an_accepted_suggestion_is_cached() {
    let mut rig = NOISE.rig(ROOMY);
    let prompt = text(1, 20);
    let suggestion = rig.run(&greedy(&prompt, 30)).answer().tokens;
    assert_eq!(cost(&mut rig, &greedy(&[prompt, suggestion].concat(), 1)), (1, 49));
}

#[test]
fn only_equal_salts_share_and_only_with_the_cache_on() {
    let salted = |salt: &[u8]| Request { cache_salt: salt.to_vec(), ..greedy(&text(1, 40), 1) };
    let mut rig = NOISE.rig(ROOMY);
    for (salt, cached) in [("a", 0), ("", 0), ("ab", 0), ("a", 39), ("", 39)] {
        assert_eq!(cost(&mut rig, &salted(salt.as_bytes())).1, cached, "{salt:?}");
    }
    let mut rig = NOISE.rig(with(|c| c.prefix_cache = false));
    assert_eq!([0, 1].map(|_| cost(&mut rig, &salted(b""))), [(40, 0); 2]);
    assert_eq!(rig.stats().pages_cached, 0);
}

#[test]
fn the_least_recently_used_prompt_is_evicted_from_its_end() {
    let mut rig = NOISE.rig(with(|c| c.capacity.pages = 10));
    let [a, b, c] = [1, 2, 3].map(|first| greedy(&[vec![first], text(1, 63)].concat(), 1));
    rig.run(&a);
    rig.run(&b);
    rig.run(&a);
    rig.run(&c);
    assert_eq!(cost(&mut rig, &a).1, 63);
    assert_eq!(cost(&mut rig, &b).1, 16);
}

#[test]
fn equal_prompts_that_arrive_together_are_computed_once() {
    for asynchronous in [false, true] {
        for (length, prompt_logprobs) in [(5, None), (150, None), (150, Some(2))] {
            let mut rig = NOISE.rig(with(|c| c.capacity.asynchronous = asynchronous));
            let request = Request { prompt_logprobs, ..greedy(&text(1, length), 1) };
            let clients = [(); 100].map(|()| rig.submit(&request));
            rig.finish();
            assert_eq!(rig.stats().computed_tokens, length as u64 + 99);
            assert_eq!(clients[99].answer(), plain::answer(NOISE, &request));
        }
    }
}

#[test]
fn prompt_logprobs_are_cached_with_their_pages() {
    let mut rig = NOISE.rig(ROOMY);
    let prompt = text(1, 100);
    let scored = |prompt: &[u32], top| Request { prompt_logprobs: Some(top), ..greedy(prompt, 0) };
    rig.run(&greedy(&prompt, 1));
    assert_eq!(cost(&mut rig, &scored(&prompt, 2)), (100, 0));
    assert_eq!(cost(&mut rig, &scored(&prompt, 1)).1 / 16, 99 / 16);
    assert_eq!(cost(&mut rig, &scored(&[&prompt[..70], &[POISON - 1; 5]].concat(), 2)), (6, 69));
    assert_eq!(cost(&mut rig, &scored(&prompt, 3)), (100, 0));
}

#[test]
fn a_long_prompt_stalls_neither_a_stream_nor_a_short_prompt() {
    let mut rig = NOISE.rig(ROOMY);
    let stream = rig.submit(&greedy(&text(1, 5), 100));
    rig.turn();
    let long: Vec<_> = (2..5).map(|seed| rig.submit(&greedy(&text(seed, 2000), 1))).collect();
    (0..40).for_each(|_| rig.turn());
    assert_eq!(stream.tokens(), 41);
    let short = rig.submit(&greedy(&text(5, 30), 1));
    rig.turn();
    assert_eq!((short.tokens(), long[1].tokens()), (1, 0));
}

#[test]
fn a_long_prompt_that_is_cached_counts_as_short() {
    let mut rig = NOISE.rig(ROOMY);
    let file = text(1, 1500);
    rig.run(&greedy(&file[..1497], 1));
    rig.submit(&greedy(&text(2, 400), 1));
    rig.turn();
    let keystroke = rig.submit(&greedy(&file, 1));
    rig.turn();
    assert_eq!(keystroke.tokens(), 1);
}

#[test]
fn endless_short_prompts_starve_a_long_one_of_neither_rows_nor_pages() {
    // The second pool has room for the long prompt only when nothing else runs.
    for (pages, short) in [(512, (64, 1)), (33, (8, 10))] {
        let mut rig = NOISE.rig(with(|c| c.capacity.pages = pages));
        let mut others = (1..).map(|seed| greedy(&text(seed, short.0), short.1));
        rig.submit(&others.next().unwrap());
        rig.turn();
        let long = rig.submit(&greedy(&text(0, 512), 1));
        for request in others.take(200) {
            rig.submit(&request);
            rig.turn();
        }
        assert_eq!(long.tokens(), 1, "{pages} pages");
    }
}

#[test]
fn endless_cached_keystrokes_do_not_keep_a_long_prompt_from_its_pages() {
    let mut rig = NOISE.rig(with(|c| c.capacity.pages = 33));
    let keystroke = greedy(&text(1, 5), 10);
    rig.submit(&keystroke);
    rig.turn();
    let long = rig.submit(&greedy(&text(0, 512), 1));
    for _ in 0..200 {
        rig.submit(&keystroke);
        rig.turn();
    }
    assert_eq!(long.tokens(), 1);
}

#[test]
fn wide_requests_that_fill_every_step_do_not_hold_up_a_keystroke() {
    for (requests, turns) in [(1, 20), (4, 2), (4, 100)] {
        let mut rig = NOISE.rig(with(|c| c.capacity.pages = 4096));
        for seed in 0..requests {
            rig.submit_copies(&greedy(&text(seed, 2), 300), ROOMY.capacity.max_rows);
        }
        (0..turns).for_each(|_| rig.turn());
        let keystroke = rig.submit(&greedy(&text(9, 20), 10));
        (0..12).for_each(|_| rig.turn());
        assert_eq!(keystroke.tokens(), 10, "{requests} requests, after {turns} turns");
    }
}

#[test]
fn an_asynchronous_device_preempts_for_the_first_request_without_delay() {
    let mut rig = NOISE.rig(with(|c| (c.capacity.pages, c.capacity.asynchronous) = (3, true)));
    let first = rig.submit(&greedy(&text(1, 14), 30));
    rig.turn();
    rig.submit(&greedy(&text(2, 16), 30));
    (0..28).for_each(|_| rig.turn());
    assert!(rig.stats().preemptions > 0 && first.tokens() > 22, "{}", first.tokens());
}

#[test]
fn a_request_as_large_as_the_cache_is_served_cold_and_cached() {
    let mut rig = NOISE.rig(with(|c| c.capacity.pages = 4));
    assert_eq!(cost(&mut rig, &greedy(&text(1, 60), 4)), (63, 0));
    assert_eq!(cost(&mut rig, &greedy(&text(1, 58), 6)), (6, 57));
}

#[test]
fn drafts_grow_when_they_are_accepted_and_stop_when_they_are_not() {
    let rows_and_steps = |model: Model, cheap_rows, streams| {
        let mut rig =
            model.rig(with(|c| (c.speculation, c.capacity.cheap_rows) = (true, cheap_rows)));
        for seed in 0..streams {
            rig.submit(&greedy(&text(seed, 3).repeat(2), 300));
        }
        rig.finish();
        let stats = rig.stats();
        (stats.drafted_tokens - stats.accepted_tokens, stats.drafted_tokens, stats.steps)
    };
    for cheap_rows in [4, 16, 128] {
        let (wasted, _, steps) = rows_and_steps(COPIER, cheap_rows, 1);
        assert!(wasted == 0 && steps < 60, "{wasted} rows wasted in {steps} steps");
        let (wasted, _, steps) = rows_and_steps(NOISE, cheap_rows, 1);
        // In so small a vocabulary nearly every token has occurred before, so the drafter nearly
        // always has a proposal.
        let time = steps * (cheap_rows as u64 + 1);
        assert!(wasted * 100 < time && wasted < 40, "{wasted} rows wasted in {steps} steps");
    }
    let hesitant = Model { echo: 4.0 };
    let (_, idle, _) = rows_and_steps(hesitant, 4, 1);
    let (_, busy, _) = rows_and_steps(hesitant, 4, 20);
    assert!(busy / 20 < idle / 3, "{idle} drafted alone, {busy} by twenty");
}

#[test]
fn the_latest_answer_to_a_prompt_is_drafted_under_its_salt_only() {
    let mut rig = NOISE.rig(with(|c| c.speculation = true));
    let mut steps = |request: &Request| {
        let before = rig.stats().steps;
        cost(&mut rig, request);
        rig.stats().steps - before
    };
    let prompt = text(1, 40);
    let drawn = |seed| Request {
        sampling: Sampling { temperature: 9.0, seed, ..Sampling::default() },
        ..greedy(&prompt, 60)
    };
    assert!((0..5).all(|seed| steps(&drawn(seed)) > 45));
    assert!(steps(&drawn(4)) < 10);
    assert!(steps(&Request { cache_salt: vec![1], ..drawn(4) }) > 45);

    // The user types the start of the suggestion.
    let typed = [&prompt[..], &plain::answer(NOISE, &drawn(1)).tokens[..3]].concat();
    assert!(steps(&Request { prompt: typed.into(), max_tokens: 50, ..drawn(1) }) < 10);
}

#[test]
fn healed_tokens_are_drafted_in_the_prefill_step() {
    let edge = |from, token, to| Transition { from, token, to };
    let steps = |speculation, asynchronous, favoured| {
        let request = Request {
            opening: vec![edge(0, 7, 1), edge(0, 3, 2), edge(1, 8, 2)],
            sampling: Sampling { logit_bias: vec![(favoured, 100.0)], ..Sampling::default() },
            ..greedy(&text(1, 20), 3)
        };
        let capacity = Capacity { asynchronous, ..ROOMY.capacity };
        let mut rig = NOISE.rig(Conditions { capacity, speculation, ..ROOMY });
        cost(&mut rig, &request);
        rig.stats().steps
    };
    for asynchronous in [false, true] {
        assert_eq!(steps(true, asynchronous, 7), 1);
        assert_eq!(steps(true, asynchronous, 3), 3);
        assert_eq!(steps(false, asynchronous, 7), 3);
    }
}

#[test]
fn an_asynchronous_device_runs_ahead_unless_the_next_sample_needs_the_token() {
    let steps_ahead = |asynchronous, request: Request| {
        let mut rig = NOISE.rig(with(|c| c.capacity.asynchronous = asynchronous));
        assert_eq!(rig.run(&request).answer(), plain::answer(NOISE, &request));
        assert_eq!(rig.stats().steps, 20);
        let history = rig.history.lock().unwrap();
        history.iter().filter(|(step, _)| step.tokens == [Token::Sampled(0)]).count()
    };
    let free = greedy(&text(1, 10), 20);
    let penalised = Sampling { frequency_penalty: 1.0, ..Sampling::default() };
    assert_eq!(steps_ahead(true, free.clone()), 19);
    assert_eq!(steps_ahead(true, Request { bad_words: vec![vec![1]], ..free.clone() }), 19);
    assert_eq!(steps_ahead(true, Request { bad_words: vec![vec![1, 2]], ..free.clone() }), 0);
    assert_eq!(steps_ahead(true, Request { sampling: penalised, ..free.clone() }), 19);
    assert_eq!(steps_ahead(false, free), 0);
}

#[test]
fn an_asynchronous_device_still_drafts() {
    let mut rig = COPIER.rig(with(|c| (c.speculation, c.capacity.asynchronous) = (true, true)));
    rig.run(&greedy(&text(1, 3).repeat(2), 300));
    assert!(rig.stats().steps < 60, "{:?}", rig.stats());
}

#[test]
fn one_draft_among_many_requests_does_not_stop_the_host_from_running_ahead() {
    // Returns the steps that were not launched early, and the tokens that were drafted.
    let stalls_and_drafts = |draft_sequences, is_predicted: bool| {
        let capacity = Capacity { asynchronous: true, draft_sequences, ..ROOMY.capacity };
        let mut rig = NOISE.rig(Conditions { capacity, speculation: true, ..ROOMY });
        let mut repeating = greedy(&text(0, 4), 40);
        repeating.sampling.logit_bias = vec![(7, 100.0)];
        repeating.prediction = vec![7; if is_predicted { 40 } else { 0 }].into();
        let client = rig.submit(&repeating);
        for seed in 1..6 {
            rig.submit(&greedy(&text(seed, 4), 40));
        }
        rig.finish();
        assert_eq!(client.answer(), plain::answer(NOISE, &repeating));
        let history = rig.history.lock().unwrap();
        let is_early = |step: &Step| step.tokens.iter().any(|id| matches!(id, Token::Sampled(_)));
        (history.iter().filter(|(step, _)| !is_early(step)).count(), rig.stats().drafted_tokens)
    };
    let (stalls, drafts) = stalls_and_drafts(6, false);
    assert!(stalls > 3 && drafts > 20, "{stalls} stalls for {drafts} draft tokens");
    assert_eq!(stalls_and_drafts(4, false), (1, 0));
    assert!(stalls_and_drafts(4, true).1 > 20);
}

#[test]
fn beams_share_their_pages_and_cost_one_row_a_token() {
    let search = BeamSearch { width: 8, length_penalty: 0.0, diversity_rate: 0.0 };
    let request = Request { beam_search: Some(search), ..greedy(&text(1, 200), 20) };
    for prefix_cache in [true, false] {
        // Eight whole copies would take 112 pages.
        let capacity = Capacity { pages: 48, ..ROOMY.capacity };
        let mut rig = NOISE.rig(Conditions { capacity, prefix_cache, ..ROOMY });
        assert_eq!(cost(&mut rig, &request), (200 + 8 * 19, 0));
        assert_eq!(rig.stats().steps, 4 + 19);
    }
    cost(&mut NOISE.rig(with(|c| c.capacity.pages = 14)), &request);
}
