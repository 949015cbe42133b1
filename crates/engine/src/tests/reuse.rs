//! Tests prefix cache reuse for models with recurrent layers or a sliding window.

use wingbeat_core::{BeamSearch, Priority, Request};
use wingbeat_device::{Capacity, States, Windows};

use super::toy::{Model, NOISE, ROOMY};
use super::{Conditions, Rig, greedy, text};

fn with_states(count: usize) -> Conditions {
    let states = Some(States { count, journal: 16, spacing: 64 });
    Conditions { capacity: Capacity { states, ..ROOMY.capacity }, ..ROOMY }
}

fn with_windows(pages: usize) -> Conditions {
    let windows = Some(Windows { pages, reach: 32 });
    Conditions { capacity: Capacity { windows, ..ROOMY.capacity }, ..ROOMY }
}

fn keystroke(prompt: &[u32]) -> Request {
    Request { priority: Priority { is_editor: true, ..Priority::default() }, ..greedy(prompt, 4) }
}

/// How many of the first `kept` tokens of `file` are computed again when the rest is replaced.
fn recomputed_after_edit(rig: &mut Rig, file: &[u32], kept: usize) -> usize {
    let edited = [&file[..kept], &[(file[kept] + 1) % 30], &text(kept as u64, 20)].concat();
    kept - rig.run(&keystroke(&edited)).cached_tokens()
}

#[test]
fn typing_recomputes_nothing_and_an_edit_recomputes_under_64_tokens() {
    let (mut rig, file, batch) = (NOISE.rig(with_states(48)), text(1, 1000), text(2, 6000));
    rig.run(&keystroke(&file[..900]));
    for length in (902..1000).step_by(2) {
        // The last word changes, and one more follows it.
        let typed = [&file[..length - 1], &[(file[length - 1] + 1) % 30]].concat();
        assert!(rig.run(&keystroke(&typed)).cached_tokens() >= length - 3, "at {length}");
    }
    // Neither the keystrokes' snapshots nor a batch job's may evict the editor's checkpoints.
    rig.run(&greedy(&batch, 1));
    for kept in [990, 700, 639, 640, 300, 63] {
        assert!(recomputed_after_edit(&mut rig, &file, kept) < 64, "at {kept}");
    }
}

#[test]
fn with_few_state_slots_checkpoints_stay_spread_over_the_prompt() {
    let (mut rig, file) = (NOISE.rig(with_states(16)), text(1, 4096));
    rig.run(&keystroke(&file));
    assert!(recomputed_after_edit(&mut rig, &file, 2100) <= 512);
}

#[test]
fn samples_beams_drafts_and_a_next_turn_compute_each_token_once() {
    let (conditions, prompt) = (Conditions { speculation: true, ..with_states(32) }, text(1, 200));
    let mut rig = NOISE.rig(conditions);
    rig.submit_copies(&greedy(&prompt, 1), 4);
    rig.finish();
    assert_eq!(rig.stats().computed_tokens, 200 + 3);

    let mut rig = NOISE.rig(conditions);
    let beam_search = Some(BeamSearch { width: 3, length_penalty: 0.0, diversity_rate: 0.0 });
    rig.run(&Request { beam_search, ..greedy(&prompt, 10) });
    assert_eq!(rig.stats().computed_tokens, 200 + 3 * 9);

    let mut rig = Model { echo: 6.0 }.rig(conditions);
    let answer = rig.run(&greedy(&prompt, 100)).answer().tokens;
    let stats = rig.stats();
    assert!(stats.accepted_tokens > 10 && stats.drafted_tokens > stats.accepted_tokens);
    assert_eq!(stats.computed_tokens, 200 + 99 + stats.drafted_tokens - stats.accepted_tokens);
    let next = [prompt, answer, vec![1, 2]].concat();
    assert_eq!(rig.run(&greedy(&next, 1)).cached_tokens(), 299);
}

#[test]
fn sequences_far_longer_than_the_window_pages_run_side_by_side() {
    let mut rig = NOISE.rig(with_windows(24));
    let clients = Vec::from_iter((0..3).map(|seed| rig.submit(&greedy(&text(seed, 1500), 300))));
    rig.finish();
    assert!(clients.iter().all(|client| client.tokens() == 300));
    assert_eq!((rig.stats().preemptions, rig.stats().computed_tokens), (0, 3 * 1799));
    assert!(rig.history.lock().unwrap().iter().any(|(step, _)| step.segments.len() == 3));
}

#[test]
fn a_batch_does_not_evict_an_editors_window_pages() {
    let (mut rig, file) = (NOISE.rig(with_windows(140)), text(1, 1000));
    rig.run(&keystroke(&file));
    (2..60).for_each(|seed| drop(rig.submit(&greedy(&text(seed, 40), 30))));
    rig.run(&greedy(&text(2, 2000), 1));
    for kept in [990, 500, 20] {
        assert_eq!(recomputed_after_edit(&mut rig, &file, kept), 0);
    }
}

#[test]
fn keystrokes_do_not_evict_a_chats_window_pages() {
    let (mut rig, chat) = (NOISE.rig(with_windows(40)), text(1, 500));
    (2..12).for_each(|seed| drop(rig.run(&keystroke(&text(seed, 100)))));
    rig.run(&greedy(&chat[..400], 1));
    rig.run(&keystroke(&text(12, 100)));
    assert_eq!(rig.run(&greedy(&chat, 1)).cached_tokens(), 400);
}

#[test]
fn keystrokes_hit_the_cache_beside_more_sequences_than_state_slots() {
    let (mut rig, file) = (NOISE.rig(with_states(32)), text(1, 400));
    (2..50).for_each(|seed| drop(rig.submit(&greedy(&text(seed, 5), 100))));
    (0..10).for_each(|_| rig.turn());
    let cached = [300, 302, 304].map(|length| {
        let client = rig.submit(&keystroke(&file[..length]));
        (0..20).for_each(|_| rig.turn());
        client.cached_tokens()
    });
    assert!(cached[1] >= 300 && cached[2] >= 302, "{cached:?}");
}
