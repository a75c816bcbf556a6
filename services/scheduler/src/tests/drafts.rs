//! Drafts that have no budget, that fail, or that meet a load.

use super::*;

/// The tokens of all answers in `outputs`.
fn output_token_ids(outputs: Vec<(SeqId, Output)>) -> Vec<TokenId> {
    let tokens = |(_, output)| {
        if let Output::Tokens { tokens, .. } = output { tokens } else { panic!("{output:?}") }
    };
    outputs.into_iter().flat_map(tokens).map(|sampled| sampled.token).collect()
}

fn all_viable(paths: &[DraftPath]) -> Vec<bool> {
    vec![true; paths.len()]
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
    let mut plan = node.scheduler.schedule().unwrap();
    let is_viable = &mut all_viable;
    assert!(node.scheduler.speculation().next_round(&mut plan, is_viable));
    node.scheduler.speculation().end_round(&mut plan, None, Duration::ZERO);
    assert!(
        !node.scheduler.speculation().next_round(&mut plan, is_viable)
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
    let again = drafted_for_each(&mut node);
    assert!(again > 3.0, "{again}");
}

#[test]
fn a_proposal_that_is_malformed_costs_no_answer() {
    let mut nan = DraftTree::default();
    nan.push(None, TokenId(1), f64::NAN);
    for trees in [vec![], vec![DraftTree::default()], vec![nan], vec![DraftTree::chain(&[END]); 9]]
    {
        let drafter = draft_model(20, 999).map(|chain| Drafter { branches: 2, ..chain });
        let mut node = Node::new(20, 64, drafter);
        let request = request(prompt(20, 0), 9);
        node.scheduler.generate(SeqId(0), request.clone(), false);
        node.step();
        let mut plan = node.scheduler.schedule().unwrap();
        let mut speculation = node.scheduler.speculation();
        while speculation.next_round(&mut plan, &mut all_viable) {
            speculation.end_round(&mut plan, Some(vec![Ok(trees.clone())]), Duration::ZERO);
        }
        node.verify(plan);
        assert_eq!(output_token_ids(node.settle()), expected(&request));
        assert_eq!(node.scheduler.totals().draft_failures, 1);
    }
}

#[test]
fn drafts_are_trees_where_rows_are_cheap_and_chains_where_they_are_dear() {
    let side_rows = |row_cost: f64| {
        let auto = |fixed| Drafter { length: DraftLength::Auto, branches: MAX_BRANCHES, ..fixed };
        let mut node = Node::new(900, 512, draft_model(900, 9999).map(auto));
        node.cost = Box::new(move |pass| 1.0 + row_cost * pass.rows as f64);
        node.scheduler.generate(
            SeqId(0),
            Request { ignore_eos: true, ..request(prompt(4, 0), 9000) },
            false,
        );
        let mut side_rows = 0;
        for step in 0..300 {
            let mut plan = node.scheduler.schedule().unwrap();
            while node.scheduler.speculation().next_round(&mut plan, &mut all_viable) {
                node.draft(&mut plan);
            }
            let tree = &plan.scheduled[0].drafting.verified;
            let branches =
                (0..tree.len()).filter(|node| tree.parents()[*node] != node.checked_sub(1));
            side_rows += if step < 200 { 0 } else { branches.count() };
            node.verify(plan);
        }
        assert!(node.scheduler.totals().accepted_tokens > 100);
        side_rows
    };
    assert!(side_rows(0.002) > 500);
    assert!(side_rows(0.5) < 10);
}

#[test]
fn an_earlier_answer_drafts_a_later_one_only_under_the_same_salt() {
    let lookup = |model| Drafter { length: DraftLength::Auto, ..model };
    let mut node = Node::new(40, 64, draft_model(40, 999).map(lookup));
    node.scheduler.drop_proposer();
    let steps = [b"a", b"b", b"a"].into_iter().zip(0..).map(|(salt, seq)| {
        let mut request = Request { ignore_eos: true, ..request(prompt(20, 0), 100) };
        request.handling.salt = Digest::of("salt", [salt]);
        node.scheduler.generate(SeqId(seq), request, false);
        node.settle().len()
    });
    let [first, other_salt, same_salt] = Vec::from_iter(steps)[..] else { panic!() };
    assert!(
        first >= 95 && other_salt >= first && same_salt <= 15,
        "{first} {other_salt} {same_salt}"
    );
}

#[test]
fn a_draft_model_does_not_read_an_answer_that_n_grams_are_drafting() {
    let adaptive = |model| Drafter { length: DraftLength::Auto, ..model };
    let mut node = Node::new(200, 64, draft_model(200, 9999).map(adaptive));
    let [_, second, third] = [0, 1, 2].map(|seq| {
        let request = Request { ignore_eos: true, ..request(prompt(20, 0), 400) };
        node.scheduler.generate(SeqId(seq), request, false);
        assert_eq!(output_token_ids(node.settle()).len(), 400);
        node.scheduler.totals().times
    });
    let share = (third.draft - second.draft).div_duration_f64(third.target - second.target);
    assert!(share < 0.02, "{share}");
}

#[test]
fn every_kind_of_draft_fills_its_time_share_and_keeps_within_it() {
    const SHARE: f64 = 0.04;
    let trees = Drafter { branches: MAX_BRANCHES, ..draft_model(900, 9999).unwrap() };
    let kinds = [
        trees,
        Drafter { is_stepwise: false, ..trees },
        Drafter { reads_states: true, ..trees },
        Drafter { reads_states: true, block: 6, ..trees },
    ];
    for (kind, drafter) in kinds.into_iter().enumerate() {
        for length in [DraftLength::Auto, DraftLength::Fixed(16)] {
            let mut node = Node::new(900, 512, Some(Drafter { length, ..drafter }));
            node.scheduler.set_draft_share(SHARE);
            let endless = Request { ignore_eos: true, ..request(prompt(40, 0), 9000) };
            node.scheduler.generate(SeqId(0), endless, false);
            let mut share = 0.0;
            let mut least_excess = 0.0f64;
            for _ in 0..500 {
                assert!(node.step());
                let times = node.scheduler.totals().times;
                let draft = times.draft.as_secs_f64();
                let busy = draft + times.target.as_secs_f64();
                // Over the worst interval that ends here: a full bucket, and one small pass.
                let excess = draft - SHARE * busy;
                assert!(excess - least_excess <= SHARE * 2.0 + 0.05, "{kind}, {length:?}");
                least_excess = least_excess.min(excess);
                share = draft / busy;
            }
            assert!(share > 0.8 * SHARE, "{kind}, {length:?}: {share}");
        }
    }
}
