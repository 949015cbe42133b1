//! The shape of a model: all that steers the decoder, apart from the weights themselves.

use super::Dtype;

#[derive(Clone, Debug, PartialEq)]
pub struct Spec {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub context_length: usize,
    pub attention: AttentionSpec,
    /// Attention and feed-forward both read the layer's input, rather than one after the other.
    pub parallel_residual: bool,
    /// The type in which the checkpoint holds its matrices.
    pub stored: Dtype,
}

/// Attention reads rows of `[queries | keys | values]`, head after head within each part.
#[derive(Clone, Debug, PartialEq)]
pub struct AttentionSpec {
    pub heads: usize,
    pub kv_heads: usize,
    /// The size of a query or key head.
    pub key_size: usize,
    /// The size of a value or output head.
    pub value_size: usize,
    /// Latent attention: a row has no values part, and a value is the start of its normed key.
    pub values_in_keys: bool,
    pub rope: Option<Rope>,
}

impl AttentionSpec {
    pub fn group_size(&self) -> usize {
        self.heads / self.kv_heads
    }

    pub fn query_width(&self) -> usize {
        self.heads * self.key_size
    }

    pub fn key_width(&self) -> usize {
        self.kv_heads * self.key_size
    }

    pub fn input_width(&self) -> usize {
        let values = if self.values_in_keys { 0 } else { self.kv_heads * self.value_size };
        self.query_width() + self.key_width() + values
    }

    pub fn output_width(&self) -> usize {
        self.heads * self.value_size
    }
}

/// Turns pairs among `2 * frequencies.len()` dimensions of each query and key, from `offset` on.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub offset: usize,
    pub pairing: Pairing,
    /// Radians per position, with any context scaling applied.
    pub frequencies: Vec<f32>,
    /// Multiplies both cosine and sine.
    pub scale: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// (i, i + pairs), as in Llama.
    Halves,
    /// (2i, 2i + 1), as in GPT-J.
    Adjacent,
}

impl Rope {
    /// The angle is rounded to `f32`, as it was when the model was trained.
    pub fn cos_sin(&self, position: usize, pair: usize) -> (f32, f32) {
        let (sin, cos) = f64::from(position as f32 * self.frequencies[pair]).sin_cos();
        (cos as f32 * self.scale, sin as f32 * self.scale)
    }

    /// The two dimensions of a head that make up `pair`.
    pub fn dimensions(&self, pair: usize) -> (usize, usize) {
        match self.pairing {
            Pairing::Halves => (self.offset + pair, self.offset + pair + self.frequencies.len()),
            Pairing::Adjacent => (self.offset + 2 * pair, self.offset + 2 * pair + 1),
        }
    }
}

/// How a row picks its experts. Ties go to the lower index.
#[derive(Clone, Debug, PartialEq)]
pub struct Routing {
    pub experts: usize,
    /// How many experts each row uses.
    pub chosen: usize,
    pub scoring: Scoring,
    /// Added to the scores for choosing, but not for weighting. Empty for none.
    pub choice_bias: Vec<f32>,
    /// The experts form this many equal groups, of which the best `groups_kept` are eligible.
    pub groups: usize,
    pub groups_kept: usize,
    /// A group ranks by the sum of its best this many scores.
    pub group_best: usize,
    /// Whether the chosen scores are divided by their sum.
    pub normalise: bool,
    /// Multiplies the weights last.
    pub scale: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    Softmax,
    Sigmoid,
}
