//! `wingbeat bench kernels`.

use std::fmt::Display;

use anyhow::{Result, ensure};
use clap::Args;
use wingbeat_cpu::{Cost, Roofline, Timed, profile};
use wingbeat_device::Kind;
use wingbeat_model::Checkpoint;

use crate::config::engine::EngineOptions;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    engine: EngineOptions,
    /// The length of each sequence
    #[arg(long, value_name = "TOKENS", default_value = "1000")]
    context: usize,
    /// An instruction set to use in place of the best, such as AVX2
    #[arg(long, value_name = "NAME")]
    isa: Option<String>,
}

pub fn run(Arguments { engine, context, isa }: &Arguments) -> Result<()> {
    ensure!(
        engine.device() == Kind::Cpu,
        "this benchmark is for --device cpu; docs/gpu.md says how to time a GPU's kernels"
    );
    let model = Checkpoint::locate(engine.source())?.model()?;
    let profile =
        profile(&model, &engine.device_settings(Kind::Cpu, &model), isa.as_deref(), *context)?;
    println!("{} on {}", engine.source(), profile.device);
    for Timed { name, roofline, costs } in profile.steps {
        println!("\n{name:<26}       ms   GFLOP/s  of limit      GB/s  of limit");
        let mut total = Cost::default();
        for (operation, cost) in costs {
            print_row(operation, cost, roofline);
            total += cost;
        }
        print_row("whole step", total, roofline);
        println!(
            "  Limits: {:.0} GFLOP/s, {:.1} GB/s read",
            roofline.operations_per_second / 1e9,
            roofline.bytes_per_second / 1e9
        );
    }
    Ok(())
}

fn print_row(name: impl Display, cost: Cost, roofline: Roofline) {
    let rate = |amount: usize, limit: f64| match amount as f64 / cost.seconds {
        0.0 => String::new(),
        rate => format!("{:10.1}{:9.0}%", rate / 1e9, 100.0 * rate / limit),
    };
    println!(
        "  {name:<24}{:9.3}{}{}",
        cost.seconds * 1e3,
        rate(cost.operations, roofline.operations_per_second),
        rate(cost.bytes, roofline.bytes_per_second)
    );
}
