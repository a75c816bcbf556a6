//! A schema's `pattern`, which is searched for, as conditions that a whole string meets.

use regex_syntax::hir::{Hir, HirKind, Look};

use super::ecma::{self, AHEAD, NOT_AHEAD};
use super::expression::{Condition, Expression, any_text, has_long_optional_run};

pub struct Pattern {
    pub conditions: Vec<Condition>,
    /// If not, they allow more strings than the pattern does.
    pub is_exact: bool,
}

/// The expression in a look-ahead, and whether it has to match.
fn look_ahead(hir: &Hir) -> Option<(&Hir, bool)> {
    let HirKind::Capture(group) = hir.kind() else { return None };
    let name = group.name.as_deref()?;
    (name.starts_with(AHEAD) || name.starts_with(NOT_AHEAD))
        .then(|| (&*group.sub, name.starts_with(AHEAD)))
}

impl Pattern {
    /// In steps of the budget. A class takes far more than its text suggests, since each is written out with
    /// its JSON escapes. A Unicode class takes more still, and a case-insensitive range most of all.
    pub fn cost(source: &str) -> usize {
        let classes = source.matches(['.', '[', '\\', '"']).count();
        let unicode_classes = source.matches(r"\p").count() + source.matches(r"\P").count();
        let sets_i =
            |rest: &str| rest.chars().take_while(char::is_ascii_alphabetic).any(|c| c == 'i');
        let ignores_case = source.split("(?").skip(1).any(sets_i);
        let class_steps = if ignores_case { 20_000 } else { 400 };
        100 + 10 * source.len() + class_steps * classes + 2000 * unicode_classes
    }

    /// The same texts as `hir` matches in whole, without the anchors at its ends.
    pub fn without_outer_anchors(hir: &Hir) -> Hir {
        pad(&pad(hir, Look::Start, true), Look::End, true)
    }

    /// `None` if it is no regular expression, or one that would be slow to compile.
    pub fn parse(source: &str) -> Option<Self> {
        let hir = regex_syntax::parse(&ecma::translate(source)?).ok();
        let hir = hir.filter(|hir| !has_long_optional_run(hir))?;
        let parts = if let HirKind::Concat(parts) = hir.kind() {
            &parts[..]
        } else {
            std::slice::from_ref(&hir)
        };
        // A look-ahead at the start of the string is one more condition on all of it.
        let is_start = |part: &Hir| *part.kind() == HirKind::Look(Look::Start);
        let leading =
            parts.iter().take_while(|part| is_start(part) || look_ahead(part).is_some()).count();
        let is_anchored = parts[..leading].iter().any(is_start);
        let (leading, rest) = parts.split_at(if is_anchored { leading } else { 0 });
        let rest = Hir::concat(rest.into());

        let mut pattern = Self { conditions: Vec::new(), is_exact: true };
        for (hir, has_to_match) in leading.iter().filter_map(look_ahead).chain([(&rest, true)]) {
            let whole = pad(&pad(hir, Look::Start, is_anchored), Look::End, false);
            let is_exact = !has_assertions(&whole);
            pattern.is_exact &= is_exact;
            let matches = Condition::Matches(Expression::new(&without_assertions(&whole)));
            if has_to_match {
                pattern.conditions.push(matches);
            } else if is_exact {
                pattern.conditions.push(Condition::Fails(vec![matches]));
            }
        }
        Some(pattern)
    }
}

/// Makes `hir` reach one end of the string: an anchor at that end is removed, and any text is allowed
/// where there is none, unless it `is_anchored` already.
fn pad(hir: &Hir, side: Look, is_anchored: bool) -> Hir {
    let toward_side = |mut parts: Vec<Hir>| {
        if side == Look::End {
            parts.reverse();
        }
        parts
    };
    let has_anchor = hir.properties().look_set().contains(side);
    match hir.kind() {
        HirKind::Look(_) if has_anchor => Hir::empty(),
        HirKind::Alternation(options) if has_anchor => {
            Hir::alternation(options.iter().map(|option| pad(option, side, is_anchored)).collect())
        }
        HirKind::Repetition(optional) if has_anchor && optional.max == Some(1) => Hir::alternation(
            [&Hir::empty(), &*optional.sub].map(|option| pad(option, side, is_anchored)).into(),
        ),
        HirKind::Concat(parts) if has_anchor => {
            let mut parts = toward_side(parts.clone());
            let anchors =
                parts.iter().take_while(|part| *part.kind() == HirKind::Look(side)).count();
            parts.drain(..anchors);
            if let Some(outermost) = parts.first_mut() {
                *outermost = pad(outermost, side, is_anchored || anchors > 0);
            }
            Hir::concat(toward_side(parts))
        }
        _ if is_anchored => hir.clone(),
        _ => Hir::concat(toward_side(vec![any_text(0, None), hir.clone()])),
    }
}

/// Whether it has an anchor, a word boundary, a look-around or a back-reference.
fn has_assertions(hir: &Hir) -> bool {
    !hir.properties().look_set().is_empty() || hir.properties().explicit_captures_len() > 0
}

/// Matches all that `hir` does, and perhaps more.
fn without_assertions(hir: &Hir) -> Hir {
    let each = |parts: &[Hir]| parts.iter().map(without_assertions).collect();
    match hir.kind() {
        HirKind::Look(_) | HirKind::Capture(_) => Hir::empty(),
        HirKind::Repetition(repeated) => {
            Hir::repetition(repeated.with(without_assertions(&repeated.sub)))
        }
        HirKind::Concat(parts) => Hir::concat(each(parts)),
        HirKind::Alternation(parts) => Hir::alternation(each(parts)),
        HirKind::Empty | HirKind::Literal(_) | HirKind::Class(_) => hir.clone(),
    }
}
