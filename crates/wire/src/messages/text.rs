//! The text model's requests and responses. A request is translated into the body of an OpenAI
//! completion, so that the proxy's own code can validate and run it.

use std::collections::BTreeMap;

use serde_json::{Map, Value};
use wingbeat_core::Error;

use crate::tensors::schema::text::*;
use crate::tensors::spec::{DataType, TensorSpec};
use crate::tensors::tensor::WireTensor;

const MAX_SAMPLING_PARAMETERS_BYTES: usize = 1 << 20;

/// Triton's names for fields, and OpenAI's or vLLM's. If a client gives both, the second applies,
/// except that two lists of stop strings are joined.
const RENAMED: [(&TensorSpec, &str); 4] = [
    (TEXT_INPUT, "prompt"),
    (MIN_LENGTH, "min_tokens"),
    (RANDOM_SEED, "seed"),
    (STOP_WORDS, "stop"),
];

/// The vLLM backend's clients may send these numbers and flags as strings.
const SCALARS: [&str; 17] = [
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
    "priority",
    "echo",
    "stream",
];

/// Options of the TensorRT-LLM and vLLM backends that the text model does not have.
const UNSUPPORTED: [&str; 7] = [
    "bad_words",
    "logprobs",
    "prompt_logprobs",
    "return_logprobs",
    "return_log_probs",
    "use_beam_search",
    "lora_name",
];

pub struct TextRequest {
    pub body: Map<String, Value>,
    pub streams: bool,
    /// The client's name for each field of the body that it gave under another name.
    client_names: BTreeMap<&'static str, &'static str>,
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
        let (mut body, mut client_names) = (Map::new(), BTreeMap::new());
        for mut fields in [parameters, tensors, sampling] {
            for (spec, openai) in RENAMED {
                let Some(value) = fields.remove(spec.name) else { continue };
                if let Some(other) = fields.get_mut(openai) {
                    if openai == STOP.name {
                        *other = [other.take(), value].into_iter().flat_map(into_list).collect();
                    }
                } else {
                    fields.insert(openai.into(), value);
                    client_names.insert(openai, spec.name);
                }
            }
            for (name, value) in fields {
                let parsed = value.as_str().filter(|_| SCALARS.contains(&&*name));
                let parsed = parsed.and_then(|it| serde_json::from_str(&it.to_lowercase()).ok());
                body.insert(name, parsed.unwrap_or(value));
            }
        }
        refuse_unsupported(&mut body)?;
        if let Some((field, guide)) = take_guide(&mut body)? {
            body.insert(field.into(), guide);
            client_names.insert(field, GUIDE.name);
        }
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
        Ok(Self { body, streams, client_names, wants_input_count, wants_output_count })
    }

    /// Rewrites an error of the form `field: problem`, so that it names what the client sent.
    pub fn with_client_name(&self, message: &str) -> String {
        let renamed = message.split_once(": ").and_then(|(field, problem)| {
            Some(format!("{}: {problem}", self.client_names.get(field)?))
        });
        renamed.unwrap_or_else(|| message.into())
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

fn into_list(value: Value) -> Vec<Value> {
    if let Value::Array(values) = value { values } else { vec![value] }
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
fn refuse_unsupported(body: &mut Map<String, Value>) -> Result<(), Error> {
    if !body.get("prompt").is_some_and(Value::is_string) {
        return Err(TEXT_INPUT.invalid("must be one string"));
    }
    for name in [BEAM_WIDTH.name, "n", "best_of", "num_return_sequences"] {
        if body.get(name).is_some_and(|count| count.as_f64() != Some(1.0)) {
            return Err(Error::invalid(name, "must be 1 for the text model"));
        }
    }
    let is_off = |value: &Value| {
        value == "" || value == false || value.as_array().is_some_and(Vec::is_empty)
    };
    for name in UNSUPPORTED {
        if body.remove(name).is_some_and(|value| !is_off(&value)) {
            return Err(Error::invalid(name, "is not supported by the text model"));
        }
    }
    Ok(())
}

/// Removes TensorRT-LLM's guided decoding, and returns it as the vLLM field that the proxy knows.
fn take_guide(body: &mut Map<String, Value>) -> Result<Option<(&'static str, Value)>, Error> {
    let (kind, guide) = (body.remove(GUIDE_TYPE.name), body.remove(GUIDE.name));
    let (field, guide) = match kind.as_ref().and_then(Value::as_str).unwrap_or_default() {
        "" if guide.as_ref().is_none_or(|guide| guide == "") => return Ok(None),
        "json" => ("guided_json", Some(r#"{"type": "object"}"#.into())),
        "json_schema" => ("guided_json", guide),
        "regex" => ("guided_regex", guide),
        "ebnf_grammar" => ("guided_grammar", guide),
        _ => return Err(GUIDE_TYPE.invalid("must be json, json_schema, regex or ebnf_grammar")),
    };
    let guide = guide.filter(|guide| guide != "").ok_or_else(|| GUIDE.invalid("is missing"))?;
    Ok(Some((field, guide)))
}
