//! Every tensor's name, type and shape. `docs/triton.md` says what each means.

use wingbeat_core::Error;

use super::spec::DataType::{Bool, Bytes, F32, I32, U32, U64};
pub use super::spec::TensorSpec;

/// The most rows in one request, as in FauxPilot's configs.
pub const MAX_ROWS: usize = 1024;

impl TensorSpec {
    pub fn is_optional_input(&self) -> bool {
        INPUTS[REQUIRED_INPUTS..].contains(&self) || text::INPUTS[1..].contains(&self)
    }
}

macro_rules! specs {
    ($all:ident { $($spec:ident = $name:literal $data_type:ident $dims:expr;)* }) => {
        $(pub const $spec: &TensorSpec = &TensorSpec { name: $name, data_type: $data_type, dims: &$dims };)*
        pub const $all: &[&TensorSpec] = &[$($spec),*];
    };
}

/// This many inputs at the start of [`INPUTS`] are required.
const REQUIRED_INPUTS: usize = 3;

specs!(INPUTS {
    // FauxPilot's proxy sends these.
    INPUT_IDS = "input_ids" U32 [-1];
    INPUT_LENGTHS = "input_lengths" U32 [1];
    REQUEST_OUTPUT_LEN = "request_output_len" U32 [-1];
    START_ID = "start_id" U32 [1];
    END_ID = "end_id" U32 [1];
    RUNTIME_TOP_K = "runtime_top_k" U32 [1];
    RUNTIME_TOP_P = "runtime_top_p" F32 [1];
    TEMPERATURE = "temperature" F32 [1];
    REPETITION_PENALTY = "repetition_penalty" F32 [1];
    RANDOM_SEED = "random_seed" I32 [1];
    IS_RETURN_LOG_PROBS = "is_return_log_probs" Bool [1];
    BEAM_WIDTH = "beam_width" U32 [1];
    LEN_PENALTY = "len_penalty" F32 [1];
    BEAM_SEARCH_DIVERSITY_RATE = "beam_search_diversity_rate" F32 [1];
    BAD_WORDS_LIST = "bad_words_list" I32 [2, -1];
    STOP_WORDS_LIST = "stop_words_list" I32 [2, -1];
    // Later releases of FasterTransformer added these.
    MIN_LENGTH = "min_length" I32 [1];
    PRESENCE_PENALTY = "presence_penalty" F32 [1];
    TOP_P_DECAY = "top_p_decay" F32 [1];
    TOP_P_MIN = "top_p_min" F32 [1];
    TOP_P_RESET_IDS = "top_p_reset_ids" U32 [1];
    // These are Wingbeat's own.
    SEED = "seed" U64 [1];
    TOP_P = "top_p" F32 [1];
    MIN_P = "min_p" F32 [1];
    FREQUENCY_PENALTY = "frequency_penalty" F32 [1];
    PRESENCE_COUNTS_PROMPT = "presence_counts_prompt" Bool [1];
    LOGIT_BIAS_IDS = "logit_bias_ids" I32 [-1];
    LOGIT_BIAS_VALUES = "logit_bias_values" F32 [-1];
    END_IDS = "end_ids" I32 [-1];
    OPENING = "opening" I32 [-1, 3];
    CACHE_SALT = "cache_salt" Bytes [1];
    IS_RETURN_EVENTS = "is_return_events" Bool [1];
    NUM_TOP_LOG_PROBS = "num_top_log_probs" U32 [1];
    NUM_PROMPT_TOP_LOG_PROBS = "num_prompt_top_log_probs" U32 [1];
    IS_PROBE = "is_probe" Bool [1];
    TICKET = "ticket" U64 [1];
    CANCEL_TICKET = "cancel_ticket" U64 [1];
    // This protobuf message carries all other fields, so new ones need no tensor.
    WINGBEAT_FIELDS = "wingbeat_fields" Bytes [1];
});

specs!(OUTPUTS {
    // These are FasterTransformer's. `sequence_length` has the type that it really returns.
    OUTPUT_IDS = "output_ids" U32 [-1, -1];
    SEQUENCE_LENGTH = "sequence_length" I32 [-1];
    RESPONSE_INPUT_LENGTHS = "response_input_lengths" I32 [-1];
    CUM_LOG_PROBS = "cum_log_probs" F32 [-1];
    OUTPUT_LOG_PROBS = "output_log_probs" F32 [-1, -1];
    // These carry an event.
    NEW_IDS = "new_ids" U32 [-1];
    NEW_LOG_PROBS = "new_log_probs" F32 [-1];
    NEW_TOP_IDS = "new_top_ids" I32 [-1, -1];
    NEW_TOP_LOG_PROBS = "new_top_log_probs" F32 [-1, -1];
    PROMPT_LOG_PROBS = "prompt_log_probs" F32 [-1];
    PROMPT_TOP_IDS = "prompt_top_ids" I32 [-1, -1];
    PROMPT_TOP_LOG_PROBS = "prompt_top_log_probs" F32 [-1, -1];
    BEAM_IDS = "beam_ids" I32 [-1, -1];
    BEAM_LOG_PROBS = "beam_log_probs" F32 [-1, -1];
    CACHED_TOKENS = "cached_tokens" U32 [1];
    FINISH_REASON = "finish_reason" Bytes [1];
    ERROR = "error" Bytes [3];
    // This answers a probe.
    BOUNDS = "bounds" U32 [2];
    // This protobuf message tells the proxy which model answers.
    WINGBEAT_REPLY = "wingbeat_reply" Bytes [1];
});

/// The text model's tensors, with the names and types of NVIDIA's TensorRT-LLM backend.
pub mod text {
    use super::{Bool, Bytes, F32, I32, TensorSpec, U64};

    specs!(INPUTS {
        TEXT_INPUT = "text_input" Bytes [1];
        SUFFIX = "suffix" Bytes [1];
        STREAM = "stream" Bool [1];
        MAX_TOKENS = "max_tokens" I32 [1];
        MIN_LENGTH = "min_length" I32 [1];
        TEMPERATURE = "temperature" F32 [1];
        TOP_K = "top_k" I32 [1];
        TOP_P = "top_p" F32 [1];
        REPETITION_PENALTY = "repetition_penalty" F32 [1];
        FREQUENCY_PENALTY = "frequency_penalty" F32 [1];
        PRESENCE_PENALTY = "presence_penalty" F32 [1];
        SEED = "seed" U64 [1];
        RANDOM_SEED = "random_seed" U64 [1];
        STOP = "stop" Bytes [-1];
        STOP_WORDS = "stop_words" Bytes [-1];
        BEAM_WIDTH = "beam_width" I32 [1];
        LENGTH_PENALTY = "length_penalty" F32 [1];
        GUIDE_TYPE = "guided_decoding_guide_type" Bytes [1];
        GUIDE = "guided_decoding_guide" Bytes [1];
        EXCLUDE_INPUT_IN_OUTPUT = "exclude_input_in_output" Bool [1];
        RETURN_NUM_INPUT_TOKENS = "return_num_input_tokens" Bool [1];
        RETURN_NUM_OUTPUT_TOKENS = "return_num_output_tokens" Bool [1];
        // This one is from the vLLM backend.
        SAMPLING_PARAMETERS = "sampling_parameters" Bytes [1];
    });

    specs!(OUTPUTS {
        TEXT_OUTPUT = "text_output" Bytes [-1];
        FINISH_REASON = "finish_reason" Bytes [-1];
        NUM_INPUT_TOKENS = "num_input_tokens" I32 [-1];
        NUM_OUTPUT_TOKENS = "num_output_tokens" I32 [-1];
    });
}

/// The fields of an [`Error::Invalid`] that are not themselves the name of an input, and the
/// inputs that carry them.
const FIELDS: [(&str, &str); 12] = [
    ("grammar", "the grammar in wingbeat_fields"),
    ("prompt", INPUT_IDS.name),
    ("max_tokens", REQUEST_OUTPUT_LEN.name),
    ("min_tokens", MIN_LENGTH.name),
    ("end_tokens", END_IDS.name),
    ("stop_words", STOP_WORDS_LIST.name),
    ("bad_words", BAD_WORDS_LIST.name),
    ("logprobs", NUM_TOP_LOG_PROBS.name),
    ("prompt_logprobs", NUM_PROMPT_TOP_LOG_PROBS.name),
    ("length_penalty", LEN_PENALTY.name),
    ("diversity_rate", BEAM_SEARCH_DIVERSITY_RATE.name),
    ("logit_bias", "logit_bias_ids and logit_bias_values"),
];

/// An error's message for a tensor client, which names the input in place of the engine's field.
pub fn describe(error: &Error) -> String {
    let Error::Invalid { field, problem } = error else { return error.to_string() };
    let input = FIELDS.iter().find(|(name, _)| name == field).map_or(*field, |&(_, input)| input);
    format!("{input}: {problem}")
}

/// Looks a field's name up, since an [`Error::Invalid`] needs it with a static lifetime.
pub fn known_field(name: &str) -> &'static str {
    let fields = FIELDS.iter().map(|&(field, _)| field);
    let mut known = fields.chain(INPUTS.iter().map(|spec| spec.name));
    known.find(|&field| field == name).unwrap_or("inputs")
}
