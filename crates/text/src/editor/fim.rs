//! Fill-in-the-middle formats, and which of them a tokenizer has.

use wingbeat_model::Card;

use super::repository::Repository;
use crate::Tokenizer;

struct Format {
    family: &'static str,
    /// Tells this family from a later one that has the same markers.
    is_family: fn(&Card, &Tokenizer) -> bool,
    /// Many models inherit markers with their tokenizer, and never saw them in training.
    training: fn(&Card) -> Training,
    suffix_first: bool,
    prefix: &'static str,
    suffix: &'static str,
    /// With none, the middle simply carries on from the prefix.
    middle: Option<&'static str>,
    /// What may end a middle, besides the format's other markers and the model's end tokens.
    ends: &'static [&'static str],
    repository: Option<Repository<&'static str>>,
}

/// Whether a model was trained on the markers that it has.
#[derive(Clone, Copy, PartialEq)]
pub enum Training {
    Known,
    Unknown,
    /// This names the family's models that were trained on them, for a warning.
    Unlikely(&'static str),
}

const STARCODER: Format = Format {
    family: "StarCoder",
    is_family: |_, _| true,
    training: |_| Training::Known,
    suffix_first: false,
    prefix: "<fim_prefix>",
    suffix: "<fim_suffix>",
    middle: Some("<fim_middle>"),
    ends: &["<|endoftext|>", "<fim_pad>", "<file_sep>"],
    repository: Some(Repository {
        name: Some(("<repo_name>", "")),
        file: "<file_sep>",
        has_path_in_prefix: true,
    }),
};

static FORMATS: [Format; 7] = [
    Format {
        family: "Qwen2.5-Coder and CodeGemma",
        is_family: |_, _| true,
        training: qwen_training,
        suffix_first: false,
        prefix: "<|fim_prefix|>",
        suffix: "<|fim_suffix|>",
        middle: Some("<|fim_middle|>"),
        ends: &[
            "<|endoftext|>",
            "<|fim_pad|>",
            "<|im_end|>",
            "<|file_separator|>",
            "<eos>",
            "<end_of_turn>",
        ],
        repository: Some(Repository {
            name: Some(("<|repo_name|>", "\n")),
            file: "<|file_sep|>",
            has_path_in_prefix: false,
        }),
    },
    Format {
        family: "Mellum",
        is_family: is_mellum,
        suffix_first: true,
        repository: Some(Repository { name: None, file: "<filename>", has_path_in_prefix: false }),
        ..STARCODER
    },
    STARCODER,
    Format {
        family: "Seed-Coder",
        is_family: |_, _| true,
        training: |_| Training::Known,
        suffix_first: true,
        prefix: "<[fim-prefix]>",
        suffix: "<[fim-suffix]>",
        middle: Some("<[fim-middle]>"),
        ends: &["<[end▁of▁sentence]>"],
        repository: None,
    },
    Format {
        family: "DeepSeek-Coder",
        is_family: |_, _| true,
        training: |_| Training::Known,
        suffix_first: false,
        prefix: "<｜fim▁begin｜>",
        suffix: "<｜fim▁hole｜>",
        middle: Some("<｜fim▁end｜>"),
        ends: &["<｜end▁of▁sentence｜>", "<|EOT|>"],
        repository: None,
    },
    Format {
        family: "CodeLlama",
        is_family: |_, _| true,
        training: |_| Training::Known,
        suffix_first: false,
        prefix: "▁<PRE>",
        suffix: "▁<SUF>",
        middle: Some("▁<MID>"),
        ends: &["▁<EOT>"],
        repository: None,
    },
    Format {
        family: "Codestral",
        is_family: |_, _| true,
        training: codestral_training,
        suffix_first: true,
        prefix: "[PREFIX]",
        suffix: "[SUFFIX]",
        middle: None,
        ends: &["[MIDDLE]"],
        repository: None,
    },
];

/// Markers of no known family, which a GGUF names by their ids. They go in llama.cpp's order.
static DECLARED: Format = Format {
    family: "the GGUF's own",
    is_family: |_, _| true,
    training: |_| Training::Known,
    suffix_first: false,
    prefix: "",
    suffix: "",
    middle: None,
    ends: &[],
    repository: None,
};

/// Mellum2 has an architecture of its own, and the first Mellum is a Llama. So are the small
/// Granite Code models, which have these markers in StarCoder's order, but they alone have biases.
fn is_mellum(card: &Card, tokenizer: &Tokenizer) -> bool {
    match &*card.model_type {
        "mellum" => true,
        "llama" => !card.has_mlp_bias && tokenizer.id("<filename>").is_some(),
        _ => false,
    }
}

/// A Qwen Coder has the config and tokenizer of any other Qwen, so only its name can show it.
fn qwen_training(card: &Card) -> Training {
    // The last three are next-edit models that were made of a Coder.
    let names = ["coder", "codegemma", "sweep", "zeta", "instinct"];
    match &*card.model_type {
        _ if names.iter().any(|name| card.is_named(name)) => Training::Known,
        // Of the Gemmas, only CodeGemma has the markers.
        "gemma" => Training::Known,
        kind if kind.starts_with("qwen") && !kind.starts_with("qwen3_5") => {
            Training::Unlikely("Qwen2.5-Coder or Qwen3-Coder")
        }
        _ => Training::Unknown,
    }
}

/// Every model with Mistral's later Tekken tokenizer has the markers. Codestral's is much smaller.
fn codestral_training(card: &Card) -> Training {
    const CODESTRAL_VOCABULARY: usize = 32_768;
    match card.is_named("codestral") || card.vocab_size == CODESTRAL_VOCABULARY {
        true => Training::Known,
        false => Training::Unlikely("Codestral"),
    }
}

impl Format {
    fn names(&self) -> impl Iterator<Item = &'static str> {
        let own = [self.prefix, self.suffix].into_iter().chain(self.middle);
        own.chain(self.repository_markers()).chain(self.ends.iter().copied())
    }

    fn repository_markers(&self) -> impl Iterator<Item = &'static str> {
        self.repository.into_iter().flat_map(Repository::markers)
    }

    /// CodeLlama's markers begin with SentencePiece's sign for a space. Clients write them as
    /// `<PRE> P <SUF>S <MID>`, which the tokenizer alone does not recognise.
    fn is_spaced(&self) -> bool {
        self.prefix.starts_with('▁')
    }

    /// Clients do not agree on which of prefix and suffix comes first, so either may.
    fn read<'a>(&self, text: &'a str) -> Option<Written<'a>> {
        if self.is_spaced() {
            let (preamble, rest) = text.split_once("<PRE>")?;
            let (prefix, rest) = rest.split_once(" <SUF>")?;
            let (suffix, middle) = rest.split_once(" <MID>")?;
            let prefix = prefix.strip_prefix(' ').unwrap_or(prefix);
            return Some(Written {
                preamble: preamble.trim_end_matches(' '),
                prefix,
                suffix,
                middle,
            });
        }
        let (text, middle) =
            self.middle.map_or(Some((text, "")), |marker| text.rsplit_once(marker))?;
        let (head, tail) = text.split_once(self.prefix)?;
        match (head.split_once(self.suffix), self.middle) {
            (Some((preamble, suffix)), _) => {
                Some(Written { preamble, prefix: tail, suffix, middle })
            }
            (None, Some(_)) => {
                let (prefix, suffix) = tail.split_once(self.suffix)?;
                Some(Written { preamble: head, prefix, suffix, middle })
            }
            (None, None) => None,
        }
    }
}

/// The parts of a prompt that a client has laid out.
pub struct Written<'a> {
    /// What comes before the markers.
    pub preamble: &'a str,
    pub prefix: &'a str,
    pub suffix: &'a str,
    /// The text after the middle marker.
    pub middle: &'a str,
}

/// Reads a prompt that a client has laid out for another model, and gives that model's markers of
/// files. Nothing but files may stand outside the markers, or a file that mentions them could pass
/// for such a prompt.
pub fn read_foreign(text: &str) -> Option<(Written<'_>, Option<Repository<&'static str>>)> {
    FORMATS.iter().find_map(|format| {
        let written = format.read(text)?;
        let mut headings = format.repository_markers();
        let starts = written.preamble.is_empty() || headings.any(|marker| text.starts_with(marker));
        (starts && written.middle.is_empty()).then_some((written, format.repository))
    })
}

/// Whether `text` is laid out for filling in the middle, in any family's format.
pub fn has_middle_markers(text: &str) -> bool {
    FORMATS.iter().any(|format| format.read(text).is_some())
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
    pub repository: Option<Repository<u32>>,
}

impl Fim {
    /// The most markers that [`Self::arrange`] adds.
    pub const MARKERS: usize = 3;

    pub fn find(tokenizer: &Tokenizer, card: &Card) -> Option<Self> {
        // A tokenizer that is shared within a family may have markers for which a model has no row.
        let id = |name| tokenizer.id(name).filter(|&id| (id as usize) < card.vocab_size);
        let known = FORMATS.iter().filter(|format| (format.is_family)(card, tokenizer)).find_map(
            |format| {
                Some(Self {
                    format,
                    prefix: id(format.prefix)?,
                    suffix: id(format.suffix)?,
                    middle: match format.middle {
                        Some(name) => Some(id(name)?),
                        None => None,
                    },
                    ends: format.names().filter_map(id).collect(),
                    repository: format.repository.and_then(|markers| markers.with_ids(id)),
                })
            },
        );
        known.or(card.fim_tokens.map(|ids @ [prefix, suffix, middle]| Self {
            format: &DECLARED,
            prefix,
            suffix,
            middle: Some(middle),
            ends: ids.into(),
            repository: None,
        }))
    }

    pub fn has_middle_marker(&self) -> bool {
        self.middle.is_some()
    }

    pub fn is_suffix_first(&self) -> bool {
        self.format.suffix_first
    }

    /// A prompt whose next token carries on from `middle`.
    pub fn arrange(&self, prefix: &[u32], suffix: &[u32], middle: &[u32]) -> Vec<u32> {
        let mut parts = [[&[self.prefix], prefix], [&[self.suffix], suffix]];
        if self.format.suffix_first {
            parts.reverse();
        }
        [parts.as_flattened(), &[self.middle.as_slice(), middle]].concat().concat()
    }

    pub fn read<'a>(&self, text: &'a str) -> Option<Written<'a>> {
        // Declared markers have no text to look for.
        if self.format.prefix.is_empty() { None } else { self.format.read(text) }
    }

    pub fn is_spaced(&self) -> bool {
        self.format.is_spaced()
    }

    pub fn training(&self, card: &Card) -> Training {
        (self.format.training)(card)
    }

    pub fn family(&self) -> &'static str {
        self.format.family
    }
}
