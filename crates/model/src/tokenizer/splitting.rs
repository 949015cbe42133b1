//! The pre-tokenizers that split text into words for byte-level BPE, under their GGUF names.

pub struct Splitting {
    names: &'static [&'static str],
    /// These are applied in order, each to the pieces left by the previous one.
    pub patterns: &'static [&'static str],
    /// Whether a word that is in the vocabulary becomes that token, skipping the merges
    /// (`ignore_merges`).
    pub takes_whole_words: bool,
    /// Whether text is first normalised to NFC.
    pub composes: bool,
    pub has_start_token: bool,
}

const GPT2_WORDS: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const DEEPSEEK_IDEOGRAPHS: &str = r"[\x{4e00}-\x{9fa5}\x{800}-\x{4e00}\x{ac00}-\x{d7ff}]+";

const GPT2: Splitting = Splitting {
    names: &["gpt-2", "mellum", "olmo", "mpt"],
    patterns: &[GPT2_WORDS],
    takes_whole_words: false,
    composes: false,
    has_start_token: false,
};

static ALL: [Splitting; 11] = [
    GPT2,
    Splitting {
        names: &["starcoder", "refact", "smollm", "codeshell", "mellum2"],
        patterns: &[r"\p{N}", GPT2_WORDS],
        ..GPT2
    },
    Splitting {
        names: &["qwen2", "deepseek-r1-qwen"],
        patterns: &[
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ],
        composes: true,
        ..GPT2
    },
    Splitting {
        names: &["qwen35"],
        patterns: &[
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ],
        composes: true,
        ..GPT2
    },
    Splitting {
        names: &["gpt-4o"],
        patterns: &[concat!(
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
            r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        )],
        takes_whole_words: true,
        ..GPT2
    },
    Splitting {
        names: &["seed-coder"],
        patterns: &[
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}\r\n]+|\s*[\r\n]+|\s+(?!\S)|\s+",
        ],
        ..GPT2
    },
    Splitting {
        names: &["llama3", "llama-v3", "llama-bpe"],
        patterns: &[
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ],
        takes_whole_words: true,
        has_start_token: true,
        ..GPT2
    },
    Splitting {
        names: &["tekken"],
        patterns: &[concat!(
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
            r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        )],
        takes_whole_words: true,
        has_start_token: true,
        ..GPT2
    },
    Splitting {
        names: &["deepseek-coder"],
        patterns: &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_IDEOGRAPHS, r"\p{N}"],
        ..GPT2
    },
    Splitting {
        names: &["deepseek-llm"],
        patterns: &[
            r"[\r\n]",
            // These are the letters that have a case, less those of a few scripts.
            concat!(
                r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8a}\x{2d00}-\x{2d2d}",
                r"\x{a790}-\x{ab68}\x{10570}-\x{105bc}\x{16e40}-\x{1df2a}]]+",
            ),
            r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+",
            r"\s+$",
            DEEPSEEK_IDEOGRAPHS,
            r"\p{N}+",
        ],
        ..GPT2
    },
    Splitting {
        names: &["deepseek-v3"],
        patterns: &[
            r"\p{N}{1,3}",
            r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ],
        ..GPT2
    },
];

/// Recognises vocabularies whose GGUF does not name a pre-tokenizer. Each entry is the
/// pre-tokenizer's name, the vocabulary's largest padded size, and the id and text of a distinctive
/// token.
const LANDMARKS: [(&str, usize, usize, &str); 12] = [
    ("gpt-2", 51_200, 50_256, "<|endoftext|>"),
    ("olmo", 50_688, 1, "<|padding|>"),
    ("starcoder", 49_280, 1, "<fim_prefix>"),
    ("smollm", 49_280, 3, "<repo_name>"),
    ("qwen2", 152_064, 151_643, "<|endoftext|>"),
    ("qwen35", 248_320, 248_044, "<|endoftext|>"),
    ("gpt-4o", 201_088, 199_999, "<|endoftext|>"),
    ("llama-bpe", 128_512, 128_000, "<|begin_of_text|>"),
    ("tekken", 131_200, 3, "[INST]"),
    ("deepseek-coder", 32_256, 32_013, "<｜begin▁of▁sentence｜>"),
    ("deepseek-llm", 102_400, 100_000, "<｜begin▁of▁sentence｜>"),
    ("deepseek-v3", 129_280, 128_803, "<｜User｜>"),
];

impl Splitting {
    pub fn of_vocabulary(tokens: &[String]) -> Option<&'static Self> {
        let (name, ..) = LANDMARKS.into_iter().find(|&(_, most, id, text)| {
            tokens.len() <= most && tokens.get(id).is_some_and(|token| token == text)
        })?;
        Self::named(name)
    }

    pub fn named(name: &str) -> Option<&'static Self> {
        ALL.iter().find(|splitting| splitting.names.contains(&name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_known_vocabulary_has_a_splitting_and_a_larger_one_is_not_taken_for_it() {
        for (name, most, id, text) in LANDMARKS {
            let mut tokens = vec![String::new(); most];
            tokens[id] = text.into();
            assert!(Splitting::of_vocabulary(&tokens).unwrap().names.contains(&name));
            tokens.push(String::new());
            assert!(Splitting::of_vocabulary(&tokens).is_none());
        }
    }
}
