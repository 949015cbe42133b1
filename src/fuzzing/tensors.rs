//! The input spells out a Triton request's tensors, which are read, run and answered.

use std::sync::LazyLock;

use wingbeat_engine::Engine;
use wingbeat_model::synthetic;
use wingbeat_model::synthetic::{Shape, Style};
use wingbeat_wire::request::Defaults;
use wingbeat_wire::schema::{INPUTS, TensorSpec};
use wingbeat_wire::{Call, DataType, Response, WireTensor};

use super::{generate, start};

static ENGINE: LazyLock<Engine> = LazyLock::new(|| {
    let shape = Shape { layers: 1, hidden: 16, inner: 16, heads: 2, ..Shape::TINY };
    start(&synthetic::model(Style::Llama, shape, 1)).unwrap()
});

/// Bytes from this one up ask for something unusual.
const ODD: u8 = 240;

/// Goes on with ones after its end, so that a short input is a valid request.
struct Input<'a>(&'a [u8]);

impl Input<'_> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().map_or(1, |&byte| byte)
    }

    fn size(&mut self, usual: i64) -> i64 {
        match self.byte() {
            ODD.. => [-1, 0, 1, 2, 3, 1 << 32, i64::MAX, i64::MIN][usize::from(self.byte() % 8)],
            byte if usual < 0 => i64::from(byte % 8),
            _ => usual,
        }
    }

    fn element(&mut self, data_type: DataType) -> Vec<u8> {
        let byte = self.byte();
        let small = i64::from(byte) - if byte < 200 { 0 } else { 240 };
        let mut bytes = match data_type {
            DataType::Bool => return vec![byte % 2],
            DataType::Bytes => return vec![1, 0, 0, 0, byte],
            DataType::F32 => (small as f32 / 64.0).to_le_bytes().to_vec(),
            DataType::U32 | DataType::I32 => (small as i32).to_le_bytes().to_vec(),
            DataType::U64 | DataType::I64 => small.to_le_bytes().to_vec(),
        };
        if byte >= ODD {
            bytes.fill_with(|| self.byte());
        }
        bytes
    }

    fn tensor(&mut self, spec: &TensorSpec, rows: i64) -> Option<WireTensor> {
        let odd = usize::from(self.byte().wrapping_sub(ODD));
        let data_type = DataType::ALL.get(odd).copied().unwrap_or(spec.data_type);
        let mut shape: Vec<_> = [rows].iter().chain(spec.dims).map(|&n| self.size(n)).collect();
        shape.truncate(if odd < 16 { usize::from(self.byte()) } else { usize::MAX });
        let count = shape.iter().fold(1i64, |count, &size| count.saturating_mul(size)).min(256);
        let bytes = (0..count).flat_map(|_| self.element(data_type)).collect();
        WireTensor::received(INPUTS, spec.name, data_type.name(), shape, bytes).ok()
    }
}

pub fn run(input: &[u8]) {
    let mut input = Input(input);
    let first = input.byte();
    let (streams, rows) = (first % 2 == 1, i64::from(first / 2 % 3 + 1));
    let required = INPUTS.iter().filter(|spec| !spec.is_optional_input());
    let mut tensors: Vec<_> = required.filter_map(|spec| input.tensor(spec, rows)).collect();
    while !input.0.is_empty() {
        let spec = INPUTS[usize::from(input.byte()) % INPUTS.len()];
        tensors.extend(input.tensor(spec, rows));
    }
    let defaults =
        Defaults { start_token: Some(1), end_tokens: vec![2], tokenizer: Some(3), priority: 0 };
    let (requests, mut answer) = match Call::read(&tensors, &defaults, ENGINE.bounds()) {
        Call::Probe { .. } | Call::Cancel(_) => return,
        Call::Generate { requests, answer, .. } => (requests, answer),
    };
    for (row, request) in requests.into_iter().enumerate() {
        generate(&ENGINE, request).into_iter().for_each(|event| answer.absorb(row, event));
    }
    while let Response::Partial(_) = answer.next_response(streams).expect("every call ends") {}
}
