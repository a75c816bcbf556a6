//! An executor that computes nothing, and takes the time that a profile says.

use std::convert::Infallible;
use std::time::Duration;

use fastrand::Rng;
use tandem_core::{Executor, LayerHook};
use tandem_domain::{BlockId, DraftTree, DraftWork, GroupId, Pass, Proposal, Sampled};
use tandem_domain::{TargetOutput, TargetWork, TokenId};

use crate::Profile;

/// The one token that the simulated model ever samples.
pub const OUTPUT_TOKEN: TokenId = TokenId(0);

pub struct CostModel<'a> {
    profile: &'a Profile,
    /// The mean probability that a draft token is accepted.
    acceptance: f64,
    rng: Rng,
    device_time: Duration,
    /// The results of the submitted pass.
    outputs: Vec<TargetOutput>,
}

impl<'a> CostModel<'a> {
    pub fn new(profile: &'a Profile, acceptance: f64, rng: Rng) -> Self {
        Self { profile, acceptance, rng, device_time: Duration::ZERO, outputs: Vec::new() }
    }

    /// A draft token that is accepted as often as its probability says.
    fn draft_token(&mut self) -> (TokenId, f64) {
        let probability = self.rng.f64().powf((1.0 - self.acceptance) / self.acceptance);
        (TokenId(u32::from(self.rng.f64() >= probability)), probability)
    }
}

impl Executor for CostModel<'_> {
    type Error = Infallible;
    type LogitsProcessor = Infallible;

    fn propose(
        &mut self,
        work: &[DraftWork<'_>],
        _: LayerHook<'_>,
    ) -> Result<Vec<Proposal>, Infallible> {
        let costs = self.profile.draft.as_ref().expect("only a draft has rounds");
        let seconds = DraftWork::passes(work).into_iter().map(|pass| costs.of(pass)).sum();
        self.device_time += Duration::from_secs_f64(seconds);
        let propose =
            |work: &DraftWork| Ok(DraftTree::chain((0..work.propose).map(|_| self.draft_token())));
        Ok(work.iter().map(propose).collect())
    }

    fn submit(&mut self, work: &[TargetWork<'_>], _: LayerHook<'_>) -> Result<(), Infallible> {
        let costs = &self.profile.target;
        let mut pass = Pass::default();
        let mut saved = 0.0;
        for TargetWork { chunk, verify, sampler, .. } in work {
            let samples = sampler.map_or(0, |_| 1 + verify.len());
            let rows = chunk.tokens.len() + verify.len();
            pass.add(chunk.start, rows, samples);
            saved += costs.saved_by_windows(chunk.start, rows);
            self.outputs
                .push(Ok(vec![Sampled { token: OUTPUT_TOKEN, ..Sampled::default() }; samples]));
        }
        self.device_time += Duration::from_secs_f64(costs.of(pass) - saved);
        Ok(())
    }

    fn collect(&mut self, _: LayerHook<'_>) -> Result<Vec<TargetOutput>, Infallible> {
        Ok(std::mem::take(&mut self.outputs))
    }

    fn device_time(&self) -> Duration {
        self.device_time
    }

    fn clear_block(&mut self, _: GroupId, _: BlockId) -> Result<(), Infallible> {
        Ok(())
    }

    fn poison(&mut self, _: GroupId, _: BlockId, _: usize) -> Result<(), Infallible> {
        Ok(())
    }
}
