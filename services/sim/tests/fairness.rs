//! A light key beside one that floods, on simulated H100s with an 8B model behind two routers.

use std::ops::ControlFlow;

use fastrand::Rng;
use tandem_domain::{DEFAULT_MAX_QUEUE, KeyId, RequestError, RequestStats, Targets};
use tandem_sim::*;

const LIGHT: KeyId = KeyId(1);
const FLOOD: KeyId = KeyId(2);
const TTFT: f64 = 2.0;
/// How long requests arrive.
const SECONDS: f64 = 10.0;

/// One session in a hundred and twenty is the light key's.
fn key_of(session: usize) -> KeyId {
    if Rng::with_seed(session as u64).u8(..120) == 0 { LIGHT } else { FLOOD }
}

/// The mean lengths of prompts and answers.
#[derive(Clone, Copy, Debug)]
struct Shape {
    prompt: u32,
    answer: u32,
}

const CHAT: Shape = Shape { prompt: 800, answer: 60 };

#[derive(Clone, Copy, Debug)]
struct Scenario {
    flood: Shape,
    /// Requests a second, of both keys.
    rate: f64,
    prefill_nodes: usize,
    /// Whether the routers are told the targets.
    has_targets: bool,
}

struct Record {
    is_light: bool,
    latest: f64,
    has_tokens: bool,
    is_late: bool,
    has_ended: bool,
}

struct Clients<'a> {
    is_light: &'a dyn Fn(usize) -> bool,
    gap: f64,
    records: Vec<Record>,
    /// The flood's requests that ended while it lasted.
    flood_served: usize,
}

impl Observer for Clients<'_> {
    fn due(&mut self, now: f64, session: usize, _: usize, _: usize) {
        let is_light = (self.is_light)(session);
        let record =
            Record { is_light, latest: now, has_tokens: false, is_late: false, has_ended: false };
        self.records.push(record);
    }

    fn tokens(&mut self, now: f64, request: usize, _: usize) {
        let record = &mut self.records[request];
        record.is_late |= now - record.latest > if record.has_tokens { self.gap } else { TTFT };
        record.has_tokens = true;
        record.latest = now;
    }

    fn ended(
        &mut self,
        now: f64,
        request: usize,
        outcome: Result<RequestStats, RequestError>,
    ) -> ControlFlow<()> {
        outcome.unwrap();
        let record = &mut self.records[request];
        record.has_ended = true;
        self.flood_served += usize::from(!record.is_light && now <= SECONDS);
        ControlFlow::Continue(())
    }
}

impl Clients<'_> {
    /// The light key's requests that met the targets.
    fn good(&self) -> f64 {
        let is_good = |r: &&Record| r.is_light && r.has_ended && !r.is_late;
        self.records.iter().filter(is_good).count() as f64
    }
}

impl Scenario {
    fn sessions(&self) -> Vec<Session> {
        let mut rng = Rng::with_seed(7);
        let mut at = 0.0;
        let session = |index: usize| {
            let Shape { prompt, answer } = if key_of(index) == LIGHT { CHAT } else { self.flood };
            at -= (1.0 - rng.f64()).ln() / self.rate;
            let input =
                vec![Segment { id: index as u64, len: rng.u32(prompt / 2..3 * prompt / 2) }];
            Session { at, turns: vec![Turn::new(input, rng.u32(answer / 2..3 * answer / 2))] }
        };
        (0..(self.rate * SECONDS) as usize).map(session).collect()
    }

    fn serve<'a>(
        &self,
        sessions: &[Session],
        key_of: fn(usize) -> KeyId,
        is_light: &'a dyn Fn(usize) -> bool,
    ) -> Clients<'a> {
        let profile = Profile::stated(&Device::H100, &Shard::dense(8e9), None).unwrap();
        let setup = Setup {
            prefill_nodes: self.prefill_nodes,
            decode_nodes: 2 - self.prefill_nodes,
            draft_tokens: 0,
            is_adaptive: false,
            draft_time_share: 0.0,
            max_step_tokens: 2048,
            acceptance: 0.0,
            link_bytes_per_second: 400e9 / 8.0,
            tiers: Tiers::NONE,
        };
        // With no target, a step may be as long as its rows take.
        let gap = if self.has_targets { 0.05 } else { 0.2 };
        let targets = Targets { ttft: Some(TTFT), gap: Some(gap) };
        let targets = if self.has_targets { targets } else { Targets::default() };
        let policy = RoutingPolicy { targets, ..Disaggregate::Auto.into() };
        let max_queue = Some(DEFAULT_MAX_QUEUE);
        let control = Control { policy, max_queue, routers: 2, key_of, ..Control::default() };
        let mut clients = Clients { is_light, gap, records: Vec::new(), flood_served: 0 };
        let load = Load { sessions, speed: 1.0, concurrency: None, think: 0.0 };
        simulate_with(&profile, setup, control, load, &mut clients);
        clients
    }

    /// The light key's goodput beside the flood over its goodput alone, where sessions have these keys.
    fn kept(&self, keys: fn(usize) -> KeyId) -> f64 {
        let sessions = self.sessions();
        let is_light = |session| key_of(session) == LIGHT;
        let light = sessions.iter().enumerate().filter(|(index, _)| is_light(*index));
        let light = Vec::from_iter(light.map(|(_, session)| session.clone()));
        let alone = self.serve(&light, |_| LIGHT, &|_| true).good();
        let beside = self.serve(&sessions, keys, &is_light);
        let overload = (sessions.len() - light.len()) as f64 / beside.flood_served as f64;
        assert!(overload >= 10.0 && alone >= 20.0, "{self:?} is too easy: {overload}, {alone}");
        beside.good() / alone
    }
}

fn assert_light_key_keeps_its_goodput(flood: Shape, rate: f64) {
    for (prefill_nodes, has_targets) in [(0, true), (0, false), (1, true), (1, false)] {
        let scenario = Scenario { flood, rate, prefill_nodes, has_targets };
        let kept = scenario.kept(key_of);
        println!("{scenario:?} keeps {kept}");
        assert!(kept >= 0.95, "{scenario:?} keeps {kept}");
    }
}

#[test]
fn a_light_key_keeps_its_goodput_beside_a_flood_of_chats_and_loses_it_under_the_floods_key() {
    let rate = 600.0;
    assert_light_key_keeps_its_goodput(CHAT, rate);
    let scenario = Scenario { flood: CHAT, rate, prefill_nodes: 0, has_targets: true };
    assert!(scenario.kept(|_| FLOOD) < 0.2);
}

#[test]
fn a_light_key_keeps_its_goodput_beside_a_flood_of_long_prompts() {
    assert_light_key_keeps_its_goodput(Shape { prompt: 6000, answer: 20 }, 300.0);
}

#[test]
fn a_light_key_keeps_its_goodput_beside_a_flood_of_long_answers() {
    assert_light_key_keeps_its_goodput(Shape { prompt: 100, answer: 400 }, 1200.0);
}
