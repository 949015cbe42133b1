//! Random requests that use every setting, and whose prompts overlap as an editor's do.

use fastrand::Rng;
use wingbeat_core::{BeamSearch, Priority, Request, Sampling, TopPDecay, Transition};

/// Requests use only the tokens below this, so that their stop words, bans and biases take effect.
const ALPHABET: u32 = 6;

pub struct Workload {
    pub random: Rng,
    /// The most tokens in a prompt and in an output.
    limits: (usize, usize),
    /// Earlier prompts with their answers. New prompts are made from prefixes of these.
    texts: Vec<Vec<u32>>,
}

impl Workload {
    pub fn new(seed: u64, prompt: usize, output: usize) -> Self {
        Self { random: Rng::with_seed(seed), limits: (prompt, output), texts: vec![Vec::new()] }
    }

    pub fn remember(&mut self, request: &Request, output: &[u32]) {
        self.texts.push([&request.prompt[..], output].concat());
    }

    pub fn request(&mut self) -> Request {
        let max_tokens = self.random.usize(self.limits.1 / 2..=self.limits.1);
        Request {
            prompt: self.prompt().into(),
            max_tokens: self.sometimes(10, |w| w.random.usize(..3)).unwrap_or(max_tokens),
            min_tokens: self.sometimes(3, |w| w.random.usize(..=max_tokens)).unwrap_or(0),
            sampling: self.sampling(),
            end_tokens: self.sometimes(3, |w| vec![w.token(), u32::MAX]).unwrap_or_default(),
            stop_words: self.sometimes(3, |w| w.words(2)).unwrap_or_default(),
            bad_words: self.sometimes(4, |w| w.words(1)).unwrap_or_default(),
            logprobs: Some(self.random.usize(..4)).filter(|_| self.random.usize(..4) > 0),
            prompt_logprobs: self.sometimes(3, |w| w.random.usize(..3)),
            opening: self.sometimes(6, Self::opening).unwrap_or_default(),
            grammar: None,
            prediction: Default::default(),
            beam_search: self.sometimes(10, |w| BeamSearch {
                width: w.random.usize(1..=3),
                length_penalty: w.among([0.0, 1.0, -0.5]),
                diversity_rate: w.among([0.0, 0.0, -0.3, 0.2]),
            }),
            cache_salt: self.sometimes(8, |w| vec![w.random.u8(..2)]).unwrap_or_default(),
            priority: Priority {
                is_editor: self.random.usize(..3) == 0,
                level: self.among([0, 0, 0, 1, 7]),
                group: self.among([0, 0, 1, 2]),
                sender: 1,
            },
        }
    }

    /// Often gives the request a prediction: its `output`, with some runs of tokens replaced.
    pub fn predict(&mut self, request: &mut Request, output: &[u32]) {
        let mut prediction = self.sometimes(2, |_| output.to_vec()).unwrap_or_default();
        for _ in 0..self.among([0, 0, 1, 3]) {
            let start = self.random.usize(..=prediction.len());
            let end = self.random.usize(start..=prediction.len().min(start + 4));
            let others: Vec<u32> = (0..self.random.usize(..4)).map(|_| self.token()).collect();
            prediction.splice(start..end, others);
        }
        request.prediction = prediction.into();
    }

    fn prompt(&mut self) -> Vec<u32> {
        let latest = self.texts.len().saturating_sub(4)..self.texts.len();
        let mut prompt = self.texts[self.random.usize(latest)].clone();
        let length = self.sometimes(2, |_| prompt.len().max(1));
        let length = length.unwrap_or(self.random.usize(1..=self.limits.0)).min(self.limits.0);
        prompt.truncate(self.sometimes(3, |w| w.random.usize(..=length)).unwrap_or(length));
        prompt.resize_with(length, || self.token());
        self.texts.push(prompt.clone());
        prompt
    }

    fn sampling(&mut self) -> Sampling {
        let mut sampling = Sampling {
            temperature: self.among([0.0, 0.0, 0.3, 1.0]),
            top_k: self.among([0, 0, 1, 3]),
            top_p: self.among([1.0, 1.0, 0.8, 0.0]),
            min_p: self.among([0.0, 0.0, 0.2]),
            seed: self.random.u64(..),
            top_p_decay: self.sometimes(8, |w| TopPDecay {
                factor: 0.8,
                floor: 0.3,
                reset_token: Some(w.token()),
            }),
            ..Sampling::default()
        };
        // Biasing a few tokens makes any model repeat itself, so that drafts are accepted.
        let favoured = self.among([0, 2, 3, ALPHABET]);
        sampling.logit_bias = (0..favoured).map(|_| (self.token(), 12.0)).collect();
        if self.random.usize(..3) == 0 {
            sampling.repetition_penalty = self.among([1.0, 1.3, 0.8]);
            sampling.presence_penalty = self.among([0.0, 0.7]);
            sampling.presence_counts_prompt = self.random.bool();
            sampling.frequency_penalty = self.among([0.0, 0.2, -0.1]);
        }
        sampling
    }

    fn opening(&mut self) -> Vec<Transition> {
        let edge = |_| {
            let from = self.random.u32(..3);
            Transition { from, token: self.token(), to: self.random.u32(from..5) }
        };
        (0..6).map(edge).collect()
    }

    fn words(&mut self, shortest: usize) -> Vec<Vec<u32>> {
        let word = |_| (0..self.random.usize(shortest..=4)).map(|_| self.token()).collect();
        (0..3).map(word).collect()
    }

    fn token(&mut self) -> u32 {
        self.random.u32(..ALPHABET)
    }

    pub fn among<T: Copy, const N: usize>(&mut self, options: [T; N]) -> T {
        options[self.random.usize(..N)]
    }

    fn sometimes<T>(&mut self, one_in: usize, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        (self.random.usize(..one_in) == 0).then(|| make(self))
    }
}
