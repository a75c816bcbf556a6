//! One scheduler, with a cost model in place of its engine.

use std::time::Duration;

use fastrand::Rng;
use tandem_domain::{Blocks, Digest, Pass, PerModel, Proposal, Request, Sampled, SeqId};
use tandem_domain::{Handling, TargetWork, TokenId, Work};
use tandem_scheduler::{
    AdmissionController, Config, DraftLength, DraftModel, Drafter, Plan, Scheduler,
};

use crate::{Profile, Setup};

/// The one token that the simulated model ever says.
pub const OUTPUT_TOKEN_IDS: TokenId = TokenId(0);
/// As on a real node.
const MAX_BLOCKS: usize = 1 << 22;

/// What a node's worker is sent. It takes effect between two steps.
pub enum Mail {
    Generate(Box<Request>, bool),
    Export(Vec<TokenId>, Box<Handling>, u64),
    Reserve,
    Grant(bool),
    EndImport(PerModel<usize>, (u64, Duration)),
    Remove,
}

/// A step on the device, whose results are known but not yet due.
struct Step {
    plan: Plan,
    samples: Vec<Vec<Sampled>>,
    time: Duration,
}

pub struct Node {
    pub scheduler: Scheduler,
    pub admission: AdmissionController,
    /// Whether anything has happened since its last report.
    pub has_news: bool,
    pub mailbox: Vec<(SeqId, Mail)>,
    step: Option<Step>,
    /// When all that it has begun to send will have left.
    pub link_free: f64,
}

/// The blocks in each node's pool.
pub fn blocks(profile: &Profile, drafts: bool) -> Blocks {
    let tokens = profile.kv_memory[usize::from(drafts)] / profile.kv_bytes_per_token(drafts);
    Blocks::filled_by(tokens as usize).min(Blocks(MAX_BLOCKS))
}

impl Node {
    pub fn new(profile: &Profile, setup: &Setup, max_queue: usize) -> Self {
        let blocks = blocks(profile, setup.draft_tokens > 0);
        let context = profile.context;
        let model = DraftModel {
            revision: Digest([1; 32]),
            blocks,
            context,
            is_stepwise: profile.is_cpu(),
            reads_states: false,
        };
        // The simulated text is all one token, which the n-gram proposer would always predict.
        let drafter =
            Drafter { model: (setup.draft_tokens > 0).then_some(model), uses_ngram: false };
        let Setup { max_step_tokens, draft_tokens, draft_time_share: draft_share, .. } = *setup;
        let draft_length =
            if setup.is_adaptive { DraftLength::Auto } else { DraftLength::Fixed(draft_tokens) };
        let (revision, end_tokens) = Default::default();
        let config = Config {
            revision,
            blocks,
            max_step_tokens,
            drafter,
            draft_length,
            draft_share,
            end_tokens,
        };
        let scheduler = Scheduler::new(config);
        let admission = AdmissionController::new(max_queue, scheduler.stats());
        let mailbox = Vec::new();
        Self { scheduler, admission, has_news: true, mailbox, step: None, link_free: 0.0 }
    }

    /// Those that it has been sent, and that have not ended.
    pub fn requests(&self) -> usize {
        let load = self.scheduler.load();
        load.running + load.waiting + self.mailbox.len()
    }

    pub fn has_room(&mut self, work: Work, handling: &Handling) -> bool {
        handling.is_admitted || {
            self.admission.update(self.scheduler.stats());
            self.admission.check(work, handling).is_ok()
        }
    }

    pub fn is_busy(&self) -> bool {
        self.step.is_some()
    }

    /// Reads the mail and begins a step. Returns how long that takes, if there is one.
    pub fn begin(&mut self, profile: &Profile, acceptance: f64, rng: &mut Rng) -> Option<f64> {
        let scheduler = &mut self.scheduler;
        self.has_news = true;
        for (seq, mail) in self.mailbox.drain(..) {
            match mail {
                Mail::Generate(request, expects_kv) => {
                    scheduler.generate(seq, *request, expects_kv)
                }
                Mail::Export(prompt, handling, peer) => {
                    scheduler.export(seq, prompt, *handling, peer)
                }
                Mail::Reserve => _ = scheduler.reserve(seq),
                Mail::Grant(with_draft) => scheduler.grant(seq, with_draft),
                Mail::EndImport(arrived, cost) => scheduler.end_import(seq, arrived, cost),
                Mail::Remove => scheduler.remove(seq),
            }
        }
        let mut plan = scheduler.plan()?;
        let mut draft_seconds = 0.0;
        while scheduler.next_round(&mut plan, &mut |_, draft_tokens| draft_tokens.len()) {
            let work = scheduler.draft_work(&plan);
            let costs = profile.draft.as_ref()?;
            let seconds: f64 = Pass::of_draft(&work).into_iter().map(|pass| costs.of(pass)).sum();
            let proposals = work
                .iter()
                .map(|work| (0..work.propose).map(|_| draft_token(acceptance, rng)).collect());
            let proposals = Some(proposals.collect());
            scheduler.end_round(&mut plan, proposals, Duration::from_secs_f64(seconds));
            draft_seconds += seconds;
        }
        let output_token_ids = |TargetWork { verify, sampler, .. }: &TargetWork| {
            vec![
                Sampled { token: OUTPUT_TOKEN_IDS, ..Sampled::default() };
                sampler.map_or(0, |_| 1 + verify.len())
            ]
        };
        let samples = scheduler.target_work(&plan).iter().map(output_token_ids).collect();
        let seconds = profile.target.of(plan.pass());
        self.step = Some(Step { plan, samples, time: Duration::from_secs_f64(seconds) });
        Some(draft_seconds + seconds)
    }

    pub fn end(&mut self) {
        let Step { plan, samples, time } = self.step.take().expect("a step has begun");
        self.scheduler.commit(plan, samples, time);
    }
}

/// A draft token that is accepted as often as its confidence says. The mean of that is `acceptance`.
fn draft_token(acceptance: f64, rng: &mut Rng) -> Proposal {
    let confidence = rng.f64().powf((1.0 - acceptance) / acceptance);
    Proposal { token: TokenId(u32::from(rng.f64() >= confidence)), confidence: confidence as f32 }
}
