//! Shares a step's attention out among blocks. No choice made here changes a bit of the result.

use std::cmp::Reverse;

use crate::device::{Segment, Step};

pub const PAGE_TOKENS: usize = 32;
pub const SPLIT_PAGES: usize = 4;
pub const SPAN_PAGES: usize = 64;

/// Some of a segment's queries, as `kernels/attention.cu` describes them.
#[derive(Clone, Copy)]
pub struct Tile {
    row: usize,
    position: usize,
    first_query: usize,
    queries: usize,
    /// In the step's page table.
    pages: usize,
    piece_start: usize,
    /// 0 for the whole context.
    piece_pages: usize,
    partials: usize,
    counter: usize,
    /// The pages that it reads, if there is no window.
    work: usize,
}

impl Tile {
    pub const WORDS: usize = 9;

    /// `page_table` is that table's place in the step buffer.
    pub fn words(&self, page_table: usize) -> [u32; Self::WORDS] {
        let Self { row, position, first_query, queries, partials, counter, .. } = *self;
        let (pages, start, size) = (page_table + self.pages, self.piece_start, self.piece_pages);
        [row, position, first_query, queries, pages, start, size, partials, counter]
            .map(|n| n as u32)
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
    /// A tile that would keep its block busy long after the others becomes a tile for each span,
    /// or for each split if a span would too. The longest come first.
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
            let (spans, splits) = (tile.work.div_ceil(SPAN_PAGES), tile.work.div_ceil(SPLIT_PAGES));
            let results = |parts| parts * self.kv_heads * tile.queries;
            let ways = [(SPLIT_PAGES, spans + splits), (SPAN_PAGES, spans)];
            let suits = |&(size, parts): &(usize, usize)| {
                tile.work > longest.max(size) && partials + results(parts) <= self.partial_results
            };
            let way = ways.into_iter().skip(usize::from(longest >= SPAN_PAGES)).find(suits);
            let Some((piece_pages, parts)) = way else { continue };
            (partials, counter) = (partials + results(parts), counter + parts * self.kv_heads);
            let mut pieces = (0..tile.work).step_by(piece_pages).map(|piece_start| {
                let work = piece_pages.min(tile.work - piece_start);
                Tile { piece_start, piece_pages, work, ..tile }
            });
            tiles[index] = pieces.next().expect("a tile has pages");
            tiles.extend(pieces);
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
                piece_start: 0,
                piece_pages: 0,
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

    /// How many tiles of Qwen2.5-Coder-7B on an H100 are whole, spans and splits.
    fn kinds(segments: &[(usize, usize)], partial_results: usize) -> [usize; 3] {
        let tiler = Tiler {
            group_size: 7,
            kv_heads: 4,
            tile_queries: 64,
            blocks: 264,
            partial_results,
            split_percent: 150,
        };
        let segment = |&(rows, position)| Segment { rows: 0..rows, position, pages: 0..0 };
        let mut tiles = Vec::new();
        let segments = segments.iter().map(segment).collect();
        tiler.cut(&Step { segments, ..Step::default() }, &mut tiles);
        [0, SPAN_PAGES, SPLIT_PAGES]
            .map(|size| tiles.iter().filter(|tile| tile.piece_pages == size).count())
    }

    #[test]
    fn a_context_is_cut_no_finer_than_fills_the_gpu() {
        let kinds = |rows, position| kinds(&[(rows, position)], 300_000);
        assert_eq!(kinds(1, 32_767), [0, 0, 256]);
        assert_eq!(kinds(64, 32_000), [0, 7 * 16, 0]);
        assert_eq!(kinds(2048, 30_000), [224, 0, 0]);
    }

    #[test]
    fn a_prompt_that_finds_no_room_does_not_keep_a_decode_row_whole() {
        let kinds = |room| kinds(&[(64, 8128), (1, 8191)], room);
        assert_eq!(kinds(2000), [7, 0, 64]);
        assert_eq!(kinds(10_000), [0, 7 * 4, 64]);
        assert_eq!(kinds(300_000), [0, 0, 8 * 64]);
    }
}
