//! Tensors in, requests out; events in, tensors out.

use fastrand::Rng;
use prost::Message;
use wingbeat_core::{
    Beam, BeamSearch, Bounds, Error, Event, Finish, Logprobs, Priority, Request, Sampling,
    TopPDecay, Transition, ValidRequest,
};

use crate::messages::fields::WingbeatFields;
use crate::messages::request::Defaults;
use crate::tensors::schema::*;
use crate::tensors::tensor::Row;
use crate::*;

const MODEL: Bounds = Bounds { vocab_size: 100, context_length: 50 };

fn defaults() -> Defaults {
    Defaults { start_token: Some(98), end_tokens: vec![99], tokenizer: Some(7), priority: 0 }
}

/// The tensors as the other side of a connection gets them.
fn sent(specs: &[&'static TensorSpec], tensors: Vec<WireTensor>) -> Vec<WireTensor> {
    let receive = |tensor: WireTensor| {
        let (name, data_type) = (tensor.spec.name, tensor.data_type.name());
        assert_eq!(tensor.data_type, tensor.spec.data_type, "{name}");
        assert_eq!(tensor.shape.len(), 1 + tensor.spec.dims.len(), "{name}");
        WireTensor::received(specs, name, data_type, tensor.shape.clone(), tensor.bytes().into())
    };
    tensors.into_iter().map(receive).collect::<Result<_, _>>().unwrap()
}

fn some<T>(random: &mut Rng, mut make: impl FnMut(&mut Rng) -> T) -> Vec<T> {
    (0..random.usize(..4)).map(|_| make(random)).collect()
}

fn maybe<T>(random: &mut Rng, make: impl FnOnce(&mut Rng) -> T) -> Option<T> {
    random.bool().then(|| make(random))
}

fn id(random: &mut Rng) -> u32 {
    random.u32(..100)
}

fn word(random: &mut Rng) -> Vec<u32> {
    (0..random.usize(1..4)).map(|_| id(random)).collect()
}

fn any_request(r: &mut Rng) -> Request {
    Request {
        prompt: word(r).into(),
        max_tokens: r.usize(..9),
        min_tokens: r.usize(..9),
        sampling: Sampling {
            temperature: r.f32(),
            top_k: r.u32(..3),
            top_p: r.f32(),
            min_p: r.f32(),
            seed: r.u64(..),
            repetition_penalty: 1.0 + r.f32(),
            presence_penalty: r.f32(),
            presence_counts_prompt: r.bool(),
            frequency_penalty: r.f32(),
            logit_bias: some(r, |r| (id(r), r.f32())),
            top_p_decay: maybe(r, |r| TopPDecay {
                factor: r.f32(),
                floor: r.f32(),
                reset_token: maybe(r, id),
            }),
        },
        grammar: maybe(r, |r| wingbeat_core::Grammar::new(id(r).to_string().into(), r.u64(..))),
        end_tokens: some(r, id),
        stop_words: some(r, word),
        bad_words: some(r, word),
        logprobs: maybe(r, |r| r.usize(..3)),
        prompt_logprobs: maybe(r, |r| r.usize(..3)),
        opening: some(r, |r| Transition { from: id(r), token: id(r), to: id(r) }),
        prediction: some(r, id).into(),
        beam_search: maybe(r, |r| BeamSearch {
            width: r.usize(2..5),
            length_penalty: r.f32(),
            diversity_rate: r.f32(),
        }),
        cache_salt: some(r, |r| r.u8(..)),
        priority: Priority {
            is_editor: r.bool(),
            level: r.u32(..),
            group: r.u64(..),
            sender: r.u64(..),
        },
    }
}

fn any_event(r: &mut Rng) -> Event {
    let position = |r: &mut Rng| Logprobs { chosen: r.f32(), top: some(r, |r| (id(r), r.f32())) };
    let beam = |r: &mut Rng| {
        let tokens = some(r, id);
        Beam { logprobs: tokens.iter().map(|_| r.f32()).collect(), tokens }
    };
    let ends = [
        Ok(Finish::EndToken),
        Ok(Finish::StopWord),
        Ok(Finish::Length),
        Ok(Finish::Cancelled),
        Err(Error::invalid("max_tokens", "too many")),
        Err(Error::QueueFull { limit: 7 }),
        Err(Error::Unavailable("stopping".into())),
        Err(Error::Internal("a panic".into())),
    ];
    Event {
        tokens: some(r, id),
        logprobs: some(r, position),
        prompt_logprobs: some(r, position),
        cached_tokens: r.usize(..1000),
        beams: some(r, beam),
        end: maybe(r, |r| r.choice(ends).unwrap()),
    }
}

#[test]
fn requests_and_events_cross_unchanged() {
    let random = &mut Rng::with_seed(1);
    for _ in 0..500 {
        let request = any_request(random);
        let inputs = sent(INPUTS, request::encode(&request, &[6, 7], 1));
        let row = Row::all(&inputs).unwrap().next().unwrap();
        assert_eq!(request::decode(row, &defaults()), Ok(request));

        let event = any_event(random);
        assert_eq!(crossed(event.clone()), event);
    }
    let logprobs = vec![Logprobs { chosen: -0.0, top: Vec::new() }];
    assert!(crossed(Event { logprobs, ..Event::default() }).logprobs[0].chosen.is_sign_negative());
}

fn crossed(event: Event) -> Event {
    Reply::read(&sent(OUTPUTS, Reply::of(event).outputs())).unwrap().event.unwrap()
}

#[test]
fn damaged_inputs_are_read_or_refused_without_a_panic() {
    let random = &mut Rng::with_seed(2);
    let mut refused = 0;
    for _ in 0..5000 {
        let mut inputs = request::encode(&any_request(random), &[], 1);
        inputs.retain(|tensor| !tensor.spec.is_optional_input() || random.u8(..3) > 0);
        let victim = inputs.swap_remove(random.usize(..inputs.len()));
        let (mut shape, mut bytes) = (victim.shape.clone(), victim.bytes().to_vec());
        let mut data_type = victim.data_type;
        match random.u8(..4) {
            0 => *random.choice(&mut shape).unwrap() = random.i64(..) >> random.u32(..64),
            1 => shape.truncate(random.usize(..3)),
            2 => data_type = random.choice(DataType::ALL).unwrap(),
            _ => random.fill(&mut bytes),
        }
        inputs.extend(WireTensor::received(
            INPUTS,
            victim.spec.name,
            data_type.name(),
            shape,
            bytes,
        ));
        let call = Call::read(&inputs, &defaults(), MODEL);
        refused += matches!(call, Call::Generate { requests, .. } if requests.is_empty()) as usize;
    }
    assert!((500..4500).contains(&refused), "{refused}");
}

/// One row with the prompt 1, 2, 3 and four new tokens, and with `more` in place of or beside those.
fn one_row(more: Vec<WireTensor>) -> Result<ValidRequest, String> {
    let mut inputs = vec![
        WireTensor::list(INPUT_IDS, [1u32, 2, 3]),
        WireTensor::scalar(INPUT_LENGTHS, 3u32),
        WireTensor::scalar(REQUEST_OUTPUT_LEN, 4u32),
    ];
    inputs.retain(|tensor| more.iter().all(|other| other.spec != tensor.spec));
    inputs.extend(more);
    match Call::read(&inputs, &defaults(), MODEL) {
        Call::Generate { answer: ResponseBuilder::Failed(Failure::Error(error)), .. } => {
            Err(describe(&error))
        }
        Call::Generate { mut requests, .. } => Ok(requests.remove(0)),
        _ => panic!("neither requests nor an error"),
    }
}

fn stop_words(ids: &[i32], ends: &[i32]) -> WireTensor {
    WireTensor::new(STOP_WORDS_LIST, &[1, 2, ids.len()], ids.iter().chain(ends).copied())
}

#[test]
fn word_lists_are_read_as_fastertransformer_lays_them_out() {
    let read = |ids, ends| one_row(vec![stop_words(ids, ends)]).unwrap().stop_words.clone();
    assert_eq!(read(&[7, 8, 9, 4], &[1, 3, 4, -1]), [vec![7], vec![8, 9], vec![4]]);
    assert_eq!(read(&[7, 8, 0], &[-1, 2, 2]), [vec![7, 8]]);
    assert!(read(&[0], &[-1]).is_empty());
    assert!(read(&[0], &[0]).is_empty());
}

#[test]
fn top_k_and_top_p_mean_what_they_mean_to_fastertransformer() {
    for (top_k, top_p, expected) in [
        (0, 0.0, (0.0, 0, 1.0)),
        (1, 0.5, (0.0, 1, 0.5)),
        (5, 0.0, (0.6, 5, 1.0)),
        (0, 0.5, (0.6, 0, 0.5)),
        (u32::MAX, 1.0, (0.6, u32::MAX, 1.0)),
    ] {
        let request = one_row(vec![
            WireTensor::scalar(RUNTIME_TOP_K, top_k),
            WireTensor::scalar(RUNTIME_TOP_P, top_p),
            WireTensor::scalar(TEMPERATURE, 0.6),
        ]);
        let sampling = request.unwrap().sampling.clone();
        assert_eq!((sampling.temperature, sampling.top_k, sampling.top_p), expected);
    }
}

#[test]
fn a_bad_input_is_named() {
    for (input, expected) in [
        (WireTensor::list(INPUT_IDS, [1u32, 100, 3]), "input_ids: token id 100 is outside"),
        (WireTensor::list(INPUT_IDS, [1, -2, 3]), "input_ids: must be from 0"),
        (
            WireTensor::list(REQUEST_OUTPUT_LEN, [1u32, 2]),
            "request_output_len: must have one value",
        ),
        (WireTensor::new(END_ID, &[2, 1], [1u32, 2]), "end_id: has 2 rows, but input_ids has 1"),
        (WireTensor::scalar(TEMPERATURE, 1u32), "temperature: must be FP32, not UINT32"),
        (WireTensor::scalar(MIN_LENGTH, -1), "min_length: must be from 0"),
        (stop_words(&[7, 8], &[2, 1]), "stop_words_list: offsets must not fall"),
        (stop_words(&[-7], &[1]), "stop_words_list: must not be negative"),
        (WireTensor::list(LOGIT_BIAS_IDS, [1]), "logit_bias_values: has 0 values for 1 ids"),
        (WireTensor::scalar(NUM_TOP_LOG_PROBS, 1u32), "num_top_log_probs: needs is_return_events"),
    ] {
        let error = one_row(vec![input]).unwrap_err();
        assert!(error.starts_with(expected), "{error}");
    }
}

fn wingbeat_fields(fields: WingbeatFields, more: &[u8]) -> Vec<WireTensor> {
    vec![WireTensor::scalar(WINGBEAT_FIELDS, [&fields.encode_to_vec(), more].concat())]
}

#[test]
fn an_unknown_field_is_skipped_and_a_broken_message_is_refused() {
    let field_15 = [15 << 3, 1];
    let request =
        one_row(wingbeat_fields(WingbeatFields { priority: 3, ..<_>::default() }, &field_15));
    assert_eq!(request.unwrap().priority.level, 3);
    let cut = one_row(wingbeat_fields(WingbeatFields::default(), &field_15[..1]));
    assert!(cut.unwrap_err().starts_with("wingbeat_fields: "));
}

#[test]
fn only_the_proxy_gets_the_level_of_precomputing() {
    let level = |fields| {
        let fields = WingbeatFields { priority: u32::MAX, ..fields };
        one_row(wingbeat_fields(fields, &[])).unwrap().priority.level
    };
    assert_eq!(level(WingbeatFields::from_proxy(&[])), u32::MAX);
    assert_eq!(level(WingbeatFields::default()), u32::MAX - 1);
}

#[test]
fn a_proxy_from_another_release_is_told_which_side_to_upgrade() {
    let from = |release: &str| {
        let proxy_release = Some(release.into());
        one_row(wingbeat_fields(WingbeatFields { proxy_release, ..<_>::default() }, &[]))
    };
    assert!(from(env!("CARGO_PKG_VERSION")).is_ok());
    assert!(from("0.2.10").unwrap_err().ends_with("upgrade the proxy"));
    assert!(from("10.0.0").unwrap_err().ends_with("upgrade the backend"));
    assert!(fields::earlier_backend().to_string().ends_with("upgrade the backend"));
}

#[test]
fn the_ids_of_another_tokenizer_are_refused() {
    let sent =
        |tokenizers| one_row(wingbeat_fields(WingbeatFields { tokenizers, ..<_>::default() }, &[]));
    assert!(sent(vec![6, 8]).unwrap_err().contains("another tokenizer"));
    assert!(sent(vec![6, 7]).is_ok());
}

#[test]
fn the_rows_of_one_request_form_a_group() {
    let ones = |spec| WireTensor::new(spec, &[2, 1], [1u32, 1]);
    let inputs = [INPUT_IDS, INPUT_LENGTHS, REQUEST_OUTPUT_LEN].map(ones);
    let groups = || match Call::read(&inputs, &defaults(), MODEL) {
        Call::Generate { requests, .. } => [0, 1].map(|row| requests[row].priority.group),
        _ => panic!("refused"),
    };
    let ([first, second], [other, _]) = (groups(), groups());
    assert!(first == second && first != 0 && first != other);
}

#[test]
fn too_many_strings_are_refused_with_the_limit() {
    let empty_strings = |count: usize| {
        WireTensor::received(
            INPUTS,
            "cache_salt",
            "BYTES",
            vec![count as i64, 1],
            vec![0; 4 * count],
        )
    };
    assert!(empty_strings(65_536).is_ok());
    let error = empty_strings(65_537).unwrap_err().to_string();
    assert_eq!(error, "cache_salt: has 65537 strings; the limit is 65536");
}

#[test]
fn a_stream_of_ragged_rows_grows_by_one_token_however_its_events_arrive() {
    let inputs = [
        WireTensor::new(INPUT_IDS, &[2, 2], [1u32, 2, 3, 0]),
        WireTensor::new(INPUT_LENGTHS, &[2, 1], [2u32, 1]),
        WireTensor::new(REQUEST_OUTPUT_LEN, &[2, 1], [3u32, 1]),
    ];
    let Call::Generate { mut answer, .. } = Call::read(&inputs, &defaults(), MODEL) else {
        panic!("refused")
    };
    let last = |tokens| Event { tokens, end: Some(Ok(Finish::Length)), ..Event::default() };
    let outputs = |ids: [u32; 10], lengths: [i32; 2]| {
        vec![
            WireTensor::new(OUTPUT_IDS, &[2, 1, 5], ids),
            WireTensor::new(SEQUENCE_LENGTH, &[2, 1], lengths),
            WireTensor::new(RESPONSE_INPUT_LENGTHS, &[2, 1], [2i32, 1]),
        ]
    };
    answer.absorb(0, last(vec![4, 5, 6]));
    assert_eq!(answer.next_response(true), None);
    answer.absorb(1, last(vec![7]));
    for expected in [
        Response::Partial(outputs([1, 2, 4, 99, 99, 3, 7, 99, 99, 99], [3, 2])),
        Response::Partial(outputs([1, 2, 4, 5, 99, 3, 7, 99, 99, 99], [4, 2])),
        Response::Last {
            outputs: outputs([1, 2, 4, 5, 6, 3, 7, 99, 99, 99], [5, 2]),
            succeeded: true,
        },
    ] {
        assert_eq!(answer.next_response(true), Some(expected));
    }
}
