//! What may be said of an API key: its name and its weight.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Digest, KeyId};

const LONGEST_NAME: usize = 64;
const LEAST_WEIGHT: f64 = 0.001;
const MOST_WEIGHT: f64 = 1000.0;

/// Stands for one or more API keys in policy, metrics and logs. Keys with one name have one share.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeyName(Arc<str>);

/// The text is left out, since it may be a key that was given by mistake.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a key's name has 1 to {LONGEST_NAME} ASCII letters, digits and characters of -_.@")]
pub struct BadKeyName;

impl KeyName {
    /// What nodes know its keys by.
    pub fn id(&self) -> KeyId {
        KeyId(Digest::of("key id", [self.as_str()]).short())
    }

    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// That of all callers where no key is asked for.
impl Default for KeyName {
    fn default() -> Self {
        Self("anonymous".into())
    }
}

impl FromStr for KeyName {
    type Err = BadKeyName;

    fn from_str(text: &str) -> Result<Self, BadKeyName> {
        let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.@".contains(c));
        let is_name = is_plain && (1..=LONGEST_NAME).contains(&text.len());
        if is_name { Ok(Self(text.into())) } else { Err(BadKeyName) }
    }
}

impl fmt::Display for KeyName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Keys that all want more than they get share a node in proportion to this.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "f64")]
pub struct Weight(f64);

/// A number that is out of a weight's range.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("{0} is no weight; give a number from {LEAST_WEIGHT} to {MOST_WEIGHT}")]
pub struct BadWeight(f64);

impl Weight {
    /// The number, which is positive.
    pub fn get(self) -> f64 {
        self.0
    }
}

impl Default for Weight {
    fn default() -> Self {
        Self(1.0)
    }
}

impl TryFrom<f64> for Weight {
    type Error = BadWeight;

    fn try_from(weight: f64) -> Result<Self, BadWeight> {
        let is_in_range = (LEAST_WEIGHT..=MOST_WEIGHT).contains(&weight);
        if is_in_range { Ok(Self(weight)) } else { Err(BadWeight(weight)) }
    }
}
