//! A grammar treats `oneOf` as `anyOf`, which is right only if no value satisfies two options.

use std::collections::HashSet;

use serde_json::Value;

use super::branch::{ANY, Branch, OBJECT, Reader, Types, identity, type_of};
use super::members::Members;

/// All values that some branches allow, and perhaps more.
#[derive(Default)]
struct Outline {
    /// Any value of these types.
    open: Types,
    /// These values, by their identity, and their types.
    constants: HashSet<String>,
    constant_types: Types,
}

impl Outline {
    fn of<'a>(branches: &[Branch<'a>], reader: &mut Reader<'a>) -> Self {
        let mut outline = Self::default();
        for branch in branches {
            let Some(constants) = reader.constants(branch) else {
                outline.open |= reader.types(branch);
                continue;
            };
            outline.constants.extend(constants.iter().copied().map(identity));
            outline.constant_types =
                constants.into_iter().map(type_of).fold(outline.constant_types, |a, b| a | b);
        }
        outline
    }

    fn is_empty(&self) -> bool {
        self.open == 0 && self.constants.is_empty()
    }

    /// The types in which both may have a value.
    fn overlap(&self, other: &Self) -> Types {
        let has_same_constant = !self.constants.is_disjoint(&other.constants);
        (self.open & (other.open | other.constant_types))
            | (other.open & self.constant_types)
            | if has_same_constant { ANY } else { 0 }
    }
}

struct Alternative<'a> {
    outline: Outline,
    /// If it allows objects.
    members: Option<Members<'a>>,
}

impl<'a> Alternative<'a> {
    fn property(&self, name: &str, reader: &mut Reader<'a>) -> Outline {
        let schemas: Vec<&Value> =
            self.members.as_ref().map(|members| members.schemas_of(name)).unwrap_or_default();
        Outline::of(&reader.branches(&schemas), reader)
    }

    /// In a fixed order, since the budget may end the search.
    fn required(&self) -> Vec<&'a str> {
        let Some(members) = &self.members else { return Vec::new() };
        members.names.iter().copied().filter(|name| members.required.contains(name)).collect()
    }

    fn excludes(&self, other: &Self, reader: &mut Reader<'a>) -> bool {
        match self.outline.overlap(&other.outline) {
            0 => true,
            OBJECT => [self.required(), other.required()].concat().into_iter().any(|name| {
                reader.spend(10)
                    && self.property(name, reader).overlap(&other.property(name, reader)) == 0
            }),
            _ => false,
        }
    }

    /// The constants that tell it from others: its own, or those of its property `tag`.
    fn tags(&self, tag: &str, reader: &mut Reader<'a>) -> Option<Vec<(bool, String)>> {
        if self.outline.open == 0 && self.outline.constant_types & OBJECT == 0 {
            return Some(self.outline.constants.iter().map(|own| (false, own.clone())).collect());
        }
        let has_tag = self.outline.open == OBJECT && self.members.as_ref()?.required.contains(tag);
        let values =
            has_tag.then(|| self.property(tag, reader)).filter(|values| values.open == 0)?;
        Some(values.constants.into_iter().map(|value| (true, value)).collect())
    }
}

fn are_rivals(a: &Branch<'_>, b: &Branch<'_>) -> bool {
    a.choices
        .iter()
        .any(|(list, own)| b.choices.iter().any(|(same, other)| list == same && own != other))
}

/// Whether it can be shown that no value satisfies two options of one `oneOf`.
pub fn are_exclusive<'a>(branches: &[Branch<'a>], reader: &mut Reader<'a>) -> bool {
    if branches.iter().all(|branch| branch.choices.is_empty()) {
        return true;
    }
    let all = Vec::from_iter(branches.iter().map(|branch| {
        let outline = Outline::of(std::slice::from_ref(branch), reader);
        let members = (outline.open & OBJECT != 0).then(|| Members::read(branch, 2, reader));
        Alternative { outline, members: members.flatten() }
    }));
    // Large unions are tagged, which shows without comparing each pair.
    let tags = all.iter().map(Alternative::required).find(|names| !names.is_empty());
    for tag in tags.unwrap_or(vec![""]) {
        let mut seen = HashSet::new();
        let mut is_new = |one: &Alternative<'a>| {
            reader.spend(1)
                && one
                    .tags(tag, reader)
                    .is_some_and(|tags| tags.into_iter().all(|tag| seen.insert(tag)))
        };
        if all.iter().filter(|one| !one.outline.is_empty()).all(&mut is_new) {
            return true;
        }
    }
    (1..all.len()).all(|later| {
        all[..later].iter().zip(branches).all(|(earlier, branch)| {
            let steps = 1
                + branch.choices.len()
                + earlier.outline.constants.len().min(all[later].outline.constants.len());
            reader.spend(steps)
                && (!are_rivals(branch, &branches[later]) || earlier.excludes(&all[later], reader))
        })
    })
}
