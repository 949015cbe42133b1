//! Parses GGUF file names for the quantisation, and for the part number of a split model.

use anyhow::{Result, bail};

/// This is as good as the unquantised model, and nearly every publisher has it.
const USUAL_QUANTIZATION: &str = "Q8_0";
/// What the names of draft heads for speculative decoding begin with.
const DRAFT_HEADS: [&str; 4] = ["eagle3", "mtp", "dflash", "dspark"];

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

/// Whether the file is a model, and not an auxiliary file: a vision projector, a draft head or an
/// importance matrix.
fn is_model(name: &str) -> bool {
    let name = name.to_lowercase();
    // These words count only at the start of a name. Later on they describe a complete model.
    let is_draft_head = name.split('/').any(|segment| {
        DRAFT_HEADS.contains(&segment.split(['-', '_', '.']).next().unwrap_or_default())
    });
    let is_matrix = name.contains("imatrix") && !words(&name).any(is_quantization);
    is_gguf(&name) && !(name.contains("mmproj") || is_draft_head || is_matrix)
}

fn words(name: &str) -> impl DoubleEndedIterator<Item = &str> {
    stem(name).0.split(['-', '.', '/'])
}

/// Whether `word` looks like a quantisation name, such as `Q4_K_M`, `IQ3_S`, `BF16` or `MXFP4`.
fn is_quantization(word: &str) -> bool {
    let letters =
        word.find(|character: char| character.is_ascii_digit()).map(|at| word[..at].to_uppercase());
    matches!(letters.as_deref(), Some("Q" | "IQ" | "TQ" | "F" | "BF" | "FP" | "MXFP" | "NVFP"))
}

/// Picks one model among a repository's or a folder's `files`.
pub fn choose<'a>(files: &'a [String], quantization: Option<&str>) -> Result<&'a str> {
    let mut models: Vec<&str> =
        files.iter().map(String::as_str).filter(|name| is_model(name)).collect();
    // If a model exists both as one file and split, use the single file.
    models.sort_unstable_by_key(|name| (stem(name), *name));
    models.dedup_by_key(|name| stem(name).0);
    let label = |name: &str| {
        let label = words(name).rfind(|word| is_quantization(word)).or(words(name).next_back());
        label.unwrap_or_default().to_uppercase()
    };
    let labels = models.iter().map(|name| label(name)).collect::<Vec<_>>().join(", ");

    let wanted = quantization.unwrap_or(USUAL_QUANTIZATION).to_uppercase();
    let is_wanted = |name: &&str| {
        let stem = stem(name).0.to_uppercase();
        let ends_with_it = stem
            .strip_suffix(&wanted)
            .is_some_and(|rest| rest.is_empty() || rest.ends_with(['-', '.', '/', '_']));
        ends_with_it || label(name) == wanted
    };
    // Prefer the shortest name, so that `Q8_0` does not select `UD-Q8_0`.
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

    #[test]
    fn only_a_whole_model_is_chosen() {
        let others = [
            "eagle3-m-Q8_0",
            "mtp-m-Q8_0",
            "MTP/m-Q8_0",
            "dflash-m-Q8_0",
            "dspark_m-Q8_0",
            "imatrix_m",
            "m.imatrix",
        ];
        for model in ["m-MXFP4", "m-MTP-Q4_K_M", "m-imatrix-IQ4_XS", "m-Q4_0-imatrix", "mtpx-F16"] {
            let files =
                Vec::from_iter(others.iter().chain([&model]).map(|it| format!("{it}.gguf")));
            assert_eq!(choose(&files, None).unwrap(), format!("{model}.gguf"));
            assert!(choose(&files, Some("Q8_0")).is_err());
        }
        let versioned = ["m.q8_0.v2.gguf", "m.q4_0.v2.gguf"].map(String::from);
        assert_eq!(choose(&versioned, Some("Q8_0")).unwrap(), versioned[0]);
    }
}
