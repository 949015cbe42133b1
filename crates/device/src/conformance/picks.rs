//! Checks the tokens that a device samples, both against the sampling rule and when a step is
//! launched before the previous one has been read.

use anyhow::{Result, bail, ensure};
use wingbeat_model::synthetic::{Shape, Style};
use wingbeat_model::{Linear, Model, synthetic};

use super::{ONE_LAYER, lone_step, zeros};
use crate::{
    Adjustment, Draw, Outcome, Override, Pick, Report, Runner, Sample, Step, Token, reference,
};

fn collect(runner: &mut dyn Runner) -> Result<Outcome> {
    let mut outcome = Outcome::default();
    runner.collect(&mut outcome)?;
    Ok(outcome)
}

/// Decodes twice, with each token kept on the device and with it passed through the host, and
/// checks that the results are equal.
pub fn running_ahead(runner: &mut dyn Runner) -> Result<String> {
    const STEPS: usize = 40;
    let capacity = runner.capacity();
    let step = |position: usize, token| {
        let random_bits = fastrand::Rng::with_seed(position as u64).u64(..);
        let draw = Draw { temperature: 2.0, top_k: 0, top_p: 1.0, min_p: 0.0, random_bits };
        let report = Some(Report { top: 0, adjusted_at: None });
        // This bias applies to the row's input token, which only the device knows at launch.
        let adjustments = vec![Adjustment { token: Adjustment::OTHER, repeated: false, add: 5.0 }];
        let samples = vec![Sample { if_input: 0..1, ..Sample::plain(0, Pick::Draw(draw), report) }];
        Step { samples, adjustments, ..lone_step(capacity, position, vec![token]) }
    };
    let mut ahead = Vec::new();
    runner.launch(&step(0, Token::Known(0)))?;
    for position in 1..STEPS {
        runner.launch(&step(position, Token::Sampled(0)))?;
        ahead.push(collect(runner)?);
    }
    ahead.push(collect(runner)?);
    let mut token = 0;
    for (position, expected) in ahead.iter().enumerate() {
        runner.launch(&step(position, Token::Known(token)))?;
        ensure!(collect(runner)? == *expected, "position {position} differs");
        token = expected.picks[0].token.unwrap_or(0);
    }
    Ok(format!("{STEPS} steps, one answer"))
}

/// Checks that a greedy pick and a top-2 draw are among the top tokens that they report.
pub fn among_the_likeliest(runner: &mut dyn Runner) -> Result<()> {
    let draw = Draw { temperature: 9.0, top_k: 2, top_p: 0.99, min_p: 0.0, random_bits: u64::MAX };
    let mut step = lone_step(runner.capacity(), 0, vec![Token::Known(0); 2]);
    for (row, pick) in [Pick::Best, Pick::Draw(draw)].into_iter().enumerate() {
        step.samples.push(Sample::plain(
            row,
            pick,
            Some(Report { top: row + 1, adjusted_at: None }),
        ));
    }
    runner.launch(&step)?;
    let Outcome { picks, top } = collect(runner)?;
    for pick in picks {
        let is_listed = top[pick.top].iter().any(|&(token, _)| Some(token) == pick.token);
        ensure!(is_listed, "a token was picked that is not among the likeliest");
    }
    Ok(())
}

/// A random sample for a row whose input token is 0. Its adjustments, overrides and mask are
/// appended to `step`.
pub fn random_sample(random: &mut fastrand::Rng, step: &mut Step, vocab: u32) -> Sample {
    fn one_of<T: Copy>(random: &mut fastrand::Rng, choices: &[T]) -> T {
        choices[random.usize(..choices.len())]
    }
    let (adjusted, allowed) = (step.adjustments.len(), step.allowed.len());
    let (share, allow) =
        (one_of(random, &[0.0, 0.02, 1.0]), one_of(random, &[0.0, 0.0, 0.05, 0.99]));
    let (row, overridden) = (step.samples.len(), one_of(random, &[0.0, 0.0, 0.01, 0.5]));
    for token in 0..vocab {
        if random.f32() < overridden {
            let add = one_of(random, &[0.0, 9.0, f32::NEG_INFINITY]);
            let adjustment = Adjustment { token, repeated: random.bool(), add };
            step.overrides.push(Override { row: row as u32, adjustment });
        }
        if random.f32() < share {
            let add = one_of(random, &[0.0, -1.5, 4.0, f32::NEG_INFINITY]);
            step.adjustments.push(Adjustment { token, repeated: random.bool(), add });
        }
    }
    // A mask may be shorter than the vocabulary.
    let masked = 0..one_of(random, &[vocab, vocab / 2]);
    crate::write_mask(masked.filter(|_| random.f32() < allow), &mut step.allowed);
    let listed = step.adjustments.len();
    let if_input =
        one_of(random, &[&[][..], &[], &[Adjustment::OTHER], &[1, 0, Adjustment::OTHER]]);
    for &token in if_input {
        let add = one_of(random, &[-30.0, 30.0]);
        step.adjustments.push(Adjustment { token, repeated: random.bool(), add });
    }
    let (bits, given) = (random.u64(..), Pick::Given(random.u32(..vocab)));
    let draw = Pick::Draw(Draw {
        temperature: one_of(random, &[1e-38, 0.2, 1.0, 1.0, 30.0, f32::MAX]),
        top_k: one_of(random, &[0, 0, 0, 1, 7, 200, 5000, u32::MAX]),
        top_p: one_of(random, &[0.0, 0.5, 0.95, 0.999_999, 1.0]),
        min_p: one_of(random, &[0.0, 0.0, 0.05, 1.0]),
        random_bits: one_of(random, &[0, u64::MAX, bits, bits, bits]),
    });
    let top = one_of(random, &[0, 1, 5, 20, Report::MAX_TOP]);
    let report = Report { top, adjusted_at: random.bool().then_some(0.7) };
    Sample {
        row,
        pick: one_of(random, &[Pick::Best, given, draw, draw, draw]),
        repetition_penalty: 1.3,
        adjustments: adjusted..listed,
        if_input: listed..step.adjustments.len(),
        allowed: allowed..step.allowed.len(),
        report: random.bool().then_some(report),
    }
}

/// Checks sampling against the reference. The output layer has zero weights and the logits as its
/// bias, so both sides see identical logits.
pub fn sampling(open: &dyn Fn(&Model) -> Result<Box<dyn Runner>>) -> Result<String> {
    let mut random = fastrand::Rng::with_seed(5);
    let (mut samples, mut stray_draws) = (0, 0);
    for (vocab, levels, spoilt, rows) in [
        (211, 5, None, 135),
        (9001, 1, None, 40),
        (9001, 1 << 20, None, 40),
        (50_257, 1 << 20, None, 8),
        (3, 5, None, 20),
        (211, 5, Some(f32::NAN), 2),
        (211, 5, Some(f32::NEG_INFINITY), 2),
    ] {
        let mut logits: Vec<f32> =
            (0..vocab).map(|_| random.i32(-levels..levels) as f32 * 12.0 / levels as f32).collect();
        logits[vocab - 1] = spoilt.unwrap_or(logits[vocab - 1]);
        let mut model = synthetic::model(Style::Llama, Shape { vocab, hidden: 8, ..ONE_LAYER }, 1);
        model.head = Some(Linear::plain(zeros(vocab, 8), Some(logits)));
        let mut runner = open(&model)?;
        let mut plain = reference::open(&model, runner.capacity())?;
        let mut step = lone_step(runner.capacity(), 0, vec![Token::Known(0); rows]);
        for _ in 0..rows {
            let sample = random_sample(&mut random, &mut step, vocab as u32);
            step.samples.push(sample);
        }
        runner.launch(&step)?;
        plain.launch(&step)?;
        stray_draws +=
            compare_samples(&step, &collect(runner.as_mut())?, &collect(plain.as_mut())?)?;
        samples += rows;
    }
    // Devices round `exp` differently, which moves about one draw in a thousand to a neighbouring
    // token.
    ensure!(stray_draws <= 1, "{stray_draws} draws differ from the rule's");
    Ok(format!("{} of {samples} picks are the rule's", samples - stray_draws))
}

/// Counts the draws that differ. Any other difference is an error.
fn compare_samples(step: &Step, got: &Outcome, expected: &Outcome) -> Result<usize> {
    ensure!(got.picks.len() == expected.picks.len(), "a wrong number of samples came back");
    let close = |a: f32, b: f32| (a - b).abs() <= 1e-4 * (1.0 + a.abs());
    let mut stray_draws = 0;
    for ((sample, a), b) in step.samples.iter().zip(&got.picks).zip(&expected.picks) {
        let (top, expected_top) = (&got.top[a.top.clone()], &expected.top[b.top.clone()]);
        let same_top = top.len() == expected_top.len()
            && top.iter().zip(expected_top).all(|(a, b)| a.0 == b.0 && close(a.1, b.1));
        let drawn = matches!(sample.pick, Pick::Draw(_)) && a.token.and(b.token).is_some();
        if same_top && drawn && a.token != b.token {
            stray_draws += 1;
        } else if !same_top || a.token != b.token || !close(a.logprob, b.logprob) {
            bail!("{sample:?} gave {a:?} and {top:?}, not {b:?} and {expected_top:?}");
        }
    }
    Ok(stray_draws)
}
