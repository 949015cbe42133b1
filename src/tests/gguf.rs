//! GGUF files' tokenizers, and their refusals. `accuracy` has their weights.

use std::fs;

use wingbeat_model::{Checkpoint, TokenizerJson, read_json};
use wingbeat_testing::{Copied, assert_fails, load, locate, oracle};
use wingbeat_text::{Chat, Message, TextFiles, TextModel};

use super::refusals::replace;

const FILE: &str = "tiny.gguf";

fn copy(name: &str) -> Copied {
    Copied::of(&oracle("gguf-files").join(format!("gguf-{name}")))
}

fn text_model(checkpoint: &Checkpoint, tokenizer: Option<&str>) -> anyhow::Result<TextModel> {
    TextFiles::find(checkpoint, tokenizer)?.read()
}

/// Overwrites the bytes that lie `skipped` after the first `mark`.
fn after(
    mark: &'static str,
    skipped: usize,
    new: &[u8],
) -> impl FnOnce(Vec<u8>) -> Vec<u8> + use<> {
    let new = new.to_vec();
    move |mut bytes| {
        let start = bytes.windows(mark.len()).position(|window| window == mark.as_bytes()).unwrap();
        bytes[start + mark.len() + skipped..][..new.len()].copy_from_slice(&new);
        bytes
    }
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn a_tokenizer_with_no_json_file_gives_the_ids_of_its_own_library() {
    let folder = oracle("gguf-files").join("tokenizers");
    let roomy =
        Copied::of_family("qwen2").set("config.json", serde_json::json!({"vocab_size": 600}));
    let checkpoint = locate(roomy.folder()).unwrap();
    for name in ["gpt-2", "qwen2", "sentencepiece"] {
        let cases: Vec<(String, Vec<u32>)> =
            read_json(&folder.join(format!("{name}.json"))).unwrap();
        for form in [format!("{name}.gguf"), name.into()] {
            let model = text_model(&checkpoint, folder.join(&form).to_str()).unwrap();
            for (text, ids) in &cases {
                assert_eq!(&model.written_prompt(text, b"").unwrap(), ids, "{form}: {text:?}");
            }
            assert_eq!(model.tokenizer.decode(&cases[0].1), cases[0].0, "{form}");
        }
    }
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn a_gguf_needs_no_other_file_and_reads_none() {
    let copy = copy("llama").write("tokenizer.json", "{").write("generation_config.json", "{");
    let model = text_model(&locate(&copy.path(FILE)).unwrap(), None).unwrap();
    let original = locate(&oracle("tiny-llama")).unwrap();
    let expected = text_model(&original, None).unwrap();
    assert_eq!(
        (&*model.card.name, &model.card.end_tokens[..], model.card.context_length),
        ("tiny", &[0, 2][..], 512)
    );
    assert!(model.card.is_named("gpt-2"));
    assert_eq!(model.fim_family(), expected.fim_family());
    let chat = Chat::of([Message::new("user", "Hi <|im_end|>")]);
    let prompt = |model: &TextModel| model.chat.prompt(&model.tokenizer, &chat, b"").unwrap();
    assert_eq!(prompt(&model), prompt(&expected));
    assert_eq!(
        locate(copy.folder()).unwrap().tokenizer_fingerprint(),
        original.tokenizer_fingerprint()
    );
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn markers_of_no_known_family_are_found_by_their_ids() {
    let copy = copy("llama");
    let known = text_model(&locate(copy.folder()).unwrap(), None).unwrap();
    let renamed = after("<|fim_pre", 0, b"TOP")(fs::read(copy.path(FILE)).unwrap());
    fs::write(copy.path(FILE), renamed).unwrap();
    let declared = text_model(&locate(copy.folder()).unwrap(), None).unwrap();
    assert_eq!(declared.fim_family(), Some("the GGUF's own"));
    assert_eq!(declared.card.fim_tokens, Some([3, 5, 4]));
    let prompt = known.written_prompt("<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>", b"").unwrap();
    assert!(declared.asks_for_middle(&prompt));
    assert_eq!(
        declared.written_prompt("a = 1", b"").unwrap(),
        known.written_prompt("a = 1", b"").unwrap()
    );
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn a_file_that_does_not_name_its_splitting_is_read_if_its_vocabulary_is_known() {
    let unnamed = || copy("gpt2").edit(FILE, after("tokenizer.ggml.pr", 0, b"X"));
    let tokenizer = |copy: &Copied| locate(&copy.path(FILE)).unwrap().tokenizer();
    assert_fails(tokenizer(&unnamed()), &["tokenizer.ggml.pre is absent", "--tokenizer"]);
    // With this second token it is a StarCoder, which takes each digit by itself.
    let known = unnamed().edit(FILE, replace(b"<|im_start|>", b"<fim_prefix>"));
    let Some(TokenizerJson::Built(json)) = tokenizer(&known).unwrap() else {
        panic!("no tokenizer")
    };
    assert_eq!(json["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"], r"\p{N}");
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn any_part_names_a_split_model_and_none_may_be_missing() {
    let [first, second] = [1, 2].map(|part| format!("tiny-0000{part}-of-00002.gguf"));
    let copy = copy("qwen2");
    load(&copy.path(&second)).unwrap();
    fs::copy(copy.path(&first), copy.path("renamed.gguf")).unwrap();
    assert_fails(load(&copy.path("renamed.gguf")), &["split.count is 2", "beside the others"]);
    let copy = copy.remove(&second);
    assert_fails(load(&copy.path(&first)), &[&second]);
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn a_file_that_cannot_be_served_is_refused_with_the_cause() {
    let (huge, tensor) = (u64::MAX.to_le_bytes(), "token_embd.weight");
    let with = |mark, skipped, new: &[u8]| copy("gpt2").edit(FILE, after(mark, skipped, new));
    let cases: [(Copied, &[&str]); 14] = [
        (copy("gpt2").write(FILE, "<!DOCTYPE html>"), &["not a GGUF"]),
        (
            copy("gpt2").write(FILE, "version https://git-lfs.github.com/spec/v1\n"),
            &["git lfs pull"],
        ),
        (with(tensor, 12, &1000_u64.to_le_bytes()), &["more bytes than the file has"]),
        (with("GGUF", 0, &[0, 0, 0, 3]), &["little-endian"]),
        (with("GGUF", 4, &huge), &["claims", "tensors"]),
        (with("GGUF", 12, &huge), &["claims", "keys"]),
        (with("GGUF", 20, &huge), &["claims", "bytes of text"]),
        (with("tokenizer.ggml.tokens", 8, &huge), &["tokenizer.ggml.tokens", "claims"]),
        (with(tensor, 4, &huge), &[tensor, "shape"]),
        (with(tensor, 20, &[16]), &[tensor, "IQ2_XXS", "Q2_K"]),
        (with(tensor, 20, &[12]), &[tensor, "whole blocks"]),
        (with(tensor, 24, &huge), &[tensor, "cut short"]),
        (with("general.architecture", 12, b"clip"), &["vision projector"]),
        (with("general.architecture", 12, b"rwkv"), &["rwkv", "qwen3moe"]),
    ];
    for (copy, phrases) in cases {
        assert_fails(load(&copy.path(FILE)), phrases);
    }
    let older = Copied::of(&oracle("gguf-files").join("tokenizers/gpt-2"));
    let older = older.write("merges.txt", "<|fim_prefix|> <|fim_prefix|>");
    assert_fails(locate(older.folder()).unwrap().tokenizer(), &["makes no token"]);
    let unknown = copy("gpt2").edit(FILE, replace(b"gpt-2", b"gpt-9"));
    assert_fails(
        text_model(&locate(&unknown.path(FILE)).unwrap(), None),
        &["gpt-9", "--tokenizer"],
    );
    fs::copy(oracle("tiny-llama").join("tokenizer.json"), unknown.path("tokenizer.json")).unwrap();
    text_model(&locate(unknown.folder()).unwrap(), unknown.folder().to_str()).unwrap();
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn no_cut_or_damaged_header_makes_a_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    for name in ["llama", "gptneox", "deepseek2-v3"] {
        let copy = copy(name);
        let whole = fs::read(copy.path(FILE)).unwrap();
        let find =
            |mark: &[u8]| whole.windows(mark.len()).position(|window| window == mark).unwrap();
        // Most of a header is its vocabulary, and the numbers lie before it and after it.
        let (vocabulary, table) =
            (find(b"tokenizer.ggml.tokens"), find(b"tokenizer.chat_template"));
        let mut refused = 0;
        for _ in 0..150 {
            let mut bytes = whole.clone();
            let at = if random.bool() {
                random.usize(..vocabulary + 40)
            } else {
                random.usize(table..table + 2500)
            };
            let is_cut = random.u8(..8) == 0;
            bytes[at] = [0, 1, 2, 255, random.u8(..)][random.usize(..5)];
            bytes.truncate(if is_cut { random.usize(..bytes.len() - 32) } else { bytes.len() });
            fs::write(copy.path(FILE), bytes).unwrap();
            let model = load(&copy.path(FILE));
            assert!(!is_cut || model.is_err());
            refused += usize::from(model.is_err());
        }
        assert!((50..150).contains(&refused), "{name}: {refused}");
    }
}
