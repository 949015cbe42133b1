//! Receives a request's body and parses it, in bounded time and memory.

use std::time::Duration;

use axum::body::BodyDataStream;
use axum::extract::Request;
use axum::http::header::CONTENT_ENCODING;
use axum::http::{HeaderMap, StatusCode};
use futures_util::StreamExt;
use serde_json::{Map, Value};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;
use wingbeat_core::Budget;

use super::lanes::QUICK_PARSE_BYTES;
use crate::api::error::{ApiError, Result};
use crate::completion::limits;

/// A body is charged to the `pending_bytes` budget in units of this size. The first unit is free.
const UNIT_BYTES: usize = 128 << 10;
/// How long the rest of a rejected body is read and discarded. Most clients do not read the
/// response until they have sent the whole body.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(1);

pub struct BodyReceiver {
    pending_bytes: Budget,
}

pub struct Received {
    pub bytes: Vec<u8>,
    /// The share of `pending_bytes` that this body holds, until it has been tokenised.
    pub share: Vec<OwnedSemaphorePermit>,
}

impl Default for BodyReceiver {
    fn default() -> Self {
        Self { pending_bytes: Budget::new(limits::PENDING_BODY_BYTES) }
    }
}

impl BodyReceiver {
    pub async fn receive(&self, request: Request, time_limit: Duration) -> Result<Received> {
        let (head, body) = request.into_parts();
        let mut chunks = body.into_data_stream();
        let received =
            timeout(time_limit, self.collect(&head.headers, &mut chunks)).await.map_err(|_| {
                let problem = format!("the body did not arrive within {} s", time_limit.as_secs());
                ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", problem)
            })?;
        if received.is_err() {
            discard(chunks).await;
        }
        received
    }

    async fn collect(&self, headers: &HeaderMap, chunks: &mut BodyDataStream) -> Result<Received> {
        check_encoding(headers)?;
        let mut body = Received { bytes: Vec::new(), share: Vec::new() };
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|_| malformed("the body was cut short".into()))?;
            let size = body.bytes.len() + chunk.len();
            if size > limits::BODY_BYTES {
                let problem = format!("the body exceeds the limit of {} bytes", limits::BODY_BYTES);
                return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", problem));
            }
            while size > (body.share.len() + 1) * UNIT_BYTES {
                let may_be_editors = size <= QUICK_PARSE_BYTES;
                body.share.push(self.pending_bytes.take(UNIT_BYTES, may_be_editors)?);
            }
            body.bytes.extend_from_slice(&chunk);
        }
        Ok(body)
    }
}

/// Some clients put a character set in this header, so only known compression formats are rejected.
fn check_encoding(headers: &HeaderMap) -> Result<()> {
    let lists = || headers.get_all(CONTENT_ENCODING).into_iter().flat_map(|value| value.to_str());
    let is_named = |name: &&str| {
        lists().flat_map(|list| list.split(',')).any(|each| each.trim().eq_ignore_ascii_case(name))
    };
    let Some(name) =
        ["gzip", "x-gzip", "deflate", "br", "zstd", "compress"].into_iter().find(is_named)
    else {
        return Ok(());
    };
    let problem = format!("the body's Content-Encoding is {name}; send it uncompressed");
    Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "unsupported_encoding", problem))
}

pub async fn discard(mut chunks: BodyDataStream) {
    let _ =
        timeout(DISCARD_TIMEOUT, async { while let Some(Ok(_)) = chunks.next().await {} }).await;
}

pub fn parse(mut bytes: Vec<u8>) -> Result<Map<String, Value>> {
    replace_lone_surrogates(&mut bytes);
    let text = str::from_utf8(&bytes)
        .map_err(|error| malformed(format!("the body is not UTF-8: {error}")))?;
    check_json_limits(&bytes)?;
    match serde_json::from_str(text.trim_start_matches('\u{feff}')) {
        Ok(Value::Object(fields)) => Ok(fields),
        Ok(_) => Err(malformed("the body must be a JSON object".into())),
        Err(error) => Err(malformed(format!("the body is not valid JSON: {error}"))),
    }
}

/// JavaScript editors cut text by UTF-16 index, so half of an emoji may be left at either end.
/// It becomes the replacement character.
fn replace_lone_surrogates(json: &mut [u8]) {
    let unit = |rest: &[u8]| {
        let digits = rest.strip_prefix(b"\\u")?.get(..4)?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut at = 0;
    while let Some(plain) = json.iter().skip(at).position(|&byte| byte == b'\\') {
        at += plain;
        at += match unit(&json[at..]) {
            Some(0xd800..0xdc00) if matches!(unit(&json[at + 6..]), Some(0xdc00..0xe000)) => 12,
            Some(0xd800..0xe000) => {
                json[at..at + 6].copy_from_slice(b"\\ufffd");
                6
            }
            _ => 2,
        };
    }
}

/// Checks the nesting depth and the number of values before parsing allocates memory for them.
fn check_json_limits(json: &[u8]) -> Result<()> {
    let (mut depth, mut values, mut in_string) = (0usize, 0, false);
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match (in_string, byte) {
            (_, b'"') => in_string = !in_string,
            (true, b'\\') => _ = bytes.next(),
            (false, b',') => values += 1,
            (false, b'[' | b'{') => (depth, values) = (depth + 1, values + 1),
            (false, b']' | b'}') => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth > limits::NESTING {
            return Err(malformed(format!(
                "the body's nesting exceeds {} levels",
                limits::NESTING
            )));
        }
    }
    if values > limits::JSON_VALUES {
        let limit = limits::JSON_VALUES;
        return Err(malformed(format!("the body's {values} values exceed the limit of {limit}")));
    }
    Ok(())
}

fn malformed(problem: String) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", problem)
}
