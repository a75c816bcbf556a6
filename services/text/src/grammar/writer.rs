//! Adds schemas to a grammar, and refuses the strict ones that cannot be enforced.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::TextError;
use crate::ebnf::{Ebnf, Embedding};
use crate::schema::{self, Budget, Notation, TOO_LARGE, Terminals};

/// A grammar under construction.
pub struct Writer {
    pub rules: String,
    pub strict_budget: Budget,
    pub loose_budget: Budget,
    pub terminals: Terminals,
    pub unenforced: BTreeSet<&'static str>,
}

impl Writer {
    /// Defines `rule` as the texts of a client's grammar.
    pub fn ebnf(&mut self, rule: &str, grammar: &Ebnf, embedding: Embedding) -> Result<(), String> {
        self.rules += &grammar.to_lark(rule, embedding, &mut self.terminals)?;
        Ok(())
    }

    /// Defines `rule` as the values that satisfy `schema`, which errors call `subject`.
    pub fn schema(
        &mut self,
        rule: &str,
        schema: &Value,
        notation: Notation<'_>,
        is_strict: bool,
        subject: &str,
    ) -> Result<(), TextError> {
        let refuse = |cause: String| Err(TextError::Grammar(cause));
        if !schema.is_object() && !schema.is_boolean() {
            return refuse(format!("{subject} has to be a JSON object"));
        }
        let budget = if is_strict { &mut self.strict_budget } else { &mut self.loose_budget };
        let schema::Compiled { rules, skipped } =
            schema::compile(schema, rule, notation, is_strict, budget, &mut self.terminals);
        let remedy = "or set strict to false to have the rest enforced";
        match rules {
            None => return refuse(format!("no JSON value satisfies {subject}; correct it")),
            Some(_) if is_strict && skipped.contains(TOO_LARGE) => {
                return refuse(format!(
                    "{subject} is too large to enforce in full; shorten it, {remedy}"
                ));
            }
            Some(_) if is_strict && !skipped.is_empty() => {
                let keywords = Vec::from_iter(skipped).join(", ");
                return refuse(format!(
                    "{subject} has {keywords} in a form that cannot be enforced; remove that, {remedy}"
                ));
            }
            Some(rules) => self.rules += &rules,
        }
        self.unenforced.extend(skipped);
        Ok(())
    }
}
