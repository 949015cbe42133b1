//! A reference implementation of a request, with no pages, steps or cached state. Each token is
//! computed from the whole context.

use wingbeat_core::{Beam, BeamSearch, Finish, Logprobs, Request, random_bits};
use wingbeat_device::{
    Adjustment, Draw, Outcome, Pick, Report, Sample, Step, sampling, write_mask,
};

use super::Answer;
use super::toy::{Model, VOCAB};

pub fn answer(model: Model, request: &Request) -> Answer {
    let mut answer = Answer::default();
    if let Some(top) = request.prompt_logprobs {
        let report = Report { top, adjusted_at: None };
        let score = |at: usize| {
            let given = Pick::Given(request.prompt[at]);
            next(model, &Request::default(), &request.prompt[..at], given, report).1
        };
        answer.prompt_logprobs = (1..request.prompt.len()).map(score).collect();
    }
    if let Some(search) = &request.beam_search {
        let (beams, finish) = search_beams(model, request, search);
        return Answer { beams, end: Some(Ok(finish)), ..answer };
    }
    let mut tokens = request.prompt.to_vec();
    while finish(request, &tokens).is_none() {
        let report = Report { top: request.logprobs.unwrap_or(0), adjusted_at: None };
        let (token, logprobs) = next(model, request, &tokens, pick(request, &tokens), report);
        tokens.push(token);
        answer.tokens.push(token);
        answer.logprobs.extend(request.logprobs.map(|_| logprobs));
    }
    Answer { end: finish(request, &tokens).map(Ok), ..answer }
}

fn finish(request: &Request, tokens: &[u32]) -> Option<Finish> {
    let output = &tokens[request.prompt.len()..];
    match output.last() {
        Some(last) if request.end_tokens.contains(last) => Some(Finish::EndToken),
        Some(_) if request.stop_words.iter().any(|word| tokens.ends_with(word)) => {
            Some(Finish::StopWord)
        }
        _ => (output.len() == request.max_tokens).then_some(Finish::Length),
    }
}

fn pick(request: &Request, tokens: &[u32]) -> Pick {
    let sampling = &request.sampling;
    let output = tokens[request.prompt.len()..].iter();
    let top_p = output.fold(sampling.top_p, |top_p, &token| match &sampling.top_p_decay {
        Some(decay) if decay.reset_token != Some(token) => (top_p * decay.factor).max(decay.floor),
        _ => sampling.top_p,
    });
    // Unlike a draw, greedy decoding does not leave a tie to the seed.
    if sampling.temperature == 0.0 || sampling.top_k == 1 || top_p == 0.0 {
        return Pick::Best;
    }
    Pick::Draw(Draw {
        temperature: sampling.temperature,
        top_k: sampling.top_k,
        top_p,
        min_p: sampling.min_p,
        random_bits: random_bits(sampling.seed, tokens.len()),
    })
}

fn next(
    model: Model,
    request: &Request,
    tokens: &[u32],
    pick: Pick,
    report: Report,
) -> (u32, Logprobs) {
    let (prompt, output) = tokens.split_at(request.prompt.len());
    let leaving = |state| request.opening.iter().filter(move |edge| edge.from == state);
    let state = output.iter().try_fold(0, |state, &token| {
        leaving(state).find(|edge| edge.token == token).map(|edge| edge.to)
    });
    let mut allowed: Vec<u32> = state.into_iter().flat_map(leaving).map(|e| e.token).collect();
    if let Some(grammar) = &request.grammar {
        let mut matcher = super::grammars::plain_matcher(&grammar.source);
        output.iter().for_each(|&token| matcher.consume_token(token).unwrap());
        allowed.extend(matcher.compute_mask_or_eos().unwrap().iter());
    }
    let mut mask = Vec::new();
    write_mask(allowed.iter().copied(), &mut mask);
    let banned = |token: u32| {
        let longer = [tokens, &[token]].concat();
        request.bad_words.iter().any(|word| longer.ends_with(word))
            || (output.len() < request.min_tokens && request.end_tokens.contains(&token))
    };
    let bans_apply = allowed.is_empty() || !allowed.iter().all(|&token| banned(token));
    let sampling = &request.sampling;
    let adjustments = (0..VOCAB as u32).map(|token| {
        let biases = sampling.logit_bias.iter().filter(|&&(id, _)| id == token);
        let count = output.iter().filter(|&&id| id == token).count();
        let present = count > 0 || (sampling.presence_counts_prompt && prompt.contains(&token));
        let add = biases.map(|&(_, bias)| bias).sum::<f32>()
            - f32::from(present) * sampling.presence_penalty
            - count as f32 * sampling.frequency_penalty;
        let add = if bans_apply && banned(token) { f32::NEG_INFINITY } else { add };
        Adjustment { token, repeated: tokens.contains(&token), add }
    });
    let sample = Sample {
        row: 0,
        pick,
        repetition_penalty: sampling.repetition_penalty,
        adjustments: 0..VOCAB,
        if_input: 0..0,
        allowed: 0..mask.len(),
        report: Some(report),
    };
    let step = Step { adjustments: adjustments.collect(), allowed: mask, ..Step::default() };
    let mut outcome = Outcome::default();
    sampling::sample(
        &step,
        &sample,
        tokens[tokens.len() - 1],
        &model.logits(tokens),
        f32::exp,
        &mut outcome,
    );
    let picked = &outcome.picks[0];
    (picked.token.unwrap(), Logprobs { chosen: picked.logprob, top: outcome.top })
}

fn search_beams(model: Model, request: &Request, search: &BeamSearch) -> (Vec<Beam>, Finish) {
    let whole = |beam: &Beam| [&request.prompt[..], &beam.tokens].concat();
    let score = |beam: &Beam| {
        let length = whole(beam).len() as f64;
        f64::from(beam.logprobs.iter().sum::<f32>()) / length.powf(search.length_penalty.into())
    };
    let temperature = Some(request.sampling.temperature).filter(|&t| t > 0.0).or(Some(1.0));
    let report = Report { top: 2 * search.width, adjusted_at: temperature };
    let copies = if request.max_tokens == 0 { search.width } else { 1 };
    let mut beams = vec![Beam { tokens: Vec::new(), logprobs: Vec::new() }; copies];
    while beams.iter().any(|beam| finish(request, &whole(beam)).is_none()) {
        let mut candidates = Vec::new();
        for beam in beams {
            if finish(request, &whole(&beam)).is_some() {
                candidates.push((score(&beam), beam));
                continue;
            }
            let (_, Logprobs { top, .. }) = next(model, request, &whole(&beam), Pick::Best, report);
            for (rank, (token, logprob)) in top.into_iter().enumerate() {
                let mut child = beam.clone();
                child.tokens.push(token);
                child.logprobs.push(logprob);
                let bonus = f64::from(search.diversity_rate) * (rank % search.width) as f64;
                candidates.push((score(&child) + bonus, child));
            }
        }
        candidates.sort_by(|a, b| b.0.total_cmp(&a.0));
        beams = candidates.into_iter().take(search.width).map(|(_, beam)| beam).collect();
    }
    beams.sort_by(|a, b| score(b).total_cmp(&score(a)));
    let finish = finish(request, &whole(&beams[0])).unwrap();
    (beams, finish)
}
