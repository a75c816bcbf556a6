//! Tiers below the pool. A step takes 90 ms, and 2 ms more for each row.

use tandem_kv_cache::tiers::*;

use super::admission::{handled, season};
use super::*;

const BLOCK_BYTES: u64 = 1000;

/// A node with one tier, whose copies end between two steps.
struct Tiered {
    node: Node,
    /// Oldest first.
    records: Vec<(StoredBlock, [u64; BLOCK_TOKENS])>,
    /// The blocks beyond which stores fail.
    room: usize,
    seconds_per_block: f64,
    /// While this is set, loads are kept here and do not end.
    stuck_loads: Option<Vec<TierLoad>>,
    next_seq: u64,
}

impl Tiered {
    fn new(pool: usize, tier: usize) -> Self {
        Self::restarted(pool, tier, Vec::new())
    }

    fn restarted(
        pool: usize,
        tier: usize,
        records: Vec<(StoredBlock, [u64; BLOCK_TOKENS])>,
    ) -> Self {
        let mut node = season(Node::new(pool, 256, None));
        let block_bytes = PerGroup(vec![BLOCK_BYTES]);
        let size = TierSize { bytes: tier as u64 * BLOCK_BYTES, block_bytes };
        node.scheduler.add_tier(
            Tier::Disk,
            size,
            records.iter().map(|(block, _)| *block).collect(),
        );
        Self {
            node,
            records,
            room: usize::MAX,
            seconds_per_block: 1e-4,
            stuck_loads: None,
            next_seq: 0,
        }
    }

    fn usage(&self) -> TierUse {
        self.node.scheduler.load().tiers[Tier::Disk]
    }

    /// Returns whether there was anything to do.
    fn copy(&mut self) -> bool {
        let actions = Vec::from_iter(std::iter::from_fn(|| self.node.scheduler.poll_tiers()));
        let has_actions = !actions.is_empty();
        for action in actions {
            match (action, &mut self.stuck_loads) {
                (TierAction::Store(store), _) => self.store(store),
                (TierAction::Load(load), Some(stuck)) => stuck.push(load),
                (TierAction::Load(load), None) => self.load(load),
                (TierAction::Evict(_, blocks), _) => {
                    self.records.retain(|(own, _)| !blocks.contains(own))
                }
            }
        }
        has_actions
    }

    fn store(&mut self, TierStore { id, blocks, .. }: TierStore) {
        let mut is_stored = Vec::new();
        for (block, source) in blocks {
            let Source::Pool(source) = source else { panic!("there is no host tier") };
            let slots = std::array::from_fn(|slot| self.node.kv[TARGET][&(source, slot)]);
            is_stored.push(self.records.len() < self.room);
            self.records.extend((self.records.len() < self.room).then_some((block, slots)));
        }
        self.node.scheduler.handle_tier_event(TierEvent::Read(id));
        let is_full = is_stored.contains(&false);
        self.node.scheduler.handle_tier_event(TierEvent::Stored { id, is_stored, is_full });
    }

    fn load(&mut self, TierLoad { id, blocks, .. }: TierLoad) {
        for BlockLoad { block, into, .. } in &blocks {
            let (_, slots) = self.records.iter().find(|(own, _)| own == block).unwrap();
            self.node.kv[TARGET]
                .extend((0..).zip(*slots).map(|(slot, state)| ((*into, slot), state)));
        }
        let time = Duration::from_secs_f64(self.seconds_per_block * blocks.len() as f64);
        let outcomes = vec![LoadOutcome::Arrived; blocks.len()];
        let times = PerTier([Duration::ZERO, time]);
        self.node.scheduler.handle_tier_event(TierEvent::Loaded { id, outcomes, times });
    }

    fn send(&mut self, request: &Request) -> SeqId {
        self.next_seq += 1;
        self.node.scheduler.generate(SeqId(self.next_seq), request.clone(), false);
        SeqId(self.next_seq)
    }

    /// Works until it is idle, and returns the cached tokens of each request that has ended.
    fn settle(&mut self) -> Vec<(SeqId, usize)> {
        while self.node.step() | self.copy() {}
        let ended = |(seq, output)| match output {
            Output::Tokens { stats, finish: Some(_), .. } => Some((seq, stats.cached_tokens)),
            _ => None,
        };
        std::iter::from_fn(|| self.node.scheduler.poll()).filter_map(ended).collect()
    }

    fn serve(&mut self, request: &Request) -> usize {
        self.send(request);
        self.settle()[0].1
    }
}

/// A prompt of so many whole blocks and a token. Those of one conversation begin alike.
fn turn(conversation: u32, blocks: usize) -> Request {
    handled(Blocks(blocks).tokens() + 1, conversation, 1, Handling::default())
}

fn of_key(key: u64, request: Request) -> Request {
    let handling = Handling { key: KeyId(key), salt: Digest([key as u8; 32]), ..request.handling };
    Request { handling, ..request }
}

#[test]
fn conversations_of_four_times_the_pool_compute_only_their_new_tokens() {
    let mut tiered = Tiered::new(50, 200);
    for blocks in [10, 15, 20, 25] {
        let before = tiered.node.scheduler.totals().computed_tokens;
        (0..8).for_each(|conversation| _ = tiered.send(&turn(conversation, blocks)));
        assert_eq!(tiered.settle().len(), 8);
        let new_blocks = if blocks == 10 { 10 } else { 5 };
        assert_eq!(
            tiered.node.scheduler.totals().computed_tokens - before,
            8 * (new_blocks * 16 + 1)
        );
    }
    assert_eq!((tiered.usage().used, tiered.usage().stored_bytes), (200_000, 200_000));
    tiered.node.assert_idle();
}

#[test]
fn a_preempted_answer_comes_back_from_the_tier() {
    let mut tiered = Tiered::new(50, 200);
    let before = tiered.node.scheduler.totals();
    (0..2).for_each(|salt| _ = tiered.send(&handled(320, salt, 400, Handling::default())));
    assert_eq!(tiered.settle().len(), 2);
    let after = tiered.node.scheduler.totals();
    let recomputed = after.computed_tokens - before.computed_tokens - 2 * 719;
    assert!(after.preemptions > before.preemptions && tiered.usage().loaded_tokens > 300);
    assert!(recomputed < 16, "{recomputed}");
}

#[test]
fn a_slow_tier_is_passed_over_and_is_used_again_once_it_is_fast() {
    let mut tiered = Tiered::new(30, 200);
    let round =
        |tiered: &mut Tiered| [0, 1].map(|conversation| tiered.serve(&turn(conversation, 29)));
    round(&mut tiered);
    // Computing a block takes about 40 ms.
    tiered.seconds_per_block = 0.06;
    assert_eq!(round(&mut tiered), [464, 0], "one load shows how slow it is");
    assert_eq!(tiered.usage().declined_tokens, 464);
    tiered.seconds_per_block = 0.02;
    let passed_over = (0..100).take_while(|_| round(&mut tiered) == [0, 0]).count();
    assert!((10..20).contains(&passed_over), "{passed_over}");
    assert_eq!(round(&mut tiered), [464, 464]);
}

#[test]
fn others_are_served_while_a_load_hangs_and_its_request_is_computed_when_it_is_given_up() {
    let mut tiered = Tiered::new(40, 200);
    tiered.serve(&turn(0, 20));
    tiered.serve(&turn(1, 39));
    tiered.stuck_loads = Some(Vec::new());
    let stuck = tiered.send(&turn(0, 20));
    let other = tiered.send(&turn(2, 10));
    assert_eq!(tiered.settle(), [(other, 0)]);
    let TierLoad { id, blocks, patience } = tiered.stuck_loads.take().unwrap().remove(0);
    let outcomes = vec![LoadOutcome::Skipped; blocks.len()];
    let times = PerTier([Duration::ZERO, patience]);
    tiered.node.scheduler.handle_tier_event(TierEvent::Loaded { id, outcomes, times });
    assert_eq!(tiered.settle(), [(stuck, 0)]);
    tiered.node.assert_idle();
}

#[test]
fn requests_with_one_prefix_load_it_once_and_a_cancelled_load_frees_its_blocks() {
    let mut tiered = Tiered::new(70, 200);
    tiered.serve(&turn(0, 20));
    tiered.serve(&turn(1, 60));
    tiered.serve(&turn(2, 60));
    tiered.stuck_loads = Some(Vec::new());
    let [first, second, third] = [(); 3].map(|()| tiered.send(&turn(0, 20)));
    tiered.settle();
    tiered.node.scheduler.remove(first);
    tiered.stuck_loads.take().unwrap().into_iter().for_each(|load| tiered.load(load));
    assert_eq!(tiered.settle(), [(second, 320), (third, 320)]);
    assert_eq!(tiered.usage().loaded_tokens, 320);
    tiered.node.assert_idle();
}

#[test]
fn a_flooding_key_leaves_another_its_part_of_the_pool_and_of_the_tier() {
    let mut tiered = Tiered::new(80, 200);
    let light = of_key(1, turn(0, 50));
    tiered.serve(&light);
    (1..100).for_each(|conversation| _ = tiered.serve(&of_key(2, turn(conversation, 30))));
    assert_eq!(tiered.serve(&light), 800);
    // Three keys have a sixth of the pool each, since the prompts that timed the node had one too.
    assert_eq!(tiered.usage().loaded_tokens, (50 - 13) * 16);
}

#[test]
fn after_a_restart_the_conversation_that_was_used_last_keeps_its_first_blocks() {
    let mut earlier = Tiered::new(50, 200);
    for (conversation, blocks) in [(0, 20), (1, 20), (0, 30)] {
        earlier.serve(&turn(conversation, blocks));
    }
    let mut tiered = Tiered::restarted(50, 35, earlier.records);
    let scheduler = &tiered.node.scheduler;
    let cached = [0, 1].map(|conversation| {
        scheduler.cached_prefix(&turn(conversation, 40).prompt, Digest::default())
    });
    assert_eq!(cached, [30 * 16, 5 * 16]);
    assert_eq!((tiered.serve(&turn(0, 30)), tiered.records.len()), (480, 35));
}

#[test]
fn a_key_that_has_a_new_name_loads_the_blocks_that_it_stored_under_the_old_one() {
    let mut earlier = Tiered::new(50, 200);
    let mut request = of_key(1, turn(0, 20));
    earlier.serve(&request);
    request.handling.key = KeyId(2);
    assert_eq!(Tiered::restarted(50, 200, earlier.records).serve(&request), 320);
}

#[test]
fn a_disk_that_is_full_below_its_size_goes_on_with_the_room_that_it_has() {
    let mut tiered = Tiered::new(30, 10_000);
    tiered.room = 200;
    let mut hits = 0;
    for conversation in 0..100 {
        tiered.serve(&turn(conversation, 29));
        hits += tiered
            .node
            .scheduler
            .cached_prefix(&turn(conversation.max(2) - 2, 29).prompt, Digest::default());
    }
    assert!(tiered.usage().failed_stores > 0 && hits > 90 * 464, "{hits}");
}

#[test]
fn routers_hear_of_each_block_that_enters_a_tier_or_leaves_it() {
    let mut tiered = Tiered::new(30, 40);
    (0..3).for_each(|conversation| _ = tiered.serve(&turn(conversation, 16)));
    let mut known = std::collections::HashSet::new();
    for KvEvent { prefix_hash, location, is_cached } in tiered.node.scheduler.take_kv_events() {
        assert_eq!(location, Location::Tier(Tier::Disk));
        assert!(if is_cached { known.insert(prefix_hash) } else { known.remove(&prefix_hash) });
    }
    let root = BlockHash::root(&Digest::default().to_string(), Digest::default());
    let depth = |conversation| {
        let prefix_hashes = root.prefix_hashes(&turn(conversation, 16).prompt);
        prefix_hashes.iter().take_while(|prefix_hash| known.contains(prefix_hash)).count()
    };
    assert_eq!(([0, 1, 2].map(depth), known.len()), ([8, 16, 16], 40));
}
