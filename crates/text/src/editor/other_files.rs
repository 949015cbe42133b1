//! Fits what a plugin quotes from other files into their share of a prompt.

use wingbeat_core::Error;

use super::excerpt::with_lf;
use super::ruler::Ruler;

/// The last texts as paragraphs, in at most `room` tokens.
pub fn as_paragraphs(ruler: Ruler, texts: &[&str], room: usize) -> Result<Vec<u32>, Error> {
    let paragraph = |text: &&str| format!("{}\n\n", with_lf(text).trim_end_matches('\n'));
    last_that_fit(ruler, texts.iter().map(paragraph), &[], room)
}

/// The last texts, each behind `marker`. The earliest of them may keep only its first lines.
pub fn last_that_fit(
    ruler: Ruler,
    texts: impl DoubleEndedIterator<Item = String>,
    marker: &[u32],
    mut room: usize,
) -> Result<Vec<u32>, Error> {
    let mut parts = Vec::new();
    for text in texts.rev() {
        let fit = ruler.start(&text, room.saturating_sub(marker.len()))?;
        let end = if fit.is_whole { text.len() } else { after_last_line(&text[..fit.bytes]) };
        let mut tokens = [marker, &ruler.encode(&text[..end], true)?].concat();
        // A first line alone may be just the file's name.
        if fit.is_whole || text[..end].trim_end().contains('\n') {
            tokens.truncate(room);
            room -= tokens.len();
            parts.push(tokens);
        }
        if !fit.is_whole {
            break;
        }
    }
    Ok(parts.into_iter().rev().flatten().collect())
}

/// What a plugin has itself put before the file, cut to about `room` tokens. Its first line names
/// the file or the repository, and its last lines are the most relevant.
pub fn first_and_last_lines(ruler: Ruler, text: &str, room: usize) -> Result<String, Error> {
    let start = ruler.start(text, room)?;
    if start.is_whole {
        return Ok(text.into());
    }
    let (first, rest) = text.split_at(text[..start.bytes].find('\n').map_or(0, |at| at + 1));
    let end = ruler.end(rest, room.saturating_sub(ruler.encode(first, true)?.len()))?;
    let last = rest[rest.len() - end.bytes..].split_once('\n').map_or("", |(_, lines)| lines);
    Ok([first, last].concat())
}

fn after_last_line(text: &str) -> usize {
    text.rfind('\n').map_or(0, |at| at + 1)
}
