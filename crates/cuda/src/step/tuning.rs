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
    /// K is split, up to eight ways, until a matrix gives this many warps work. Of these choices,
    /// only this one changes any bit of an answer.
    split_warps = 2048, or [512, 1024, 4096, 8192];
    /// Up to 8 rows take half tiles, unless whole ones make this many blocks for each 100
    /// multiprocessors.
    whole_tiles = 100, or [0, 200];
    /// A streaming block's rings are as deep as lets this many blocks fit on a multiprocessor.
    deep_rings = 2, or [1, 4];
    /// Up to this many rows always use the streaming matmul.
    stream_rows = 8, or [16, 32];
    /// A matmul for up to 32 rows is cut finer until its waves are this percentage full.
    wave_fill = 80, or [0, 60];
    /// Tiles of 64 rows are used if their waves are this percentage full.
    small_tiles = 80, or [0, 60];
    /// The same for tiles of 128.
    large_tiles = 80, or [35, 70];
    /// Blocks share the runs of K never (0), to fill the waves (1), or wherever they can (2).
    shared_runs = 1, or [0];
    /// Up to this many rows are normed inside the matmul, by each of its blocks.
    fused_norm_rows = 2, or [0, 8];
    /// Attention splits a context that is longer than this percentage of a block's fair share.
    attention_split = 150, or [50, 400];
    /// A sample takes up to 16 blocks, while all samples have at most this many for each 100
    /// multiprocessors.
    sample_blocks = 100, or [0];
    /// Whether a kernel starts to fetch weights while the one before it runs (sm_90 and newer).
    overlap = 1, or [0];
    /// Steps of up to this many rows are replayed as graphs.
    graph_rows = 128, or [0];
    /// Whether rows go straight from one GPU to the next where they can, and not through the host.
    peer_copies = 1, or [];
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
