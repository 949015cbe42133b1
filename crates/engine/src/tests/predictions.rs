//! Tests what a prediction saves, and what a wrong one costs. The model's output is noise, so the
//! n-gram drafter cannot predict it.

use wingbeat_core::{Priority, Request};

use super::toy::{NOISE, POISON};
use super::{Conditions, greedy, plain, text, with};

const WINDOW: usize = 300;

/// The capacities of a CPU with AVX2, of one with AVX-512, and of a GPU.
fn devices() -> [Conditions; 3] {
    [(96, 4, false), (192, 8, false), (2048, 64, true)].map(|device| {
        with(|c| {
            c.speculation = true;
            (c.capacity.max_rows, c.capacity.cheap_rows, c.capacity.asynchronous) = device;
        })
    })
}

/// An editor request whose prediction is its true answer, modified by `edit`.
fn predicted(seed: u64, edit: impl FnOnce(&mut Vec<u32>)) -> Request {
    let request = greedy(&text(seed, 40), WINDOW);
    let mut prediction = plain::answer(NOISE, &request).tokens;
    edit(&mut prediction);
    let priority = Priority { is_editor: true, ..Priority::default() };
    Request { prediction: prediction.into(), priority, ..request }
}

/// The number of steps after the prefill step, and the number of rejected draft tokens.
fn cost(conditions: Conditions, request: &Request) -> (u64, u64) {
    let mut rig = NOISE.rig(conditions);
    assert_eq!(rig.run(request).answer(), plain::answer(NOISE, request));
    let stats = rig.stats();
    (stats.steps - 1, stats.drafted_tokens - stats.accepted_tokens)
}

#[test]
fn a_window_with_a_few_tokens_changed_takes_at_most_twelve_steps() {
    for conditions in devices() {
        let (steps, wasted) = cost(conditions, &predicted(0, |_| {}));
        assert!(steps <= 4 && wasted == 0, "{steps} steps and {wasted} rows");
        for at in (0..WINDOW - 12).step_by(11) {
            // A name is changed, an argument is added, or a line is deleted. A line that is written
            // anew takes a step for each of its tokens.
            for (written, replaced, most) in [(3, 2, 12), (4, 0, 12), (0, 12, 12), (12, 10, 22)] {
                let request = predicted(at as u64, |prediction| {
                    prediction.splice(at..at + written, vec![POISON; replaced]);
                });
                let (steps, _) = cost(conditions, &request);
                assert!(
                    steps <= most,
                    "{steps} steps for {written} tokens at {at}: {conditions:?}"
                );
            }
        }
    }
}

#[test]
fn a_prediction_is_realigned_after_a_long_edit_or_a_wrong_start() {
    let [conditions, ..] = devices();
    let deletion = predicted(1, |prediction| drop(prediction.splice(100..100, text(9, 200))));
    let wrong_start = predicted(2, |prediction| drop(prediction.splice(..0, text(9, 100))));
    for request in [deletion, wrong_start] {
        let (steps, _) = cost(conditions, &request);
        assert!(steps <= 16, "{steps} steps");
    }
}

#[test]
fn a_poor_prediction_costs_less_than_it_saves_or_next_to_nothing() {
    for conditions in devices() {
        let time = |(steps, wasted)| steps * conditions.capacity.cheap_rows as u64 + wasted;
        let without = time(cost(conditions, &predicted(3, Vec::clear)));
        let wrong =
            time(cost(conditions, &predicted(3, |prediction| *prediction = text(9, WINDOW))));
        assert!(wrong * 100 < without * 108, "{wrong} against {without}");
        let holes = |prediction: &mut Vec<u32>| {
            prediction.iter_mut().step_by(9).for_each(|it| *it = POISON)
        };
        let patchy = time(cost(conditions, &predicted(3, holes)));
        assert!(patchy < without, "{patchy} against {without}");
    }
}

#[test]
fn a_long_draft_does_not_hold_up_another_editors_tokens() {
    let [conditions, ..] = devices();
    let mut rig = NOISE.rig(conditions);
    let rewrite = rig.submit(&predicted(4, |_| {}));
    let keystroke = rig.submit(&Request { max_tokens: 12, ..predicted(5, Vec::clear) });
    while keystroke.answer().end.is_none() {
        let (is_decoding, before) = (keystroke.tokens() > 0, rewrite.tokens());
        rig.turn();
        assert!(!is_decoding || rewrite.tokens() - before <= 16);
    }
    assert!((100..WINDOW).contains(&rewrite.tokens()), "{}", rewrite.tokens());
    rig.finish();
}

#[test]
fn only_a_matching_prediction_extends_editor_priority() {
    let [conditions, ..] = devices();
    let editor_steps_left_out = |request: Request| {
        let mut rig = NOISE.rig(conditions);
        rig.run(&Request { max_tokens: WINDOW + 50, ..request });
        rig.stats().steps - rig.stats().editor_steps
    };
    assert_eq!(editor_steps_left_out(predicted(6, |_| {})), 0);
    assert!(editor_steps_left_out(predicted(6, |prediction| *prediction = text(9, 1000))) > 50);
}
