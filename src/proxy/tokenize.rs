//! llama.cpp's `/tokenize`.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use serde_json::{Value, json};

use super::body::{Received, parse};
use super::error::Result;
use super::fields::Fields;
use super::job::cache_salt;
use super::{Proxy, limits};

pub async fn tokenize(State(proxy): State<Arc<Proxy>>, body: Body) -> Result<Json<Value>> {
    let Received { bytes, share } = proxy.intake.receive(body, proxy.client_timeout).await?;
    let model = proxy.completer.text.clone();
    let work = proxy.lanes.tokenising(bytes.len(), false).run(move || {
        let (mut fields, _share) = (Fields::new(parse(bytes)?, &[]), share);
        if fields.is_set("with_pieces")? {
            return Err(fields.invalid("with_pieces", "is not supported"));
        }
        let content = fields.text("content")?.unwrap_or_default();
        limits::check("content", content.len(), limits::TOKENIZED_BYTES, "bytes")?;
        let (tokenizer, salt) = (&model.tokenizer, cache_salt(&mut fields)?.unwrap_or_default());
        let text = match fields.flag("parse_special")? {
            Some(false) => tokenizer.escape(&content),
            _ => (&content).into(),
        };
        let start = if fields.is_set("add_special")? { tokenizer.start() } else { &[] };
        let tokens = [start, &tokenizer.encode(&text, &salt)?].concat();
        Ok(Json(json!({"tokens": tokens})))
    });
    work.await
}
