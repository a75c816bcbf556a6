//! The adaptive draft against no draft and against fixed lengths, in the simulator.

use std::ops::ControlFlow;

use tandem_domain::{DEFAULT_DRAFT_SHARE, ExpertLoad, KNOTS, RequestError, RequestStats};
use tandem_sim::{Costs, Device, Load, Observer, Profile, Segment, Session, Setup, Tiers, Turn};
use tandem_sim::{Ranks, Shard, simulate};

/// The fixed lengths that are tried.
pub const LENGTHS: [usize; 6] = [1, 2, 3, 4, 5, 8];

/// The chance that a draft token of the default draft is accepted.
pub const ACCEPTANCE: f64 = 0.77;

/// A pair like the default one on two cores, whose passes are bound by memory up to `knee` rows.
fn cpu(knee: usize) -> Profile {
    let costs = |one_row: f64, knee: usize, kv_bytes_per_token: u64| Costs {
        model: String::new(),
        layers: 24,
        kv_bytes_per_token,
        passes: vec![(1, one_row), (knee, 1.15 * one_row), (11 * knee, 11.0 * one_row)],
        draws: vec![(1, 0.0), (11, 0.6 * one_row / knee as f64)],
        per_key: kv_bytes_per_token as f64 / 35e9,
        per_pair: kv_bytes_per_token as f64 / knee as f64 / 30e9,
        experts: None,
        windows: None,
        recurrent: None,
    };
    let target = costs(0.09, knee, 196_608);
    let draft = Some(costs(0.005, knee, 23_040));
    let device = format!("cpu with a knee at {knee} rows");
    Profile {
        device,
        is_measured: false,
        context: 8192,
        kv_memory: [64 << 30; 2],
        kv_per_step_token: [0; 2],
        ranks: Ranks::ONE,
        target,
        draft,
    }
}

/// Such a device with a mixture of experts, whose passes read more with each row until all are woken.
fn with_experts(knee: usize, experts: usize, active: usize) -> Profile {
    let load = ExpertLoad { experts, active, share: 0.7 };
    let mut profile = cpu(knee);
    let (_, one_row) = profile.target.passes[0];
    let pass = |rows: usize| {
        (rows, one_row * load.weights_read(rows).max(0.75 + rows as f64 / knee as f64))
    };
    profile.target.passes = KNOTS.map(pass).into();
    profile.target.experts = Some(load);
    profile.device = format!("{} and {active} of {experts} experts", profile.device);
    profile
}

/// An H100 with an 8B model, and a draft of so many parameters.
pub fn h100(draft: Option<f64>) -> Profile {
    Profile::stated(&Device::H100, &Shard::dense(8e9), draft.map(Shard::dense).as_ref()).unwrap()
}

/// Two CPUs, an H100 with a 1B draft, Granite's experts, and Qwen3-30B-A3B's with little compute and with much.
pub fn profiles() -> [Profile; 6] {
    [
        cpu(4),
        cpu(12),
        h100(Some(1e9)),
        with_experts(4, 32, 8),
        with_experts(4, 128, 8),
        with_experts(100, 128, 8),
    ]
}

/// Counts tokens until the streams begin to run out.
#[derive(Default)]
struct Meter {
    requests: usize,
    tokens: usize,
    seconds: f64,
}

impl Observer for Meter {
    fn due(&mut self, now: f64, _: usize, _: usize, _: usize) {
        self.requests -= 1;
        self.seconds = now;
    }

    fn tokens(&mut self, _: f64, _: usize, count: usize) {
        self.tokens += if self.requests > 0 { count } else { 0 };
    }

    fn ended(
        &mut self,
        _: f64,
        _: usize,
        outcome: Result<RequestStats, RequestError>,
    ) -> ControlFlow<()> {
        outcome.unwrap();
        if self.requests > 0 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }
}

/// Tokens a second, each over those with no draft.
#[derive(Debug)]
pub struct Margins {
    /// With `--draft-tokens auto`.
    pub adaptive: f64,
    /// The ratio to no draft, with a draft that is never right.
    pub useless: f64,
    /// For each of [`LENGTHS`].
    pub fixed: [f64; LENGTHS.len()],
}

impl Margins {
    /// For so many streams on one node that computes their prompts too, and starts knowing no cost.
    pub fn of(profile: &Profile, streams: usize) -> Self {
        let rng = &mut fastrand::Rng::with_seed(1);
        let session = |id| {
            let input = vec![Segment { id, len: rng.u32(20..140) }];
            Session { at: 0.0, turns: vec![Turn::new(input, rng.u32(40..200))] }
        };
        let sessions = &Vec::from_iter((0..40 + 4 * streams as u64).map(session));
        let rate = |draft_tokens, is_adaptive, acceptance| {
            let setup = Setup {
                prefill_nodes: 0,
                decode_nodes: 1,
                draft_tokens,
                is_adaptive,
                draft_time_share: DEFAULT_DRAFT_SHARE,
                max_step_tokens: (4 * streams).max(512),
                acceptance,
                link_bytes_per_second: 1e9,
                tiers: Tiers::NONE,
            };
            let mut meter = Meter { requests: sessions.len(), ..Meter::default() };
            simulate(
                profile,
                setup,
                Load { sessions, speed: 1.0, concurrency: Some(streams), think: 0.0 },
                &mut meter,
            );
            meter.tokens as f64 / meter.seconds
        };
        let plain = rate(0, false, ACCEPTANCE);
        let [adaptive, useless] =
            [ACCEPTANCE, 0.0].map(|acceptance| rate(1, true, acceptance) / plain);
        Self {
            adaptive,
            useless,
            fixed: LENGTHS.map(|length| rate(length, false, ACCEPTANCE) / plain),
        }
    }

    /// The adaptive draft's rate over that of the best fixed length.
    pub fn over_fixed(&self) -> f64 {
        self.adaptive / self.fixed.into_iter().fold(0.0, f64::max)
    }
}

/// Keeps the time of the last token.
struct LastToken(f64);

impl Observer for LastToken {
    fn due(&mut self, _: f64, _: usize, _: usize, _: usize) {}

    fn tokens(&mut self, now: f64, _: usize, _: usize) {
        self.0 = now;
    }

    fn ended(
        &mut self,
        _: f64,
        _: usize,
        outcome: Result<RequestStats, RequestError>,
    ) -> ControlFlow<()> {
        outcome.unwrap();
        ControlFlow::Continue(())
    }
}

/// The adaptive draft's rate over that of none, for the first answers of a decode node that is handed so many
/// streams at once. The node has computed no prompt, so it knows nothing of larger passes.
pub fn cold_start(profile: &Profile, streams: usize, acceptance: f64) -> f64 {
    let session = |id| {
        let input = vec![Segment { id, len: 17 }];
        Session { at: 0.0, turns: vec![Turn::new(input, 40)] }
    };
    let sessions = &Vec::from_iter((0..streams as u64).map(session));
    let [adaptive, plain] = [true, false].map(|is_adaptive| {
        let setup = Setup {
            prefill_nodes: streams,
            decode_nodes: 1,
            draft_tokens: is_adaptive.into(),
            is_adaptive,
            draft_time_share: DEFAULT_DRAFT_SHARE,
            max_step_tokens: 512,
            acceptance,
            link_bytes_per_second: 1e12,
            tiers: Tiers::NONE,
        };
        let load = Load { sessions, speed: 1.0, concurrency: None, think: 0.0 };
        let mut last_token = LastToken(0.0);
        simulate(profile, setup, load, &mut last_token);
        last_token.0
    });
    plain / adaptive
}
