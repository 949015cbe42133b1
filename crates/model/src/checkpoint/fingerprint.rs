//! Fingerprints a tokenizer by its mapping from ids to tokens, regardless of file format.

use std::collections::BTreeMap;
use std::hash::Hasher;

use fnv::FnvHasher;
use serde_json::Value;

/// Hashes every id and its token in a `tokenizer.json`. Proxies and backends of different releases
/// compare the results, so the hash must never change.
pub fn hash(tokenizer: &Value) -> Option<u64> {
    let mut tokens: BTreeMap<u64, &str> = match &tokenizer["model"]["vocab"] {
        Value::Object(ids) => {
            ids.iter().map(|(token, id)| Some((id.as_u64()?, &**token))).collect::<Option<_>>()?
        }
        // A Unigram model lists each token with its score, in the order of the ids.
        Value::Array(scored) => (0..)
            .zip(scored)
            .map(|(id, pair)| Some((id, pair[0].as_str()?)))
            .collect::<Option<_>>()?,
        _ => return None,
    };
    for added in tokenizer["added_tokens"].as_array().into_iter().flatten() {
        tokens.insert(added["id"].as_u64()?, added["content"].as_str()?);
    }
    let mut hasher = FnvHasher::default();
    for (id, token) in tokens {
        hasher.write(&id.to_le_bytes());
        hasher.write(token.as_bytes());
    }
    Some(hasher.finish())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_meaning_of_the_ids_counts() {
        let of = |vocab: Value, added: Value| {
            hash(&json!({"model": {"vocab": vocab}, "added_tokens": added})).unwrap()
        };
        let plain = of(json!({"a": 0, "b": 1}), json!([]));
        assert_eq!(plain, 0xde09_6b9b_6efc_fadd, "other releases compute this number");
        assert_eq!(of(json!({"b": 1, "a": 0}), json!(null)), plain);
        assert_eq!(of(json!([["a", -1.0], ["b", -2.0]]), json!([])), plain);
        assert_eq!(of(json!({"a": 0}), json!([{"id": 1, "content": "b"}])), plain);
        assert_ne!(of(json!({"a": 1, "b": 0}), json!([])), plain);
        assert_ne!(of(json!({"a": 0, "b": 1}), json!([{"id": 2, "content": "c"}])), plain);
    }
}
