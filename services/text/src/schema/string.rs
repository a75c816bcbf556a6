//! Sets of strings, as intersections of regular expressions and their complements.

use llguidance::derivre::{Regex, RegexAst, RegexBuilder};
use regex_syntax::hir::Hir;
use serde_json::Value;

use super::branch::{Branch, Count, Reader};
use super::expression::{Condition, Expression, Matcher, any_text};
use super::formats::{self, Format};
use super::pattern::Pattern;

/// The most that the regex library may spend to see whether a set is empty, in its own units.
const EMPTINESS_FUEL: u64 = 20_000;
/// Those units in a step of the budget.
const FUEL_PER_STEP: usize = 10;
/// The bytes of an expression that are copied in one.
const BYTES_PER_STEP: usize = 100;
/// The steps for building a matcher, besides one for each of its bytes.
const MATCHER_STEPS: usize = 1000;

/// The strings that meet some conditions.
#[derive(Clone, Default)]
pub struct Strings {
    conditions: Vec<Condition>,
    length: Count,
    /// Kept apart from the conditions, since no finite list empties a set that has none.
    excluded: Option<Condition>,
}

fn literals(texts: &[&str]) -> Condition {
    let all = texts.iter().map(|text| Hir::literal(text.as_bytes()));
    Condition::Matches(Expression::new(&Hir::alternation(all.collect())))
}

impl Strings {
    pub fn read<'a>(branch: &Branch<'a>, reader: &mut Reader<'a>) -> Self {
        let mut strings =
            Self { length: reader.count(branch, ["minLength", "maxLength"]), ..Self::default() };
        let patterns = reader
            .read(branch, "pattern", Value::as_str)
            .into_iter()
            .map(|source| ("pattern", Some(source)));
        let formats =
            branch.all("format").filter_map(|name| match formats::named(name.as_str()?) {
                Format::Pattern(source) => Some(("format", Some(source))),
                Format::Unenforced => Some(("format", None)),
                Format::Annotation => None,
            });
        for (keyword, source) in patterns.chain(formats) {
            let pattern = source.and_then(|source| reader.pattern(source));
            if pattern.as_ref().is_none_or(|pattern| !pattern.is_exact) {
                reader.skip(keyword);
            }
            strings
                .conditions
                .extend(pattern.iter().flat_map(|pattern| pattern.conditions.clone()));
        }
        strings
    }

    pub fn matching(pattern: &Pattern) -> Self {
        Self { conditions: pattern.conditions.clone(), ..Self::default() }
    }

    pub fn among(texts: &[&str]) -> Self {
        Self { conditions: vec![literals(texts)], ..Self::default() }
    }

    /// Narrowed by the conditions of `other`.
    pub fn and(&self, other: &Self) -> Self {
        Self { conditions: [&self.conditions[..], &other.conditions].concat(), ..self.clone() }
    }

    /// Without the strings that meet the conditions of `other`.
    pub fn and_not(&self, other: &Self) -> Self {
        self.and(&Self {
            conditions: vec![Condition::Fails(other.conditions.clone())],
            ..Self::default()
        })
    }

    pub fn without(self, texts: &[&str]) -> Self {
        Self {
            excluded: (!texts.is_empty()).then(|| Condition::Fails(vec![literals(texts)])),
            ..self
        }
    }

    /// All conditions. A complement alone would allow bytes that are no text, so one always matches.
    fn all_conditions(&self) -> Vec<Condition> {
        let has_match = self.conditions.iter().any(|one| matches!(one, Condition::Matches(_)));
        let needs_length = !has_match || self.length.min > 0 || self.length.max.is_some();
        let length = needs_length.then(|| {
            Condition::Matches(Expression::new(&any_text(self.length.min, self.length.max)))
        });
        self.conditions.iter().cloned().chain(length).chain(self.excluded.clone()).collect()
    }

    fn size(&self) -> usize {
        self.conditions.iter().chain(&self.excluded).map(Condition::size).sum()
    }

    /// `None` if it is too complex.
    fn regex(&self, reader: &mut Reader<'_>) -> Option<Regex> {
        let most = EMPTINESS_FUEL as usize / FUEL_PER_STEP;
        if !reader.spend(most + self.size()) {
            return None;
        }
        let mut builder = RegexBuilder::new();
        let all = builder
            .mk(&RegexAst::And(self.all_conditions().iter().map(Condition::ast).collect()))
            .ok()?;
        let regex = builder.to_regex_limited(all, EMPTINESS_FUEL).ok()?;
        reader.refund(most.saturating_sub(regex.cost() as usize / FUEL_PER_STEP));
        Some(regex)
    }

    /// `None` if that cannot be told.
    pub fn is_empty(&self, reader: &mut Reader<'_>) -> Option<bool> {
        let Count { min, max } = self.length;
        match (&self.conditions[..], &self.excluded) {
            _ if max.is_some_and(|max| max < min) => Some(true),
            ([], excluded) if max.is_none() || excluded.is_none() => Some(false),
            ([Condition::Matches(only)], None) if min == 0 && max.is_none() && !only.is_empty => {
                reader.spend(self.size() / BYTES_PER_STEP).then_some(false)
            }
            _ => Some(self.regex(reader)?.always_empty()),
        }
    }

    /// Tells its strings from others. If it is too complex, `keyword` is skipped and the length decides.
    pub fn matcher(&self, keyword: &'static str, reader: &mut Reader<'_>) -> Matcher {
        let lengths = self.length.min..=self.length.max.unwrap_or(usize::MAX);
        let build =
            |one: &Condition| reader.spend(MATCHER_STEPS + one.size()).then(|| one.matcher())?;
        let matchers = Vec::from_iter(self.conditions.iter().map(build));
        if matchers.iter().any(Option::is_none) {
            reader.skip(keyword);
        }
        Box::new(move |text| {
            lengths.contains(&text.chars().count())
                && matchers.iter().flatten().all(|matches| matches(text))
        })
    }

    /// In Lark, unless it is empty. If it is too complex, `keyword` is skipped and conditions are left out.
    pub fn terminal(self, keyword: &'static str, reader: &mut Reader<'_>) -> Option<String> {
        let conditions = self.enforceable_conditions(keyword, reader)?;
        Some(Vec::from_iter(conditions.iter().map(Condition::lark)).join(" & "))
    }

    /// As [`Self::terminal`], but for strings that are written with no quotes or escapes.
    pub fn unquoted_terminal(
        self,
        keyword: &'static str,
        reader: &mut Reader<'_>,
    ) -> Option<String> {
        let conditions = self.enforceable_conditions(keyword, reader)?;
        Some(Vec::from_iter(conditions.iter().map(Condition::unquoted_lark)).join(" & "))
    }

    fn enforceable_conditions(
        mut self,
        keyword: &'static str,
        reader: &mut Reader<'_>,
    ) -> Option<Vec<Condition>> {
        if self.length.max.is_some() && self.conditions.iter().any(Condition::counts_runs) {
            reader.skip("maxLength");
            self.length.max = None;
        }
        loop {
            match self.is_empty(reader) {
                Some(true) => return None,
                Some(false) => break,
                None => reader.skip(keyword),
            }
            if self.length.min > 0 || self.length.max.is_some() {
                self.length = Count::default();
            } else {
                self.conditions.pop();
            }
        }
        Some(self.all_conditions())
    }
}
