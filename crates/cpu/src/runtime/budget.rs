//! The choices that are made before any weight is read: number formats and the use of memory.

use anyhow::{Result, ensure};
use wingbeat_device::DeviceSettings;
use wingbeat_device::pools::Units;
use wingbeat_model::{Dtype, Model, Role};

use super::kernels::Isa;
use crate::attention::cache::{PAGE_TOKENS, PageLayout};
use crate::layers::recurrence::{JOURNAL, StateLayout};
use crate::matmul::arena::Footprint;
use crate::matmul::layout::PanelFormat;
use crate::matmul::matrix::Format;

/// This holds about 90,000 tokens of a small model, enough for the files that a team has open.
const USUAL_CACHE_BYTES: usize = 2 << 30;

/// A router is small, and rounding its inputs to `bf16` would change which experts run.
pub const ROUTER_FORMAT: PanelFormat = PanelFormat::F32;

pub struct Budget {
    pub dtype: Dtype,
    pub floats: PanelFormat,
    /// The format that most of the weights have.
    pub usual: Format,
    pub weights: Footprint,
    /// The layout of a page for one layer.
    pub page: PageLayout,
    pub state: Option<StateLayout>,
    pub units: Units,
    /// The cache's size, in whole pages.
    pub pages: usize,
}

impl Budget {
    pub fn new(
        isa: Isa,
        model: &Model,
        settings: &DeviceSettings,
        available: Option<usize>,
    ) -> Result<Self> {
        let dtype = settings.dtype.unwrap_or(if model.spec.stored == Dtype::F16 {
            Dtype::F16
        } else {
            Dtype::Bf16
        });
        let floats = match dtype {
            Dtype::F32 => PanelFormat::F32,
            Dtype::F16 => PanelFormat::F16,
            Dtype::Bf16 => isa.bf16(),
        };
        let usual = model.usual_coding().map_or(Format::Floats(floats), Format::Codes);
        let page = PageLayout::new(&model.spec.attention, floats, isa.panel_width());
        let state = model.spec.delta_net.map(|spec| StateLayout::new(spec, isa.panel_width()));
        let units = Units {
            page_tokens: PAGE_TOKENS,
            page_bytes: page.bytes,
            state_bytes: state.map_or(0, |state| state.bytes()),
            journal: JOURNAL,
            overreach: 0,
        };
        let mut budget = Self {
            dtype,
            floats,
            usual,
            weights: Footprint::default(),
            page,
            state,
            units,
            pages: 0,
        };
        let page_bytes = units.whole_page_bytes(model);
        model.map_linears(|role, linear| {
            budget.weights.add(linear, if role == Role::Router { ROUTER_FORMAT } else { floats });
            linear.clone()
        });

        let (available, mebibytes) =
            (available.unwrap_or(usize::MAX), |bytes: usize| bytes.div_ceil(1 << 20));
        ensure!(
            budget.weights.bytes() < available,
            "its weights need {} MiB and {} MiB of memory are available; use a smaller model, or fewer bits with --quantize int8 or int4",
            mebibytes(budget.weights.bytes()),
            mebibytes(available),
        );
        let left = available - budget.weights.bytes();
        let whole_context =
            model.spec.context_length.div_ceil(PAGE_TOKENS).saturating_mul(page_bytes);
        let own = settings.device_share.memory().lazy_cache_room(available, budget.weights.bytes());
        ensure!(
            own > 0 || settings.cache_bytes.is_some(),
            "its weights, of {} MiB, fill its --memory-share; raise that, or use smaller models",
            mebibytes(budget.weights.bytes()),
        );
        // Recurrent states take half of the cache, so the default size is doubled for them.
        let usual_bytes =
            whole_context.max(USUAL_CACHE_BYTES).saturating_mul(1 + usize::from(state.is_some()));
        let cache_bytes = settings.cache_bytes.unwrap_or(usual_bytes.min(own / 2));
        ensure!(
            cache_bytes <= left,
            "--kv-cache-size asks for {} MiB, and the weights leave {} MiB of memory",
            mebibytes(cache_bytes),
            mebibytes(left),
        );
        budget.pages = cache_bytes / page_bytes;
        if settings.cache_bytes.is_none() {
            // A tiny model has no use for gigabytes of pages.
            budget.pages = budget.pages.min(whole_context.saturating_mul(256) / page_bytes);
        }
        ensure!(
            budget.pages > 0,
            "a KV cache of {cache_bytes} bytes cannot hold one page of {PAGE_TOKENS} tokens; --kv-cache-size must be at least {} KiB",
            page_bytes.div_ceil(1 << 10),
        );
        Ok(budget)
    }
}
