//! The alternatives of a rule: for each branch, its constants or else one for each type.

use std::sync::LazyLock;

use serde_json::{Value, json};

use super::branch::{
    ANY, ARRAY, BOOLEAN, Branch, FRACTION, INTEGER, NULL, OBJECT, Reader, STRING, Types,
};
use super::budget::{CONTRADICTION, TOO_LARGE};
use super::cfg::{Rules, Sequence, quoted};
use super::members::MAX_OPTIONAL;
use super::number::Numbers;
use super::string::Strings;
use super::{array, constants, object, one_of};

/// The budget's steps for a branch, and for each schema in it.
const BRANCH_STEPS: usize = 10;

static ONLY_OBJECTS: LazyLock<Value> = LazyLock::new(|| json!({"type": "object"}));

/// The options of a `oneOf` often describe objects and omit their `type`. Any other value would satisfy
/// several of them, and so is ruled out.
fn narrow_to_objects<'a>(branches: &mut [Branch<'a>], reader: &mut Reader<'a>) {
    let is_untyped_object = |branch: &Branch<'a>| {
        let describes_object =
            branch.all("properties").chain(branch.all("required")).next().is_some();
        let lists_values = branch.all("enum").chain(branch.all("const")).next().is_some();
        describes_object
            && !lists_values
            && !branch.choices.is_empty()
            && reader.types(branch) == ANY
    };
    if branches.len() > 1 && branches.iter().all(is_untyped_object) {
        branches.iter_mut().for_each(|branch| branch.parts.push(&ONLY_OBJECTS));
    }
}

pub fn alternatives<'a>(
    schemas: &[&'a Value],
    reader: &mut Reader<'a>,
    rules: &mut Rules<'a>,
) -> Vec<Sequence> {
    let mut branches = reader.branches(schemas);
    let size: usize = branches.iter().map(|branch| 1 + branch.parts.len()).sum();
    let steps = BRANCH_STEPS * size + reader.weight_of(&branches);
    let is_too_wide = || branches.iter().map(object::first_keys).sum::<usize>() > 2 * MAX_OPTIONAL;
    if !schemas.is_empty() && (!reader.spend(steps) || is_too_wide()) {
        reader.skip(TOO_LARGE);
        let types = branches.iter().fold(0, |all, branch| all | reader.types(branch));
        return of_types(types, &Branch::default(), reader, rules);
    }
    narrow_to_objects(&mut branches, reader);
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
        for value in constants::satisfying(constants, branch, reader) {
            match value {
                Value::Array(_) | Value::Object(_) => alternatives.push(constant(value, rules)),
                _ => scalars.push(quoted(&value.to_string())),
            }
        }
    }
    if !scalars.is_empty() {
        alternatives.push(vec![rules.terminal(scalars.join(" | "))]);
    }
    if alternatives.is_empty() && reader.relaxes && !branches.is_empty() {
        reader.skip(CONTRADICTION);
        let types = branches.iter().fold(0, |all, branch| all | reader.types(branch));
        return of_types(if types == 0 { ANY } else { types }, &Branch::default(), reader, rules);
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
        alternatives.extend(object::alternatives(branch, &object::Json, reader, rules));
    }
    alternatives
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
