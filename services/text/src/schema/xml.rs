//! A tool's arguments as GLM writes them: `<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>` for each.
//!
//! A string is written as it is, and any other value as JSON. llguidance's lexer is greedy, so a
//! string's terminal includes the closing tag, and no string begins as another allowed value does.

use serde_json::Value;

use super::argument_types::{ArgumentTypes, ValueTypes};
use super::branch::{Branch, OBJECT, Reader, STRING, type_of};
use super::budget::TOO_LARGE;
use super::cfg::{Punctuation, Rules, Sequence, Symbol, quoted};
use super::members::MAX_OPTIONAL;
use super::object::{self, Syntax};
use super::string::Strings;
use super::{constants, one_of};

pub(crate) const CALL_OPEN: &str = "<tool_call>";
pub(crate) const CALL_CLOSE: &str = "</tool_call>";
pub(crate) const KEY_OPEN: &str = "<arg_key>";
pub(crate) const KEY_CLOSE: &str = "</arg_key>";
pub(crate) const VALUE_OPEN: &str = "<arg_value>";
pub(crate) const VALUE_CLOSE: &str = "</arg_value>";

/// Text that does not begin as a JSON string, number, array or object does.
const NO_JSON_START: &str = r#"/([^"\[{0-9-](?s:.*))?/"#;

/// The Lark terminal for `text`, which GLM-4.5 writes on a new line and later models do not.
fn after_newline(text: &str) -> String {
    format!(r"/\n?/ {}", quoted(text))
}

/// A regex for the texts that do not contain `tag`, whose only `<` is its first character.
///
/// It has no complement, since the lexer runs out of fuel on one that comes with a `maxLength`.
fn without(tag: &str) -> String {
    let mut rest = tag[1..].chars().map(|c| regex_syntax::escape(&c.to_string())).rev();
    let last = rest.next().expect("a tag has a name");
    let innermost = format!("([^<{last}][^<]*)?");
    let unfinished = rest.fold(innermost, |later, c| format!("([^<{c}][^<]*|{c}{later})?"));
    llguidance::regex_to_lark(&format!("[^<]*(<{unfinished})*"), "")
}

/// The Lark terminal for one of `texts` and then `tag`, which the text does not contain.
fn closed_by(texts: &str, tag: &str) -> String {
    format!("({texts} & /{}/) {}", without(tag), quoted(tag))
}

struct Xml<'t>(&'t ArgumentTypes);

impl Syntax for Xml<'_> {
    fn punctuation(&self, rules: &mut Rules<'_>) -> Punctuation {
        let nothing = Symbol::Rule(rules.add(vec![Vec::new()]));
        let close = rules.terminal(after_newline(CALL_CLOSE));
        Punctuation { open: nothing, comma: nothing, close, close_empty: close }
    }

    fn colon(&self, rules: &mut Rules<'_>) -> Symbol {
        rules.terminal(after_newline(VALUE_OPEN))
    }

    fn named_key(&self, name: &str) -> String {
        after_newline(&format!("{KEY_OPEN}{name}{KEY_CLOSE}"))
    }

    fn keys(
        &self,
        keys: Strings,
        keyword: &'static str,
        reader: &mut Reader<'_>,
    ) -> Option<String> {
        let keys = keys.unquoted_terminal(keyword, reader)?;
        Some(format!("{} {}", after_newline(KEY_OPEN), closed_by(&keys, KEY_CLOSE)))
    }

    fn value<'a>(
        &self,
        name: Option<&str>,
        schemas: Vec<&'a Value>,
        reader: &mut Reader<'a>,
        rules: &mut Rules<'a>,
    ) -> Symbol {
        let types = name.map_or(self.0.of_unnamed(), |name| self.0.of(name));
        let mut alternatives = Vec::new();
        if types.has_string() {
            let terminals = unquoted_values(&schemas, types, reader);
            alternatives.extend(terminals.into_iter().map(|lark| vec![rules.terminal(lark)]));
        }
        // Defining the JSON rule also records the keywords that are skipped.
        let json = Symbol::Rule(rules.value(schemas));
        if types.takes_json() {
            alternatives.push(vec![json, rules.terminal(quoted(VALUE_CLOSE))]);
        }
        Symbol::Rule(rules.add(alternatives))
    }
}

/// The terminals for the strings and literals that satisfy `schemas`, each with its closing tag.
fn unquoted_values<'a>(
    schemas: &[&'a Value],
    types: ValueTypes,
    reader: &mut Reader<'a>,
) -> Vec<String> {
    let mut branches = reader.branches(schemas);
    let weight = reader.weight_of(&branches);
    if !schemas.is_empty() && !reader.spend(weight) {
        branches = vec![Branch::default()];
    }
    let mut terminals = Vec::from_iter(
        branches.iter().flat_map(|branch| unquoted_values_of_branch(branch, types, reader)),
    );
    if terminals.is_empty() && reader.relaxes && !types.takes_json() && !branches.is_empty() {
        terminals = unquoted_values_of_branch(&Branch::default(), types, reader);
    }
    terminals
}

fn unquoted_values_of_branch<'a>(
    branch: &Branch<'a>,
    types: ValueTypes,
    reader: &mut Reader<'a>,
) -> Vec<String> {
    let mut terminals = Vec::new();
    let mut listed = Vec::new();
    if let Some(constants) = reader.constants(branch) {
        for value in constants::satisfying(constants, branch, reader) {
            let text = value.as_str().map_or_else(|| value.to_string(), String::from);
            let is_scalar = !value.is_array() && !value.is_object();
            let reads_back = types.to_json(&text) == *value.to_string();
            if is_scalar && reads_back && !text.contains(VALUE_CLOSE) {
                listed.push(text);
            }
        }
    } else {
        let allowed = reader.types(branch);
        let literals = types.literals().filter(|literal| type_of(literal) & allowed != 0);
        listed.extend(literals.map(|literal| literal.to_string()));
        if allowed & STRING != 0 {
            let strings = Strings::read(branch, reader).unquoted_terminal("pattern", reader);
            terminals.extend(strings.map(|strings| read_as_strings(strings, types)));
        }
    }
    if !listed.is_empty() {
        let closed = listed.iter().map(|text| quoted(&format!("{text}{VALUE_CLOSE}")));
        terminals.push(Vec::from_iter(closed).join(" | "));
    }
    terminals
}

/// Those of `strings` that the parser does not take for another value, with the closing tag.
fn read_as_strings(mut strings: String, types: ValueTypes) -> String {
    for literal in types.literals() {
        strings += &format!(" & ~{}", quoted(&literal.to_string()));
    }
    if types.takes_json() {
        strings += &format!(" & {NO_JSON_START}");
    }
    closed_by(&strings, VALUE_CLOSE)
}

/// The arguments that satisfy `schema`, and the tag that ends the call.
pub fn alternatives<'a>(
    schema: &'a Value,
    types: &ArgumentTypes,
    reader: &mut Reader<'a>,
    rules: &mut Rules<'a>,
) -> Vec<Sequence> {
    let syntax = Xml(types);
    let mut branches = reader.branches(&[schema]);
    let weight = reader.weight_of(&branches);
    let width: usize = branches.iter().map(object::first_keys).sum();
    if !reader.spend(weight) || width > 2 * MAX_OPTIONAL {
        reader.skip(TOO_LARGE);
        branches = vec![Branch::default()];
    }
    if !one_of::are_exclusive(&branches, reader) {
        reader.skip("oneOf");
    }
    let mut alternatives = Vec::new();
    for branch in &branches {
        if reader.types(branch) & OBJECT == 0 {
            continue;
        }
        for keyword in ["const", "enum"] {
            reader.skip_unless(branch, keyword, |_| false);
        }
        alternatives.extend(object::alternatives(branch, &syntax, reader, rules));
    }
    alternatives
}
