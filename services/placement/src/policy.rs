//! The operators' rules: each draft's share of time, each device's caps, and each API key's weight and rate limits.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZero;
use std::str::FromStr;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use tandem_domain::{BadKeyName, DEFAULT_DRAFT_SHARE, KeyName, NodeId, Weight};

use crate::Claim;
use crate::claim::Holders;

const LONGEST_SCOPE: usize = 1024;

/// What a rule is for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// All nodes.
    Cluster,
    /// Those that serve a model under this name.
    Model(String),
    /// One node. It takes the rule with it when it stops.
    Node(NodeId),
    /// Caps for all nodes on a device.
    Device(String),
    /// The API keys with this name.
    Key(KeyName),
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cluster => write!(f, "cluster"),
            Self::Model(name) => write!(f, "model:{name}"),
            Self::Node(id) => write!(f, "node:{id}"),
            Self::Device(id) => write!(f, "device:{id}"),
            Self::Key(name) => write!(f, "key:{name}"),
        }
    }
}

impl FromStr for Scope {
    type Err = PolicyError;

    fn from_str(text: &str) -> Result<Self, PolicyError> {
        let is_plain = text.len() <= LONGEST_SCOPE && !text.contains(char::is_control);
        match text.split_once(':').filter(|(_, name)| is_plain && !name.is_empty()) {
            None if text == "cluster" => Ok(Self::Cluster),
            Some(("model", name)) => Ok(Self::Model(name.into())),
            Some(("node", id)) => Ok(Self::Node(NodeId(id.into()))),
            Some(("device", id)) => Ok(Self::Device(id.into())),
            Some(("key", name)) => Ok(Self::Key(name.parse()?)),
            _ => Err(PolicyError::Scope(text.chars().take(100).collect())),
        }
    }
}

/// What is set for one scope.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    /// The draft's part of a node's busy time. For a device, the most that any of its nodes gets.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub draft_time_share: Option<f64>,
    /// For a device, the bytes that its nodes may claim together.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<u64>,
    /// For a key, its weight among the keys that a node is shared between.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight: Option<Weight>,
    /// For a key, the uncached prompt tokens and the generated tokens that each router allows it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens_per_minute: Option<NonZero<u64>>,
    /// For a key, the requests that each router allows it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requests_per_minute: Option<NonZero<u64>>,
}

/// A change of policy that was refused. The policy is as it was.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum PolicyError {
    #[error("{0:?} is no scope; give cluster, model:NAME, node:ID, device:ID or key:NAME")]
    Scope(String),
    #[error(transparent)]
    KeyName(#[from] BadKeyName),
    #[error("only an API key has a weight or a rate limit; give key:NAME")]
    LimitOfNoKey,
    #[error("an API key has no draft share; give a weight or a rate limit")]
    ShareOfKey,
    #[error("{0} is no share; give a number from 0 to 1")]
    Share(f64),
    #[error("only a device has memory to cap; give device:ID, as `tandem status` names it")]
    MemoryOfNoDevice,
    #[error("there is no node {0}; `tandem status` lists them")]
    NoSuchNode(NodeId),
    #[error(
        "a share of {share} for {node} does not fit under a cap of {cap} for its device {device}; raise the \
         cap, or lower the node's share"
    )]
    AboveCap { node: NodeId, share: f64, device: String, cap: f64 },
    #[error(
        "{memory} does not fit what is claimed on {device}: {holders}; stop a node first, or give more"
    )]
    BelowClaims { device: String, memory: ByteSize, holders: Holders },
    #[error("{device} has only {capacity}; give no more than that")]
    AboveCapacity { device: String, capacity: ByteSize },
}

/// Refuses what is outside 0 to 1, or no number.
pub fn check_share(share: f64) -> Result<f64, PolicyError> {
    if (0.0..=1.0).contains(&share) { Ok(share.abs()) } else { Err(PolicyError::Share(share)) }
}

impl Rule {
    /// Whether it limits a key's tokens or requests.
    pub fn has_rate_limit(&self) -> bool {
        self.tokens_per_minute.is_some() || self.requests_per_minute.is_some()
    }

    pub(crate) fn check(self, scope: &Scope) -> Result<(), PolicyError> {
        self.draft_time_share.map(check_share).transpose()?;
        let is_key = matches!(scope, Scope::Key(_));
        if is_key && self.draft_time_share.is_some() {
            return Err(PolicyError::ShareOfKey);
        }
        if !is_key && (self.weight.is_some() || self.has_rate_limit()) {
            return Err(PolicyError::LimitOfNoKey);
        }
        let is_misplaced = self.memory.is_some() && !matches!(scope, Scope::Device(_));
        if is_misplaced { Err(PolicyError::MemoryOfNoDevice) } else { Ok(()) }
    }
}

/// All rules.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy(pub BTreeMap<Scope, Rule>);

impl Policy {
    /// An empty one, if the scope has none.
    pub fn rule(&self, scope: &Scope) -> Rule {
        self.0.get(scope).copied().unwrap_or_default()
    }

    /// A node's share: that of the narrowest rule, under its devices' caps and under its own `flag`.
    pub(crate) fn share(&self, id: &NodeId, claim: &Claim, flag: Option<f64>) -> f64 {
        let of = |scope: Scope| self.rule(&scope).draft_time_share;
        let of_model =
            claim.names.iter().filter_map(|name| of(Scope::Model(name.clone()))).reduce(f64::min);
        let given = of(Scope::Node(id.clone())).or(of_model).or(of(Scope::Cluster)).or(flag);
        let caps = claim.devices().map(|device| of(Scope::Device(device.clone()))).chain([flag]);
        caps.flatten().fold(given.unwrap_or(DEFAULT_DRAFT_SHARE), f64::min)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::View;

    fn view(keys: &[(&str, &str)]) -> View {
        let mut view = View::default();
        keys.iter().for_each(|(key, value)| view.apply(key, Some(value.as_bytes())));
        view
    }

    /// As the first release wrote them.
    const VERSION_1: [(&str, &str); 4] = [
        ("policy/cluster", r#"{"draft_time_share":0.5,"version":1}"#),
        ("policy/model:org/a", r#"{"draft_time_share":0.2,"version":1}"#),
        ("policy/node:n1", r#"{"draft_time_share":0.1,"version":1}"#),
        ("policy/device:host/cpu", r#"{"draft_time_share":0.4,"memory":1000,"version":1}"#),
    ];

    #[test]
    fn the_narrowest_rule_holds_under_the_devices_cap_and_the_nodes_flag() {
        let view = view(&VERSION_1);
        assert_eq!((view.faults.len(), view.room("host/cpu", 5000)), (0, 1000));
        for (node, model, device, flag, want) in [
            ("n1", "org/a", "x", None, 0.1),
            ("n2", "org/a", "x", None, 0.2),
            ("n2", "b", "x", None, 0.5),
            ("n2", "b", "host/cpu", None, 0.4),
            ("n2", "b", "x", Some(0.3), 0.3),
            ("n1", "b", "x", Some(0.9), 0.1),
        ] {
            let claim =
                Claim { device: device.into(), names: vec![model.into()], ..Claim::default() };
            assert_eq!(view.policy.share(&NodeId(node.into()), &claim, flag), want);
        }
        let without = |flag| Policy::default().share(&NodeId("n".into()), &Claim::default(), flag);
        assert_eq!([None, Some(0.9)].map(without), [0.35, 0.9]);
    }

    #[test]
    fn keys_that_make_no_sense_are_skipped_with_their_reason() {
        for (key, value, reason) in [
            ("policy/cluster", r#"{"draft_time_share":1.5,"version":1}"#, "no share"),
            ("policy/cluster", r#"{"draft_time_share":0.5,"version":2}"#, "version"),
            ("policy/cluster", r#"{"memory":5,"version":1}"#, "only a device"),
            ("policy/cluster", r#"{"weight":2,"version":1}"#, "only an API key"),
            ("policy/key:a", r#"{"weight":0,"version":1}"#, "no weight"),
            ("policy/key:a", r#"{"tokens_per_minute":0,"version":1}"#, "nonzero"),
            ("policy/key:a b", r#"{"weight":2,"version":1}"#, "a key's name"),
            ("policy/rack:7", r#"{"version":1}"#, "no scope"),
            ("policy/cluster", "[", "EOF"),
            ("claims/n", r#"{"version":1}"#, "missing field"),
        ] {
            let view = view(&[(key, value)]);
            assert!(view.faults[key].contains(reason), "{:?}", view.faults);
            assert!(view.policy.0.is_empty() && view.claims.is_empty());
        }
        let saved = view(&[(
            "policy/cluster",
            "\u{feff}{\"version\": 1,\r\n \"draft_time_share\": 1}\r\n",
        )]);
        assert_eq!(saved.policy.rule(&Scope::Cluster).draft_time_share, Some(1.0));
    }
}
