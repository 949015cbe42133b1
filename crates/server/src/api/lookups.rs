//! The routes that take a body but generate nothing, such as `/tokenize`.

use axum::Json;
use serde_json::{Value, json};
use wingbeat_text::{Chat, Tokenizer};

use super::conversation;
use super::error::Result;
use super::fields::{Fields, list, whole};
use crate::Proxy;
use crate::api::models::Need;
use crate::api::settings::cache_salt;
use crate::completion::completer::Completer;
use crate::completion::limits;

pub struct Lookup<'a> {
    pub proxy: &'a Proxy,
    pub fields: Fields,
    /// Turns the cache salt that the request asks for into one that is private to its client.
    pub private_salt: &'a dyn Fn(Vec<u8>) -> Vec<u8>,
}

impl<'a> Lookup<'a> {
    pub fn model(&self, need: Need) -> Result<&'a Completer> {
        self.proxy.models.choose(self.fields.peek("model").as_str(), need)
    }

    /// How many tokens the prompt for `chat` has.
    pub fn prompt_tokens(&mut self, chat: &Chat) -> Result<usize> {
        let text = &self.model(Need::Chat)?.text;
        let salt = (self.private_salt)(cache_salt(&mut self.fields)?.unwrap_or_default());
        let prompt = text.chat.render(&text.tokenizer, chat)?.text;
        limits::check_prompt(prompt.len(), text.card.context_length)?;
        Ok(text.tokenizer.encode(&prompt, &salt)?.len())
    }
}

pub fn tokenize(lookup: Lookup) -> Result<Json<Value>> {
    let tokenizer = &lookup.model(Need::Any)?.text.tokenizer;
    let Lookup { mut fields, private_salt, .. } = lookup;
    if fields.is_set("with_pieces")? {
        return Err(fields.invalid("with_pieces", "is not supported"));
    }
    let content = fields.text("content")?.unwrap_or_default();
    limits::check("content", content.len(), limits::TOKENIZED_BYTES, "bytes")?;
    let salt = private_salt(cache_salt(&mut fields)?.unwrap_or_default());
    let text = match fields.flag("parse_special")? {
        Some(false) => tokenizer.escape(&content),
        _ => (&content).into(),
    };
    let start = if fields.is_set("add_special")? { tokenizer.start() } else { &[] };
    let tokens = [start, &tokenizer.encode(&text, &salt)?].concat();
    Ok(Json(json!({"tokens": tokens})))
}

pub fn detokenize(mut lookup: Lookup) -> Result<Json<Value>> {
    let text = &lookup.model(Need::Any)?.text;
    let size = text.card.vocab_size;
    let id = |value| whole(value).filter(|&id| (id as usize) < size);
    let expected = format!("a list of token ids below {size}");
    let tokens =
        lookup.fields.read("tokens", &expected, |value| list(value, id))?.unwrap_or_default();
    let bytes = tokens.iter().map(|&id| text.vocabulary().bytes(id).len()).sum();
    limits::check("tokens", bytes, limits::BODY_BYTES, "bytes of text")?;
    Ok(Json(json!({"content": String::from_utf8_lossy(&text.vocabulary().spell(&tokens))})))
}

pub fn apply_template(mut lookup: Lookup) -> Result<Json<Value>> {
    let text = &lookup.model(Need::Chat)?.text;
    let rendered = text.chat.render(&text.tokenizer, &conversation::read(&mut lookup.fields)?)?;
    limits::check("messages", rendered.text.len(), limits::BODY_BYTES, "bytes of text")?;
    Ok(Json(json!({"prompt": Tokenizer::unescape(&rendered.text)})))
}
