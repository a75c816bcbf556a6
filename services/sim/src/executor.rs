//! An executor that computes nothing, and takes the time that a profile says.

use std::convert::Infallible;
use std::time::Duration;

use fastrand::Rng;
use tandem_core::{Executor, LayerHook};
use tandem_domain::{BlockId, DraftTree, DraftWork, GroupId, Pass, Proposal, Sampled};
use tandem_domain::{MAX_BRANCHES, TargetOutput, TargetWork, TokenId};
use tandem_scheduler::CacheWrites;

use crate::Profile;

/// The one token that the simulated model ever samples.
pub const OUTPUT_TOKEN: TokenId = TokenId(0);

/// How often each later candidate is right where the first is not, as measured for the default pair of models.
const LATER_RANKS: [f64; MAX_BRANCHES - 1] = [0.48, 0.19, 0.1];

/// That pair's acceptance rate. A draft with a lower one has worse later candidates too.
const MEASURED_ACCEPTANCE: f64 = 0.77;

pub struct CostModel<'a> {
    profile: &'a Profile,
    /// The mean probability that a first candidate is accepted.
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

    /// The candidates for one position. Each is accepted as often as its probability says.
    fn candidates(&mut self, branches: usize) -> DraftTree {
        let first = self.rng.f64().powf((1.0 - self.acceptance) / self.acceptance);
        let quality = (self.acceptance / MEASURED_ACCEPTANCE).min(1.0);
        let later = LATER_RANKS.iter().map(|share| share * quality * (1.0 - first));
        let mut draw = self.rng.f64();
        let mut tree = DraftTree::default();
        for (probability, wrong) in [first].into_iter().chain(later).take(branches).zip(1..) {
            let is_right = (0.0..probability).contains(&draw);
            tree.push(None, if is_right { OUTPUT_TOKEN } else { TokenId(wrong) }, probability);
            draw -= probability;
        }
        tree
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
        let seconds = DraftWork::passes(work, 1).into_iter().map(|pass| costs.of(pass)).sum();
        self.device_time += Duration::from_secs_f64(seconds);
        let propose = |work: &DraftWork| {
            Ok((0..work.expansions()).map(|_| self.candidates(work.branches)).collect())
        };
        Ok(work.iter().map(propose).collect())
    }

    fn submit(&mut self, work: &[TargetWork<'_>], _: LayerHook<'_>) -> Result<(), Infallible> {
        let costs = &self.profile.target;
        let mut pass = Pass::default();
        let mut saved = 0.0;
        let mut sequences = 0;
        for TargetWork { chunk, verify, sampler, .. } in work {
            let samples = sampler.map_or(0, |_| 1 + verify.len());
            let rows = chunk.tokens.len() + verify.len();
            pass.add(chunk.start, rows, samples);
            saved += costs.saved_by_windows(chunk.start, rows);
            sequences += usize::from(rows > 0);
            self.outputs
                .push(Ok(vec![Sampled { token: OUTPUT_TOKEN, ..Sampled::default() }; samples]));
        }
        let seconds = costs.of(pass) - saved + sequences as f64 * costs.per_sequence();
        self.device_time += Duration::from_secs_f64(seconds);
        Ok(())
    }

    fn collect(&mut self, _: LayerHook<'_>) -> Result<Vec<TargetOutput>, Infallible> {
        Ok(std::mem::take(&mut self.outputs))
    }

    fn write_cache(&mut self, _: &CacheWrites) -> Result<(), Infallible> {
        Ok(())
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
