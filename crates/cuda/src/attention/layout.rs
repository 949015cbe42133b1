//! How attention's blocks use a multiprocessor, for one size of heads.

use wingbeat_model::AttentionSpec;

use crate::driver::Properties;

const WARPS: usize = 4;
const WARP_VALUES: usize = 128;
/// A warp takes this many queries, or twice as many of a large tile.
pub const WARP_QUERIES: usize = 16;
const SLAB_VALUES: usize = 64;
/// A slab holds 64 dimensions of one split's keys or values.
const SLAB_BYTES: usize = 8 << 10;
/// Beside the largest tile's queries, a ring has at least two slabs and needs no more than six.
const RING_SLABS: [usize; 2] = [2, 6];
/// What the threads of a block keep from one span to the next: `CARRIED` of `kernels/attention.cu`.
pub const CARRIED_BYTES: usize = 32 * WARPS * 33 * 16;

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// How many blocks fit on a multiprocessor.
    pub together: usize,
    pub value_warps: usize,
    /// The most queries in a tile.
    pub tile_queries: usize,
    pub key_slabs: usize,
    pub value_slabs: usize,
    pub shared_bytes: usize,
}

impl Layout {
    /// Prefers two blocks on a multiprocessor to one block with larger tiles.
    pub fn choose(gpu: &Properties, spec: &AttentionSpec) -> Option<Self> {
        let value_warps = spec.value_size.div_ceil(WARP_VALUES).next_power_of_two();
        let key_slabs = spec.key_size.div_ceil(SLAB_VALUES);
        let ways = [(2, 2), (2, 1), (1, 2), (1, 1)].into_iter();
        // Turing's kernel has no registers for large tiles.
        let ways = ways.filter(|way| value_warps <= WARPS && (way.1 == 1 || !gpu.is_turing()));
        let mut layouts = ways.filter_map(|(together, warp_tiles)| {
            let tile_queries = warp_tiles * WARP_QUERIES * WARPS / value_warps;
            let query_bytes = 2 * SLAB_VALUES * key_slabs * tile_queries;
            let sizes =
                (RING_SLABS[0]..=RING_SLABS[1]).map(|slabs| query_bytes + slabs * SLAB_BYTES);
            let shared_bytes = sizes.rev().find(|&bytes| gpu.fits(together, bytes))?;
            let value_slabs = spec.value_size.div_ceil(SLAB_VALUES);
            Some(Self { together, value_warps, tile_queries, key_slabs, value_slabs, shared_bytes })
        });
        layouts.next()
    }

    /// The most queries in a tile in which each warp takes [`WARP_QUERIES`].
    pub fn small_tile_queries(self) -> usize {
        WARP_QUERIES * WARPS / self.value_warps
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(gpu: &Properties, key_size: usize, value_size: usize) -> Layout {
        let values_in_keys = key_size > value_size;
        let spec =
            AttentionSpec { value_size, values_in_keys, ..AttentionSpec::plain(8, 1, key_size) };
        Layout::choose(gpu, &spec).unwrap()
    }

    #[test]
    fn two_blocks_share_a_multiprocessor_and_a_warp_takes_32_queries() {
        for gpu in Properties::known() {
            for size in [64, 80, 96, 128, 256] {
                let layout = layout(&gpu, size, size);
                assert!(layout.together == 2 && gpu.fits(2, layout.shared_bytes), "{gpu:?}");
                let warp_queries = layout.tile_queries * layout.value_warps / WARPS;
                assert!(warp_queries == 32 || gpu.is_turing(), "{layout:?} on {gpu:?}");
            }
            let latent = layout(&gpu, 576, 512);
            assert_eq!(latent.together, if gpu.is_turing() { 1 } else { 2 }, "{gpu:?}");
        }
    }
}
