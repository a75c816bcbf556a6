//! The parameters of a request that are accepted and bear on nothing, so that its response can name them.

/// A name is cut to this many characters.
const NAME_CHARS: usize = 100;

#[derive(Clone, Default)]
pub struct Unused(pub Vec<String>);

impl Unused {
    /// Any further names are left out.
    pub const MAX_NAMES: usize = 32;

    pub fn add(&mut self, name: &str) {
        let name = name.chars().take(NAME_CHARS).collect();
        if self.0.len() < Self::MAX_NAMES && !self.0.contains(&name) {
            self.0.push(name);
        }
    }
}
