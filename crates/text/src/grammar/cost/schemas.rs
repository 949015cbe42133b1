//! Estimates the cost of compiling a JSON schema.
//!
//! The compiler intersects a schema's keywords with its `allOf`, `anyOf`, `enum` and `$ref`, and
//! copies both operands each time, so a few lines can expand exponentially. This module performs
//! the same intersections on outlines, which are simplified schemas that are shared instead of
//! copied. It adds up the size of each copy that the compiler would make.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use serde_json::{Map, Value};
use wingbeat_core::Error;

use super::{Cost, regex_steps, too_complex};
use crate::grammar::schema;
use crate::grammar::schema::LIMITING;

/// The maximum nesting depth of schemas, including through references.
const MAX_DEPTH: usize = 500;
const STEPS_PER_NODE: usize = 4;
/// The compiler checks that a pattern can match, and turns bounds into patterns.
const STEPS_PER_PATTERN: usize = 200;
const STEPS_PER_BOUND: usize = 20;

pub fn add(cost: &mut Cost, root: &Value) -> Result<(), Error> {
    let mut walk = Walk {
        cost,
        resources: vec![root],
        anchors: Vec::new(),
        targets: HashMap::new(),
        depth: 0,
    };
    walk.index(root, true);
    let outline = walk.outline(root)?;
    walk.cost.add(outline.steps)
}

struct Outline<'a> {
    form: Form<'a>,
    /// The size of one copy, and the cost of turning it into rules.
    nodes: usize,
    steps: usize,
}

type Shared<'a> = Rc<Outline<'a>>;

enum Form<'a> {
    Any,
    /// A schema that does not constrain any properties or items.
    Plain,
    Reference(&'a str),
    Union {
        options: Vec<Shared<'a>>,
        is_exclusive: bool,
    },
    Container(Container<'a>),
}

#[derive(Clone, Default)]
struct Container<'a> {
    /// The schemas of listed properties, and of the first items.
    listed: BTreeMap<Part<'a>, Shared<'a>>,
    /// The schemas that may apply to any other property or item.
    others: Vec<Shared<'a>>,
    patterns: Vec<&'a str>,
    counts_properties: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Part<'a> {
    Property(&'a str),
    Item(usize),
}

struct Walk<'a, 'c> {
    cost: &'c mut Cost,
    /// The root and the schemas with an `$id`. A reference may point into any of them.
    resources: Vec<&'a Value>,
    anchors: Vec<(&'a str, &'a Value)>,
    /// A target is `None` while its outline is being built.
    targets: HashMap<&'a str, Option<Shared<'a>>>,
    depth: usize,
}

impl<'a> Walk<'a, '_> {
    fn index(&mut self, value: &'a Value, is_root: bool) {
        let names =
            |keys: [&'static str; 2]| keys.into_iter().filter_map(|key| value[key].as_str());
        self.resources.extend(names(["$id", "id"]).filter(|_| !is_root).take(1).map(|_| value));
        let anchors = names(["$id", "id"]).filter_map(|id| id.strip_prefix('#'));
        self.anchors
            .extend(anchors.chain(names(["$anchor", "$dynamicAnchor"])).map(|name| (name, value)));
        let members = value.as_object().into_iter().flat_map(Map::values);
        members
            .chain(value.as_array().into_iter().flatten())
            .for_each(|part| self.index(part, false));
    }

    fn deeper<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T, Error>) -> Result<T, Error> {
        self.cost.add(1)?;
        if self.depth == MAX_DEPTH {
            let problem =
                format!("has schemas that lie more than {MAX_DEPTH} deep, through references");
            return Err(Error::invalid("grammar", problem));
        }
        self.depth += 1;
        let result = work(self);
        self.depth -= 1;
        result
    }

    fn outline(&mut self, schema: &'a Value) -> Result<Shared<'a>, Error> {
        let Some(keywords) = schema.as_object() else {
            return Ok(leaf(if schema == false { Form::Plain } else { Form::Any }, 0, 0));
        };
        self.deeper(|walk| {
            let mut result = walk.own_keywords(keywords)?;
            for (keyword, value) in keywords {
                let listed = value.as_array().map_or(&[][..], Vec::as_slice);
                let operands = match keyword.as_str() {
                    "allOf" => walk.outlines(listed)?,
                    "anyOf" | "oneOf" => {
                        let options = walk.outlines(listed)?;
                        vec![walk.union(options, keyword == "oneOf")?]
                    }
                    "enum" => vec![walk.union(listed.iter().map(constant).collect(), false)?],
                    "const" => vec![constant(value)],
                    "$ref" => {
                        let uri = value.as_str().unwrap_or_default();
                        walk.target(uri)?;
                        vec![leaf(Form::Reference(uri), uri.len(), 0)]
                    }
                    _ => continue,
                };
                for operand in operands {
                    result = walk.intersect(&result, &operand)?;
                }
            }
            Ok(result)
        })
    }

    fn outlines(
        &mut self,
        schemas: impl IntoIterator<Item = &'a Value>,
    ) -> Result<Vec<Shared<'a>>, Error> {
        schemas.into_iter().map(|schema| self.outline(schema)).collect()
    }

    /// The outline of a schema without `allOf`, `anyOf`, `oneOf`, `enum`, `const` and `$ref`.
    fn own_keywords(&mut self, keywords: &'a Map<String, Value>) -> Result<Shared<'a>, Error> {
        let (mut container, mut bytes, mut steps) = (Container::default(), 0, 0);
        let mut is_any = true;
        for (keyword, value) in keywords {
            let keyword = keyword.as_str();
            let members = value.as_object().into_iter().flatten();
            match (keyword, value) {
                ("allOf" | "anyOf" | "oneOf" | "enum" | "const" | "$ref", _) => continue,
                ("$defs" | "definitions" | "$schema" | "$id" | "x-guidance", _) => continue,
                _ if schema::is_annotation(keyword) => continue,
                ("properties", _) => {
                    for (name, schema) in members {
                        container.listed.insert(Part::Property(name), self.outline(schema)?);
                    }
                }
                ("patternProperties", _) => {
                    container.patterns.extend(members.clone().map(|(pattern, _)| pattern.as_str()));
                    container.others.extend(self.outlines(members.map(|(_, schema)| schema))?);
                }
                ("prefixItems" | "items", Value::Array(items)) => {
                    container.listed.extend((0..).map(Part::Item).zip(self.outlines(items)?));
                }
                ("additionalProperties" | "additionalItems" | "items", _) => {
                    container.others.push(self.outline(value)?);
                }
                ("required", Value::Array(names)) => {
                    for name in names.iter().filter_map(Value::as_str) {
                        let listed = keywords.get("properties").and_then(|all| all.get(name));
                        if listed.is_none() {
                            container.listed.insert(Part::Property(name), leaf(Form::Any, 0, 0));
                        }
                    }
                }
                ("minProperties" | "maxProperties", _) => container.counts_properties = true,
                ("pattern" | "format", Value::String(text)) => {
                    bytes += text.len();
                    steps += STEPS_PER_PATTERN + regex_steps(text);
                }
                (_, Value::Number(number)) if LIMITING.contains(&keyword) => {
                    let digits =
                        number.as_f64().unwrap_or(1.0).abs().log10().abs().min(400.0) as usize;
                    steps += STEPS_PER_BOUND
                        + if number.as_u64() == Some(0) { 0 } else { digits * digits };
                }
                _ => {}
            }
            is_any = false;
        }
        if is_any {
            return Ok(leaf(Form::Any, 0, 0));
        }
        let plain = leaf(Form::Plain, bytes, steps);
        let is_container = !(container.listed.is_empty() && container.others.is_empty());
        let whole = match is_container || container.counts_properties {
            true => self.container(container, &[&plain])?,
            false => plain.clone(),
        };
        // Each listed type has its own copy of the keywords that apply to it.
        let Some(Value::Array(types)) = keywords.get("type") else { return Ok(whole) };
        let option =
            |kind: &Value| if kind == "object" || kind == "array" { &whole } else { &plain };
        let union = self.union(types.iter().map(option).cloned().collect(), false)?;
        if types.iter().filter(|kind| *kind == "object" || *kind == "array").count() > 1 {
            self.cost.add(union.steps)?;
        }
        Ok(union)
    }

    /// The outline of everything that `uri` may refer to, or `None` if that is still being built.
    fn target(&mut self, uri: &'a str) -> Result<Option<Shared<'a>>, Error> {
        if let Some(known) = self.targets.get(uri) {
            return Ok(known.clone());
        }
        self.targets.insert(uri, None);
        self.cost.add((self.resources.len() + self.anchors.len()) * (1 + uri.len() / 32))?;
        let fragment = uri.split_once('#').map_or("", |(_, fragment)| fragment);
        let pointed = self.resources.iter().filter_map(|root| schema::at_fragment(root, fragment));
        let anchored = self.anchors.iter().filter(|(name, _)| *name == fragment);
        let candidates: Vec<_> = pointed.chain(anchored.map(|(_, schema)| *schema)).collect();
        let options = self.outlines(candidates)?;
        let target = self.union(options, false)?;
        self.cost.add(target.steps)?;
        self.targets.insert(uri, Some(target.clone()));
        Ok(Some(target))
    }

    fn intersect(&mut self, one: &Shared<'a>, other: &Shared<'a>) -> Result<Shared<'a>, Error> {
        self.deeper(|walk| match ((&one.form, one), (&other.form, other)) {
            ((Form::Any, _), (_, result)) | ((_, result), (Form::Any, _)) => Ok(result.clone()),
            ((Form::Reference(uri), reference), (_, rest))
            | ((_, rest), (Form::Reference(uri), reference)) => match walk.target(uri)? {
                Some(target) => {
                    walk.copy(&target)?;
                    walk.intersect(&target, rest)
                }
                // This is a circular reference, which the compiler rejects.
                None => Ok(reference.clone()),
            },
            ((Form::Union { options, is_exclusive }, _), (_, rest))
            | ((_, rest), (Form::Union { options, is_exclusive }, _)) => {
                let narrowed = options.iter().map(|option| {
                    walk.copy(rest)?;
                    walk.intersect(option, rest)
                });
                let options = narrowed.collect::<Result<_, _>>()?;
                walk.union(options, *is_exclusive)
            }
            ((Form::Container(one), _), (Form::Container(other), _)) => walk.merge(one, other),
            ((Form::Container(container), _), (_, plain))
            | ((_, plain), (Form::Container(container), _)) => {
                walk.container(container.clone(), &[plain])
            }
            _ => Ok(Rc::new(Outline::of(Form::Plain, [one, other]))),
        })
    }

    fn merge(&mut self, one: &Container<'a>, other: &Container<'a>) -> Result<Shared<'a>, Error> {
        let mut merged = Container {
            patterns: [&one.patterns[..], &other.patterns[..]].concat(),
            counts_properties: one.counts_properties || other.counts_properties,
            ..Container::default()
        };
        for (own, opposite) in [(one, other), (other, one)] {
            let unlisted = self.any_of(&opposite.others)?;
            for (part, schema) in &own.listed {
                if !merged.listed.contains_key(part) {
                    let counterpart = opposite.listed.get(part).unwrap_or(&unlisted);
                    self.copy(counterpart)?;
                    merged.listed.insert(*part, self.intersect(schema, counterpart)?);
                }
            }
        }
        let (ones, others) = (self.any_of(&one.others)?, self.any_of(&other.others)?);
        merged.others.push(self.intersect(&ones, &others)?);
        self.container(merged, &[])
    }

    fn any_of(&mut self, schemas: &[Shared<'a>]) -> Result<Shared<'a>, Error> {
        if schemas.is_empty() {
            Ok(leaf(Form::Any, 0, 0))
        } else {
            self.union(schemas.to_vec(), false)
        }
    }

    fn copy(&mut self, outline: &Outline) -> Result<(), Error> {
        self.cost.add(outline.nodes.saturating_mul(STEPS_PER_NODE))
    }

    fn union(&mut self, options: Vec<Shared<'a>>, is_exclusive: bool) -> Result<Shared<'a>, Error> {
        if let [only] = &options[..] {
            return Ok(only.clone());
        }
        let outline = Outline::of(Form::Union { options: options.clone(), is_exclusive }, &options);
        // The options of a `oneOf` are compared in pairs.
        let comparisons = if is_exclusive { outline.nodes.saturating_pow(2) / 500 } else { 0 };
        self.cost.add(options.len() + comparisons).map(|()| Rc::new(outline))
    }

    /// `beside` holds the outlines of the schema's keywords that apply to other types.
    fn container(
        &mut self,
        container: Container<'a>,
        beside: &[&Shared<'a>],
    ) -> Result<Shared<'a>, Error> {
        let (listed, patterns) = (container.listed.len(), container.patterns.len());
        let pattern_steps: usize =
            container.patterns.iter().map(|text| 10 + regex_steps(text)).sum();
        // The compiler intersects each pair of patterns, each time copying the tables of all the
        // patterns.
        let per_pair = STEPS_PER_PATTERN + pattern_steps / 100;
        let pairs = (patterns * patterns).saturating_mul(per_pair);
        self.cost.add(pairs.saturating_add(pattern_steps + listed * (1 + patterns)))?;
        let name = |part: &Part| if let Part::Property(name) = part { name.len() } else { 0 };
        let names = leaf(Form::Plain, container.listed.keys().map(name).sum(), pattern_steps);
        let parts =
            container.listed.values().chain(&container.others).chain(beside.iter().copied());
        let Outline { nodes, steps, .. } = Outline::of(Form::Plain, parts.chain([&names]));
        // The compiler looks up the rule for each property's successors by their whole list, which
        // is quadratic. `minProperties` or `maxProperties` repeats that for each property.
        let orders = listed.saturating_pow(if container.counts_properties { 3 } else { 2 }) / 100;
        let steps = steps.saturating_add(orders).saturating_add(listed * 20);
        if steps > super::MAX_STEPS {
            return Err(too_complex());
        }
        Ok(Rc::new(Outline { form: Form::Container(container), nodes, steps }))
    }
}

impl<'a> Outline<'a> {
    fn of<'p>(form: Form<'a>, parts: impl IntoIterator<Item = &'p Shared<'a>>) -> Self
    where
        'a: 'p,
    {
        parts.into_iter().fold(Self { form, nodes: 0, steps: 0 }, |sum, part| Self {
            nodes: sum.nodes.saturating_add(part.nodes),
            steps: sum.steps.saturating_add(part.steps),
            ..sum
        })
    }
}

/// An outline with no children, which holds `bytes` of text.
fn leaf(form: Form, bytes: usize, steps: usize) -> Shared {
    Rc::new(Outline { form, nodes: 1 + bytes / 128, steps: STEPS_PER_NODE + bytes / 8 + steps })
}

/// The compiler turns each part of a constant into a schema.
fn constant(value: &Value) -> Shared<'_> {
    let listed: BTreeMap<_, _> = match value {
        Value::Object(members) => {
            members.iter().map(|(key, part)| (Part::Property(key), constant(part))).collect()
        }
        Value::Array(items) => (0..).map(Part::Item).zip(items.iter().map(constant)).collect(),
        Value::Number(_) => return leaf(Form::Plain, 0, STEPS_PER_BOUND),
        _ => return leaf(Form::Plain, value.as_str().map_or(0, str::len), 0),
    };
    let names = value.as_object().into_iter().flat_map(Map::keys).map(String::len).sum();
    let own = leaf(Form::Plain, names, listed.len().pow(2) / 100);
    let Outline { nodes, steps, .. } = Outline::of(Form::Plain, listed.values().chain([&own]));
    Rc::new(Outline {
        form: Form::Container(Container { listed, ..Container::default() }),
        nodes,
        steps,
    })
}
