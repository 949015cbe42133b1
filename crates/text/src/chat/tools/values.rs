//! Grammar rules for the JSON values in a tool's arguments.
//!
//! `llguidance` requires an object's properties in the schema's order, so a model that writes a
//! later property first can no longer write the earlier ones. It also compiles each schema
//! separately, with its own copy of every definition. So this module writes the rules for objects
//! and arrays itself, and passes only the values inside them to `llguidance`'s schema compiler.

use std::collections::HashMap;

use serde_json::{Map, Value, json};
use wingbeat_core::Error;

use super::arguments::{Arguments, Branch, Conjunction, Types, choices, for_unlisted};
use super::lark::{Lark, Member};
use crate::grammar::schema::{LIMITING, subschemas};
use crate::grammar::{json_rule, quoted};

const ANY_KEY: &str = r#"/"([^"\\\x00-\x1F\x7F]|\\["\\bfnrt]|\\u[0-9a-cA-CefEF][0-9a-fA-F]{3})*"/"#;
/// Patterns for numbers with an exponent: those between 0 and 1, and those that are at least 10.
const SMALL_NUMBER: &str = r"/[1-9](\.[0-9]+)?[eE]-(0?[1-9]|[1-9][0-9])/";
const LARGE_NUMBER: &str = r"/[1-9](\.[0-9]+)?[eE]\+?(0?[1-9]|[1-9][0-9])/";
/// The rules written here cannot express these keywords, so they are delegated to the schema
/// compiler.
const DELEGATED: [&str; 4] = ["patternProperties", "minProperties", "maxProperties", "prefixItems"];
/// For a strict tool these are delegated too, so that the compiler either enforces or rejects them.
const DELEGATED_IF_STRICT: [&str; 13] = [
    "oneOf",
    "not",
    "if",
    "uniqueItems",
    "contains",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
];
const OF_OBJECTS: [&str; 3] = ["properties", "required", "additionalProperties"];
const OF_ARRAYS: [&str; 3] = ["items", "minItems", "maxItems"];

#[derive(Clone, Copy, PartialEq)]
pub enum Enforcement {
    /// A keyword that cannot be enforced is an error.
    Strict,
    /// A keyword that cannot be enforced is ignored.
    Lenient,
    /// Only names and types are enforced.
    TypesOnly,
}

/// Subschemas are identified by their addresses within the tool's schema.
type Identity = (Vec<*const Value>, Types);

pub struct Values<'a> {
    pub lark: &'a mut Lark,
    pub arguments: &'a Arguments<'a>,
    pub enforcement: Enforcement,
    values: HashMap<Identity, Option<String>>,
    containers: HashMap<Identity, String>,
    /// Containers that have a rule name but no definition yet. This work list replaces recursion,
    /// so a deep schema cannot overflow the stack.
    undefined: Vec<(String, Branch<'a>)>,
}

impl<'a> Values<'a> {
    pub fn new(lark: &'a mut Lark, arguments: &'a Arguments, enforcement: Enforcement) -> Self {
        let (values, containers, undefined) = Default::default();
        Self { lark, arguments, enforcement, values, containers, undefined }
    }

    /// Returns the name of a rule for the values of these `types` that satisfy `schemas`, or `None`
    /// if no value does.
    pub fn rule(&mut self, schemas: &[&'a Value], types: Types) -> Result<Option<String>, Error> {
        let name = self.value(schemas, types)?;
        while let Some((name, branch)) = self.undefined.pop() {
            let body = if branch.types == Types::OBJECT {
                self.object(&branch)?
            } else {
                self.array(&branch)?
            };
            self.lark.define(&name, &body)?;
        }
        Ok(name)
    }

    fn value(&mut self, schemas: &[&'a Value], types: Types) -> Result<Option<String>, Error> {
        let arguments = self.arguments;
        let is_lone_reference =
            |schema: &Value| schema.as_object().is_some_and(|map| map.len() == 1);
        let followed = |schema: &&'a Value| {
            arguments.target(schema).filter(|_| is_lone_reference(schema)).unwrap_or(schema)
        };
        let schemas: Conjunction = schemas.iter().map(followed).collect();
        let identity = identity(&schemas, types);
        if let Some(name) = self.values.get(&identity) {
            return Ok(name.clone());
        }
        let mut branches = arguments.branches(&schemas)?;
        branches.iter_mut().for_each(|branch| branch.types = branch.types.and(types));
        branches.retain(|branch| branch.types != Types::NONE);
        let mut options = Vec::new();
        if self.needs_compiler(&branches) {
            options.extend(self.delegated(&schemas, types)?);
        }
        if options.is_empty() {
            branches.iter().try_for_each(|branch| self.add_options(branch, &mut options))?;
        }
        let name = if options.len() > 1 {
            Some(self.lark.rule(options.join(" | "))?)
        } else {
            options.pop()
        };
        self.values.insert(identity, name.clone());
        Ok(name)
    }

    fn needs_compiler(&self, branches: &[Branch]) -> bool {
        let parts = || branches.iter().flat_map(|branch| &branch.parts);
        let has = |keywords: &[&str]| parts().any(|part| has_any(part, keywords));
        let is_beyond_rules = has(&DELEGATED) || parts().any(|part| part["items"].is_array());
        match self.enforcement {
            Enforcement::Strict => {
                let is_foreign = |part: &&Value| {
                    part.get("$ref").is_some() && self.arguments.target(part).is_none()
                };
                is_beyond_rules || has(&DELEGATED_IF_STRICT) || parts().any(is_foreign)
            }
            Enforcement::Lenient => is_beyond_rules,
            Enforcement::TypesOnly => false,
        }
    }

    /// Passes `schemas` to the schema compiler, with copies of only the definitions that they refer
    /// to. For a tool that is not strict, it returns `None` if that would fix the order of some
    /// properties, since losing an argument is worse than ignoring a keyword.
    fn delegated(&mut self, schemas: &[&'a Value], types: Types) -> Result<Option<String>, Error> {
        let (mut originals, mut copies) = (schemas.to_vec(), Map::new());
        let mut indices: HashMap<*const Value, usize> = HashMap::new();
        while let Some(original) = originals.get(copies.len()) {
            let mut copy = (*original).clone();
            self.arguments.steps.add(copy.to_string().len() / 4)?;
            let mut due = vec![&mut copy];
            while let Some(schema) = due.pop() {
                let has_order = schema.get("properties").and_then(Value::as_object);
                let has_order = has_order.is_some_and(|properties| properties.len() > 1);
                if has_order && self.enforcement != Enforcement::Strict {
                    return Ok(None);
                }
                if let Some(target) = self.arguments.target(schema) {
                    let index = *indices.entry(target).or_insert_with(|| {
                        originals.push(target);
                        originals.len() - 1
                    });
                    schema["$ref"] = format!("#/$defs/{index}").into();
                }
                if let Value::Object(map) = schema {
                    map.retain(|keyword, _| {
                        !["$defs", "definitions", "$id"].contains(&keyword.as_str())
                    });
                }
                due.extend(subschemas(schema));
            }
            copies.insert(copies.len().to_string(), copy);
        }
        let all = (0..schemas.len()).map(|index| json!({"$ref": format!("#/$defs/{index}")}));
        let mut whole = json!({"allOf": Value::from_iter(all), "$defs": copies});
        if types != Types::ALL {
            whole["type"] = types.names().collect();
        }
        self.compiled(whole).map(Some)
    }

    fn compiled(&mut self, schema: Value) -> Result<String, Error> {
        let body = json_rule(schema, self.enforcement != Enforcement::Strict);
        self.arguments.steps.add(body.len() / 8)?;
        self.lark.rule(body)
    }

    fn add_options(&mut self, branch: &Branch<'a>, options: &mut Vec<String>) -> Result<(), Error> {
        let is_exact = self.enforcement != Enforcement::TypesOnly;
        let has_choices = is_exact && branch.parts.iter().any(|part| choices(part).is_some());
        let mut others = branch.types;
        for (types, keywords) in [(Types::OBJECT, OF_OBJECTS), (Types::ARRAY, OF_ARRAYS)] {
            let parts = branch.parts.iter().filter(|part| has_any(part, &keywords));
            let parts: Conjunction = parts.copied().collect();
            if !branch.types.has(types) || has_choices || parts.is_empty() {
                continue;
            }
            others = others.without(types);
            let name = self.containers.entry(identity(&parts, types)).or_insert_with(|| {
                let name = self.lark.new_name();
                self.undefined.push((name.clone(), Branch { parts, types }));
                name
            });
            options.push(name.clone());
        }
        if others != Types::NONE {
            let mut schema = json!({"type": Value::from_iter(others.names())});
            let limits = branch.parts.iter().filter(|_| is_exact).map(|part| limits(part));
            let limits: Vec<_> = limits.filter(|limits| !limits.is_empty()).collect();
            if others.has(Types::NUMBER) {
                for regex in with_exponents(&limits) {
                    options.push(self.lark.terminal(regex.into())?);
                }
            }
            if !limits.is_empty() {
                schema["allOf"] = limits.into();
            }
            options.push(self.compiled(schema)?);
        }
        Ok(())
    }

    fn object(&mut self, branch: &Branch<'a>) -> Result<String, Error> {
        let (mut members, mut keys) = (Vec::new(), Vec::new());
        for property in self.arguments.properties(branch)? {
            let key = quoted(&Value::from(property.key).to_string());
            if let Some(value) = self.value(&property.schemas, Types::ALL)? {
                let rule = format!(r#"{key} ": " {value}"#);
                members.push(Member { rule, is_required: property.is_required });
            }
            keys.push(key);
        }
        let unlisted: Conjunction =
            branch.parts.iter().filter_map(|part| for_unlisted(part)).collect();
        let mut other = None;
        if let Some(value) = self.value(&unlisted, Types::ALL)? {
            let mut key = self.lark.terminal(ANY_KEY.into())?;
            if !keys.is_empty() {
                key = self.lark.terminal(format!("{key} & ~({})", keys.join(" | ")))?;
            }
            other = Some(format!(r#"{key} ": " {value}"#));
        }
        Ok(format!(r#""{{" {} "}}""#, self.lark.any_order(members, other, r#"", ""#)?))
    }

    fn array(&mut self, branch: &Branch<'a>) -> Result<String, Error> {
        let parts = || branch.parts.iter().copied();
        let is_uniform =
            |part: &&Value| part.get("prefixItems").is_none() && !part["items"].is_array();
        let items: Conjunction =
            parts().filter(is_uniform).filter_map(|part| part.get("items")).collect();
        let is_exact = self.enforcement != Enforcement::TypesOnly;
        let counts = |keyword: &'static str| {
            parts().filter(move |_| is_exact).filter_map(move |part| part[keyword].as_u64())
        };
        let least = counts("minItems").max().unwrap_or(0);
        let most = counts("maxItems").min().filter(|&most| most < i32::MAX as u64);
        let Some(item) = self.value(&items, Types::ALL)?.filter(|_| most != Some(0)) else {
            return Ok(r#""[" "]""#.into());
        };
        let most = most.map_or(String::new(), |most| (most - 1).to_string());
        let (more, optional) = (least.saturating_sub(1), if least == 0 { "?" } else { "" });
        Ok(format!(r#""[" ({item} (", " {item}){{{more},{most}}}){optional} "]""#))
    }
}

/// The keywords of `part` that constrain the value itself, other than `type`.
pub fn limits(part: &Value) -> Map<String, Value> {
    let keywords = LIMITING.iter().filter(|keyword| **keyword != "type");
    keywords.filter_map(|&keyword| Some((keyword.into(), part.get(keyword)?.clone()))).collect()
}

/// The schema compiler allows no exponent in a bounded number, so a model's `1e-6` would be cut to
/// `1`. This returns patterns for the positive numbers with exponents that are certainly within
/// `limits`.
fn with_exponents(limits: &[Map<String, Value>]) -> Vec<&'static str> {
    let given = |keywords: &'static [&'static str]| {
        limits.iter().flat_map(move |part| keywords.iter().filter_map(|&key| part.get(key)))
    };
    let lower = || given(&["minimum", "exclusiveMinimum"]).map(Value::as_f64);
    let upper = || given(&["maximum", "exclusiveMaximum"]).map(Value::as_f64);
    let is_bounded = lower().chain(upper()).next().is_some();
    let allows_small = lower().all(|bound| bound.is_some_and(|bound| bound <= 0.0))
        && upper().all(|bound| bound.is_some_and(|bound| bound >= 1.0));
    let allows_large =
        lower().all(|bound| bound.is_some_and(|bound| bound <= 1.0)) && upper().next().is_none();
    if !is_bounded || given(&["enum", "const", "multipleOf"]).next().is_some() {
        return Vec::new();
    }
    let forms = [(allows_small, SMALL_NUMBER), (allows_large, LARGE_NUMBER)];
    forms.into_iter().filter(|(is_allowed, _)| *is_allowed).map(|(_, regex)| regex).collect()
}

fn has_any(part: &Value, keywords: &[&str]) -> bool {
    keywords.iter().any(|keyword| part.get(keyword).is_some())
}

fn identity(schemas: &[&Value], types: Types) -> Identity {
    (schemas.iter().map(|&schema| std::ptr::from_ref(schema)).collect(), types)
}
