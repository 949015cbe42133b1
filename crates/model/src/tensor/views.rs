//! Lazy views that rearrange tensors. No data is read until the view itself is read. Views that
//! only move rows keep a tensor quantised.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use wingbeat_system::sync::lock;

use crate::{Coded, Tensor};

/// A callback for each contiguous run of rows, given the index of its part and its rows in that
/// part.
type Take<'a> = &'a mut dyn FnMut(usize, Range<usize>) -> Result<()>;

impl Tensor {
    /// A view of `rows` rows taken from `parts`. `runs` maps a range of the view's rows to runs in
    /// the parts.
    fn of_runs(
        parts: Vec<Self>,
        rows: usize,
        runs: impl Fn(Range<usize>, Take) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let (columns, groups) = (parts[0].columns, parts[0].groups_per_row());
        assert!(parts.iter().all(|part| part.columns == columns));
        match Coded::common(&parts) {
            Some(coded) => Self::of_groups(rows, columns, coded, move |rows, mut out| {
                runs(rows, &mut |part, rows| {
                    parts[part].read_groups(rows.clone(), split_off(&mut out, rows.len() * groups))
                })
            }),
            None => Self::new(rows, columns, move |rows, mut out| {
                runs(rows, &mut |part, rows| {
                    parts[part].read(rows.clone(), split_off(&mut out, rows.len() * columns))
                })
            }),
        }
    }

    pub(crate) fn slice(&self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.rows);
        Self::of_runs(vec![self.clone()], rows.len(), move |part, take| {
            take(0, rows.start + part.start..rows.start + part.end)
        })
    }

    /// A view of the rows `sources`, in that order.
    pub fn select(&self, sources: Vec<usize>) -> Self {
        Self::of_runs(vec![self.clone()], sources.len(), move |rows, take| {
            let mut runs = sources[rows].chunk_by(|row, next| row + 1 == *next);
            runs.try_for_each(|run| take(0, run[0]..run[0] + run.len()))
        })
    }

    /// Permutes each run of `order.len()` rows by `order`. Unlike [`Tensor::select`], it reads the
    /// source in whole runs.
    pub(crate) fn reordered_in_runs(&self, order: Vec<usize>) -> Self {
        let (source, columns, groups) = (self.clone(), self.columns, self.groups_per_row());
        match self.coded() {
            Some(coded) => Self::of_groups(self.rows, columns, coded.clone(), move |rows, out| {
                read_reordered(&order, rows, groups, out, |runs, to| source.read_groups(runs, to))
            }),
            None => Self::new(self.rows, columns, move |rows, out| {
                read_reordered(&order, rows, columns, out, |runs, to| source.read(runs, to))
            }),
        }
    }

    /// Every second row, starting at `first`. Unlike [`Tensor::select`], it reads the source in
    /// runs.
    pub(crate) fn alternate(&self, first: usize) -> Self {
        let (source, columns, groups) = (self.clone(), self.columns, self.groups_per_row());
        match self.coded() {
            Some(coded) => {
                Self::of_groups(self.rows / 2, columns, coded.clone(), move |rows, out| {
                    read_alternate(first, rows, groups, out, |both, to| {
                        source.read_groups(both, to)
                    })
                })
            }
            None => Self::new(self.rows / 2, columns, move |rows, out| {
                read_alternate(first, rows, columns, out, |both, to| source.read(both, to))
            }),
        }
    }

    /// De-interleaves a matrix whose rows repeat in a pattern of parts with these `sizes`, and
    /// returns one tensor for each part.
    pub(crate) fn deinterleave<const N: usize>(&self, sizes: [usize; N]) -> [Self; N] {
        let round: usize = sizes.iter().sum();
        std::array::from_fn(|part| {
            let starts = (sizes[..part].iter().sum()..self.rows).step_by(round);
            Self::stack(starts.map(|start| self.slice(start..start + sizes[part])).collect())
        })
    }

    /// Concatenates the parts vertically.
    pub(crate) fn stack(parts: Vec<Self>) -> Self {
        let heights: Vec<usize> = parts.iter().map(|part| part.rows).collect();
        Self::of_runs(parts, heights.iter().sum(), move |rows, take| {
            let mut top = 0;
            for (part, height) in heights.iter().enumerate() {
                let (start, end) = (rows.start.max(top), rows.end.min(top + height));
                if start < end {
                    take(part, start - top..end - top)?;
                }
                top += height;
            }
            Ok(())
        })
    }

    /// Concatenates the parts horizontally.
    pub(crate) fn join(parts: Vec<Self>) -> Self {
        let (rows, columns) = (parts[0].rows, parts.iter().map(|part| part.columns).sum());
        assert!(parts.iter().all(|part| part.rows == rows));
        Self::new(rows, columns, move |rows, out| {
            let (mut left, mut values) = (0, Vec::new());
            for part in &parts {
                values.resize(rows.len() * part.columns, 0.0);
                part.read(rows.clone(), &mut values)?;
                for (to, from) in out.chunks_mut(columns).zip(values.chunks(part.columns)) {
                    to[left..][..part.columns].copy_from_slice(from);
                }
                left += part.columns;
            }
            Ok(())
        })
    }

    /// De-interleaves three parts of equal size, whose pattern repeats `rounds` times.
    pub(crate) fn deinterleave_three(&self, rounds: usize) -> [Self; 3] {
        self.deinterleave([self.rows / (3 * rounds); 3])
    }

    /// Extends the matrix block-diagonally with an identity matrix of this `size`.
    pub(crate) fn with_identity(&self, size: usize) -> Self {
        let zeros = |rows, columns| {
            Self::new(rows, columns, |_, out| {
                out.fill(0.0);
                Ok(())
            })
        };
        let identity = Self::new(size, size, move |rows, out| {
            out.fill(0.0);
            rows.enumerate().for_each(|(index, row)| out[index * size + row] = 1.0);
            Ok(())
        });
        Self::stack(vec![
            Self::join(vec![self.clone(), zeros(self.rows, size)]),
            Self::join(vec![zeros(size, self.columns), identity]),
        ])
    }

    /// Every row needs an element of every source row, so the whole source is kept in memory while
    /// this is read.
    pub(crate) fn transposed(&self) -> Self {
        const TILE: usize = 16;
        let (height, width) = (self.rows, self.columns);
        let held = Held::new(width, {
            let source = self.clone();
            move || source.to_vec()
        });
        Self::new(width, height, move |rows, out| {
            let source = held.borrow(rows.len())?;
            for (tile, lines) in source.chunks(TILE * width).enumerate() {
                for (row, to) in rows.clone().zip(out.chunks_mut(height)) {
                    for (to, line) in to[tile * TILE..].iter_mut().zip(lines.chunks_exact(width)) {
                        *to = line[row];
                    }
                }
            }
            Ok(())
        })
    }
}

fn read_reordered<T: Copy + Default>(
    order: &[usize],
    rows: Range<usize>,
    width: usize,
    out: &mut [T],
    read: impl FnOnce(Range<usize>, &mut [T]) -> Result<()>,
) -> Result<()> {
    let size = order.len();
    let runs = rows.start / size * size..rows.end.next_multiple_of(size);
    let mut whole = vec![T::default(); runs.len() * width];
    read(runs.clone(), &mut whole)?;
    for (row, out) in rows.zip(out.chunks_mut(width)) {
        let source = row / size * size + order[row % size] - runs.start;
        out.copy_from_slice(&whole[source * width..][..width]);
    }
    Ok(())
}

fn read_alternate<T: Copy + Default>(
    first: usize,
    rows: Range<usize>,
    width: usize,
    out: &mut [T],
    read: impl FnOnce(Range<usize>, &mut [T]) -> Result<()>,
) -> Result<()> {
    let mut both = vec![T::default(); 2 * out.len()];
    read(2 * rows.start..2 * rows.end, &mut both)?;
    let own = both.chunks(width).skip(first).step_by(2);
    out.chunks_mut(width).zip(own).for_each(|(to, from)| to.copy_from_slice(from));
    Ok(())
}

fn split_off<'a, T>(slice: &mut &'a mut [T], len: usize) -> &'a mut [T] {
    slice.split_off_mut(..len).expect("the runs are the rows that were asked for")
}

/// Caches the source data of a tensor. The first read loads it, and it is freed once the total
/// number of rows read reaches the tensor's row count.
pub(crate) struct Held<T> {
    rows: usize,
    load: Box<dyn Fn() -> Result<T> + Send + Sync>,
    /// The data, and how many rows have not been read yet.
    state: Mutex<Option<(Arc<T>, usize)>>,
}

impl<T> Held<T> {
    pub fn new(rows: usize, load: impl Fn() -> Result<T> + Send + Sync + 'static) -> Self {
        Self { rows, load: Box::new(load), state: Mutex::default() }
    }

    pub fn borrow(&self, rows: usize) -> Result<Arc<T>> {
        let mut state = lock(&self.state);
        let (held, unread) = match state.take() {
            Some(held) => held,
            None => (Arc::new((self.load)()?), self.rows),
        };
        *state = (unread > rows).then(|| (held.clone(), unread - rows));
        Ok(held)
    }
}
