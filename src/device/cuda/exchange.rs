//! Carries plans to the GPU and results back, for two steps at a time, and keeps the graphs that
//! point into them.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::driver::{Address, Gpu, Graph, Memory, Pinned};
use super::plan::{self, Addresses, Plan};
use super::queue::Queue;
use crate::device::{Outcome, Step};

/// For each row that a step may have. Only very long lists of penalties or pages need more.
const PLAN_WORDS_PER_ROW: usize = 512;
/// Each takes a megabyte or so of the GPU's memory. At this many, all make way for new ones.
const MOST_GRAPHS: usize = 256;

pub struct Exchange {
    gpu: Arc<Gpu>,
    plan: Memory,
    plan_words: usize,
    results: Memory,
    uploads: [Pinned; 2],
    downloads: [Pinned; 2],
    /// Which of each pair the next step takes.
    turn: usize,
    /// The turn and the number of samples of each step that has not been collected.
    started: VecDeque<(usize, usize)>,
    /// Both are by rows and samples.
    graphs: HashMap<(usize, usize), Graph>,
    sightings: HashMap<(usize, usize), usize>,
}

impl Exchange {
    pub fn new(gpu: &Arc<Gpu>, rows: usize) -> Result<Self> {
        let (plan_words, result_words) = (rows * PLAN_WORDS_PER_ROW, rows * plan::RESULT_WORDS);
        Ok(Self {
            gpu: gpu.clone(),
            plan: Memory::new(gpu, 4 * plan_words)?,
            plan_words,
            results: Memory::zeroed(gpu, 4 * result_words)?,
            uploads: pair(gpu, plan_words)?,
            downloads: pair(gpu, result_words)?,
            turn: 0,
            started: VecDeque::with_capacity(2),
            graphs: HashMap::new(),
            sightings: HashMap::new(),
        })
    }

    pub fn results(&self) -> Address {
        self.results.address()
    }

    pub fn upload(&mut self, plan: &Plan) -> Result<Addresses> {
        ensure!(self.started.len() < 2, "two steps are under way already");
        if plan.words.len() > self.plan_words {
            self.graphs.clear();
            self.plan_words = 2 * plan.words.len();
            self.plan = Memory::new(&self.gpu, 4 * self.plan_words)?;
            self.uploads = pair(&self.gpu, self.plan_words)?;
        }
        self.uploads[self.turn].upload(&plan.words, &self.plan)?;
        Ok(plan.addresses(self.plan.address()))
    }

    pub fn graph(&self, step: &Step) -> Option<&Graph> {
        self.graphs.get(&shape(step))
    }

    /// Starts the step's launches. Capturing costs a millisecond, so it waits for a shape to recur:
    /// the end of a prompt, which someone is waiting for, more often than a decode step.
    pub fn start(&mut self, step: &Step, queue: &mut Queue) -> Result<()> {
        if step.rows() > queue.tuning.graph_rows {
            return queue.start();
        }
        let seen = self.sightings.entry(shape(step)).or_default();
        *seen += 1;
        if *seen < if step.rows() == step.samples.len() { 2 } else { 8 } {
            return queue.start();
        }
        if self.graphs.len() == MOST_GRAPHS {
            self.graphs.clear();
            self.sightings.clear();
        }
        match self.gpu.capture(|| queue.start()) {
            Ok(graph) => self.graphs.entry(shape(step)).or_insert(graph).launch(),
            Err(error) => {
                log::warn!("going on without new CUDA graphs: {error:#}");
                queue.tuning.graph_rows = 0;
                queue.start()
            }
        }
    }

    pub fn download(&mut self, step: &Step, plan: &Plan) -> Result<()> {
        self.downloads[self.turn].download(plan.result_words, &self.results)?;
        self.started.push_back((self.turn, step.samples.len()));
        self.turn ^= 1;
        Ok(())
    }

    pub fn collect(&mut self, outcome: &mut Outcome) -> Result<()> {
        let (turn, samples) = self.started.pop_front().context("no step was launched")?;
        plan::read_results(self.downloads[turn].words()?, samples, outcome);
        Ok(())
    }
}

fn pair(gpu: &Arc<Gpu>, words: usize) -> Result<[Pinned; 2]> {
    Ok([Pinned::new(gpu, words)?, Pinned::new(gpu, words)?])
}

fn shape(step: &Step) -> (usize, usize) {
    (step.rows(), step.samples.len())
}
