//! Estimates the cost of compiling a grammar before compilation starts.
//!
//! `llguidance` has its own limits, but some of its work is not covered by them and cannot be
//! interrupted: it compares `patternProperties` pairwise, copies a schema for each intersection,
//! and builds whole Unicode classes. This module counts that work, in steps of about a microsecond.

mod schemas;

use std::collections::HashSet;

use llguidance::api::TopLevelGrammar;
use llguidance::earley::{CGrammar, ParamValue};
use serde_json::{Deserializer, Value};
use wingbeat_core::{Error, parser_limits, too_many_ways};

use super::messages::too_complex;

const MAX_STEPS: usize = 2_000_000;
/// A grammar that costs more is compiled as a slow task, so that it cannot delay small ones.
const QUICK_STEPS: usize = 100_000;
/// The most memory that the compiler takes for a step.
const BYTES_PER_STEP: usize = 64;
const STEPS_PER_RULE: usize = 20;
const STEPS_PER_GROUP: usize = 10;
/// A repetition such as `item{2,500}` costs this many steps times the square of each bound's number
/// of digits.
const STEPS_PER_COUNT: usize = 150;
const STEPS_PER_SCHEMA: usize = 50;
const STEPS_PER_UNICODE_CLASS: usize = 500;
const STEPS_PER_CASE_FOLDING: usize = 10_000;
/// The compiler recurses for each nested rule and group. A large stack is cheap, since only the
/// part in use takes memory.
const STACK_BYTES_PER_LEVEL: usize = 4 << 10;
/// This is enough for the deepest schema.
const BASE_STACK_BYTES: usize = 24 << 20;
const MAX_LEVELS: usize = 50_000;

#[derive(Default)]
pub struct Cost {
    steps: usize,
    /// An upper bound on the nesting depth of rules and groups.
    levels: usize,
}

impl Cost {
    /// Fails as soon as the cost exceeds the limit.
    pub fn of(list: &TopLevelGrammar) -> Result<Self, Error> {
        let mut cost = Self::default();
        for grammar in &list.grammars {
            grammar.json_schema.iter().try_for_each(|schema| cost.add_schema(schema))?;
            grammar.lark_grammar.iter().try_for_each(|lark| cost.add_lark(lark))?;
        }
        if cost.levels > MAX_LEVELS { Err(too_complex()) } else { Ok(cost) }
    }

    pub fn is_slow(&self) -> bool {
        self.steps > QUICK_STEPS
    }

    pub fn peak_bytes(&self) -> usize {
        self.steps * BYTES_PER_STEP
    }

    pub fn stack_bytes(&self) -> usize {
        BASE_STACK_BYTES + self.levels * STACK_BYTES_PER_LEVEL
    }

    fn add(&mut self, steps: usize) -> Result<(), Error> {
        self.steps = self.steps.saturating_add(steps);
        if self.steps > MAX_STEPS { Err(too_complex()) } else { Ok(()) }
    }

    /// This does not parse the grammar, so text that only looks like a rule or a schema is counted
    /// too.
    fn add_lark(&mut self, lark: &str) -> Result<(), Error> {
        let is_rule = |line: &&str| !line.trim_start().starts_with('|');
        let rules = lark.split(['\n', '\r']).filter(is_rule).count();
        let groups = lark.matches(['(', '[', '~']).count();
        self.levels += rules + groups;
        self.add(rules * STEPS_PER_RULE + groups * STEPS_PER_GROUP + regex_steps(lark))?;
        let counts = lark.split(['{', '~']).skip(1).map(|rest| {
            let count = rest.split(|c: char| !c.is_ascii_digit() && !",. \t".contains(c)).next();
            let numbers = count.unwrap_or_default().split(|c: char| !c.is_ascii_digit());
            numbers.map(|digits| digits.len().min(10).pow(2)).sum::<usize>()
        });
        self.add(counts.sum::<usize>() * STEPS_PER_COUNT)?;
        for (at, keyword) in lark.match_indices("%json") {
            let mut values =
                Deserializer::from_str(&lark[at + keyword.len()..]).into_iter::<Value>();
            match values.next() {
                Some(Ok(schema)) => self.add_schema(&schema)?,
                Some(Err(error)) if error.line() == 1 => self.add(error.column() / 8)?,
                _ => self.add((lark.len() - at) / 8)?,
            }
            self.add(values.byte_offset() / 8)?;
        }
        Ok(())
    }

    fn add_schema(&mut self, schema: &Value) -> Result<(), Error> {
        self.add(STEPS_PER_SCHEMA)?;
        schemas::add(self, schema)
    }
}

/// Rejects a grammar whose first Earley row is too large. The parser builds that row before it can
/// be interrupted, in time quadratic in its size, and parametric rules can make it infinite.
pub fn check_first_row(grammar: &CGrammar) -> Result<(), Error> {
    let (mut due, mut seen) = (vec![(grammar.start(), ParamValue::default())], HashSet::new());
    let mut items_left = parser_limits().max_items_in_row;
    while let Some((symbol, parameter)) = due.pop() {
        if !seen.insert((symbol, parameter.0)) {
            continue;
        }
        let symbol = grammar.sym_data(symbol);
        let applies = |index: &usize| {
            symbol.rules_cond.get(*index).is_none_or(|condition| condition.eval(parameter))
        };
        for index in (0..symbol.rules.len()).filter(applies) {
            let (parts, parameters, _) = grammar.rule_rhs(symbol.rules[index]);
            for (&part, own) in parts.iter().zip(parameters) {
                items_left = items_left.checked_sub(1).ok_or_else(too_many_ways)?;
                due.push((part, own.eval(parameter)));
                let part = grammar.sym_data(part);
                if !part.is_nullable && part.cond_nullable.is_empty() {
                    break;
                }
            }
        }
    }
    Ok(())
}

/// The cost of the regular expressions in `text`.
fn regex_steps(text: &str) -> usize {
    let pairs = || text.as_bytes().windows(2);
    let classes = pairs().filter(|pair| pair[0] == b'\\' && b"pPwW".contains(&pair[1])).count();
    let flags_after = |opener: &'static str| {
        let words = text.split(opener).skip(1);
        words.flat_map(|rest| rest.split(|c: char| !c.is_ascii_alphanumeric()).next())
    };
    let mut flags = flags_after("(?").chain(flags_after("/"));
    let folds_case =
        flags.any(|flags| flags.contains('i') && flags.chars().all(|c| "imsuxRU".contains(c)));
    // Case folding is slow only for a character class that goes beyond ASCII.
    let is_wide =
        |pair: &&[u8]| pair[0] >= 0xc0 || pair[0] == b'\\' && b"pPWSDuUx".contains(&pair[1]);
    let foldings = if folds_case { pairs().filter(is_wide).count() } else { 0 };
    text.len() / 4 + classes * STEPS_PER_UNICODE_CLASS + foldings * STEPS_PER_CASE_FOLDING
}
