//! The heads of a gated delta-rule layer, and the sizes of its state.

use std::ops::Range;

use serde::Serialize;
use tandem_domain::Blocks;

use crate::KvShape;

/// The most values in a key head or a value head of the delta rule.
pub const MAX_DELTA_DIM: usize = 256;

/// The most tokens that its convolution spans.
pub const MAX_CONV_SIZE: usize = 8;

/// The heads of a gated delta-rule layer.
///
/// A row of projections holds all queries, keys and values, which are the convolution's channels. Then come the
/// output gates `z`, and for each value head the logit `b` of its write strength, and then its time step `a`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, serde::Deserialize)]
pub struct DeltaHeads {
    /// Query and key heads.
    pub key: usize,
    /// Value heads, a multiple of `key`. Consecutive ones share a key head.
    pub value: usize,
    /// Values in a query or key head.
    pub key_dim: usize,
    /// Values in a value head.
    pub value_dim: usize,
    /// The tokens that the convolution spans, a row's own included. At least two.
    pub conv_size: usize,
}

impl DeltaHeads {
    /// Value heads for each key head.
    pub fn group(&self) -> usize {
        self.value / self.key
    }

    /// Values in all of a row's keys, or queries.
    pub fn key_width(&self) -> usize {
        self.key * self.key_dim
    }

    /// Values in all of a row's value heads, and in its output.
    pub fn value_width(&self) -> usize {
        self.value * self.value_dim
    }

    /// Channels of the convolution.
    pub fn channels(&self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    /// Values in a row of projections.
    pub fn projected_width(&self) -> usize {
        self.channels() + self.value_width() + 2 * self.value
    }

    /// Values in an entry of the replay log: a token's channels before the convolution, its normalised keys, its
    /// deltas and its decays.
    pub fn log_width(&self) -> usize {
        self.channels() + self.key_width() + self.value_width() + self.value
    }

    /// The fp32 values that a snapshot has for one key head: the matrices of its value heads, and its channels of
    /// the latest tokens.
    pub fn snapshot_head_values(&self) -> usize {
        self.group() * self.matrix_values() + (self.conv_size - 1) * self.head_channels()
    }

    /// The heads of a [pool of states](KvShape::of_states) whose bytes hold one key head's part of a snapshot.
    pub fn pool_heads_for_key_head(&self) -> usize {
        let pool_head_bytes = KvShape::state_page_bytes(KvShape::STATE_HEAD_VALUES);
        (self.snapshot_head_values() * size_of::<f32>()).div_ceil(pool_head_bytes)
    }

    /// Bytes of one layer's snapshot.
    pub fn snapshot_bytes(&self) -> usize {
        KvShape::state_page_bytes(self.pool_width())
    }

    /// The shape of a pool with so many `snapshots`, for [`states`](crate::Device::states). A page is one layer's snapshot, and
    /// each key head's bytes lie together, so that snapshots move between ranks as KV does.
    pub fn snapshot_pool(&self, layers: usize, snapshots: Blocks) -> KvShape {
        KvShape::of_states(layers, self.pool_width(), snapshots)
    }

    fn pool_width(&self) -> usize {
        self.key * self.pool_heads_for_key_head() * KvShape::STATE_HEAD_VALUES
    }
}

/// Where values lie in a row, in an entry of the log and in a snapshot. A `head` is a value head.
impl DeltaHeads {
    /// What a query of unit length is multiplied by.
    pub(crate) fn query_scale(&self) -> f32 {
        1.0 / (self.key_dim as f32).sqrt()
    }

    /// How many channels belong to one key head.
    pub(crate) fn head_channels(&self) -> usize {
        2 * self.key_dim + self.group() * self.value_dim
    }

    /// The channels of a key head's query, of its key, and of its value heads.
    #[inline(always)]
    pub(crate) fn channels_of(&self, key_head: usize) -> [Range<usize>; 3] {
        let query = key_head * self.key_dim;
        let key = self.key_width() + query;
        let values =
            self.value_at(key_head * self.group())..self.value_at((key_head + 1) * self.group());
        [query..query + self.key_dim, key..key + self.key_dim, values]
    }

    pub(crate) fn value_at(&self, head: usize) -> usize {
        2 * self.key_width() + head * self.value_dim
    }

    pub(crate) fn strength_at(&self, head: usize) -> usize {
        self.channels() + self.value_width() + head
    }

    pub(crate) fn time_step_at(&self, head: usize) -> usize {
        self.strength_at(self.value) + head
    }

    pub(crate) fn log_key_at(&self, key_head: usize) -> usize {
        self.channels() + key_head * self.key_dim
    }

    pub(crate) fn log_delta_at(&self, head: usize) -> usize {
        self.log_key_at(self.key) + head * self.value_dim
    }

    pub(crate) fn log_decay_at(&self, head: usize) -> usize {
        self.log_delta_at(self.value) + head
    }

    fn matrix_values(&self) -> usize {
        self.key_dim * self.value_dim
    }

    /// The fp32 values from one key head's part of a snapshot to the next.
    pub(crate) fn snapshot_head_pitch(&self) -> usize {
        let width = self.pool_heads_for_key_head() * KvShape::STATE_HEAD_VALUES;
        KvShape::state_page_bytes(width) / size_of::<f32>()
    }

    /// A head's matrix, whose order is the backend's own.
    pub(crate) fn snapshot_matrix(&self, head: usize) -> Range<usize> {
        let key_head_at = head / self.group() * self.snapshot_head_pitch();
        let at = key_head_at + head % self.group() * self.matrix_values();
        at..at + self.matrix_values()
    }

    /// A key head's channels of the token so many `back` from the snapshot's last.
    pub(crate) fn snapshot_window_at(&self, key_head: usize, back: usize) -> usize {
        let matrices = self.group() * self.matrix_values();
        key_head * self.snapshot_head_pitch() + matrices + back * self.head_channels()
    }

    /// What is left of a key head's part, and holds zeros.
    pub(crate) fn snapshot_padding(&self, key_head: usize) -> Range<usize> {
        let pitch = self.snapshot_head_pitch();
        key_head * pitch + self.snapshot_head_values()..(key_head + 1) * pitch
    }
}

impl std::fmt::Display for DeltaHeads {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { key, value, key_dim, value_dim, conv_size } = self;
        write!(
            f,
            "{key} key heads of {key_dim}, {value} value heads of {value_dim}, convolution of {conv_size}"
        )
    }
}
