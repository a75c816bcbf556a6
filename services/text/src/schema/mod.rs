//! JSON schemas as context-free grammars, in llguidance's Lark syntax.
//!
//! llguidance has a compiler for schemas, but its time grows with the square of an object's width or
//! worse, and its grammars have dead ends. This one works within a [`Budget`], and keeps only rules
//! that can be completed. Each rule stands for the values that satisfy a list of subschemas together.
//!
//! A keyword is either enforced, so that every answer satisfies it, or recorded as skipped.

mod argument_types;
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
mod xml;

use std::collections::BTreeSet;

use serde_json::Value;

pub(crate) use self::argument_types::{ToolTypes, ValueTypes};
pub(crate) use self::budget::Budget;
pub(crate) use self::budget::TOO_LARGE;
pub(crate) use self::cfg::{Rules, Symbol, Terminals, quoted};
pub(crate) use self::expression::{escaped_in_json, has_long_optional_run, in_json, pattern_of};
pub(crate) use self::pattern::Pattern;

use self::argument_types::ArgumentTypes;
use self::branch::Reader;
use self::budget::CONTRADICTION;
use crate::xml_syntax::XmlSyntax;

/// How the value that a schema describes is written.
#[derive(Clone, Copy)]
pub(crate) enum Notation<'a> {
    Json,
    /// As the arguments of [an XML call](xml), with the tag that ends the call.
    XmlArguments(&'static XmlSyntax, &'a ArgumentTypes),
}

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
    notation: Notation<'_>,
    is_strict: bool,
    budget: &mut Budget,
    terminals: &mut Terminals,
) -> Compiled {
    let exact = read(schema, name, notation, Reader::new(schema, budget), terminals);
    if exact.rules.is_some() || is_strict || *schema == false {
        return exact;
    }
    let mut reader = Reader::new(schema, budget);
    reader.relaxes = true;
    let relaxed = read(schema, name, notation, reader, terminals);
    if relaxed.rules.is_some() {
        return relaxed;
    }
    // Such as an object that requires itself.
    let root_type = Value::from_iter(schema.get("type").map(|kind| ("type", kind.clone())));
    let rules = read(&root_type, name, notation, Reader::new(&root_type, budget), terminals).rules;
    Compiled { rules, skipped: [CONTRADICTION].into() }
}

fn read<'a>(
    schema: &'a Value,
    name: &str,
    notation: Notation<'_>,
    mut reader: Reader<'a>,
    terminals: &mut Terminals,
) -> Compiled {
    let mut rules = Rules::default();
    let root = match notation {
        Notation::Json => rules.value(vec![schema]),
        Notation::XmlArguments(syntax, types) => {
            let alternatives = xml::alternatives(schema, syntax, types, &mut reader, &mut rules);
            rules.add(alternatives)
        }
    };
    // Breadth first, so that a schema that is too large loses its deepest parts.
    while let Some((rule, schemas)) = rules.next_undefined() {
        let alternatives = values::alternatives(&schemas, &mut reader, &mut rules);
        rules.define(rule, alternatives);
    }
    Compiled { rules: rules.to_lark(root, name, terminals), skipped: reader.skipped }
}
