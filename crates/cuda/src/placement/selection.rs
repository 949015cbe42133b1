//! Which of the machine's GPUs this build can use, and the memory that is free on them.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use wingbeat_device::Gpus;

use super::plan::Card;
use crate::driver;
use crate::driver::{Gpu, Properties};

const OLDEST_ARCHITECTURE: usize = 75;

/// The first GPU that this build can use. If there are only others, the log says why not.
pub fn first_usable() -> Option<usize> {
    let explain = |error: &anyhow::Error| log::warn!("not using the GPU: {error:#}");
    let count = driver::count().inspect_err(explain).ok()?;
    (0..count).find(|&index| usable(index).inspect_err(explain).is_ok())
}

/// This is false for a GPU that cannot be found. Opening it reports that error.
pub fn lacks_bf16(gpus: Gpus) -> bool {
    resolve(gpus).is_ok_and(|gpus| gpus.iter().any(Properties::is_turing))
}

pub fn free_memory(gpus: Gpus) -> Result<usize> {
    Ok(cards(&open(gpus)?)?.iter().map(|card| card.free).sum())
}

pub fn extended_to(gpus: Gpus, bytes: usize) -> Option<Gpus> {
    let suffice = |cards: &[Card]| cards.iter().map(|card| card.free).sum::<usize>() > bytes;
    extended_until(cards(&open(gpus).ok()?).ok()?, suffice)
}

/// Adds the machine's other GPUs one by one, until they `suffice`.
pub fn extended_until(mut chosen: Vec<Card>, suffice: impl Fn(&[Card]) -> bool) -> Option<Gpus> {
    for index in 0..driver::count().ok()? {
        if chosen.iter().all(|card| card.gpu.index != index)
            && let Ok(added) = open(Gpus::one(index)).and_then(|gpus| cards(&gpus))
        {
            chosen.extend(added);
            if suffice(&chosen) {
                return Gpus::of(&Vec::from_iter(chosen.iter().map(|card| card.gpu.index)));
            }
        }
    }
    None
}

/// An index that repeats gets a stream for each time.
pub fn open(gpus: Gpus) -> Result<Vec<Arc<Gpu>>> {
    let opened = resolve(gpus)?.into_iter().map(|gpu| {
        let index = gpu.index;
        Gpu::open(gpu).map(Arc::new).with_context(|| format!("cannot open cuda:{index}"))
    });
    let mut opened = Vec::from_iter(opened);
    // A GPU that another process has filled, or keeps for itself, cannot be opened.
    if gpus == Gpus::All && opened.iter().any(Result::is_ok) {
        let unusable = (0..driver::count()?).filter_map(|index| usable(index).err());
        let busy = opened.extract_if(.., |gpu| gpu.is_err()).filter_map(Result::err);
        unusable.chain(busy).for_each(|error| log::warn!("leaving a GPU out: {error:#}"));
    }
    opened.into_iter().collect()
}

/// A GPU that is named several times shares its memory equally among them.
pub fn cards(gpus: &[Arc<Gpu>]) -> Result<Vec<Card>> {
    let card = |gpu: &Arc<Gpu>| {
        let times = gpus.iter().filter(|other| other.properties.index == gpu.properties.index);
        let (free, total) = gpu.memory()?;
        Ok(Card { gpu: gpu.properties.clone(), free: free / times.count(), total })
    };
    gpus.iter().map(card).collect()
}

/// Returns at least one GPU, or an error.
pub fn resolve(gpus: Gpus) -> Result<Vec<Properties>> {
    if let Some(indices) = gpus.listed() {
        return indices.iter().map(|&index| usable(index)).collect();
    }
    let all = Vec::from_iter((0..driver::count()?).flat_map(usable).take(Gpus::MOST));
    // The first GPU's error says why there is none.
    if all.is_empty() { Ok(vec![usable(0)?]) } else { Ok(all) }
}

pub fn usable(index: usize) -> Result<Properties> {
    let properties = Properties::of(index)?;
    let Properties { name, architecture, .. } = &properties;
    let nvcc: i32 = env!("WINGBEAT_BUILT_CUDA").parse()?;
    ensure!(
        *architecture >= OLDEST_ARCHITECTURE,
        "{name} is sm_{architecture}, and the kernels need sm_{OLDEST_ARCHITECTURE} or newer"
    );
    ensure!(nvcc > 0, "this build has no CUDA kernels for {name}; build with scripts/build-cuda");
    let mut built = env!("WINGBEAT_BUILT_ARCHS").split(',').flat_map(|name| name.trim().parse());
    let assembled =
        built.any(|built: usize| built / 10 == architecture / 10 && built <= *architecture);
    ensure!(
        assembled || *architecture >= 90,
        "this build has no code for {name}; add {architecture} to WINGBEAT_CUDA_ARCHS"
    );
    // Machine code runs on any driver of its major version, but PTX needs one that is as new.
    properties.check_driver(if assembled { nvcc / 1000 * 1000 } else { nvcc })?;
    Ok(properties)
}
