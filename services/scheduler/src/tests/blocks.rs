//! The prefix cache, sharing a step and a pool, and exports.

use super::*;

#[test]
fn a_wholly_cached_prompt_recomputes_its_last_block_only() {
    let mut node = Node::new(8, 64, None);
    for seq in 0..2 {
        node.scheduler.generate(SeqId(seq), request(prompt(48, 0), 1), false);
        node.settle();
    }
    let totals = node.scheduler.totals();
    assert_eq!((totals.cached_tokens, totals.computed_tokens), (32, 48 + 16));
}

#[test]
fn eviction_takes_the_end_of_the_least_recent_prompt_first() {
    let mut node = Node::new(7, 64, None);
    let cached =
        [(49, 0), (33, 1), (33, 2), (49, 0)].into_iter().zip(0..).map(|((len, salt), seq)| {
            node.scheduler.generate(SeqId(seq), request(prompt(len, salt), 1), false);
            let [(_, Output::Tokens { stats, .. })] = node.settle()[..] else { panic!() };
            stats.cached_tokens
        });
    assert_eq!(cached.collect::<Vec<_>>(), [0, 0, 0, 32]);
}

#[test]
fn a_long_prompt_does_not_stall_a_running_answer() {
    let mut node = Node::new(40, 16, None);
    node.scheduler.generate(
        SeqId(0),
        Request { ignore_eos: true, ..request(prompt(4, 0), 50) },
        false,
    );
    node.step();
    node.scheduler.generate(SeqId(1), request(prompt(300, 1), 1), false);
    let order: Vec<_> = node.settle().iter().map(|(seq, _)| seq.0).collect();
    assert_eq!(order.iter().position(|seq| *seq == 1), Some(1 + 300 / 15));
}

#[test]
fn drafting_does_not_starve_a_prompt() {
    let mut node = Node::new(40, 5, draft_model(40, 999));
    let endless = Request { ignore_eos: true, ..request(prompt(4, 0), 500) };
    node.scheduler.generate(SeqId(0), endless, false);
    node.step();
    node.scheduler.generate(SeqId(1), request(prompt(20, 1), 1), false);
    let order: Vec<_> = node.settle().iter().map(|(seq, _)| seq.0).collect();
    assert_eq!(order.iter().position(|seq| *seq == 1), Some(1 + 20 / 2));
}

#[test]
fn requests_wait_without_blocks_and_reservations_take_half_the_pool_at_most() {
    let mut node = Node::new(12, 64, None);
    for seq in 0..4 {
        node.scheduler.generate(SeqId(seq), request(prompt(40, seq as u32), 1), true);
    }
    assert_eq!((node.settle().len(), node.scheduler.load().kv.used), (0, Blocks(0)));
    (0..4).for_each(|seq| assert!(node.scheduler.reserve(SeqId(seq))));
    assert_eq!((node.settle().len(), node.scheduler.load().kv.used), (2, Blocks(6)));
}

#[test]
fn an_export_computes_all_but_the_last_token_and_keeps_its_blocks_until_removed() {
    let mut node = Node::new(8, 10, draft_model(8, 100));
    node.scheduler.export(SeqId(0), prompt(33, 0), Handling::default(), 7);
    assert_eq!(node.settle(), [(SeqId(0), Output::NeedsReservation)]);
    node.scheduler.grant(SeqId(0), vec![TARGET, GroupId(1)]);
    let [(_, Output::Exporting(handoff)), (_, Output::Exported(computed))] = &node.settle()[..]
    else {
        panic!()
    };
    for tokens in [&handoff.goal, computed, &node.kv.map(|_, slots| slots.len())] {
        assert_eq!(tokens.0, [32, 32]);
    }
    assert_eq!(node.scheduler.load().kv.used, Blocks(3));
    node.scheduler.remove(SeqId(0));
    node.assert_idle();
}

#[test]
fn a_full_decode_node_holds_up_only_its_own_exports() {
    let mut node = Node::new(8, 10, None);
    for (seq, peer) in [(0, 7), (1, 7), (2, 8)] {
        node.scheduler.export(SeqId(seq), prompt(20, 0), Handling::default(), peer);
    }
    assert_eq!(
        node.settle(),
        [(SeqId(0), Output::NeedsReservation), (SeqId(2), Output::NeedsReservation)]
    );
}

#[test]
fn an_export_that_needs_the_blocks_of_a_reservation_is_abandoned() {
    let mut node = Node::new(8, 64, None);
    let [export, import] = [SeqId(0), SeqId(1)];
    node.scheduler.export(export, prompt(70, 0), Handling::default(), 7);
    node.scheduler.generate(import, request(prompt(70, 1), 1), true);
    node.settle();
    assert!(node.scheduler.reserve(import));
    assert!(matches!(node.settle()[..], [(_, Output::Reserved(_))]));
    node.scheduler.grant(export, vec![TARGET]);
    assert_eq!(node.settle(), [(export, Output::Abandoned)]);
    node.scheduler.remove(import);
    node.assert_idle();
}

#[test]
fn logits_that_are_not_finite_fail_the_request() {
    let mut node = Node::new(8, 64, None);
    node.scheduler.generate(SeqId(0), request(prompt(20, 0), 5), false);
    let plan = node.scheduler.schedule().unwrap();
    let broken = Sampled { logprob: f32::NAN, ..Sampled::default() };
    assert_eq!(node.scheduler.commit(plan, vec![Ok(vec![broken])], Duration::ZERO).moves, []);
    assert_eq!(node.settle(), [(SeqId(0), Output::Failed(Failure::NonFiniteLogits))]);
    assert_eq!(node.scheduler.load().kv.free, Blocks(8));
}

#[test]
fn a_hybrids_step_may_fail_while_the_next_one_stores_a_snapshot() {
    let mut config = Node::new(16, 40, None).scheduler.config;
    config.groups.0.push(CacheGroup::snapshots(Digest::default(), RecurrentPools::of(4)));
    let mut scheduler = Scheduler::new(config);
    scheduler.generate(SeqId(0), request(prompt(76, 0), 5), false);
    let [first, second] = [(); 2].map(|()| {
        let mut plan = scheduler.schedule_as(StepMode::Placeholders).unwrap();
        scheduler.mark_submitted(&mut plan);
        plan
    });
    for (plan, output) in [(first, Err(Failure::NonFiniteLogits)), (second, Ok(Vec::new()))] {
        assert_eq!(scheduler.commit(plan, vec![output], Duration::ZERO), CacheWrites::default());
    }
    assert_eq!(scheduler.poll(), Some((SeqId(0), Output::Failed(Failure::NonFiniteLogits))));
    let PoolUse { used, cached, .. } = scheduler.load().kv;
    assert_eq!(used + cached, Blocks(0));
}
