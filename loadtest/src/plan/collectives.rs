//! The widths that a model allows, and the collectives of its forward pass.

use tandem_checkpoint::ModelSpec;
use tandem_sim::{Exchange, Exchanges};

/// How ranks combine their parts of a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Combining {
    /// Each rank computes some columns, and all gather them.
    Gather,
    /// Partial sums are added in a fixed tree.
    Tree,
    /// The usual two all-reduces a layer, which Tandem does not use.
    AllReduce,
}

impl Combining {
    /// The way that Tandem takes on GPUs.
    pub fn of(spec: &ModelSpec) -> Self {
        if spec.experts().is_none() && spec.hidden_size >= 8192 { Self::Tree } else { Self::Gather }
    }
}

pub fn allows(spec: &ModelSpec, ranks: usize) -> bool {
    let heads = spec.heads();
    let is_near_even = 10 * heads.kv.div_ceil(ranks) * ranks <= 11 * heads.kv;
    is_near_even || (ranks.is_multiple_of(heads.kv) && heads.query.is_multiple_of(ranks))
}

pub fn exchanges(spec: &ModelSpec, ranks: usize, combining: Combining) -> Exchanges {
    if ranks == 1 {
        return Exchanges::default();
    }
    let others = (ranks - 1) as f64 / ranks as f64;
    let hidden = spec.hidden_size as f64;
    let heads = spec.heads();
    let pass = |is_small: bool| {
        let mut all =
            Exchange { collectives: 1, hops: ranks - 1, bytes_per_row: 4.0 * hidden * others };
        all.collectives += 1;
        all.hops += ranks - 1;
        for layer in &spec.layers {
            let shared = layer.ffn.experts().is_some_and(|experts| experts.shared.is_some());
            let gathers = 4 + usize::from(shared);
            let activated = (heads.query * heads.dim + layer.ffn.active_intermediate_size()) as f64;
            let (collectives, rounds, bytes) = match combining {
                Combining::Gather => (gathers, gathers, 2.0 * activated + 8.0 * hidden),
                Combining::Tree if is_small => (2, 2, 4.0 * hidden * ranks as f64),
                Combining::Tree => (4, 4, 8.0 * hidden),
                Combining::AllReduce => (2, 4, 8.0 * hidden),
            };
            all.collectives += collectives;
            all.hops += rounds * (ranks - 1);
            all.bytes_per_row += bytes * others;
        }
        all
    };
    let bytes_per_sample = 4.0 * spec.vocab_size as f64 * others;
    Exchanges { small_rows: 32, small: pass(true), large: pass(false), bytes_per_sample }
}
