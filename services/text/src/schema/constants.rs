//! Which of the values in `const` and `enum` the rest of their schema allows.

use serde_json::{Map, Value};

use super::branch::{Branch, Reader, identity, type_of};
use super::members::Members;
use super::number::Numbers;
use super::string::Strings;
use super::{array, object};

/// The budget's steps for an item or a property of a constant.
const MEMBER_STEPS: usize = 20;

pub fn satisfying<'a>(
    mut constants: Vec<&'a Value>,
    branch: &Branch<'a>,
    reader: &mut Reader<'a>,
) -> Vec<&'a Value> {
    if constants.iter().any(|value| value.is_number()) {
        let numbers = Numbers::read(branch, false, reader);
        constants.retain(|value| value.as_f64().is_none_or(|number| numbers.contains(number)));
        if constants.iter().filter_map(|value| value.as_f64()).any(|x| !numbers.is_sure_of(x)) {
            reader.skip("enum");
        }
    }
    if constants.iter().any(|value| value.is_string()) {
        let is_allowed = Strings::read(branch, reader).matcher("pattern", reader);
        constants.retain(|value| value.as_str().is_none_or(&is_allowed));
    }
    constants.retain(|value| match value {
        Value::Array(items) => allows_array(items, branch, reader),
        Value::Object(fields) => allows_object(fields, branch, reader),
        _ => true,
    });
    constants
}

/// Whether a part of a constant satisfies all of `schemas`. Past the budget, it is taken to.
fn allows<'a>(value: &'a Value, schemas: &[&'a Value], reader: &mut Reader<'a>) -> bool {
    let branches = reader.branches(schemas);
    let weight = reader.weight_of(&branches);
    let own = identity(value);
    if !reader.spend(MEMBER_STEPS + weight + own.len() / 8) {
        return true;
    }
    if branches.iter().any(|branch| !branch.choices.is_empty()) {
        reader.skip("oneOf");
    }
    branches.iter().any(|branch| {
        let is_listed =
            |listed: Vec<&Value>| listed.into_iter().any(|other| identity(other) == own);
        reader.types(branch) & type_of(value) != 0
            && reader.constants(branch).is_none_or(is_listed)
            && !satisfying(vec![value], branch, reader).is_empty()
    })
}

fn allows_array<'a>(items: &'a [Value], branch: &Branch<'a>, reader: &mut Reader<'a>) -> bool {
    if !reader.spend(branch.parts.len() * (1 + items.len())) {
        return true;
    }
    let parts = Vec::from_iter(branch.parts.iter().copied().map(array::items));
    array::length(branch, reader).contains(items.len())
        && items.iter().enumerate().all(|(index, item)| {
            let schemas = parts.iter().filter_map(|(leading, rest)| leading.get(index).or(*rest));
            allows(item, &Vec::from_iter(schemas), reader)
        })
}

fn allows_object<'a>(
    fields: &'a Map<String, Value>,
    branch: &Branch<'a>,
    reader: &mut Reader<'a>,
) -> bool {
    let weight = reader.weight_of(std::slice::from_ref(branch));
    let members = reader.spend(weight).then(|| Members::read(branch, 2, reader));
    let Some(members) = members.flatten() else { return true };
    object::skip_unenforced(branch, &members, reader);
    reader.count(branch, ["minProperties", "maxProperties"]).contains(fields.len())
        && members.required.iter().all(|name| fields.contains_key(*name))
        && fields.iter().all(|(name, value)| allows(value, &members.schemas_of(name), reader))
}
