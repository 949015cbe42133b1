//! Times each operation inside whole steps, where its weights and pages come from memory as they
//! do when serving.

use std::fmt;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use wingbeat_device::decoder::Decoder;
use wingbeat_device::{
    DeviceSettings, Outcome, PageCopy, Pick, Runner, Sample, Segment, Step, Token,
};
use wingbeat_model::Model;

use super::roofline::{Probe, Roofline};
use crate::attention::cache::PAGE_TOKENS;
use crate::runtime::kernels;
use crate::{Cpu, with_formats};

const SEQUENCES: usize = 6;
/// Each kind of step is repeated for about this long, and the median of each operation is kept.
const SECONDS_PER_STEP: f64 = 4.0;

#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    Linear { inputs: usize, outputs: usize },
    Named(&'static str),
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Linear { inputs, outputs } => f.pad(&format!("linear {inputs} to {outputs}")),
            Self::Named(name) => f.pad(name),
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub seconds: f64,
    /// A multiply-add counts as two operations.
    pub operations: usize,
    /// The bytes of weights and KV pages read, each counted once.
    pub bytes: usize,
}

impl std::ops::AddAssign for Cost {
    fn add_assign(&mut self, other: Self) {
        self.seconds += other.seconds;
        self.operations += other.operations;
        self.bytes += other.bytes;
    }
}

/// Attributes to each operation the time since the previous one ended.
pub struct Stopwatch {
    last: Instant,
    costs: Vec<(Operation, Cost)>,
}

impl Stopwatch {
    pub fn lap(&mut self, operation: Operation, operations: usize, bytes: usize) {
        let before = std::mem::replace(&mut self.last, Instant::now());
        let cost = Cost { seconds: (self.last - before).as_secs_f64(), operations, bytes };
        match self.costs.iter_mut().find(|(known, _)| *known == operation) {
            Some((_, total)) => *total += cost,
            None => self.costs.push((operation, cost)),
        }
    }
}

pub struct Profile {
    pub device: String,
    pub steps: Vec<Timed>,
}

/// One kind of step.
pub struct Timed {
    pub name: String,
    pub roofline: Roofline,
    /// The operations in order of first execution.
    pub costs: Vec<(Operation, Cost)>,
}

/// Profiles steps that end `context` tokens into their sequences, on the instruction set named.
pub fn profile(
    model: &Model,
    settings: &DeviceSettings,
    isa: Option<&str>,
    context: usize,
) -> Result<Profile> {
    let supported = kernels::supported();
    let isa = supported
        .iter()
        .find(|each| isa.is_none_or(|name| name.eq_ignore_ascii_case(each.name())))
        .with_context(|| {
            let names: Vec<_> = supported.iter().map(|each| each.name()).collect();
            format!("--isa must be one of those that this CPU runs: {names:?}")
        })?;
    let longest = model.spec.context_length;
    ensure!((1..=longest).contains(&context), "--context must be from 1 to {longest}");
    let model = &with_formats(model, settings);
    let mut decoder = Decoder::load(model, Cpu::new(*isa, model, settings)?)?;
    let (capacity, pages) = (decoder.capacity(), context.div_ceil(PAGE_TOKENS));
    ensure!(
        SEQUENCES * pages <= capacity.common_pages()
            && capacity.states.is_none_or(|states| SEQUENCES <= states.count),
        "the KV cache cannot hold {SEQUENCES} sequences of {context} tokens; lower --context"
    );

    // The OS maps unwritten pages to one shared zero page, which would stay in the CPU's cache. So
    // write to every KV page first.
    let first = PAGE_TOKENS.min(capacity.max_rows).min(longest);
    time(&mut decoder, &step(model, 1, first, first))?;
    let copies =
        (1..SEQUENCES * pages).map(|to| PageCopy { from: 0, to: to as u32, tokens: first });
    time(
        &mut decoder,
        &Step {
            copies: copies.clone().collect(),
            window_copies: copies.collect(),
            ..Step::default()
        },
    )?;

    let (sequences, chunk) = (SEQUENCES.min(capacity.max_rows), capacity.max_rows.min(context));
    let kinds = [
        ("one sequence decoding".to_owned(), 1, 1),
        (format!("{sequences} sequences decoding"), sequences, 1),
        (format!("{chunk} tokens of a prompt"), 1, chunk),
    ];
    let cpu = decoder.device();
    let probe = Probe::new(cpu.isa, cpu.budget.usual.instruction(cpu.isa), &mut cpu.pool)?;
    let mut steps = Vec::new();
    for (name, sequences, rows) in kinds {
        steps.push(measure(&mut decoder, &probe, name, &step(model, sequences, rows, context))?);
    }
    Ok(Profile { device: decoder.describe(), steps })
}

/// A step with `rows` rows for each sequence, ending at position `context`. Each sequence's last
/// row is sampled.
pub fn step(model: &Model, sequences: usize, rows: usize, context: usize) -> Step {
    let (mut step, pages) = (Step::default(), context.div_ceil(PAGE_TOKENS));
    let tokens = wingbeat_device::conformance::scoring::random_tokens(model, sequences * rows, 1);
    step.tokens.extend(tokens.into_iter().map(Token::Known));
    step.page_table.extend(0..(sequences * pages) as u32);
    for index in 0..sequences {
        step.segments.push(Segment {
            rows: index * rows..(index + 1) * rows,
            position: context - rows,
            pages: index * pages..(index + 1) * pages,
        });
        step.samples.push(Sample::plain((index + 1) * rows - 1, Pick::Best, None));
    }
    if model.spec.delta_net.is_some() {
        step.settle_in_place();
    }
    step
}

fn time(decoder: &mut Decoder<Cpu>, step: &Step) -> Result<Vec<(Operation, Cost)>> {
    decoder.device().stopwatch = Some(Stopwatch { last: Instant::now(), costs: Vec::new() });
    decoder.launch(step)?;
    decoder.collect(&mut Outcome::default())?;
    Ok(decoder.device().stopwatch.take().expect("it was set above").costs)
}

fn measure(decoder: &mut Decoder<Cpu>, probe: &Probe, name: String, step: &Step) -> Result<Timed> {
    let (started, mut runs, mut roofline) = (Instant::now(), Vec::new(), Vec::new());
    while runs.len() < 5 || started.elapsed().as_secs_f64() < SECONDS_PER_STEP {
        roofline.push(probe.measure(&mut decoder.device().pool));
        // Run a warm-up step first, since the probe has flushed the CPU's caches.
        time(decoder, step)?;
        runs.push(time(decoder, step)?);
    }
    let costs = runs[0].iter().enumerate().map(|(index, &(operation, cost))| {
        (operation, Cost { seconds: median(runs.iter().map(|run| run[index].1.seconds)), ..cost })
    });
    let roofline = Roofline {
        bytes_per_second: median(roofline.iter().map(|each| each.bytes_per_second)),
        operations_per_second: median(roofline.iter().map(|each| each.operations_per_second)),
    };
    Ok(Timed { name, roofline, costs: costs.collect() })
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
