//! Four nodes with a mixture of experts, whose chunks of prompts hardly fit within a tight gap target.

use std::ops::ControlFlow;

use fastrand::Rng;
use tandem_domain::{ExpertLoad, RequestError, RequestStats, Targets};

use crate::*;

const TTFT: f64 = 3.0;
const GAP: f64 = 0.025;

/// The mean lengths of requests.
#[derive(Clone, Copy)]
struct Lengths {
    prompt: u32,
    answer: u32,
}

const DOCUMENTS: Lengths = Lengths { prompt: 8000, answer: 100 };
const REASONING: Lengths = Lengths { prompt: 500, answer: 1000 };

fn profile() -> Profile {
    let in_fp8 = |values| Matrices { values, bytes: values };
    let exchange = Exchange { collectives: 378, hops: 1134, bytes_per_row: 4e6 };
    let shard = Shard {
        ranks: 4,
        layers: 94,
        weight_bytes: 60e9,
        dense: in_fp8(1.7e9),
        routed: in_fp8(3.55e9),
        output: in_fp8(0.3e9),
        experts: Some(ExpertLoad { experts: 128, active: 8, share: 0.65 }),
        query_size: 2048.0,
        kv_bytes_per_token: 192_512,
        kv_share: 0.25,
        exchanges: Exchanges { small: exchange, large: exchange, ..Exchanges::default() },
        ..Shard::dense(3e9)
    };
    Profile::stated(&Device::H200, &shard, None).unwrap()
}

/// Poisson arrivals at a `rate`, in phases of so many `seconds`.
fn traffic(rate: f64, seconds: f64, phases: &[Lengths]) -> Vec<Session> {
    let mut rng = Rng::with_seed(1);
    let mut sessions = Vec::new();
    let mut at = 0.0;
    while let Some(Lengths { prompt, answer }) = phases.get((at / seconds) as usize) {
        let [len, output] = [prompt, answer].map(|mean| mean / 2 + rng.u32(..mean));
        let input = vec![Segment { id: sessions.len() as u64, len }];
        sessions.push(Session { at, turns: vec![Turn::new(input, output)] });
        at -= (1.0 - rng.f64()).ln() / rate;
    }
    sessions
}

/// For each request, the time by which its next token is due, until it has missed one.
#[derive(Default)]
struct Deadlines(Vec<Option<f64>>);

impl Observer for Deadlines {
    fn due(&mut self, now: f64, _: usize, _: usize, _: usize) {
        self.0.push(Some(now + TTFT));
    }

    fn tokens(&mut self, now: f64, request: usize, _: usize) {
        self.0[request] = self.0[request].filter(|due| now <= *due).map(|_| now + GAP);
    }

    fn refused(&mut self, _: f64, request: usize) {
        self.0[request] = None;
    }

    fn ended(
        &mut self,
        _: f64,
        _: usize,
        _: Result<RequestStats, RequestError>,
    ) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }
}

struct Outcome {
    /// The requests that missed a target or were turned away.
    bad: usize,
    role_changes: u64,
}

/// With no fixed number of `prefill` nodes, all have `--role auto`.
fn serve(prefill: Option<usize>, sessions: &[Session]) -> Outcome {
    let prefill_nodes = prefill.unwrap_or(0);
    let setup = Setup {
        prefill_nodes,
        decode_nodes: 4 - prefill_nodes,
        max_step_tokens: 2048,
        link_bytes_per_second: 50e9,
        ..crate::tests::ONE_NODE
    };
    let targets = Targets { ttft: Some(TTFT), gap: Some(GAP) };
    let control = Control {
        policy: RoutingPolicy { targets, ..Disaggregate::Auto.into() },
        max_queue: Some(256),
        routers: 2,
        has_auto_roles: prefill.is_none(),
        ..Control::default()
    };
    let mut deadlines = Deadlines::default();
    let load = Load { sessions, speed: 1.0, concurrency: None, think: 0.0 };
    let usage = simulate_with(&profile(), setup, control, load, &mut deadlines);
    let bad = deadlines.0.iter().filter(|due| due.is_none()).count();
    Outcome { bad, role_changes: usage.role_changes }
}

#[test]
fn on_a_swing_roles_that_follow_it_fail_a_third_fewer_requests_than_any_fixed_split() {
    let sessions = traffic(7.0, 70.0, &[DOCUMENTS, REASONING]);
    let auto = serve(None, &sessions);
    assert!((5..=6).contains(&auto.role_changes), "{}", auto.role_changes);
    for prefill in 0..4 {
        let fixed = serve(Some(prefill), &sessions).bad;
        assert!(3 * auto.bad < 2 * fixed, "{} against {fixed} with {prefill}", auto.bad);
    }
}

#[test]
fn on_steady_traffic_the_roles_settle_whether_it_is_light_or_too_heavy() {
    for rate in [0.5, 12.0] {
        let sessions = traffic(rate, 600.0 / rate, &[Lengths { prompt: 4000, answer: 300 }]);
        let changes = serve(None, &sessions).role_changes;
        assert!(changes <= 3, "{changes} at {rate} requests a second");
    }
}

#[test]
fn chunks_grow_where_more_rows_are_predicted_to_cost_no_more() {
    let sessions = traffic(4.0, 40.0, &[Lengths { answer: 2000, ..REASONING }]);
    assert_eq!(serve(Some(0), &sessions).bad, 0);
}
