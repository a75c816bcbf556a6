//! Regular expressions over a string's characters, and over the JSON text that spells them.

use std::rc::Rc;

use llguidance::derivre::RegexAst;
use regex::RegexBuilder;
use regex_syntax::hir::{
    Capture, Class, ClassUnicode, ClassUnicodeRange, Dot, Hir, HirKind, Repetition,
};

/// With more, the lexer runs out of fuel midway if it has to keep to a length too.
const MAX_COUNTED_RUNS: u32 = 16;
/// The most memory for matching given strings against one expression.
const MATCHER_BYTES: usize = 1 << 20;

/// The lexer's time grows with the square of the optional parts that follow each other in one pattern.
const MAX_OPTIONAL_RUN: usize = 100;

pub type Matcher = Box<dyn Fn(&str) -> bool>;

/// A regular expression that a whole string matches.
pub struct Expression {
    /// Over the string's characters.
    plain: String,
    /// Over its JSON text.
    json: String,
    /// Whether no string may match it.
    pub is_empty: bool,
    /// Whether it counts something of unbounded length, as `(\S+ ){0,99}` does.
    counts_runs: bool,
}

fn counts_runs(hir: &Hir) -> bool {
    let is_counted_run = matches!(hir.kind(), HirKind::Repetition(repeated)
        if repeated.max > Some(MAX_COUNTED_RUNS) && repeated.sub.properties().maximum_len().is_none());
    is_counted_run || hir.kind().subs().iter().any(counts_runs)
}

/// Whether too many optional parts follow each other somewhere in it.
pub fn has_long_optional_run(hir: &Hir) -> bool {
    fn parts(hir: &Hir) -> usize {
        match hir.kind() {
            HirKind::Concat(_) | HirKind::Capture(_) => hir.kind().subs().iter().map(parts).sum(),
            _ => 1,
        }
    }
    let subs = hir.kind().subs();
    let mut runs = subs.split(|part| part.properties().minimum_len() != Some(0));
    let is_long = |run: &[Hir]| run.iter().map(parts).sum::<usize>() > MAX_OPTIONAL_RUN;
    (matches!(hir.kind(), HirKind::Concat(_)) && runs.any(is_long))
        || subs.iter().any(has_long_optional_run)
}

impl Expression {
    pub fn new(hir: &Hir) -> Rc<Self> {
        let json = format!("\"(?:{})\"", pattern_of(&in_json(hir)));
        let is_empty = hir.properties().minimum_len().is_none();
        Rc::new(Self {
            is_empty,
            counts_runs: counts_runs(hir),
            plain: pattern_of(hir),
            json: llguidance::regex_to_lark(&json, ""),
        })
    }
}

/// The text of `hir`. The library alone writes `(a+)?` as `a+?`, which is another pattern.
pub fn pattern_of(hir: &Hir) -> String {
    fn grouped(hir: &Hir) -> Hir {
        let each = |parts: &[Hir]| parts.iter().map(grouped).collect();
        match hir.kind() {
            HirKind::Repetition(repeated) => {
                let mut sub = grouped(&repeated.sub);
                if matches!(sub.kind(), HirKind::Repetition(_)) {
                    sub = Hir::capture(Capture { index: 1, name: None, sub: Box::new(sub) });
                }
                Hir::repetition(repeated.with(sub))
            }
            HirKind::Concat(parts) => Hir::concat(each(parts)),
            HirKind::Alternation(parts) => Hir::alternation(each(parts)),
            _ => hir.clone(),
        }
    }
    grouped(hir).to_string()
}

/// The characters that a JSON string has as escapes.
pub fn escaped_in_json() -> ClassUnicode {
    let escaped = [('\0', '\x1f'), ('"', '"'), ('\\', '\\'), ('\x7f', '\x7f')];
    ClassUnicode::new(escaped.map(|(from, to)| ClassUnicodeRange::new(from, to)))
}

/// Each way to write one of these characters inside a JSON string.
fn class_in_json(class: &ClassUnicode) -> Hir {
    let mut escaped = escaped_in_json();
    escaped.intersect(class);
    let mut plain = class.clone();
    plain.difference(&escaped);
    let plain = Hir::class(Class::Unicode(plain));
    if escaped.ranges().is_empty() {
        return plain;
    }
    let one_of = |chars: &str| {
        Hir::class(Class::Unicode(ClassUnicode::new(
            chars.chars().map(|c| ClassUnicodeRange::new(c, c)),
        )))
    };
    let mut letters = String::new();
    let mut low_digits = [const { String::new() }; 8];
    for c in escaped.iter().flat_map(|range| range.start()..=range.end()) {
        letters
            .extend("\"\\\x08\x0c\n\r\t".find(c).and_then(|index| "\"\\bfnrt".chars().nth(index)));
        if c.is_control() {
            low_digits[c as usize / 16] += &format!("{0:x}{0:X}", c as u8 % 16);
        }
    }
    let codes = low_digits.iter().enumerate().filter(|(_, digits)| !digits.is_empty());
    let codes = codes.map(|(high, digits)| {
        Hir::concat(vec![Hir::literal(format!("u00{high}").into_bytes()), one_of(digits)])
    });
    let escapes =
        Hir::alternation(codes.chain((!letters.is_empty()).then(|| one_of(&letters))).collect());
    Hir::alternation(vec![plain, Hir::concat(vec![Hir::literal(*b"\\"), escapes])])
}

/// The JSON text between the quotes, for the strings that match.
pub fn in_json(hir: &Hir) -> Hir {
    let each = |parts: &[Hir]| parts.iter().map(in_json).collect();
    match hir.kind() {
        HirKind::Literal(text) => {
            let single = |c| class_in_json(&ClassUnicode::new([ClassUnicodeRange::new(c, c)]));
            Hir::concat(String::from_utf8_lossy(&text.0).chars().map(single).collect())
        }
        HirKind::Class(Class::Unicode(class)) => class_in_json(class),
        HirKind::Class(Class::Bytes(class)) => {
            class.to_unicode_class().map_or(Hir::fail(), |class| class_in_json(&class))
        }
        HirKind::Repetition(repeated) => Hir::repetition(repeated.with(in_json(&repeated.sub))),
        HirKind::Capture(group) => in_json(&group.sub),
        HirKind::Concat(parts) => Hir::concat(each(parts)),
        HirKind::Alternation(parts) => Hir::alternation(each(parts)),
        HirKind::Empty | HirKind::Look(_) => Hir::empty(),
    }
}

/// Any text of this length.
pub fn any_text(min: usize, max: Option<usize>) -> Hir {
    let sub = Box::new(Hir::dot(Dot::AnyChar));
    Hir::repetition(Repetition {
        min: min as u32,
        max: max.map(|max| max as u32),
        greedy: true,
        sub,
    })
}

/// One condition on a string.
#[derive(Clone)]
pub enum Condition {
    Matches(Rc<Expression>),
    /// It fails at least one of these.
    Fails(Vec<Condition>),
}

impl Condition {
    pub fn ast(&self) -> RegexAst {
        match self {
            Self::Matches(expression) => RegexAst::Regex(expression.plain.clone()),
            Self::Fails(all) => {
                RegexAst::Not(Box::new(RegexAst::And(all.iter().map(Self::ast).collect())))
            }
        }
    }

    pub fn counts_runs(&self) -> bool {
        match self {
            Self::Matches(expression) => expression.counts_runs,
            Self::Fails(all) => all.iter().any(Self::counts_runs),
        }
    }

    /// `None` if it is too large.
    pub fn matcher(&self) -> Option<Matcher> {
        Some(match self {
            Self::Matches(expression) => {
                let whole = format!("^(?:{})$", expression.plain);
                let regex = RegexBuilder::new(&whole).size_limit(MATCHER_BYTES).build().ok()?;
                Box::new(move |text| regex.is_match(text))
            }
            Self::Fails(all) => {
                let all = all.iter().map(Self::matcher).collect::<Option<Vec<_>>>()?;
                Box::new(move |text| !all.iter().all(|matches| matches(text)))
            }
        })
    }

    pub fn lark(&self) -> String {
        match self {
            Self::Matches(expression) => format!("/{}/", expression.json),
            Self::Fails(all) => {
                format!("~({})", Vec::from_iter(all.iter().map(Self::lark)).join(" & "))
            }
        }
    }

    /// In Lark, over the string's own characters.
    pub fn unquoted_lark(&self) -> String {
        match self {
            Self::Matches(expression) => {
                format!("/(?:{})/", llguidance::regex_to_lark(&expression.plain, ""))
            }
            Self::Fails(all) => {
                format!("~({})", Vec::from_iter(all.iter().map(Self::unquoted_lark)).join(" & "))
            }
        }
    }

    pub fn size(&self) -> usize {
        match self {
            Self::Matches(expression) => expression.json.len(),
            Self::Fails(all) => all.iter().map(Self::size).sum(),
        }
    }
}
