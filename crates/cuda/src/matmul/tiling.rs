//! The matmul kernels, and the ways to share a product out among their blocks.

use super::packing::WeightFormat;

pub const STREAM_WARPS: usize = 8;
/// For a block's reductions.
pub const SCRATCH_BYTES: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tiling {
    /// `Stream` in half tiles, for a 16-bit matrix that has too few tiles to fill the GPU.
    /// Quantised weights would be unpacked twice over.
    Narrow,
    Stream,
    Short,
    Small,
    Large,
    /// `Large` for a block with one run.
    Unsplit,
}

impl Tiling {
    /// Those that are built for an architecture. Turing has no room for the largest tiles.
    pub fn kernels(architecture: usize) -> impl Iterator<Item = (Self, WeightFormat)> {
        let tilings = [Self::Stream, Self::Short, Self::Small, Self::Large, Self::Unsplit];
        let built = tilings.into_iter().filter(move |own| architecture >= 80 || own.rows() < 128);
        let kernels = built.flat_map(|own| WeightFormat::ALL.map(|format| (own, format)));
        kernels.chain([(Self::Narrow, WeightFormat::Plain)])
    }

    pub fn streams(self) -> bool {
        matches!(self, Self::Narrow | Self::Stream)
    }

    /// The most that a block takes.
    pub fn rows(self) -> usize {
        match self {
            Self::Narrow | Self::Stream => 8,
            Self::Short => 32,
            Self::Small => 64,
            Self::Large | Self::Unsplit => 128,
        }
    }

    pub fn threads(self) -> usize {
        if matches!(self, Self::Short | Self::Small | Self::Unsplit) { 128 } else { 256 }
    }

    /// So many blocks give a multiprocessor eight warps. With fewer, nothing hides a warp's waits.
    pub fn least_together(self) -> usize {
        256 / self.threads()
    }

    /// The kernel leaves registers for so many blocks on a multiprocessor.
    pub fn most_together(self) -> usize {
        match self {
            Self::Narrow | Self::Stream => 3,
            Self::Short => 4,
            Self::Small | Self::Large | Self::Unsplit => self.least_together(),
        }
    }

    pub fn most_stages(self, format: WeightFormat) -> usize {
        match self {
            Self::Stream if format == WeightFormat::Plain => 4,
            Self::Narrow | Self::Stream | Self::Short => 8,
            Self::Small => 5,
            Self::Large | Self::Unsplit => 3,
        }
    }

    /// A block's sums leave by way of this much shared memory.
    pub fn sums_bytes(self) -> usize {
        let outputs = if matches!(self, Self::Short | Self::Small) { 64 } else { 128 };
        4 * self.rows() * (outputs + 4)
    }
}

/// `Matmul` of `kernels/matmul.cuh` explains the fields that it shares with this.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub tiling: Tiling,
    pub splits: usize,
    pub shares: usize,
    pub block_outputs: usize,
    /// How many blocks the outputs take.
    pub across: usize,
    pub stages: usize,
    pub stage_bytes: usize,
    pub ring_bytes: usize,
    pub shared_bytes: usize,
    pub norms_inside: bool,
}
