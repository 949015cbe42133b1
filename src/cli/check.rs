//! `wingbeat check`.

use anyhow::{Result, ensure};
use clap::Args;

use crate::device::{self, DeviceSettings, Kind, Runner, conformance};
use crate::model::synthetic::{self, Shape, Style};
use crate::options::{Auto, parse_device};

#[derive(Args)]
pub struct Arguments {
    /// The device to check; auto takes a GPU if there is one
    #[arg(long, env = "WINGBEAT_DEVICE", value_name = "auto|cpu|cuda[:N]", default_value = "auto", value_parser = parse_device)]
    device: Auto<Kind>,
    /// Run only the checks whose names contain one of these
    #[arg(value_name = "WORDS")]
    filters: Vec<String>,
}

pub fn run(Arguments { device, filters }: Arguments) -> Result<()> {
    let kind = device.unwrap_or_else(Kind::best);
    let mut cases = conformance::cases(kind);
    cases.retain(|case| {
        let name = case.name.to_lowercase();
        filters.is_empty() || filters.iter().any(|words| name.contains(&words.to_lowercase()))
    });
    ensure!(!cases.is_empty(), "no check's name contains any of {filters:?}");
    // While a model is open the GPU's context lives on, and each case is spared making its own.
    let first = tiny_runner(kind)?;
    println!("Checking {} against the plain reference", first.describe());
    let mut kept_open = Some(first);

    let width = cases.iter().map(|case| case.name.len()).max().unwrap_or(0);
    let mut failures = 0;
    for case in &cases {
        match case.run(&|model, settings| device::open(kind, model, settings)) {
            Ok(measured) => println!("ok    {:width$}  {measured}", case.name),
            Err(error) => {
                println!("FAIL  {:width$}  {error:#}", case.name);
                failures += 1;
                // A fault may have spoilt the context.
                drop(kept_open.take());
            }
        }
    }
    ensure!(failures == 0, "{failures} of {} checks failed", cases.len());
    println!("{0} of {0} checks passed", cases.len());
    Ok(())
}

fn tiny_runner(kind: Kind) -> Result<Box<dyn Runner>> {
    let model = synthetic::model(Style::Llama, Shape::TINY, 0);
    let settings = DeviceSettings {
        cache_bytes: Some(1 << 20),
        max_rows: Some(1),
        ..DeviceSettings::default()
    };
    device::open(kind, &model, &settings)
}
