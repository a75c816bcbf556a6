//! The recent traffic of one revision, from its nodes' reports. All routers hear the same reports, so they see the
//! same traffic whichever part of it they carry.

use std::collections::BTreeMap;

use tandem_domain::{Demand, NodeId, Work};

use super::census::Census;
use crate::failover::REFUSALS;

/// Fewer prompts say too little about the mix, so light traffic is remembered for longer.
const LEAST_PROMPTS: f64 = 16.0;

/// Traffic, for each second.
#[derive(Clone, Copy, Debug)]
pub struct Mix {
    /// Requests, including those that were turned away.
    pub requests: f64,
    /// The mean prompt.
    pub prompt: Work,
    /// The tokens that their answers have, or would have had.
    pub answer_tokens: f64,
    /// The mean length of a sequence that decodes.
    pub context: f64,
}

/// Sums in which the past counts for ever less.
#[derive(Default)]
pub struct MixEstimator {
    /// Each node's latest counts.
    counted: BTreeMap<NodeId, Demand>,
    seconds: f64,
    admitted: Work,
    refused: Work,
    generated_tokens: f64,
    /// The nodes' work, times the seconds for which they had it.
    held: Work,
}

impl MixEstimator {
    /// Adds the `seconds` since the census before. The past fades by a factor of e in `memory` seconds.
    pub fn update(&mut self, census: &Census, seconds: f64, memory: f64) {
        let least_kept = (2.0 * LEAST_PROMPTS / self.admitted.waiting).min(1.0);
        self.fade((-seconds / memory).exp().max(least_kept));
        self.seconds += seconds;
        let counted = std::mem::take(&mut self.counted);
        for node in &census.nodes {
            let demand = node.forecast.demand;
            let before = counted.get(&node.id).unwrap_or(&demand);
            self.admitted = self.admitted + (demand.admitted - before.admitted);
            self.refused = self.refused + (demand.refused - before.refused);
            self.generated_tokens +=
                demand.generated_tokens.saturating_sub(before.generated_tokens) as f64;
            self.held = self.held + node.forecast.work * seconds;
            self.counted.insert(node.id.clone(), demand);
        }
    }

    fn fade(&mut self, kept: f64) {
        self.seconds *= kept;
        self.admitted = self.admitted * kept;
        self.refused = self.refused * kept;
        self.generated_tokens *= kept;
        self.held = self.held * kept;
    }

    /// The mix, once there have been enough requests.
    pub fn mix(&self) -> Option<Mix> {
        if self.admitted.waiting < LEAST_PROMPTS {
            return None;
        }
        // Several nodes count a request before its router gives up on it.
        let asked = self.admitted + self.refused * (REFUSALS as f64).recip();
        let prompt = asked * asked.waiting.recip();
        let requests = asked.waiting / self.seconds;
        let has_answers = self.held.answers > 0.0;
        Some(Mix {
            requests,
            prompt,
            answer_tokens: requests * self.generated_tokens / self.admitted.waiting,
            context: if has_answers {
                self.held.context / self.held.answers
            } else {
                prompt.unplaced
            },
        })
    }
}
