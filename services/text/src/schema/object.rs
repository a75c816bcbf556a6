//! Objects: the named properties in the schema's order, then any others.

use std::collections::HashSet;

use serde_json::Value;

use super::branch::{Branch, Count, Reader, allows_all};
use super::budget::{CONTRADICTION, TOO_LARGE};
use super::cfg::{Punctuation, Rules, Sequence, Symbol, quoted};
use super::members::{MAX_OPTIONAL, Members};
use super::string::Strings;

/// The budget's steps for a named property.
const PROPERTY_STEPS: usize = 60;

/// How an object's properties are written.
pub trait Syntax {
    fn punctuation(&self, rules: &mut Rules<'_>) -> Punctuation;

    /// What lies between a key and its value.
    fn colon(&self, rules: &mut Rules<'_>) -> Symbol;

    /// The Lark terminal for one key.
    fn named_key(&self, name: &str) -> String;

    /// The Lark terminal for any of `keys`, unless there is none. If it is too complex, `keyword` is skipped.
    fn keys(&self, keys: Strings, keyword: &'static str, reader: &mut Reader<'_>)
    -> Option<String>;

    /// A value that satisfies `schemas`, of the property `name` or of an unnamed one.
    fn value<'a>(
        &self,
        name: Option<&str>,
        schemas: Vec<&'a Value>,
        reader: &mut Reader<'a>,
        rules: &mut Rules<'a>,
    ) -> Symbol;
}

pub struct Json;

impl Syntax for Json {
    fn punctuation(&self, rules: &mut Rules<'_>) -> Punctuation {
        rules.punctuation(['{', '}'])
    }

    fn colon(&self, rules: &mut Rules<'_>) -> Symbol {
        rules.colon()
    }

    fn named_key(&self, name: &str) -> String {
        quoted(&Value::from(name).to_string())
    }

    fn keys(
        &self,
        keys: Strings,
        keyword: &'static str,
        reader: &mut Reader<'_>,
    ) -> Option<String> {
        keys.terminal(keyword, reader)
    }

    fn value<'a>(
        &self,
        _: Option<&str>,
        schemas: Vec<&'a Value>,
        _: &mut Reader<'a>,
        rules: &mut Rules<'a>,
    ) -> Symbol {
        Symbol::Rule(rules.value(schemas))
    }
}

pub fn skip_unenforced<'a>(branch: &Branch<'a>, members: &Members<'a>, reader: &mut Reader<'a>) {
    let is_required =
        |name: &Value| name.as_str().is_some_and(|name| members.required.contains(name));
    let always_holds = |(name, needs): (&String, &Value)| {
        allows_all(needs)
            || needs.as_array().is_some_and(|names| names.iter().all(is_required))
            || members.forbids(name)
    };
    for keyword in ["dependencies", "dependentRequired", "dependentSchemas"] {
        reader.skip_unless(branch, keyword, |all| {
            all.as_object().is_some_and(|all| all.iter().all(always_holds))
        });
    }
    let is_closed = branch.parts.iter().all(|part| {
        part.get("unevaluatedProperties").is_none() || part.get("additionalProperties").is_some()
    });
    reader.skip_unless(branch, "unevaluatedProperties", |schema| is_closed || allows_all(schema));
}

/// About how many keys the objects of a branch may begin with.
pub fn first_keys(branch: &Branch<'_>) -> usize {
    let required = branch.all("required").filter_map(Value::as_array).flatten();
    let required = HashSet::<&str>::from_iter(required.filter_map(Value::as_str));
    let names = branch.all("properties").filter_map(Value::as_object).flat_map(|all| all.keys());
    let is_object = branch.all("properties").next().is_some();
    usize::from(is_object)
        + names.take(MAX_OPTIONAL).take_while(|name| !required.contains(name.as_str())).count()
}

pub fn alternatives<'a>(
    branch: &Branch<'a>,
    syntax: &impl Syntax,
    reader: &mut Reader<'a>,
    rules: &mut Rules<'a>,
) -> Vec<Sequence> {
    let Some(mut members) = Members::read(branch, PROPERTY_STEPS, reader) else {
        return alternatives(&Branch::default(), syntax, reader, rules);
    };
    skip_unenforced(branch, &members, reader);
    let colon = syntax.colon(rules);
    let mut unnamed = Vec::new();
    for (keys, schemas) in members.unnamed(reader) {
        if let Some(key) = syntax.keys(keys, "patternProperties", reader) {
            unnamed.push(vec![
                rules.terminal(key),
                colon,
                syntax.value(None, schemas, reader, rules),
            ]);
        }
    }
    let surplus = members.take_surplus();
    if !surplus.is_empty() {
        reader.skip(TOO_LARGE);
        let key = syntax.keys(Strings::among(&surplus), TOO_LARGE, reader);
        unnamed.extend(key.map(|key| {
            vec![rules.terminal(key), colon, syntax.value(None, Vec::new(), reader, rules)]
        }));
    }
    let count = property_count(branch, &members, !unnamed.is_empty(), reader);
    let unnamed = Symbol::Rule(rules.add(unnamed));

    // For each count of properties so far, the rule for all that may follow. Counts that no limit
    // tells apart share a rule, but none differs from some in its comma.
    let top = count.max.unwrap_or(count.min).max(1);
    let marks = syntax.punctuation(rules);
    let comma_after = |written: usize| (written > 0).then_some(marks.comma).into_iter();
    let has_room = |written: usize| count.max.is_none_or(|max| written < max);
    let another = rules.add(vec![vec![marks.comma, unnamed]]);
    let mut rests = Vec::from_iter((0..=top).map(|written| {
        let mut endings = Vec::new();
        if written >= count.min {
            endings.push(vec![if written > 0 { marks.close } else { marks.close_empty }]);
        }
        if has_room(written) && count.max.is_none_or(|max| count.min <= max) {
            let min = count.min.saturating_sub(written + 1);
            let others =
                Symbol::Repeat { rule: another, min, max: count.max.map(|max| max - written - 1) };
            endings.push(comma_after(written).chain([unnamed, others, marks.close]).collect());
        }
        Symbol::Rule(rules.add(endings))
    }));
    for name in members.names.clone().into_iter().rev() {
        let mut schemas = members.schemas_of(name);
        if reader.relaxes && members.required.contains(name) && members.forbids(name) {
            reader.skip(CONTRADICTION);
            schemas.retain(|schema| **schema != false);
        }
        let key = rules.terminal(syntax.named_key(name));
        let member = [key, colon, syntax.value(Some(name), schemas, reader, rules)];
        rests = Vec::from_iter((0..=top).map(|written| {
            let rest = rests[top.min(written + 1)];
            let with = has_room(written)
                .then(|| comma_after(written).chain(member).chain([rest]).collect());
            let without = (!members.required.contains(name)).then(|| vec![rests[written]]);
            Symbol::Rule(rules.add(with.into_iter().chain(without).collect()))
        }));
    }
    vec![vec![marks.open, rests[0]]]
}

/// The limits on the number of properties that have to be counted for, and can be.
fn property_count<'a>(
    branch: &Branch<'a>,
    members: &Members<'a>,
    has_unnamed: bool,
    reader: &mut Reader<'a>,
) -> Count {
    let Count { min, max } = reader.count(branch, ["minProperties", "maxProperties"]);
    let count = Count {
        min: if min > members.required.len() { min } else { 0 },
        max: max.filter(|max| has_unnamed || *max < members.names.len()),
    };
    // A grammar cannot keep an unnamed key from being written twice.
    if has_unnamed && count.min > members.required.len() + 1 {
        reader.skip("minProperties");
    }
    let counts = count.max.unwrap_or(count.min).saturating_sub(1);
    if reader.spend(counts * (1 + members.names.len()) * PROPERTY_STEPS) {
        count
    } else {
        Count::default()
    }
}
