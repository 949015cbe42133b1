//! Divides each device's memory among the models that run on it.

use anyhow::{Result, ensure};
use wingbeat_device::Kind;

use super::ModelConfig;
use super::engine::EngineOptions;
use crate::startup::weight_bytes;

/// The `--kv-cache-size` and `--memory-share` in `total` are for all of a device's models together.
pub fn divide(total: &EngineOptions, models: &mut [ModelConfig]) -> Result<()> {
    let mut local = Vec::from_iter(models.iter_mut().filter(|model| model.proxy.triton.is_none()));
    check_overlaps(&Vec::from_iter(local.iter().map(|model| &model.engine)))?;
    while let Some(device) = local.first().map(|model| model.engine.device()) {
        let (sharing, others) =
            local.into_iter().partition(|model| model.engine.device() == device);
        divide_device(total, sharing)?;
        local = others;
    }
    Ok(())
}

/// Memory is divided only among models with the same `--device`. A model on an overlapping set of
/// GPUs would find none left.
fn check_overlaps(models: &[&EngineOptions]) -> Result<()> {
    for model in models.iter().filter(|model| model.kv_cache_size.is_none()) {
        for other in models {
            let (Kind::Cuda(own), Kind::Cuda(others)) = (model.device(), other.device()) else {
                continue;
            };
            ensure!(
                own == others || !own.overlap(&others),
                "models on {own} and on {others} would meet on one GPU; give them the same device, separate ones, or a kv-cache-size each"
            );
        }
    }
    Ok(())
}

/// Gives each model a share in proportion to its weights, so each fits if they all fit together.
fn divide_device(total: &EngineOptions, mut models: Vec<&mut ModelConfig>) -> Result<()> {
    let sharing_cache =
        Vec::from_iter(models.iter_mut().filter(|model| !model.own.contains("kv-cache-size")));
    let count = sharing_cache.len();
    for model in sharing_cache {
        model.engine.kv_cache_size = total.kv_cache_size.map(|bytes| bytes / count);
    }
    let (mut left, mut sized) = (total.memory_share.unwrap_or(100) as isize, Vec::new());
    for ModelConfig { engine, own, .. } in models {
        match own.contains("memory-share") {
            true => left -= engine.memory_share.unwrap_or(0) as isize,
            false => sized.push((weight_bytes(engine)?.max(1), engine)),
        }
    }
    sized.sort_by_key(|(bytes, _)| *bytes);
    let mut all_bytes: usize = sized.iter().map(|(bytes, _)| bytes).sum();
    ensure!(
        left >= sized.len() as isize,
        "the models' own --memory-share add up to more than there is"
    );
    for (bytes, engine) in sized {
        let percent = (left.max(1) as usize * bytes).div_ceil(all_bytes);
        engine.memory_share = Some(percent);
        (left, all_bytes) = (left - percent as isize, all_bytes - bytes);
    }
    Ok(())
}
