//! `tandem.v1.Cluster`: status and policy.

use std::sync::Arc;

use tandem_placement::{Placement, PlacementError, PolicyError, Scope};
use tandem_proto::v1::cluster_server::Cluster;
use tandem_proto::v1::{GetPolicyRequest, Policy, Rule, StatusRequest, StatusResponse};
use tonic::{Request, Response, Status};

use super::error::Reply;
use crate::directory::Directory;
use crate::error::invalid;

pub struct ClusterService {
    pub directory: Arc<Directory>,
    pub placement: Placement,
}

fn refusal(error: impl Into<PlacementError>) -> Status {
    match error.into() {
        PlacementError::Policy(error) => match error {
            PolicyError::Scope(_) => invalid("scope", error).into(),
            PolicyError::Share(_) => invalid("draft_time_share", error).into(),
            PolicyError::MemoryOfNoDevice => invalid("memory_bytes", error).into(),
            PolicyError::NoSuchNode(_) => Status::not_found(error.to_string()),
            _ => Status::failed_precondition(error.to_string()),
        },
        error => Status::unavailable(error.to_string()),
    }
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
        });
        let unmatched = view
            .policy
            .0
            .keys()
            .filter(|scope| **scope != Scope::Cluster && !view.has_node_in(scope));
        Ok(Response::new(Policy {
            rules: rules.collect(),
            unmatched_scopes: unmatched.map(Scope::to_string).collect(),
            skipped: view.faults.clone().into_iter().collect(),
        }))
    }

    async fn set_policy(&self, rule: Request<Rule>) -> Reply<Policy> {
        let Rule { scope, draft_time_share, memory_bytes: memory } = rule.into_inner();
        let scope: Scope = scope.parse().map_err(refusal)?;
        let rule = tandem_placement::Rule { draft_time_share, memory };
        self.placement.set_rule(&scope, rule).await.map_err(refusal)?;
        self.get_policy(Request::new(GetPolicyRequest {})).await
    }
}
