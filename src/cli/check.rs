//! `wingbeat check`.

use anyhow::{Result, ensure};
use clap::Args;
use wingbeat_device::{DeviceSettings, Gpus, Kind, Runner};
use wingbeat_model::synthetic;
use wingbeat_model::synthetic::{Shape, Style};

use crate::config::engine::{Auto, parse_device};
use crate::startup::devices;

#[derive(Args)]
pub struct Arguments {
    /// The device to check; auto takes a GPU if there is one
    #[arg(long, env = "WINGBEAT_DEVICE", value_name = "auto|cpu|cuda[:N,...]", default_value = "auto", value_parser = parse_device)]
    device: Auto<Kind>,
    /// Take a tiny model for the check at real sizes, as the emulated GPU needs
    #[arg(long, env = "WINGBEAT_REHEARSE", value_parser = clap::builder::BoolishValueParser::new())]
    rehearse: bool,
    /// Run only the checks whose names contain one of these
    #[arg(value_name = "WORDS")]
    filters: Vec<String>,
}

/// A check's name, and the function that runs it.
type Check = (String, Box<dyn Fn() -> Result<String>>);

fn checks(kind: Kind, rehearse: bool) -> Vec<Check> {
    let mut checks: Vec<Check> = Vec::new();
    for case in devices::conformance_cases(kind) {
        let open = move |model: &_, settings: &_| devices::open(kind, model, settings);
        checks.push((case.name.clone(), Box::new(move || case.run(&open))));
    }
    if let Kind::Cuda(gpus) = kind {
        let at_start = move || wingbeat_cuda::check_as_at_start(gpus);
        let at_scale = move || wingbeat_cuda::check_at_scale(gpus, rehearse);
        checks.push(("the check at a server's start".into(), Box::new(at_start)));
        checks.push(("real sizes, from 1 to 2,048 rows".into(), Box::new(at_scale)));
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
    // Keeping a model open keeps the GPU's context alive, so that each case need not create one.
    let first = tiny_runner(kind)?;
    println!("Checking {} against the plain reference", first.describe());
    let mut kept_open = Some(first);

    let width = cases.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    let mut failures = 0;
    for (name, run) in &cases {
        match run() {
            Ok(measured) => println!("ok    {name:width$}  {measured}"),
            Err(error) => {
                println!("FAIL  {name:width$}  {error:#}");
                failures += 1;
                // A fault may have left the context unusable.
                drop(kept_open.take());
            }
        }
    }
    ensure!(failures == 0, "{failures} of {} checks failed", cases.len());
    println!("{0} of {0} checks passed", cases.len());
    Ok(())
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
