//! Divides the KV cache's memory into ordinary pages, sliding-window pages and recurrent states.

use anyhow::{Result, ensure};
use wingbeat_model::{Layer, Model};

use crate::States;

/// The distance between checkpoints, in tokens. A keystroke recomputes fewer tokens than this.
const STATE_SPACING: usize = 64;
/// This is limited because the engine scans all the states to choose one to evict.
const MOST_STATES: usize = 1024;
/// A separate window pool may multiply the cache's token capacity by at most this.
pub const MOST_GAIN: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pool {
    Pages,
    Windows,
    States,
}

/// The pool for sliding-window layers. A sequence releases these pages as its window moves past
/// them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Windows {
    pub pages: usize,
    /// A row reads no further back than this many tokens.
    pub reach: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pools {
    pub pages: usize,
    pub windows: Option<Windows>,
    pub states: Option<States>,
}

/// The sizes of a device's cache entries. The byte counts are for one layer.
#[derive(Clone, Copy)]
pub struct Units {
    pub page_tokens: usize,
    pub page_bytes: usize,
    pub state_bytes: usize,
    pub journal: usize,
    /// How many tokens before its window attention may read and then mask.
    pub overreach: usize,
}

impl Pool {
    pub const PAGED: [Self; 2] = [Self::Pages, Self::Windows];
}

impl Units {
    /// The bytes of one page across all attention layers. The cache's size is counted in this unit.
    pub fn whole_page_bytes(self, model: &Model) -> usize {
        self.page_bytes * model.layers.iter().filter_map(Layer::attention).count().max(1)
    }

    /// Divides a cache of `whole_pages` pages into pools, for steps of up to `rows` rows.
    pub fn divide(self, model: &Model, whole_pages: usize, rows: usize) -> Result<Pools> {
        let windows = model.layers.iter().filter_map(|layer| layer.attention()?.window);
        let attending = model.layers.iter().filter_map(Layer::attention).count();
        let (windowed, recurrent) = (windows.clone().count(), model.layers.len() - attending);
        if recurrent > 0 {
            return self.with_states(
                self.whole_page_bytes(model),
                recurrent * self.state_bytes,
                whole_pages,
            );
        }
        // The window pool gets half as many pages, which matches the part of the cache that is
        // protected for editor requests.
        let full = attending - windowed;
        let least = if full == 0 { whole_pages } else { whole_pages / 2 };
        let reach = windows.max().map(|window| window + self.overreach);
        let pays = |reach: &usize| {
            *reach < model.spec.context_length
                && least >= (reach + rows).div_ceil(self.page_tokens) + 3
        };
        let Some(reach) = reach.filter(pays) else {
            return Ok(Pools { pages: whole_pages, ..Pools::default() });
        };
        let (all, most) = (whole_pages * attending, MOST_GAIN * whole_pages);
        let pages =
            (all - least * windowed).checked_div(full).map_or(most, |pages| pages.min(most));
        let windows = Windows { pages: (all - pages * full) / windowed, reach };
        Ok(Pools { pages, windows: Some(windows), states: None })
    }

    fn with_states(
        self,
        page_bytes: usize,
        state_bytes: usize,
        whole_pages: usize,
    ) -> Result<Pools> {
        let bytes = whole_pages * page_bytes;
        let count = (bytes / 2 / state_bytes).clamp(1, MOST_STATES);
        let pages = bytes.saturating_sub(count * state_bytes) / page_bytes;
        ensure!(
            pages > 0,
            "a KV cache of {bytes} bytes cannot hold one page and one state of the recurrent layers; --kv-cache-size must be at least {} KiB",
            (state_bytes.next_multiple_of(page_bytes) + page_bytes).div_ceil(1 << 10),
        );
        let states = States { count, journal: self.journal, spacing: STATE_SPACING };
        Ok(Pools { pages, windows: None, states: Some(states) })
    }

    pub fn bytes(self, pools: Pools, slots: &LayerSlots) -> usize {
        let pages = Pool::PAGED.map(|pool| slots.layers(pool) * pools.size(pool));
        (pages[0] + pages[1]) * self.page_bytes
            + slots.layers(Pool::States) * pools.size(Pool::States) * self.state_bytes
    }
}

impl Pools {
    pub fn size(self, pool: Pool) -> usize {
        match pool {
            Pool::Pages => self.pages,
            Pool::Windows => self.windows.map_or(0, |windows| windows.pages),
            Pool::States => self.states.map_or(0, |states| states.count),
        }
    }
}

/// Each layer's pool, and its number among that pool's layers.
#[derive(Clone, Default)]
pub struct LayerSlots(Vec<(Pool, usize)>);

impl LayerSlots {
    pub fn new(layers: &[Layer], has_windows: bool) -> Self {
        let mut counts = [0; 3];
        let place = |layer: &Layer| {
            let pool = match layer.attention() {
                Some(attention) if has_windows && attention.window.is_some() => Pool::Windows,
                Some(_) => Pool::Pages,
                None => Pool::States,
            };
            counts[pool as usize] += 1;
            (pool, counts[pool as usize] - 1)
        };
        Self(layers.iter().map(place).collect())
    }

    pub fn of(&self, layer: usize) -> (Pool, usize) {
        self.0[layer]
    }

    pub fn layers(&self, pool: Pool) -> usize {
        self.0.iter().filter(|(own, _)| *own == pool).count()
    }
}

#[cfg(test)]
mod tests {
    use wingbeat_model::synthetic;
    use wingbeat_model::synthetic::{Shape, Style};

    use super::*;

    const UNITS: Units =
        Units { page_tokens: 16, page_bytes: 100, state_bytes: 3000, journal: 4, overreach: 5 };

    #[test]
    fn every_division_stays_within_its_bytes() {
        let sizes = |style, layers, whole_pages| {
            let model = synthetic::model(style, Shape { layers, ..Shape::TINY }, 1);
            let pools = UNITS.divide(&model, whole_pages, 32)?;
            let taken =
                UNITS.bytes(pools, &LayerSlots::new(&model.layers, pools.windows.is_some()));
            assert!(taken <= whole_pages * UNITS.whole_page_bytes(&model));
            anyhow::Ok([Pool::Pages, Pool::Windows, Pool::States].map(|pool| pools.size(pool)))
        };
        assert_eq!(sizes(Style::Llama, 2, 1000).unwrap(), [1000, 0, 0]);
        assert_eq!(sizes(Style::Sinks, 2, 1000).unwrap(), [1500, 500, 0]);
        assert_eq!(sizes(Style::Sinks, 1, 1000).unwrap(), [4000, 1000, 0]);
        assert_eq!(sizes(Style::Sinks, 2, 19).unwrap(), [19, 0, 0]);
        assert_eq!(sizes(Style::Hybrid, 4, 1000).unwrap(), [520, 0, 16]);
        assert_eq!(sizes(Style::Hybrid, 4, 31).unwrap(), [1, 0, 1]);
        let refusal = sizes(Style::Hybrid, 4, 30).unwrap_err().to_string();
        assert!(refusal.contains("at least 7 KiB"), "{refusal}");
    }
}
