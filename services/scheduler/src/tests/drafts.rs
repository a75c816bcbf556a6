//! Drafts that have no budget, that fail, or that meet a load.

use super::*;

/// The tokens of all answers in `outputs`.
fn output_token_ids(outputs: Vec<(SeqId, Output)>) -> Vec<TokenId> {
    let tokens = |(_, output)| {
        if let Output::Tokens { tokens, .. } = output { tokens } else { panic!("{output:?}") }
    };
    outputs.into_iter().flat_map(tokens).map(|sampled| sampled.token).collect()
}

#[test]
fn an_export_does_not_wait_for_a_draft_that_has_no_budget() {
    for (share, want) in [(0.0, 0..1), (0.01, 10..100), (0.35, 299..300)] {
        let mut node = Node::new(20, 512, draft_model(20, 999));
        node.scheduler.set_draft_share(share);
        node.scheduler.export(SeqId(0), prompt(300, 0), Handling::default(), 7);
        node.settle();
        node.scheduler.grant(SeqId(0), vec![TARGET, GroupId(1)]);
        let [_, (_, Output::Exported(computed))] = &node.settle()[..] else { panic!() };
        let draft_tokens = computed[GroupId(1)];
        assert!(want.contains(&draft_tokens), "{share}: {draft_tokens}");
    }
}

#[test]
fn a_draft_that_keeps_giving_nan_is_dropped_and_the_answers_go_on() {
    let mut node = Node::new(20, 64, draft_model(20, 999));
    node.is_draft_broken = true;
    for seq in 0..4 {
        assert_eq!(node.scheduler.has_proposer(), seq < 3);
        let request = request(prompt(20, seq as u32), 9);
        node.scheduler.generate(SeqId(seq), request.clone(), false);
        assert_eq!(output_token_ids(node.settle()), expected(&request));
    }
    assert_eq!(node.scheduler.totals().draft_failures, 3);
    node.assert_idle();
}

#[test]
fn a_round_that_fails_drops_the_draft_and_its_step_goes_on() {
    let mut node = Node::new(20, 64, draft_model(20, 999));
    let request = request(prompt(20, 0), 9);
    node.scheduler.generate(SeqId(0), request.clone(), false);
    node.step();
    let (mut plan, viable) =
        (node.scheduler.schedule().unwrap(), &mut |_, draft_tokens: &[TokenId]| draft_tokens.len());
    assert!(node.scheduler.speculation().next_round(&mut plan, viable));
    node.scheduler.speculation().end_round(&mut plan, None, Duration::ZERO);
    assert!(
        !node.scheduler.speculation().next_round(&mut plan, viable)
            && !node.scheduler.has_proposer()
    );
    node.verify(plan);
    assert_eq!(output_token_ids(node.settle()), expected(&request));
    node.assert_idle();
}

#[test]
fn drafting_fades_out_under_load_and_returns_whatever_waits_for_a_prefill_node() {
    let drafter = draft_model(900, 999).map(|fixed| Drafter { length: DraftLength::Auto, ..fixed });
    let mut node = Node::new(900, 512, drafter);
    let endless = |salt| Request { ignore_eos: true, ..request(prompt(4, salt), 900) };
    let drafted_for_each = |node: &mut Node| {
        (0..20).for_each(|_| assert!(node.step()));
        let before = node.scheduler.totals();
        (0..10).for_each(|_| assert!(node.step()));
        let after = node.scheduler.totals();
        (after.drafted_tokens - before.drafted_tokens) as f64
            / (after.yields - before.yields) as f64
    };
    (0..200).for_each(|seq| node.scheduler.generate(SeqId(seq), endless(seq as u32), false));
    assert!(drafted_for_each(&mut node) < 0.1);
    (1..200).for_each(|seq| node.scheduler.remove(SeqId(seq)));
    (200..400).for_each(|seq| node.scheduler.generate(SeqId(seq), endless(seq as u32), true));
    assert!(drafted_for_each(&mut node) > 3.0);
}
