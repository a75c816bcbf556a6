//! One scheduler, with a cost model in place of its engine.

use std::time::Duration;

use fastrand::Rng;
use tandem_domain::{Blocks, Digest, DraftWork, PerModel, Proposal, Request, Sampled, SeqId};
use tandem_domain::{StepTimes, TargetWork, TokenId};
use tandem_scheduler::{Config, Drafter, Plan, Scheduler};

use crate::profile::Pass;
use crate::{Profile, Setup};

/// The one token that the simulated model ever says.
pub const SAID: TokenId = TokenId(0);
/// As on a real node.
const MAX_BLOCKS: usize = 1 << 22;

/// What a node's worker is sent. It takes effect between two steps.
pub enum Mail {
    Generate(Box<Request>, bool),
    Export(Vec<TokenId>, u64),
    Reserve,
    Grant(bool),
    EndImport(PerModel<usize>, (u64, Duration)),
    Remove,
}

/// A step on the device, whose results are known but not yet due.
struct Step {
    plan: Plan,
    proposals: Vec<Vec<Proposal>>,
    samples: Vec<Vec<Sampled>>,
    times: StepTimes,
}

pub struct Node {
    pub scheduler: Scheduler,
    pub mailbox: Vec<(SeqId, Mail)>,
    step: Option<Step>,
    /// For each sequence that the latest step only computed for, its rows in both models.
    pub computed: Vec<(SeqId, usize)>,
    /// When all that it has begun to send will have left.
    pub link_free: f64,
}

/// The blocks in each node's pool.
pub fn blocks(profile: &Profile, drafts: bool) -> Blocks {
    let tokens = profile.kv_memory[usize::from(drafts)] / profile.kv_bytes_per_token(drafts);
    Blocks::filled_by(tokens as usize).min(Blocks(MAX_BLOCKS))
}

impl Node {
    pub fn new(profile: &Profile, setup: &Setup) -> Self {
        let (blocks, context) = (blocks(profile, setup.draft_tokens > 0), profile.context);
        let drafter = match setup.draft_tokens {
            0 => Drafter::None,
            _ => Drafter::Model { revision: Digest([1; 32]), blocks, context },
        };
        let Setup { max_step_tokens, draft_tokens, .. } = *setup;
        let (revision, end_tokens) = Default::default();
        let config =
            Config { revision, blocks, max_step_tokens, drafter, draft_tokens, end_tokens };
        Self {
            scheduler: Scheduler::new(config),
            mailbox: Vec::new(),
            step: None,
            computed: Vec::new(),
            link_free: 0.0,
        }
    }

    pub fn is_busy(&self) -> bool {
        self.step.is_some()
    }

    /// Reads the mail and begins a step. Returns how long that takes, if there is one.
    pub fn begin(&mut self, profile: &Profile, acceptance: f64, rng: &mut Rng) -> Option<f64> {
        let scheduler = &mut self.scheduler;
        for (seq, mail) in self.mailbox.drain(..) {
            match mail {
                Mail::Generate(request, expects_kv) => {
                    scheduler.generate(seq, *request, expects_kv)
                }
                Mail::Export(prompt, peer) => scheduler.export(seq, prompt, peer),
                Mail::Reserve => _ = scheduler.reserve(seq),
                Mail::Grant(with_draft) => scheduler.grant(seq, with_draft),
                Mail::EndImport(arrived, cost) => scheduler.end_import(seq, arrived, cost),
                Mail::Remove => scheduler.remove(seq),
            }
        }
        let plan = scheduler.plan()?;
        let drafting = scheduler.draft_work(&plan);
        let guess = |rng: &mut Rng| Proposal {
            token: TokenId(u32::from(rng.f64() >= acceptance)),
            confidence: 1.0,
        };
        let proposals = Vec::from_iter(
            drafting.iter().map(|work| Vec::from_iter((0..work.propose).map(|_| guess(rng)))),
        );

        let (mut pass, mut samples) = (Pass::default(), Vec::with_capacity(drafting.len()));
        self.computed.clear();
        for (TargetWork { chunk, verify, sampler, .. }, draft) in
            scheduler.target_work(&plan, &proposals).iter().zip(&drafting)
        {
            let draws = sampler.map_or(0, |_| 1 + verify.len());
            pass.add(chunk.start, chunk.tokens.len() + verify.len(), draws);
            samples.push(vec![Sampled { token: SAID, ..Sampled::default() }; draws]);
            self.computed.extend(
                (draws == 0).then_some((chunk.seq, chunk.tokens.len() + draft.chunk.tokens.len())),
            );
        }
        let (draft, target) = (draft_seconds(profile, &drafting), profile.target.of(pass));
        let times = StepTimes {
            draft: Duration::from_secs_f64(draft),
            target: Duration::from_secs_f64(target),
        };
        self.step = Some(Step { plan, proposals, samples, times });
        Some(draft + target)
    }

    pub fn end(&mut self) {
        let Step { plan, proposals, samples, times } = self.step.take().expect("a step has begun");
        self.scheduler.commit(plan, &proposals, samples, times);
    }
}

/// One pass to catch up and guess, and one more for each further guess.
fn draft_seconds(profile: &Profile, work: &[DraftWork<'_>]) -> f64 {
    let Some(costs) = &profile.draft else { return 0.0 };
    let seconds = |number: usize| {
        let mut pass = Pass::default();
        for DraftWork { chunk, propose, .. } in work {
            let draws = usize::from(number < *propose);
            match number {
                0 => pass.add(chunk.start, chunk.tokens.len(), draws),
                _ => pass.add(chunk.start + chunk.tokens.len() + number - 1, draws, draws),
            }
        }
        costs.of(pass)
    };
    (0..work.iter().map(|work| work.propose).fold(1, usize::max)).map(seconds).sum()
}
