//! Which keys an object may have, and the schemas of their values.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::branch::{Branch, Reader, STRING};
use super::expression::Matcher;
use super::string::Strings;

/// The most patterns of one object, and the most sets of them that a key can match.
const MAX_PATTERNS: usize = 24;
const MAX_CLASSES: usize = 64;
/// The most optional properties whose values are enforced. Each may come next, and the parser's work
/// for a token grows with the square of their number.
pub const MAX_OPTIONAL: usize = 1000;

/// One entry of `patternProperties`.
struct PatternProperty<'a> {
    /// The schema that has it.
    owner: &'a Value,
    keys: Strings,
    matches: Matcher,
    value: &'a Value,
}

pub struct Members<'a> {
    /// The keys that the schemas name, in order.
    pub names: Vec<&'a str>,
    pub required: HashSet<&'a str>,
    named: HashMap<&'a str, Vec<&'a Value>>,
    patterns: Vec<PatternProperty<'a>>,
    /// The schemas whose `additionalProperties` counts.
    closed: Vec<&'a Value>,
    /// What `propertyNames` allows.
    keys: Strings,
    allows_key: Matcher,
}

impl<'a> Members<'a> {
    /// `None` if the budget is too small, at `steps` for each name.
    pub fn read(branch: &Branch<'a>, steps: usize, reader: &mut Reader<'a>) -> Option<Self> {
        let properties = reader.read(branch, "properties", Value::as_object);
        let required = reader.read(branch, "required", |names| {
            names.as_array().map(Vec::as_slice).or((*names == false).then_some(&[]))
        });
        let patterned = reader.read(branch, "patternProperties", Value::as_object);
        let mut closed = branch.parts.clone();
        closed.retain(|part| part.get("additionalProperties").is_some());
        let pattern_count: usize = patterned.iter().map(|patterns| patterns.len()).sum();
        let count =
            properties.iter().map(|all| all.len()).chain(required.iter().map(|all| all.len()));
        if !reader
            .spend(count.sum::<usize>() * (steps + closed.len() + pattern_count.min(MAX_PATTERNS)))
        {
            return None;
        }

        let required = Vec::from_iter(required.into_iter().flatten().map(Value::as_str));
        if required.contains(&None) {
            reader.skip("required");
        }
        let with_schemas =
            properties.into_iter().flatten().map(|(name, value)| (name.as_str(), Some(value)));
        let mut names = Vec::new();
        let mut named: HashMap<&str, Vec<&Value>> = HashMap::new();
        for (name, schema) in
            with_schemas.chain(required.iter().flatten().map(|name| (*name, None)))
        {
            if !named.contains_key(name) {
                names.push(name);
            }
            named.entry(name).or_default().extend(schema);
        }

        let keys = property_names(branch, reader);
        let mut members = Self {
            names,
            required: required.into_iter().flatten().collect(),
            named,
            patterns: Vec::new(),
            closed,
            allows_key: keys.matcher("propertyNames", reader),
            keys,
        };
        match (pattern_count <= MAX_PATTERNS).then(|| pattern_properties(branch, reader)).flatten()
        {
            Some(patterns) => members.patterns = patterns,
            None => members.skip_patterns(reader),
        }
        Some(members)
    }

    /// Takes the optional names past [`MAX_OPTIONAL`] out of `names`.
    pub fn take_surplus(&mut self) -> Vec<&'a str> {
        let mut optional = 0;
        let is_surplus = |name: &mut &str| {
            optional += usize::from(!self.required.contains(name));
            optional > MAX_OPTIONAL && !self.required.contains(name)
        };
        self.names.extract_if(.., is_surplus).collect()
    }

    /// Without its patterns, a schema's `additionalProperties` would rule out too much.
    fn skip_patterns(&mut self, reader: &mut Reader<'a>) {
        reader.skip("patternProperties");
        self.patterns.clear();
        self.closed.retain(|part| part.get("patternProperties").is_none());
    }

    /// The schemas for a key that matches the `matched` patterns, and is `name` if that is given.
    fn schemas(&self, name: Option<&str>, matched: &[usize]) -> Vec<&'a Value> {
        let matched = || matched.iter().map(|index| &self.patterns[*index]);
        let is_additional = |part: &&&Value| {
            name.is_none_or(|name| part["properties"].get(name).is_none())
                && matched().all(|pattern| !std::ptr::eq(pattern.owner, **part))
        };
        let additional =
            self.closed.iter().filter(is_additional).map(|part| &part["additionalProperties"]);
        let named = name.and_then(|name| self.named.get(name)).into_iter().flatten().copied();
        named.chain(matched().map(|pattern| pattern.value)).chain(additional).collect()
    }

    /// The schemas that the value of this key has to satisfy.
    pub fn schemas_of(&self, name: &str) -> Vec<&'a Value> {
        if !(self.allows_key)(name) {
            return vec![&Value::Bool(false)];
        }
        let matches = self.patterns.iter().map(|pattern| (pattern.matches)(name));
        let matched = Vec::from_iter(
            matches.enumerate().filter_map(|(index, is_match)| is_match.then_some(index)),
        );
        self.schemas(Some(name), &matched)
    }

    /// Whether no object may have this key.
    pub fn forbids(&self, name: &str) -> bool {
        self.schemas_of(name).into_iter().any(|schema| *schema == false)
    }

    /// The keys that are not named, in classes whose values have the same schemas. Call it before
    /// [`Self::schemas_of`], since it may give the patterns up.
    pub fn unnamed(&mut self, reader: &mut Reader<'a>) -> Vec<(Strings, Vec<&'a Value>)> {
        let mut classes = vec![(self.keys.clone(), Vec::new())];
        for index in 0..self.patterns.len() {
            let mut split = Vec::new();
            for (keys, matched) in classes {
                let pattern = &self.patterns[index].keys;
                split.push((keys.and(pattern), [&matched[..], &[index]].concat()));
                split.push((keys.and_not(pattern), matched));
            }
            let emptiness = split.iter().map(|(keys, _)| keys.is_empty(reader));
            let Some(emptiness) =
                emptiness.collect::<Option<Vec<_>>>().filter(|_| split.len() <= MAX_CLASSES)
            else {
                self.skip_patterns(reader);
                return self.unnamed(reader);
            };
            classes = split
                .into_iter()
                .zip(emptiness)
                .filter_map(|(class, is_empty)| (!is_empty).then_some(class))
                .collect();
        }
        let with_schemas =
            classes.into_iter().map(|(keys, matched)| (keys, self.schemas(None, &matched)));
        let possible =
            with_schemas.filter(|(_, schemas)| schemas.iter().all(|schema| **schema != false));
        possible.map(|(keys, schemas)| (keys.without(&self.names), schemas)).collect()
    }
}

/// `None` if a pattern cannot be matched exactly.
fn pattern_properties<'a>(
    branch: &Branch<'a>,
    reader: &mut Reader<'a>,
) -> Option<Vec<PatternProperty<'a>>> {
    let mut all = Vec::new();
    for owner in &branch.parts {
        for (source, value) in owner["patternProperties"].as_object().into_iter().flatten() {
            let pattern = reader.pattern(source).filter(|pattern| pattern.is_exact)?;
            let keys = Strings::matching(&pattern);
            all.push(PatternProperty {
                owner,
                matches: keys.matcher("patternProperties", reader),
                keys,
                value,
            });
        }
    }
    Some(all)
}

fn property_names<'a>(branch: &Branch<'a>, reader: &mut Reader<'a>) -> Strings {
    let schemas = Vec::from_iter(branch.all("propertyNames"));
    let mut branches = reader.branches(&schemas);
    branches.retain(|branch| reader.types(branch) & STRING != 0);
    let weight = reader.weight_of(&branches);
    if !reader.spend(weight) {
        return Strings::default();
    }
    let mut listed = Vec::new();
    for branch in &branches {
        let strings = Strings::read(branch, reader);
        match reader.constants(branch) {
            Some(names) => {
                let is_allowed = strings.matcher("propertyNames", reader);
                listed.extend(
                    names.into_iter().filter_map(Value::as_str).filter(|name| is_allowed(name)),
                );
            }
            None if branches.len() == 1 => return strings,
            None => {
                reader.skip("propertyNames");
                return Strings::default();
            }
        }
    }
    if listed.iter().collect::<HashSet<_>>().len() < listed.len()
        && branches.iter().any(|branch| !branch.choices.is_empty())
    {
        reader.skip("oneOf");
    }
    Strings::among(&listed)
}
