//! Fill-in-the-middle formats, and which of them a tokenizer has.

use super::Tokenizer;

struct Format {
    family: &'static str,
    prefix: &'static str,
    suffix: &'static str,
    /// A format with no middle marker puts the suffix first.
    middle: Option<&'static str>,
    /// What may end a middle, besides the markers above and the model's end tokens.
    ends: &'static [&'static str],
    /// The markers before the repository's name and before each file, where the model has both.
    repository: Option<[&'static str; 2]>,
}

static FORMATS: [Format; 5] = [
    Format {
        family: "Qwen2.5-Coder and CodeGemma",
        prefix: "<|fim_prefix|>",
        suffix: "<|fim_suffix|>",
        middle: Some("<|fim_middle|>"),
        ends: &[
            "<|endoftext|>",
            "<|fim_pad|>",
            "<|file_sep|>",
            "<|repo_name|>",
            "<|im_end|>",
            "<|file_separator|>",
            "<eos>",
            "<end_of_turn>",
        ],
        repository: Some(["<|repo_name|>", "<|file_sep|>"]),
    },
    Format {
        family: "StarCoder",
        prefix: "<fim_prefix>",
        suffix: "<fim_suffix>",
        middle: Some("<fim_middle>"),
        ends: &["<|endoftext|>", "<fim_pad>", "<file_sep>"],
        repository: Some(["<repo_name>", "<file_sep>"]),
    },
    Format {
        family: "DeepSeek-Coder",
        prefix: "<｜fim▁begin｜>",
        suffix: "<｜fim▁hole｜>",
        middle: Some("<｜fim▁end｜>"),
        ends: &["<｜end▁of▁sentence｜>", "<|EOT|>"],
        repository: None,
    },
    Format {
        family: "CodeLlama",
        prefix: "▁<PRE>",
        suffix: "▁<SUF>",
        middle: Some("▁<MID>"),
        ends: &["▁<EOT>"],
        repository: None,
    },
    Format {
        family: "Codestral",
        prefix: "[PREFIX]",
        suffix: "[SUFFIX]",
        middle: None,
        ends: &["[MIDDLE]"],
        repository: None,
    },
];

impl Format {
    fn names(&self) -> impl Iterator<Item = &'static str> {
        [self.prefix, self.suffix].into_iter().chain(self.middle).chain(self.ends.iter().copied())
    }
}

/// Every name that some format uses as a marker.
pub fn marker_names() -> impl Iterator<Item = &'static str> {
    FORMATS.iter().flat_map(Format::names)
}

/// A format, in one tokenizer's ids.
pub struct Fim {
    format: &'static Format,
    pub prefix: u32,
    suffix: u32,
    middle: Option<u32>,
    pub ends: Vec<u32>,
    pub repository: Option<[u32; 2]>,
}

impl Fim {
    /// The most markers that [`Self::arrange`] adds.
    pub const MARKERS: usize = 3;

    pub fn find(tokenizer: &Tokenizer) -> Option<Self> {
        let id = |name| tokenizer.id(name);
        FORMATS.iter().find_map(|format| {
            Some(Self {
                format,
                prefix: id(format.prefix)?,
                suffix: id(format.suffix)?,
                middle: match format.middle {
                    Some(name) => Some(id(name)?),
                    None => None,
                },
                ends: format.names().filter_map(id).collect(),
                repository: format.repository.and_then(|[name, file]| Some([id(name)?, id(file)?])),
            })
        })
    }

    pub fn prefix_comes_first(&self) -> bool {
        self.middle.is_some()
    }

    /// A prompt whose next token carries on from `middle`.
    pub fn arrange(&self, prefix: &[u32], suffix: &[u32], middle: &[u32]) -> Vec<u32> {
        match self.middle {
            Some(marker) => {
                [&[self.prefix], prefix, &[self.suffix], suffix, &[marker], middle].concat()
            }
            None => [&[self.suffix], suffix, &[self.prefix], prefix, middle].concat(),
        }
    }

    /// What a text in this format has before its markers, and its prefix, suffix and middle.
    pub fn read<'a>(&self, text: &'a str) -> Option<[&'a str; 4]> {
        let Format { prefix, suffix, middle, .. } = self.format;
        if self.is_spaced() {
            let (preamble, rest) = text.split_once("<PRE>")?;
            let (before, rest) = rest.split_once(" <SUF>")?;
            let (after, begun) = rest.split_once(" <MID>")?;
            let before = before.strip_prefix(' ').unwrap_or(before);
            return Some([preamble.trim_end_matches(' '), before, after, begun]);
        }
        let Some(middle) = middle else {
            let (preamble, rest) = text.split_once(suffix)?;
            let (after, before) = rest.split_once(prefix)?;
            return Some([preamble, before, after, ""]);
        };
        let (preamble, rest) = text.split_once(prefix)?;
        let (before, rest) = rest.split_once(suffix)?;
        let (after, begun) = rest.rsplit_once(middle)?;
        Some([preamble, before, after, begun])
    }

    /// CodeLlama's markers begin with SentencePiece's sign for a space. Clients write them as
    /// `<PRE> P <SUF>S <MID>`, which the tokenizer alone does not recognise.
    pub fn is_spaced(&self) -> bool {
        self.format.prefix.starts_with('▁')
    }

    pub fn family(&self) -> &'static str {
        self.format.family
    }
}
