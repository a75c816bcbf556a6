//! A whole grammar, once it has been read and checked.

use std::collections::HashMap;

use super::expr::Expr;
use super::{parser, scanner};
use crate::schema::Budget;

/// A grammar in which every rule that is mentioned is defined.
pub(crate) struct Ebnf {
    pub(super) start: Expr,
    /// In the order of the source, so that every router writes the same grammar.
    pub(super) rules: Vec<(String, Expr)>,
    pub(super) indices: HashMap<String, usize>,
    pub(super) source_bytes: usize,
}

impl Ebnf {
    /// The first rule tells the syntax: GBNF defines with `::=`, and Lark with `:`.
    pub fn parse(source: &str, budget: &mut Budget) -> Result<Self, String> {
        let (start, rules) = parser::parse(source, budget)?;
        let mut indices = HashMap::new();
        let mut mentioned = Vec::new();
        for (index, (name, body)) in rules.iter().enumerate() {
            if indices.insert(name.clone(), index).is_some() {
                return Err(format!("the grammar defines {name} twice; remove one"));
            }
            body.mentions(&mut mentioned);
        }
        if let Some(name) = mentioned.into_iter().find(|name| !indices.contains_key(*name)) {
            return Err(format!("the grammar uses {name}, which it does not define; define it"));
        }
        Ok(Self { start, rules, indices, source_bytes: source.len() })
    }

    /// The grammar of the texts that match `pattern` as a whole.
    pub fn of_regex(pattern: &str, budget: &mut Budget) -> Result<Self, String> {
        let start = Expr::Regex(scanner::regex(pattern, budget)?);
        Ok(Self { start, rules: Vec::new(), indices: HashMap::new(), source_bytes: pattern.len() })
    }
}
