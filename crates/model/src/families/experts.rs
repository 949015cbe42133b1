//! Routed experts, as the families that have them store them.

use anyhow::{Result, ensure};

use super::parts::Parts;
use crate::checkpoint::config::Config;
use crate::store::Scope;
use crate::{Linear, Mlp, RoutedExperts, Routing, Scoring, Tensor};

/// Plain softmax top-k routing, which other families modify.
pub fn by_softmax(config: &Config) -> Result<Routing> {
    Ok(Routing {
        experts: config.size("num_experts")?,
        chosen: config.size("num_experts_per_tok")?,
        scoring: Scoring::Softmax,
        choice_bias: Vec::new(),
        groups: 1,
        groups_kept: 1,
        group_best: 1,
        normalise: config.flag("norm_topk_prob")?,
        scale: 1.0,
    })
}

pub fn routed(parts: &Parts, mlp: &Scope, routing: Routing) -> Result<RoutedExperts> {
    check(parts.config, &routing)?;
    let (count, hidden) = (routing.experts, parts.hidden);
    let router = mlp.at("gate").linear(count, hidden, false)?;
    let inner = parts.config.size("moe_intermediate_size")?;
    let at = mlp.at("experts");
    // `transformers` 5 can save all of a layer's experts as one tensor.
    let (up, down) = if at.has("gate_up_proj") {
        let blocks = |name, rows: usize, columns| -> Result<Vec<Tensor>> {
            Ok(each(&at.tensor(name, &[count, rows, columns])?, count))
        };
        (blocks("gate_up_proj", 2 * inner, hidden)?, blocks("down_proj", hidden, inner)?)
    } else {
        let blocks = |expert| {
            let Mlp { up, down } = parts.gated_mlp(&at.at(expert), inner, false)?;
            Ok((up.blocks[0].clone(), down.blocks[0].clone()))
        };
        (0..count).map(blocks).collect::<Result<_>>()?
    };
    let up = Linear { activation: Some(parts.activation()?), gated: true, ..Linear::of_blocks(up) };
    Ok(RoutedExperts { router, routing, experts: Mlp { up, down: Linear::of_blocks(down) } })
}

/// Splits the stacked rows of `count` experts into one matrix for each.
pub fn each(all: &Tensor, count: usize) -> Vec<Tensor> {
    let rows = all.rows / count;
    (0..count).map(|expert| all.slice(expert * rows..(expert + 1) * rows)).collect()
}

pub fn check(config: &Config, routing: &Routing) -> Result<()> {
    let &Routing { experts, chosen, groups, groups_kept, group_best, .. } = routing;
    ensure!(
        experts.is_multiple_of(groups) && experts / groups >= group_best,
        config.fault("n_group", format!("{experts} experts do not make as many equal groups"))
    );
    ensure!(
        groups_kept <= groups,
        config.fault("topk_group", format!("there are {groups} groups"))
    );
    let eligible = experts / groups * groups_kept;
    ensure!(
        chosen <= eligible,
        config.fault("num_experts_per_tok", format!("only {eligible} experts are eligible"))
    );
    Ok(())
}
