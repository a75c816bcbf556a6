//! Which rank sends which heads to which. Each such route has connections of its own, so that every
//! rank's card and GPU take part.

use std::ops::Range;
use std::sync::Arc;

use tandem_domain::{GroupId, PerGroup};
use tandem_kernels::{KvShard, KvStore, MAX_RANKS};
use tandem_proto::internal::{HeadRange, RankHeads, Route};

use crate::link::violation;
use crate::{Pool, TransferError};

fn range(heads: &HeadRange) -> Range<usize> {
    heads.first as usize..heads.first as usize + heads.count as usize
}

fn message(heads: Range<usize>) -> HeadRange {
    HeadRange { first: heads.start as u32, count: heads.len() as u32 }
}

/// The heads that each rank has of each pool.
pub fn rank_heads(pools: &PerGroup<Pool>) -> Vec<RankHeads> {
    let of_rank = |rank: usize| RankHeads {
        groups: pools.0.iter().map(|pool| message(pool.shards[rank].heads())).collect(),
    };
    (0..pools[GroupId::PRIMARY].shards.len()).map(of_rank).collect()
}

/// Gives each of the receiver's ranks all its heads of the groups that `moves`, each from one of the
/// `senders`. The first route joins the first ranks.
pub fn plan(
    senders: &[RankHeads],
    pools: &PerGroup<Pool>,
    moves: impl Fn(GroupId) -> bool,
) -> Result<Vec<Route>, TransferError> {
    if senders.len() > MAX_RANKS {
        return Err(violation("more ranks than any node has"));
    }
    let mut routes = Vec::<Route>::new();
    for (group, pool) in pools.iter().filter(|(group, _)| moves(*group)) {
        let of_sender = |sender: &RankHeads| sender.groups.get(group.0).map_or(0..0, range);
        let held = Vec::from_iter(senders.iter().map(of_sender));
        if held.iter().any(|heads| heads.is_empty() || heads.end > pool.heads()) {
            return Err(violation("a rank with impossible heads"));
        }
        for (receiver, shard) in pool.shards.iter().enumerate() {
            let mut missing = shard.heads();
            while !missing.is_empty() {
                let holders = Vec::from_iter(
                    (0..held.len()).filter(|rank| held[*rank].contains(&missing.start)),
                );
                // Ranks with copies of a head share the work of sending it.
                let sender = holders.get(receiver % holders.len().max(1));
                let sender = *sender.ok_or_else(|| violation("a head that no rank has"))?;
                let heads = missing.start..missing.end.min(held[sender].end);
                missing.start = heads.end;
                route_between(&mut routes, [sender, receiver], pools.0.len()).groups[group.0] =
                    message(heads);
            }
        }
    }
    match routes.first() {
        Some(Route { sender: 0, receiver: 0, .. }) => Ok(routes),
        _ => Err(violation("a first rank without the first head")),
    }
}

/// Finds or adds the route from a sender to a receiver.
fn route_between(routes: &mut Vec<Route>, ranks: [usize; 2], groups: usize) -> &mut Route {
    let [sender, receiver] = ranks.map(|rank| rank as u32);
    let known =
        routes.iter().position(|route| (route.sender, route.receiver) == (sender, receiver));
    let index = known.unwrap_or_else(|| {
        routes.push(Route { sender, receiver, groups: vec![HeadRange::default(); groups] });
        routes.len() - 1
    });
    &mut routes[index]
}

/// The pages of some heads of one rank. There are none for a group that a route does not carry.
pub type Views = PerGroup<Option<KvShard>>;

/// One end's pages of what a route carries.
pub fn views(pools: &PerGroup<Pool>, rank: u32, route: &Route) -> Result<Views, TransferError> {
    let view = |(group, pool): (GroupId, &Pool)| {
        let heads = route.groups.get(group.0).map_or(0..0, range);
        if heads.is_empty() {
            return Ok(None);
        }
        let store = pool.shards.get(rank as usize).and_then(|shard| view_of(shard, &heads));
        let store = store.ok_or_else(|| violation("a route for heads that its rank lacks"))?;
        Ok(Some(KvShard { store, first_head: heads.start }))
    };
    pools.iter().map(view).collect()
}

fn view_of(shard: &KvShard, heads: &Range<usize>) -> Option<Arc<dyn KvStore>> {
    let own = shard.heads();
    if own == *heads {
        return Some(Arc::clone(&shard.store));
    }
    let is_within = own.start <= heads.start && heads.end <= own.end;
    is_within.then(|| shard.store.view(heads.start - own.start..heads.end - own.start))?
}
