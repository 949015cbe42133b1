//! `wingbeat bench gpu`: Markdown tables, from models that are made on the spot.

mod requests;
mod sweep;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use wingbeat_cuda::{Profiler, Work};
use wingbeat_device::{DeviceSettings, Quantization};
use wingbeat_model::synthetic::{Shape, Style};
use wingbeat_model::{Linear, Model, synthetic};

#[derive(Args)]
pub struct Arguments {
    /// The tables to print [default: all]
    #[arg(value_name = "TABLE", ignore_case = true)]
    tables: Vec<Table>,
    /// Which GPU
    #[arg(long, value_name = "N", default_value = "0")]
    gpu: usize,
    /// Use tiny models, as the emulated GPU needs
    #[arg(long)]
    rehearse: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Table {
    /// Decode and prefill steps, beside the memory's bandwidth
    Steps,
    /// The six-request burst, and the first token while typing
    Requests,
    /// Each matrix of a layer, beside cuBLAS
    Matmuls,
    /// Steps under each other value of each tuning choice
    Sweep,
    /// Many requests, of which a few have drafts, with speculation on and off
    Drafts,
    /// Steps with the layers split in two on this GPU, and across all GPUs
    Split,
}

type Design = (&'static str, Style, Shape);

const SMALL: Design = ("Qwen2.5-Coder-1.5B", Style::Llama, Shape::QWEN_CODER_SMALL);
const LARGE: Design = ("Qwen2.5-Coder-7B", Style::Llama, shape([152_064, 3584, 18_944, 28, 28, 4]));
const CODEGEN: Design = ("CodeGen-6B", Style::GptJ, shape([51_200, 4096, 16_384, 33, 16, 16]));
const CONTEXT: usize = 1024;

const fn shape([vocab, hidden, inner, layers, heads, kv_heads]: [usize; 6]) -> Shape {
    Shape {
        vocab,
        hidden,
        inner,
        layers,
        heads,
        kv_heads,
        head_size: hidden / heads,
        context: 4096,
    }
}

pub fn run(Arguments { tables, gpu, rehearse }: &Arguments) -> Result<()> {
    let bench = Bench { profiler: Profiler::open(*gpu, *rehearse)?, rehearsal: *rehearse };
    let copy = bench.profiler.copy_bandwidth()?;
    println!("{} copies {:.0} GB/s, read and written.", bench.profiler.describe(), copy / 1e9);
    if *rehearse {
        println!("This is a rehearsal with tiny models: no figure below means anything.");
    }
    let mut failures = 0;
    // One model that does not fit should not cost the others their figures.
    let mut attempt = |result: Result<()>| {
        if let Err(error) = result {
            println!("| failed: {error:#} |");
            failures += 1;
        }
    };
    for table in if tables.is_empty() { Table::value_variants() } else { tables } {
        match table {
            Table::Steps => {
                heading("Steps", "Shape|Weights|Step|ms|Tokens/s|Share of copy bandwidth");
                let (int8, int4) = (Some(Quantization::Int8), Some(Quantization::Int4));
                for (design, weights) in
                    [(SMALL, None), (LARGE, None), (LARGE, int8), (LARGE, int4)]
                {
                    attempt(bench.steps(design, weights, copy));
                }
            }
            Table::Requests => {
                heading("Requests, without speculation", "Shape|Work|ms");
                attempt(bench.typing());
                attempt(bench.burst());
            }
            Table::Matmuls => {
                if let Err(reason) = &bench.profiler.cublas {
                    println!("\nNo comparison: {reason:#}.");
                }
                heading(
                    "Matmuls",
                    "Outputs × inputs|Rows|µs|GB/s|TFLOP/s|cuBLAS µs|Speed against it",
                );
                [SMALL, LARGE].into_iter().for_each(|design| attempt(bench.matmuls(design)));
            }
            Table::Sweep => {
                [SMALL, LARGE].into_iter().for_each(|design| attempt(bench.sweep(design)));
                attempt(bench.sweep_quantised(LARGE));
            }
            Table::Drafts => attempt(bench.drafts(SMALL)),
            Table::Split => attempt(bench.split(LARGE)),
        }
    }
    ensure!(failures == 0, "{failures} measurements failed");
    Ok(())
}

fn heading(title: &str, columns: &str) {
    let rule = "---|".repeat(columns.split('|').count());
    println!("\n### {title}\n\n| {} |\n|{rule}", columns.replace('|', " | "));
}

struct Bench {
    profiler: Profiler,
    rehearsal: bool,
}

impl Bench {
    fn model(&self, (_, style, shape): Design) -> Model {
        let tiny = Shape { layers: 1, heads: 2, kv_heads: 1, ..Shape::TINY };
        synthetic::model(style, if self.rehearsal { tiny } else { shape }, 1)
    }

    fn scaled(&self, tokens: usize) -> usize {
        if self.rehearsal { tokens.div_ceil(100) } else { tokens }
    }

    fn settings(&self, quantization: Option<Quantization>) -> DeviceSettings {
        let (cache_bytes, max_rows) = self.rehearsal.then_some((1 << 20, 32)).unzip();
        DeviceSettings { quantization, cache_bytes, max_rows, ..DeviceSettings::default() }
    }

    /// The names of the steps that are timed, and the steps.
    fn works(&self) -> (Vec<String>, Vec<Work>) {
        let context = self.scaled(CONTEXT);
        let decoding = [1, 8, 32, 64].map(|count| {
            (format!("decode {count}"), Work { sequences: self.scaled(count), rows: 1, context })
        });
        let prompts = [(4, context), (64, context), (256, 0), (2048, 0)].map(|(rows, context)| {
            (format!("prompt {rows}"), Work { sequences: 1, rows: self.scaled(rows), context })
        });
        let count = if self.rehearsal { 1 } else { usize::MAX };
        decoding.into_iter().take(count).chain(prompts.into_iter().take(count)).unzip()
    }

    fn steps(&self, design: Design, quantization: Option<Quantization>, copy: f64) -> Result<()> {
        let (model, settings) = (self.model(design), self.settings(quantization));
        let mut runner = self.profiler.runner(&model, &settings)?;
        let weights = self.profiler.weight_bytes(&model, &settings)?;
        let token_bytes = 4 * model.layers.len() * model.spec.attention.key_width();
        let format = quantization.map_or(self.profiler.dtype().name().into(), |format| {
            format!("{format:?}").to_lowercase()
        });
        let (names, works) = self.works();
        Profiler::fill_cache(&mut runner, &works)?;
        for (name, work) in names.into_iter().zip(works) {
            let seconds = self.profiler.step_seconds(&mut runner, work)?;
            let bytes = weights + work.sequences * work.context * token_bytes;
            println!(
                "| {} | {format} | {name} | {:.3} | {:.0} | {:.0}% |",
                design.0,
                seconds * 1e3,
                (work.sequences * work.rows) as f64 / seconds,
                100.0 * bytes as f64 / seconds / copy,
            );
        }
        Ok(())
    }

    fn matmuls(&self, design: Design) -> Result<()> {
        let rows = [1, 8, 32, 64, 128, 256, 512, 2048].map(|rows| self.scaled(rows));
        for linear in self.model(design).layers[0].linears() {
            let times = self.profiler.matmul_seconds(linear, &rows)?;
            for (rows, (ours, theirs)) in rows.into_iter().zip(times) {
                print_matmul(linear, rows, ours, theirs);
            }
        }
        Ok(())
    }
}

fn print_matmul(linear: &Linear, rows: usize, ours: f64, theirs: Option<f64>) {
    let size = linear.parameters() as f64;
    let comparison = theirs.map_or(" | ".into(), |theirs| {
        format!("{:.1} | {:.0}%", theirs * 1e6, 100.0 * theirs / ours)
    });
    println!(
        "| {} × {} | {rows} | {:.1} | {:.0} | {:.0} | {comparison} |",
        linear.blocks[0].rows,
        linear.inputs(),
        ours * 1e6,
        2.0 * size / ours / 1e9,
        2.0 * size * rows as f64 / ours / 1e12,
    );
}
