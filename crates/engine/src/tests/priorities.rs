//! Tests how many steps a keystroke waits under heavy load, and that the heavy clients do not
//! starve.

use wingbeat_core::{Priority, Request, Sampling};

use super::toy::{NOISE, ROOMY};
use super::{Client, Conditions, Rig, greedy, plain, text, with};

const KEYSTROKE: Priority = Priority { is_editor: true, level: 0, group: 0, sender: 0 };
const BATCH: Priority = Priority { is_editor: false, level: 0, group: 77, sender: 0 };
const IDLE: Priority = Priority { is_editor: false, level: crate::IDLE_LEVEL, group: 0, sender: 0 };

fn with_priority(priority: Priority, request: Request) -> Request {
    Request { priority, ..request }
}

/// A cache of 8,192 tokens, on a synchronous and on an asynchronous device.
fn devices() -> [Conditions; 2] {
    [false, true].map(|asynchronous| with(|c| c.capacity.asynchronous = asynchronous))
}

fn turn(rig: &mut Rig, turns: usize) {
    (0..turns).for_each(|_| rig.turn());
}

fn has_ended(client: &Client) -> bool {
    client.events.lock().unwrap().last().is_some_and(|event| event.end.is_some())
}

/// Counts the steps that the request takes, and checks its answer against the reference.
fn steps(rig: &mut Rig, request: &Request) -> u64 {
    let (before, client) = (rig.stats().steps, rig.submit(request));
    while !has_ended(&client) {
        rig.turn();
    }
    assert_eq!(client.answer(), plain::answer(NOISE, request));
    rig.stats().steps - before
}

fn idle_steps(conditions: Conditions, request: &Request) -> u64 {
    steps(&mut NOISE.rig(conditions), request)
}

/// Submits a short prompt with `n` = 128. The seeds differ, since equal answers would share pages.
fn submit_wide(rig: &mut Rig) {
    for seed in 0..128 {
        let sampling = Sampling { temperature: 9.0, seed, ..Sampling::default() };
        rig.submit(&Request { sampling, priority: BATCH, ..greedy(&[1], 2000) });
    }
}

/// The rows of each step since the one with this number.
fn rows_since(rig: &Rig, step: u64) -> Vec<usize> {
    rig.history.lock().unwrap()[step as usize..].iter().map(|(step, _)| step.rows()).collect()
}

#[test]
fn a_wide_request_that_holds_every_page_costs_another_client_at_most_four_steps() {
    for conditions in devices() {
        for asker in [KEYSTROKE, Priority::default()] {
            let mut rig = NOISE.rig(conditions);
            submit_wide(&mut rig);
            for (seed, pause) in [3, 250, 1, 57].into_iter().enumerate() {
                turn(&mut rig, pause);
                let request = with_priority(asker, greedy(&text(seed as u64, 8), 20));
                let (busy, idle) = (steps(&mut rig, &request), idle_steps(conditions, &request));
                assert!(busy <= idle + 4, "{busy} steps against {idle}, {asker:?}, {conditions:?}");
            }
            assert!(rig.stats().preemptions > 0);
        }
    }
}

#[test]
fn a_batch_does_not_evict_the_file_that_is_being_edited() {
    for conditions in devices() {
        let (file, mut rig) = (text(1, 2000), NOISE.rig(conditions));
        let keystroke = |length| with_priority(KEYSTROKE, greedy(&file[..length], 8));
        steps(&mut rig, &keystroke(1990));
        let idle = steps(&mut rig, &keystroke(1992));
        submit_wide(&mut rig);
        for length in [1994, 1996, 1998] {
            turn(&mut rig, 200);
            assert!(steps(&mut rig, &keystroke(length)) <= idle + 4, "{conditions:?}");
        }
        assert!(rig.stats().preemptions > 0);
    }
}

#[test]
fn a_request_that_cannot_run_without_protected_pages_gets_them() {
    for (prompt, output) in [(500, 10), (10, 500)] {
        let mut rig = NOISE.rig(with(|c| c.capacity.pages = 32));
        steps(&mut rig, &with_priority(KEYSTROKE, greedy(&text(1, 400), 1)));
        steps(&mut rig, &greedy(&text(2, prompt), output));
        assert_eq!(rig.stats().preemptions, 0);
    }
}

#[test]
fn a_new_file_takes_at_most_half_as_long_again_beside_many_prompts() {
    let new_file = with_priority(KEYSTROKE, greedy(&text(0, 2000), 8));
    for conditions in devices() {
        let mut rig = NOISE.rig(conditions);
        for seed in 1..=256 {
            rig.submit(&with_priority(BATCH, greedy(&text(seed, 1000), 16)));
        }
        turn(&mut rig, 40);
        let idle = idle_steps(conditions, &new_file);
        assert!(2 * steps(&mut rig, &new_file) <= 3 * idle, "{conditions:?}");
        // A client in the same tier as the batch gets half of the rows.
        let equal = steps(&mut rig, &greedy(&text(999, 2000), 8));
        assert!(idle + 8 < equal && equal < 5 * idle, "{equal} steps against {idle}");
    }
}

#[test]
fn a_new_file_preempts_a_long_answer_which_resumes_later() {
    // An editor request is preempted too, once its output is longer than any suggestion.
    let cases = devices().into_iter().flat_map(|each| [(each, BATCH, 50), (each, KEYSTROKE, 300)]);
    for (mut conditions, writer, head_start) in cases {
        conditions.capacity.pages = 160;
        let long = with_priority(writer, greedy(&text(1, 1900), 500));
        let mut rig = NOISE.rig(conditions);
        let answering = rig.submit(&long);
        turn(&mut rig, head_start);
        let new_file = with_priority(KEYSTROKE, greedy(&text(0, 2000), 8));
        assert!(2 * steps(&mut rig, &new_file) <= 3 * idle_steps(conditions, &new_file));
        assert!(!has_ended(&answering));
        rig.finish();
        assert_eq!(answering.answer(), plain::answer(NOISE, &long));
    }
}

#[test]
fn steps_stay_short_while_a_suggestion_is_written() {
    let cheap_rows = ROOMY.capacity.cheap_rows;
    for (other, copies) in [
        (greedy(&text(1, 4000), 1), 1),
        (with_priority(KEYSTROKE, greedy(&text(1, 4000), 1)), 1),
        (greedy(&[1], 100), 64),
    ] {
        let mut rig = NOISE.rig(ROOMY);
        rig.submit_copies(&other, copies);
        turn(&mut rig, 3);
        let first = rig.stats().steps;
        assert_eq!(rows_since(&rig, first - 1), [ROOMY.capacity.max_rows]);
        assert_eq!(steps(&mut rig, &with_priority(KEYSTROKE, greedy(&text(2, 5), 10))), 10);
        let mut expected = vec![1 + cheap_rows; 10];
        expected[0] += 4;
        assert_eq!(rows_since(&rig, first), expected, "{:?}", other.priority);
    }
}

#[test]
fn steps_grow_back_once_the_typing_has_stopped() {
    let mut rig = NOISE.rig(with(|c| c.capacity.cheap_rows = 4));
    steps(&mut rig, &with_priority(KEYSTROKE, greedy(&[1], 1)));
    steps(&mut rig, &greedy(&text(1, 2000), 1));
    let rows = rows_since(&rig, 1);
    assert_eq!((rows[0], rows[63], rows[64]), (16, 16, 64));
}

#[test]
fn an_editors_new_file_gets_whole_steps_until_someone_else_types() {
    let mut rig = NOISE.rig(with(|c| c.capacity.cheap_rows = 4));
    let keystroke = with_priority(KEYSTROKE, greedy(&[1], 1));
    steps(&mut rig, &keystroke);
    rig.submit(&with_priority(KEYSTROKE, greedy(&text(1, 2000), 1)));
    turn(&mut rig, 2);
    steps(&mut rig, &keystroke);
    turn(&mut rig, 2);
    assert_eq!(rows_since(&rig, 1), [64, 64, 1 + 4, 16, 16]);
}

#[test]
fn a_keystroke_does_not_wait_for_the_warm_up_of_its_own_prompt() {
    for conditions in devices() {
        let (file, mut rig) = (text(1, 2000), NOISE.rig(conditions));
        rig.submit(&greedy(&file, 0));
        turn(&mut rig, 3);
        let keystroke = with_priority(KEYSTROKE, greedy(&file, 8));
        assert!(2 * steps(&mut rig, &keystroke) <= 3 * idle_steps(conditions, &keystroke));
    }
}

#[test]
fn a_higher_priority_value_is_served_later_even_at_a_cursor() {
    let mut rig = NOISE.rig(ROOMY);
    let order = [(true, 0), (false, 0), (true, 1), (false, 1), (false, 9)];
    // The higher a request's priority, the later it arrives and the longer its prompt is.
    let mut clients: Vec<_> = (order.into_iter().rev().zip(1..))
        .map(|((is_editor, priority), index)| {
            let prompt = text(index, 300 + 20 * index as usize);
            rig.submit(&with_priority(
                Priority { is_editor, level: priority, ..KEYSTROKE },
                greedy(&prompt, 1),
            ))
        })
        .collect();
    while let Some(best) = clients.pop() {
        while !has_ended(&best) {
            rig.turn();
        }
        assert!(!clients.iter().any(has_ended), "{} were left", clients.len());
    }
}

#[test]
fn two_wide_requests_share_the_device_equally() {
    let mut rig = NOISE.rig(ROOMY);
    let submit = |rig: &mut Rig, group: u64, count| -> Vec<Client> {
        let request = |index| greedy(&text(1000 * group + index, 200), 1);
        let each =
            (0..count).map(|index| with_priority(Priority { group, ..BATCH }, request(index)));
        each.map(|request| rig.submit(&request)).collect()
    };
    let ended = |clients: &[Client]| clients.iter().filter(|client| has_ended(client)).count();
    let wider = submit(&mut rig, 1, 200);
    turn(&mut rig, 100);
    let (before, later) = (ended(&wider), submit(&mut rig, 2, 30));
    turn(&mut rig, 125);
    let shares = [ended(&wider) - before, ended(&later)];
    assert!(shares.iter().all(|share| (18..=22).contains(share)), "{shares:?}");
}

#[test]
fn endless_keystrokes_starve_no_tier_of_rows_or_pages() {
    // The smaller pool cannot hold a keystroke and another request together.
    for (pages, max_rows, asynchronous) in [(512, 64, false), (512, 4, true), (12, 64, true)] {
        let mut conditions = with(|c| c.capacity.asynchronous = asynchronous);
        (conditions.capacity.pages, conditions.capacity.max_rows) = (pages, max_rows);
        let mut rig = NOISE.rig(conditions);
        let mut keystrokes =
            (0..).map(|seed| with_priority(KEYSTROKE, greedy(&text(seed, 100), 2)));
        let mut editors = [(); 3].map(|()| rig.submit(&keystrokes.next().unwrap()));
        let others = [0, 1, 2].map(|priority| {
            let prompt = text(u64::MAX - u64::from(priority), 120);
            with_priority(Priority { level: priority, ..Priority::default() }, greedy(&prompt, 50))
        });
        let clients = others.each_ref().map(|request| rig.submit(request));
        for _ in 0..20_000 {
            rig.turn();
            for editor in editors.iter_mut().filter(|editor| has_ended(editor)) {
                *editor = rig.submit(&keystrokes.next().unwrap());
            }
            if clients.iter().all(has_ended) {
                break;
            }
        }
        for (client, request) in clients.iter().zip(&others) {
            assert_eq!(client.answer(), plain::answer(NOISE, request), "{conditions:?}");
        }
    }
}

#[test]
fn a_promoted_answer_gives_its_pages_back_to_editors_after_its_turn() {
    let mut rig = NOISE.rig(with(|c| c.capacity.pages = 40));
    let keystroke = |seed| with_priority(KEYSTROKE, greedy(&text(seed, 500), 4));
    let long = rig.submit(&greedy(&text(0, 200), 400));
    let waits: Vec<u64> = (1..80).map(|seed| steps(&mut rig, &keystroke(seed))).collect();
    assert!((32..100).contains(&long.tokens()), "{} tokens", long.tokens());
    let idle = idle_steps(ROOMY, &keystroke(0));
    assert_eq!(waits.iter().filter(|&&wait| 2 * wait > 3 * idle).count(), 1, "{waits:?}");
}

#[test]
fn idle_work_takes_short_steps_and_only_those_that_nobody_else_wants() {
    for conditions in devices() {
        let (file, mut rig) = (text(1, 2000), NOISE.rig(conditions));
        rig.worker.scheduler.starvation_steps = 4;
        let ahead = rig.submit(&with_priority(IDLE, greedy(&file, 0)));
        turn(&mut rig, 3);
        let begun = rig.stats().precomputed_tokens;
        assert!(begun > 0);
        assert!(rows_since(&rig, 0).iter().all(|&rows| rows <= 2 * conditions.capacity.cheap_rows));

        for asker in [KEYSTROKE, Priority { level: 9, ..BATCH }] {
            let request = with_priority(asker, greedy(&text(asker.level.into(), 8), 40));
            let earlier = rig.stats().precomputed_tokens;
            assert!(steps(&mut rig, &request) <= idle_steps(conditions, &request) + 1);
            // A GPU launches the next step before the request's last one is read.
            let most = 2 * conditions.capacity.cheap_rows as u64;
            assert!(rig.stats().precomputed_tokens - earlier <= most);
        }

        while !has_ended(&ahead) {
            rig.turn();
        }
        assert_eq!(rig.stats().precomputed_tokens, 2000);
        let keystroke = rig.submit(&with_priority(KEYSTROKE, greedy(&file, 1)));
        turn(&mut rig, 3);
        assert_eq!(keystroke.cached_tokens(), 1999);
    }
}

#[test]
fn idle_work_is_not_done_without_a_prefix_cache() {
    let mut rig = NOISE.rig(with(|conditions| conditions.prefix_cache = false));
    let ahead = rig.submit(&with_priority(IDLE, greedy(&text(1, 100), 0)));
    rig.turn();
    assert!(has_ended(&ahead) && rig.stats().steps == 0);
}
