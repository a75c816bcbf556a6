//! JSON schemas as context-free grammars, in llguidance's Lark syntax.
//!
//! llguidance has a compiler for schemas, but its time grows with the square of an object's width or
//! worse, and its grammars have dead ends. This one works within a [`Budget`], and keeps only rules
//! that can be completed. Each rule stands for the values that satisfy a list of subschemas together.
//!
//! A keyword is either enforced, so that every answer satisfies it, or recorded as skipped.

mod array;
mod branch;
mod budget;
mod cfg;
mod constants;
mod ecma;
mod expression;
mod formats;
mod members;
mod number;
mod object;
mod one_of;
mod pattern;
mod refs;
mod string;
#[cfg(test)]
mod tests;
mod values;

use std::collections::BTreeSet;

use serde_json::Value;

pub(crate) use self::budget::Budget;
pub(crate) use self::budget::TOO_LARGE;
pub(crate) use self::cfg::{Terminals, quoted};

use self::branch::Reader;
use self::budget::CONTRADICTION;
use self::cfg::Rules;

/// A schema's grammar.
pub(crate) struct Compiled {
    /// Lark rules, or `None` if no value satisfies the schema.
    pub rules: Option<String>,
    /// The keywords that it does not enforce, or [`TOO_LARGE`].
    pub skipped: BTreeSet<&'static str>,
}

/// Defines the rule `name`, and others that begin with that name. If no value satisfies a loose schema,
/// the parts that contradict themselves are left free.
pub(crate) fn compile(
    schema: &Value,
    name: &str,
    is_strict: bool,
    budget: &mut Budget,
    terminals: &mut Terminals,
) -> Compiled {
    let exact = read(schema, name, Reader::new(schema, budget), terminals);
    if exact.rules.is_some() || is_strict || *schema == false {
        return exact;
    }
    let mut reader = Reader::new(schema, budget);
    reader.relaxes = true;
    let relaxed = read(schema, name, reader, terminals);
    if relaxed.rules.is_some() {
        return relaxed;
    }
    // Such as an object that requires itself.
    let root_type = Value::from_iter(schema.get("type").map(|kind| ("type", kind.clone())));
    let rules = read(&root_type, name, Reader::new(&root_type, budget), terminals).rules;
    Compiled { rules, skipped: [CONTRADICTION].into() }
}

fn read<'a>(
    schema: &'a Value,
    name: &str,
    mut reader: Reader<'a>,
    terminals: &mut Terminals,
) -> Compiled {
    let mut rules = Rules::default();
    let root = rules.value(vec![schema]);
    // Breadth first, so that a schema that is too large loses its deepest parts.
    while let Some((rule, schemas)) = rules.next_undefined() {
        let alternatives = values::alternatives(&schemas, &mut reader, &mut rules);
        rules.define(rule, alternatives);
    }
    Compiled { rules: rules.to_lark(root, name, terminals), skipped: reader.skipped }
}
