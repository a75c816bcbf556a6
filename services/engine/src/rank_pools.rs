//! Which pool of each rank holds a cache group, and which heads.

use std::sync::Arc;

use tandem_checkpoint::Rank;
use tandem_kernels::{KvShape, KvShard, KvStore, Ops};
use tandem_kv_cache::Retention;

use crate::LoadedModels;
use crate::rank_runner::RankRunner;

/// Each rank's part of the cache group with this retention.
pub fn shards<B: Ops>(
    loaded: &LoadedModels<B>,
    runners: &[RankRunner<B>],
    retention: Retention,
) -> Vec<KvShard> {
    let model = match (retention, loaded.draft.model()) {
        (Retention::BestEffort(_), Some(draft)) => draft,
        _ => &loaded.target,
    };
    let spec = &model.checkpoint.spec;
    let of_rank = |(runner, rank): (&RankRunner<B>, Rank)| {
        let mut first_head = rank.kv_heads(spec.heads()).start;
        let pool = match retention {
            Retention::Required(_) => Some(runner.target.kv()),
            Retention::Window(..) => runner.target.window_kv(),
            Retention::Snapshots(_) => {
                let heads = spec.delta_heads().expect("only the delta rule has snapshots");
                first_head = rank.key_heads(heads).start * heads.pool_heads_for_key_head();
                runner.target.snapshots()
            }
            Retention::BestEffort(_) => runner.draft.as_ref().map(|draft| draft.model.kv()),
            Retention::Alongside(_) => {
                first_head =
                    rank.state_columns(spec.hidden_size).start / KvShape::STATE_HEAD_VALUES;
                runner.target.states()
            }
        };
        let store = Arc::clone(pool.expect("each cache group has a pool")) as Arc<dyn KvStore>;
        KvShard { store, first_head }
    };
    runners.iter().zip(model.weights.iter().map(|weights| weights.rank)).map(of_rank).collect()
}
