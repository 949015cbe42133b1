//! What a GGUF's file name says: its quantisation, and its place among the parts of a split model.

use anyhow::{Result, bail};

/// This is as good as the unquantised model, and nearly every publisher has it.
const USUAL_QUANTIZATION: &str = "Q8_0";

pub fn is_gguf(name: &str) -> bool {
    name.to_lowercase().ends_with(".gguf")
}

/// The name without its extension or its part's number, and how many parts there are.
pub fn stem(name: &str) -> (&str, usize) {
    let whole = if is_gguf(name) { &name[..name.len() - ".gguf".len()] } else { name };
    let split = || {
        let (rest, count) = whole.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let is_number =
            |text: &str| text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
        Some((stem, count.parse().ok()?)).filter(|_| is_number(number) && is_number(count))
    };
    split().unwrap_or((whole, 1))
}

/// Every part of the model that `name` is a part of, in order.
pub fn parts(name: &str) -> Vec<String> {
    match stem(name) {
        (stem, count @ 2..) => {
            (1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf")).collect()
        }
        _ => vec![name.into()],
    }
}

/// Picks one model among a repository's or a folder's `files`.
pub fn choose<'a>(files: &'a [String], quantization: Option<&str>) -> Result<&'a str> {
    let is_model = |name: &&String| is_gguf(name) && !name.to_lowercase().contains("mmproj");
    let mut models: Vec<&str> = files.iter().filter(is_model).map(String::as_str).collect();
    // A model that is there both whole and split is taken whole.
    models.sort_unstable_by_key(|name| (stem(name), *name));
    models.dedup_by_key(|name| stem(name).0);
    let label =
        |name: &str| stem(name).0.rsplit(['-', '.', '/']).next().unwrap_or_default().to_uppercase();
    let labels = models.iter().map(|name| label(name)).collect::<Vec<_>>().join(", ");

    let wanted = quantization.unwrap_or(USUAL_QUANTIZATION).to_uppercase();
    let is_wanted = |name: &&str| {
        let stem = stem(name).0.to_uppercase();
        stem.strip_suffix(&wanted)
            .is_some_and(|rest| rest.is_empty() || rest.ends_with(['-', '.', '/', '_']))
    };
    // The shortest name is the plainest: `Q8_0` is not meant to find `UD-Q8_0`.
    match (
        models.iter().copied().filter(is_wanted).min_by_key(|name| stem(name).0.len()),
        &models[..],
    ) {
        (Some(name), [_, _, ..]) if quantization.is_none() => {
            log::info!("taking {name}; add :QUANTIZATION to a hub id for another of {labels}");
            Ok(name)
        }
        (Some(name), _) => Ok(name),
        (None, [only]) if quantization.is_none() => Ok(only),
        (None, []) => bail!("it has no model in GGUF"),
        (None, _) => bail!(
            "it has no GGUF in {wanted}; name a file, or add to a hub id a colon and one of {labels}"
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantization_is_found_however_its_file_is_named() {
        let files = [
            "README.md",
            "mmproj-Q8_0.gguf",
            "m-UD-Q8_0.gguf",
            "m-q8_0.gguf",
            "m.BF16.gguf",
            "Q4_K_M/m-Q4_K_M-00002-of-00002.gguf",
            "Q4_K_M/m-Q4_K_M-00001-of-00002.gguf",
            "m-q8_0-00001-of-00002.gguf",
        ]
        .map(String::from);
        assert_eq!(choose(&files, None).unwrap(), files[3]);
        assert_eq!(choose(&files[4..5], None).unwrap(), files[4]);
        assert_eq!(parts(choose(&files, Some("q4_k_m")).unwrap()), [&*files[6], &*files[5]]);
        let refusal = choose(&files, Some("F16")).unwrap_err().to_string();
        assert!(refusal.contains("Q4_K_M, Q8_0, Q8_0, BF16"), "{refusal}");
    }
}
