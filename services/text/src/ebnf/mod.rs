//! A client's context-free grammar, in GBNF or in Lark's syntax.
//!
//! It is parsed here and written anew for llguidance. So it can name no token and set no option there,
//! and it can be put inside a JSON string or an XML value.

mod escapes;
mod expr;
mod grammar;
mod lower;
mod parser;
mod scanner;
mod separators;
#[cfg(test)]
mod tests;

pub(crate) use self::grammar::Ebnf;
pub(crate) use self::lower::Embedding;
