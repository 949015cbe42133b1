//! Small tokenizers of the two kinds that code models use, trained when the tests run.

mod block;
mod conversations;
mod editor;
mod grammars;
mod healing;
mod languages;
mod output;
mod replies;
mod steadiness;
mod suggestion;
mod tokenizer;

use std::sync::LazyLock;

use serde_json::{Value, json};
use tokenizers::AddedToken;
use tokenizers::models::TrainerWrapper;
use tokenizers::models::bpe::BpeTrainer;
use wingbeat_model::Card;

use crate::tokenizer::vocabulary::byte_level_alphabet;
use crate::{ChatTemplate, TextModel, Tokenizer};

pub const SAMPLE: &str = include_str!("../../../../tests/oracle/sample.txt");
pub const END: &str = "</s>";
pub const QWEN: &[&str] =
    &["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// GPT-2's, with no start token.
    ByteLevel,
    /// Llama 2's: a start token, a space before the text, and a token for each byte.
    SentencePiece,
}

pub const KINDS: [Kind; 2] = [Kind::ByteLevel, Kind::SentencePiece];

static BYTE_LEVEL: LazyLock<String> = LazyLock::new(|| {
    let steps = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    let trainer =
        BpeTrainer::builder().initial_alphabet(byte_level_alphabet().into_keys().collect());
    let blank = json!({"pre_tokenizer": steps, "decoder": steps});
    train(blank, trainer.vocab_size(900).build(), vec![SAMPLE])
});

static SENTENCE_PIECE: LazyLock<String> = LazyLock::new(|| {
    let blank = json!({"normalizer": {"type": "Sequence", "normalizers": [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]}});
    let bytes = (0..=255).map(|byte| AddedToken::from(format!("<0x{byte:02X}>"), true));
    let trainer = BpeTrainer::builder().special_tokens(bytes.collect()).vocab_size(900).build();
    let words = SAMPLE.split_whitespace().chain(["   "; 100]);
    train(blank, trainer, words.collect())
});

fn train(mut blank: Value, trainer: BpeTrainer, texts: Vec<&str>) -> String {
    blank["model"] = json!({"type": "BPE", "vocab": {}, "merges": [], "byte_fallback": true});
    let mut tokenizer: tokenizers::Tokenizer = blank.to_string().parse().unwrap();
    let mut trainer = TrainerWrapper::from(trainer);
    if let TrainerWrapper::BpeTrainer(trainer) = &mut trainer {
        trainer.show_progress = false;
    }
    tokenizer.train(&mut trainer, texts.into_iter()).unwrap();
    let mut trained = serde_json::to_value(&tokenizer).unwrap();
    trained["added_tokens"] = json!([]);
    trained.to_string()
}

/// As in Qwen's tokenizer, `markers` are not flagged as special.
pub fn library_tokenizer(kind: Kind, markers: &[&str]) -> tokenizers::Tokenizer {
    let json = if kind == Kind::ByteLevel { &BYTE_LEVEL } else { &SENTENCE_PIECE };
    let mut tokenizer: tokenizers::Tokenizer = json.parse().unwrap();
    let special = ["<s>", END].map(|name| AddedToken::from(name, true));
    let plain = markers.iter().map(|&name| AddedToken::from(name, false).normalized(false));
    tokenizer.add_tokens(special.into_iter().chain(plain)).unwrap();
    tokenizer
}

pub fn model(kind: Kind, markers: &[&str]) -> TextModel {
    let inner = library_tokenizer(kind, markers);
    let card = Card {
        vocab_size: inner.get_vocab_size(true),
        context_length: 4096,
        start_token: inner.token_to_id("<s>"),
        end_tokens: inner.token_to_id(END).into_iter().collect(),
        ..Card::default()
    };
    let start = card.start_token.filter(|_| kind == Kind::SentencePiece).into_iter().collect();
    let tokenizer = Tokenizer::new(inner, start, card.vocab_size).unwrap();
    let template =
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}";
    TextModel::new(
        card,
        tokenizer,
        ChatTemplate::new(Some(template.into()), &json!({"eos_token": END})),
    )
}

/// The tokens' text, with each marker in «».
fn show(model: &TextModel, tokens: &[u32]) -> String {
    let vocabulary = model.vocabulary();
    let spell = |&token: &u32| match vocabulary.is_marker(token) {
        true => ["«".as_bytes(), vocabulary.bytes(token).trim_ascii(), "»".as_bytes()].concat(),
        false => vocabulary.bytes(token).to_vec(),
    };
    String::from_utf8_lossy(&tokens.iter().flat_map(spell).collect::<Vec<_>>()).into()
}

/// Up to `most` of `parts`, joined.
pub fn random_text(random: &mut fastrand::Rng, parts: &[&str], most: usize) -> String {
    (0..random.usize(..=most)).map(|_| parts[random.usize(..parts.len())]).collect()
}
