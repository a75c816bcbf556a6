//! The simulated tiers, on the round costs of the other tests.

use crate::tests::{Log, ONE_NODE, profile, run, session};
use crate::*;

/// Holds two of the conversations.
const POOL_TOKENS: u64 = 768;

/// So many conversations take turns, each twice. Computing the 320 tokens that a second turn repeats takes 3.2 s.
fn serve(profile: &Profile, tiers: Tiers, conversations: u64) -> (Log, Usage) {
    let conversation = |id| {
        let mut session = session(50.0 * id as f64, id, &[(320, 1), (9, 1)]);
        session.turns[1].pause = 50.0 * conversations as f64;
        session
    };
    let sessions = Vec::from_iter((0..conversations).map(conversation));
    run(profile, Setup { tiers, ..ONE_NODE }, &sessions, None)
}

/// The hundredths of a second to the first token of the last request, and its cached tokens.
fn last_turn((Log(log), _): &(Log, Usage)) -> (u32, usize) {
    let (times, _, stats) = log.last().unwrap();
    (times[1] - times[0], stats.unwrap().cached_tokens)
}

fn host(bytes: u64, host_bytes_per_second: f64) -> Tiers {
    Tiers { host_bytes: Some(bytes), host_bytes_per_second, ..Tiers::NONE }
}

#[test]
fn a_load_takes_the_time_that_its_tier_and_the_ranks_links_give() {
    let narrow = profile(POOL_TOKENS);
    assert_eq!(last_turn(&serve(&narrow, Tiers::NONE, 8)), (430, 0));
    let served = serve(&narrow, host(10_000, 320.0), 8);
    assert_eq!((last_turn(&served), served.1.host_loaded_tokens), ((100 + 110, 320), 8 * 320));
    let wide = Profile { ranks: Ranks { count: 4, kv_copies: 2 }, ..narrow.clone() };
    assert_eq!(last_turn(&serve(&wide, host(10_000, 320.0), 8)), (50 + 110, 320));
    let disk = Tiers { disk_bytes: 10_000, disk_bytes_per_second: 160.0, ..Tiers::NONE };
    let served = serve(&narrow, disk, 8);
    assert_eq!((last_turn(&served), served.1.disk_loaded_tokens), ((200 + 110, 320), 8 * 320));
}

#[test]
fn a_tier_that_is_slower_than_computing_is_tried_once_and_then_declined() {
    let served = serve(&profile(POOL_TOKENS), host(10_000, 20.0), 8);
    let Usage { host_loaded_tokens, declined_tokens, .. } = served.1;
    assert_eq!((last_turn(&served), declined_tokens), ((430, 0), 7 * 320));
    assert!((1..320).contains(&host_loaded_tokens), "{host_loaded_tokens}");
}

#[test]
fn hits_grow_with_the_host_tier_until_it_holds_every_conversation() {
    let rng = &mut fastrand::Rng::with_seed(1);
    let conversation = |id| {
        let mut session = session(rng.f64() * 100.0, id, &[(48, 2); 6]);
        session.turns.iter_mut().for_each(|turn| turn.pause = rng.f64() * 200.0);
        session
    };
    let mut sessions = Vec::from_iter((0..20).map(conversation));
    sessions.sort_by(|a, b| a.at.total_cmp(&b.at));
    for prefill_nodes in [0, 1] {
        let missed = |pool_tokens, host_bytes| {
            let setup = Setup { prefill_nodes, tiers: host(host_bytes, 1e6), ..ONE_NODE };
            let (_, usage) = run(&profile(pool_tokens), setup, &sessions, None);
            usage.computed_tokens - usage.declined_tokens
        };
        let by_size = [0, 1500, 3000, 8000].map(|host_bytes| missed(POOL_TOKENS, host_bytes));
        assert!(by_size.is_sorted_by(|a, b| a > b), "{by_size:?}");
        assert_eq!(by_size[3], missed(100_000, 0));
    }
}

#[test]
fn a_prefill_node_pulls_the_earlier_answer_from_the_decode_node() {
    let sessions = [session(0.0, 1, &[(33, 640), (9, 1)])];
    let setup = Setup { prefill_nodes: 1, ..ONE_NODE };
    let served = run(&profile(10_000), setup, &sessions, None);
    assert_eq!((last_turn(&served).1, served.1.computed_tokens), (672, 33 + 639 + 10));
}

#[test]
fn the_default_host_tier_is_a_gpus_and_no_larger_than_four_pools() {
    let usual = Tiers { host_bytes: None, ..Tiers::NONE };
    let host_bytes = |profile: Profile| usual.sizes(&profile).0[0];
    assert_eq!(host_bytes(profile(1000)), 4000);
    assert_eq!(host_bytes(profile(60 << 30)), 128 << 30);
    assert_eq!(host_bytes(Profile { device: "cpu".into(), ..profile(1000) }), 0);
}
