//! Tells the special tokens that a chat template writes from the same text in a client's strings.
//!
//! A secret marker is put before each special token in the template's source and variables. Only a
//! marked token is encoded as that token. Clients' strings reach the template unchanged, so no way of
//! cutting, joining or escaping them can produce a marker.

use std::hash::{BuildHasher, RandomState};

pub(crate) struct Markers {
    /// Stands before a whole special token.
    token: String,
    /// Stands before what may be the start of one, such as the `<|` of `'<|' ~ role ~ '|>'`.
    start: String,
    specials: Vec<String>,
}

/// `user` for `<|user|>`.
fn name_of(token: &str) -> &str {
    token.trim_matches(|c: char| !c.is_alphanumeric())
}

impl Markers {
    pub fn new(specials: Vec<String>) -> Self {
        // Digits pass a template's filters and a tokenizer's normalizer unchanged. The standard
        // library's hasher has a secret key, whereas responses reveal the state of `fastrand`.
        let [high, low] = [0, 1].map(|part| RandomState::new().hash_one(part));
        let secret = format!("~{high}{low}");
        Self { token: format!("{secret}~"), start: format!("{secret}!"), specials }
    }

    pub fn token_marker(&self) -> &str {
        &self.token
    }

    pub fn specials(&self) -> &[String] {
        &self.specials
    }

    /// The special tokens that have one of these names, whatever its case.
    pub fn named(&self, names: &[&str]) -> Vec<String> {
        let is_named = |token: &&String| {
            let own = name_of(token);
            !own.is_empty() && names.iter().any(|name| name.eq_ignore_ascii_case(own))
        };
        self.specials.iter().filter(is_named).cloned().collect()
    }

    /// Marks the special tokens in trusted text, and at its end the start of an `assembled` one.
    pub fn mark(&self, text: &str, assembled: &[String]) -> String {
        let present = Vec::from_iter(self.specials.iter().filter(|token| text.contains(*token)));
        let mut marked = String::new();
        let mut rest = text;
        while let Some(first) = rest.chars().next() {
            let whole = present.iter().filter(|token| rest.starts_with(token.as_str()));
            let len = if let Some(len) = whole.map(|token| token.len()).max() {
                marked += &self.token;
                len
            } else if assembled.iter().any(|token| token.starts_with(rest)) {
                marked += &self.start;
                rest.len()
            } else {
                first.len_utf8()
            };
            marked += &rest[..len];
            rest = &rest[len..];
        }
        marked
    }

    /// In rendered text, keeps a start's marker only where an `assembled` token came of it.
    pub fn resolve_starts(&self, rendered: String, assembled: &[String]) -> String {
        if assembled.is_empty() {
            return rendered;
        }
        let mut pieces = rendered.split(&self.start);
        let mut resolved = String::from(pieces.next().unwrap_or_default());
        for piece in pieces {
            if assembled.iter().any(|token| piece.starts_with(token)) {
                resolved += &self.token;
            }
            resolved += piece;
        }
        resolved
    }

    /// The text without any marker.
    pub fn remove(&self, text: &str) -> String {
        text.replace(&self.token, "").replace(&self.start, "")
    }
}
