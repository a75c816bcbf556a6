//! One engine core, with a cost model for its executor.

use std::convert::Infallible;

use fastrand::Rng;
use tandem_core::{Command, EngineCore, Executor, KvEventPublisher, PullEstimator};
use tandem_domain::{
    Blocks, Digest, GroupId, Handling, Limits, Location, PerGroup, PrefixHash, PullSource,
    RecurrentPools, SeqId, Work,
};
use tandem_kv_cache::pool_sizes::{Split, split};
use tandem_kv_cache::{CacheGroup, CacheLayout, Retention, SlidingWindow};
use tandem_routing::{Assignment, Source};
use tandem_scheduler::{AdmissionController, Config, DraftLength, ProposerSpec};

use crate::executor::CostModel;
use crate::tiers::TierDriver;
use crate::{Costs, Profile, Setup, Windows};

/// As on a real node.
const MAX_BLOCKS: usize = 1 << 22;

pub struct Node<'a> {
    pub engine: EngineCore<CostModel<'a>>,
    pub admission: AdmissionController,
    /// Whether anything has happened since its last report.
    pub has_news: bool,
    /// Takes effect between two steps.
    pub mailbox: Vec<(SeqId, Command<Infallible>)>,
    /// When all that it has begun to send or to receive will have moved.
    pub link_free: f64,
    pub limits: Limits,
    pub pull_estimator: PullEstimator,
    tiers: TierDriver,
    /// The last time that [`Self::take_tier_wake`] gave.
    tier_wake: Option<f64>,
    /// With one watcher, which stands for all routers.
    publisher: KvEventPublisher,
}

/// The blocks that the memory holds for every layer.
fn blocks(profile: &Profile, setup: &Setup) -> Blocks {
    let tokens = profile.pool_tokens(setup.draft_tokens > 0, setup.max_step_tokens);
    Blocks::filled_by(tokens).min(Blocks(MAX_BLOCKS))
}

/// The target's cache groups, sized as on a real node.
fn target_groups(costs: &Costs, blocks: Blocks, step_tokens: usize) -> Vec<CacheGroup> {
    let revision = Digest::default();
    let Some(Windows { layers, tokens }) = costs.windows else {
        let pools =
            costs.recurrent.map(|all| RecurrentPools::beside(blocks, all.blocks_for_each_log));
        let snapshots = pools.map(|pools| CacheGroup::snapshots(revision, pools));
        return [CacheGroup::required_kv(revision, blocks)].into_iter().chain(snapshots).collect();
    };
    let window = SlidingWindow { tokens, step_tokens };
    let sizes = split(blocks, Split { whole: costs.layers - layers, windows: layers }, window);
    let windowed = CacheGroup {
        layout: CacheLayout::Kv,
        retention: Retention::Window(sizes.windows, window),
        revision: Digest::of("windows", [revision.0]),
    };
    vec![CacheGroup::required_kv(revision, sizes.whole), windowed]
}

impl<'a> Node<'a> {
    pub fn new(profile: &'a Profile, setup: &Setup, max_queue: usize, rng: Rng) -> Self {
        let blocks = blocks(profile, setup);
        let revision = Digest::default();
        let mut groups = target_groups(&profile.target, blocks, setup.max_step_tokens);
        let mut proposer = None;
        if setup.draft_tokens > 0 {
            let group = GroupId(groups.len());
            groups.push(CacheGroup {
                layout: CacheLayout::Kv,
                retention: Retention::BestEffort(blocks),
                revision,
            });
            let is_stepwise = profile.is_cpu();
            proposer = Some(ProposerSpec {
                group,
                input_group: None,
                context: profile.context,
                block: 1,
                is_stepwise,
            });
        }
        let fixed = DraftLength::Fixed(setup.draft_tokens);
        let draft_length = if setup.is_adaptive { DraftLength::Auto } else { fixed };
        let config = Config {
            groups: PerGroup(groups),
            max_step_tokens: setup.max_step_tokens,
            proposer,
            // The simulated text is all one token, which the n-gram proposer would always predict.
            uses_ngram: false,
            draft_length,
            draft_branches: draft_length.usual_branches(),
            draft_history: 0,
            draft_share: setup.draft_time_share,
            experts: profile.target.experts,
            end_tokens: Vec::new(),
            keeps_finished: false,
        };
        let mut engine = EngineCore::new(config, CostModel::new(profile, setup.acceptance, rng));
        let tiers = TierDriver::new(&mut engine.scheduler, profile, setup.tiers);
        let admission = AdmissionController::new(max_queue, engine.scheduler.stats());
        let pool_tokens = engine.scheduler.load().kv.size().tokens();
        let limits = Limits { vocab: usize::MAX, context: profile.context, pool_tokens };
        let mut publisher = KvEventPublisher::default();
        publisher.watch(0);
        Self {
            engine,
            admission,
            has_news: true,
            mailbox: Vec::new(),
            link_free: 0.0,
            limits,
            tiers,
            pull_estimator: PullEstimator::default(),
            tier_wake: None,
            publisher,
        }
    }

    /// The blocks whose fastest location has changed since the last call.
    pub fn cache_changes(&mut self) -> Vec<(PrefixHash, Option<Location>)> {
        self.publisher.publish(self.engine.scheduler.take_kv_events());
        let (changes, _) = self.publisher.take(0);
        self.has_news |= changes.has_more;
        changes.blocks
    }

    /// The requests that it has been sent, and that have not ended.
    pub fn requests(&self) -> usize {
        let load = self.engine.scheduler.load();
        load.running + load.waiting + self.mailbox.len()
    }

    /// The pull that a router has named for a request, unless computing is faster.
    pub fn weigh_pull(&mut self, assignment: &Assignment) -> Option<PullSource> {
        let Source { node, tokens } = assignment.source.as_ref()?;
        let positions = assignment.cached..assignment.reusable();
        let peer = node.0.parse().expect("ids are numbers");
        let is_worth = self.pull_estimator.is_worth_pulling(&self.admission.forecast(), positions);
        is_worth.then_some(PullSource { peer, tokens: *tokens })
    }

    pub fn has_room(&mut self, work: Work, handling: &Handling) -> bool {
        handling.is_admitted || {
            self.admission.update(self.engine.scheduler.stats());
            self.admission.check(work, handling).is_ok()
        }
    }

    /// Reads the mail and submits a step. Returns the seconds that it takes, if there is one.
    pub fn submit(&mut self, now: f64) -> Option<f64> {
        self.has_news = true;
        for (seq, command) in self.mailbox.drain(..) {
            self.engine.apply(seq, command);
        }
        self.tiers.deliver_events(now, &mut self.engine.scheduler);
        let plan = self.engine.scheduler.schedule();
        self.tiers.start_actions(now, &mut self.engine.scheduler);
        let plan = plan?;
        let start = self.engine.executor.device_time();
        let Ok(()) = self.engine.submit(plan, &mut |_| {});
        Some((self.engine.executor.device_time() - start).as_secs_f64())
    }

    /// When an idle node has to look at its tiers again, unless that time was given already.
    pub fn take_tier_wake(&mut self, now: f64) -> Option<f64> {
        let time = self.tiers.next_event()?;
        let is_known = self.tier_wake.replace(time) == Some(time) && time > now;
        (!is_known).then_some(time)
    }

    pub fn collect(&mut self, now: f64) {
        let Ok(()) = self.engine.collect(&mut |_| {});
        self.tiers.start_actions(now, &mut self.engine.scheduler);
    }
}
