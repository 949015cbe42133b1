use std::collections::HashMap;

pub struct Words<'a, 'b> {
    text: &'a str,
    counts: HashMap<&'b str, Vec<(usize, char)>>,
}

impl<'a, 'b: 'a> Words<'a, 'b> {
    /// Doesn't count what is in brackets.
    pub fn first(&self, skip: impl Fn(&'a str) -> bool + 'static) -> Option<&'a str> {
        let mut depth = 0;
        'words: for word in self.text.split([' ', '\n', '\'']) {
            match word.chars().next() {
                Some('(' | '[') => depth += 1,
                Some(')') if depth > 0 => {
                    depth -= usize::from(word != "))");
                    continue 'words;
                }
                _ => log::debug!("at '{word}' ({depth})"),
            }
            if depth == 0 && !skip(word.trim_matches('"')) {
                return Some(word);
            }
        }
        let fallback = self.counts.keys().find(|key| {
            key.as_bytes().first() == Some(&b'_')
        });
        fallback.copied()
    }
}
