//! Divides a step's attention among blocks. No choice made here changes a bit of the result.

use std::cmp::Reverse;

use wingbeat_device::{Segment, Step};

pub const PAGE_TOKENS: usize = 32;
pub const SPLIT_TOKENS: usize = 2 * PAGE_TOKENS;
pub const SPAN_SPLITS: usize = 32;
/// The fewest splits that are worth a block of their own.
pub const PIECE_SPLITS: usize = 2;

/// Some of a segment's queries, as `kernels/attention.cu` describes them.
#[derive(Clone, Copy)]
pub struct Tile {
    row: usize,
    position: usize,
    first_query: usize,
    queries: usize,
    /// Where the sequence's pages start in the step's page table.
    pages: usize,
    piece_start: usize,
    /// 0 for the whole context.
    piece_splits: usize,
    partials: usize,
    counter: usize,
    /// The splits that it reads, if there is no window.
    work: usize,
}

impl Tile {
    pub const WORDS: usize = 10;

    /// `tables` are the places of the two pools' page tables in the step buffer.
    pub fn words(&self, tables: [usize; 2]) -> [u32; Self::WORDS] {
        let Self { row, position, first_query, queries, partials, counter, .. } = *self;
        let ([pages, window_pages], start, size) =
            (tables.map(|table| table + self.pages), self.piece_start, self.piece_splits);
        [row, position, first_query, queries, pages, window_pages, start, size, partials, counter]
            .map(|n| n as u32)
    }
}

pub struct Tiler {
    pub group_size: usize,
    pub kv_heads: usize,
    /// Tiles have `most_queries`. That is halved, down to `least_queries`, while too few tiles result.
    pub most_queries: usize,
    pub least_queries: usize,
    pub blocks: usize,
    /// How many partial results there is room for. There are as many counters.
    pub partial_results: usize,
    pub split_percent: usize,
    /// The most splits in a piece that is less than a span.
    pub piece_splits: usize,
}

impl Tiler {
    /// A tile that would keep its block busy long after the others is cut into pieces: whole spans if
    /// those are short enough, and otherwise 2, 4, 8 or 16 splits. The longest tiles come first.
    pub fn cut(&self, step: &Step, tiles: &mut Vec<Tile>) {
        let longest = self.list_whole(step, self.most_queries, tiles);
        // A power of two, so that no piece crosses the end of a span.
        let piece =
            1 << longest.min(self.piece_splits).clamp(PIECE_SPLITS, SPAN_SPLITS / 2).ilog2();
        // If there is not room for all, decode rows, which need the least, come first.
        tiles.sort_unstable_by_key(|tile| tile.queries);
        let (mut partials, mut counter) = (0, 0);
        for index in 0..tiles.len() {
            let tile = Tile { partials, counter, ..tiles[index] };
            let (spans, splits) = (tile.work.div_ceil(SPAN_SPLITS), tile.work);
            let results = |parts| parts * self.kv_heads * tile.queries;
            let ways = [(piece, spans + splits), (SPAN_SPLITS, spans)];
            let suits = |&(size, parts): &(usize, usize)| {
                tile.work > longest.max(size) && partials + results(parts) <= self.partial_results
            };
            let way = ways.into_iter().skip(usize::from(longest >= SPAN_SPLITS)).find(suits);
            let Some((piece_splits, parts)) = way else { continue };
            (partials, counter) = (partials + results(parts), counter + parts * self.kv_heads);
            let mut pieces = (0..tile.work).step_by(piece_splits).map(|piece_start| {
                let work = piece_splits.min(tile.work - piece_start);
                Tile { piece_start, piece_splits, work, ..tile }
            });
            tiles[index] = pieces.next().expect("a tile has pages");
            tiles.extend(pieces);
        }
        tiles.sort_unstable_by_key(|tile| Reverse(tile.work));
    }

    /// Returns the most work that a tile should have. Each split's partial results are as large as
    /// its tile, so tiles are made smaller before they are cut into splits.
    fn list_whole(&self, step: &Step, size: usize, tiles: &mut Vec<Tile>) -> usize {
        tiles.clear();
        tiles.extend(step.segments.iter().flat_map(|segment| self.whole_tiles(segment, size)));
        let total = self.kv_heads * tiles.iter().map(|tile| tile.work).sum::<usize>();
        let longest = (total * self.split_percent / (100 * self.blocks)).max(PIECE_SPLITS);
        let too_large = |tile: &Tile| tile.queries > size / 2 && tile.work > longest;
        if size / 2 >= self.least_queries && longest < SPAN_SPLITS && tiles.iter().any(too_large) {
            return self.list_whole(step, size / 2, tiles);
        }
        longest
    }

    fn whole_tiles(&self, segment: &Segment, size: usize) -> impl Iterator<Item = Tile> {
        let all = segment.rows.len() * self.group_size;
        (0..all).step_by(size).map(move |first_query| {
            let queries = size.min(all - first_query);
            let last_position = segment.position + (first_query + queries - 1) / self.group_size;
            Tile {
                row: segment.rows.start,
                position: segment.position,
                first_query,
                queries,
                pages: segment.pages.start,
                piece_start: 0,
                piece_splits: 0,
                partials: 0,
                counter: 0,
                work: last_position / SPLIT_TOKENS + 1,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tiles of Qwen2.5-Coder-7B on an H100.
    fn tiles(segments: &[(usize, usize)], partial_results: usize) -> Vec<Tile> {
        let tiler = Tiler {
            group_size: 7,
            kv_heads: 4,
            most_queries: 128,
            least_queries: 32,
            blocks: 264,
            partial_results,
            split_percent: 150,
            piece_splits: 16,
        };
        let segment = |&(rows, position)| Segment { rows: 0..rows, position, pages: 0..0 };
        let mut tiles = Vec::new();
        let segments = segments.iter().map(segment).collect();
        tiler.cut(&Step { segments, ..Step::default() }, &mut tiles);
        tiles
    }

    /// How many are whole, spans and a few splits.
    fn kinds(segments: &[(usize, usize)], partial_results: usize) -> [usize; 3] {
        let tiles = tiles(segments, partial_results);
        [0..1, SPAN_SPLITS..SPAN_SPLITS + 1, PIECE_SPLITS..SPAN_SPLITS]
            .map(|sizes| tiles.iter().filter(|tile| sizes.contains(&tile.piece_splits)).count())
    }

    #[test]
    fn a_context_is_cut_no_finer_than_fills_the_gpu() {
        let kinds = |rows, position| kinds(&[(rows, position)], 300_000);
        assert_eq!(kinds(1, 32_767), [0, 0, 64]);
        assert_eq!(kinds(64, 32_000), [0, 4 * 16, 0]);
        assert_eq!(kinds(2048, 30_000), [112, 0, 0]);
    }

    #[test]
    fn pieces_grow_with_the_work() {
        for (requests, splits) in [(1, 2), (4, 4), (8, 8), (16, 16)] {
            let tiles = tiles(&vec![(1, 3071); requests], 300_000);
            assert!(tiles.iter().all(|tile| tile.piece_splits == splits), "{requests} requests");
            assert_eq!(tiles.len(), requests * 48 / splits);
        }
    }

    #[test]
    fn a_prompt_takes_the_largest_tiles_that_fill_the_gpu() {
        for (rows, queries) in [(2048, 128), (1024, 64), (200, 32)] {
            let tiles = tiles(&[(rows, 0)], 300_000);
            assert_eq!(tiles.iter().map(|tile| tile.queries).max(), Some(queries));
        }
    }

    #[test]
    fn a_prompt_that_finds_no_room_does_not_keep_a_decode_row_whole() {
        let kinds = |room| kinds(&[(32, 8160), (1, 8191)], room);
        assert_eq!(kinds(4000), [7, 0, 8]);
        assert_eq!(kinds(10_000), [0, 7 * 4, 8]);
        assert_eq!(kinds(300_000), [0, 0, 8 * 8]);
    }
}
