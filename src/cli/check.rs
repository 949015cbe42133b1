//! `wingbeat check`.

use std::env;
use std::io::{IsTerminal, Write, stdout};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Args;
use wingbeat_device::{DeviceSettings, Gpus, Kind, Runner};
use wingbeat_model::synthetic;
use wingbeat_model::synthetic::{Shape, Style};

use crate::config::engine::{Auto, parse_device};
use crate::startup::devices;

/// A run that starts over in a new process leaves this for it: the checks done, and those that failed.
const PROGRESS_VARIABLE: &str = "WINGBEAT_CHECK_PROGRESS";

#[derive(Args)]
pub struct Arguments {
    /// The device to check; auto takes a GPU if there is one
    #[arg(long, env = "WINGBEAT_DEVICE", value_name = "auto|cpu|cuda[:N,...]", default_value = "auto", value_parser = parse_device)]
    device: Auto<Kind>,
    /// Take a tiny model for the checks at real sizes, as the emulated GPU needs
    #[arg(long, env = "WINGBEAT_REHEARSE", value_parser = clap::builder::BoolishValueParser::new())]
    rehearse: bool,
    /// Run only the checks whose names contain one of these
    #[arg(value_name = "WORDS")]
    filters: Vec<String>,
}

/// A name, and a function that returns what it measured or what was wrong.
type Check = (String, Box<dyn Fn() -> Result<String>>);

fn checks(kind: Kind, rehearse: bool) -> Vec<Check> {
    let mut checks: Vec<Check> = Vec::new();
    for case in devices::conformance_cases(kind) {
        let open = move |model: &_, settings: &_| devices::open(kind, model, settings);
        checks.push((case.name.clone(), Box::new(move || case.run(&open))));
    }
    if let Kind::Cuda(gpus) = kind {
        let at_start = move || wingbeat_cuda::check_as_at_start(gpus);
        checks.push(("the check at a server's start".into(), Box::new(at_start)));
        for model in wingbeat_cuda::RealSize::ALL {
            let check = move || model.check(gpus, rehearse, wingbeat_cpu::open);
            checks.push((format!("real sizes: {}", model.name), Box::new(check)));
        }
    }
    checks
}

pub fn run(Arguments { device, rehearse, filters }: Arguments) -> Result<()> {
    let kind = device.unwrap_or_else(devices::best);
    let mut cases = checks(kind, rehearse);
    cases.retain(|(name, _)| {
        let name = name.to_lowercase();
        filters.is_empty() || filters.iter().any(|words| name.contains(&words.to_lowercase()))
    });
    ensure!(!cases.is_empty(), "no check's name contains any of {filters:?}");
    let (done, mut failures) = earlier_progress().unwrap_or_default();
    // Keeping a model open keeps the GPU's context alive, so that each case need not create one.
    let kept_open = tiny_runner(kind)?;
    if done == 0 {
        println!("Checking {} against the plain reference", kept_open.describe());
    }

    let width = cases.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    for (index, (name, run)) in cases.iter().enumerate().skip(done) {
        // A check that hangs or crashes has then been named. On a terminal its result overwrites this.
        print!("run   {name}{}", if stdout().is_terminal() { '\r' } else { '\n' });
        stdout().flush()?;
        match run() {
            Ok(measured) => println!("ok    {name:width$}  {measured}"),
            Err(error) => {
                println!("FAIL  {name:width$}  {error:#}");
                failures += 1;
                if kind != Kind::Cpu && index + 1 < cases.len() {
                    return continue_in_new_process(index + 1, failures);
                }
            }
        }
    }
    ensure!(failures == 0, "{failures} of {} checks failed", cases.len());
    println!("{0} of {0} checks passed", cases.len());
    Ok(())
}

fn earlier_progress() -> Option<(usize, usize)> {
    let progress = env::var(PROGRESS_VARIABLE).ok()?;
    let (done, failures) = progress.split_once(',')?;
    Some((done.parse().ok()?, failures.parse().ok()?))
}

/// After a kernel has faulted or hung, CUDA fails every later call of that process.
fn continue_in_new_process(done: usize, failures: usize) -> Result<()> {
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).env(PROGRESS_VARIABLE, format!("{done},{failures}"));
    Err(command.exec()).context("cannot start a new process for the remaining checks")
}

fn tiny_runner(kind: Kind) -> Result<Box<dyn Runner>> {
    // A GPU that gets no layer is closed.
    let model = synthetic::model(Style::Llama, Shape { layers: Gpus::MOST, ..Shape::TINY }, 0);
    let settings = DeviceSettings {
        cache_bytes: Some(8 << 20),
        max_rows: Some(1),
        ..DeviceSettings::default()
    };
    devices::open(kind, &model, &settings)
}
