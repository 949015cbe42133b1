//! `wingbeat bench`: one file per benchmark.

mod gpu;
mod kernels;
mod perplexity;

use anyhow::Result;
use clap::{Arg, Subcommand};

#[derive(Subcommand)]
pub enum Benchmark {
    /// Time code-completion workloads against any OpenAI-style server
    Serving(wingbeat_bench::serving::Arguments),
    /// Print the edits that the editing workload makes of a repository's commits, as JSON lines
    Edits(wingbeat_bench::replay::Arguments),
    /// Score a running server's suggestions on your own code
    Quality(wingbeat_bench::quality::Arguments),
    /// Time a GPU on models with random weights, beside its limits and cuBLAS
    Gpu(gpu::Arguments),
    /// Time each CPU operation at a model's shapes, beside this machine's limits
    #[command(mut_args(hide_engine_flag))]
    Kernels(kernels::Arguments),
    /// Score a text file, to see what --quantize or --dtype costs in accuracy
    #[command(mut_args(hide_engine_flag))]
    Perplexity(perplexity::Arguments),
}

/// Hides the flags that mean nothing to a benchmark that drives a device with no engine.
fn hide_engine_flag(flag: Arg) -> Arg {
    let unused =
        matches!(flag.get_long(), Some("max-requests" | "no-prefix-cache" | "no-speculation"));
    flag.hide(unused)
}

pub fn run(benchmark: Benchmark) -> Result<()> {
    match benchmark {
        Benchmark::Serving(arguments) => wingbeat_bench::serving::run(&arguments),
        Benchmark::Edits(arguments) => wingbeat_bench::replay::run(&arguments),
        Benchmark::Quality(arguments) => wingbeat_bench::quality::run(&arguments),
        Benchmark::Gpu(arguments) => gpu::run(&arguments),
        Benchmark::Kernels(arguments) => kernels::run(&arguments),
        Benchmark::Perplexity(arguments) => perplexity::run(&arguments),
    }
}
