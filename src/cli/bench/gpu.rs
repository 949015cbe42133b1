//! `wingbeat bench gpu`: Markdown tables, from models that are made on the spot.

use std::sync::mpsc::{Sender, channel};
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use clap::{Args, ValueEnum};
use wingbeat_core::{Bounds, Error, Event, Finish, Request, Sampling, Sink};
use wingbeat_cuda::{Profiler, Tuning, Work};
use wingbeat_device::conformance::scoring;
use wingbeat_device::{DeviceSettings, Gpus, Quantization, Runner};
use wingbeat_engine::Engine;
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
    /// Go through every motion with tiny models, as the emulated GPU can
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
                [SMALL, LARGE].into_iter().for_each(|design| attempt(bench.sweep(design)))
            }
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

    fn works(&self) -> Vec<(String, Work)> {
        let context = self.scaled(CONTEXT);
        let decoding = [1, 8, 32].map(|count| {
            (format!("decode {count}"), Work { sequences: self.scaled(count), rows: 1, context })
        });
        let prompts = [(64, context), (256, 0), (2048, 0)].map(|(rows, context)| {
            (format!("prompt {rows}"), Work { sequences: 1, rows: self.scaled(rows), context })
        });
        decoding.into_iter().chain(prompts).collect()
    }

    fn steps(&self, design: Design, quantization: Option<Quantization>, copy: f64) -> Result<()> {
        let (model, settings) = (self.model(design), self.settings(quantization));
        let mut runner = self.profiler.runner(self.profiler.tuning, &model, &settings)?;
        let weights = self.profiler.weight_bytes(&model, &settings)?;
        let token_bytes = 4 * model.layers.len() * model.spec.attention.key_width();
        let format = quantization.map_or(self.profiler.dtype().name().into(), |format| {
            format!("{format:?}").to_lowercase()
        });
        for (name, work) in self.works() {
            let seconds = self.profiler.step_seconds(runner.as_mut(), work)?;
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

    fn sweep(&self, design: Design) -> Result<()> {
        let mut tunings = vec![("as it is".to_owned(), self.profiler.tuning)];
        for &(choice, values) in Tuning::SWEEP {
            let with = |&value| {
                Some((format!("{choice}={value}"), self.profiler.tuning.with(choice, value)?))
            };
            tunings.extend(values.iter().filter_map(with));
        }
        let model = self.shortened(design);
        let open = |tuning, settings: &_| self.profiler.runner(tuning, &model, settings);
        let title = format!("Sweep: ms for {} layers of {}", model.layers.len(), design.0);
        self.compare(&title, "Tuning", tunings, open)
    }

    fn split(&self, design: Design) -> Result<()> {
        let (usual, mut ways) = (self.profiler.tuning, Vec::new());
        for gpus in self.profiler.splits()? {
            ways.push((gpus.to_string(), (gpus, usual)));
            if gpus.listed().is_none_or(|listed| listed.len() > 1) {
                let through_host = Tuning { peer_copies: 0, ..usual };
                ways.push((format!("{gpus} through the host"), (gpus, through_host)));
            }
        }
        let mut model = self.shortened(design);
        // That makes eight, and two in a rehearsal.
        model.layers.push(model.layers[0].clone());
        let open = |(gpus, tuning): (Gpus, _), settings: &_| {
            Profiler::runner_on(gpus, tuning, &model, settings)
        };
        let title = format!("Split: ms for {} layers of {}", model.layers.len(), design.0);
        self.compare(&title, "Device", ways, open)
    }

    /// A quarter of the layers keeps each reload short.
    fn shortened(&self, (name, style, shape): Design) -> Model {
        self.model((name, style, Shape { layers: shape.layers / 4, ..shape }))
    }

    /// Prints a table with a row of step times for each way.
    fn compare<Way>(
        &self,
        title: &str,
        first_column: &str,
        ways: Vec<(String, Way)>,
        open: impl Fn(Way, &DeviceSettings) -> Result<Box<dyn Runner>>,
    ) -> Result<()> {
        let mut settings = self.settings(None);
        settings.cache_bytes.get_or_insert(1 << 30);
        let (names, works): (Vec<_>, Vec<_>) = self.works().into_iter().unzip();
        heading(title, &format!("{first_column}|{}", names.join("|")));
        for (name, way) in ways {
            let mut runner = open(way, &settings)?;
            let times = works.iter().map(|&work| {
                Ok(format!("{:.3}", self.profiler.step_seconds(runner.as_mut(), work)? * 1e3))
            });
            println!("| {name} | {} |", times.collect::<Result<Vec<_>>>()?.join(" | "));
        }
        Ok(())
    }

    /// Random weights repeat themselves, which would flatter speculation.
    fn engine(&self, model: &Model) -> Result<Engine> {
        let runner = self.profiler.runner(self.profiler.tuning, model, &self.settings(None))?;
        let spec = &model.spec;
        let bounds = Bounds { vocab_size: spec.vocab_size, context_length: spec.context_length };
        let settings = wingbeat_engine::Settings {
            prefix_cache: true,
            speculation: false,
            max_requests: 8,
            idle_timeout: None,
            device_share: Default::default(),
        };
        Ok(Engine::start(runner, bounds, settings))
    }

    fn burst(&self) -> Result<()> {
        let model = self.model(CODEGEN);
        let engine = self.engine(&model)?;
        let requests = [674, 1361, 598, 406, 1600, 1377].map(|length| Request {
            prompt: scoring::random_tokens(&model, self.scaled(length), length as u64).into(),
            max_tokens: self.scaled(500),
            sampling: Sampling { temperature: 0.8, top_p: 0.95, ..Sampling::default() },
            ..Request::default()
        });
        let seconds = serve(&engine, requests.into())?;
        println!(
            "| {} | six requests at once, 500 new tokens each | {:.0} |",
            CODEGEN.0,
            seconds * 1e3
        );
        Ok(())
    }

    fn typing(&self) -> Result<()> {
        let model = self.model(SMALL);
        let engine = self.engine(&model)?;
        let (file, keystrokes) = (self.scaled(1400), self.scaled(200) + 1);
        let tokens = scoring::random_tokens(&model, file + 3 * keystrokes, 1);
        let times = (0..keystrokes).map(|typed| {
            let prompt = tokens[..file + 3 * typed].to_vec();
            serve(
                &engine,
                vec![Request { prompt: prompt.into(), max_tokens: 1, ..Request::default() }],
            )
        });
        let mut times = times.collect::<Result<Vec<_>>>()?;
        println!(
            "| {} | first token of a new 1,400-token prompt | {:.2} |",
            SMALL.0,
            times[0] * 1e3
        );
        times.sort_by(f64::total_cmp);
        let median = times[times.len() / 2];
        println!("| {} | first token after typing 3 more, median | {:.2} |", SMALL.0, median * 1e3);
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

struct Ending(Sender<Result<Finish, Error>>);

impl Sink for Ending {
    fn send(&mut self, event: Event) {
        // Nobody listens once another request has failed.
        event.end.map(|end| self.0.send(end).ok());
    }

    fn is_cancelled(&self) -> bool {
        false
    }
}

/// Returns the seconds until all of the requests have ended.
fn serve(engine: &Engine, requests: Vec<Request>) -> Result<f64> {
    let (started, count, (sender, ends)) = (Instant::now(), requests.len(), channel());
    let requests = requests.into_iter().map(|request| {
        Ok((request.validate(engine.bounds())?, Box::new(Ending(sender.clone())) as Box<dyn Sink>))
    });
    engine.submit(requests.collect::<Result<_>>()?)?;
    for end in ends.iter().take(count) {
        end.map_err(|error| anyhow!(error))?;
    }
    Ok(started.elapsed().as_secs_f64())
}
