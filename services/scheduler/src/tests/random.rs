//! Seeded traffic against every kind of draft.

use super::*;

#[test]
fn under_random_arrivals_imports_and_cancels_every_answer_is_right_and_no_block_leaks() {
    let mut seen = Vec::new();
    let mut found = [0; 2];
    let mut moved = [0; 3];
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let mut drafter =
            draft_model(rng.usize(1..12), rng.usize(20..150)).filter(|_| rng.u8(..4) > 0);
        if let Some(drafter) = &mut drafter {
            drafter.reads_states = seed >= 150;
            drafter.block = if seed >= 250 { rng.usize(2..6) } else { 1 };
            drafter.is_stepwise = rng.bool();
            drafter.length =
                if rng.bool() { DraftLength::Auto } else { DraftLength::Fixed(rng.usize(1..20)) };
            drafter.branches = rng.usize(1..=MAX_BRANCHES);
        }
        let mut node = Node::new(rng.usize(8..16), rng.usize(1..50), drafter);
        let mut open: BTreeMap<SeqId, (Request, Vec<TokenId>)> = BTreeMap::new();
        let mut reserved: BTreeMap<SeqId, Handoff> = BTreeMap::new();
        for tick in 0.. {
            assert!(tick < 20_000, "seed {seed} is stuck");
            if tick < 40 && rng.bool() {
                let mut tokens = prompt(rng.usize(1..60), rng.u32(..2));
                tokens.extend(prompt(rng.usize(..5), rng.u32(2..) % 1000));
                let seq = SeqId(tick);
                let request = request(tokens, rng.usize(1..64));
                let priority = if seed % 2 == 0 { 0 } else { rng.i32(-1..2) };
                let key = KeyId(if seed % 3 == 0 { 0 } else { tick % 3 });
                let handling = Handling { key, priority, ..request.handling };
                let request =
                    Request { handling, grammar: rng.bool().then(String::new), ..request };
                node.scheduler.generate(seq, request.clone(), rng.bool());
                open.insert(seq, (request, Vec::new()));
            }
            let Some(&seq) = open.keys().nth(rng.usize(..open.len().max(1))) else {
                if tick < 40 { continue } else { break }
            };
            match rng.u8(..100) {
                0 => {
                    node.scheduler.remove(seq);
                    open.remove(&seq);
                }
                1..50 => _ = node.scheduler.reserve(seq),
                _ => {
                    let arrived =
                        reserved.remove(&seq).map(|h| import(&mut node, &open[&seq].0, &h, rng));
                    let tokens = arrived.unwrap_or_default();
                    node.scheduler.end_import(seq, &Imported { tokens, ..Imported::default() });
                }
            }
            if rng.u8(..20) == 0 {
                node.scheduler.set_draft_share([0.0, 0.01, 0.1, 0.35, 1.0][rng.usize(..5)]);
            }
            node.step();
            while let Some((seq, output)) = node.scheduler.poll() {
                match output {
                    Output::Reserved(handoff) => _ = reserved.insert(seq, handoff),
                    Output::Tokens { tokens, finish, .. } => {
                        open.get_mut(&seq).unwrap().1.extend(tokens.iter().map(|t| t.token));
                        if finish.is_some() {
                            let (request, answer) = open.remove(&seq).unwrap();
                            assert_eq!(answer, expected(&request), "seed {seed}");
                        }
                    }
                    other => panic!("{other:?}"),
                }
            }
        }
        node.assert_idle();
        seen.push(node.scheduler.totals());
        found = [0, 1].map(|kind| found[kind] + node.found[kind]);
        for (group, CacheGroup { retention, .. }) in node.scheduler.groups().iter() {
            moved[match retention {
                Retention::BestEffort(_) => 1,
                Retention::Alongside(_) => 2,
                _ => 0,
            }] += node.moved[group];
        }
    }
    assert!(moved.iter().all(|moved| *moved > 100), "{moved:?}");
    assert!(found[0] > 1000 && found[1] > 100, "{found:?}");
    let sum = |field: fn(&Totals) -> u64| seen.iter().map(field).sum::<u64>();
    assert!(sum(|t| t.preemptions) > 100 && sum(|t| t.cached_tokens) > 1000);
    assert!(
        sum(|t| t.accepted_tokens) > 1000 && sum(|t| t.drafted_tokens - t.accepted_tokens) > 1000
    );
}
