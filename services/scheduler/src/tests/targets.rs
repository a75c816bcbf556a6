//! Chunks, deferral and forecasts under latency targets. Unless a test says otherwise, a step takes 90 ms,
//! and 2 ms more for each row.

use super::admission::{aiming, handled, season, urgent};
use super::*;
use crate::priority::OVERTAKINGS;

const ANSWER: SeqId = SeqId(0);
const PROMPT: SeqId = SeqId(1);

fn plain_cost(pass: Pass) -> f64 {
    0.09 + 0.002 * pass.rows as f64
}

fn costing(cost: impl FnMut(Pass) -> f64 + 'static) -> Node {
    Node { cost: Box::new(cost), ..Node::new(400, 256, None) }
}

impl Node {
    fn start(&mut self, seq: SeqId, len: usize, max_tokens: usize, handling: Handling) {
        self.scheduler.generate(seq, handled(len, seq.0 as u32, max_tokens, handling), false);
    }

    /// Starts a long answer with a gap target, and runs so many steps of it.
    fn answer(&mut self, gap: f64, steps: usize) {
        self.start(ANSWER, 10, 2000, aiming(None, Some(gap)));
        (0..steps).for_each(|_| _ = self.step());
    }

    /// The seconds of each step until `seq` has a token.
    fn steps_until(&mut self, seq: SeqId) -> Vec<f64> {
        let mut steps = Vec::new();
        while !std::iter::from_fn(|| self.scheduler.poll()).any(|(other, _)| other == seq) {
            let before = self.scheduler.busy_seconds();
            assert!(self.step());
            steps.push(self.scheduler.busy_seconds() - before);
        }
        steps
    }

    fn admits(&self, work: Work, handling: Handling) -> bool {
        AdmissionController::new(99, self.scheduler.stats()).check(work, &handling).is_ok()
    }
}

#[test]
fn a_prompt_that_cannot_meet_its_ttft_target_makes_no_other_late_or_turned_away() {
    let mut node = season(costing(plain_cost));
    let handling = aiming(Some(2.0), None);
    node.start(SeqId(2), 3000, 1, handling);
    node.step();
    assert!(node.admits(Work::request(100, 0, false), handling));
    assert!(!node.admits(Work::request(2000, 0, false), handling));
    node.start(PROMPT, 100, 1, handling);
    assert_eq!(node.steps_until(PROMPT).len(), 1);
    assert_eq!(node.settle().last().unwrap().0, SeqId(2));
}

#[test]
fn an_endless_run_of_timely_prompts_does_not_starve_a_deferred_one() {
    let mut node = season(costing(plain_cost));
    let handling = aiming(Some(2.0), None);
    node.start(PROMPT, 2000, 1, handling);
    let served = (2..200).find(|seq| {
        node.start(SeqId(*seq), 256, 1, handling);
        node.step();
        std::iter::from_fn(|| node.scheduler.poll()).any(|(seq, _)| seq == PROMPT)
    });
    assert!((0..16).contains(&(served.unwrap() - u64::from(OVERTAKINGS))), "{served:?}");
}

#[test]
fn a_deferred_export_that_waits_for_room_does_not_keep_others_from_asking() {
    let mut node = season(costing(plain_cost));
    for (seq, len) in [(SeqId(2), 3000), (PROMPT, 100)] {
        node.scheduler.export(seq, prompt(len, seq.0 as u32), aiming(Some(2.0), None), 0);
        assert_eq!(node.settle(), [(seq, Output::NeedsReservation)]);
    }
}

#[test]
fn noise_in_plain_steps_is_allowed_for_before_a_chunk_has_broken_the_gap_target() {
    for seed in 0..10 {
        let mut rng = Rng::with_seed(seed);
        let mut node = costing(move |pass| plain_cost(pass) * (0.8 + 0.4 * rng.f64()));
        node.answer(0.3, 60);
        node.start(PROMPT, 1500, 1, aiming(Some(60.0), None));
        let steps = node.steps_until(PROMPT);
        assert!(steps.iter().all(|step| *step <= 0.3), "seed {seed}: {steps:?}");
        assert!(steps.iter().sum::<f64>() <= 60.0, "seed {seed}");
    }
}

#[test]
fn one_stalled_step_does_not_make_later_prompts_late() {
    let mut chunks = 0;
    let mut node = season(costing(move |pass| {
        chunks += usize::from(pass.keys > 1000 && pass.rows > 2);
        plain_cost(pass) * if chunks == 10 && pass.rows > 2 { 2.0 } else { 1.0 }
    }));
    node.answer(0.2, 60);
    node.start(SeqId(2), 1500, 1, urgent(0));
    assert!(node.steps_until(SeqId(2)).iter().any(|step| *step > 0.25), "it has stalled");
    node.start(PROMPT, 1000, 1, aiming(Some(6.0), None));
    let steps = node.steps_until(PROMPT);
    assert!(steps.iter().all(|step| *step <= 0.2) && steps.iter().sum::<f64>() <= 6.0, "{steps:?}");
}

#[test]
fn chunks_of_a_size_that_has_not_run_keep_the_gap_target() {
    // Rows are free up to a knee that the first passes do not reach.
    let mut node = costing(|pass| 0.09f64.max(0.003 * pass.rows as f64));
    for seq in 2..8 {
        node.start(SeqId(seq), 30, 4, urgent(0));
        node.settle();
    }
    node.answer(0.3, 60);
    node.start(PROMPT, 2000, 1, urgent(0));
    let steps = node.steps_until(PROMPT);
    assert!(steps.iter().all(|step| *step <= 0.3) && steps.len() < 40, "{steps:?}");
}

#[test]
fn a_chunk_is_sized_for_its_own_prompt_and_not_for_a_longer_one_behind_it() {
    let mut node = season(costing(|pass| plain_cost(pass) + 3e-6 * pass.pairs as f64));
    node.answer(0.2, 1);
    node.start(SeqId(2), 2000, 1, urgent(0));
    while node.scheduler.sequences[&SeqId(2)].missing() > 200 {
        node.step();
    }
    node.start(PROMPT, 200, 1, urgent(-1));
    let steps = node.steps_until(PROMPT);
    assert!((4..=8).contains(&steps.len()), "{steps:?}");
}

#[test]
fn a_node_whose_pool_is_nearly_full_takes_no_prompt_that_would_stall_its_answers() {
    let mut node = season(costing(plain_cost));
    node.start(ANSWER, 5000, 99, urgent(0));
    node.steps_until(ANSWER);
    let handling = aiming(Some(4.0), None);
    assert!(node.admits(Work::request(1300, 0, true), handling));
    assert!(!node.admits(Work::request(1300, 0, false), handling));
}

/// Thirty requests whose prompts are on prefill nodes. Steps with 16 answers reach their gap target.
fn with_parked_requests() -> (Node, Handling) {
    let mut node = season(costing(plain_cost));
    let handling = aiming(None, Some(0.13));
    node.answer(0.13, 1);
    for seq in 1..=30 {
        node.scheduler.generate(SeqId(seq), handled(10, seq as u32, 100, handling), true);
    }
    (node, handling)
}

#[test]
fn handoffs_that_wait_longer_than_an_answer_takes_do_not_all_count_against_the_gap_target() {
    let (mut node, handling) = with_parked_requests();
    let handoff = Work::request(10, 0, true);
    assert!(!node.admits(handoff, handling), "they may all begin at once");
    (0..2 * tandem_domain::USUAL_ANSWER).for_each(|_| _ = node.step());
    assert!(node.admits(handoff, handling));
}

#[test]
fn an_import_waits_while_its_answer_would_make_the_others_miss_their_gap_target() {
    let (mut node, _) = with_parked_requests();
    (1..=30).for_each(|seq| assert!(node.scheduler.reserve(SeqId(seq))));
    let reserved = |node: &mut Node| {
        node.step();
        let outputs = std::iter::from_fn(|| node.scheduler.poll());
        outputs.filter(|(_, output)| matches!(output, Output::Reserved(_))).count()
    };
    assert!((12..=16).contains(&reserved(&mut node)));
    assert_eq!(reserved(&mut node), 0);
    // The latency model has moved a little meanwhile.
    (1..=5).for_each(|seq| node.scheduler.remove(SeqId(seq)));
    let more = reserved(&mut node);
    assert!((3..=6).contains(&more), "{more}");
}
