//! Divides a lexeme where its text is escaped in a JSON string.
//!
//! All escapes begin with a backslash. A lexeme that may go on with `\n` would take the backslash of a
//! `\"` that follows it, and the lexer never goes back. So an escape has to begin a lexeme.

use regex_syntax::hir::{Class, ClassUnicode, Hir, HirKind, Repetition};

use super::expr::Expr;
use crate::schema::escaped_in_json;

fn escapes_of(class: &ClassUnicode) -> ClassUnicode {
    let mut escapes = escaped_in_json();
    escapes.intersect(class);
    escapes
}

fn has_escapes(hir: &Hir) -> bool {
    match hir.kind() {
        HirKind::Literal(text) => {
            let escaped = escaped_in_json();
            let is_escaped =
                |c| escaped.iter().any(|range| (range.start()..=range.end()).contains(&c));
            text.0.iter().map(|byte| char::from(*byte)).any(is_escaped)
        }
        HirKind::Class(Class::Unicode(class)) => !escapes_of(class).ranges().is_empty(),
        kind => kind.subs().iter().any(has_escapes),
    }
}

/// The same texts in smaller lexemes. `None` if `hir` can stay one.
pub fn divide(hir: &Hir) -> Option<Expr> {
    if !has_escapes(hir) {
        return None;
    }
    match hir.kind() {
        HirKind::Concat(parts) => {
            let runs = parts.chunk_by(|a, b| !has_escapes(a) && !has_escapes(b));
            Some(Expr::Sequence(runs.map(|run| Expr::Regex(Hir::concat(run.into()))).collect()))
        }
        HirKind::Alternation(parts) => {
            Some(Expr::Choice(parts.iter().cloned().map(Expr::Regex).collect()))
        }
        &HirKind::Repetition(Repetition { min: min @ ..=1, max: None, ref sub, .. }) => {
            Some(Expr::Repeat { item: Box::new(in_runs(sub)), min, max: None })
        }
        HirKind::Repetition(Repetition { max: Some(1), sub, .. }) => {
            Some(Expr::Choice(vec![Expr::Sequence(Vec::new()), Expr::Regex((**sub).clone())]))
        }
        _ => None,
    }
}

/// For what repeats without limit. A lexeme for each character would be far too slow.
fn in_runs(hir: &Hir) -> Expr {
    match hir.kind() {
        HirKind::Alternation(parts) => Expr::Choice(parts.iter().map(in_runs).collect()),
        HirKind::Class(Class::Unicode(class)) => {
            let escapes = escapes_of(class);
            let mut plain = class.clone();
            plain.difference(&escapes);
            let [plain, escapes] = [plain, escapes].map(|class| Hir::class(Class::Unicode(class)));
            let run = Repetition { min: 1, max: None, greedy: true, sub: Box::new(plain) };
            Expr::Choice(vec![Expr::Regex(Hir::repetition(run)), Expr::Regex(escapes)])
        }
        _ => Expr::Regex(hir.clone()),
    }
}
