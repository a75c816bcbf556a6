//! Shares between keys. A step takes 90 ms, and 2 ms more for each row.

use super::admission::{aiming, handled, season};
use super::*;
use crate::sequence::Stage;

const FLOOD: KeyId = KeyId(1);
const OTHER: KeyId = KeyId(2);

fn of_key(key: KeyId, weight: f64, handling: Handling) -> Handling {
    Handling { key, weight: weight.try_into().unwrap(), ..handling }
}

fn plain(key: KeyId) -> Handling {
    of_key(key, 1.0, Handling::default())
}

/// The lengths of a prompt and its answer.
#[derive(Clone, Copy, Debug)]
struct Shape(usize, usize);

const LONG_PROMPTS: Shape = Shape(300, 2);
const LONG_ANSWERS: Shape = Shape(8, 120);

/// What limits a node.
#[derive(Clone, Copy, Debug)]
struct Limit {
    blocks: usize,
    rows: usize,
    targets: Targets,
}

const NO_TARGETS: Targets = Targets { ttft: None, gap: None };
const BY_ROWS: Limit = Limit { blocks: 2000, rows: 32, targets: NO_TARGETS };
const BY_POOL: Limit = Limit { blocks: 100, rows: 64, targets: NO_TARGETS };
const BY_TARGETS: Limit =
    Limit { blocks: 2000, rows: 256, targets: Targets { ttft: Some(8.0), gap: Some(0.18) } };

/// A node behind its admission controller.
struct Served {
    node: Node,
    admission: AdmissionController,
    targets: Targets,
    keys: BTreeMap<SeqId, KeyId>,
    /// The rows computed for each key.
    rows: BTreeMap<KeyId, usize>,
    /// When each request's tokens came.
    times: BTreeMap<SeqId, Vec<f64>>,
}

impl Served {
    fn new(Limit { blocks, rows, targets }: Limit) -> Self {
        let node = season(Node::new(blocks, rows, None));
        let admission = AdmissionController::new(16, node.scheduler.stats());
        let (keys, rows, times) = Default::default();
        Self { node, admission, targets, keys, rows, times }
    }

    fn now(&self) -> f64 {
        self.node.scheduler.busy_seconds()
    }

    /// Each request has a salt of its own, which must not bear on shares.
    fn send(&mut self, Shape(len, answer): Shape, handling: Handling) -> Result<SeqId, Busy> {
        let seq = SeqId(2000 + self.keys.len() as u64);
        let salt = Digest::of("salt", [seq.0.to_le_bytes()]);
        let handling = Handling { salt, targets: self.targets, ..handling };
        self.admission.admit(Work::request(len, 0, false), &handling)?;
        self.node.scheduler.generate(seq, handled(len, 0, answer, handling), false);
        self.keys.insert(seq, handling.key);
        Ok(seq)
    }

    fn flood(&mut self, shape: Shape, handling: Handling) {
        while self.send(shape, handling).is_ok() {}
    }

    fn step(&mut self) {
        let plan = self.node.scheduler.schedule().unwrap();
        for entry in &plan.scheduled {
            *self.rows.entry(self.keys[&entry.seq]).or_default() += entry.rows;
        }
        self.node.verify(plan);
        while let Some((seq, _)) = self.node.scheduler.poll() {
            let now = self.now();
            self.times.entry(seq).or_default().push(now);
        }
        self.admission.update(self.node.scheduler.stats());
    }

    /// Runs so many `steps` under these floods, and returns each key's rows in them.
    fn run(&mut self, steps: usize, floods: &[(Shape, Handling)]) -> BTreeMap<KeyId, usize> {
        self.rows.clear();
        for _ in 0..steps {
            floods.iter().for_each(|(shape, handling)| self.flood(*shape, *handling));
            self.step();
        }
        self.rows.clone()
    }

    /// A light key's time to its first token and its longest gap, while `meanwhile` comes before each step.
    fn light_request(&mut self, meanwhile: impl Fn(&mut Self)) -> (f64, f64) {
        meanwhile(self);
        let sent = self.now();
        let seq = self.send(Shape(60, 10), plain(OTHER)).unwrap();
        while self.node.scheduler.sequences.contains_key(&seq) {
            assert!(self.now() < sent + 60.0, "it starves");
            meanwhile(self);
            self.step();
        }
        let times = &self.times[&seq];
        (times[0] - sent, times.windows(2).map(|pair| pair[1] - pair[0]).fold(0.0, f64::max))
    }
}

fn ratio(rows: &BTreeMap<KeyId, usize>) -> f64 {
    rows[&OTHER] as f64 / rows[&FLOOD] as f64
}

#[test]
fn keys_that_both_flood_get_tokens_in_the_ratio_of_their_weights() {
    for (limit, shapes) in [
        (BY_ROWS, [LONG_PROMPTS, LONG_PROMPTS]),
        (BY_ROWS, [LONG_ANSWERS, LONG_ANSWERS]),
        (BY_ROWS, [LONG_ANSWERS, LONG_PROMPTS]),
        (BY_ROWS, [LONG_PROMPTS, LONG_ANSWERS]),
        (BY_POOL, [LONG_PROMPTS, LONG_PROMPTS]),
        (BY_POOL, [LONG_ANSWERS, LONG_ANSWERS]),
        (BY_TARGETS, [LONG_PROMPTS, LONG_PROMPTS]),
        (BY_TARGETS, [LONG_ANSWERS, LONG_ANSWERS]),
        (BY_TARGETS, [LONG_ANSWERS, LONG_PROMPTS]),
    ] {
        let mut served = Served::new(limit);
        let heavier = of_key(OTHER, 3.0, Handling::default());
        let floods = [(shapes[0], plain(FLOOD)), (shapes[1], heavier)];
        served.run(200, &floods);
        let ratio = ratio(&served.run(600, &floods));
        // The pool holds a dozen answers, so their number is coarse.
        let slack = if limit.blocks == BY_POOL.blocks { 0.5 } else { 0.2 };
        assert!((ratio - 3.0).abs() < slack, "{limit:?} {shapes:?}: {ratio}");
    }
}

#[test]
fn a_light_key_is_admitted_and_served_at_once_beside_any_flood() {
    for limit in [BY_ROWS, BY_POOL, BY_TARGETS] {
        for shape in [LONG_PROMPTS, LONG_ANSWERS] {
            let mut served = Served::new(limit);
            for _ in 0..5 {
                served.run(37, &[(shape, plain(FLOOD))]);
                let (ttft, gap) = served.light_request(|served| served.flood(shape, plain(FLOOD)));
                let longest_step = limit.targets.gap.unwrap_or(0.091 + 0.002 * limit.rows as f64);
                assert!(gap <= longest_step, "{limit:?} {shape:?}: {gap}");
                assert!(ttft < limit.targets.ttft.unwrap_or(1.0), "{limit:?} {shape:?}: {ttft}");
            }
        }
    }
}

#[test]
fn a_flood_gains_nothing_by_priorities_or_by_answers_that_cannot_be_turned_away() {
    let mut served = Served::new(BY_ROWS);
    for priority in [2, 1, 0] {
        served.flood(LONG_PROMPTS, Handling { priority, ..plain(FLOOD) });
    }
    for _ in 0..500 {
        served.send(LONG_ANSWERS, Handling { is_admitted: true, ..plain(FLOOD) }).unwrap();
    }
    for _ in 0..5 {
        served.run(50, &[]);
        assert!(served.light_request(|_| {}).0 < 1.0);
    }
}

#[test]
fn a_key_that_may_be_more_urgent_goes_first_whatever_it_has_had() {
    let mut served = Served::new(BY_ROWS);
    let urgent = Handling { priority: -1, ..plain(OTHER) };
    let rows = served.run(100, &[(LONG_PROMPTS, plain(FLOOD)), (LONG_PROMPTS, urgent)]);
    assert!(!rows.contains_key(&FLOOD));
}

#[test]
fn a_key_saves_no_credit_while_it_asks_for_little_and_owes_nothing_for_an_idle_node() {
    let mut served = Served::new(BY_ROWS);
    served.send(Shape(8, 2000), plain(OTHER)).unwrap();
    let alone = served.run(500, &[(LONG_PROMPTS, plain(FLOOD))]);
    assert_eq!(alone.values().sum::<usize>(), 500 * BY_ROWS.rows, "a row went unused");
    let both = served.run(40, &[(LONG_PROMPTS, plain(FLOOD)), (LONG_PROMPTS, plain(OTHER))]);
    assert!((0.85..1.15).contains(&ratio(&both)), "{both:?}");
}

#[test]
fn the_lightest_key_still_gets_its_part_and_is_forgotten_once_it_has_left() {
    let mut served = Served::new(BY_ROWS);
    let heavy = (LONG_PROMPTS, of_key(FLOOD, 100.0, Handling::default()));
    served.run(10, &[heavy]);
    let seq = served.send(Shape(64, 1), plain(OTHER)).unwrap();
    served.run(90, &[heavy]);
    assert!(!served.times.contains_key(&seq));
    served.run(220, &[heavy]);
    assert!(
        served.times.contains_key(&seq) && !served.node.scheduler.virtual_tokens.is_contended()
    );
}

#[test]
fn cached_tokens_are_not_charged() {
    let mut node = Node::new(400, 32, None);
    let mut seqs = (0..).map(SeqId);
    let mut send = |node: &mut Node, salt, key| {
        node.scheduler.generate(seqs.next().unwrap(), handled(321, salt, 1, plain(key)), false);
    };
    send(&mut node, 0, OTHER);
    node.settle();
    (1..3).for_each(|salt| send(&mut node, salt, FLOOD));
    (0..30).for_each(|_| send(&mut node, 0, OTHER));
    // With their cached tokens, the thirty would be fifteen times the flood's two.
    assert_eq!(node.settle().last().unwrap().0, SeqId(2));
}

#[test]
fn the_key_that_holds_the_most_is_preempted_though_its_answers_are_older() {
    let mut node = Node::new(16, 64, None);
    for (seq, key) in (0..).zip([FLOOD, FLOOD, FLOOD, OTHER]) {
        node.scheduler.generate(SeqId(seq), handled(20, seq as u32, 60, plain(key)), false);
        node.step();
    }
    while node.scheduler.totals().preemptions == 0 {
        node.step();
    }
    assert_eq!(node.scheduler.waiting, [SeqId(2)]);
}

#[test]
fn a_step_in_flight_is_committed_before_a_waiting_key_takes_anothers_blocks() {
    let mut node = Node::new(41, 512, None);
    for seq in 0..3 {
        node.scheduler.generate(SeqId(seq), handled(177, seq as u32, 12, plain(FLOOD)), false);
    }
    (0..2).for_each(|_| _ = node.step());
    let scheduler = &mut node.scheduler;
    scheduler.generate(SeqId(3), handled(100, 3, 1, plain(OTHER)), false);
    let submit = |scheduler: &mut Scheduler| {
        let mut plan = scheduler.schedule_as(StepMode::Placeholders)?;
        scheduler.mark_submitted(&mut plan);
        Some(plan)
    };
    let mut in_flight = submit(scheduler);
    while let Some(oldest) = std::mem::replace(&mut in_flight, submit(scheduler)) {
        assert_eq!(scheduler.totals().preemptions, 0);
        let outputs = oldest.sequences().map(|_| Ok(vec![Sampled::default()])).collect();
        let _ = scheduler.commit(oldest, outputs, Duration::from_millis(100));
    }
    // The last plan is the first that followed no other.
    assert_eq!(scheduler.totals().preemptions, 1);
    assert!(in_flight.unwrap().sequences().any(|seq| seq == SeqId(3)));
}

#[test]
fn a_light_keys_export_and_import_pass_those_of_a_flood() {
    let mut prefill = Node::new(400, 32, None);
    let mut ask = |seqs: std::ops::Range<u64>, key| {
        seqs.for_each(|seq| {
            prefill.scheduler.export(SeqId(seq), prompt(99, seq as u32), plain(key), 0)
        });
        let mut asked = Vec::new();
        for _ in 0..3 {
            prefill.step();
            while let Some((seq, output)) = prefill.scheduler.poll() {
                if output == Output::NeedsReservation {
                    prefill.scheduler.grant(seq, vec![TARGET]);
                    asked.push(seq);
                }
            }
        }
        asked
    };
    ask(0..20, FLOOD);
    assert!(ask(20..21, OTHER).contains(&SeqId(20)));

    let mut decode = season(Node::new(400, 256, None));
    let targets = aiming(None, Some(0.13));
    let mut import = |seq, key| {
        decode.scheduler.generate(SeqId(seq), handled(10, 0, 9, of_key(key, 1.0, targets)), true);
        decode.scheduler.reserve(SeqId(seq));
        decode.step();
        decode.scheduler.sequences[&SeqId(seq)].stage == Stage::Importing
    };
    assert!((0..30).filter(|seq| import(*seq, FLOOD)).count() < 20);
    assert!(import(30, OTHER));
}
