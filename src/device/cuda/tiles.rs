//! Shares a step's attention out among blocks. No choice made here changes a bit of the result.

use std::cmp::Reverse;

use super::attention::PAGE_TOKENS;
use crate::device::{Segment, Step};

pub const SPLIT_PAGES: usize = 4;

/// Some of a segment's queries, as `kernels/attention.cu` describes them.
#[derive(Clone, Copy)]
pub struct Tile {
    row: usize,
    position: usize,
    first_query: usize,
    queries: usize,
    /// In the step's page table.
    pages: usize,
    split: Option<usize>,
    partials: usize,
    counter: usize,
    /// The pages that it reads, if there is no window.
    work: usize,
}

impl Tile {
    pub const WORDS: usize = 8;

    /// `page_table` is that table's place in the plan.
    pub fn words(&self, page_table: usize) -> [u32; Self::WORDS] {
        let Self { row, position, first_query, queries, partials, counter, .. } = *self;
        let (pages, split) = (page_table + self.pages, self.split.unwrap_or(usize::MAX));
        [row, position, first_query, queries, pages, split, partials, counter].map(|n| n as u32)
    }
}

pub struct Tiler {
    pub group_size: usize,
    pub kv_heads: usize,
    pub tile_queries: usize,
    pub blocks: usize,
    /// How many there is room for, and as many counters.
    pub partial_results: usize,
    pub split_percent: usize,
}

impl Tiler {
    /// A tile that would keep its block busy long after the others becomes a tile for each split.
    /// The longest come first.
    pub fn cut(&self, step: &Step, tiles: &mut Vec<Tile>) {
        tiles.clear();
        tiles.extend(step.segments.iter().flat_map(|segment| self.whole_tiles(segment)));
        let total = self.kv_heads * tiles.iter().map(|tile| tile.work).sum::<usize>();
        let longest = (total * self.split_percent / (100 * self.blocks)).max(SPLIT_PAGES);
        // If there is not room for all, decode rows, which need the least, come first.
        tiles.sort_unstable_by_key(|tile| tile.queries);
        let (mut partials, mut counter) = (0, 0);
        for index in 0..tiles.len() {
            let tile = Tile { partials, counter, ..tiles[index] };
            let splits = tile.work.div_ceil(SPLIT_PAGES);
            let needed = splits * self.kv_heads * tile.queries;
            if tile.work <= longest || partials + needed > self.partial_results {
                continue;
            }
            (partials, counter) = (partials + needed, counter + self.kv_heads);
            let first = Tile { split: Some(0), work: SPLIT_PAGES, ..tile };
            tiles[index] = first;
            tiles.extend((1..splits).map(|split| Tile { split: Some(split), ..first }));
        }
        tiles.sort_unstable_by_key(|tile| Reverse(tile.work));
    }

    fn whole_tiles(&self, segment: &Segment) -> impl Iterator<Item = Tile> {
        let all = segment.rows.len() * self.group_size;
        (0..all).step_by(self.tile_queries).map(move |first_query| {
            let queries = self.tile_queries.min(all - first_query);
            let last_position = segment.position + (first_query + queries - 1) / self.group_size;
            Tile {
                row: segment.rows.start,
                position: segment.position,
                first_query,
                queries,
                pages: segment.pages.start,
                split: None,
                partials: 0,
                counter: 0,
                work: last_position / PAGE_TOKENS + 1,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prompt_that_finds_no_room_does_not_keep_a_decode_row_whole() {
        let segments = vec![
            Segment { rows: 0..64, position: 16_000, pages: 0..502 },
            Segment { rows: 64..65, position: 8191, pages: 502..758 },
        ];
        let whole_tiles = |partial_results| {
            let tiler = Tiler {
                group_size: 7,
                kv_heads: 4,
                tile_queries: 64,
                blocks: 264,
                partial_results,
                split_percent: 150,
            };
            let mut tiles = Vec::new();
            tiler.cut(&Step { segments: segments.clone(), ..Step::default() }, &mut tiles);
            assert_eq!(tiles.iter().filter(|tile| tile.row == 64).count(), 64);
            tiles.iter().filter(|tile| tile.split.is_none()).count()
        };
        assert_eq!([2000, 40_000, 500_000].map(whole_tiles), [7, 6, 0]);
    }
}
