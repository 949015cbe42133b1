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
/// Each takes a megabyte or so of the GPU's memory.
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
    /// By rows and samples. `None` for a shape that has been seen once.
    graphs: HashMap<(usize, usize), Option<Graph>>,
    captured: usize,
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
            captured: 0,
        })
    }

    pub fn results(&self) -> Address {
        self.results.address()
    }

    pub fn upload(&mut self, plan: &Plan) -> Result<Addresses> {
        ensure!(self.started.len() < 2, "two steps are under way already");
        if plan.words.len() > self.plan_words {
            self.graphs.clear();
            self.captured = 0;
            self.plan_words = 2 * plan.words.len();
            self.plan = Memory::new(&self.gpu, 4 * self.plan_words)?;
            self.uploads = pair(&self.gpu, self.plan_words)?;
        }
        self.uploads[self.turn].upload(&plan.words, &self.plan)?;
        Ok(plan.addresses(self.plan.address()))
    }

    pub fn graph(&self, step: &Step) -> Option<&Graph> {
        self.graphs.get(&shape(step))?.as_ref()
    }

    /// Starts the step's launches. Capturing costs a millisecond, so it waits for a shape to recur.
    pub fn start(&mut self, step: &Step, queue: &Queue) -> Result<()> {
        let wanted = step.rows() <= queue.tuning.graph_rows && self.captured < MOST_GRAPHS;
        if !wanted || self.graphs.insert(shape(step), None).is_none() {
            return queue.start();
        }
        let graph = self.gpu.capture(|| queue.start())?;
        graph.launch()?;
        self.graphs.insert(shape(step), Some(graph));
        self.captured += 1;
        Ok(())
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
