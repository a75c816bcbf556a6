//! The words of a grammar: names, numbers, strings, classes and patterns.

use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind};

use crate::regex_check::check_regex;
use crate::schema::{Budget, Pattern};

pub const TOO_LARGE: &str = "the grammar is too large to enforce; shorten it";

/// The text that is still to be read. Each method first skips white space and comments.
#[derive(Clone, Copy)]
pub struct Scanner<'a>(pub &'a str);

impl<'a> Scanner<'a> {
    pub fn peek(&mut self) -> Option<char> {
        self.0 = self.0.trim_start();
        while self.0.starts_with('#') || self.0.starts_with("//") {
            self.0 = self.0.trim_start_matches(|c| c != '\n').trim_start();
        }
        self.0.chars().next()
    }

    pub fn eat(&mut self, text: &str) -> bool {
        self.peek();
        self.eat_directly(text)
    }

    pub fn expect(&mut self, text: &str) -> Result<(), String> {
        if self.eat(text) { Ok(()) } else { Err(format!("`{text}` is missing")) }
    }

    pub fn name(&mut self) -> Option<&'a str> {
        self.peek().filter(|c| c.is_ascii_alphanumeric() || *c == '_')?;
        let is_in_name = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
        let mut end = self.0.find(|c| !is_in_name(c)).unwrap_or(self.0.len());
        if self.0[end..].starts_with('>') && self.0[..end].ends_with('-') {
            end -= 1;
        }
        Some(self.take(end))
    }

    pub fn number(&mut self) -> Option<u32> {
        self.peek();
        let end = self.0.find(|c: char| !c.is_ascii_digit()).unwrap_or(self.0.len());
        let number = self.0[..end].parse().ok()?;
        self.take(end);
        Some(number)
    }

    /// A string in the quotes that come next.
    pub fn string(&mut self) -> Result<String, String> {
        let quote = if self.eat("'") { "'" } else { self.expect("\"").map(|()| "\"")? };
        let mut text = String::new();
        while !self.eat_directly(quote) {
            text.push(self.character().map_err(|cause| format!("a string {cause}"))?);
        }
        Ok(text)
    }

    /// GBNF's `[a-z]` or `[^"]`.
    pub fn class(&mut self) -> Result<Hir, String> {
        self.expect("[")?;
        let is_negated = self.eat_directly("^");
        let fault = |cause| format!("a class {cause}");
        let mut ranges = Vec::new();
        while !self.eat_directly("]") {
            let first = self.character().map_err(fault)?;
            let is_range = !self.0.starts_with("-]") && self.eat_directly("-");
            let last = if is_range { self.character().map_err(fault)? } else { first };
            ranges.push(ClassUnicodeRange::new(first, last));
        }
        let mut class = ClassUnicode::new(ranges);
        if is_negated {
            class.negate();
        }
        Ok(Hir::class(Class::Unicode(class)))
    }

    /// Lark's `/…/` with its flags, as a pattern.
    pub fn pattern(&mut self) -> Result<String, String> {
        self.expect("/")?;
        let mut is_escaped = false;
        let end = self.0.find(|c| {
            let is_end = c == '/' && !is_escaped;
            is_escaped = c == '\\' && !is_escaped;
            is_end
        });
        let pattern = self.take(end.ok_or("a pattern has no closing `/`")?);
        self.take(1);
        let flags = self.take(self.0.find(|c| !"imsux".contains(c)).unwrap_or(self.0.len()));
        Ok(if flags.is_empty() { pattern.into() } else { format!("(?{flags}){pattern}") })
    }

    /// Takes `text` if it comes with no white space before it.
    pub fn eat_directly(&mut self, text: &str) -> bool {
        self.0.strip_prefix(text).map(|rest| self.0 = rest).is_some()
    }

    fn take(&mut self, bytes: usize) -> &'a str {
        let taken;
        (taken, self.0) = self.0.split_at(bytes);
        taken
    }

    fn next(&mut self) -> Result<char, &'static str> {
        let c = self.0.chars().next().ok_or("is not closed")?;
        self.take(c.len_utf8());
        Ok(c)
    }

    /// One character of a string or a class, which may be escaped.
    fn character(&mut self) -> Result<char, &'static str> {
        const UNKNOWN: &str = "has an escape that is not known";
        let c = self.next()?;
        if c != '\\' {
            return Ok(c);
        }
        let digits = match self.next()? {
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            'f' => return Ok('\x0c'),
            c if c.is_ascii_punctuation() => return Ok(c),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            _ => return Err(UNKNOWN),
        };
        let code = self.0.get(..digits).and_then(|hex| u32::from_str_radix(hex, 16).ok());
        let c = code.and_then(char::from_u32).ok_or(UNKNOWN)?;
        self.take(digits);
        Ok(c)
    }
}

/// The texts that match `pattern` as a whole. `\d` and `\w` are ASCII.
pub fn regex(pattern: &str, budget: &mut Budget) -> Result<Hir, String> {
    if !budget.spend(Pattern::cost(pattern)) {
        return Err(TOO_LARGE.into());
    }
    check_regex(pattern)?;
    let hir = regex_syntax::parse(&llguidance::regex_to_lark(pattern, "dw"));
    let hir = hir.map_err(|_| "a pattern has a class or a flag that is not known; correct it")?;
    let hir = Pattern::without_outer_anchors(&without_groups(&hir));
    match hir.properties().look_set().is_empty() {
        true => Ok(hir),
        false => Err("a pattern has an inner anchor or a word boundary; write it without".into()),
    }
}

/// A rule may be copied into several places, where the names of its groups would clash.
fn without_groups(hir: &Hir) -> Hir {
    let each = |parts: &[Hir]| parts.iter().map(without_groups).collect();
    match hir.kind() {
        HirKind::Capture(group) => without_groups(&group.sub),
        HirKind::Repetition(repeated) => {
            Hir::repetition(repeated.with(without_groups(&repeated.sub)))
        }
        HirKind::Concat(parts) => Hir::concat(each(parts)),
        HirKind::Alternation(parts) => Hir::alternation(each(parts)),
        _ => hir.clone(),
    }
}
