//! llama.cpp's GBNF, put into Lark's notation.
//!
//! GBNF describes single characters, which would be far too slow to parse for each token. So
//! whatever leads to no recursion becomes a terminal, which is matched as a regular expression.

use std::collections::HashMap;

use super::quoted;
use crate::generation::{Error, QUOTING};

const MAX_NESTING: usize = 24;

enum Node {
    /// A string or a class of characters, already in Lark's notation.
    Terminal(String),
    Rule(String),
    Sequence(Vec<Node>),
    Choice(Vec<Node>),
    Repeated(Box<Node>, String),
}

pub fn is_meant(text: &str) -> bool {
    let mut reader = Reader { whole: text, rest: text.trim_start_matches('\u{feff}') };
    reader.skip_space();
    reader.is_at_rule()
}

pub fn to_lark(text: &str) -> Result<String, Error> {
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
    let mut writer = Writer::new(&rules)?;
    let mut lark = format!("start: {}\n", writer.write(&Node::Rule("root".into()), true)?);
    for (index, (_, body)) in rules.iter().enumerate() {
        let body = writer.write(body, writer.is_regular[index])?;
        lark += &format!("{}: {body}\n", writer.name(index));
    }
    Ok(lark + &writer.terminals.concat())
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
            Node::Terminal(quoted(
                &characters.into_iter().map(|(character, _)| character).collect::<String>(),
            ))
        } else if self.eat("[") {
            Node::Terminal(class(&self.characters(']')?))
        } else if self.eat(".") {
            Node::Terminal("/(?s:.)/".into())
        } else {
            match self.name() {
                "" => return Err(self.fault("a string, a class of characters, a name or a group")),
                name => Node::Rule(name.into()),
            }
        };
        while let Some(count) = self.repetition()? {
            depth += 1;
            if depth > MAX_NESTING {
                return Err(too_deep(self));
            }
            node = Node::Repeated(Box::new(node), count);
        }
        Ok(node)
    }

    fn repetition(&mut self) -> Result<Option<String>, Error> {
        if !self.eat("{") {
            return Ok(["*", "+", "?"].into_iter().find(|sign| self.eat(sign)).map(Into::into));
        }
        let is_count = |count: &str| count.chars().all(|c| c.is_ascii_digit() || ", ".contains(c));
        let split = self.rest.split_once('}').filter(|(count, _)| is_count(count));
        let (count, rest) = split.ok_or_else(|| self.fault("a count, as in {2,5}"))?;
        self.rest = rest;
        Ok(Some(format!("{{{}}}", count.replace(' ', ""))))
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

fn class(characters: &[(char, bool)]) -> String {
    let (negation, mut rest) = match characters {
        [('^', false), rest @ ..] => ("^", rest),
        _ => ("", characters),
    };
    let mut ranges = String::new();
    while let [(low, _), others @ ..] = rest {
        let high;
        (high, rest) = match others {
            [('-', false), (high, _), others @ ..] => (high, others),
            _ => (low, others),
        };
        ranges += &format!("\\x{{{:x}}}-\\x{{{:x}}}", u32::from(*low), u32::from(*high));
    }
    if ranges.is_empty() && !negation.is_empty() {
        "/(?s:.)/".into()
    } else {
        format!("/[{negation}{ranges}]/")
    }
}

impl Node {
    fn names<'a>(&'a self, names: &mut Vec<&'a str>) {
        match self {
            Self::Terminal(_) => {}
            Self::Rule(name) => names.push(name),
            Self::Sequence(nodes) | Self::Choice(nodes) => {
                nodes.iter().for_each(|node| node.names(names))
            }
            Self::Repeated(node, _) => node.names(names),
        }
    }
}

struct Writer<'a> {
    indices: HashMap<&'a str, usize>,
    /// Whether each rule leads to no recursion.
    is_regular: Vec<bool>,
    /// The definitions of the regular parts of other rules.
    terminals: Vec<String>,
}

impl<'a> Writer<'a> {
    fn new(rules: &'a [(&'a str, Node)]) -> Result<Self, Error> {
        let indices = rules.iter().map(|(name, _)| *name).zip(0..).collect();
        let mut writer =
            Self { indices, is_regular: vec![false; rules.len()], terminals: Vec::new() };
        let (mut users, mut unsettled) = (vec![Vec::new(); rules.len()], Vec::new());
        for (index, (_, body)) in rules.iter().enumerate() {
            let used = writer.used_by(body)?;
            used.iter().for_each(|&used| users[used].push(index));
            unsettled.push(used.len());
        }
        let mut settled: Vec<usize> =
            (0..rules.len()).filter(|&index| unsettled[index] == 0).collect();
        while let Some(index) = settled.pop() {
            writer.is_regular[index] = true;
            for &user in &users[index] {
                unsettled[user] -= 1;
                settled.extend((unsettled[user] == 0).then_some(user));
            }
        }
        Ok(writer)
    }

    fn index(&self, name: &str) -> Result<usize, Error> {
        let missing = || Error::invalid("grammar", format!("a rule is not defined{QUOTING}{name}"));
        self.indices.get(name).copied().ok_or_else(missing)
    }

    fn used_by(&self, node: &Node) -> Result<Vec<usize>, Error> {
        let mut names = Vec::new();
        node.names(&mut names);
        names.into_iter().map(|name| self.index(name)).collect()
    }

    fn name(&self, index: usize) -> String {
        format!("{}_{index}", if self.is_regular[index] { "TERMINAL" } else { "rule" })
    }

    fn write(&mut self, node: &Node, in_terminal: bool) -> Result<String, Error> {
        let is_compound = !matches!(node, Node::Terminal(_) | Node::Rule(_));
        if is_compound
            && !in_terminal
            && self.used_by(node)?.iter().all(|&used| self.is_regular[used])
        {
            let (body, name) = (self.write(node, true)?, format!("PART_{}", self.terminals.len()));
            self.terminals.push(format!("{name}: {body}\n"));
            return Ok(name);
        }
        let mut all = |nodes: &[Node]| -> Result<Vec<String>, Error> {
            nodes.iter().map(|node| self.write(node, in_terminal)).collect()
        };
        Ok(match node {
            Node::Terminal(text) => text.clone(),
            Node::Sequence(nodes) if nodes.is_empty() => quoted(""),
            Node::Sequence(nodes) => all(nodes)?.join(" "),
            Node::Choice(nodes) => format!("({})", all(nodes)?.join(" | ")),
            Node::Repeated(node, count) if matches!(**node, Node::Repeated(..)) => {
                format!("({}){count}", self.write(node, in_terminal)?)
            }
            Node::Repeated(node, count) => format!("{}{count}", self.write(node, in_terminal)?),
            Node::Rule(name) => self.name(self.index(name)?),
        })
    }
}
