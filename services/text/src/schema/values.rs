//! The alternatives of a rule: for each branch, its constants or else one for each type.

use serde_json::Value;

use super::branch::{
    ARRAY, BOOLEAN, Branch, FRACTION, INTEGER, NULL, OBJECT, Reader, STRING, Types,
};
use super::budget::TOO_LARGE;
use super::cfg::{Rules, Sequence, quoted};
use super::members::MAX_OPTIONAL;
use super::number::Numbers;
use super::string::Strings;
use super::{array, object, one_of};

/// The budget's steps for a branch, and for each schema in it.
const BRANCH_STEPS: usize = 10;

/// The keywords that a constant array or object is not checked against.
const STRUCTURAL: [&str; 15] = [
    "items",
    "prefixItems",
    "minItems",
    "maxItems",
    "uniqueItems",
    "contains",
    "properties",
    "required",
    "additionalProperties",
    "patternProperties",
    "propertyNames",
    "minProperties",
    "maxProperties",
    "dependencies",
    "dependentRequired",
];

pub fn alternatives<'a>(
    schemas: &[&'a Value],
    reader: &mut Reader<'a>,
    rules: &mut Rules<'a>,
) -> Vec<Sequence> {
    let branches = reader.branches(schemas);
    let size: usize = branches.iter().map(|branch| 1 + branch.parts.len()).sum();
    let is_too_wide = || branches.iter().map(object::first_keys).sum::<usize>() > 2 * MAX_OPTIONAL;
    if !schemas.is_empty() && (!reader.spend(BRANCH_STEPS * size) || is_too_wide()) {
        reader.skip(TOO_LARGE);
        let types = branches.iter().fold(0, |all, branch| all | reader.types(branch));
        return of_types(types, &Branch::default(), reader, rules);
    }
    if !one_of::are_exclusive(&branches, reader) {
        reader.skip("oneOf");
    }
    let mut alternatives = Vec::new();
    // One terminal for all, since a parser's work grows with the terminals that may come next.
    let mut scalars = Vec::new();
    for branch in &branches {
        let Some(constants) = reader.constants(branch) else {
            alternatives.extend(of_types(reader.types(branch), branch, reader, rules));
            continue;
        };
        for value in satisfying(constants, branch, reader) {
            match value {
                Value::Array(_) | Value::Object(_) => alternatives.push(constant(value, rules)),
                _ => scalars.push(quoted(&value.to_string())),
            }
        }
    }
    if !scalars.is_empty() {
        alternatives.push(vec![rules.terminal(scalars.join(" | "))]);
    }
    alternatives
}

fn of_types<'a>(
    types: Types,
    branch: &Branch<'a>,
    reader: &mut Reader<'a>,
    rules: &mut Rules<'a>,
) -> Vec<Sequence> {
    let has = |kind: Types| types & kind != 0;
    let mut terminals = Vec::new();
    terminals.extend(has(NULL).then(|| quoted("null")));
    terminals.extend(has(BOOLEAN).then(|| "/true|false/".into()));
    if has(INTEGER) {
        terminals.extend(Numbers::read(branch, !has(FRACTION), reader).terminal(reader));
    }
    if has(STRING) {
        terminals.extend(Strings::read(branch, reader).terminal("pattern", reader));
    }
    let mut alternatives =
        Vec::from_iter(terminals.into_iter().map(|lark| vec![rules.terminal(lark)]));
    if has(ARRAY) {
        alternatives.extend(array::alternatives(branch, reader, rules));
    }
    if has(OBJECT) {
        alternatives.extend(object::alternatives(branch, reader, rules));
    }
    alternatives
}

/// Those of a branch's constants that its other keywords allow.
fn satisfying<'a>(
    mut constants: Vec<&'a Value>,
    branch: &Branch<'a>,
    reader: &mut Reader<'a>,
) -> Vec<&'a Value> {
    if constants.iter().any(|value| value.is_number()) {
        let numbers = Numbers::read(branch, false, reader);
        constants.retain(|value| value.as_f64().is_none_or(|number| numbers.contains(number)));
    }
    if constants.iter().any(|value| value.is_string()) {
        let is_allowed = Strings::read(branch, reader).matcher("pattern", reader);
        constants.retain(|value| value.as_str().is_none_or(&is_allowed));
    }
    if constants.iter().any(|value| value.is_array() || value.is_object()) {
        STRUCTURAL.into_iter().for_each(|keyword| reader.skip_unless(branch, keyword, |_| false));
    }
    constants
}

fn constant(value: &Value, rules: &mut Rules<'_>) -> Sequence {
    let (brackets, members): (_, Vec<Sequence>) = match value {
        Value::Array(items) => {
            (['[', ']'], items.iter().map(|item| constant(item, rules)).collect())
        }
        Value::Object(fields) => {
            let member = |(name, value): (&String, &Value)| {
                [vec![rules.scalar(&name.as_str().into()), rules.colon()], constant(value, rules)]
                    .concat()
            };
            (['{', '}'], fields.iter().map(member).collect())
        }
        scalar => return vec![rules.scalar(scalar)],
    };
    let marks = rules.punctuation(brackets);
    let close = if members.is_empty() { marks.close_empty } else { marks.close };
    [vec![marks.open], members.join(&marks.comma), vec![close]].concat()
}
