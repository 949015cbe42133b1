//! Carries step buffers to the GPU and results back, for two steps at a time, and keeps the graphs that
//! point into them.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use wingbeat_device::{Outcome, Step};

use super::buffer;
use super::buffer::{Addresses, StepBuffer};
use super::queue::Queue;
use crate::driver::{Address, Gpu, Graph, Memory, Pinned};

/// The step buffer's first size, for each row that a step may have. Only very long lists of penalties or pages need more.
const STEP_WORDS_PER_ROW: usize = 512;
/// Each takes a megabyte or so of the GPU's memory. At this many, a new one replaces the least
/// recently used. Destroying a graph takes time, so no step destroys more than one.
pub const MOST_GRAPHS: usize = 256;
/// Capturing a graph costs a millisecond, so a decode step's shape must be seen this often first.
const DECODE_SIGHTINGS: usize = 2;
/// A prefill step's shape must be seen more often, because someone is waiting for its first token.
pub const PREFILL_SIGHTINGS: usize = 8;
/// A capture fails when another backend of Triton waits for the whole GPU just then. The next
/// attempt comes this many steps later, and twice as late after each further failure, up to a limit.
const FIRST_PAUSE: usize = 16;
const LONGEST_PAUSE: usize = 4096;

struct Captured {
    graph: Graph,
    last_step: u64,
}

pub struct Exchange {
    gpu: Arc<Gpu>,
    step_buffer: Memory,
    step_words: usize,
    results: Memory,
    uploads: [Pinned; 2],
    downloads: [Pinned; 2],
    /// Which of each pair the next step takes.
    turn: usize,
    /// The turn and the number of samples of each step that has not been collected.
    started: VecDeque<(usize, usize)>,
    /// Both are keyed by the numbers of rows and samples.
    graphs: HashMap<(usize, usize), Captured>,
    sightings: HashMap<(usize, usize), usize>,
    /// Graphs that point into an earlier step buffer. They are the first to be replaced.
    outdated: Vec<Graph>,
    /// Counts the uploaded steps.
    steps: u64,
    /// How many steps to go without capturing. It is zero unless the last capture failed.
    pause: usize,
    pause_left: usize,
}

impl Exchange {
    pub fn new(gpu: &Arc<Gpu>, rows: usize) -> Result<Self> {
        let (step_words, result_words) = (rows * STEP_WORDS_PER_ROW, rows * buffer::RESULT_WORDS);
        Ok(Self {
            gpu: gpu.clone(),
            step_buffer: Memory::new(gpu, 4 * step_words)?,
            step_words,
            results: Memory::zeroed(gpu, 4 * result_words)?,
            uploads: pair(gpu, step_words)?,
            downloads: pair(gpu, result_words)?,
            turn: 0,
            started: VecDeque::with_capacity(2),
            graphs: HashMap::new(),
            sightings: HashMap::new(),
            outdated: Vec::new(),
            steps: 0,
            pause: 0,
            pause_left: 0,
        })
    }

    pub fn results(&self) -> Address {
        self.results.address()
    }

    pub fn upload(&mut self, step_buffer: &StepBuffer) -> Result<Addresses> {
        ensure!(self.started.len() < 2, "two steps are under way already");
        self.steps += 1;
        if step_buffer.words.len() > self.step_words {
            self.outdated.extend(self.graphs.drain().map(|(_, captured)| captured.graph));
            self.step_words = 2 * step_buffer.words.len();
            self.step_buffer = Memory::new(&self.gpu, 4 * self.step_words)?;
            self.uploads = pair(&self.gpu, self.step_words)?;
        }
        self.uploads[self.turn].upload(&step_buffer.words, &self.step_buffer)?;
        Ok(step_buffer.addresses(self.step_buffer.address()))
    }

    pub fn graph(&mut self, step: &Step) -> Option<&Graph> {
        let captured = self.graphs.get_mut(&shape(step))?;
        captured.last_step = self.steps;
        Some(&captured.graph)
    }

    pub fn has_graphs(&self) -> bool {
        !self.graphs.is_empty()
    }

    pub fn forget_graphs(&mut self) {
        self.graphs.clear();
        self.sightings.clear();
    }

    /// Starts the step's launches, and captures them as a graph once their shape has recurred.
    ///
    /// # Safety
    ///
    /// The queue must meet the terms of [`Queue::start`].
    pub unsafe fn start(&mut self, step: &Step, queue: &Queue) -> Result<()> {
        // SAFETY: the caller vouches for the launches.
        let start = || unsafe { queue.start() };
        if step.rows() > queue.tuning.graph_rows {
            return start();
        }
        let seen = self.sightings.entry(shape(step)).or_default();
        *seen += 1;
        let is_decode = step.rows() == step.samples.len();
        if *seen < if is_decode { DECODE_SIGHTINGS } else { PREFILL_SIGHTINGS } {
            return start();
        }
        if self.pause_left > 0 {
            self.pause_left -= 1;
            return start();
        }
        self.make_room_for_graph();
        match self.gpu.capture(start) {
            Ok(graph) => {
                self.pause = 0;
                let entry = self.graphs.entry(shape(step));
                let captured = entry.insert_entry(Captured { graph, last_step: self.steps });
                // SAFETY: the graph holds the same launches.
                unsafe { captured.get().graph.launch() }
            }
            Err(error) => {
                if self.pause == 0 {
                    log::warn!("going on without new CUDA graphs for a while: {error:#}");
                }
                self.pause = (2 * self.pause).clamp(FIRST_PAUSE, LONGEST_PAUSE);
                self.pause_left = self.pause;
                start()
            }
        }
    }

    fn make_room_for_graph(&mut self) {
        if self.outdated.pop().is_some() || self.graphs.len() < MOST_GRAPHS {
            return;
        }
        let oldest = self.graphs.iter().min_by_key(|(_, captured)| captured.last_step);
        let shape = *oldest.expect("there are graphs").0;
        self.graphs.remove(&shape);
        self.sightings.remove(&shape);
    }

    pub fn download(&mut self, samples: usize, words: usize) -> Result<()> {
        self.downloads[self.turn].download(words, &self.results)?;
        self.started.push_back((self.turn, samples));
        self.turn ^= 1;
        Ok(())
    }

    pub fn collect(&mut self, outcome: &mut Outcome) -> Result<()> {
        let (turn, samples) = self.started.pop_front().context("no step was launched")?;
        buffer::read_results(self.downloads[turn].words()?, samples, outcome);
        Ok(())
    }
}

fn pair(gpu: &Arc<Gpu>, words: usize) -> Result<[Pinned; 2]> {
    Ok([Pinned::new(gpu, words)?, Pinned::new(gpu, words)?])
}

fn shape(step: &Step) -> (usize, usize) {
    (step.rows(), step.samples.len())
}
