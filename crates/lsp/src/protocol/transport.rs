//! Reads the editor's messages from standard input, and writes ours to standard output.

use std::io::{self, BufRead, ErrorKind, Read};

use lsp_server::{ErrorCode, Message, Notification, Request, RequestId, Response};
use serde_json::Value;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

/// The channel closes when the input does, which is also how a killed editor is noticed.
pub fn read_messages() -> UnboundedReceiver<io::Result<Message>> {
    let (sender, receiver) = unbounded_channel();
    std::thread::spawn(move || {
        let mut input = ValidUnicode(io::stdin().lock());
        while let Some(message) = Message::read(&mut input).transpose() {
            // The library's own error would quote the message, and so the user's code.
            let message = message.map_err(|error| match error.kind() {
                ErrorKind::InvalidData => io::Error::other("the input is not an LSP message"),
                _ => error,
            });
            let has_failed = message.is_err();
            if sender.send(message).is_err() || has_failed {
                return;
            }
        }
    });
    receiver
}

pub fn respond(id: RequestId, result: Value) {
    send(Response::new_ok(id, result).into());
}

pub fn fail(id: RequestId, code: ErrorCode, message: impl Into<String>) {
    send(Response::new_err(id, code as i32, message.into()).into());
}

pub fn notify(method: &str, params: Value) {
    send(Notification { method: method.into(), params }.into());
}

pub fn request(id: &str, method: &str, params: Value) {
    send(Request { id: id.to_owned().into(), method: method.into(), params }.into());
}

fn send(message: Message) {
    // A write fails only if the editor has gone, and then the closed input ends the session.
    message.write(&mut io::stdout().lock()).ok();
}

/// Editors pass on whatever a buffer holds: Neovim sends bytes that are not UTF-8, and VS Code
/// sends halves of surrogate pairs. The JSON parser would refuse the whole message, so this puts a
/// character of the same length in the place of each, which keeps every position right.
struct ValidUnicode<Input>(Input);

impl<Input: Read> Read for ValidUnicode<Input> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }

    /// `Message::read` reads a whole body with one call of this.
    fn read_exact(&mut self, body: &mut [u8]) -> io::Result<()> {
        self.0.read_exact(body)?;
        replace_invalid_bytes(body);
        replace_lone_surrogates(body);
        Ok(())
    }
}

impl<Input: BufRead> BufRead for ValidUnicode<Input> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.0.fill_buf()
    }

    fn consume(&mut self, count: usize) {
        self.0.consume(count);
    }
}

fn replace_invalid_bytes(mut bytes: &mut [u8]) {
    while let Err(error) = str::from_utf8(bytes) {
        bytes = &mut bytes[error.valid_up_to()..];
        bytes[0] = b'?';
    }
}

fn replace_lone_surrogates(json: &mut [u8]) {
    const ESCAPE_BYTES: usize = r"\u0000".len();
    let escaped_unit = |json: &[u8], at: usize| {
        let digits = json.get(at..at + ESCAPE_BYTES)?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut at = 0;
    while let Some(distance) = json.get(at..).and_then(|rest| memchr::memchr(b'\\', rest)) {
        at += distance;
        match (escaped_unit(json, at), escaped_unit(json, at + ESCAPE_BYTES)) {
            (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => at += 2 * ESCAPE_BYTES,
            (Some(0xd800..=0xdfff), _) => json[at..at + ESCAPE_BYTES].copy_from_slice(br"\ufffd"),
            _ => at += 2,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn broken_unicode_is_replaced_and_the_rest_is_kept() {
        for (sent, expected) in [
            (&b"a\xe9b\xf0\x9f"[..], "a?b??"),
            (br"\ud83d \ude00\ud83d", "\u{fffd} \u{fffd}\u{fffd}"),
            (br"\ud83d\ud83d\ude00", "\u{fffd}😀"),
            (br"\\ud83d\n\u00e9", "\\ud83d\né"),
        ] {
            let body = [br#"{"method":"m","params":""#, sent, br#""}"#].concat();
            let framed = [format!("Content-Length: {}\r\n\r\n", body.len()).into_bytes(), body];
            match Message::read(&mut ValidUnicode(&framed.concat()[..])) {
                Ok(Some(Message::Notification(message))) => assert_eq!(message.params, expected),
                other => panic!("{other:?}"),
            }
        }
    }
}
