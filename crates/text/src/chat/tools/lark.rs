//! Collects the rules of a grammar in Lark's notation.

use std::collections::HashMap;

use wingbeat_core::Error;

use crate::grammar::check_size;

/// How many members `any_order` can track. A parametric rule has one bit for each member already
/// seen.
const TRACKED: usize = 63;

#[derive(Default)]
pub struct Lark {
    pub text: String,
    /// Maps each definition's text to its name, so that equal definitions are shared.
    shared: HashMap<String, String>,
    names: usize,
}

/// An argument or a property, with the rule for its key and value.
pub struct Member {
    pub rule: String,
    pub is_required: bool,
}

impl Lark {
    pub fn new_name(&mut self) -> String {
        self.names += 1;
        format!("r{}", self.names)
    }

    /// Adds a definition, and fails as soon as the grammar is too large.
    pub fn define(&mut self, name: &str, body: &str) -> Result<(), Error> {
        self.text += &format!("{name}: {body}\n");
        check_size(self.text.len())
    }

    /// Returns the name of a rule with this body, defining it if there is none yet.
    pub fn rule(&mut self, body: String) -> Result<String, Error> {
        self.share(body, |name| name.into(), "")
    }

    /// Like [`Self::rule`], for a body that is one regular expression and takes the shortest match.
    pub fn lazy_rule(&mut self, body: String) -> Result<String, Error> {
        self.share(body, |name| name.into(), "[lazy]")
    }

    pub fn terminal(&mut self, body: String) -> Result<String, Error> {
        self.share(body, str::to_uppercase, "")
    }

    fn share(
        &mut self,
        body: String,
        spell: fn(&str) -> String,
        attributes: &str,
    ) -> Result<String, Error> {
        let key = format!("{}{attributes}{body}", spell("r"));
        if let Some(name) = self.shared.get(&key) {
            return Ok(name.clone());
        }
        let name = spell(&self.new_name());
        self.define(&format!("{name}{attributes}"), &body)?;
        self.shared.insert(key, name.clone());
        Ok(name)
    }

    /// Returns an expression that matches `members` in any order, since models do not follow the
    /// schema's order, with any number of `other` among them. Beyond the first `TRACKED` members,
    /// optional ones may be repeated and required ones must come last.
    pub fn any_order(
        &mut self,
        mut members: Vec<Member>,
        other: Option<String>,
        separator: &str,
    ) -> Result<String, Error> {
        if members.is_empty() {
            return Ok(
                other.map_or(r#""""#.into(), |other| format!("({other} ({separator} {other})*)?"))
            );
        }
        members.sort_by_key(|member| !member.is_required);
        let (tracked, later) = members.split_at(members.len().min(TRACKED));
        let [next, rest] = [(); 2].map(|()| self.new_name());
        let once = |(bit, member): (usize, &Member)| {
            format!("{} {rest}::set_bit({bit}) %if bit_clear({bit})", member.rule)
        };
        let mut options: Vec<String> = tracked.iter().enumerate().map(once).collect();
        let optional =
            later.iter().filter(|member| !member.is_required).map(|member| &*member.rule);
        let repeatable: Vec<&str> = optional.chain(other.as_deref()).collect();
        let mut has_more = format!("%if not(is_ones([0:{}]))", tracked.len());
        if !repeatable.is_empty() {
            options.push(format!("({}) {rest}::_", repeatable.join(" | ")));
            has_more.clear();
        }
        self.define(&format!("{next}::_ "), &options.join("\n | "))?;
        let required = tracked.iter().filter(|member| member.is_required).count();
        let is_whole =
            if required > 0 { format!("%if is_ones([0:{required}])") } else { String::new() };
        self.define(
            &format!("{rest}::_ "),
            &format!("\"\" {is_whole}\n | {separator} {next}::_ {has_more}"),
        )?;
        let last = later.iter().filter(|member| member.is_required);
        let last: String = last.map(|member| format!(" {separator} {}", member.rule)).collect();
        let all = self.rule(format!("{next}::0x0{last}"))?;
        Ok(if required > 0 { all } else { all + "?" })
    }
}
