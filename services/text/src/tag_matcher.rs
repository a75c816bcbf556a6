//! Finds tags in text that comes one character at a time.

use std::mem::take;

/// Looks for tags that share a first character, which occurs in each once. It holds back the space
/// before a tag.
#[derive(Clone, Default)]
pub struct TagMatcher {
    spaces: String,
    matched: String,
}

impl TagMatcher {
    /// Returns the text that is now known to be no part of a tag or its space, and the tag that is complete.
    pub fn push(&mut self, c: char, tags: &[&'static str]) -> (String, Option<&'static str>) {
        let continues = |matched: &str| {
            tags.iter().any(|tag| tag.strip_prefix(matched).is_some_and(|rest| rest.starts_with(c)))
        };
        let is_broken = !self.matched.is_empty() && !continues(&self.matched);
        let mut free = if is_broken { self.release() } else { String::new() };
        if continues(&self.matched) {
            self.matched.push(c);
        } else if c.is_whitespace() {
            self.spaces.push(c);
        } else {
            free += &self.release();
            free.push(c);
        }
        (free, tags.iter().copied().find(|tag| *tag == self.matched))
    }

    /// Whether the text ends in the start of a tag.
    pub fn is_in_tag(&self) -> bool {
        !self.matched.is_empty()
    }

    /// Returns all that is held back.
    pub fn release(&mut self) -> String {
        take(&mut self.spaces) + &take(&mut self.matched)
    }
}
