//! Single matmuls, bit for bit.

use std::collections::HashSet;

use half::{bf16, f16};

use super::*;
use crate::driver::Pinned;
use crate::matmul::choice::Batch;
use crate::matmul::packing::Packing;
use crate::matmul::record::Record;
use crate::step::arguments::Specialisation;

const OUTPUTS: usize = 16;
const ROWS: usize = 8;
/// The products of one `mma` instruction.
const DEPTH: usize = 16;

/// A matrix and some rows on the GPU.
struct Product {
    gpu: Arc<Gpu>,
    matrix: Matrix,
    input: Buffer,
    rows: usize,
}

impl Product {
    fn new(gpu: &Arc<Gpu>, packing: Packing, values: &[f32]) -> Self {
        let inputs = packing.linear.inputs();
        let rows = values.len() / inputs;
        let input = Buffer::new(gpu, rows, inputs, Precision::Working).unwrap();
        let mut bits = vec![0; inputs];
        for (row, values) in values.chunks(inputs).enumerate() {
            matmul::packing::narrow(packing.dtype, values, &mut bits);
            input.memory().write(2 * row * input.stride, bytemuck::cast_slice(&bits)).unwrap();
        }
        let matrix = Matrix::load(gpu, packing, 1, &mut Vec::new()).unwrap();
        Self { gpu: gpu.clone(), matrix, input, rows }
    }

    /// Runs the launch that `list` makes, and returns its sums row by row.
    fn sums(&self, queue: &mut Queue, list: impl FnOnce(&mut Queue, Source, Target)) -> Vec<f32> {
        let Self { gpu, matrix, input, rows } = self;
        let out = Buffer::new(gpu, *rows, matrix.outputs, Precision::Full).unwrap();
        let source = Source { buffer: input, norm: None, rows: *rows, scratch: input };
        queue.clear();
        list(queue, source, Target { buffer: &out, column: 0, add: false });
        // SAFETY: the launch names only the matrix, and the buffers that were made for it.
        unsafe { queue.start() }.unwrap();
        let mut host = Pinned::new(gpu, rows * out.stride).unwrap();
        host.download(rows * out.stride, out.memory()).unwrap();
        let rows = host.words().unwrap().chunks(out.stride);
        rows.flat_map(|row| row[..out.width].iter().map(|&bits| f32::from_bits(bits))).collect()
    }
}

/// The weights and the rows of a matmul, each in the order in which its products are added.
struct Chain {
    dtype: Dtype,
    weights: Vec<Vec<f32>>,
    rows: Vec<Vec<f32>>,
}

impl Chain {
    fn new(dtype: Dtype, mut value: impl FnMut() -> f32) -> Self {
        let mut rounded = || match dtype {
            Dtype::F16 => f16::from_f32(value()).to_f32(),
            _ => bf16::from_f32(value()).to_f32(),
        };
        let mut lists =
            |count| (0..count).map(|_| (0..4 * DEPTH).map(|_| rounded()).collect()).collect();
        Self { dtype, weights: lists(OUTPUTS), rows: lists(ROWS) }
    }

    /// The kernel's sums in one run, with product `k` at `place(k)` and zeros in between.
    fn on_gpu(&self, gpu: &Arc<Gpu>, place: impl Fn(usize) -> usize) -> Vec<f32> {
        const INPUTS: usize = 16 * DEPTH;
        // `kernels/weights.cuh` deals every 32 inputs out to two instructions.
        let column = |k: usize| k / 32 * 32 + k % 8 / 2 * 8 + k / 8 % 4 * 2 + k % 2;
        let spread = |lists: &[Vec<f32>]| {
            let mut values = vec![0.0; lists.len() * INPUTS];
            for (list, out) in lists.iter().zip(values.chunks_mut(INPUTS)) {
                list.iter().enumerate().for_each(|(k, &x)| out[column(place(k))] = x);
            }
            values
        };
        let linear =
            Linear::plain(wingbeat_model::Tensor::from_values(INPUTS, spread(&self.weights)), None);
        let packing = Packing::new(&linear, self.dtype);
        let product = Product::new(gpu, packing, &spread(&self.rows));
        let tuning = Tuning { split_warps: 0, ..Tuning::USUAL };
        product.sums(&mut Queue::new(gpu, self.dtype, tuning).unwrap(), |queue, source, target| {
            matmul::multiply(queue, source, &product.matrix, target)
        })
    }

    /// The same by the model that was published with MMA-Sim (arXiv 2511.10909).
    fn by_the_model(&self, architecture: usize) -> Vec<f32> {
        let (group, bits) = if architecture >= 90 { (DEPTH, 25) } else { (DEPTH / 2, 24) };
        let exponent = |x: f64, least: i32| {
            if x == 0.0 { -126 } else { ((x.to_bits() >> 52 & 0x7ff) as i32 - 1023).max(least) }
        };
        let least = if self.dtype == Dtype::F16 { -14 } else { -126 };
        let truncate = |x: f64, unit: i32| (x / 2f64.powi(unit)).trunc() * 2f64.powi(unit);
        let add = |sum: f64, (weights, row): (&[f32], &[f32])| {
            let pairs = weights.iter().zip(row).map(|(&a, &b)| (f64::from(a), f64::from(b)));
            let exponents = pairs.clone().map(|(a, b)| exponent(a, least) + exponent(b, least));
            let unit = exponents.fold(exponent(sum, -126), i32::max) - bits;
            let total = pairs.map(|(a, b)| a * b).chain([sum]).map(|x| truncate(x, unit)).sum();
            truncate(total, exponent(total, -126) - 23)
        };
        let sums = self.rows.iter().flat_map(|row| {
            let sum = move |weights: &Vec<f32>| {
                weights.chunks(group).zip(row.chunks(group)).fold(0.0, add) as f32
            };
            self.weights.iter().map(sum)
        });
        sums.collect()
    }
}

#[test]
#[ignore = "needs CUDA"]
fn the_kernels_add_as_the_published_model_of_tensor_cores_does() {
    let (gpu, mut random) = (gpu(), fastrand::Rng::with_seed(1));
    let ranges = [
        (Dtype::F16, -4..2),
        (Dtype::F16, -26..15),
        (Dtype::Bf16, -4..2),
        (Dtype::Bf16, -38..40),
        (Dtype::Bf16, -75..-62),
        (Dtype::Bf16, -20..58),
    ];
    for (dtype, exponents) in ranges.into_iter().filter(|range| crate::computes_in(FIRST, range.0))
    {
        let signed = Chain::new(dtype, || {
            let sign = [-1.0, 1.0, -1.0, 1.0, 0.0][random.usize(..5)];
            sign * (1.0 + random.f32()) * 2f32.powi(random.i32(exponents.clone()))
        });
        // These fill the adder to its last bit.
        let largest = Chain::new(dtype, || 1.99 - random.f32() / 100.0);
        for chain in [signed, largest] {
            let expected = chain.by_the_model(gpu.properties.architecture);
            assert_eq!(chain.on_gpu(&gpu, |k| k), expected, "{dtype:?}, {exponents:?}");
        }
    }
}

/// Adding the products one by one would give the same bits in each case but the first.
#[test]
#[ignore = "needs CUDA"]
fn the_kernels_would_give_other_bits_if_they_regrouped_k() {
    let (gpu, mut random) = (gpu(), fastrand::Rng::with_seed(2));
    let chain = Chain::new(Dtype::F16, || random.f32() - 0.5);
    let usual = chain.on_gpu(&gpu, |k| k);
    assert_eq!(chain.on_gpu(&gpu, |k| k ^ 7), usual, "the order within a group does not count");
    let in_groups_of = |size| chain.on_gpu(&gpu, |k| k / size * DEPTH + k % size);
    assert_eq!(in_groups_of(8) == usual, gpu.properties.architecture < 90);
    assert_ne!(in_groups_of(4), usual);
    assert_ne!(chain.on_gpu(&gpu, |k| k + 2), usual);
}

#[test]
#[ignore = "needs CUDA"]
fn the_kernels_give_a_product_the_same_bits_in_every_layout() {
    let (gpu, mut random) = (gpu(), fastrand::Rng::with_seed(3));
    let mut values = |count| (0..count).map(|_| random.f32() - 0.5).collect::<Vec<_>>();
    let mut queue = Queue::new(&gpu, Dtype::F16, Tuning::USUAL).unwrap();
    let (mut kernels, mut sharing) = (HashSet::new(), HashSet::new());
    // Eight runs of which the last are short or empty, and two runs.
    for (outputs, inputs, rows) in [(100, 648, 3), (100, 648, 19), (150, 136, 70)] {
        let plain = wingbeat_model::Tensor::from_values(inputs, values(outputs * inputs));
        let coded = |at: usize| {
            synthetic::coded_tensor(outputs, inputs, synthetic::codings()[at].into(), 1.0, 1)
        };
        for weights in [plain, coded(0), coded(1)] {
            let linear = Linear::plain(weights, Some(values(outputs)));
            let packing = Packing::new(&linear, Dtype::F16);
            let format = packing.dimensions().format;
            let product = Product::new(&gpu, packing, &values(rows * inputs));
            let chooser = queue.chooser(&product.matrix, Batch::dense(1, rows, false));
            let mut first = None;
            for layout in chooser.layouts().collect::<Vec<_>>() {
                let sums = product.sums(&mut queue, |queue, source, target| {
                    matmul::multiply_as(queue, layout, source, &product.matrix, target)
                });
                assert!(sums == *first.get_or_insert_with(|| sums.clone()), "{layout:?}");
                kernels.insert((layout.tiling, format));
                sharing.extend((layout.shares > 1).then_some((layout.tiling, format)));
            }
        }
    }
    assert_eq!(sharing, kernels);
    // Only an H100 or its like has the shared memory for every kernel.
    assert!(gpu.properties.architecture != 90 || kernels == Tiling::kernels(90).collect());
}

/// A row with a single 1 picks one weight of each output, as the kernel unpacked it.
#[test]
#[ignore = "needs CUDA"]
fn the_kernels_unpack_every_coding_to_the_weights_that_it_stands_for() {
    let (gpu, (outputs, inputs)) = (gpu(), (21, 280));
    let picks = Vec::from_iter((0..inputs * inputs).map(|at| f32::from(at % (inputs + 1) == 0)));
    let types = [(Dtype::F16, 2f32.powi(-11)), (Dtype::Bf16, 2f32.powi(-8))];
    for (dtype, rounding) in types.into_iter().filter(|own| crate::computes_in(FIRST, own.0)) {
        let mut queue = Queue::new(&gpu, dtype, Tuning::USUAL).unwrap();
        for coding in synthetic::codings() {
            let tensor = synthetic::coded_tensor(outputs, inputs, coding.into(), 10.0, 1);
            let (weights, linear) = (tensor.to_vec().unwrap(), Linear::plain(tensor, None));
            let product = Product::new(&gpu, Packing::new(&linear, dtype), &picks);
            let sums = product.sums(&mut queue, |queue, source, target| {
                matmul::multiply(queue, source, &product.matrix, target)
            });
            for (output, row) in weights.chunks(inputs).enumerate() {
                // The scale, the offset and the weight are each rounded once.
                let limit = 3.0 * rounding * row.iter().fold(0.0, |most, x| x.abs().max(most));
                for (input, weight) in row.iter().enumerate() {
                    let found = sums[input * outputs + output];
                    assert!((found - weight).abs() <= limit, "{coding:?}: {found} for {weight}");
                }
            }
        }
    }
}

#[test]
#[ignore = "needs CUDA"]
fn the_kernels_give_the_same_bits_in_each_specialised_loop_as_in_the_generic_one() {
    let (gpu, mut random, inputs) = (gpu(), fastrand::Rng::with_seed(4), 1240);
    let rows = Vec::from_iter((0..3 * inputs).map(|_| random.f32() - 0.5));
    // What `--quantize` makes of a model must be specialised, as must some formats of files.
    let model = synthetic::model(Style::Llama, Shape::QWEN_CODER_SMALL, 1);
    let mut codings = HashSet::new();
    for quantization in [Quantization::Int8, Quantization::Int4] {
        let quantised = quantize::apply(&model, &settings(Dtype::F16, Some(quantization), 1));
        codings.extend(quantised.linears().iter().map(|linear| linear.coded().unwrap().coding));
    }
    let is_specialised =
        |&coding: &Coding| Record(coding).specialisation() != Specialisation::Generic;
    assert!(codings.iter().all(is_specialised), "{codings:?}");
    codings.extend(synthetic::codings().into_iter().filter(is_specialised));

    let mut seen = HashSet::new();
    for dtype in [Dtype::F16, Dtype::Bf16].into_iter().filter(|&dtype| computes_in(FIRST, dtype)) {
        let mut queue = Queue::new(&gpu, dtype, Tuning::USUAL).unwrap();
        for &coding in &codings {
            let linear =
                Linear::plain(synthetic::coded_tensor(21, inputs, coding.into(), 1.0, 1), None);
            let product = Product::new(&gpu, Packing::new(&linear, dtype), &rows);
            // The rings have several depths, and each wraps around.
            let sums = [(0, 1), (1, 1), (1, 5), (1, 99)].map(|(specialised_loops, deep_rings)| {
                queue.tuning =
                    Tuning { specialised_loops, deep_rings, split_warps: 0, ..Tuning::USUAL };
                product.sums(&mut queue, |queue, source, target| {
                    matmul::multiply(queue, source, &product.matrix, target);
                    let Some(Call::Matmul(.., matmul)) = queue.last_call() else { panic!() };
                    seen.insert(matmul.specialisation);
                })
            });
            assert!(sums.iter().all(|other| *other == sums[0]), "{coding:?} in {dtype:?}");
        }
    }
    assert_eq!(seen.len(), 8, "{seen:?}");
}
