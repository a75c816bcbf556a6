//! `tandem.v1.Cluster`: status and policy.

use std::num::NonZero;
use std::sync::Arc;

use tandem_domain::Weight;
use tandem_placement::{Placement, PlacementError, PolicyError, Scope};
use tandem_proto::v1::cluster_server::Cluster;
use tandem_proto::v1::{GetPolicyRequest, Policy, Rule, StatusRequest, StatusResponse};
use tandem_security::Access;
use tonic::{Request, Response, Status};

use super::error::Reply;
use crate::directory::Directory;
use crate::error::{RouterError, invalid};

pub struct ClusterService {
    pub directory: Arc<Directory>,
    pub placement: Placement,
    pub access: Access,
}

fn refusal(error: impl Into<PlacementError>) -> Status {
    match error.into() {
        PlacementError::Policy(error) => match error {
            PolicyError::Scope(_) | PolicyError::KeyName(_) | PolicyError::LimitOfNoKey => {
                invalid("scope", error).into()
            }
            PolicyError::Share(_) | PolicyError::ShareOfKey => {
                invalid("draft_time_share", error).into()
            }
            PolicyError::MemoryOfNoDevice => invalid("memory_bytes", error).into(),
            PolicyError::NoSuchNode(_) => Status::not_found(error.to_string()),
            _ => Status::failed_precondition(error.to_string()),
        },
        error => Status::unavailable(error.to_string()),
    }
}

fn read_rule(rule: &Rule) -> Result<tandem_placement::Rule, RouterError> {
    let limit = |param: &str, limit: Option<u64>| {
        let zero = || invalid(param, format!("{param} is 0; give at least 1, or clear the rule"));
        limit.map(|limit| NonZero::new(limit).ok_or_else(zero)).transpose()
    };
    let weight = rule.weight.map(Weight::try_from).transpose();
    Ok(tandem_placement::Rule {
        draft_time_share: rule.draft_time_share,
        memory: rule.memory_bytes,
        weight: weight.map_err(|error| invalid("weight", error))?,
        tokens_per_minute: limit("tokens_per_minute", rule.tokens_per_minute)?,
        requests_per_minute: limit("requests_per_minute", rule.requests_per_minute)?,
    })
}

#[tonic::async_trait]
impl Cluster for ClusterService {
    async fn status(&self, _: Request<StatusRequest>) -> Reply<StatusResponse> {
        Ok(Response::new(StatusResponse { nodes: self.directory.statuses() }))
    }

    async fn get_policy(&self, _: Request<GetPolicyRequest>) -> Reply<Policy> {
        let view = self.placement.read().await.map_err(refusal)?;
        let rules = view.policy.0.iter().map(|(scope, rule)| Rule {
            scope: scope.to_string(),
            draft_time_share: rule.draft_time_share,
            memory_bytes: rule.memory,
            weight: rule.weight.map(Weight::get),
            tokens_per_minute: rule.tokens_per_minute.map(NonZero::get),
            requests_per_minute: rule.requests_per_minute.map(NonZero::get),
        });
        let unmatched = view.policy.0.keys().filter(|scope| match scope {
            Scope::Cluster => false,
            Scope::Key(name) => !self.access.may_have_name(name),
            scope => !view.has_node_in(scope),
        });
        Ok(Response::new(Policy {
            rules: rules.collect(),
            unmatched_scopes: unmatched.map(Scope::to_string).collect(),
            skipped: view.faults.clone().into_iter().collect(),
        }))
    }

    async fn set_policy(&self, rule: Request<Rule>) -> Reply<Policy> {
        let scope: Scope = rule.get_ref().scope.parse().map_err(refusal)?;
        let rule = read_rule(rule.get_ref())?;
        let names_a_key = matches!(&scope, Scope::Key(name) if self.access.has_key(name.as_str()));
        if names_a_key && rule != tandem_placement::Rule::default() {
            let message =
                "the scope holds a key, and every key may read the policy; give the key's name";
            return Err(invalid("scope", message).into());
        }
        self.placement.set_rule(&scope, rule).await.map_err(refusal)?;
        self.get_policy(Request::new(GetPolicyRequest {})).await
    }
}
