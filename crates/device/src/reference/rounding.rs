//! Emulates how a device quantises the inputs of a quantised matrix.

use anyhow::Result;
use wingbeat_model::coding::{GROUP, Group, Levels};
use wingbeat_model::rotation::{rotate, rotate_back};
use wingbeat_model::{Coded, Linear};

/// Weights and inputs are kept in the stored column order, and padded to whole groups.
pub struct Rounding {
    coded: Coded,
    /// The integer that a block's largest input is rounded to.
    highest: f32,
    blocks: Vec<Vec<f32>>,
}

impl Rounding {
    pub fn new(linear: &Linear, coded: Coded, highest: i16) -> Result<Self> {
        let mut blocks = Vec::new();
        for block in &linear.blocks {
            let mut groups = vec![Group::default(); block.rows * block.groups_per_row()];
            block.read_groups(0..block.rows, &mut groups)?;
            blocks.push(groups.iter().flat_map(|group| coded.coding.widen(group)).collect());
        }
        Ok(Self { coded, highest: highest.into(), blocks })
    }

    pub fn weights(&self, block: usize) -> &[f32] {
        &self.blocks[block]
    }

    pub fn inputs(&self, x: &[f32]) -> Vec<f32> {
        let Self { coded: Coded { coding, order }, highest, .. } = self;
        let mut groups = vec![[0.0; GROUP]; x.len().div_ceil(GROUP)];
        for (at, to) in groups.as_flattened_mut()[..x.len()].iter_mut().enumerate() {
            *to = x[order.as_ref().map_or(at, |order| order[at] as usize)];
        }
        let is_rotated = coding.levels == Levels::Rotated;
        for block in groups.chunks_mut(if is_rotated { coding.span } else { 1 }) {
            if is_rotated {
                block.iter_mut().for_each(|group| *group = rotate(group));
            }
            let largest = block.as_flattened().iter().fold(0.0, |largest, x| x.abs().max(largest));
            for x in block.as_flattened_mut().iter_mut().filter(|_| largest > 0.0) {
                *x = (*x * (highest / largest)).round_ties_even() * (largest / highest);
            }
            if is_rotated {
                block.iter_mut().for_each(|group| *group = rotate_back(group));
            }
        }
        groups.into_flattened()
    }
}
