//! Beam search, ranked as in FasterTransformer.
//!
//! In each round, every unfinished beam goes through the scheduler as a sequence that needs one
//! row. Beams find their pages in the prefix cache like any other sequence, so they share their
//! common prefix, and a search can run in as few pages as one beam needs.

use std::sync::Arc;

use wingbeat_core::{Beam, BeamSearch, Event, Finish, Logprobs, ValidRequest};

use crate::output::reply::Reply;
use crate::sample::SamplingState;

pub struct Search {
    pub reply: Reply,
    pub prompt_logprobs: Vec<Logprobs>,
    request: Arc<ValidRequest>,
    settings: BeamSearch,
    beams: Vec<Hypothesis>,
    /// The likeliest next tokens of each beam that this round has computed.
    candidates: Vec<Option<Vec<(u32, f32)>>>,
}

#[derive(Clone)]
pub struct Hypothesis {
    /// The prompt, followed by the output.
    pub tokens: Vec<u32>,
    pub sampling: SamplingState,
    logprobs: Vec<f32>,
    total: f32,
    finish: Option<Finish>,
}

impl Search {
    pub fn new(
        request: Arc<ValidRequest>,
        settings: BeamSearch,
        sampling: SamplingState,
        reply: Reply,
    ) -> Self {
        let tokens = request.prompt.to_vec();
        let root = Hypothesis { tokens, sampling, logprobs: Vec::new(), total: 0.0, finish: None };
        let (beams, candidates) = (vec![root], vec![None]);
        Self { reply, prompt_logprobs: Vec::new(), request, settings, beams, candidates }
    }

    /// Records one beam's likeliest next tokens. Once the whole round has reported, this returns
    /// the next round's beams with their indices, or sends the answer if all have finished.
    pub fn report(&mut self, beam: usize, top: &[(u32, f32)]) -> Vec<(usize, Hypothesis)> {
        self.candidates[beam] = Some(top.to_vec());
        let mut round = self.beams.iter().zip(&self.candidates);
        if round.any(|(beam, top)| beam.finish.is_none() && top.is_none()) {
            return Vec::new();
        }
        self.beams = self.select();
        self.candidates = vec![None; self.beams.len()];
        let open = self.beams.iter().enumerate().filter(|(_, beam)| beam.finish.is_none());
        let open: Vec<_> = open.map(|(index, beam)| (index, beam.clone())).collect();
        if open.is_empty() {
            self.answer();
        }
        open
    }

    /// Answers a request that asks for no tokens.
    pub fn answer_empty(&mut self) {
        self.beams = vec![self.beams[0].clone(); self.settings.width];
        self.answer();
    }

    /// Chooses the next round's beams. A finished beam competes with its final score. Ties go to
    /// the better parent, and then to the likelier token.
    fn select(&self) -> Vec<Hypothesis> {
        let BeamSearch { width, diversity_rate, .. } = self.settings;
        let mut ranked = Vec::new();
        for (beam, top) in self.beams.iter().zip(&self.candidates) {
            let Some(top) = top else {
                ranked.push((self.score(beam.total, beam.tokens.len()), beam, None));
                continue;
            };
            for (rank, &(token, logprob)) in top.iter().enumerate() {
                let score = self.score(beam.total + logprob, beam.tokens.len() + 1);
                let bonus = f64::from(diversity_rate) * (rank % width) as f64;
                ranked.push((score + bonus, beam, Some((token, logprob))));
            }
        }
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        let best = ranked.into_iter().take(width);
        best.map(|(_, parent, next)| {
            let mut beam = parent.clone();
            if let Some((token, logprob)) = next {
                beam.tokens.push(token);
                beam.sampling.push(token);
                beam.logprobs.push(logprob);
                beam.total += logprob;
                beam.finish = beam.sampling.finish(&beam.tokens);
            }
            beam
        })
        .collect()
    }

    fn score(&self, total: f32, length: usize) -> f64 {
        f64::from(total) / (length as f64).powf(self.settings.length_penalty.into())
    }

    fn answer(&mut self) {
        let mut beams = std::mem::take(&mut self.beams);
        let score = |beam: &Hypothesis| self.score(beam.total, beam.tokens.len());
        beams.sort_by(|a, b| score(b).total_cmp(&score(a)));
        let finish = beams[0].finish.unwrap_or(Finish::Length);
        let beams = beams.into_iter().map(|mut beam| Beam {
            tokens: beam.tokens.split_off(self.request.prompt.len()),
            logprobs: beam.logprobs,
        });
        self.reply.send(Event {
            beams: beams.collect(),
            prompt_logprobs: std::mem::take(&mut self.prompt_logprobs),
            end: Some(Ok(finish)),
            ..Event::default()
        });
    }
}
