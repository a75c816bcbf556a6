//! Checks a change of policy against a view of the cluster.

use bytesize::ByteSize;

use crate::View;
use crate::policy::{Policy, PolicyError, Rule, Scope};
use crate::view::{Change, POLICY};

impl View {
    /// Whether a rule for this scope applies to any node now.
    pub fn has_node_in(&self, scope: &Scope) -> bool {
        self.claims.iter().any(|(id, claim)| match scope {
            Scope::Cluster => true,
            Scope::Model(name) => claim.names.contains(name),
            Scope::Node(own) => id == own,
            Scope::Device(device) => claim.is_on(device),
            Scope::Key(_) => false,
        })
    }

    /// The change that sets a rule.
    pub(crate) fn set_rule(&self, scope: &Scope, given: Rule) -> Result<Change, PolicyError> {
        given.check(scope)?;
        let key = format!("{POLICY}{scope}");
        let devices = match scope {
            Scope::Node(id) => {
                self.claims.get(id).iter().flat_map(|claim| claim.devices()).cloned().collect()
            }
            Scope::Device(device) => vec![device.clone()],
            Scope::Cluster | Scope::Model(_) | Scope::Key(_) => Vec::new(),
        };
        let mut change = Change { devices, ..Change::default() };
        if given == Rule::default() {
            change.writes.push((key, None));
            return Ok(change);
        }
        if let (Scope::Node(id), []) = (scope, &change.devices[..]) {
            return Err(PolicyError::NoSuchNode(id.clone()));
        }
        let old = self.policy.rule(scope);
        let mut policy = self.policy.clone();
        let rule = Rule {
            draft_time_share: given.draft_time_share.or(old.draft_time_share),
            memory: given.memory.or(old.memory),
            weight: given.weight.or(old.weight),
            tokens_per_minute: given.tokens_per_minute.or(old.tokens_per_minute),
            requests_per_minute: given.requests_per_minute.or(old.requests_per_minute),
        };
        policy.0.insert(scope.clone(), rule);
        change.put(key, &rule);
        change
            .devices
            .iter()
            .try_for_each(|device| self.check_fit(device, &policy, given.memory))?;
        Ok(change)
    }

    /// Checks a device's nodes against `policy`, and against a new cap on its `memory`.
    fn check_fit(
        &self,
        device: &str,
        policy: &Policy,
        memory: Option<u64>,
    ) -> Result<(), PolicyError> {
        let cap = policy.rule(&Scope::Device(device.into())).draft_time_share.unwrap_or(1.0);
        for (node, claim) in self.claims.iter().filter(|(_, claim)| claim.is_on(device)) {
            let share = policy.rule(&Scope::Node(node.clone())).draft_time_share.unwrap_or(0.0);
            if share > cap {
                return Err(PolicyError::AboveCap {
                    node: node.clone(),
                    share,
                    device: device.into(),
                    cap,
                });
            }
            if memory > Some(claim.capacity) {
                return Err(PolicyError::AboveCapacity {
                    device: device.into(),
                    capacity: ByteSize(claim.capacity),
                });
            }
        }
        let holders = self.holders(device);
        match memory.filter(|memory| *memory < holders.total()).map(ByteSize) {
            Some(memory) => {
                Err(PolicyError::BelowClaims { device: device.into(), memory, holders })
            }
            None => Ok(()),
        }
    }
}
