//! Tests how much data a sequence's samples add to a step. The engine's main tests check their
//! results.

use wingbeat_core::{Bounds, Request, Sampling};

use super::*;

const PROMPT: usize = 2000;
const END_TOKENS: usize = 500;

/// The sampling state and the tokens after a prompt of distinct tokens followed by `output`.
fn after(output: &[u32], min_tokens: usize) -> (SamplingState, Vec<u32>) {
    let bounds = Bounds { vocab_size: 4000, context_length: 4000 };
    let request = Request {
        prompt: (0..PROMPT as u32).collect(),
        max_tokens: 100,
        min_tokens,
        end_tokens: (3000..).take(END_TOKENS).collect(),
        sampling: Sampling {
            repetition_penalty: 1.2,
            frequency_penalty: 0.1,
            ..Sampling::default()
        },
        ..Request::default()
    };
    let tokens = [&request.prompt, output].concat();
    let request = Arc::new(request.validate(bounds).unwrap());
    let mut state = SamplingState::new(request, bounds.vocab_size);
    output.iter().for_each(|&token| state.push(token));
    (state, tokens)
}

#[test]
fn a_draft_adds_only_its_own_draft_tokens_to_the_penalties() {
    let draft: Vec<u32> = (0..15).collect();
    let entries = PROMPT + END_TOKENS;
    for (min_tokens, adjustments) in [(0, PROMPT), (50, entries), (5, 2 * entries)] {
        let ((mut state, mut tokens), mut step) = (after(&[], min_tokens), Step::default());
        state.add_samples(&mut tokens, &draft, &[], PROMPT, 0, &mut step);
        assert_eq!((step.samples.len(), step.adjustments.len()), (16, adjustments));
        assert!(step.overrides.len() <= (1..=15).sum());
    }
}

#[test]
fn running_ahead_does_not_list_the_prompt_twice() {
    let ((mut state, mut tokens), mut step) = (after(&[7, 8, 7], 0), Step::default());
    state.add_samples(&mut tokens, &[], &[], PROMPT + 4, 0, &mut step);
    let if_input = step.adjustments[step.samples[0].if_input.clone()].iter();
    assert_eq!(if_input.map(|each| each.token).collect::<Vec<_>>(), [7, 8, u32::MAX]);
    assert_eq!(step.adjustments.len(), PROMPT + 3);
}
