//! Reads the rules of a grammar. A rule ends where the next begins, wherever its lines break.

use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Dot, Hir};

use super::expr::Expr;
use super::scanner::{Scanner, TOO_LARGE, regex};
use crate::schema::Budget;

const MAX_NESTING: usize = 20;
/// The budget's steps for a name, a string or a class, besides those for its bytes.
const ATOM_STEPS: usize = 40;
/// No grammar can write this name.
const IGNORED: &str = "%ignore";

/// What `%import common.NAME` gives.
const COMMON: [(&str, &str); 24] = [
    ("DIGIT", r"\d"),
    ("HEXDIGIT", r"[\dA-Fa-f]"),
    ("INT", r"\d+"),
    ("SIGNED_INT", r"[-+]?\d+"),
    ("DECIMAL", r"\d+\.\d*|\.\d+"),
    ("FLOAT", r"\d+[Ee][-+]?\d+|(\d+\.\d*|\.\d+)([Ee][-+]?\d+)?"),
    ("SIGNED_FLOAT", r"[-+]?(\d+[Ee][-+]?\d+|(\d+\.\d*|\.\d+)([Ee][-+]?\d+)?)"),
    ("NUMBER", r"(\d+\.?\d*|\.\d+)([Ee][-+]?\d+)?"),
    ("SIGNED_NUMBER", r"[-+]?(\d+\.?\d*|\.\d+)([Ee][-+]?\d+)?"),
    ("ESCAPED_STRING", r#""(\\.|[^"\\\n])*""#),
    ("LCASE_LETTER", "[a-z]"),
    ("UCASE_LETTER", "[A-Z]"),
    ("LETTER", "[a-zA-Z]"),
    ("WORD", "[a-zA-Z]+"),
    ("CNAME", r"[a-zA-Z_]\w*"),
    ("WS_INLINE", r"[\t ]+"),
    ("WS", r"[\t\n\f\r ]+"),
    ("CR", r"\r"),
    ("LF", r"\n"),
    ("NEWLINE", r"(\n|\r\n)+"),
    ("SH_COMMENT", "#.*"),
    ("CPP_COMMENT", "//.*"),
    ("C_COMMENT", r"/\*([^*]|\*+[^*/])*\*+/"),
    ("SQL_COMMENT", "--.*"),
];

type Rules = Vec<(String, Expr)>;

struct Parser<'a> {
    scanner: Scanner<'a>,
    budget: &'a mut Budget,
    is_gbnf: bool,
    rules: Rules,
    ignored: Vec<Expr>,
}

/// Returns what the whole text matches, and the rules.
pub fn parse(source: &str, budget: &mut Budget) -> Result<(Expr, Rules), String> {
    let scanner = Scanner(source.trim_start_matches('\u{feff}'));
    let mut first = scanner;
    let is_gbnf = first.name().is_some() && first.eat("::=");
    let mut parser = Parser { scanner, budget, is_gbnf, rules: Vec::new(), ignored: Vec::new() };
    while parser.scanner.peek().is_some() {
        parser.statement().map_err(|cause| {
            let read = &source[..source.len() - parser.scanner.0.len()];
            format!("in line {} of the grammar, {cause}", read.trim_end().lines().count().max(1))
        })?;
    }
    let Parser { mut rules, ignored, .. } = parser;
    let usual = if is_gbnf { "root" } else { "start" };
    let names = || rules.iter().map(|(name, _)| name);
    let start = names().find(|name| *name == usual);
    let start = start.or_else(|| names().find(|name| is_gbnf || !is_terminal(name)));
    let start =
        Expr::Rule(start.ok_or(format!("the grammar has no rule; define {usual}"))?.clone());
    if is_gbnf {
        return Ok((start, rules));
    }
    let ignored = match ignored.is_empty() {
        true => Expr::Sequence(Vec::new()),
        false => Expr::Repeat { item: Box::new(Expr::Choice(ignored)), min: 0, max: None },
    };
    for (_, body) in rules.iter_mut().filter(|(name, _)| !is_terminal(name)) {
        mark_lexemes(body);
    }
    rules.push((IGNORED.into(), ignored));
    Ok((Expr::Sequence(vec![lexeme(Expr::Rule(IGNORED.into())), start]), rules))
}

fn is_terminal(name: &str) -> bool {
    name.trim_start_matches('_').starts_with(|c: char| c.is_ascii_uppercase())
}

fn lexeme(expr: Expr) -> Expr {
    Expr::Lexeme(Box::new(expr))
}

/// Makes each terminal in one of Lark's rules a lexeme, with the ignored text behind it.
fn mark_lexemes(expr: &mut Expr) {
    match expr {
        Expr::Sequence(items) | Expr::Choice(items) => items.iter_mut().for_each(mark_lexemes),
        Expr::Repeat { item, .. } | Expr::Lexeme(item) => mark_lexemes(item),
        Expr::Rule(name) if !is_terminal(name) => {}
        Expr::Rule(_) | Expr::Regex(_) => {
            let terminal = std::mem::replace(expr, Expr::Sequence(Vec::new()));
            *expr = lexeme(Expr::Sequence(vec![terminal, Expr::Rule(IGNORED.into())]));
        }
    }
}

/// Reads a rule's name and the sign that defines it. Lark's marks and priorities shape only a parse tree.
fn rule_head<'a>(scanner: &mut Scanner<'a>) -> Option<&'a str> {
    let _ = scanner.eat("?") || scanner.eat("!");
    let name = scanner.name()?;
    if scanner.eat_directly(".") {
        scanner.eat("-");
        scanner.number()?;
    }
    (scanner.eat("::=") || scanner.eat(":")).then_some(name)
}

impl Parser<'_> {
    fn statement(&mut self) -> Result<(), String> {
        if !self.is_gbnf && self.scanner.eat("%") {
            return match self.scanner.name() {
                Some("import") => self.import(),
                Some("ignore") => self.choice(0).map(|ignored| self.ignored.push(ignored)),
                name => Err(format!("%{} is not supported", name.unwrap_or_default())),
            };
        }
        let name = rule_head(&mut self.scanner);
        let name = name.ok_or("a rule should begin, as `name ::= …` or `name: …`")?;
        let body = self.choice(0)?;
        self.rules.push((name.into(), if self.is_gbnf { lexeme(body) } else { body }));
        Ok(())
    }

    fn import(&mut self) -> Result<(), String> {
        const ONLY_COMMON: &str = "only terminals of `common` can be imported";
        self.scanner.name().filter(|module| *module == "common").ok_or(ONLY_COMMON)?;
        let is_list = !self.scanner.eat(".");
        if is_list {
            self.scanner.expect("(")?;
        }
        loop {
            let name = self.scanner.name().ok_or(ONLY_COMMON)?;
            let known = COMMON.iter().find(|(known, _)| *known == name);
            let (_, pattern) = known.ok_or(format!("`common` has no {name}"))?;
            let alias = if self.scanner.eat("->") { self.scanner.name() } else { None };
            let body = Expr::Regex(regex(pattern, self.budget)?);
            self.rules.push((alias.unwrap_or(name).into(), body));
            if !is_list {
                return Ok(());
            }
            if !self.scanner.eat(",") {
                return self.scanner.expect(")");
            }
        }
    }

    fn is_at_rule(&self) -> bool {
        rule_head(&mut { self.scanner }).is_some()
    }

    fn choice(&mut self, depth: usize) -> Result<Expr, String> {
        let mut options = vec![self.sequence(depth)?];
        while self.scanner.eat("|") {
            options.push(self.sequence(depth)?);
        }
        Ok(if options.len() == 1 { options.remove(0) } else { Expr::Choice(options) })
    }

    fn sequence(&mut self, depth: usize) -> Result<Expr, String> {
        let mut items = Vec::new();
        self.spend(0)?;
        while self.scanner.peek().is_some_and(|c| !"|)]%".contains(c)) && !self.is_at_rule() {
            if self.scanner.eat("->") {
                self.scanner.name().ok_or("`->` needs a name")?;
                break;
            }
            let atom = self.atom(depth)?;
            items.push(self.repeated(atom)?);
        }
        Ok(if items.len() == 1 { items.remove(0) } else { Expr::Sequence(items) })
    }

    fn repeated(&mut self, item: Expr) -> Result<Expr, String> {
        let Some((min, max)) = self.counts()? else { return Ok(item) };
        if max.is_some_and(|max| max < min) {
            return Err("a repetition's upper limit is below its lower one".into());
        }
        let repeat = Expr::Repeat { item: Box::new(item), min, max };
        Ok(if self.is_gbnf { lexeme(repeat) } else { repeat })
    }

    /// The least and the most repetitions, if an operator comes next.
    fn counts(&mut self) -> Result<Option<(u32, Option<u32>)>, String> {
        // In Lark, `?` at the start of a line marks a rule.
        let is_operator =
            self.is_gbnf || self.scanner.0.trim_start_matches([' ', '\t']).starts_with('?');
        let scanner = &mut self.scanner;
        let number = |scanner: &mut Scanner<'_>| scanner.number().ok_or("a count is missing");
        Ok(Some(if scanner.eat("*") {
            (0, None)
        } else if scanner.eat("+") {
            (1, None)
        } else if is_operator && scanner.eat("?") {
            (0, Some(1))
        } else if scanner.eat("~") {
            let min = number(scanner)?;
            (min, Some(if scanner.eat("..") { number(scanner)? } else { min }))
        } else if scanner.eat("{") {
            let min = if scanner.peek() == Some(',') { 0 } else { number(scanner)? };
            let max = if scanner.eat(",") { scanner.number() } else { Some(min) };
            scanner.expect("}")?;
            (min, max)
        } else {
            return Ok(None);
        }))
    }

    fn atom(&mut self, depth: usize) -> Result<Expr, String> {
        let unread = self.scanner.0.len();
        let hir = match self.scanner.peek().unwrap_or_default() {
            '(' => return self.group(["(", ")"], depth),
            '[' if !self.is_gbnf => {
                let item = Box::new(self.group(["[", "]"], depth)?);
                return Ok(Expr::Repeat { item, min: 0, max: Some(1) });
            }
            '[' => self.scanner.class()?,
            '.' if self.is_gbnf && self.scanner.eat(".") => Hir::dot(Dot::AnyChar),
            '/' if !self.is_gbnf => regex(&self.scanner.pattern()?, self.budget)?,
            '"' | '\'' => self.literal()?,
            c => {
                let name = self.scanner.name().ok_or(format!("`{c}` is not supported here"))?;
                return self.spend(0).map(|()| Expr::Rule(name.into()));
            }
        };
        self.spend(unread - self.scanner.0.len())?;
        Ok(Expr::Regex(hir))
    }

    fn group(&mut self, [open, close]: [&str; 2], depth: usize) -> Result<Expr, String> {
        if depth == MAX_NESTING {
            return Err(format!("groups nest deeper than {MAX_NESTING}"));
        }
        self.scanner.expect(open)?;
        let inner = self.choice(depth + 1)?;
        self.scanner.expect(close).map(|()| inner)
    }

    /// A string, or Lark's `"a"i` or `"a".."z"`.
    fn literal(&mut self) -> Result<Hir, String> {
        let text = self.scanner.string()?;
        if !self.is_gbnf && self.scanner.eat_directly("i") {
            return regex(&format!("(?i){}", regex_syntax::escape(&text)), self.budget);
        }
        let mut ahead = self.scanner;
        if self.is_gbnf || !ahead.eat("..") {
            return Ok(Hir::literal(text.into_bytes()));
        }
        self.scanner = ahead;
        let (Ok(first), Ok(last)) = (text.parse(), self.scanner.string()?.parse()) else {
            return Err("each end of a range has to be one character".into());
        };
        Ok(Hir::class(Class::Unicode(ClassUnicode::new([ClassUnicodeRange::new(first, last)]))))
    }

    fn spend(&mut self, bytes: usize) -> Result<(), String> {
        self.budget.spend(ATOM_STEPS + 2 * bytes).then_some(()).ok_or_else(|| TOO_LARGE.into())
    }
}
