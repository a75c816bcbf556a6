//! A tool's arguments in XML, as GLM and Qwen3-Coder write them.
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
use crate::xml_syntax::XmlSyntax;

/// Text that does not begin as a JSON string, number, array or object does.
const NO_JSON_START: &str = r#"/([^"\[{0-9-](?s:.*))?/"#;

/// The Lark terminal for `text`, which some models write on a new line and others do not.
fn after_newline(text: &str) -> String {
    format!(r"/\n?/ {}", quoted(text))
}

/// A regex for the texts that do not contain `tag`, which is `>` or has `<` as its first character alone.
///
/// It has no complement, since the lexer runs out of fuel on one that comes with a `maxLength`.
fn without(tag: &str) -> String {
    let mut rest = tag[1..].chars().map(|c| regex_syntax::escape(&c.to_string())).rev();
    let Some(last) = rest.next() else { return format!("[^{tag}]*") };
    let innermost = format!("([^<{last}][^<]*)?");
    let unfinished = rest.fold(innermost, |later, c| format!("([^<{c}][^<]*|{c}{later})?"));
    llguidance::regex_to_lark(&format!("[^<]*(<{unfinished})*"), "")
}

/// Each method returns a Lark terminal.
impl XmlSyntax {
    pub fn key(&self, name: &str) -> String {
        after_newline(&format!("{}{name}{}", self.key_open, self.key_close))
    }

    pub fn before_value(&self) -> String {
        match self.value_open {
            "" => quoted(self.padding),
            tag => after_newline(tag),
        }
    }

    /// Those of `texts` that do not contain a value's closing tag.
    pub fn within_value(&self, texts: &str) -> String {
        format!("({texts} & /{}/)", without(self.value_close))
    }

    /// One of `texts`, and the end of the value.
    pub fn closed_value(&self, texts: &str) -> String {
        format!("{} {}", self.within_value(texts), self.after_value(""))
    }

    pub fn after_arguments(&self) -> String {
        after_newline(self.arguments_close)
    }

    /// `text`, and the end of the value.
    fn after_value(&self, text: &str) -> String {
        quoted(&format!("{text}{}{}", self.padding, self.value_close))
    }
}

struct Xml<'t> {
    syntax: &'static XmlSyntax,
    types: &'t ArgumentTypes,
}

impl Syntax for Xml<'_> {
    fn punctuation(&self, rules: &mut Rules<'_>) -> Punctuation {
        let nothing = Symbol::Rule(rules.add(vec![Vec::new()]));
        let close = rules.terminal(self.syntax.after_arguments());
        Punctuation { open: nothing, comma: nothing, close, close_empty: close }
    }

    fn colon(&self, rules: &mut Rules<'_>) -> Symbol {
        rules.terminal(self.syntax.before_value())
    }

    fn named_key(&self, name: &str) -> String {
        self.syntax.key(name)
    }

    fn keys(
        &self,
        keys: Strings,
        keyword: &'static str,
        reader: &mut Reader<'_>,
    ) -> Option<String> {
        let keys = keys.unquoted_terminal(keyword, reader)?;
        let XmlSyntax { key_open, key_close, .. } = self.syntax;
        let open = after_newline(key_open);
        Some(format!("{open} ({keys} & /{}/) {}", without(key_close), quoted(key_close)))
    }

    fn value<'a>(
        &self,
        name: Option<&str>,
        schemas: Vec<&'a Value>,
        reader: &mut Reader<'a>,
        rules: &mut Rules<'a>,
    ) -> Symbol {
        let types = name.map_or(self.types.of_unnamed(), |name| self.types.of(name));
        let mut alternatives = Vec::new();
        if types.has_string() {
            let terminals = unquoted_values(&schemas, self.syntax, types, reader);
            alternatives.extend(terminals.into_iter().map(|lark| vec![rules.terminal(lark)]));
        }
        // Defining the JSON rule also records the keywords that are skipped.
        let json = Symbol::Rule(rules.value(schemas));
        if types.takes_json() {
            alternatives.push(vec![json, rules.terminal(self.syntax.after_value(""))]);
        }
        Symbol::Rule(rules.add(alternatives))
    }
}

/// The terminals for the strings and literals that satisfy `schemas`, each with its closing tag.
fn unquoted_values<'a>(
    schemas: &[&'a Value],
    syntax: &XmlSyntax,
    types: ValueTypes,
    reader: &mut Reader<'a>,
) -> Vec<String> {
    let mut branches = reader.branches(schemas);
    let weight = reader.weight_of(&branches);
    if !schemas.is_empty() && !reader.spend(weight) {
        branches = vec![Branch::default()];
    }
    let mut terminals = Vec::from_iter(
        branches.iter().flat_map(|branch| unquoted_values_of_branch(branch, syntax, types, reader)),
    );
    if terminals.is_empty() && reader.relaxes && !types.takes_json() && !branches.is_empty() {
        terminals = unquoted_values_of_branch(&Branch::default(), syntax, types, reader);
    }
    terminals
}

fn unquoted_values_of_branch<'a>(
    branch: &Branch<'a>,
    syntax: &XmlSyntax,
    types: ValueTypes,
    reader: &mut Reader<'a>,
) -> Vec<String> {
    let mut terminals = Vec::new();
    let mut listed = Vec::new();
    if let Some(constants) = reader.constants(branch) {
        for value in constants::satisfying(constants, branch, reader) {
            let text = value.as_str().map_or_else(|| value.to_string(), String::from);
            let is_scalar = !value.is_array() && !value.is_object();
            let reads_back = types.to_json(&text, syntax.shows_python) == *value.to_string();
            if is_scalar && reads_back && !text.contains(syntax.value_close) {
                listed.push(text);
            }
        }
    } else {
        let allowed = reader.types(branch);
        let literals = types.literals().filter(|literal| type_of(literal) & allowed != 0);
        listed.extend(literals.map(|literal| literal.to_string()));
        let words = types.python_literals(syntax.shows_python);
        listed.extend(
            words.filter(|(_, value)| type_of(value) & allowed != 0).map(|(word, _)| word.into()),
        );
        if allowed & STRING != 0 {
            let strings = Strings::read(branch, reader).unquoted_terminal("pattern", reader);
            let strings = strings.map(|strings| read_as_strings(strings, syntax, types));
            terminals.extend(strings.map(|strings| syntax.closed_value(&strings)));
        }
    }
    if !listed.is_empty() {
        let closed = listed.iter().map(|text| syntax.after_value(text));
        terminals.push(Vec::from_iter(closed).join(" | "));
    }
    terminals
}

/// Those of `strings` that the parser does not take for another value.
fn read_as_strings(mut strings: String, syntax: &XmlSyntax, types: ValueTypes) -> String {
    let python = types.python_literals(syntax.shows_python).map(|(word, _)| word.into());
    for word in types.literals().map(|literal| literal.to_string()).chain(python) {
        strings += &format!(" & ~{}", quoted(&word));
    }
    if types.takes_json() {
        strings += &format!(" & {NO_JSON_START}");
    }
    strings
}

/// The arguments that satisfy `schema`, and the tag that ends them.
pub fn alternatives<'a>(
    schema: &'a Value,
    syntax: &'static XmlSyntax,
    types: &ArgumentTypes,
    reader: &mut Reader<'a>,
    rules: &mut Rules<'a>,
) -> Vec<Sequence> {
    let syntax = Xml { syntax, types };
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
