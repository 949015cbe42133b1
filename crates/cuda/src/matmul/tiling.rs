//! The matmul kernels, and the ways to divide a product among their blocks.

use super::packing::WeightFormat;

pub const STREAM_WARPS: usize = 8;
/// Shared memory for a block's reductions.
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

    /// The most rows that a block takes.
    pub fn rows(self) -> usize {
        match self {
            Self::Narrow | Self::Stream => 8,
            Self::Short => 32,
            Self::Small => 64,
            Self::Large | Self::Unsplit => 128,
        }
    }

    /// The most threads in a block. A streaming block may be launched with fewer.
    pub fn threads(self) -> usize {
        if matches!(self, Self::Short | Self::Small | Self::Unsplit) { 128 } else { 256 }
    }

    /// This many blocks give a multiprocessor eight warps. With fewer, nothing hides a warp's waits.
    pub fn least_together(self) -> usize {
        256 / self.threads()
    }

    /// A multiprocessor has the registers for at least this many blocks.
    pub fn most_together(self) -> usize {
        match self {
            Self::Narrow | Self::Stream => 3,
            Self::Short => 4,
            Self::Small | Self::Large | Self::Unsplit => self.least_together(),
        }
    }

    /// Whether the streaming kernel can wait for the oldest of this many stages, and for no more.
    pub fn can_stream(format: WeightFormat, stages: usize) -> bool {
        stages.is_power_of_two() || (stages, format) == (3, WeightFormat::Plain)
    }

    pub fn most_stages(self, format: WeightFormat) -> usize {
        match self {
            Self::Stream if format == WeightFormat::Plain => 4,
            Self::Narrow | Self::Stream | Self::Short => 8,
            Self::Small => 5,
            Self::Large | Self::Unsplit => 3,
        }
    }

    /// The epilogue passes a block's sums through this much shared memory.
    pub fn sums_bytes(self) -> usize {
        let outputs = if matches!(self, Self::Short | Self::Small) { 64 } else { 128 };
        4 * self.rows() * (outputs + 4)
    }
}

/// `Matmul` of `kernels/matmul.cuh` explains the fields that it shares with this.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub tiling: Tiling,
    pub threads: usize,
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
