//! The body of a rule.

use regex_syntax::hir::Hir;

pub enum Expr {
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
    pub fn mentions<'a>(&'a self, names: &mut Vec<&'a str>) {
        if let Self::Rule(name) = self {
            names.push(name);
        }
        self.children().iter().for_each(|child| child.mentions(names));
    }
}
