//! The text model's requests and responses. A request is translated into the body of an OpenAI
//! completion, so that the proxy's own code can validate and run it.

use serde_json::{Map, Value};
use wingbeat_core::Error;

use crate::tensors::schema::text::*;
use crate::tensors::spec::{DataType, TensorSpec};
use crate::tensors::tensor::WireTensor;

const MAX_SAMPLING_PARAMETERS_BYTES: usize = 1 << 20;

/// Triton's names for fields, and OpenAI's or vLLM's.
const RENAMED: [(&TensorSpec, &str); 4] = [
    (TEXT_INPUT, "prompt"),
    (MIN_LENGTH, "min_tokens"),
    (RANDOM_SEED, "seed"),
    (STOP_WORDS, "stop"),
];

/// The vLLM backend's clients may send these numbers and flags as strings.
const SCALARS: [&str; 14] = [
    "max_tokens",
    "min_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "seed",
    "n",
    "best_of",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "ignore_eos",
    "skip_special_tokens",
];

pub struct TextRequest {
    pub body: Map<String, Value>,
    pub streams: bool,
    wants_input_count: bool,
    wants_output_count: bool,
}

/// What one response adds to the answer.
pub struct TextDelta<'a> {
    pub text: &'a str,
    pub prompt_tokens: usize,
    pub new_tokens: usize,
    /// Only the last response has one.
    pub finish_reason: Option<&'a str>,
}

impl TextRequest {
    /// `sampling_parameters` overrides the other inputs, which override the request's `parameters`.
    pub fn read(inputs: &[WireTensor], parameters: Map<String, Value>) -> Result<Self, Error> {
        let mut tensors = Map::new();
        for tensor in inputs {
            tensors.insert(tensor.spec.name.into(), to_json(tensor)?);
        }
        let sampling = sampling_parameters(tensors.remove(SAMPLING_PARAMETERS.name))?;
        let mut body = Map::new();
        for (name, value) in parameters.into_iter().chain(tensors).chain(sampling) {
            let renamed = RENAMED.iter().find(|(spec, _)| spec.name == name);
            let name = renamed.map_or(name, |(_, openai)| (*openai).into());
            let parsed = value.as_str().filter(|_| SCALARS.contains(&&*name));
            let parsed = parsed.and_then(|text| serde_json::from_str(&text.to_lowercase()).ok());
            body.insert(name, parsed.unwrap_or(value));
        }
        refuse_unsupported(&body)?;
        translate_guide(&mut body)?;
        // TensorRT-LLM turns top-p off with 0, and is greedy only if top-k is off too.
        let number = |name| body.get(name).and_then(Value::as_f64);
        if number(TOP_P.name) == Some(0.0) && number(TOP_K.name) > Some(0.0) {
            body.insert(TOP_P.name.into(), 1.into());
        }
        if let Some(excludes) = body.remove(EXCLUDE_INPUT_IN_OUTPUT.name) {
            body.insert("echo".into(), (excludes == false).into());
        }
        let mut take_flag =
            |spec: &TensorSpec| body.remove(spec.name).is_some_and(|flag| flag == true);
        let (streams, wants_input_count, wants_output_count) = (
            take_flag(STREAM),
            take_flag(RETURN_NUM_INPUT_TOKENS),
            take_flag(RETURN_NUM_OUTPUT_TOKENS),
        );
        Ok(Self { body, streams, wants_input_count, wants_output_count })
    }

    /// The outputs have no batch dimension, since LlamaIndex's client cannot read one.
    pub fn outputs(&self, delta: TextDelta) -> Vec<WireTensor> {
        let text = |spec, text: &str| WireTensor::new(spec, &[1], [text.as_bytes().to_vec()]);
        let count = |spec, count: usize| WireTensor::new(spec, &[1], [count as i32]);
        let mut outputs = vec![text(TEXT_OUTPUT, delta.text)];
        outputs.extend(delta.finish_reason.map(|reason| text(FINISH_REASON, reason)));
        outputs
            .extend(self.wants_input_count.then(|| count(NUM_INPUT_TOKENS, delta.prompt_tokens)));
        outputs.extend(self.wants_output_count.then(|| count(NUM_OUTPUT_TOKENS, delta.new_tokens)));
        outputs
    }
}

fn to_json(tensor: &WireTensor) -> Result<Value, Error> {
    let spec = tensor.spec;
    let number = |value: f32| match value.is_finite() {
        true => Ok(value.into()),
        false => Err(spec.invalid(format!("must be a finite number, not {value}"))),
    };
    let text = |bytes| {
        String::from_utf8(bytes).map(Value::from).map_err(|_| spec.invalid("must be UTF-8"))
    };
    let mut values: Vec<Value> = match tensor.data_type {
        DataType::Bool => tensor.values::<bool>()?.into_iter().map(Value::from).collect(),
        DataType::U32 | DataType::U64 => {
            tensor.values::<u64>()?.into_iter().map(Value::from).collect()
        }
        DataType::I32 | DataType::I64 => {
            tensor.values::<i64>()?.into_iter().map(Value::from).collect()
        }
        DataType::F32 => tensor.values()?.into_iter().map(number).collect::<Result<_, _>>()?,
        DataType::Bytes => tensor.values()?.into_iter().map(text).collect::<Result<_, _>>()?,
    };
    match values.len() {
        _ if spec.dims == [-1] => Ok(values.into()),
        1 => Ok(values.remove(0)),
        count => Err(spec.invalid(format!("must have one value, not {count}"))),
    }
}

fn sampling_parameters(input: Option<Value>) -> Result<Map<String, Value>, Error> {
    let text = input.as_ref().and_then(Value::as_str).unwrap_or_default().trim();
    if text.len() > MAX_SAMPLING_PARAMETERS_BYTES {
        let problem =
            format!("{} bytes exceed the limit of {MAX_SAMPLING_PARAMETERS_BYTES}", text.len());
        return Err(SAMPLING_PARAMETERS.invalid(problem));
    }
    match serde_json::from_str(if text.is_empty() { "{}" } else { text }) {
        Ok(Value::Object(fields)) => {
            Ok(fields.into_iter().filter(|(_, it)| !it.is_null()).collect())
        }
        Ok(_) => Err(SAMPLING_PARAMETERS.invalid("must be a JSON object")),
        Err(error) => Err(SAMPLING_PARAMETERS.invalid(format!("is not JSON: {error}"))),
    }
}

/// Refuses options that the text model cannot honour. Ignoring them would silently give the client
/// something else than it asked for.
fn refuse_unsupported(body: &Map<String, Value>) -> Result<(), Error> {
    if !body.get("prompt").is_some_and(Value::is_string) {
        return Err(TEXT_INPUT.invalid("must be one string"));
    }
    for name in [BEAM_WIDTH.name, "n", "best_of"] {
        if body.get(name).is_some_and(|count| count.as_f64() != Some(1.0)) {
            return Err(Error::invalid(name, "must be 1 for the text model"));
        }
    }
    for name in ["bad_words", "logprobs", "prompt_logprobs", "lora_name"] {
        let is_empty = |value: &Value| value == "" || value.as_array().is_some_and(Vec::is_empty);
        if body.get(name).is_some_and(|value| !is_empty(value)) {
            return Err(Error::invalid(name, "is not supported by the text model"));
        }
    }
    Ok(())
}

/// Turns TensorRT-LLM's guided decoding into vLLM's fields, which the proxy knows.
fn translate_guide(body: &mut Map<String, Value>) -> Result<(), Error> {
    let (kind, guide) = (body.remove(GUIDE_TYPE.name), body.remove(GUIDE.name));
    let (field, guide) = match kind.as_ref().and_then(Value::as_str).unwrap_or_default() {
        "" if guide.as_ref().is_none_or(|guide| guide == "") => return Ok(()),
        "json" => ("guided_json", Some(r#"{"type": "object"}"#.into())),
        "json_schema" => ("guided_json", guide),
        "regex" => ("guided_regex", guide),
        "ebnf_grammar" => ("guided_grammar", guide),
        _ => return Err(GUIDE_TYPE.invalid("must be json, json_schema, regex or ebnf_grammar")),
    };
    let guide = guide.filter(|guide| guide != "").ok_or_else(|| GUIDE.invalid("is missing"))?;
    body.insert(field.into(), guide);
    Ok(())
}
