use super::*;
use crate::editor::healing::{Healing, heal};

/// Besides every indent, one place in this many is cut.
const SPARSITY: usize = 8;

/// Whether the output may begin with `tokens`.
fn allows(healing: &Healing, tokens: &[u32]) -> bool {
    let (mut tokens, mut state) = (tokens.iter(), 0);
    while (state as usize) < healing.removed.len() {
        let token = tokens.next().copied();
        match healing.opening.iter().find(|edge| (edge.from, Some(edge.token)) == (state, token)) {
            Some(edge) => state = edge.to,
            None => return false,
        }
    }
    true
}

/// Code that is indented in both ways, and text that is not ASCII.
fn real_text() -> String {
    let rust = include_str!("../editor/fim.rs");
    let comments = "// Größe prüfen: 检查大小是否正确 🐦\r\nlet π = 3.14159;  \n\n\n".repeat(3);
    [&SAMPLE[..1500], &SAMPLE[1500..].replace("    ", "\t"), &comments, rust].concat()
}

/// This one splits words as Qwen's and Llama 3's do: `\treturn` and `.size` are each one.
fn trained_with_joined_signs(text: &str) -> Tokenizer {
    let words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let split = json!({"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": false});
    let blank = json!({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes]}, "decoder": bytes});
    let trainer =
        BpeTrainer::builder().initial_alphabet(byte_level_alphabet().into_keys().collect());
    let inner: tokenizers::Tokenizer =
        train(blank, trainer.vocab_size(1500).build(), vec![text]).parse().unwrap();
    let size = inner.get_vocab_size(true);
    Tokenizer::new(inner, Vec::new(), size).unwrap()
}

#[test]
fn a_file_cut_anywhere_can_go_on_with_its_own_tokens() {
    let text = real_text();
    let lines: Vec<&str> = text.split_inclusive('\n').collect();
    let published =
        ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "EleutherAI/pythia-70m"];
    let tokenizers = (published.into_iter().map(|name| Tokenizer::alone(name).unwrap().into()))
        .chain(KINDS.map(|kind| model(kind, &[]).tokenizer))
        .chain([std::sync::Arc::new(trained_with_joined_signs(&text))]);
    for (index, tokenizer) in tokenizers.enumerate() {
        let (mut random, mut broken, mut deep) = (fastrand::Rng::with_seed(index as u64), 0, 0);
        let encode = |text: &str| tokenizer.encode(&tokenizer.escape(text), b"").unwrap();
        for passage in lines.chunks(4).map(<[&str]>::concat) {
            let whole = encode(&passage);
            for (cut, next) in passage.char_indices().skip(1) {
                let ends_indent =
                    passage[..cut].ends_with("\t") || passage[..cut].ends_with("  ") && next != ' ';
                if !(ends_indent || random.usize(..SPARSITY) == 0) {
                    continue;
                }
                let mut prompt = encode(&passage[..cut]);
                let length = prompt.len();
                broken += usize::from(!whole.starts_with(&prompt));
                let healing = heal(&tokenizer, &mut prompt);
                deep += usize::from(length - prompt.len() > 1);
                let is_allowed =
                    whole.strip_prefix(&prompt[..]).is_some_and(|rest| allows(&healing, rest));
                assert!(is_allowed, "tokenizer {index}: {:?}", passage.split_at(cut));
            }
        }
        assert!(broken > 300 && deep > 100, "tokenizer {index}: {broken} {deep}");
    }
}

#[test]
fn spellings_that_the_tokenizer_never_gives_are_not_offered() {
    let tokenizer = Tokenizer::alone("HuggingFaceTB/SmolLM2-135M-Instruct").unwrap();
    let first_tokens = |text| {
        let healing = heal(&tokenizer, &mut tokenizer.encode(text, b"").unwrap());
        let edges = healing.opening.iter().filter(|edge| edge.from == 0);
        edges.map(|edge| tokenizer.decode(&[edge.token])).collect::<Vec<_>>()
    };
    let offered = first_tokens("x = 1; retu");
    assert!(offered.contains(&" return".into()), "{offered:?}");
    assert!(![" ", " r"].iter().any(|&short| offered.contains(&short.into())), "{offered:?}");
    // The first is drafted.
    assert_eq!(first_tokens("if x:\n\t\t")[0], "\n\t");
}

#[test]
fn every_opening_spells_the_removed_bytes_and_can_be_finished() {
    for kind in KINDS {
        let model = model(kind, QWEN);
        let (vocabulary, mut random) = (model.vocabulary(), fastrand::Rng::with_seed(5));
        let parts = ["retu", "se", "lf", " ", "    ", "\n", "(", "é", "🐦", "boo", END, "<"];
        for _ in 0..300 {
            let original = model.written_prompt(&random_text(&mut random, &parts, 6), b"").unwrap();
            let mut prompt = original.clone();
            let Healing { removed, spelling_tokens, opening } = heal(&model.tokenizer, &mut prompt);
            let removed_bytes = removed.len();
            assert_eq!(removed, vocabulary.spell(&original[prompt.len()..]));
            assert_eq!(opening.is_empty(), removed.is_empty());
            assert!(spelling_tokens <= removed_bytes);
            let typed = &original[prompt.len()..];
            let ends_in_blank = removed.ends_with(b" ");
            assert!(
                ends_in_blank || opening.iter().map(|edge| &edge.token).take(typed.len()).eq(typed)
            );
            for edge in &opening {
                let (from, to) = (edge.from as usize, edge.to as usize);
                assert!(vocabulary.bytes(edge.token).starts_with(&removed[from..to]) && from < to);
                assert!(!vocabulary.is_marker(edge.token));
                assert!(to == removed_bytes || opening.iter().any(|next| next.from == edge.to));
            }
        }
    }
}
