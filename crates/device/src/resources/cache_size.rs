//! Handles the case where memory for the KV cache appears to be free but cannot be reserved.

use anyhow::Result;

use crate::DeviceSettings;

/// Calls `reserve` with a number of pages, and returns its result with that number. A default size
/// is halved until it succeeds, while a size that the user chose is an error.
pub fn reserve_cache<T>(
    settings: &DeviceSettings,
    wanted: usize,
    mut reserve: impl FnMut(usize) -> Result<T>,
) -> Result<(T, usize)> {
    let mut pages = wanted;
    let cache = loop {
        match reserve(pages) {
            Ok(cache) => break cache,
            Err(error) if settings.cache_bytes.is_some() => {
                return Err(
                    error.context("lower --kv-cache-size, or leave it out to take what fits")
                );
            }
            Err(error) if pages <= 1 => {
                return Err(
                    error.context("no memory is left for a KV cache of any --kv-cache-size")
                );
            }
            Err(_) => pages /= 2,
        }
    };
    if pages < wanted {
        log::warn!(
            "memory could be reserved for only {pages} of the KV cache's usual {wanted} pages; \
             --kv-cache-size sets its size"
        );
    }
    Ok((cache, pages))
}

#[cfg(test)]
mod tests {
    use anyhow::ensure;

    use super::*;

    #[test]
    fn only_a_default_size_shrinks_and_every_failure_names_the_flag() {
        let pages = |cache_bytes, room| {
            let settings = DeviceSettings { cache_bytes, ..DeviceSettings::default() };
            let reserve = |pages| {
                ensure!(pages <= room, "no room");
                Ok(pages)
            };
            reserve_cache(&settings, 100, reserve).map_err(|error| format!("{error:#}"))
        };
        assert_eq!(pages(None, 100), Ok((100, 100)));
        assert_eq!(pages(None, 30), Ok((25, 25)));
        assert_eq!(pages(Some(1), 100), Ok((100, 100)));
        for failure in [pages(None, 0), pages(Some(1), 99)].map(Result::unwrap_err) {
            assert!(failure.contains("--kv-cache-size") && failure.contains("no room"));
        }
    }
}
