//! The schema of a tool's arguments, with its references and combinations resolved on demand.

use std::cell::Cell;

use serde_json::{Map, Value, json};
use wingbeat_core::Error;

use crate::chat::Tool;
use crate::grammar::schema::{at_fragment, normalise};

/// The limit on the work of resolving the schemas of all of a chat's tools.
const MAX_STEPS: usize = 4 << 20;

/// A set of JSON types. `NUMBER` has two bits: one for integers and one for fractions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Types(u8);

impl Types {
    pub const NONE: Self = Self(0);
    pub const NULL: Self = Self(1);
    const BOOLEAN: Self = Self(2);
    const INTEGER: Self = Self(4);
    pub const NUMBER: Self = Self(4 | 8);
    pub const STRING: Self = Self(16);
    pub const ARRAY: Self = Self(32);
    pub const OBJECT: Self = Self(64);
    pub const CONTAINERS: Self = Self(32 | 64);
    pub const ALL: Self = Self(127);
    const NAMED: [(&str, Self); 7] = [
        ("null", Self::NULL),
        ("boolean", Self::BOOLEAN),
        ("integer", Self::INTEGER),
        ("number", Self::NUMBER),
        ("string", Self::STRING),
        ("array", Self::ARRAY),
        ("object", Self::OBJECT),
    ];

    pub fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::NULL,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Number(number) if number.is_f64() => Self::NUMBER,
            Value::Number(_) => Self::INTEGER,
            Value::String(_) => Self::STRING,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    /// An unknown type name allows every type.
    fn named(name: &Value) -> Self {
        Self::NAMED.iter().find(|(known, _)| name == known).map_or(Self::ALL, |(_, types)| *types)
    }

    pub fn names(self) -> impl Iterator<Item = &'static str> {
        let is_listed =
            move |types| self.has(types) && !(types == Self::INTEGER && self.has(Self::NUMBER));
        Self::NAMED.into_iter().filter(move |(_, types)| is_listed(*types)).map(|(name, _)| name)
    }

    pub fn has(self, other: Self) -> bool {
        self.and(other) == other
    }

    pub fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

/// Schemas that a value must all satisfy.
pub type Conjunction<'a> = Vec<&'a Value>;

/// One way to satisfy a schema: its `$ref`s and `allOf`s are expanded, and one branch of each
/// `anyOf` and `oneOf` is chosen. Those four keywords can be ignored in `parts`.
pub struct Branch<'a> {
    pub parts: Conjunction<'a>,
    pub types: Types,
}

pub struct Property<'a> {
    pub key: &'a str,
    pub is_required: bool,
    pub schemas: Conjunction<'a>,
}

/// Counts the work on a chat's tools, which can grow exponentially with nested branches.
#[derive(Default)]
pub struct Steps(Cell<usize>);

impl Steps {
    pub fn add(&self, steps: usize) -> Result<(), Error> {
        self.0.set(self.0.get().saturating_add(steps));
        let problem = "have schemas with too many combinations of anyOf, oneOf, allOf and $ref";
        if self.0.get() > MAX_STEPS { Err(Error::invalid("grammar", problem)) } else { Ok(()) }
    }
}

pub struct Arguments<'s> {
    pub root: Value,
    pub steps: &'s Steps,
}

impl<'s> Arguments<'s> {
    /// The arguments are always an object. Unlisted arguments are not allowed unless the schema
    /// indicates otherwise.
    pub fn of(tool: &Tool, steps: &'s Steps) -> Self {
        let given = tool
            .function
            .get("parameters")
            .filter(|given| given.as_object().is_some_and(|map| !map.is_empty()));
        let mut root = given.cloned().unwrap_or_else(|| json!({"properties": {}}));
        normalise(&mut root);
        if !root.is_object() {
            root = json!({"properties": {}});
        }
        root["type"] = "object".into();
        let is_whole = root["properties"].as_object().is_some_and(|listed| {
            list(&root["required"])
                .iter()
                .all(|key| listed.contains_key(key.as_str().unwrap_or_default()))
        });
        let others = ["additionalProperties", "allOf", "anyOf", "oneOf", "$ref"];
        if is_whole && others.iter().all(|&keyword| root.get(keyword).is_none()) {
            root["additionalProperties"] = false.into();
        }
        Self { root, steps }
    }

    /// The target of `schema`'s `$ref`, if it lies within the tool's own schema.
    pub fn target(&self, schema: &Value) -> Option<&Value> {
        at_fragment(&self.root, schema["$ref"].as_str()?.strip_prefix('#')?)
    }

    /// Expands `schemas` into branches, omitting those that obviously allow no value.
    pub fn branches<'a>(&'a self, schemas: &[&'a Value]) -> Result<Vec<Branch<'a>>, Error> {
        let (mut branches, start) = (Vec::new(), Branch { parts: Vec::new(), types: Types::ALL });
        // Each entry is a branch, the schemas still to be added to it, and the choices still to be
        // made.
        let mut unfinished =
            vec![(start, Vec::from_iter(schemas.iter().rev().copied()), Vec::new())];
        while let Some((mut branch, mut due, mut choices)) = unfinished.pop() {
            while let Some(schema) = due.pop() {
                let size = ["allOf", "enum", "type"].map(|keyword| list(&schema[keyword]).len());
                let reference = schema["$ref"].as_str().map_or(0, str::len) / 8;
                self.steps.add(8 + branch.parts.len() + reference + size.iter().sum::<usize>())?;
                branch.types = branch.types.and(own_types(schema));
                if schema.is_object()
                    && !branch.parts.iter().any(|part| std::ptr::eq(*part, schema))
                {
                    branch.parts.push(schema);
                    due.extend(list(&schema["allOf"]).iter().rev().chain(self.target(schema)));
                    choices.extend(
                        ["anyOf", "oneOf"].iter().filter_map(|&key| schema[key].as_array()),
                    );
                }
            }
            match choices.pop() {
                _ if branch.types == Types::NONE => {}
                None => branches.push(branch),
                Some(options) => {
                    self.steps.add(options.len() * (8 + branch.parts.len() + choices.len()))?;
                    let fork = || Branch { parts: branch.parts.clone(), types: branch.types };
                    unfinished.extend(
                        options.iter().rev().map(|option| (fork(), vec![option], choices.clone())),
                    );
                }
            }
        }
        Ok(branches)
    }

    /// The properties that a branch lists or requires.
    pub fn properties<'a>(&self, branch: &Branch<'a>) -> Result<Vec<Property<'a>>, Error> {
        let (mut keys, mut required) = (Vec::new(), std::collections::HashSet::new());
        for part in &branch.parts {
            let own = list(&part["required"]).iter().filter_map(Value::as_str);
            let listed = part["properties"].as_object().into_iter().flat_map(Map::keys);
            let before = keys.len();
            keys.extend(listed.map(String::as_str).chain(own.clone()));
            let bytes: usize = keys[before..].iter().map(|key| 32 + key.len()).sum();
            self.steps.add(bytes / 8 * branch.parts.len())?;
            required.extend(own);
        }
        let mut seen = std::collections::HashSet::new();
        keys.retain(|key| seen.insert(*key));
        let property = |key| {
            let of_part =
                |part: &&'a Value| part["properties"].get(key).or_else(|| for_unlisted(part));
            let schemas = branch.parts.iter().filter_map(of_part).collect();
            Property { key, is_required: required.contains(key), schemas }
        };
        Ok(keys.into_iter().map(property).collect())
    }
}

/// The schema that `part` applies to all unlisted properties, if a single one applies to them all.
pub fn for_unlisted(part: &Value) -> Option<&Value> {
    part.get("additionalProperties").filter(|_| part.get("patternProperties").is_none())
}

/// The allowed values, if `part` lists them with `const` or `enum`.
pub fn choices(part: &Value) -> Option<&[Value]> {
    part.get("const").map(std::slice::from_ref).or(part["enum"].as_array().map(Vec::as_slice))
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn own_types(schema: &Value) -> Types {
    let union = |values: &[Value], types: fn(&Value) -> Types| {
        values.iter().map(types).fold(Types::NONE, Types::or)
    };
    let declared = match &schema["type"] {
        _ if schema == false => Types::NONE,
        Value::Array(names) => union(names, Types::named),
        name => Types::named(name),
    };
    declared.and(choices(schema).map_or(Types::ALL, |values| union(values, Types::of)))
}
