//! What a request gets for the settings that it leaves out.

use wingbeat_core::Sampling;
use wingbeat_model::SamplingDefaults;
use wingbeat_text::BegunLines;

use super::job::Settings;

const SUGGESTION_TEMPERATURE: f32 = 0.2;

/// What the server's flags say.
#[derive(Clone, Copy, Default)]
pub struct Defaults {
    /// The most tokens in a prompt that is laid out for a cursor. With `None`, the generator chooses.
    pub editor_context: Option<usize>,
    pub begun_lines: Option<BegunLines>,
    /// Whether the server leaves an editor's pauses unused, and computes only what is asked for.
    pub no_precompute: bool,
    pub temperature: Option<f32>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// Text to insert at a cursor.
    Suggestion,
    /// A copy of a window of the file, with the next edit made.
    NextEdit,
    Other,
}

impl Defaults {
    /// What was asked for, and the server's or the model's defaults for the rest.
    pub fn sampling(
        &self,
        model: &SamplingDefaults,
        asked: &Settings,
        purpose: Purpose,
    ) -> Sampling {
        let temperature = match purpose {
            Purpose::Suggestion => self.temperature.unwrap_or(SUGGESTION_TEMPERATURE),
            // An unlucky draw would change a line that the user wrote.
            Purpose::NextEdit => 0.0,
            Purpose::Other => self.temperature.or(model.temperature).unwrap_or(1.0),
        };
        // A chat model's penalty would count against every name in the file.
        let penalty = |own: Option<f32>| own.filter(|_| purpose == Purpose::Other);
        Sampling {
            temperature: asked.temperature.unwrap_or(temperature),
            top_k: asked.top_k.or(model.top_k).unwrap_or(0),
            top_p: asked.top_p.or(model.top_p).unwrap_or(1.0),
            min_p: asked.min_p.or(model.min_p).unwrap_or(0.0),
            repetition_penalty: asked
                .repetition_penalty
                .or(penalty(model.repetition_penalty))
                .unwrap_or(1.0),
            presence_penalty: asked
                .presence_penalty
                .or(penalty(model.presence_penalty))
                .unwrap_or(0.0),
            frequency_penalty: asked
                .frequency_penalty
                .or(penalty(model.frequency_penalty))
                .unwrap_or(0.0),
            logit_bias: asked.logit_bias.clone(),
            ..Sampling::default()
        }
    }
}
