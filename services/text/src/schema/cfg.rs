//! A context-free grammar under construction, and its text without the rules that cannot be completed.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fmt::Write;

use serde_json::Value;

/// What may lie between the parts of JSON. With no bound, a model can get lost in it.
const GAP: &str = r"( |\n[ \t]{0,32})?";

#[derive(Clone, Copy)]
pub enum Symbol {
    Rule(usize),
    Terminal(usize),
    Repeat { rule: usize, min: usize, max: Option<usize> },
}

pub type Sequence = Vec<Symbol>;

/// A Lark string.
pub(crate) fn quoted(text: &str) -> String {
    // JSON leaves DEL as it is, and Lark does not take it.
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

/// The brackets of an array or an object, and its comma, with the white space that each allows.
#[derive(Clone, Copy)]
pub struct Punctuation {
    pub open: Symbol,
    pub comma: Symbol,
    pub close: Symbol,
    /// Follows `open` directly, which has taken the white space.
    pub close_empty: Symbol,
}

/// The terminals of a whole grammar, which its schemas share, by their Lark text.
#[derive(Default)]
pub(crate) struct Terminals(HashMap<String, usize>);

impl Terminals {
    /// Returns its number, and writes its rule if it is new. It needs a rule around it, since llguidance
    /// makes a new symbol for each mention of a terminal.
    fn define(&mut self, text: &str, lark: &mut String) -> usize {
        let number = self.0.len();
        *self.0.entry(text.into()).or_insert_with(|| {
            let _ = match text.starts_with("%json") {
                true => writeln!(lark, "t{number}: {text}"),
                false => writeln!(lark, "t{number}: T{number}\nT{number}: {text}"),
            };
            number
        })
    }
}

#[derive(Default)]
pub struct Rules<'a> {
    /// Each rule's alternatives.
    rules: Vec<Vec<Sequence>>,
    /// By their Lark text.
    terminals: HashMap<String, usize>,
    /// The rule for each list of subschemas, by their addresses.
    values: HashMap<Vec<*const Value>, usize>,
    undefined: VecDeque<(usize, Vec<&'a Value>)>,
}

impl<'a> Rules<'a> {
    /// The rule for the values that satisfy all of `schemas`. A new one is defined later.
    pub fn value(&mut self, mut schemas: Vec<&'a Value>) -> usize {
        let mut seen = HashSet::new();
        schemas.retain(|schema| **schema != true && seen.insert(std::ptr::from_ref(*schema)));
        let key = Vec::from_iter(schemas.iter().copied().map(std::ptr::from_ref));
        *self.values.entry(key).or_insert_with(|| {
            self.undefined.push_back((self.rules.len(), schemas));
            self.rules.push(Vec::new());
            self.rules.len() - 1
        })
    }

    pub fn next_undefined(&mut self) -> Option<(usize, Vec<&'a Value>)> {
        self.undefined.pop_front()
    }

    pub fn define(&mut self, rule: usize, alternatives: Vec<Sequence>) {
        self.rules[rule] = alternatives;
    }

    pub fn add(&mut self, alternatives: Vec<Sequence>) -> usize {
        self.rules.push(alternatives);
        self.rules.len() - 1
    }

    pub fn terminal(&mut self, lark: String) -> Symbol {
        let next = self.terminals.len();
        Symbol::Terminal(*self.terminals.entry(lark).or_insert(next))
    }

    /// Exactly this value, which is no array or object.
    pub fn scalar(&mut self, value: &Value) -> Symbol {
        self.terminal(quoted(&value.to_string()))
    }

    pub fn colon(&mut self) -> Symbol {
        self.terminal(format!("/{GAP}:{GAP}/"))
    }

    pub fn punctuation(&mut self, [open, close]: [char; 2]) -> Punctuation {
        Punctuation {
            open: self.terminal(format!(r"/\{open}{GAP}/")),
            comma: self.terminal(format!("/{GAP},{GAP}/")),
            close: self.terminal(format!(r"/{GAP}\{close}/")),
            close_empty: self.terminal(format!("\"{close}\"")),
        }
    }

    /// Whether some text completes each rule. Terminals are known to match some text.
    fn completable(&self) -> Vec<bool> {
        let mut waiting = vec![Vec::new(); self.rules.len()];
        let mut missing = Vec::new();
        let mut ready = Vec::new();
        for (rule, alternatives) in self.rules.iter().enumerate() {
            for sequence in alternatives {
                needed(sequence).for_each(|need| waiting[need].push((rule, missing.len())));
                missing.push(needed(sequence).count());
                ready.extend((missing.last() == Some(&0)).then_some(rule));
            }
        }
        let mut completable = vec![false; self.rules.len()];
        while let Some(rule) = ready.pop() {
            completable[rule] = true;
            for (user, sequence) in std::mem::take(&mut waiting[rule]) {
                missing[sequence] -= 1;
                ready.extend((missing[sequence] == 0).then_some(user));
            }
        }
        completable
    }

    /// Defines `name` as `root`, unless no text completes that.
    pub fn to_lark(&self, root: usize, name: &str, defined: &mut Terminals) -> Option<String> {
        let completable = self.completable();
        if !completable[root] {
            return None;
        }
        let mut terminals = Vec::from_iter(&self.terminals);
        terminals.sort_by_key(|(_, index)| **index);
        let mut lark = format!("{name}: {name}_{root}\n");
        let numbers =
            Vec::from_iter(terminals.iter().map(|(text, _)| defined.define(text, &mut lark)));
        let word = |symbol: &Symbol| match *symbol {
            Symbol::Terminal(index) => Some(format!("t{}", numbers[index])),
            Symbol::Rule(rule) => Some(format!("{name}_{rule}")),
            Symbol::Repeat { rule, max, .. } if !completable[rule] || max == Some(0) => None,
            Symbol::Repeat { rule, min, max } => {
                let max = max.map(|max| max.to_string()).unwrap_or_default();
                Some(format!("{name}_{rule}{{{min},{max}}}"))
            }
        };
        for (rule, alternatives) in self.rules.iter().enumerate().filter(|(i, _)| completable[*i]) {
            let kept =
                alternatives.iter().filter(|sequence| needed(sequence).all(|i| completable[i]));
            let texts =
                kept.map(|sequence| Vec::from_iter(sequence.iter().filter_map(word)).join(" "));
            let _ = writeln!(lark, "{name}_{rule}: {}", Vec::from_iter(texts).join(" | "));
        }
        Some(lark)
    }
}

/// The rules without which a sequence cannot be completed.
fn needed(sequence: &[Symbol]) -> impl Iterator<Item = usize> {
    sequence.iter().filter_map(|symbol| match *symbol {
        Symbol::Rule(rule) | Symbol::Repeat { rule, min: 1.., .. } => Some(rule),
        Symbol::Terminal(_) | Symbol::Repeat { .. } => None,
    })
}
