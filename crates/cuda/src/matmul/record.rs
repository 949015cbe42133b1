//! A record is the packed weights of 16 outputs for 64 inputs. This file has what all records share, and
//! the layout of the quantised ones, as `kernels/codes.cuh` reads them.

use half::f16;
use wingbeat_model::coding::{Coding, Group, Levels, Offsets, Steps};

use crate::step::arguments::{self, Specialisation};

pub const TILE_OUTPUTS: usize = 16;
pub const STEP_INPUTS: usize = 64;
/// One word for each lane, and so one bit of each of a record's codes.
const LINE_BYTES: usize = 128;

/// The lane that holds an output's pair of inputs in one half of a record, and which of the half's
/// eight registers it is in.
pub fn place(output: usize, pair: usize) -> (usize, usize) {
    (output / 2 * 4 + pair / 4, pair % 4 * 2 + output % 2)
}

/// The layout of a quantised record.
#[derive(Clone, Copy)]
pub struct Record(pub Coding);

impl Record {
    fn first_factor(self) -> usize {
        LINE_BYTES * self.0.levels.bits()
    }

    /// The size of the scales and offsets of one half.
    fn factor_bytes(self) -> usize {
        TILE_OUTPUTS * self.0.factors() * self.0.factor_bytes()
    }

    /// This is zero if the two halves share their scales, as they do when a scale covers whole records.
    fn half_bytes(self) -> usize {
        if self.0.span.is_multiple_of(2) { 0 } else { self.factor_bytes() }
    }

    fn first_step(self) -> usize {
        self.first_factor() + self.half_bytes() + self.factor_bytes()
    }

    pub fn bytes(self) -> usize {
        self.first_step() + 2 * TILE_OUTPUTS * self.0.step_bytes()
    }

    /// The cases are those of `specialise` in `kernels/codes.cuh`.
    pub fn specialisation(self) -> Specialisation {
        let Coding { levels: Levels::Integer { bits, .. }, offsets, steps, wide: false, .. } =
            self.0
        else {
            return Specialisation::Generic;
        };
        let halves_share_scales = self.half_bytes() == 0;
        match (bits, offsets, steps, halves_share_scales) {
            (4, Offsets::Any, Steps::OfGroups, true) => Specialisation::KQuant4,
            (5, Offsets::Any, Steps::OfGroups, true) => Specialisation::KQuant5,
            (6, Offsets::Any, Steps::OfGroups, true) => Specialisation::KQuant6,
            (6, Offsets::Zero, Steps::OfHalves, true) => Specialisation::GgufQ6K,
            (4, Offsets::ZeroPoints, Steps::Ones, true) => Specialisation::ZeroPoint4,
            (8, Offsets::Zero, Steps::Ones, true) => Specialisation::Int8,
            (8, Offsets::Zero, Steps::Ones, false) => Specialisation::GgufQ8,
            _ => Specialisation::Generic,
        }
    }

    pub fn argument(self) -> arguments::Coding {
        let (levels, centre) = match self.0.levels {
            Levels::Integer { bits, lowest } => (0, i32::from(lowest) + (1 << (bits - 1))),
            Levels::Iq4 => (1, 0),
            Levels::Fp8 => (2, 0),
            Levels::Fp4 => (3, 0),
            Levels::Rotated => unreachable!("only the CPU rotates weights"),
        };
        arguments::Coding {
            record_bytes: self.bytes() as i32,
            bits: self.0.levels.bits() as i32,
            levels,
            centre: centre as f32,
            offsets: self.0.offsets as i32,
            wide: self.0.wide.into(),
            half_bytes: self.half_bytes() as i32,
            steps: self.0.steps as i32,
            first_step: self.first_step() as i32,
        }
    }

    /// Writes one output's share of a zeroed record. A row's last record may have only one half.
    pub fn write(self, record: &mut [u8], output: usize, halves: &[Group]) {
        let coding = self.0;
        for (half, group) in halves.iter().enumerate() {
            self.write_codes(record, output, half, group);
            let factors = coding.kept_factors(group);
            for (which, &factor) in factors[..coding.factors()].iter().enumerate() {
                let at = self.first_factor()
                    + half * self.half_bytes()
                    + (which * TILE_OUTPUTS + output) * coding.factor_bytes();
                match coding.wide {
                    true => record[at..at + 4].copy_from_slice(&factor.to_le_bytes()),
                    false => {
                        record[at..at + 2].copy_from_slice(&f16::from_f32(factor).to_le_bytes())
                    }
                }
            }
            let steps = group.steps[..coding.steps as usize].iter();
            let steps = steps.flat_map(|steps| &steps[..coding.factors()]);
            for (line, step) in (half * coding.step_bytes()..).zip(steps) {
                record[self.first_step() + line * TILE_OUTPUTS + output] = step.cast_unsigned();
            }
        }
    }

    fn write_codes(self, record: &mut [u8], output: usize, half: usize, group: &Group) {
        let levels = self.0.levels;
        for (pair, &[first, second]) in levels.codes(&group.levels).as_chunks().0.iter().enumerate()
        {
            let (lane, register) = place(output, pair);
            let index = 256 * half + 8 * lane + register;
            match levels {
                Levels::Iq4 | Levels::Fp4 => record[index] = first | second << 4,
                _ if levels.bits() == 8 => {
                    record[2 * index..][..2].copy_from_slice(&[first, second])
                }
                _ => {
                    for (size, low) in levels.planes() {
                        let bit = size * (8 * half + register);
                        let at = LINE_BYTES * (low + bit / 16) + 4 * lane + bit % 16 / 8;
                        let part = |code: u8| (code >> low & ((1 << size) - 1)) << (bit % 8);
                        record[at] |= part(first);
                        record[at + 2] |= part(second);
                    }
                }
            }
        }
    }
}
