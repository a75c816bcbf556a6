//! Flattens `$ref`, `allOf`, `anyOf` and `oneOf` into branches, each a list of plain schemas.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;

use serde_json::Value;

use super::budget::{Budget, TOO_LARGE};
use super::pattern::Pattern;
use super::refs::Refs;

/// How deep references and unions may nest without a property or an item between them.
const MAX_DEPTH: usize = 100;
/// The most branches that several unions may give together.
const MAX_PRODUCT: usize = 512;
/// No answer is this long, so a greater limit on a length rules nothing out.
const MAX_COUNT: usize = 1 << 24;

/// Each of the seven, and some twice.
const MAX_TYPE_NAMES: usize = 16;

/// A set of JSON types.
pub type Types = u8;
pub const NULL: Types = 1;
pub const BOOLEAN: Types = 2;
pub const INTEGER: Types = 4;
/// Numbers that are not whole.
pub const FRACTION: Types = 8;
pub const STRING: Types = 16;
pub const ARRAY: Types = 32;
pub const OBJECT: Types = 64;
pub const ANY: Types = 127;

pub fn type_of(value: &Value) -> Types {
    match value {
        Value::Null => NULL,
        Value::Bool(_) => BOOLEAN,
        Value::Number(number) if number.as_f64().is_some_and(|x| x.fract() == 0.0) => INTEGER,
        Value::Number(_) => FRACTION,
        Value::String(_) => STRING,
        Value::Array(_) => ARRAY,
        Value::Object(_) => OBJECT,
    }
}

fn types_named(names: &Value) -> Option<Types> {
    match names.as_array() {
        Some(names) if names.len() > MAX_TYPE_NAMES => None,
        Some(names) => names.iter().try_fold(0, |all, name| Some(all | type_named(name)?)),
        None => type_named(names),
    }
}

/// The types that a `not` rules out, if it says nothing else.
fn negated_types(schema: &Value) -> Option<Types> {
    let types = types_named(schema.get("type")?)?;
    // No rule stands for fractions alone.
    let splits_numbers = types & (INTEGER | FRACTION) == INTEGER;
    (schema.as_object()?.len() == 1 && !splits_numbers).then_some(types)
}

/// The steps for reading a schema's own keywords once, without its subschemas.
fn weight(schema: &Value) -> usize {
    let text = |text: &str| 1 + text.len() / 32;
    let of_keyword = |(keyword, value): (&String, &Value)| match (keyword.as_str(), value) {
        ("const" | "enum" | "required", _) => 1 + value.to_string().len() / 8,
        ("$ref" | "pattern", Value::String(source)) => text(source),
        ("properties" | "patternProperties", Value::Object(all)) => {
            all.keys().map(|key| text(key)).sum()
        }
        ("dependencies" | "dependentRequired" | "dependentSchemas", _) => {
            value.to_string().len() / 8
        }
        _ => 1,
    };
    1 + schema.as_object().into_iter().flatten().map(of_keyword).sum::<usize>()
}

fn type_named(name: &Value) -> Option<Types> {
    Some(match name.as_str()? {
        "null" => NULL,
        "boolean" => BOOLEAN,
        "integer" => INTEGER,
        "number" => INTEGER | FRACTION,
        "string" => STRING,
        "array" => ARRAY,
        "object" => OBJECT,
        _ => return None,
    })
}

/// The same text for values that JSON Schema counts as equal, such as 1 and 1.0.
pub fn identity(value: &Value) -> String {
    match value.as_f64().filter(|_| value.is_f64()) {
        Some(number) => (number + 0.0).to_string(),
        None => {
            let mut sorted = value.clone();
            sorted.sort_all_objects();
            sorted.to_string()
        }
    }
}

/// Whether a schema has nothing but annotations.
pub fn allows_all(schema: &Value) -> bool {
    let is_annotation =
        |name: &String| ["title", "description", "$comment"].contains(&name.as_str());
    *schema == true || schema.as_object().is_some_and(|keywords| keywords.keys().all(is_annotation))
}

/// One way to satisfy a schema.
#[derive(Clone, Default)]
pub struct Branch<'a> {
    /// All of these hold, apart from the keywords that have been flattened.
    pub parts: Vec<&'a Value>,
    /// Each `oneOf` on the way here, with the option that was taken.
    pub choices: Vec<(*const Value, usize)>,
}

impl<'a> Branch<'a> {
    /// The keyword's value in each part that has it.
    pub fn all(&self, keyword: &'static str) -> impl Iterator<Item = &'a Value> {
        self.parts.iter().filter_map(move |part| part.get(keyword))
    }
}

/// The least and the most of a length.
#[derive(Clone, Copy, Default)]
pub struct Count {
    pub min: usize,
    pub max: Option<usize>,
}

impl Count {
    pub fn contains(self, length: usize) -> bool {
        self.min <= length && self.max.is_none_or(|max| length <= max)
    }
}

/// Reads one document's keywords, and records those that will not be enforced.
pub struct Reader<'a> {
    refs: Refs<'a>,
    budget: &'a mut Budget,
    patterns: HashMap<&'a str, Option<Rc<Pattern>>>,
    weights: HashMap<*const Value, usize>,
    /// Whether a part that no value satisfies is left free.
    pub relaxes: bool,
    pub skipped: BTreeSet<&'static str>,
}

impl<'a> Reader<'a> {
    pub fn new(root: &'a Value, budget: &'a mut Budget) -> Self {
        Self {
            refs: Refs::new(root),
            budget,
            patterns: HashMap::new(),
            weights: HashMap::new(),
            relaxes: false,
            skipped: BTreeSet::new(),
        }
    }

    pub fn skip(&mut self, keyword: &'static str) {
        self.skipped.insert(keyword);
    }

    /// Whether the budget has that many steps. If not, the caller enforces less.
    pub fn spend(&mut self, steps: usize) -> bool {
        let is_paid = self.budget.spend(steps);
        self.skipped.extend((!is_paid).then_some(TOO_LARGE));
        is_paid
    }

    fn weight(&mut self, schema: &Value) -> usize {
        *self.weights.entry(schema).or_insert_with(|| weight(schema))
    }

    /// The steps for reading or copying these branches once.
    pub fn weight_of(&mut self, branches: &[Branch<'a>]) -> usize {
        let parts = branches.iter().flat_map(|branch| &branch.parts);
        branches.len() + parts.map(|part| self.weight(part)).sum::<usize>()
    }

    /// Returns steps that were spent and not needed.
    pub fn refund(&mut self, steps: usize) {
        self.budget.0 += steps;
    }

    /// The keyword's values in a branch. One that `read` rejects is skipped.
    pub fn read<T>(
        &mut self,
        branch: &Branch<'a>,
        keyword: &'static str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Vec<T> {
        let values = Vec::from_iter(branch.all(keyword).map(read));
        self.skipped.extend(values.iter().any(Option::is_none).then_some(keyword));
        values.into_iter().flatten().collect()
    }

    /// Skips a keyword that is never enforced, unless each of its values `rules_out_nothing`.
    pub fn skip_unless(
        &mut self,
        branch: &Branch<'a>,
        keyword: &'static str,
        rules_out_nothing: impl Fn(&Value) -> bool,
    ) {
        self.read(branch, keyword, |value| rules_out_nothing(value).then_some(()));
    }

    pub fn count(&mut self, branch: &Branch<'a>, [min, max]: [&'static str; 2]) -> Count {
        let whole = |value: &Value| {
            value.as_f64().filter(|x| *x >= 0.0 && x.fract() == 0.0).map(|x| x as usize)
        };
        let mins = self.read(branch, min, |value| whole(value).filter(|min| *min <= MAX_COUNT));
        let maxes = self.read(branch, max, whole);
        Count {
            min: mins.into_iter().max().unwrap_or(0),
            max: maxes.into_iter().min().filter(|max| *max <= MAX_COUNT),
        }
    }

    /// `None` if it cannot be read, or not within the budget.
    pub fn pattern(&mut self, source: &'a str) -> Option<Rc<Pattern>> {
        if !self.patterns.contains_key(source) {
            let pattern = self.spend(Pattern::cost(source)).then(|| Pattern::parse(source));
            self.patterns.insert(source, pattern.flatten().map(Rc::new));
        }
        self.patterns[source].clone()
    }

    pub fn types(&mut self, branch: &Branch<'a>) -> Types {
        let others = branch.all("not").filter_map(negated_types).map(|types| ANY & !types);
        self.read(branch, "type", types_named)
            .into_iter()
            .chain(others)
            .fold(ANY, |all, types| all & types)
    }

    /// The values that the branch's `const`, `enum` and `type` leave, if it lists any.
    pub fn constants(&mut self, branch: &Branch<'a>) -> Option<Vec<&'a Value>> {
        let mut lists = self.read(branch, "enum", |values| values.as_array().map(Vec::as_slice));
        lists.extend(branch.all("const").map(std::slice::from_ref));
        let size = |value: &Value| 10 + value.to_string().len() / 4;
        let weight = self.weight_of(std::slice::from_ref(branch));
        let has_steps = !lists.is_empty() && self.spend(weight);
        if !has_steps || !self.spend(lists.iter().copied().flatten().map(size).sum()) {
            return None;
        }
        let types = self.types(branch);
        let (first, others) = lists.split_first()?;
        let mut values = Vec::from_iter(first.iter().filter(|value| type_of(value) & types != 0));
        for other in others {
            let allowed = HashSet::<String>::from_iter(other.iter().map(identity));
            values.retain(|value| allowed.contains(&identity(value)));
        }
        Some(values)
    }

    /// The ways to satisfy all of `schemas`.
    pub fn branches(&mut self, schemas: &[&'a Value]) -> Vec<Branch<'a>> {
        let start = vec![Branch::default()];
        schemas.iter().fold(start, |branches, schema| self.apply(branches, schema, &mut Vec::new()))
    }

    /// Narrows each of `branches` by `schema`. `path` has the schemas that led to it.
    fn apply(
        &mut self,
        mut branches: Vec<Branch<'a>>,
        schema: &'a Value,
        path: &mut Vec<*const Value>,
    ) -> Vec<Branch<'a>> {
        let Some(keywords) = schema.as_object() else {
            self.skipped.extend((!schema.is_boolean()).then_some("subschema"));
            branches.retain(|_| *schema != false);
            return branches;
        };
        if path.contains(&std::ptr::from_ref(schema)) || path.len() == MAX_DEPTH {
            self.skip("$ref");
            return branches;
        }
        let weight = self.weight(schema);
        let is_paid = self.spend(branches.len() * weight);
        if !is_paid || !keywords.contains_key("properties") {
            branches.iter_mut().for_each(|branch| branch.parts.push(schema));
        }
        if !is_paid {
            return branches;
        }
        path.push(schema);
        for (keyword, value) in keywords {
            match (keyword.as_str(), value.as_array()) {
                // Properties keep the order in which the schema has them.
                ("properties", _) => {
                    branches.iter_mut().for_each(|branch| branch.parts.push(schema))
                }
                ("$ref", _) => match self.refs.target(schema) {
                    Some(target) => branches = self.apply(branches, target, path),
                    None => self.skip("$ref"),
                },
                ("allOf", Some(parts)) if self.spend(parts.len()) => {
                    branches =
                        parts.iter().fold(branches, |so_far, part| self.apply(so_far, part, path));
                }
                ("anyOf" | "oneOf", Some(options)) if self.can_split(&branches, options.len()) => {
                    let mut united = Vec::new();
                    for (index, option) in options.iter().enumerate() {
                        let mut copies = branches.clone();
                        if keyword == "oneOf" {
                            copies.iter_mut().for_each(|copy| copy.choices.push((value, index)));
                        }
                        united.extend(self.apply(copies, option, path));
                    }
                    branches = united;
                }
                ("not", _) if allows_all(value) => branches.clear(),
                ("not", _) if *value == false || negated_types(value).is_some() => {}
                ("if", _)
                    if ["then", "else"]
                        .iter()
                        .all(|name| schema.get(name).is_none_or(allows_all)) => {}
                (keyword, _) => {
                    let unenforced =
                        ["allOf", "anyOf", "oneOf", "not", "if", "$dynamicRef", "$recursiveRef"];
                    self.skipped.extend(unenforced.into_iter().find(|name| *name == keyword));
                }
            }
        }
        path.pop();
        branches
    }

    fn can_split(&mut self, branches: &[Branch<'a>], options: usize) -> bool {
        let size = self.weight_of(branches);
        (branches.len() <= 1 || branches.len() * options <= MAX_PRODUCT)
            && self.spend(size * options)
    }
}
