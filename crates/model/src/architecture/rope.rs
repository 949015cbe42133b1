//! Computes the rotary embedding's (RoPE) frequencies from a config.

use std::f32::consts::TAU;

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::checkpoint::config::Config;
use crate::{Pairing, QueryGrowth, Rope};

/// This is above the longest context that any model claims.
const MAX_CONTEXT: usize = 1 << 24;
const FULL: &str = "full_attention";
const SLIDING: &str = "sliding_attention";

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Default,
    Linear,
    /// Dynamic scaling only takes effect beyond the stated context length, which is never exceeded.
    Dynamic,
    Llama3,
    Yarn,
}

pub fn context_length(config: &Config) -> Result<usize> {
    let settings = RopeSettings::read(config)?;
    let stated = settings.stated_context()?;
    // Qwen's recipe for a long context adds YaRN and leaves the stated length as it was.
    let stretched = match settings.kind()? {
        Kind::Yarn => (settings.original_context()? * settings.factor()?) as usize,
        _ => 0,
    };
    Ok(stated.max(stretched.min(MAX_CONTEXT)))
}

/// The rotary embedding of the first `size` dimensions of a head.
pub fn read(config: &Config, size: usize, pairing: Pairing) -> Result<Rope> {
    of_layers(config, FULL, size, pairing)
}

/// Like [`read`], for the sliding-window layers, if they have their own settings.
pub fn read_for_windows(config: &Config, size: usize, pairing: Pairing) -> Result<Option<Rope>> {
    let has_own = config.section("rope_parameters")?.is_some_and(|all| all.states(SLIDING));
    has_own.then(|| of_layers(config, SLIDING, size, pairing)).transpose()
}

pub fn query_growth(config: &Config) -> Result<Option<QueryGrowth>> {
    let settings = RopeSettings::read(config)?;
    let rate = settings.anywhere(|place| place.within("llama_4_scaling_beta", 0.0..=1e3))?;
    let period = (settings.original_context()? as usize).max(1);
    Ok(rate.map(|rate| QueryGrowth { rate, period }))
}

fn of_layers(config: &Config, layer_type: &str, size: usize, pairing: Pairing) -> Result<Rope> {
    let settings = RopeSettings::of_layers(config, layer_type)?;
    let mut rope = plain(settings.base()?, size, pairing)?;
    match settings.kind()? {
        Kind::Default | Kind::Dynamic => {}
        Kind::Linear => settings.interpolate(&mut rope, |_, _| 1.0)?,
        Kind::Llama3 => settings.llama3(&mut rope)?,
        Kind::Yarn => settings.yarn(&mut rope)?,
    }
    // A GGUF stores Llama 3's scaling as precomputed divisors.
    let key = "rope_divisors";
    if let Some(divisors) = config.get::<Vec<f32>>(key)? {
        let fit = divisors.len() == size / 2 && divisors.iter().all(|&divisor| divisor > 1e-6);
        ensure!(fit, config.fault(key, "each pair of a head needs one, above 0"));
        rope.frequencies
            .iter_mut()
            .zip(divisors)
            .for_each(|(frequency, divisor)| *frequency /= divisor);
    }
    Ok(rope)
}

pub fn plain(base: f32, size: usize, pairing: Pairing) -> Result<Rope> {
    ensure!(size > 0 && size.is_multiple_of(2), "{size} rotary dimensions do not make pairs");
    let frequency = |pair: usize| 1.0 / base.powf((2 * pair) as f32 / size as f32);
    Ok(Rope { offset: 0, pairing, frequencies: (0..size / 2).map(frequency).collect(), scale: 1.0 })
}

/// The fraction of each head's dimensions that is rotated (`partial_rotary_factor`).
pub fn share(config: &Config) -> Result<f64> {
    let key = "partial_rotary_factor";
    Ok(RopeSettings::read(config)?.anywhere(|place| place.within(key, 0.0..=1.0))?.unwrap_or(1.0))
}

/// The factor that DeepSeek applies to attention scores to compensate for an extended context.
pub fn score_correction(config: &Config) -> Result<f32> {
    let settings = RopeSettings::read(config)?;
    Ok(match settings.weight("mscale_all_dim")? {
        Some(weight) if settings.kind()? != Kind::Default => settings.magnitude(weight)?.powi(2),
        _ => 1.0,
    })
}

/// `transformers` 4 writes `rope_scaling` beside the other fields; 5 puts all in `rope_parameters`.
struct RopeSettings<'a> {
    config: &'a Config,
    parameters: Config,
    scaling: Config,
}

impl<'a> RopeSettings<'a> {
    fn read(config: &'a Config) -> Result<Self> {
        Self::of_layers(config, FULL)
    }

    /// The parameters may be given once for each type of layer.
    fn of_layers(config: &'a Config, layer_type: &str) -> Result<Self> {
        let own = |key| -> Result<Option<Config>> {
            let Some(all) = config.section(key)? else { return Ok(None) };
            let is_nested = all.states(FULL) || all.states(SLIDING);
            if is_nested { all.section(layer_type) } else { Ok(Some(all)) }
        };
        // A config in the older format must not inherit its family's default `rope_parameters`.
        let is_older = !config.states("rope_parameters") && config.states("rope_theta");
        let parameters = own("rope_parameters")?.filter(|_| !is_older).unwrap_or_default();
        let scaling = own("rope_scaling")?.unwrap_or(parameters.clone());
        Ok(Self { config, parameters, scaling })
    }

    fn kind(&self) -> Result<Kind> {
        let key = if self.scaling.states("rope_type") { "rope_type" } else { "type" };
        Ok(self.scaling.get(key)?.unwrap_or(Kind::Default))
    }

    fn base(&self) -> Result<f32> {
        Ok(self.anywhere(|place| place.within("rope_theta", 1.001..=1e30))?.unwrap_or(10_000.0))
    }

    /// Looks a field up in all three places, since long-context recipes tell users to add
    /// `rope_scaling` to either format of config.
    fn anywhere<T>(&self, read: impl Fn(&Config) -> Result<Option<T>>) -> Result<Option<T>> {
        Ok(read(&self.scaling)?.or(read(&self.parameters)?).or(read(self.config)?))
    }

    fn stated_context(&self) -> Result<usize> {
        let key = "max_position_embeddings";
        self.config.within(key, 1..=MAX_CONTEXT)?.map_or_else(|| self.config.require(key), Ok)
    }

    fn original_context(&self) -> Result<f32> {
        let key = "original_max_position_embeddings";
        let original = self.config.positive(key)?.or(self.scaling.positive(key)?);
        Ok(original.unwrap_or(self.stated_context()? as f32))
    }

    fn factor(&self) -> Result<f32> {
        match self.scaling.positive("factor")? {
            Some(factor) => Ok(factor),
            None if self.kind()? == Kind::Yarn => {
                Ok(self.stated_context()? as f32 / self.original_context()?)
            }
            None => self.scaling.require("factor"),
        }
    }

    /// Reads a coefficient. A value of zero counts as absent.
    fn weight(&self, key: &str) -> Result<Option<f32>> {
        Ok(self.scaling.within(key, 0.0..=1e6)?.filter(|&weight| weight > 0.0))
    }

    fn magnitude(&self, weight: f32) -> Result<f32> {
        Ok(1.0 + 0.1 * weight * self.factor()?.max(1.0).ln())
    }

    /// Interpolates each frequency towards `frequency / factor`, by the fraction
    /// `share(pair, frequency)`.
    fn interpolate(&self, rope: &mut Rope, share: impl Fn(f32, f32) -> f32) -> Result<()> {
        let factor = self.factor()?;
        for (pair, frequency) in rope.frequencies.iter_mut().enumerate() {
            let share = share(pair as f32, *frequency).clamp(0.0, 1.0);
            *frequency = *frequency / factor * share + *frequency * (1.0 - share);
        }
        Ok(())
    }

    fn llama3(&self, rope: &mut Rope) -> Result<()> {
        let bound = |key| self.scaling.positive(key)?.map_or_else(|| self.scaling.require(key), Ok);
        let (low, high): (f32, f32) = (bound("low_freq_factor")?, bound("high_freq_factor")?);
        let context = self.original_context()?;
        let span = (high - low).max(f32::EPSILON);
        self.interpolate(rope, |_, frequency| (high - context * frequency / TAU) / span)
    }

    fn yarn(&self, rope: &mut Rope) -> Result<()> {
        let size = 2.0 * rope.frequencies.len() as f32;
        let (context, base) = (self.original_context()?, self.base()?);
        let pair_with_rotations =
            |turns: f32| size * (context / (turns * TAU)).ln() / (2.0 * base.ln());
        let mut low = pair_with_rotations(self.weight("beta_fast")?.unwrap_or(32.0));
        let mut high = pair_with_rotations(self.weight("beta_slow")?.unwrap_or(1.0));
        if self.scaling.get("truncate")? != Some(false) {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.clamp(0.0, 1e9), high.min(size - 1.0));
        let span = if high == low { 0.001 } else { high - low };
        self.interpolate(rope, |pair, _| (pair - low) / span)?;
        let weights = (self.weight("mscale")?, self.weight("mscale_all_dim")?);
        rope.scale = match (self.scaling.positive("attention_factor")?, weights) {
            (Some(scale), _) => scale,
            (None, (Some(own), Some(all))) => self.magnitude(own)? / self.magnitude(all)?,
            (None, _) => self.magnitude(1.0)?,
        };
        Ok(())
    }
}
