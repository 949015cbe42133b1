//! Runs random arrivals and cancellations with tight memory, and compares each answer with the
//! reference implementation in `plain`.

use wingbeat_core::{Finish, Sink};
use wingbeat_device::{Capacity, Pool, States, Windows};

use super::toy::Model;
use super::workload::Workload;
use super::{Conditions, Stats, plain};

const PROMPT: usize = 40;
const OUTPUT: usize = 24;

/// Runs one random workload on a model whose layers use `pool`.
fn check(seed: u64, pool: Pool) -> (Stats, usize) {
    let mut workload = Workload::new(seed, PROMPT, OUTPUT);
    let page_tokens = workload.among([1, 2, 3, 8, 16, 64]);
    let conditions = Conditions {
        capacity: Capacity {
            page_tokens,
            pages: (PROMPT + OUTPUT).div_ceil(page_tokens) * workload.among([2, 2, 3, 5, 20]) / 2,
            windows: (pool == Pool::Windows).then(|| {
                let reach: usize = workload.among([1, 7, 20]);
                Windows {
                    pages: (reach.div_ceil(page_tokens) + 3) * workload.among([2, 3, 5, 30]) / 2,
                    reach,
                }
            }),
            states: (pool == Pool::States).then(|| States {
                count: workload.among([1, 2, 3, 8, 50]),
                journal: workload.among([1, 4, 16]),
                spacing: workload.among([4, 16, 64]),
            }),
            max_rows: workload.among([1, 2, 5, 17, 200]),
            cheap_rows: workload.among([1, 4, 100]),
            asynchronous: workload.random.bool(),
            draft_sequences: workload.among([2, usize::MAX, usize::MAX]),
        },
        prefix_cache: workload.random.usize(..4) > 0,
        speculation: workload.random.usize(..4) > 0,
    };
    let model = Model { echo: workload.among([0.0, 6.0, 20.0]) };
    let mut rig = model.rig(conditions);
    rig.worker.scheduler.starvation_steps = workload.among([1, 5, 500]);
    let mut calls = Vec::new();
    let pace = workload.among([1, 4, 40]);
    for _ in 0..30 {
        let mut request = workload.request();
        let expected = plain::answer(model, &request);
        workload.predict(&mut request, &expected.tokens);
        workload.remember(&request, &expected.tokens);
        let clients = rig.submit_copies(&request, workload.among([1, 1, 1, 3]));
        calls.extend(clients.into_iter().map(|client| (client, expected.clone())));
        (0..workload.random.usize(..=pace)).for_each(|_| rig.turn());
        if workload.random.usize(..3) == 0 {
            let recent = workload.random.usize(calls.len().saturating_sub(6)..calls.len());
            let (client, _) = &calls[recent];
            client.cancel();
            rig.turn();
            assert!(client.answer().end.is_some(), "seed {seed}: a cancellation took two turns");
        }
    }
    rig.finish();

    for (index, (client, expected)) in calls.iter().enumerate() {
        let (answer, context) = (client.answer(), format!("seed {seed}, {index}, {conditions:?}"));
        if answer.end == Some(Ok(Finish::Cancelled)) && client.is_cancelled() {
            assert!(expected.tokens.starts_with(&answer.tokens), "{context}");
            assert!(expected.logprobs.starts_with(&answer.logprobs), "{context}");
        } else {
            assert_eq!(&answer, expected, "{context}");
        }
    }
    let stats = rig.stats();
    let ended: u64 = stats.finished.by_reason().map(|(_, count)| count).sum();
    assert_eq!(ended, calls.len() as u64);
    assert!(conditions.prefix_cache || stats.cached_tokens == 0);
    assert!(conditions.speculation || stats.drafted_tokens == 0);
    (stats, rig.overlapped_steps())
}

#[test]
fn every_request_ends_once_with_the_reference_answer_and_no_page_leaks() {
    check_many(Pool::Pages);
}

#[test]
fn the_same_with_recurrent_layers() {
    check_many(Pool::States);
}

#[test]
fn the_same_with_a_sliding_window() {
    check_many(Pool::Windows);
}

fn check_many(pool: Pool) {
    let runs: Vec<_> = (0..200).map(|seed| check(seed, pool)).collect();
    let often = |what: &str, count: &dyn Fn(&(Stats, usize)) -> u64| {
        let seen = runs.iter().filter(|run| count(run) > 0).count();
        assert!(seen >= runs.len() / 5, "only {seen} runs had {what}");
    };
    often("a cache hit", &|(stats, _)| stats.cached_tokens);
    often("a preemption", &|(stats, _)| stats.preemptions);
    often("an accepted draft", &|(stats, _)| stats.accepted_tokens);
    often("a rejected draft", &|(stats, _)| stats.drafted_tokens - stats.accepted_tokens);
    often("overlapped steps", &|&(_, overlapped)| overlapped as u64);
    for (index, reason) in
        ["an end token", "a stop word", "a full length", "a hang-up"].iter().enumerate()
    {
        often(reason, &|(stats, _)| stats.finished.by_reason().nth(index).unwrap().1);
    }
}
