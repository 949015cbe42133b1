//! Translates llama.cpp's GBNF into Lark.
//!
//! GBNF describes single characters, which are slow to parse for each token. So every non-recursive
//! part becomes a terminal, which is matched as a regular expression. But terminals match greedily.
//! If `greed` finds that this could change the language, the grammar is parsed character by
//! character instead.

mod greed;
mod reader;

use std::collections::{HashMap, VecDeque};

pub use reader::is_gbnf;
use wingbeat_core::{Error, QUOTING};

use super::quoted;

enum Node {
    Text(String),
    Class(Class),
    Rule(String),
    Sequence(Vec<Node>),
    Choice(Vec<Node>),
    Repeated { node: Box<Node>, least: u32, most: Option<u32> },
}

struct Class {
    is_negated: bool,
    ranges: Vec<(char, char)>,
}

pub fn to_lark(text: &str) -> Result<String, Error> {
    let parsed = reader::rules(text)?;
    let rules = Rules::new(&parsed)?;
    let root = rules.index("root")?;
    rules.check_that_each_can_end(root)?;
    let has_terminals = rules.is_regular[root] || greed::is_conflict_free(&rules, root);
    let mut writer = Writer { rules: &rules, has_terminals, terminals: Vec::new() };
    let mut lark = format!("start: {}\n", writer.name(root));
    for (index, (_, body)) in parsed.iter().enumerate() {
        let body = writer.write(body, has_terminals && rules.is_regular[index]);
        lark += &format!("{}: {body}\n", writer.name(index));
    }
    Ok(lark + &writer.terminals.concat())
}

impl Node {
    fn names<'a>(&'a self, names: &mut Vec<&'a str>) {
        match self {
            Self::Text(_) | Self::Class(_) => {}
            Self::Rule(name) => names.push(name),
            Self::Sequence(nodes) | Self::Choice(nodes) => {
                nodes.iter().for_each(|node| node.names(names))
            }
            Self::Repeated { node, .. } => node.names(names),
        }
    }

    /// Whether any finite text matches this node. `rule_can` says for which rules that is known.
    fn can_end(&self, rule_can: &impl Fn(&str) -> bool) -> bool {
        match self {
            Self::Text(_) | Self::Class(_) | Self::Repeated { least: 0, .. } => true,
            Self::Rule(name) => rule_can(name),
            Self::Sequence(nodes) => nodes.iter().all(|node| node.can_end(rule_can)),
            Self::Choice(nodes) => nodes.iter().any(|node| node.can_end(rule_can)),
            Self::Repeated { node, .. } => node.can_end(rule_can),
        }
    }
}

struct Rules<'a> {
    parsed: &'a [(&'a str, Node)],
    indices: HashMap<&'a str, usize>,
    /// The rules that each rule refers to, and those that refer to it.
    used: Vec<Vec<usize>>,
    users: Vec<Vec<usize>>,
    /// Whether each rule is free of recursion, including the rules that it refers to.
    is_regular: Vec<bool>,
}

impl<'a> Rules<'a> {
    fn new(parsed: &'a [(&'a str, Node)]) -> Result<Self, Error> {
        let mut rules = Self {
            parsed,
            indices: parsed.iter().map(|(name, _)| *name).zip(0..).collect(),
            used: Vec::new(),
            users: vec![Vec::new(); parsed.len()],
            is_regular: vec![false; parsed.len()],
        };
        for (index, (_, body)) in parsed.iter().enumerate() {
            let mut names = Vec::new();
            body.names(&mut names);
            let used: Vec<_> =
                names.into_iter().map(|name| rules.index(name)).collect::<Result<_, _>>()?;
            used.iter().for_each(|&used| rules.users[used].push(index));
            rules.used.push(used);
        }
        let mut unsettled: Vec<usize> = rules.used.iter().map(Vec::len).collect();
        let mut settled: Vec<usize> =
            (0..parsed.len()).filter(|&index| unsettled[index] == 0).collect();
        while let Some(index) = settled.pop() {
            rules.is_regular[index] = true;
            for &user in &rules.users[index] {
                unsettled[user] -= 1;
                settled.extend((unsettled[user] == 0).then_some(user));
            }
        }
        Ok(rules)
    }

    fn index(&self, name: &str) -> Result<usize, Error> {
        let missing = || Error::invalid("grammar", format!("a rule is not defined{QUOTING}{name}"));
        self.indices.get(name).copied().ok_or_else(missing)
    }

    fn leads_to_no_recursion(&self, node: &Node) -> bool {
        let mut names = Vec::new();
        node.names(&mut names);
        names.iter().all(|name| self.is_regular[self.indices[name]])
    }

    /// Rejects rules that can never end. An output that entered `a ::= "x" a` could not be
    /// completed.
    fn check_that_each_can_end(&self, root: usize) -> Result<(), Error> {
        let count = self.parsed.len();
        let (mut can_end, mut is_queued) = (vec![false; count], vec![true; count]);
        let mut queue: VecDeque<usize> = (0..count).collect();
        while let Some(index) = queue.pop_front() {
            can_end[index] = self.parsed[index].1.can_end(&|name| can_end[self.indices[name]]);
            is_queued[index] = can_end[index];
            if can_end[index] {
                let users = self.users[index].iter();
                queue.extend(users.filter(|&&user| !std::mem::replace(&mut is_queued[user], true)));
            }
        }
        let (mut is_reached, mut reached, mut endless) = (vec![false; count], vec![root], None);
        while let Some(index) = reached.pop() {
            if !std::mem::replace(&mut is_reached[index], true) {
                reached.extend(&self.used[index]);
                endless = if can_end[index] { endless } else { Some(self.parsed[index].0) };
            }
        }
        let refusal =
            |name| Error::invalid("grammar", format!("a rule can never end{QUOTING}{name}"));
        endless.map(refusal).map_or(Ok(()), Err)
    }
}

struct Writer<'a> {
    rules: &'a Rules<'a>,
    /// If this is false, each character is its own terminal.
    has_terminals: bool,
    /// The terminal definitions for the non-recursive parts of recursive rules.
    terminals: Vec<String>,
}

impl Writer<'_> {
    fn name(&self, index: usize) -> String {
        let is_terminal = self.has_terminals && self.rules.is_regular[index];
        format!("{}_{index}", if is_terminal { "TERMINAL" } else { "rule" })
    }

    fn write(&mut self, node: &Node, in_terminal: bool) -> String {
        let is_compound = !matches!(node, Node::Text(_) | Node::Class(_) | Node::Rule(_));
        if is_compound
            && self.has_terminals
            && !in_terminal
            && self.rules.leads_to_no_recursion(node)
        {
            let (body, name) = (self.write(node, true), format!("PART_{}", self.terminals.len()));
            self.terminals.push(format!("{name}: {body}\n"));
            return name;
        }
        let has_terminals = self.has_terminals;
        let mut all =
            |nodes: &[Node]| Vec::from_iter(nodes.iter().map(|node| self.write(node, in_terminal)));
        match node {
            Node::Text(text) if has_terminals || text.is_empty() => quoted(text),
            Node::Text(text) => {
                Vec::from_iter(text.chars().map(|c| quoted(&c.to_string()))).join(" ")
            }
            Node::Class(class) => class.to_lark(),
            Node::Sequence(nodes) if nodes.is_empty() => quoted(""),
            Node::Sequence(nodes) => all(nodes).join(" "),
            Node::Choice(nodes) => format!("({})", all(nodes).join(" | ")),
            Node::Repeated { node, least, most } => {
                let count = match (least, most) {
                    (0, None) => "*".into(),
                    (1, None) => "+".into(),
                    (0, Some(1)) => "?".into(),
                    (_, None) => format!("{{{least},}}"),
                    (_, Some(most)) => format!("{{{least},{most}}}"),
                };
                match **node {
                    Node::Repeated { .. } | Node::Text(_) => {
                        format!("({}){count}", self.write(node, in_terminal))
                    }
                    _ => format!("{}{count}", self.write(node, in_terminal)),
                }
            }
            Node::Rule(name) => self.name(self.rules.indices[name.as_str()]),
        }
    }
}

impl Class {
    fn to_lark(&self) -> String {
        let range = |&(low, high): &(char, char)| {
            format!("\\x{{{:x}}}-\\x{{{:x}}}", u32::from(low), u32::from(high))
        };
        match (self.is_negated, String::from_iter(self.ranges.iter().map(range))) {
            (true, ranges) if ranges.is_empty() => "/(?s:.)/".into(),
            (true, ranges) => format!("/[^{ranges}]/"),
            (false, ranges) => format!("/[{ranges}]/"),
        }
    }
}
