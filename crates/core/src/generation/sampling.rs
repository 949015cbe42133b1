use super::Error;

/// How a request picks each token. The default is greedy, with nothing adjusted.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// A temperature of 0 is greedy.
    pub temperature: f32,
    /// A value of 0 turns this filter off.
    pub top_k: u32,
    /// A value of 1 turns this filter off, and 0 keeps only the best token.
    pub top_p: f32,
    /// A value of 0 turns this filter off.
    pub min_p: f32,
    pub seed: u64,
    /// For tokens in the prompt or output, this divides a positive logit and multiplies a negative.
    pub repetition_penalty: f32,
    /// This is subtracted once from each token that is in the output.
    pub presence_penalty: f32,
    /// Whether `presence_penalty` also counts the prompt, as FasterTransformer's does.
    pub presence_counts_prompt: bool,
    /// This is subtracted from a token for each time that it is in the output.
    pub frequency_penalty: f32,
    /// Each bias is added to its token's logit.
    pub logit_bias: Vec<(u32, f32)>,
    pub top_p_decay: Option<TopPDecay>,
}

/// After each token, top-p is multiplied by `factor`, down to `floor`. `reset_token` restores it.
#[derive(Clone, Debug, PartialEq)]
pub struct TopPDecay {
    pub factor: f32,
    pub floor: f32,
    pub reset_token: Option<u32>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: 0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            presence_counts_prompt: false,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
            top_p_decay: None,
        }
    }
}

/// This is far above any useful penalty or bias, and low enough that no logit overflows.
const MAX_ADJUSTMENT: f32 = 1e4;

impl Sampling {
    pub(super) fn validate(&self) -> Result<(), Error> {
        within("temperature", self.temperature, 0.0, f32::MAX)?;
        within("top_p", self.top_p, 0.0, 1.0)?;
        within("min_p", self.min_p, 0.0, 1.0)?;
        within(
            "repetition_penalty",
            self.repetition_penalty,
            1.0 / MAX_ADJUSTMENT,
            MAX_ADJUSTMENT,
        )?;
        within("presence_penalty", self.presence_penalty, -MAX_ADJUSTMENT, MAX_ADJUSTMENT)?;
        within("frequency_penalty", self.frequency_penalty, -MAX_ADJUSTMENT, MAX_ADJUSTMENT)?;
        for &(_, bias) in &self.logit_bias {
            within("logit_bias", bias, -MAX_ADJUSTMENT, MAX_ADJUSTMENT)?;
        }
        if let Some(decay) = &self.top_p_decay {
            within("top_p_decay", decay.factor, 0.0, 1.0)?;
            within("top_p_min", decay.floor, 0.0, 1.0)?;
        }
        Ok(())
    }
}

/// Refuses a value outside the range, and NaN.
pub(super) fn within(field: &'static str, value: f32, low: f32, high: f32) -> Result<(), Error> {
    if (low..=high).contains(&value) {
        return Ok(());
    }
    let range =
        if high == f32::MAX { format!("{low} or more") } else { format!("from {low} to {high}") };
    Err(Error::invalid(field, format!("must be a finite number, {range}, not {value}")))
}

/// The random bits that pick the token at `position`. They depend on nothing else, so neither
/// batching nor speculation nor preemption can change a draw.
pub fn random_bits(seed: u64, position: usize) -> u64 {
    // This is SplitMix64's finaliser. It runs once to spread nearby seeds, and once on the counter.
    fn mix(mut x: u64) -> u64 {
        x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ (x >> 31)
    }
    mix(mix(seed).wrapping_add((position as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}
