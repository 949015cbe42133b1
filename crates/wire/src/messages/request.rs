//! A [`Request`] as one row of input tensors, and back.

use wingbeat_core::{
    BeamSearch, Error, Grammar, Priority, Request, Sampling, TopPDecay, Transition,
};

use super::fields::{WingbeatFields, check_tokenizer};
use crate::tensors::schema::*;
use crate::tensors::spec::DataType;
use crate::tensors::tensor::{Row, WireTensor};
use crate::tensors::words;

/// What the model supplies when a request is decoded. The tokens stand in for a missing `start_id`
/// or `end_id`.
#[derive(Clone, Debug, Default)]
pub struct Defaults {
    pub start_token: Option<u32>,
    pub end_tokens: Vec<u32>,
    /// The fingerprint of the model's tokenizer, if it has one.
    pub tokenizer: Option<u64>,
    /// The level that Triton's `priority` asks for. It applies to all clients but the proxy.
    pub priority: u32,
}

/// FasterTransformer has the same default.
const DEFAULT_TOP_P_MIN: f32 = 1e-6;

/// Gives the inputs of the proxy's call for `request`. `tokenizers` are the fingerprints that
/// Triton's tokenizer may have. The request is destructured in full, so that adding a field without
/// sending it is a compile error.
pub fn encode(request: &Request, tokenizers: &[u64], ticket: u64) -> Vec<WireTensor> {
    let Request {
        prompt,
        max_tokens,
        min_tokens,
        sampling,
        end_tokens,
        stop_words,
        bad_words,
        logprobs,
        prompt_logprobs,
        opening,
        grammar,
        prediction,
        beam_search,
        cache_salt,
        priority,
    } = request;
    let mut tensors = vec![
        WireTensor::list(INPUT_IDS, prompt.iter().copied()),
        WireTensor::scalar(INPUT_LENGTHS, prompt.len() as u32),
        WireTensor::scalar(REQUEST_OUTPUT_LEN, *max_tokens as u32),
        WireTensor::scalar(MIN_LENGTH, i32::try_from(*min_tokens).unwrap_or(i32::MAX)),
        WireTensor::list(END_IDS, end_tokens.iter().filter_map(|&id| i32::try_from(id).ok())),
        words::encode(STOP_WORDS_LIST, stop_words),
        words::encode(BAD_WORDS_LIST, bad_words),
        WireTensor::new(
            OPENING,
            &[1, opening.len(), 3],
            opening.iter().flat_map(|edge| [edge.from, edge.token, edge.to]).map(|n| n as i32),
        ),
        WireTensor::scalar(CACHE_SALT, cache_salt.clone()),
        WireTensor::scalar(IS_RETURN_EVENTS, true),
        WireTensor::scalar(TICKET, ticket),
    ];
    for (spec, count) in
        [(NUM_TOP_LOG_PROBS, logprobs), (NUM_PROMPT_TOP_LOG_PROBS, prompt_logprobs)]
    {
        tensors.extend(count.map(|count| WireTensor::scalar(spec, count as u32)));
    }
    if let Some(BeamSearch { width, length_penalty, diversity_rate }) = *beam_search {
        tensors.extend([
            WireTensor::scalar(BEAM_WIDTH, width as u32),
            WireTensor::scalar(LEN_PENALTY, length_penalty),
            WireTensor::scalar(BEAM_SEARCH_DIVERSITY_RATE, diversity_rate),
        ]);
    }
    encode_sampling(sampling, &mut tensors);
    let Priority { is_editor, level: priority, group, sender } = *priority;
    let fields = WingbeatFields {
        is_editor,
        priority,
        group,
        sender,
        prediction: prediction.to_vec(),
        grammar: grammar.as_ref().map_or("", |grammar| &grammar.source).into(),
        vocabulary: grammar.as_ref().map_or(0, |grammar| grammar.vocabulary),
        ..WingbeatFields::from_proxy(tokenizers)
    };
    tensors.push(fields.tensor());
    tensors
}

pub fn decode(row: Row, defaults: &Defaults) -> Result<Request, Error> {
    let WingbeatFields {
        proxy_release,
        tokenizers,
        is_editor,
        priority,
        group,
        sender,
        prediction,
        grammar,
        vocabulary,
    } = WingbeatFields::read(row)?;
    // A probe checks this too, but it may be out of date, or have reached another replica.
    check_tokenizer(defaults.tokenizer, &tokenizers)?;
    let beam_search = match row.scalar::<u32>(BEAM_WIDTH)? {
        None | Some(1) => None,
        Some(width) => Some(BeamSearch {
            width: width as usize,
            length_penalty: row.scalar(LEN_PENALTY)?.unwrap_or(0.0),
            diversity_rate: row.scalar(BEAM_SEARCH_DIVERSITY_RATE)?.unwrap_or(0.0),
        }),
    };
    let end_token = row.scalar(END_ID)?.map(|id| vec![id]);
    // The last level is for the proxy's precomputing, which may evict what editors have cached.
    let priority = match proxy_release {
        Some(_) => priority,
        None => priority.max(defaults.priority).min(u32::MAX - 1),
    };
    let count = |spec| row.scalar::<u32>(spec).map(|count| count.map(|count| count as usize));
    let return_logprobs = row.scalar(IS_RETURN_LOG_PROBS)?.unwrap_or(false);
    Ok(Request {
        prompt: decode_prompt(row, defaults)?.into(),
        max_tokens: row.required::<u32>(REQUEST_OUTPUT_LEN)? as usize,
        min_tokens: count(MIN_LENGTH)?.unwrap_or(0),
        sampling: decode_sampling(row, beam_search.is_some())?,
        end_tokens: (row.padded_ids(END_IDS)?.or(end_token))
            .unwrap_or_else(|| defaults.end_tokens.clone()),
        stop_words: words::decode(STOP_WORDS_LIST, row)?,
        bad_words: words::decode(BAD_WORDS_LIST, row)?,
        logprobs: count(NUM_TOP_LOG_PROBS)?.or(return_logprobs.then_some(0)),
        prompt_logprobs: count(NUM_PROMPT_TOP_LOG_PROBS)?,
        opening: decode_opening(row)?,
        grammar: (!grammar.is_empty()).then(|| Grammar::new(grammar.into(), vocabulary)),
        prediction: prediction.into(),
        beam_search,
        cache_salt: row.scalar(CACHE_SALT)?.unwrap_or_default(),
        priority: Priority { is_editor, level: priority, group, sender },
    })
}

fn decode_prompt(row: Row, defaults: &Defaults) -> Result<Vec<u32>, Error> {
    let mut prompt: Vec<u32> =
        row.list(INPUT_IDS)?.ok_or_else(|| INPUT_IDS.invalid("is missing"))?;
    let (width, length) = (prompt.len(), row.required::<u32>(INPUT_LENGTHS)? as usize);
    if length > width {
        return Err(INPUT_LENGTHS.invalid(format!("{length} exceeds the {width} ids of input_ids")));
    }
    if length == 0 {
        let start = row.scalar(START_ID)?.or(defaults.start_token);
        let start = start.ok_or_else(|| START_ID.invalid("is needed for an empty prompt"))?;
        return Ok(vec![start]);
    }
    prompt.truncate(length);
    Ok(prompt)
}

fn decode_opening(row: Row) -> Result<Vec<Transition>, Error> {
    let numbers = row.padded_ids(OPENING)?.unwrap_or_default();
    let (edges, []) = numbers.as_chunks() else {
        return Err(OPENING.invalid("must hold whole triples of from, token and to"));
    };
    Ok(edges.iter().map(|&[from, token, to]| Transition { from, token, to }).collect())
}

fn encode_sampling(sampling: &Sampling, tensors: &mut Vec<WireTensor>) {
    let Sampling {
        temperature,
        top_k,
        top_p,
        min_p,
        seed,
        repetition_penalty,
        presence_penalty,
        presence_counts_prompt,
        frequency_penalty,
        ref logit_bias,
        ref top_p_decay,
    } = *sampling;
    tensors.extend([
        WireTensor::scalar(TEMPERATURE, temperature),
        WireTensor::scalar(RUNTIME_TOP_K, top_k),
        WireTensor::scalar(TOP_P, top_p),
        WireTensor::scalar(MIN_P, min_p),
        WireTensor::scalar(SEED, seed),
        WireTensor::scalar(REPETITION_PENALTY, repetition_penalty),
        WireTensor::scalar(PRESENCE_PENALTY, presence_penalty),
        WireTensor::scalar(PRESENCE_COUNTS_PROMPT, presence_counts_prompt),
        WireTensor::scalar(FREQUENCY_PENALTY, frequency_penalty),
        WireTensor::list(LOGIT_BIAS_IDS, logit_bias.iter().map(|&(id, _)| id as i32)),
        WireTensor::list(LOGIT_BIAS_VALUES, logit_bias.iter().map(|&(_, bias)| bias)),
    ]);
    if let Some(TopPDecay { factor, floor, reset_token }) = *top_p_decay {
        tensors.extend([
            WireTensor::scalar(TOP_P_DECAY, factor),
            WireTensor::scalar(TOP_P_MIN, floor),
        ]);
        tensors.extend(reset_token.map(|id| WireTensor::scalar(TOP_P_RESET_IDS, id)));
    }
}

fn decode_sampling(row: Row, searches_beams: bool) -> Result<Sampling, Error> {
    let top_p_decay = match row.scalar(TOP_P_DECAY)? {
        None => None,
        Some(factor) => Some(TopPDecay {
            factor,
            floor: row.scalar(TOP_P_MIN)?.unwrap_or(DEFAULT_TOP_P_MIN),
            reset_token: row.scalar(TOP_P_RESET_IDS)?,
        }),
    };
    let mut sampling = Sampling {
        temperature: row.scalar(TEMPERATURE)?.unwrap_or(1.0),
        top_k: row.scalar(RUNTIME_TOP_K)?.unwrap_or(0),
        top_p: 1.0,
        min_p: row.scalar(MIN_P)?.unwrap_or(0.0),
        seed: decode_seed(row)?,
        // FauxPilot sends 0 for a request's `frequency_penalty: 0`.
        repetition_penalty: row.scalar(REPETITION_PENALTY)?.filter(|&r| r != 0.0).unwrap_or(1.0),
        presence_penalty: row.scalar(PRESENCE_PENALTY)?.unwrap_or(0.0),
        presence_counts_prompt: row.scalar(PRESENCE_COUNTS_PROMPT)?.unwrap_or(true),
        frequency_penalty: row.scalar(FREQUENCY_PENALTY)?.unwrap_or(0.0),
        logit_bias: decode_bias(row)?,
        top_p_decay,
    };
    match row.scalar(TOP_P)? {
        Some(top_p) => sampling.top_p = top_p,
        None if searches_beams => {}
        None => apply_runtime_top_p(&mut sampling, row.scalar(RUNTIME_TOP_P)?.unwrap_or(0.0))?,
    }
    Ok(sampling)
}

/// In FasterTransformer, 0 turns top-k or top-p off, and with both off decoding is greedy.
fn apply_runtime_top_p(sampling: &mut Sampling, top_p: f32) -> Result<(), Error> {
    if !(0.0..=1.0).contains(&top_p) {
        return Err(RUNTIME_TOP_P.invalid(format!("must be from 0 to 1, not {top_p}")));
    }
    if top_p > 0.0 {
        sampling.top_p = top_p;
    }
    // FasterTransformer decays top-p only when it is the one filter.
    if top_p == 0.0 || sampling.top_k > 0 {
        sampling.top_p_decay = None;
    }
    let greedy = sampling.top_k == 1 || (sampling.top_k == 0 && top_p == 0.0);
    // A bad temperature is left in place, so that validation refuses it.
    if greedy && (0.0..f32::INFINITY).contains(&sampling.temperature) {
        sampling.temperature = 0.0;
    }
    Ok(())
}

fn decode_seed(row: Row) -> Result<u64, Error> {
    let signed = row.tensor(RANDOM_SEED).is_some_and(|seed| seed.data_type == DataType::I32);
    let random_seed = if signed {
        row.scalar::<i32>(RANDOM_SEED)?.map(|seed| seed.cast_unsigned().into())
    } else {
        row.scalar(RANDOM_SEED)?
    };
    Ok(row.scalar(SEED)?.or(random_seed).unwrap_or(0))
}

fn decode_bias(row: Row) -> Result<Vec<(u32, f32)>, Error> {
    let width = |spec| row.tensor(spec).map_or(0, WireTensor::width);
    let (ids, values) = (width(LOGIT_BIAS_IDS), width(LOGIT_BIAS_VALUES));
    if ids != values {
        return Err(LOGIT_BIAS_VALUES.invalid(format!("has {values} values for {ids} ids")));
    }
    let ids = row.padded_ids(LOGIT_BIAS_IDS)?.unwrap_or_default();
    Ok(ids.into_iter().zip(row.list(LOGIT_BIAS_VALUES)?.unwrap_or_default()).collect())
}
