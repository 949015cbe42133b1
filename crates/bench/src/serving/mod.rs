//! `wingbeat bench serving`: times any server that has OpenAI's `/v1/completions`.

mod client;
mod corpus;
mod crowding;
mod editing;
mod job;
mod report;
mod rewriting;
mod schemas;
mod workloads;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Args;
use client::{Client, Timing};
use corpus::Corpus;
use crowding::Load;
use job::Job;
use report::{Report, Summary};
use workloads::{Plan, Variants, Workload};

use crate::server::{Address, Server};

/// How long a typist takes from one suggestion to the next keystroke.
const PAUSE: Duration = Duration::from_millis(200);

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    address: Address,
    /// The model's name in requests [default: the first that the server lists]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// The model's tokenizer, which cuts prompts to length [default: the model's name as a hub id]
    #[arg(long, value_name = "HUB_ID|PATH")]
    tokenizer: Option<String>,
    /// What to run, in this order
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "burst,single,prefill,typing")]
    workloads: Vec<Workload>,
    #[command(flatten)]
    variants: Variants,
    /// A folder of source files to cut prompts from [default: python3's standard library]
    #[arg(long, value_name = "DIR")]
    code: Option<PathBuf>,
    /// Chooses the prompts. Used twice on one server, it times the prefix cache [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u32>,
    /// Also write the results to this file as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let client = Client::new(Server::at(&arguments.address), arguments.model.clone())?;
    let tokenizer = arguments.tokenizer.as_deref().unwrap_or(client.model());
    let corpus = Corpus::load(arguments.code.as_deref(), tokenizer)?;
    let seed = arguments.seed.unwrap_or_else(|| fastrand::u32(..));
    let mut report = Report::start(&arguments.address.url, client.model(), seed);
    // A wrong path is found now, and a later failure keeps the rows before it.
    report.save(arguments.json.as_deref())?;
    client.complete(&Job::greedy("import os\n", 8))?;
    for workload in &arguments.workloads {
        for (name, plan) in workload.plans(&corpus, seed, &arguments.variants)? {
            let (timings, seconds) = time(&client, &plan).with_context(|| format!("in {name}"))?;
            report.add(Summary::new(name, &timings, seconds));
            report.save(arguments.json.as_deref())?;
        }
    }
    Ok(())
}

/// Each timed request's course, and the seconds that they took in all.
fn time(client: &Client, plan: &Plan) -> Result<(Vec<Timing>, f64)> {
    let in_turn = |timings: Vec<Timing>| {
        let seconds = timings.iter().map(|timing| timing.done).sum();
        (timings, seconds)
    };
    match plan {
        Plan::InTurn(jobs) => time_in_turn(client, jobs, Duration::ZERO).map(in_turn),
        Plan::Paused(jobs, pause) => time_in_turn(client, jobs, *pause).map(in_turn),
        Plan::Predicted(jobs) => {
            jobs.iter().map(|job| rewriting::time(client, job)).collect::<Result<_>>().map(in_turn)
        }
        Plan::Arrivals(jobs) => thread::scope(|scope| {
            let start = Instant::now();
            let mut calls = Vec::new();
            for (arrival, job) in jobs {
                thread::sleep(arrival.saturating_sub(start.elapsed()));
                calls.push(thread::Builder::new().spawn_scoped(scope, || client.complete(job))?);
            }
            let timings = calls.into_iter().map(|call| call.join().expect("a call does not panic"));
            Ok((timings.collect::<Result<_>>()?, start.elapsed().as_secs_f64()))
        }),
        Plan::Beside(jobs, load) => time_beside(client, jobs, load).map(in_turn),
    }
}

fn time_in_turn(client: &Client, jobs: &[Job], pause: Duration) -> Result<Vec<Timing>> {
    let mut timings = Vec::new();
    for job in jobs {
        let timing = client.complete(job)?;
        timings.extend(job.timed.then_some(timing));
        thread::sleep(pause);
    }
    Ok(timings)
}

fn time_beside(client: &Client, jobs: &[Job], load: &Load) -> Result<Vec<Timing>> {
    for opening in jobs.iter().filter(|job| !job.timed) {
        client.complete(opening)?;
    }
    let is_over = AtomicBool::new(false);
    let keep_loading = || {
        while !is_over.load(Ordering::Relaxed) {
            client.send(load)?;
        }
        anyhow::Ok(())
    };
    thread::scope(|scope| {
        let loaders: Vec<_> = (0..load.clients).map(|_| scope.spawn(keep_loading)).collect();
        let keystroke = |job| {
            thread::sleep(PAUSE);
            client.complete(job)
        };
        let timings = jobs.iter().filter(|job| job.timed).map(keystroke).collect();
        is_over.store(true, Ordering::Relaxed);
        loaders.into_iter().try_for_each(|loader| loader.join().expect("a call does not panic"))?;
        timings
    })
}
