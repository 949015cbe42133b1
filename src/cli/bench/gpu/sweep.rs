//! Tables that time the same steps under several tunings, or on several sets of GPUs.

use anyhow::Result;
use wingbeat_cuda::{Profiler, Tuning, Work};
use wingbeat_device::{Quantization, Runner};
use wingbeat_model::Model;
use wingbeat_model::synthetic::Shape;

use super::{Bench, Design, heading};

/// The choices that bear on quantised weights otherwise than on 16-bit ones.
const QUANTISED_CHOICES: [&str; 5] =
    ["specialised_loops", "leave_room", "prefetch_mib", "deep_rings", "stream_rows"];

impl Bench {
    pub fn sweep(&self, design: Design) -> Result<()> {
        self.try_choices(design.0, &self.model(design), None, |_| true)
    }

    pub fn sweep_quantised(&self, design: Design) -> Result<()> {
        let model = self.shortened(design);
        let title = format!("{} layers of {} in int4", model.layers.len(), design.0);
        let is_tried = |choice: &str| QUANTISED_CHOICES.contains(&choice);
        self.try_choices(&title, &model, Some(Quantization::Int4), is_tried)
    }

    /// Loads the model once, and changes one choice at a time.
    fn try_choices(
        &self,
        title: &str,
        model: &Model,
        quantization: Option<Quantization>,
        is_tried: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let usual = self.profiler.tuning;
        let mut tunings = vec![("as it is".to_owned(), usual)];
        for &(choice, values) in Tuning::SWEEP.iter().filter(|(choice, _)| is_tried(choice)) {
            let with = |&value| Some((format!("{choice}={value}"), usual.with(choice, value)?));
            tunings.extend(values.iter().filter_map(with));
        }
        // The difference from the first row shows how much is noise.
        tunings.push(("as it is, again".into(), usual));

        let mut runner = self.profiler.runner(model, &self.settings(quantization))?;
        let (names, works) = self.works();
        Profiler::fill_cache(&mut runner, &works)?;
        heading(&format!("Sweep: ms for {title}"), &format!("Tuning|{}", names.join("|")));
        let mut rows = Vec::new();
        for (name, tuning) in &tunings {
            runner.retune(*tuning)?;
            rows.push(self.print_row(name, &mut runner, &works)?);
        }
        let best = names.iter().enumerate().map(|(column, name)| {
            let time = |row: usize| rows[row][column];
            let best = (0..rows.len()).min_by(|&a, &b| time(a).total_cmp(&time(b))).unwrap_or(0);
            format!("{name}: {} ({:+.0}%)", tunings[best].0, 100.0 * (time(best) / time(0) - 1.0))
        });
        println!("\nBest for {title}: {}", Vec::from_iter(best).join("; "));
        Ok(())
    }

    pub fn split(&self, design: Design) -> Result<()> {
        let (usual, mut ways) = (self.profiler.tuning, Vec::new());
        for gpus in self.profiler.splits()? {
            ways.push((gpus.to_string(), gpus, usual));
            if gpus.listed().is_none_or(|listed| listed.len() > 1) {
                let through_host = Tuning { peer_copies: 0, ..usual };
                ways.push((format!("{gpus} through the host"), gpus, through_host));
            }
        }
        let mut model = self.shortened(design);
        // That makes eight layers, and two in a rehearsal.
        model.layers.push(model.layers[0].clone());
        let mut settings = self.settings(None);
        settings.cache_bytes.get_or_insert(2 << 30);
        let (names, works) = self.works();
        let title = format!("Split: ms for {} layers of {}", model.layers.len(), design.0);
        heading(&title, &format!("Device|{}", names.join("|")));
        for (name, gpus, tuning) in ways {
            let mut runner = Profiler::runner_on(gpus, tuning, &model, &settings)?;
            Profiler::fill_cache(&mut runner, &works)?;
            self.print_row(&name, &mut runner, &works)?;
        }
        Ok(())
    }

    /// A quarter of the layers, for a model that is slow to load or is loaded several times.
    fn shortened(&self, (name, style, shape): Design) -> Model {
        self.model((name, style, Shape { layers: shape.layers / 4, ..shape }))
    }

    /// Also returns the steps' times.
    fn print_row(&self, name: &str, runner: &mut dyn Runner, works: &[Work]) -> Result<Vec<f64>> {
        let times = works.iter().map(|&work| self.profiler.step_seconds(runner, work));
        let times = times.collect::<Result<Vec<_>>>()?;
        let cells = Vec::from_iter(times.iter().map(|seconds| format!("{:.3}", seconds * 1e3)));
        println!("| {name} | {} |", cells.join(" | "));
        Ok(times)
    }
}
