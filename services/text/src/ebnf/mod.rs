//! A client's context-free grammar, in GBNF or in Lark's syntax.
//!
//! It is parsed here and written anew for llguidance. So it can name no token and set no option there,
//! and it can be put inside a JSON string or an XML value.

mod escapes;
mod lower;
mod parser;
mod scanner;
mod separators;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use regex_syntax::hir::Hir;

pub(crate) use self::lower::Embedding;
use crate::schema::Budget;

enum Expr {
    Regex(Hir),
    Rule(String),
    Sequence(Vec<Expr>),
    Choice(Vec<Expr>),
    Repeat {
        item: Box<Expr>,
        min: u32,
        max: Option<u32>,
    },
    /// One token of the lexer, unless it turns out to be recursive.
    Lexeme(Box<Expr>),
}

impl Expr {
    fn children(&self) -> &[Self] {
        match self {
            Self::Regex(_) | Self::Rule(_) => &[],
            Self::Sequence(items) | Self::Choice(items) => items,
            Self::Repeat { item, .. } | Self::Lexeme(item) => std::slice::from_ref(item),
        }
    }

    /// Adds the name of each rule that it mentions.
    fn mentions<'a>(&'a self, names: &mut Vec<&'a str>) {
        if let Self::Rule(name) = self {
            names.push(name);
        }
        self.children().iter().for_each(|child| child.mentions(names));
    }
}

/// A grammar in which every rule that is mentioned is defined.
pub(crate) struct Ebnf {
    start: Expr,
    /// In the order of the source, so that every router writes the same grammar.
    rules: Vec<(String, Expr)>,
    indices: HashMap<String, usize>,
    source_bytes: usize,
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
