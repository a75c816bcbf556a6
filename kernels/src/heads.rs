//! The attention heads of a layer, and how they weigh their keys.

/// The attention heads of a layer. A row of projections holds all queries, then keys, then values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Heads {
    /// Query heads, a multiple of `kv`.
    pub query: usize,
    /// Key and value heads.
    pub kv: usize,
    /// Values in one head: even, and at most [`crate::MAX_HEAD_DIM`].
    pub dim: usize,
}

impl std::fmt::Display for Heads {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} query and {} KV heads of {}", self.query, self.kv, self.dim)
    }
}

impl Heads {
    /// Values in a row of queries, keys and values.
    pub fn qkv_width(&self) -> usize {
        (self.query + 2 * self.kv) * self.dim
    }

    /// Where in such a row the key of `head` starts.
    pub fn key_at(&self, head: usize) -> usize {
        (self.query + head) * self.dim
    }

    /// Where in such a row the value of `head` starts.
    pub fn value_at(&self, head: usize) -> usize {
        (self.query + self.kv + head) * self.dim
    }

    /// What scores are multiplied by, unless a model says otherwise.
    pub fn scale(&self) -> f32 {
        1.0 / (self.dim as f32).sqrt()
    }
}

/// How a layer's attention turns scores into weights.
pub struct Softmax<'a, Rows> {
    /// What scores are multiplied by. It is positive.
    pub scale: f32,
    /// How many of the latest keys a query sees, if not all.
    pub window: Option<usize>,
    /// One row with an attention sink for each query head: a scaled score that has no value.
    pub sinks: Option<&'a Rows>,
    /// Whether the rows of [a block](crate::Span::is_block) see its later rows too.
    pub is_bidirectional: bool,
}

impl<Rows> Softmax<'_, Rows> {
    /// With the usual scale, over all earlier keys.
    pub fn plain(heads: Heads) -> Self {
        Self { scale: heads.scale(), window: None, sinks: None, is_bidirectional: false }
    }
}
