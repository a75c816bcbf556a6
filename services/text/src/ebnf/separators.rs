//! Divides a lexeme where it would take a separator from the text that follows it.
//!
//! The lexer never goes back. So `num ::= [0-9]+ [ \n]*` would leave no newline for a later rule, and
//! `column ::= name (" AS " name)?` no space for `" FROM "`.

use regex_syntax::hir::{Class, Hir, HirKind, Repetition};

use super::expr::Expr;

/// Whether it is white space, or has that among its alternatives.
fn may_be_blank(hir: &Hir) -> bool {
    match hir.kind() {
        HirKind::Literal(text) => text.0.iter().all(u8::is_ascii_whitespace),
        HirKind::Class(Class::Unicode(class)) => {
            class.iter().flat_map(|range| range.start()..=range.end()).all(char::is_whitespace)
        }
        HirKind::Repetition(_) | HirKind::Alternation(_) => {
            hir.kind().subs().iter().any(may_be_blank)
        }
        _ => false,
    }
}

/// White space of no fixed length.
fn is_gap(hir: &Hir) -> bool {
    matches!(hir.kind(), HirKind::Repetition(repeated) if may_be_blank(&repeated.sub))
}

/// Such as `("," item)*` or `(" DESC")?`.
fn is_list(hir: &Hir) -> bool {
    let HirKind::Repetition(repeated) = hir.kind() else { return false };
    let is_phrase = |sub: &Hir| match sub.kind() {
        HirKind::Literal(text) => text.0.len() > 1,
        kind => matches!(kind, HirKind::Concat(_)),
    };
    match repeated.sub.kind() {
        HirKind::Alternation(options) => options.iter().all(is_phrase),
        _ => is_phrase(&repeated.sub),
    }
}

/// The same texts in smaller lexemes. `None` if `hir` can stay one.
pub fn divide(hir: &Hir) -> Option<Expr> {
    let lexeme = |parts: &[Hir]| Expr::Regex(Hir::concat(parts.into()));
    match hir.kind() {
        &HirKind::Repetition(Repetition { min, max, ref sub, .. })
            if is_gap(hir) || is_list(hir) =>
        {
            Some(Expr::Repeat { item: Box::new(Expr::Regex((**sub).clone())), min, max })
        }
        HirKind::Concat(parts) if parts.iter().any(is_gap) => {
            let runs = parts.chunk_by(|a, b| !is_gap(a) && !is_gap(b));
            Some(Expr::Sequence(runs.map(lexeme).collect()))
        }
        HirKind::Concat(parts) => {
            let (last, head) = parts.split_last()?;
            divide(last).map(|last| Expr::Sequence(vec![lexeme(head), last]))
        }
        HirKind::Alternation(options) => {
            let divided = Vec::from_iter(options.iter().map(divide));
            divided.iter().any(Option::is_some).then_some(())?;
            let options = divided.into_iter().zip(options);
            let or_whole = |(parts, whole): (Option<Expr>, &Hir)| {
                parts.unwrap_or_else(|| Expr::Regex(whole.clone()))
            };
            Some(Expr::Choice(options.map(or_whole).collect()))
        }
        _ => None,
    }
}
