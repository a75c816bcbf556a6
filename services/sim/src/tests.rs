//! The simulator on costs so round that its times can be worked out by hand.

use std::ops::ControlFlow;

use fastrand::Rng;
use tandem_domain::{RequestError, RequestStats};

use crate::*;

/// A pass takes a second, and a hundredth for each row. The draft takes a tenth of that.
pub fn profile(pool_tokens: u64) -> Profile {
    let costs = |scale: f64| Costs {
        model: String::new(),
        layers: 10,
        kv_bytes_per_token: 1,
        passes: vec![(1, 1.01 * scale), (100, 2.0 * scale)],
        draws: vec![(1, 0.0), (2, 0.0)],
        per_key: 0.0,
        per_pair: 0.0,
        experts: None,
        windows: None,
        recurrent: None,
    };
    let target = costs(1.0);
    let draft = Some(costs(0.1));
    let kv_memory = [pool_tokens, 2 * pool_tokens];
    Profile {
        device: String::new(),
        is_measured: false,
        context: 4096,
        kv_memory,
        kv_per_step_token: [0; 2],
        ranks: Ranks::ONE,
        target,
        draft,
    }
}

pub const ONE_NODE: Setup = Setup {
    prefill_nodes: 0,
    decode_nodes: 1,
    draft_tokens: 0,
    is_adaptive: false,
    draft_time_share: 1.0,
    max_step_tokens: 512,
    acceptance: 1.0,
    link_bytes_per_second: 1e9,
    tiers: Tiers::NONE,
};

/// For each request: when it was due and when each chunk came, in hundredths of a second; its
/// tokens; and how it ended.
#[derive(Debug, Default, PartialEq)]
pub struct Log(pub Vec<(Vec<u32>, usize, Option<RequestStats>)>);

impl Observer for Log {
    fn due(&mut self, now: f64, _: usize, _: usize, _: usize) {
        self.0.push((vec![(now * 100.0).round() as u32], 0, None));
    }

    fn tokens(&mut self, now: f64, request: usize, count: usize) {
        self.0[request].0.push((now * 100.0).round() as u32);
        self.0[request].1 += count;
    }

    fn ended(
        &mut self,
        _: f64,
        request: usize,
        outcome: Result<RequestStats, RequestError>,
    ) -> ControlFlow<()> {
        self.0[request].2 = outcome.ok();
        ControlFlow::Continue(())
    }
}

pub fn session(at: f64, id: u64, turns: &[(u32, u32)]) -> Session {
    let turn = |&(len, output)| Turn::new(vec![Segment { id, len }], output);
    Session { at, turns: turns.iter().map(turn).collect() }
}

pub fn run(
    profile: &Profile,
    setup: Setup,
    sessions: &[Session],
    concurrency: Option<usize>,
) -> (Log, Usage) {
    let mut log = Log::default();
    let usage =
        simulate(profile, setup, Load { sessions, speed: 1.0, concurrency, think: 5.0 }, &mut log);
    (log, usage)
}

fn times(setup: Setup, sessions: &[Session]) -> Vec<Vec<u32>> {
    run(&profile(4096), setup, sessions, None).0.0.into_iter().map(|request| request.0).collect()
}

#[test]
fn a_stated_h100_prefills_at_what_mma_sync_can_reach() {
    let costs = Profile::stated(&Device::H100, &Shard::dense(8e9), None).unwrap().target;
    let seconds = |rows| costs.of(tandem_domain::Pass { rows, samples: 1, keys: 0, pairs: 0 });
    assert!((6.3e-3..7.2e-3).contains(&seconds(1)), "{}", seconds(1));
    let share = 2.0 * 8e9 * 2048.0 / seconds(2048) / 989e12;
    assert!((0.34..0.35).contains(&share), "{share}");
}

#[test]
fn a_prompt_stalls_its_neighbour_unless_another_node_computes_it() {
    let sessions = [session(0.0, 1, &[(1, 4)]), session(1.5, 2, &[(301, 1)])];
    assert_eq!(times(ONE_NODE, &sessions), [vec![0, 101, 202, 604, 705], vec![150, 604]]);
    // The reservation waits for the end of a step. Then come 4 s of prefill, and the last row.
    let apart = Setup { prefill_nodes: 1, ..ONE_NODE };
    assert_eq!(times(apart, &sessions), [vec![0, 101, 202, 303, 404], vec![150, 703]]);
}

#[test]
fn a_transfer_hides_behind_its_prefill_unless_the_link_is_slower() {
    let first_token = |link_bytes_per_second| {
        times(
            Setup { prefill_nodes: 1, link_bytes_per_second, ..ONE_NODE },
            &[session(0.0, 1, &[(101, 1)])],
        )[0][1]
    };
    assert_eq!([100.0, 10.0].map(first_token), [200 + 10 + 101, 1000 + 101]);
}

#[test]
fn recurrent_state_costs_time_for_each_sequence_limits_them_and_is_handed_off() {
    let mut hybrid = profile(4096);
    let recurrent = Recurrent {
        snapshot_bytes: 1600,
        blocks_for_each_log: 1000,
        bytes_per_token: 1,
        per_sequence: 0.5,
    };
    hybrid.target.recurrent = Some(recurrent);
    assert_eq!(hybrid.pool_tokens(false, 512), 2048);
    let sessions = Vec::from_iter((0..5).map(|id| session(0.0, id, &[(1, 1)])));
    let (Log(log), _) = run(&hybrid, ONE_NODE, &sessions, None);
    let first_tokens = Vec::from_iter(log.iter().map(|request| request.0[1]));
    assert_eq!(
        first_tokens.iter().filter(|time| **time == first_tokens[4]).count(),
        1,
        "{first_tokens:?}"
    );
    assert_eq!(first_tokens[4], 2 * 100 + 5 * 51);

    let apart = Setup { prefill_nodes: 1, ..ONE_NODE };
    let (Log(log), _) = run(&hybrid, apart, &[session(0.0, 1, &[(111, 1)])], None);
    assert_eq!(log[0].2.unwrap().kv_bytes, 110 + 1600);
}

/// When the first token of each prompt of 101 tokens comes, over links of 10 bytes a second.
fn first_tokens(prefill: Ranks, decode: Ranks, prompts: u64) -> Vec<u32> {
    let of = |ranks| Profile { ranks, ..profile(4096) };
    let profiles = Profiles { prefill: &of(prefill), decode: &of(decode) };
    let setup = Setup { prefill_nodes: prompts as usize, link_bytes_per_second: 10.0, ..ONE_NODE };
    let sessions = &Vec::from_iter((0..prompts).map(|id| session(0.0, id, &[(101, 1)])));
    let mut log = Log::default();
    simulate(
        profiles,
        setup,
        Load { sessions, speed: 1.0, concurrency: None, think: 0.0 },
        &mut log,
    );
    log.0.iter().map(|request| request.0[1]).collect()
}

#[test]
fn a_handoff_has_a_link_for_each_rank_of_the_narrower_node() {
    let ranks = |count| Ranks { count, kv_copies: 1 };
    assert_eq!(first_tokens(ranks(2), ranks(8), 1), [500 + 101]);
    assert_eq!(first_tokens(ranks(8), ranks(4), 1), [250 + 101]);
    assert_eq!(first_tokens(ranks(4), Ranks { count: 8, kv_copies: 2 }, 1), [500 + 101]);
}

#[test]
fn handoffs_to_one_node_share_its_links() {
    let pair = Ranks { count: 2, kv_copies: 1 };
    assert_eq!(first_tokens(Ranks::ONE, Ranks::ONE, 2), [1000 + 101, 2000 + 101]);
    assert!(first_tokens(Ranks::ONE, pair, 2).iter().all(|time| *time <= 1000 + 2 * 101));
}

#[test]
fn a_wide_prefill_node_sends_to_narrow_ones_over_all_its_links() {
    let prefill = &Profile { ranks: Ranks { count: 2, kv_copies: 1 }, ..profile(4096) };
    let setup =
        Setup { prefill_nodes: 1, decode_nodes: 2, link_bytes_per_second: 10.0, ..ONE_NODE };
    let sessions = &[0, 1].map(|id| session(0.0, id, &[(101, 1)]));
    let mut log = Log::default();
    let load = Load { sessions, speed: 1.0, concurrency: None, think: 0.0 };
    simulate(Profiles { prefill, decode: &profile(4096) }, setup, load, &mut log);
    // The second prompt is computed in the second step.
    let first_tokens = Vec::from_iter(log.0.iter().map(|request| request.0[1]));
    assert_eq!(first_tokens, [1000 + 101, 200 + 1000 + 101]);
}

/// Half of the layers keep a window of 32 tokens.
fn with_windows(pool_tokens: u64) -> Profile {
    let mut profile = Profile { kv_memory: [2 * pool_tokens, 3 * pool_tokens], ..profile(0) };
    profile.target.kv_bytes_per_token = 2;
    profile.target.windows = Some(Windows { layers: 5, tokens: 32 });
    profile
}

#[test]
fn windows_shorten_attention_and_handoffs_and_let_longer_requests_fit() {
    let mut profile = with_windows(4096);
    profile.context = 8192;
    profile.target.per_key = 0.01;
    let apart = Setup { prefill_nodes: 1, max_step_tokens: 64, ..ONE_NODE };
    let (Log(log), _) = run(&profile, apart, &[session(0.0, 1, &[(4201, 2)])], None);
    let (times, _, stats) = &log[0];
    assert_eq!(times[2] - times[1], 101 + (4202 + 32) / 2);
    assert!((4200 + 32..4200 + 80).contains(&stats.unwrap().kv_bytes), "{stats:?}");
}

#[test]
fn windows_save_what_a_count_of_each_row_s_keys_says() {
    let costs = Costs { per_pair: 2.0, ..with_windows(4096).target };
    for (start, rows) in [(0, 10), (0, 32), (0, 50), (20, 40), (31, 1), (32, 1), (100, 7)] {
        let unseen = (start..start + rows).map(|position: usize| (position + 1).saturating_sub(32));
        assert_eq!(costs.saved_by_windows(start, rows), unseen.sum::<usize>() as f64);
    }
}

#[test]
fn a_draft_costs_its_passes_and_gives_what_is_accepted() {
    let drafting = |acceptance| {
        times(Setup { draft_tokens: 2, acceptance, ..ONE_NODE }, &[session(0.0, 1, &[(100, 4)])])
    };
    assert_eq!(drafting(1.0), [[0, 220, 343]]);
    assert_eq!(drafting(0.0), [[0, 220, 343, 455, 556]]);
}

#[test]
fn a_later_turn_waits_for_the_answer_and_finds_the_conversation_cached() {
    let (Log(log), _) = run(&profile(4096), ONE_NODE, &[session(0.0, 1, &[(30, 3), (9, 1)])], None);
    assert_eq!((&log[1].0[..], log[1].2.unwrap().cached_tokens), (&[832, 942][..], 32));
}

#[test]
fn under_random_loads_every_request_that_fits_gets_all_its_tokens_and_runs_repeat() {
    let mut preemptions = 0;
    for seed in 0..200 {
        let rng = &mut Rng::with_seed(seed);
        let setup = Setup {
            prefill_nodes: rng.usize(..3),
            decode_nodes: rng.usize(1..3),
            draft_tokens: rng.usize(..3),
            is_adaptive: rng.bool(),
            draft_time_share: [0.0, 0.05, 0.35, 1.0][rng.usize(..4)],
            max_step_tokens: rng.usize(1..100),
            acceptance: 0.6,
            link_bytes_per_second: 50.0,
            tiers: Tiers {
                host_bytes: Some([0, 100, 1000][seed as usize % 3]),
                disk_bytes: [0, 2000][seed as usize % 2],
                host_bytes_per_second: 500.0,
                disk_bytes_per_second: 100.0,
            },
        };
        let lengths = Vec::from_iter((0..30).map(|_| (rng.u32(1..130), rng.u32(1..80))));
        let sessions = Vec::from_iter(
            lengths
                .iter()
                .zip(0..)
                .map(|(turn, at)| session(f64::from(at), rng.u64(..3), &[*turn])),
        );
        let profile = if rng.bool() { profile(192) } else { with_windows(192) };
        let concurrency = rng.bool().then_some(7);
        let (log, usage) = run(&profile, setup, &sessions, concurrency);
        let fitting = lengths
            .iter()
            .map(|(input, output)| if input + output <= 192 { *output as usize } else { 0 });
        assert!(log.0.iter().map(|request| request.1).eq(fitting), "seed {seed}");
        assert_eq!(run(&profile, setup, &sessions, concurrency).0, log);
        preemptions += usage.preemptions;
    }
    assert!(preemptions > 100);
}
