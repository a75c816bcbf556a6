//! Writes a client's grammar as rules for llguidance.
//!
//! A grammar without recursion becomes one terminal, and is followed exactly. In any other,
//! llguidance's lexer takes the longest lexeme that fits.

use std::collections::{HashMap, VecDeque};

use regex_syntax::hir::{Class, Hir, HirKind, Repetition};

use super::expr::Expr;
use super::grammar::Ebnf;
use super::{escapes, separators};
use crate::schema::{Budget, Rules, Symbol, Terminals, has_long_optional_run, in_json, pattern_of};
use crate::xml_syntax::XmlSyntax;

/// A deeper rule is not copied into another, since the depth of a pattern is limited.
const MAX_COPIED_DEPTH: usize = 32;
/// What may be copied, in all and for each byte of the source. Copies of copies grow exponentially.
const COPY_STEPS: usize = 20_000;
const COPY_STEPS_PER_BYTE: usize = 4;

/// Where the text that a grammar describes stands.
#[derive(Clone, Copy)]
pub(crate) enum Embedding {
    Plain,
    /// Between the quotes of a JSON string.
    JsonString,
    /// In a value of an XML call. The rules include its closing tag.
    XmlValue(&'static XmlSyntax),
}

/// A rule that has no recursion.
struct Regular {
    hir: Hir,
    size: usize,
}

fn size(hir: &Hir) -> usize {
    let own = match hir.kind() {
        HirKind::Literal(text) => text.0.len(),
        HirKind::Class(Class::Unicode(class)) => class.ranges().len(),
        _ => 0,
    };
    1 + own + hir.kind().subs().iter().map(size).sum::<usize>()
}

fn depth(hir: &Hir) -> usize {
    1 + hir.kind().subs().iter().map(depth).max().unwrap_or(0)
}

struct Lowering<'a> {
    grammar: &'a Ebnf,
    embedding: Embedding,
    /// By the index of the rule.
    regular: Vec<Option<Regular>>,
    copies: Budget,
    rules: Rules<'static>,
    /// The number of each rule, as it is and with the closing tag behind it.
    numbers: HashMap<(usize, bool), usize>,
    undefined: VecDeque<(usize, bool)>,
}

impl Ebnf {
    /// Defines the rule `name`, and others that begin with that name.
    pub fn to_lark(
        &self,
        name: &str,
        embedding: Embedding,
        terminals: &mut Terminals,
    ) -> Result<String, String> {
        let mut lowering = Lowering {
            grammar: self,
            embedding,
            regular: self.rules.iter().map(|_| None).collect(),
            copies: Budget(COPY_STEPS + COPY_STEPS_PER_BYTE * self.source_bytes),
            rules: Rules::default(),
            numbers: HashMap::new(),
            undefined: VecDeque::new(),
        };
        lowering.find_regular_rules();
        let is_closed = matches!(embedding, Embedding::XmlValue(_));
        let start = match lowering.regex(&self.start) {
            Some(hir) => lowering.terminal(&hir, is_closed),
            None => lowering.symbol(&self.start, is_closed),
        };
        let root = lowering.rules.add(vec![vec![start]]);
        while let Some(key @ (index, is_closed)) = lowering.undefined.pop_front() {
            let body = lowering.symbol(&self.rules[index].1, is_closed);
            lowering.rules.define(lowering.numbers[&key], vec![vec![body]]);
        }
        let lark = lowering.rules.to_lark(root, name, terminals);
        lark.ok_or_else(|| "no text completes the grammar; give its recursion an end".into())
    }
}

impl Lowering<'_> {
    /// Takes each rule after all that it mentions. Those in a cycle are never taken.
    fn find_regular_rules(&mut self) {
        let Ebnf { rules, indices, .. } = self.grammar;
        let mut users = vec![Vec::new(); rules.len()];
        let mut missing = Vec::new();
        for (index, (_, body)) in rules.iter().enumerate() {
            let mut names = Vec::new();
            body.mentions(&mut names);
            missing.push(names.len());
            names.into_iter().for_each(|name| users[indices[name]].push(index));
        }
        let mut ready = VecDeque::from_iter((0..rules.len()).filter(|index| missing[*index] == 0));
        while let Some(index) = ready.pop_front() {
            let hir = self.regex(&rules[index].1).filter(|hir| depth(hir) <= MAX_COPIED_DEPTH);
            self.regular[index] = hir.map(|hir| Regular { size: size(&hir), hir });
            for user in &users[index] {
                missing[*user] -= 1;
                ready.extend((missing[*user] == 0).then_some(*user));
            }
        }
    }

    /// `None` if it is recursive or too large.
    fn regex(&mut self, expr: &Expr) -> Option<Hir> {
        let mut each =
            |items: &[Expr]| items.iter().map(|item| self.regex(item)).collect::<Option<_>>();
        Some(match expr {
            Expr::Regex(hir) => hir.clone(),
            Expr::Sequence(items) => {
                Some(Hir::concat(each(items)?)).filter(|hir| !has_long_optional_run(hir))?
            }
            Expr::Choice(items) => Hir::alternation(each(items)?),
            Expr::Lexeme(item) => self.regex(item)?,
            &Expr::Repeat { ref item, min, max } => {
                let sub = Box::new(self.regex(item)?);
                Hir::repetition(Repetition { min, max, greedy: true, sub })
            }
            Expr::Rule(name) => {
                let Regular { hir, size } = self.regular[self.grammar.indices[name]].as_ref()?;
                self.copies.spend(*size).then(|| hir.clone())?
            }
        })
    }

    /// If `is_closed`, the closing tag follows. That has to be part of the last terminal, which would
    /// otherwise take it for its own text.
    fn symbol(&mut self, expr: &Expr, is_closed: bool) -> Symbol {
        let alternatives = match expr {
            Expr::Regex(hir) => return self.terminals(hir, is_closed),
            Expr::Rule(name) => return self.rule(self.grammar.indices[name], is_closed),
            Expr::Lexeme(item) => {
                return match self.regex(item) {
                    Some(hir) => self.terminals(&hir, is_closed),
                    None => self.symbol(item, is_closed),
                };
            }
            Expr::Sequence(items) if items.is_empty() => {
                return self.terminal(&Hir::empty(), is_closed);
            }
            Expr::Sequence(items) => {
                let symbol = |(item, number)| self.symbol(item, is_closed && number == items.len());
                vec![items.iter().zip(1..).map(symbol).collect()]
            }
            Expr::Choice(items) => {
                items.iter().map(|item| vec![self.symbol(item, is_closed)]).collect()
            }
            &Expr::Repeat { ref item, min, max } if is_closed => {
                let mut alternatives = Vec::new();
                if min == 0 {
                    alternatives.push(vec![self.terminal(&Hir::empty(), true)]);
                }
                if max != Some(0) {
                    let earlier = self.repeat(item, min.saturating_sub(1), max.map(|max| max - 1));
                    alternatives.push(vec![earlier, self.symbol(item, true)]);
                }
                alternatives
            }
            &Expr::Repeat { ref item, min, max } => return self.repeat(item, min, max),
        };
        Symbol::Rule(self.rules.add(alternatives))
    }

    fn repeat(&mut self, item: &Expr, min: u32, max: Option<u32>) -> Symbol {
        let item = self.symbol(item, false);
        let rule = self.rules.add(vec![vec![item]]);
        Symbol::Repeat { rule, min: min as usize, max: max.map(|max| max as usize) }
    }

    fn rule(&mut self, index: usize, is_closed: bool) -> Symbol {
        Symbol::Rule(*self.numbers.entry((index, is_closed)).or_insert_with(|| {
            self.undefined.push_back((index, is_closed));
            self.rules.add(Vec::new())
        }))
    }

    /// For a lexeme that others may follow.
    fn terminals(&mut self, hir: &Hir, is_closed: bool) -> Symbol {
        let is_escaped = matches!(self.embedding, Embedding::JsonString);
        let at_escapes = || is_escaped.then(|| escapes::divide(hir)).flatten();
        match separators::divide(hir).or_else(at_escapes) {
            Some(parts) => self.symbol(&parts, is_closed),
            None => self.terminal(hir, is_closed),
        }
    }

    fn terminal(&mut self, hir: &Hir, is_closed: bool) -> Symbol {
        let properties = hir.properties();
        if properties.minimum_len().is_none() {
            return Symbol::Rule(self.rules.add(Vec::new()));
        }
        if properties.maximum_len() == Some(0) && !is_closed {
            return Symbol::Rule(self.rules.add(vec![Vec::new()]));
        }
        let lark = |hir: &Hir| format!("/(?:{})/", llguidance::regex_to_lark(&pattern_of(hir), ""));
        self.rules.terminal(match self.embedding {
            Embedding::Plain => lark(hir),
            Embedding::JsonString => lark(&in_json(hir)),
            Embedding::XmlValue(syntax) if is_closed => syntax.closed_value(&lark(hir)),
            Embedding::XmlValue(syntax) => syntax.within_value(&lark(hir)),
        })
    }
}
