//! A model's hyperparameters: everything that the decoder needs apart from the weights.

use crate::Dtype;

#[derive(Clone, Debug, PartialEq)]
pub struct Spec {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub context_length: usize,
    pub attention: AttentionSpec,
    /// Only a model with recurrent layers has this.
    pub delta_net: Option<DeltaNetSpec>,
    /// Multiplies each token's embedding.
    pub embedding_scale: f32,
    /// Attention and feed-forward both read the layer's input, rather than one after the other.
    pub parallel_residual: bool,
    /// The type in which the checkpoint holds its matrices.
    pub stored: Dtype,
}

/// Attention's shape. Its input rows are `[queries | keys | values]`, with the heads in order in
/// each part.
#[derive(Clone, Debug, PartialEq)]
pub struct AttentionSpec {
    pub heads: usize,
    pub kv_heads: usize,
    /// The size of a query or key head.
    pub key_size: usize,
    /// The size of a value or output head.
    pub value_size: usize,
    /// This is set for latent attention. A row then has no values part, and each value is the start
    /// of its normed key.
    pub values_in_keys: bool,
    pub rope: Option<Rope>,
    /// If this is set, sliding-window layers use it instead of `rope`. It rotates the same
    /// dimensions.
    pub window_rope: Option<Rope>,
    pub query_growth: Option<QueryGrowth>,
}

/// Scales queries by the logarithm of their position, so that a long context does not flatten the
/// scores (`llama_4_scaling_beta`).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QueryGrowth {
    pub rate: f32,
    /// The scale changes once in this many positions.
    pub period: usize,
}

impl AttentionSpec {
    /// Attention with no rotary embedding.
    pub fn plain(heads: usize, kv_heads: usize, size: usize) -> Self {
        Self {
            heads,
            kv_heads,
            key_size: size,
            value_size: size,
            values_in_keys: false,
            rope: None,
            window_rope: None,
            query_growth: None,
        }
    }

    pub fn rope_of(&self, window: Option<usize>) -> Option<&Rope> {
        window.and(self.window_rope.as_ref()).or(self.rope.as_ref())
    }

    pub fn query_scale(&self, position: usize) -> f32 {
        let scale =
            |QueryGrowth { rate, period }| 1.0 + rate * ((position / period) as f32).ln_1p();
        self.query_growth.map_or(1.0, scale)
    }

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

/// Gated DeltaNet reads rows of `[gates | queries | keys | values | strengths | steps]`. The last two
/// have one number for each value head. Queries, keys and values first pass a short convolution.
///
/// Each value head has a state, which is a matrix `S` from keys to values. For each token in turn:
///
/// ```text
/// decay = exp(rate * softplus(step + step_bias))
/// delta = sigmoid(strength) * (value - decay * Sᵀ key)
/// S     = decay * S + key deltaᵀ
/// out   = norm(Sᵀ query) * silu(gate)
/// ```
///
/// Keys are scaled to the length 1, and queries to `1 / sqrt(key_size)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaNetSpec {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    /// The convolution's kernel size: the number of tokens that it sees, including the current one.
    pub taps: usize,
    /// Whether value heads are assigned to key heads round-robin, as in a GGUF. Otherwise adjacent
    /// value heads share a key head.
    pub is_tiled: bool,
}

impl DeltaNetSpec {
    pub const MOST_TAPS: usize = 8;
    /// Added to a query's or key's squared length.
    pub const EPSILON: f32 = 1e-6;

    /// How many value heads share a key head.
    pub fn group_size(&self) -> usize {
        self.value_heads / self.key_heads
    }

    /// The index of the `member`-th value head that uses `key_head`.
    pub fn value_head(&self, key_head: usize, member: usize) -> usize {
        match self.is_tiled {
            true => member * self.key_heads + key_head,
            false => key_head * self.group_size() + member,
        }
    }

    pub fn key_width(&self) -> usize {
        self.key_heads * self.key_size
    }

    /// The total width of the values. The gates and the output have the same width.
    pub fn value_width(&self) -> usize {
        self.value_heads * self.value_size
    }

    /// The total width of the queries, keys and values.
    pub fn convolved_width(&self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    /// The width of an input row without its gates, which is what a state's journal stores for a
    /// token.
    pub fn journal_width(&self) -> usize {
        self.convolved_width() + 2 * self.value_heads
    }

    pub fn input_width(&self) -> usize {
        self.value_width() + self.journal_width()
    }
}

/// The rotary embedding. It rotates pairs among `2 * frequencies.len()` dimensions of each query
/// and key head, starting at `offset`.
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
    /// This is added to the scores when choosing experts, but not when weighting them. It may be
    /// empty.
    pub choice_bias: Vec<f32>,
    /// The experts form this many equal groups, of which the best `groups_kept` are eligible.
    pub groups: usize,
    pub groups_kept: usize,
    /// A group is ranked by the sum of this many of its highest scores.
    pub group_best: usize,
    /// Whether the chosen scores are divided by their sum.
    pub normalise: bool,
    /// The final weights are multiplied by this.
    pub scale: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    Softmax,
    Sigmoid,
}
