//! The choices that only hardware can settle. `wingbeat bench gpu` tries the other values.

use anyhow::{Context, Result};

const VARIABLE: &str = "WINGBEAT_CUDA_TUNING";

macro_rules! table {
    ($($(#[$doc:meta])* $name:ident = $usual:literal, or $others:expr;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct Tuning { $($(#[$doc])* pub $name: usize),* }

        impl Tuning {
            pub const USUAL: Self = Self { $($name: $usual),* };
            /// Each choice with the other values that are worth trying.
            pub const SWEEP: &[(&str, &[usize])] = &[$((stringify!($name), &$others)),*];

            pub fn with(mut self, name: &str, value: usize) -> Option<Self> {
                match name {
                    $(stringify!($name) => self.$name = value,)*
                    _ => return None,
                }
                Some(self)
            }
        }
    };
}

table! {
    /// K is split, up to eight ways, until a matrix has work for this many warps. This is the only
    /// choice that changes any bit of an answer.
    split_warps = 2048, or [512, 1024, 4096, 8192];
    /// The streaming matmul takes 8 outputs in a warp instead of 16, unless 16 already make this many
    /// blocks for each 100 multiprocessors.
    whole_tiles = 100, or [0, 200];
    /// A streaming block's pipeline is as deep as still lets this many blocks fit on a multiprocessor.
    deep_rings = 2, or [1, 4];
    /// Whether a streaming matmul launches only the warps that have work, and keeps to half of the
    /// shared memory, so that the next kernel has room to start early. It needs `overlap`.
    leave_room = 1, or [0];
    /// A streaming matmul ends by prefetching this many MiB of the next matrix into L2.
    prefetch_mib = 8, or [0, 4, 16];
    /// Whether the streaming matmul takes its specialised loops for the common quantised formats.
    specialised_loops = 1, or [0];
    /// Up to this many rows always use the streaming matmul.
    stream_rows = 8, or [16, 32];
    /// A matmul for up to 32 rows takes smaller blocks until its waves are this percentage full.
    wave_fill = 80, or [0, 60];
    /// Tiles of 64 rows are used if their waves are this percentage full.
    small_tiles = 80, or [0, 60];
    /// The same for tiles of 128 rows.
    large_tiles = 80, or [35, 70];
    /// K is split among blocks never (0), where that fills the waves (1), or wherever it can be (2).
    shared_runs = 1, or [0];
    /// Up to this many rows are normed inside the matmul, by each of its blocks.
    fused_norm_rows = 2, or [0, 8];
    /// Attention divides a context among blocks if it is longer than this percentage of a block's
    /// average work.
    attention_split = 150, or [50, 400];
    /// Where a block takes less than a span of such a context, it takes at most this many splits of
    /// 64 positions: 2, 4, 8 or 16.
    attention_piece = 16, or [2, 4, 8];
    /// A sample is drawn by up to 16 blocks, as long as all samples together take at most this many
    /// for each 100 multiprocessors.
    sample_blocks = 100, or [0];
    /// Whether a kernel starts to fetch weights while the previous one runs (sm_90 and newer).
    overlap = 1, or [0];
    /// Steps of up to this many rows are replayed as CUDA graphs.
    graph_rows = 128, or [0];
    /// Whether rows go straight from one GPU to the next where they can, and not through the host.
    peer_copies = 1, or [];
    /// Speculation stops while more than this many sequences are decoding, so that the host can keep
    /// launching each step before it has read the last. `bench gpu drafts` tries other values.
    draft_sequences = 16, or [];
}

impl Tuning {
    pub fn from_environment() -> Result<Self> {
        Self::parse(&std::env::var(VARIABLE).unwrap_or_default())
    }

    /// Turns off overlapping kernels, CUDA graphs and peer copies, which checks compare against.
    pub fn without_launch_features(self) -> Self {
        Self { overlap: 0, graph_rows: 0, peer_copies: 0, ..self }
    }

    fn parse(text: &str) -> Result<Self> {
        let mut settings = text.split(',').map(str::trim).filter(|setting| !setting.is_empty());
        settings.try_fold(Self::USUAL, |tuning, setting| {
            let parts = setting.split_once('=');
            let changed = parts.and_then(|(name, value)| {
                tuning.with(name.trim(), value.trim().parse::<u32>().ok()? as usize)
            });
            changed.with_context(|| {
                let names: Vec<_> = Self::SWEEP.iter().map(|(name, _)| *name).collect();
                format!(
                    "{VARIABLE}: {setting:?} is not NAME=NUMBER for one of {}",
                    names.join(", ")
                )
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_read_and_mistakes_are_named() {
        let expected = Tuning { overlap: 0, stream_rows: 64, ..Tuning::USUAL };
        assert_eq!(Tuning::parse("overlap=0, stream_rows = 64,").unwrap(), expected);
        for bad in ["overlap", "overlap=no", "overlap=-1", "tiles=3"] {
            assert!(Tuning::parse(bad).unwrap_err().to_string().contains(bad));
        }
    }
}
