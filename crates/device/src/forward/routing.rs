//! Expert routing. It works on short lists, so the CPU device and the reference share this code.

use wingbeat_model::{Routing, Scoring};

/// Its buffers are reused from row to row.
#[derive(Default)]
pub struct Router {
    scores: Vec<f32>,
    eligible: Vec<(usize, f32)>,
    groups: Vec<(usize, f32)>,
}

impl Router {
    /// The chosen experts with their weights, in order of index.
    pub fn route(&mut self, routing: &Routing, logits: &[f32]) -> &[(usize, f32)] {
        self.score(routing.scoring, &logits[..routing.experts]);
        let bias = |expert: usize| routing.choice_bias.get(expert).copied().unwrap_or(0.0);
        self.eligible.clear();
        self.eligible.extend(
            self.scores.iter().enumerate().map(|(expert, score)| (expert, score + bias(expert))),
        );
        if routing.groups_kept < routing.groups {
            self.keep_best_groups(routing);
        }
        keep_best(&mut self.eligible, routing.chosen);
        self.eligible.sort_unstable_by_key(|&(expert, _)| expert);

        let total: f32 = self.eligible.iter().map(|&(expert, _)| self.scores[expert]).sum();
        let divisor = if routing.normalise { total + 1e-20 } else { 1.0 };
        for (expert, weight) in &mut self.eligible {
            *weight = self.scores[*expert] / divisor * routing.scale;
        }
        &self.eligible
    }

    fn score(&mut self, scoring: Scoring, logits: &[f32]) {
        self.scores.clear();
        match scoring {
            Scoring::Sigmoid => {
                self.scores.extend(logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())))
            }
            Scoring::Softmax => {
                let max = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                self.scores.extend(logits.iter().map(|logit| (logit - max).exp()));
                let total: f32 = self.scores.iter().sum();
                self.scores.iter_mut().for_each(|score| *score /= total);
            }
        }
    }

    fn keep_best_groups(&mut self, routing: &Routing) {
        let size = routing.experts / routing.groups;
        self.groups.clear();
        for (group, members) in self.eligible.chunks_mut(size).enumerate() {
            sort_best_first(members);
            self.groups.push((
                group,
                members.iter().take(routing.group_best).map(|&(_, score)| score).sum(),
            ));
        }
        keep_best(&mut self.groups, routing.groups_kept);
        self.eligible
            .retain(|&(expert, _)| self.groups.iter().any(|&(group, _)| group == expert / size));
    }
}

fn sort_best_first(entries: &mut [(usize, f32)]) {
    entries.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
}

fn keep_best(entries: &mut Vec<(usize, f32)>, count: usize) {
    sort_best_first(entries);
    entries.truncate(count);
}
