//! The scheduler against a stand-in engine whose KV slots record which tokens they came from.

mod admission;
mod drafts;
mod targets;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use fastrand::Rng;
use tandem_domain::*;
use tandem_kv_cache::{CacheGroup, CacheLayout, Handoff, Retention};

use crate::*;

const END: TokenId = TokenId(0);
/// A grammar rules this draft token out.
const NOT_VIABLE: TokenId = TokenId(60);

fn extend(state: u64, token: TokenId) -> u64 {
    (state ^ u64::from(token.0)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(23) + 1
}

fn next_token(state: u64) -> TokenId {
    TokenId((state % 61) as u32)
}

fn request(prompt: Vec<TokenId>, max_tokens: usize) -> Request {
    Request::new(prompt, max_tokens)
}

fn prompt(len: usize, salt: u32) -> Vec<TokenId> {
    (0..len as u32).map(|i| TokenId(1 + i + 1000 * salt)).collect()
}

fn expected(request: &Request) -> Vec<TokenId> {
    let mut state = request.prompt.iter().copied().fold(0, extend);
    let mut answer = Vec::new();
    while answer.len() < request.max_tokens && answer.last() != Some(&END) {
        answer.push(next_token(state));
        state = extend(state, next_token(state));
    }
    answer
}

const TARGET: GroupId = GroupId::PRIMARY;

/// A node's proposer.
#[derive(Clone, Copy)]
struct Drafter {
    blocks: usize,
    context: usize,
    is_stepwise: bool,
    reads_states: bool,
    /// See [`ProposerSpec::block`]. A block draft reads states.
    block: usize,
    length: DraftLength,
    branches: usize,
}

struct Node {
    scheduler: Scheduler,
    /// For each cache group, the slots that were written. Each holds a hash of all tokens up to its own.
    kv: PerGroup<HashMap<(BlockId, usize), u64>>,
    /// The same hashes as the proposer's own hidden states, by state slot.
    state_slots: HashMap<usize, u64>,
    /// How many states the draft has found, and how many were lacking.
    found: [u64; 2],
    /// How many slots have moved in each cache group.
    moved: PerGroup<u64>,
    rng: Rng,
    /// Makes the draft's logits NaN.
    is_draft_broken: bool,
    /// The seconds of a pass of the target.
    cost: Box<dyn FnMut(Pass) -> f64>,
}

impl Node {
    fn new(blocks: usize, max_step_tokens: usize, drafter: Option<Drafter>) -> Self {
        let revision = Digest::default();
        let mut groups = vec![CacheGroup::required_kv(revision, Blocks(blocks))];
        let proposer =
            drafter.map(|Drafter { blocks, context, is_stepwise, reads_states, block, .. }| {
                let mut layout = CacheLayout::Kv;
                if reads_states {
                    let retention = Retention::Alongside(TARGET);
                    groups.push(CacheGroup {
                        layout: CacheLayout::HiddenStates,
                        retention,
                        revision,
                    });
                    layout = CacheLayout::ShiftedKv;
                }
                groups.push(CacheGroup {
                    layout,
                    retention: Retention::BestEffort(Blocks(blocks)),
                    revision,
                });
                let input_group = reads_states.then_some(GroupId(1));
                ProposerSpec {
                    group: GroupId(groups.len() - 1),
                    input_group,
                    context,
                    block,
                    is_stepwise,
                }
            });
        Self {
            moved: groups.iter().map(|_| 0).collect(),
            kv: groups.iter().map(|_| HashMap::new()).collect(),
            scheduler: Scheduler::new(Config {
                groups: PerGroup(groups),
                max_step_tokens,
                proposer,
                uses_ngram: drafter.is_some(),
                draft_length: drafter.map_or(DraftLength::Fixed(4), |drafter| drafter.length),
                draft_branches: drafter.map_or(1, |drafter| drafter.branches),
                draft_history: 1 << 16,
                draft_share: 1.0,
                end_tokens: vec![END],
                keeps_finished: false,
                experts: None,
            }),
            state_slots: HashMap::new(),
            found: [0; 2],
            rng: Rng::with_seed(1),
            is_draft_broken: false,
            cost: Box::new(|pass| (90 + 2 * pass.rows) as f64 / 1e3),
        }
    }

    fn draft(&mut self, plan: &mut Plan) {
        let ProposerSpec { group, input_group, block, .. } =
            self.scheduler.config.proposer.unwrap();
        let shift = self.scheduler.groups()[group].shift();
        let all_tokens = BTreeMap::from_iter(
            plan.sequences().map(|seq| (seq, self.scheduler.tokens(seq).to_vec())),
        );
        let max_rows = self.scheduler.config.max_step_tokens;
        let mut speculation = self.scheduler.speculation();
        let round = speculation.draft_work(plan);
        let mut proposals = Vec::new();
        for work @ &DraftWork { chunk, states, .. } in &round {
            let mut root = read(&self.kv[group], shift, &chunk, &all_tokens[&chunk.seq]);
            for (row, token) in chunk.tokens.iter().enumerate() {
                let at = chunk.start + row - shift;
                if let Some(input_group) = input_group {
                    let state = states.blocks[row]
                        .map(|block| self.kv[input_group][&(block, at % BLOCK_TOKENS)]);
                    assert!(state.is_none_or(|state| state == root));
                    self.found[usize::from(state.is_none())] += 1;
                }
                root = extend(root, *token);
                self.kv[group].insert(slot(chunk.blocks, at), root);
            }
            assert!(work.expansions() == 0 || chunk.end() == all_tokens[&chunk.seq].len());
            let mut trees = Vec::new();
            let mut read = work.read.clone();
            let mut next_node = work.first_unread;
            for expansion in 0..work.expansions() {
                if let Some(row) =
                    expansion.checked_sub(work.expand.len()).map(|later| work.later[later])
                {
                    read.push(work.node(row.parent), row.token(&trees), 1.0);
                }
                let place = |node: usize| slot(chunk.blocks, chunk.end() + node - shift);
                let own_slot = |node: Option<usize>| states.slots[node.map_or(0, |node| node + 1)];
                for node in std::mem::replace(&mut next_node, read.len())..read.len() {
                    let parent = read.parents()[node];
                    let before = parent.map_or(root, |parent| self.kv[group][&place(parent)]);
                    assert!(input_group.is_none() || self.state_slots[&own_slot(parent)] == before);
                    self.kv[group].insert(place(node), extend(before, read.tokens()[node]));
                }
                let node = work.node(expansion);
                let state = node.map_or(root, |node| self.kv[group][&place(node)]);
                assert_eq!(state, read.path_tokens(node).into_iter().fold(root, extend));
                if input_group.is_some() {
                    assert!(own_slot(node) < max_rows);
                    self.state_slots.insert(own_slot(node), state);
                }
                // A block's rows take the slots that follow the sequence.
                if block > 1 {
                    assert_eq!((node, work.expansions()), (None, 1));
                    (0..=block).for_each(|row| _ = self.kv[group].insert(place(row), 0));
                }
                let mut tree = DraftTree::default();
                propose(&mut self.rng, &mut tree, None, state, work.branches, block);
                trees.push(tree);
            }
            let is_broken = self.is_draft_broken && !trees.is_empty();
            proposals.push(if is_broken { Err(NonFiniteLogits) } else { Ok(trees) });
        }
        let passes = DraftWork::passes(&round, block);
        assert!(passes.iter().all(|pass| pass.rows <= max_rows));
        let time = passes.iter().map(|pass| Duration::from_millis(4 + pass.rows as u64)).sum();
        speculation.end_round(plan, Some(proposals), time);
    }

    /// Runs one step, if there is one.
    fn step(&mut self) -> bool {
        let Some(mut plan) = self.scheduler.schedule() else { return false };
        for group in self.kv.ids() {
            for (block, first) in self.scheduler.dead_slots(group) {
                for slot in first..BLOCK_TOKENS {
                    self.kv[group].remove(&(block, slot));
                }
            }
        }
        let is_viable = &mut |_, path: &[TokenId]| path.last() != Some(&NOT_VIABLE);
        while self.scheduler.speculation().next_round(&mut plan, is_viable) {
            self.draft(&mut plan);
        }
        self.verify(plan);
        true
    }

    fn verify(&mut self, plan: Plan) {
        let mut samples = Vec::new();
        let mut rows = 0;
        for TargetWork { chunk, verify, sampler, .. } in self.scheduler.target_work(&plan) {
            let mut state = read(&self.kv[TARGET], 0, &chunk, self.scheduler.tokens(chunk.seq));
            let mut places = chunk.start..;
            let mut store = |state| {
                let states = self.scheduler.config.proposer.and_then(|spec| spec.input_group);
                let place = slot(chunk.blocks, places.next().unwrap());
                states
                    .into_iter()
                    .chain([TARGET])
                    .for_each(|group| _ = self.kv[group].insert(place, state));
                rows += 1;
                state
            };
            for token in chunk.tokens {
                state = store(extend(state, *token));
            }
            let mut states = vec![state];
            let sequence = &self.scheduler.sequences[&chunk.seq];
            for (token, parent) in verify.tokens().iter().zip(verify.parents()) {
                assert!(!(sequence.has_grammar && *token == NOT_VIABLE));
                assert!(parent.is_none_or(|parent| !sequence.ends_at(verify.tokens()[parent])));
                states.push(store(extend(states[parent.map_or(0, |parent| parent + 1)], *token)));
            }
            let sample = |state| Sampled { token: next_token(state), ..Sampled::default() };
            let sampled = sampler.map_or(Vec::new(), |_| states.into_iter().map(sample).collect());
            samples.push(Ok(sampled));
        }
        assert!(rows <= self.scheduler.config.max_step_tokens);
        let time = Duration::from_secs_f64((self.cost)(Pass { rows, ..plan.pass() }));
        for SlotMove { group, from, to } in self.scheduler.commit(plan, samples, time) {
            let state = self.kv[group][&from];
            self.kv[group].insert(to, state);
            self.moved[group] += 1;
        }
    }

    /// Steps until idle, and returns all outputs.
    fn settle(&mut self) -> Vec<(SeqId, Output)> {
        while self.step() {}
        std::iter::from_fn(|| self.scheduler.poll()).collect()
    }

    fn assert_idle(&self) {
        assert!(self.scheduler.cache.reservations() == 0);
        let Load { running, waiting, kv, draft } = self.scheduler.load();
        assert_eq!((running, waiting, kv.used.0, draft.kv.used.0), (0, 0, 0, 0));
    }
}

/// Adds up to so many candidates after a node that has this `state`, and more after those down to this `depth`.
/// The right token is mostly the first, and sometimes a later one.
fn propose(
    rng: &mut Rng,
    tree: &mut DraftTree,
    parent: Option<usize>,
    state: u64,
    branches: usize,
    depth: usize,
) {
    let right = [0, 0, 0, 0, 0, 0, 1, 1, 2, 3, 4][rng.usize(..if branches == 1 { 8 } else { 11 })];
    for rank in 0..if rng.u8(..8) == 0 { 1 } else { branches } {
        let token = TokenId((next_token(state).0 + 61 + rank as u32 - right) % 61);
        let node = tree.push(parent, token, rng.f64() / (1 + rank) as f64);
        if depth > 1 && rank < 2 {
            propose(rng, tree, Some(node), extend(state, token), branches, depth - 1);
        }
    }
}

/// Checks the KV before `chunk` against a sequence's `tokens`, and returns the state there.
fn read(
    kv: &HashMap<(BlockId, usize), u64>,
    shift: usize,
    chunk: &Chunk,
    tokens: &[TokenId],
) -> u64 {
    let mut state = 0;
    for (position, token) in tokens[..chunk.start].iter().enumerate() {
        state = extend(state, *token);
        if let Some(at) = position.checked_sub(shift) {
            assert_eq!(kv.get(&slot(chunk.blocks, at)), Some(&state), "at {position}");
        }
    }
    state
}

fn slot(blocks: &[BlockId], position: usize) -> (BlockId, usize) {
    (blocks[position / BLOCK_TOKENS], position % BLOCK_TOKENS)
}

fn draft_model(blocks: usize, context: usize) -> Option<Drafter> {
    Some(Drafter {
        blocks,
        context,
        is_stepwise: true,
        reads_states: false,
        block: 1,
        length: DraftLength::Fixed(4),
        branches: 1,
    })
}

/// Writes part or all of what a prefill node would send, and returns how much.
fn import(node: &mut Node, request: &Request, handoff: &Handoff, rng: &mut Rng) -> PerGroup<usize> {
    handoff.goal.map(|group, &goal| {
        let tokens = if rng.bool() { goal } else { Blocks::filled_by(rng.usize(..=goal)).tokens() };
        let mut state = 0;
        for (position, token) in request.prompt[..tokens].iter().enumerate() {
            state = extend(state, *token);
            if position >= handoff.computed[group] {
                node.kv[group].insert(slot(&handoff.blocks[group], position), state);
            }
        }
        tokens
    })
}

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
                let handling = Handling { priority, ..request.handling };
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
fn logits_that_are_not_finite_fail_the_request() {
    let mut node = Node::new(8, 64, None);
    node.scheduler.generate(SeqId(0), request(prompt(20, 0), 5), false);
    let plan = node.scheduler.schedule().unwrap();
    let broken = Sampled { logprob: f32::NAN, ..Sampled::default() };
    assert_eq!(node.scheduler.commit(plan, vec![Ok(vec![broken])], Duration::ZERO), []);
    assert_eq!(node.settle(), [(SeqId(0), Output::Failed(Failure::NonFiniteLogits))]);
    assert_eq!(node.scheduler.load().kv.free, Blocks(8));
}
