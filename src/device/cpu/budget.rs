//! The choices that are made before any weight is read: number formats and the use of memory.

use anyhow::{Result, ensure};

use super::arena::Footprint;
use super::cache::{PAGE_TOKENS, PageLayout};
use super::kernels::Isa;
use super::layout::PanelFormat;
use super::matrix::Format;
use crate::device::DeviceSettings;
use crate::model::{Dtype, Model};

/// Some 90,000 tokens of a small model: the files that a team has open.
const USUAL_CACHE_BYTES: usize = 2 << 30;

pub struct Budget {
    pub dtype: Dtype,
    pub floats: PanelFormat,
    /// That of the most weights.
    pub usual: Format,
    pub weights: Footprint,
    pub page: PageLayout,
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
        let page =
            PageLayout::new(&model.spec.attention, model.layers.len(), floats, isa.panel_width());
        let mut budget =
            Self { dtype, floats, usual, weights: Footprint::default(), page, pages: 0 };
        model.linears().into_iter().for_each(|linear| budget.weights.add(linear, floats));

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
            model.spec.context_length.div_ceil(PAGE_TOKENS).saturating_mul(page.bytes);
        let own = settings.seat.memory().lazy_cache_room(available, budget.weights.bytes());
        ensure!(
            own > 0 || settings.cache_bytes.is_some(),
            "its weights, of {} MiB, fill its --memory-share; raise that, or use smaller models",
            mebibytes(budget.weights.bytes()),
        );
        let cache_bytes =
            settings.cache_bytes.unwrap_or(whole_context.max(USUAL_CACHE_BYTES).min(own / 2));
        ensure!(
            cache_bytes <= left,
            "--kv-cache-size asks for {} MiB, and the weights leave {} MiB of memory",
            mebibytes(cache_bytes),
            mebibytes(left),
        );
        budget.pages = cache_bytes / page.bytes;
        if settings.cache_bytes.is_none() {
            // A tiny model has no use for gigabytes of pages.
            budget.pages = budget.pages.min(whole_context.saturating_mul(256) / page.bytes);
        }
        ensure!(
            budget.pages > 0,
            "a KV cache of {cache_bytes} bytes cannot hold one page of {PAGE_TOKENS} tokens; --kv-cache-size must be at least {} KiB",
            page.bytes.div_ceil(1 << 10),
        );
        Ok(budget)
    }
}
