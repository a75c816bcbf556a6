//! Changes to a template's source, made on minijinja's own tokens before it is compiled.

use std::ops::Range;

use minijinja::Error;
use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;

use super::jinja2::{ATTRIBUTE_METHOD, DATE_VARIABLE, DICT_METHODS, STRFTIME_NOW};
use crate::harmony::tokens::{CHANNEL, MESSAGE};
use crate::markers::Markers;

/// Roles from which a template may assemble a special token without naming them.
const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

/// The tokens of `~ message['role']`.
const ROLE_DISTANCE: usize = 4;

/// Methods whose first argument is looked for, and not written.
const SEARCHES: [&str; 10] = [
    "count",
    "endswith",
    "find",
    "lstrip",
    "replace",
    "rfind",
    "rstrip",
    "split",
    "startswith",
    "strip",
];

pub struct Rewritten {
    pub source: String,
    /// The special tokens that the template may put together from parts.
    pub assembled: Vec<String>,
}

fn literal<'a>(token: &'a Token<'_>) -> Option<&'a str> {
    match token {
        Token::Str(text) => Some(text),
        Token::String(text) => Some(text),
        _ => None,
    }
}

/// Whether a literal is compared with other text, which is then likely a client's and has no markers.
fn is_searched_for(before: &[Token<'_>], after: &[Token<'_>]) -> bool {
    let is_argument =
        matches!(before, [.., Token::Ident(name), Token::ParenOpen] if SEARCHES.contains(name));
    is_argument
        || matches!(before, [.., Token::Eq | Token::Ne])
        || matches!(after, [Token::Eq | Token::Ne | Token::Ident("in" | "not"), ..])
}

/// gpt-oss's template refuses a message that contains such a header. Marked, the header matches no client's
/// text, where it is harmless.
fn is_harmony_header(text: &str) -> bool {
    text.starts_with(CHANNEL) && text.ends_with(MESSAGE)
}

/// Whether a literal may end in the start of a special token. A lone `<` or `[` also opens the tags that
/// templates write around a client's names, so it counts only before a role.
fn may_assemble(text: &str, after: &[Token<'_>]) -> bool {
    let is_role = |token: &Token<'_>| matches!(token, Token::Ident("role") | Token::Str("role"));
    !text.ends_with(['<', '[']) || after.iter().take(ROLE_DISTANCE).any(is_role)
}

/// The variables that are given a `namespace()`.
fn namespaces<'a>(tokens: &[Token<'a>]) -> Vec<&'a str> {
    let assigned = |tokens: &[Token<'a>]| match tokens {
        [Token::Ident(name), Token::Assign, Token::Ident("namespace")] => Some(*name),
        _ => None,
    };
    tokens.windows(3).filter_map(assigned).collect()
}

pub fn rewrite(source: &str, syntax: SyntaxConfig, markers: &Markers) -> Result<Rewritten, Error> {
    // Jinja reads every kind of line end as a newline.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let (tokens, spans): (Vec<_>, Vec<_>) =
        tokenize(&source, false, syntax).collect::<Result<_, _>>()?;
    let names = Vec::from_iter(tokens.iter().filter_map(literal).chain(ROLES));
    let assembled = markers.named(&names);
    let namespaces = namespaces(&tokens);

    let mut edits: Vec<(Range<usize>, String)> = Vec::new();
    for (index, (token, span)) in tokens.iter().zip(spans).enumerate() {
        let span = span.start_offset as usize..span.end_offset as usize;
        let before = &tokens[..index];
        let after = &tokens[index + 1..];
        let mark =
            |text| markers.mark(text, if may_assemble(text, after) { &assembled } else { &[] });
        match (before, token) {
            (_, Token::TemplateData(text)) if !text.is_empty() => {
                // Its span would include the white space that the lexer has trimmed.
                let start = text.as_ptr().addr() - source.as_ptr().addr();
                edits.push((start..start + text.len(), mark(text)));
            }
            // `{% generation %}` marks the assistant's text for training. Like `with`, it is a
            // scope that writes nothing of its own.
            ([.., Token::BlockStart], Token::Ident(tag @ ("generation" | "endgeneration"))) => {
                edits.push((span, tag.replace("generation", "with")));
            }
            // A macro sees only those of the template's own variables that it names.
            ([.., Token::Ident(STRFTIME_NOW)], Token::ParenOpen) => {
                edits.push((span, format!("({DATE_VARIABLE}, ")));
            }
            ([.., Token::Ident(owner), Token::Dot], _) if namespaces.contains(owner) => {}
            ([.., Token::Dot], Token::Ident(name))
                if DICT_METHODS.contains(name) && !matches!(after, [Token::ParenOpen, ..]) =>
            {
                edits.push((span, format!("{ATTRIBUTE_METHOD}('{name}')")));
            }
            _ => {
                let Some(text) = literal(token) else { continue };
                if is_searched_for(before, after) && !is_harmony_header(text) {
                    continue;
                }
                let marked = mark(text);
                if marked != text {
                    edits.push((span, serde_json::Value::from(marked).to_string()));
                }
            }
        }
    }
    let mut rewritten = String::new();
    let mut copied = 0;
    for (span, text) in edits {
        rewritten += &source[copied..span.start];
        rewritten += &text;
        copied = span.end;
    }
    rewritten += &source[copied..];
    Ok(Rewritten { source: rewritten, assembled })
}
