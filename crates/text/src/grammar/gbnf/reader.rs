//! Parses the text of a GBNF grammar.

use wingbeat_core::Error;

use super::{Class, Node};

const MAX_NESTING: usize = 24;

pub fn is_gbnf(text: &str) -> bool {
    let mut reader = Reader { whole: text, rest: text.trim_start_matches('\u{feff}') };
    reader.skip_space();
    reader.is_at_rule()
}

/// Each rule's name and body.
pub fn rules(text: &str) -> Result<Vec<(&str, Node)>, Error> {
    let mut reader = Reader { whole: text, rest: text.trim_start_matches('\u{feff}') };
    let mut rules = Vec::new();
    while !reader.skip_space().is_empty() {
        if !reader.is_at_rule() {
            return Err(reader.fault("a rule, as in root ::= \"yes\""));
        }
        let name = reader.name();
        reader.eat("::=");
        rules.push((name, reader.choice(0)?));
    }
    Ok(rules)
}

struct Reader<'a> {
    whole: &'a str,
    rest: &'a str,
}

impl<'a> Reader<'a> {
    fn fault(&self, expected: &str) -> Error {
        let line = self.whole[..self.whole.len() - self.rest.len()].matches('\n').count() + 1;
        Error::invalid("grammar", format!("line {line} should have {expected}"))
    }

    fn skip_space(&mut self) -> &'a str {
        self.rest = self.rest.trim_start();
        while self.rest.starts_with('#') {
            self.rest = self.rest.split_once('\n').map_or("", |(_, rest)| rest).trim_start();
        }
        self.rest
    }

    fn eat(&mut self, text: &str) -> bool {
        self.skip_space().strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn name(&mut self) -> &'a str {
        let end = self.rest.find(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c));
        let name;
        (name, self.rest) = self.rest.split_at(end.unwrap_or(self.rest.len()));
        name
    }

    fn is_at_rule(&self) -> bool {
        let mut ahead = Self { ..*self };
        !ahead.name().is_empty() && ahead.eat("::=")
    }

    fn choice(&mut self, depth: usize) -> Result<Node, Error> {
        let mut options = Vec::new();
        while options.is_empty() || self.eat("|") {
            let mut items = Vec::new();
            while !self.skip_space().is_empty()
                && !self.rest.starts_with(['|', ')'])
                && !self.is_at_rule()
            {
                items.push(self.item(depth)?);
            }
            options.push(Node::Sequence(items));
        }
        Ok(Node::Choice(options))
    }

    fn item(&mut self, mut depth: usize) -> Result<Node, Error> {
        let too_deep =
            |reader: &Self| reader.fault(&format!("at most {MAX_NESTING} levels of nesting"));
        if depth > MAX_NESTING {
            return Err(too_deep(self));
        }
        let mut node = if self.eat("(") {
            let group = self.choice(depth + 1)?;
            self.eat(")").then_some(group).ok_or_else(|| self.fault("a closing bracket"))?
        } else if self.eat("\"") {
            let characters = self.characters('"')?;
            Node::Text(characters.into_iter().map(|(character, _)| character).collect())
        } else if self.eat("[") {
            Node::Class(class(&self.characters(']')?))
        } else if self.eat(".") {
            Node::Class(Class { is_negated: true, ranges: Vec::new() })
        } else {
            match self.name() {
                "" => return Err(self.fault("a string, a class of characters, a name or a group")),
                name => Node::Rule(name.into()),
            }
        };
        while let Some((least, most)) = self.repetition()? {
            depth += 1;
            if depth > MAX_NESTING {
                return Err(too_deep(self));
            }
            node = Node::Repeated { node: Box::new(node), least, most };
        }
        Ok(node)
    }

    /// Parses the minimum and maximum repetition counts of the preceding item.
    fn repetition(&mut self) -> Result<Option<(u32, Option<u32>)>, Error> {
        if !self.eat("{") {
            let signs = [("*", (0, None)), ("+", (1, None)), ("?", (0, Some(1)))];
            return Ok(signs.into_iter().find(|(sign, _)| self.eat(sign)).map(|(_, range)| range));
        }
        let read = || {
            let (count, rest) = self.rest.split_once('}')?;
            let (least, most) = count.split_once(',').unwrap_or((count, count));
            let number = |text: &str| match text.trim() {
                "" => Some(None),
                digits => digits.parse().ok().map(Some),
            };
            let (least, most) = (number(least)?, number(most)?);
            let range = least.or(most).map(|_| (least.unwrap_or(0), most));
            Some((range.filter(|&(least, most)| most.is_none_or(|most| least <= most))?, rest))
        };
        let range;
        (range, self.rest) = read().ok_or_else(|| self.fault("a count, as in {2,5}"))?;
        Ok(Some(range))
    }

    /// The characters before `end`, each with whether it was escaped.
    fn characters(&mut self, end: char) -> Result<Vec<(char, bool)>, Error> {
        let (mut rest, mut characters) = (self.rest.chars(), Vec::new());
        loop {
            let code = |digits: &mut std::str::Chars, count| {
                char::from_u32(
                    u32::from_str_radix(&digits.take(count).collect::<String>(), 16).ok()?,
                )
            };
            let next = rest.next().ok_or_else(|| self.fault(&format!("a closing {end}")))?;
            if next == end {
                self.rest = rest.as_str();
                return Ok(characters);
            }
            let character = match (next == '\\').then(|| rest.next()) {
                None => Some(next),
                Some(Some('n')) => Some('\n'),
                Some(Some('r')) => Some('\r'),
                Some(Some('t')) => Some('\t'),
                Some(Some('x')) => code(&mut rest, 2),
                Some(Some('u')) => code(&mut rest, 4),
                Some(Some('U')) => code(&mut rest, 8),
                Some(other) => other.filter(char::is_ascii_punctuation),
            };
            characters.push((character.ok_or_else(|| self.fault("a known escape"))?, next == '\\'));
        }
    }
}

fn class(characters: &[(char, bool)]) -> Class {
    let (is_negated, mut rest) = match characters {
        [('^', false), rest @ ..] => (true, rest),
        _ => (false, characters),
    };
    let mut ranges = Vec::new();
    while let [(low, _), others @ ..] = rest {
        let high;
        (high, rest) = match others {
            [('-', false), (high, _), others @ ..] => (high, others),
            _ => (low, others),
        };
        ranges.push((*low, *high));
    }
    Class { is_negated, ranges }
}
