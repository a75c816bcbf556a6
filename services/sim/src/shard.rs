//! What one rank holds of a model, and what it exchanges with the other ranks of its node.

use tandem_domain::{DEFAULT_STEP_TOKENS, ExpertLoad};

use crate::{Recurrent, Windows};

/// Matrices that rows are multiplied with.
#[derive(Clone, Copy, Debug, Default)]
pub struct Matrices {
    /// Their weights.
    pub values: f64,
    /// Their size in memory.
    pub bytes: f64,
}

/// The collectives of a forward pass, as one rank sees them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Exchange {
    /// How many there are.
    pub collectives: usize,
    /// Their steps around a ring of the ranks, in all.
    pub hops: usize,
    /// What the rank receives for each row.
    pub bytes_per_row: f64,
}

/// What the ranks of a node exchange. The default is nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Exchanges {
    /// The most rows of a small pass.
    pub small_rows: usize,
    /// In a small pass.
    pub small: Exchange,
    /// In any other pass.
    pub large: Exchange,
    /// What a rank receives for each row that samples.
    pub bytes_per_sample: f64,
}

/// The memory that a rank needs beside weights and KV.
#[derive(Clone, Copy, Debug, Default)]
pub struct Buffers {
    /// For the driver and the communicator, which a draft shares with its target, and the least recurrent state.
    pub process_bytes: f64,
    /// For each token of `--max-step-tokens`.
    pub step_token_bytes: f64,
}

/// One rank's part of a model.
#[derive(Clone, Debug)]
pub struct Shard {
    /// For people.
    pub model: String,
    /// The ranks of its node.
    pub ranks: usize,
    /// The most tokens in a request.
    pub context: usize,
    /// Decoder layers.
    pub layers: usize,
    /// The size of all the rank's weights.
    pub weight_bytes: f64,
    /// Beside them.
    pub buffers: Buffers,
    /// What every row uses.
    pub dense: Matrices,
    /// The routed experts that one row uses.
    pub routed: Matrices,
    /// The output layer, which only rows that sample use.
    pub output: Matrices,
    /// Set for a mixture of experts.
    pub experts: Option<ExpertLoad>,
    /// How many times the bfloat16 rate its GEMMs run at. Tandem's dequantize, and so have 1.
    pub gemm_speedup: f64,
    /// The values of the rank's query heads in one layer, as a mean over all layers.
    pub query_size: f64,
    /// The KV of a token in the whole model.
    pub kv_bytes_per_token: u64,
    /// The part of that KV that the rank holds.
    pub kv_share: f64,
    /// Set if some layers keep only a window.
    pub windows: Option<Windows>,
    /// Set for a hybrid, in the whole model and with no time yet. Ranks have equal parts.
    pub recurrent: Option<Recurrent>,
    /// With the other ranks.
    pub exchanges: Exchanges,
}

impl Shard {
    /// The bytes of its weights, and of its buffers for steps of the default size.
    pub fn model_bytes(&self) -> f64 {
        self.weight_bytes + DEFAULT_STEP_TOKENS as f64 * self.buffers.step_token_bytes
    }

    /// A whole dense model in bfloat16 with round proportions, for tests and benchmarks of the
    /// scheduler. It is 128 times as wide as it is deep, and has eight KV heads of 128 values.
    pub fn dense(parameters: f64) -> Self {
        let layers = (parameters / (12.0 * 128.0 * 128.0)).cbrt().round().max(1.0);
        Self {
            model: format!("a model of {} billion parameters", parameters / 1e9),
            ranks: 1,
            context: 1 << 17,
            layers: layers as usize,
            weight_bytes: 2.0 * parameters,
            buffers: Buffers::default(),
            dense: Matrices { values: parameters, bytes: 2.0 * parameters },
            routed: Matrices::default(),
            output: Matrices::default(),
            experts: None,
            gemm_speedup: 1.0,
            query_size: 128.0 * layers,
            kv_bytes_per_token: layers as u64 * 4096,
            kv_share: 1.0,
            windows: None,
            recurrent: None,
            exchanges: Exchanges::default(),
        }
    }
}
