//! Finds the flag that a name stands for, among vLLM's and those of `tandem up`.

use crate::Error;
use crate::catalog::{ALIASES, FLAGS, Treatment};

/// The values that follow a flag.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arity {
    /// No value.
    Switch,
    /// One value. If the flag is repeated, the last counts.
    One,
    /// One value each time, and all of them count.
    Repeated,
    /// All the values up to the next flag.
    Several,
}

/// A flag of `tandem up`.
pub struct OwnFlag {
    /// Its name, without the dashes in front.
    pub name: String,
    /// What follows it.
    pub arity: Arity,
}

/// A flag that a launch line may have.
#[derive(Clone, Copy)]
pub struct Definition<'a> {
    pub name: &'a str,
    pub arity: Arity,
    /// None for a flag that only `tandem up` defines.
    pub treatment: Option<Treatment>,
    /// The values with which a refused flag is skipped, separated by `|`.
    pub harmless: &'a str,
}

pub struct Names<'a>(Vec<Definition<'a>>);

impl<'a> Names<'a> {
    /// A flag of `tandem up` hides a skipped or refused one of its name.
    pub fn new(own: &'a [OwnFlag]) -> Self {
        let mut mapped = Vec::new();
        let mut others = Vec::new();
        for &(treatment, entries) in FLAGS {
            let list =
                if matches!(treatment, Treatment::Mapped) { &mut mapped } else { &mut others };
            list.extend(entries.split_whitespace().map(|entry| define(entry, treatment)));
        }
        let own = own.iter().map(|flag| Definition {
            name: &flag.name,
            arity: flag.arity,
            treatment: None,
            harmless: "",
        });
        Self(mapped.into_iter().chain(own).chain(others).collect())
    }

    fn find(&self, name: &str) -> Option<Definition<'a>> {
        self.0.iter().find(|definition| definition.name == name).copied()
    }

    /// Finds a flag as it is `written`, with its dashes. Also says whether this spelling turns a switch on.
    pub fn resolve(&self, written: &str) -> Result<(Definition<'a>, bool), Error> {
        let flag = written.replace('_', "-");
        let mut aliases = ALIASES.split_whitespace().filter_map(|entry| entry.split_once('='));
        let aliased = aliases.find(|(alias, _)| *alias == flag).map(|(_, name)| name);
        let name = aliased.or(flag.strip_prefix("--")).unwrap_or_default();
        if let Some(definition) = self.find(name) {
            return Ok((definition, true));
        }
        let switch = |name: &str| self.find(name).filter(|found| found.arity == Arity::Switch);
        let (name, is_on) = name.strip_prefix("no-").map_or((name, true), |name| (name, false));
        if let Some(definition) = switch(name) {
            return Ok((definition, is_on));
        }
        let opposite = match name.split_once('-') {
            Some(("enable", rest)) => switch(&format!("disable-{rest}")),
            Some(("disable", rest)) => switch(&format!("enable-{rest}")),
            _ => None,
        };
        opposite.map(|definition| (definition, !is_on)).ok_or_else(|| self.unknown(written))
    }

    fn unknown(&self, written: &str) -> Error {
        let flag = String::from_iter(written.chars().take(100));
        let name = flag.trim_start_matches('-').replace('_', "-");
        // argparse takes the start of a name for the whole.
        let distance = |known: &&str| {
            if known.starts_with(&name) { 0 } else { strsim::damerau_levenshtein(&name, known) }
        };
        let nearest = self.0.iter().map(|definition| definition.name).min_by_key(distance);
        Error::Unknown { flag, nearest: nearest.expect("there are flags").into() }
    }
}

fn define(entry: &'static str, treatment: Treatment) -> Definition<'static> {
    let (name, arity, harmless) = match (entry.strip_suffix("..."), entry.split_once('=')) {
        (Some(name), _) => (name, Arity::Several, ""),
        (None, Some((name, harmless))) => (name, Arity::One, harmless),
        (None, None) => (entry, Arity::Switch, ""),
    };
    Definition { name, arity, treatment: Some(treatment), harmless }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn each_flag_is_listed_once_and_each_alias_leads_to_one() {
        let own = [OwnFlag { name: "gpu-memory-utilization".into(), arity: Arity::One }];
        let names = Names::new(&own);
        let mut seen = BTreeSet::new();
        for definition in &names.0 {
            assert!(seen.insert(definition.name), "{}", definition.name);
        }
        for entry in ALIASES.split_whitespace() {
            let (alias, name) = entry.split_once('=').unwrap();
            assert_eq!(names.resolve(alias).unwrap().0.name, name);
        }
    }

    #[test]
    fn a_switch_has_three_more_spellings() {
        let names = Names::new(&[]);
        for (written, wanted) in [
            ("--enable_lora", true),
            ("--no-enable-lora", false),
            ("--disable-lora", false),
            ("--no-disable-lora", true),
        ] {
            let (definition, is_on) = names.resolve(written).unwrap();
            assert_eq!((definition.name, is_on), ("enable-lora", wanted));
        }
        assert!(names.resolve("--no-port").is_err());
    }
}
