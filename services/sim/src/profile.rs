//! What steps cost on one node with one model. Users keep it as a file.

use serde::{Deserialize, Serialize};
use tandem_domain::{BLOCK_TOKENS, DEFAULT_STEP_TOKENS, ExpertLoad, Pass};

/// A node's devices with a model on them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    /// For people.
    pub device: String,
    /// Whether the costs were timed, or follow from stated figures.
    pub is_measured: bool,
    /// The most tokens in a request.
    pub context: usize,
    /// Bytes for KV on each node with the target alone, and with the draft beside it.
    pub kv_memory: [u64; 2],
    /// What buffers take from those for each token by which steps pass the default size. Only stated profiles know.
    #[serde(skip)]
    pub kv_per_step_token: [u64; 2],
    /// How many devices the node has.
    #[serde(default, skip_serializing_if = "Ranks::is_one")]
    pub ranks: Ranks,
    /// The model whose tokens are served.
    pub target: Costs,
    /// The one that drafts them.
    pub draft: Option<Costs>,
}

/// The ranks of a node, which have a device and a link each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ranks {
    /// As `--tensor-parallel`.
    pub count: usize,
    /// The ranks that hold each KV head, which are several if there are more ranks than heads.
    pub kv_copies: usize,
}

impl Ranks {
    /// A node on one device.
    pub const ONE: Self = Self { count: 1, kv_copies: 1 };

    fn is_one(&self) -> bool {
        *self == Self::ONE
    }
}

impl Default for Ranks {
    fn default() -> Self {
        Self::ONE
    }
}

/// A profile for each role, of one model. A single profile converts to the same for both.
#[derive(Clone, Copy, Debug)]
pub struct Profiles<'a> {
    /// Of the prefill nodes.
    pub prefill: &'a Profile,
    /// Of the decode nodes.
    pub decode: &'a Profile,
}

impl<'a> From<&'a Profile> for Profiles<'a> {
    fn from(profile: &'a Profile) -> Self {
        Self { prefill: profile, decode: profile }
    }
}

/// The layers that attend to a sliding window, and free the KV behind it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Windows {
    /// How many they are. At least one other layer keeps all its KV.
    pub layers: usize,
    /// The keys that a row sees in them, its own included.
    pub tokens: usize,
}

/// The layers that keep a recurrent state, and no KV.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recurrent {
    /// One snapshot of them all.
    pub snapshot_bytes: u64,
    /// For so many blocks of KV, a node runs one more sequence.
    pub blocks_for_each_log: usize,
    /// The memory that this takes, for each token of KV.
    pub bytes_per_token: u64,
    /// The seconds that each sequence adds to a pass.
    pub per_sequence: f64,
}

/// The costs of one model, in seconds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Costs {
    /// For people.
    pub model: String,
    /// KV leaves a layer at a time.
    pub layers: usize,
    /// In all layers.
    pub kv_bytes_per_token: u64,
    /// A pass of so many rows that draws one token, at no context. Between two entries, and past
    /// the last, costs are linear.
    pub passes: Vec<(usize, f64)>,
    /// What drawing so many tokens adds to that.
    pub draws: Vec<(usize, f64)>,
    /// What each token of a sequence's context adds.
    pub per_key: f64,
    /// What each of its rows then adds for each token that it attends to.
    pub per_pair: f64,
    /// Set for a mixture of experts. `passes` has their cost, and this is what a scheduler starts from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub experts: Option<ExpertLoad>,
    /// If set, `per_key` and `per_pair` apply to these layers only within their window.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub windows: Option<Windows>,
    /// Set for a hybrid. `kv_bytes_per_token` then counts its attention alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recurrent: Option<Recurrent>,
}

fn interpolate(table: &[(usize, f64)], count: usize) -> f64 {
    let after = table.partition_point(|(known, _)| *known < count).clamp(1, table.len() - 1);
    let [(x0, y0), (x1, y1)] = [table[after - 1], table[after]];
    let slope = (y1 - y0) / (x1 - x0) as f64;
    // Noise must not make a large step cheaper than the largest that was timed.
    if count > x1 {
        y1 + slope.max(0.0) * (count - x1) as f64
    } else {
        y0 + slope * count.saturating_sub(x0) as f64
    }
}

impl Costs {
    pub(crate) fn of(&self, Pass { rows, samples, keys, pairs }: Pass) -> f64 {
        if rows == 0 {
            return 0.0;
        }
        let attention = keys as f64 * self.per_key + pairs as f64 * self.per_pair;
        interpolate(&self.passes, rows) + interpolate(&self.draws, samples) + attention
    }

    /// A decode step of 32 sequences with 4,096 tokens each, by which to compare nodes.
    pub fn loaded_step(&self) -> f64 {
        let mut pass = Pass::default();
        (0..32).for_each(|_| pass.add(4096, 1, 1));
        self.of(pass) + 32.0 * self.per_sequence()
    }

    /// What each sequence adds to a pass, whatever its rows.
    pub(crate) fn per_sequence(&self) -> f64 {
        self.recurrent.map_or(0.0, |recurrent| recurrent.per_sequence)
    }

    /// What windows take off the attention of one sequence's `rows` rows from position `start`.
    pub(crate) fn saved_by_windows(&self, start: usize, rows: usize) -> f64 {
        let Some(Windows { layers, tokens }) = self.windows.filter(|_| rows > 0) else {
            return 0.0;
        };
        // The row at a position has `position + 1 - tokens` keys before its window.
        let unseen_before = |end: usize| {
            let last = end.saturating_sub(tokens);
            last * (last + 1) / 2
        };
        let keys = (start + 1).saturating_sub(tokens);
        let pairs = unseen_before(start + rows) - unseen_before(start);
        let in_all_layers = keys as f64 * self.per_key + pairs as f64 * self.per_pair;
        in_all_layers * layers as f64 / self.layers as f64
    }

    /// A token's bytes in the layers that keep all their KV, and then in any that keep a window. A snapshot
    /// counts as the bytes of the block before it.
    fn kv_bytes_by_group(&self) -> impl Iterator<Item = u64> {
        let bytes = self.kv_bytes_per_token;
        let windowed = self.windows.map(|all| bytes * all.layers as u64 / self.layers as u64);
        let recurrent = self.recurrent.map(|all| all.snapshot_bytes / BLOCK_TOKENS as u64);
        [bytes - windowed.unwrap_or(0)].into_iter().chain(windowed).chain(recurrent)
    }

    fn check(&self) -> Result<(), String> {
        let is_time = |seconds: &f64| (0.0..1e6).contains(seconds);
        for (name, table) in [("passes", &self.passes), ("draws", &self.draws)] {
            let rises = table.is_sorted_by(|a, b| a.0 < b.0);
            if table.len() < 2 || !rises || !table.iter().all(|(_, seconds)| is_time(seconds)) {
                return Err(format!(
                    "{name} needs two or more rising counts, each with its seconds"
                ));
            }
        }
        let is_whole = self.layers > 0 && (1..1 << 40).contains(&self.kv_bytes_per_token);
        let is_load = |ExpertLoad { experts, active, share }| {
            (1..=experts).contains(&active) && (0.0..=1.0).contains(&share)
        };
        if !self.experts.is_none_or(is_load) {
            return Err(format!(
                "{} needs active experts among its experts, and a share from 0 to 1",
                self.model
            ));
        }
        let is_window = |Windows { layers, tokens }| {
            (1..self.layers.min(1 << 20)).contains(&layers) && (1..1 << 30).contains(&tokens)
        };
        if !self.windows.is_none_or(is_window) {
            return Err(format!(
                "{} needs windows of some tokens in some of its layers",
                self.model
            ));
        }
        let is_recurrent = |all: Recurrent| {
            let is_sized = all.snapshot_bytes.max(all.bytes_per_token) < 1 << 40;
            is_sized
                && all.blocks_for_each_log > 0
                && is_time(&all.per_sequence)
                && self.windows.is_none()
        };
        let is_usable = is_whole
            && self.recurrent.is_none_or(is_recurrent)
            && is_time(&self.per_key)
            && is_time(&self.per_pair);
        is_usable
            .then_some(())
            .ok_or_else(|| format!("{} has a size or a cost out of range", self.model))
    }
}

impl Profile {
    /// Says what is wrong with a profile that someone has edited.
    pub fn check(&self) -> Result<(), String> {
        let Ranks { count, kv_copies } = self.ranks;
        if !(1..=count).contains(&kv_copies) || count > 1 << 10 {
            return Err("ranks needs a count from 1 to 1024, and kv_copies from 1 to that".into());
        }
        [&self.target].into_iter().chain(&self.draft).try_for_each(Costs::check)
    }

    /// Whether the device is a CPU, as its description begins by saying.
    pub fn is_cpu(&self) -> bool {
        self.device.starts_with("cpu")
    }

    /// The tokens that the memory holds in every layer, on a node that drafts or on one that does not.
    pub fn pool_tokens(&self, drafts: bool, step_tokens: usize) -> usize {
        let more_tokens = step_tokens.saturating_sub(DEFAULT_STEP_TOKENS) as u64;
        let buffers = more_tokens * self.kv_per_step_token[usize::from(drafts)];
        let bytes = self.kv_memory[usize::from(drafts)].saturating_sub(buffers);
        let recurrent = self.target.recurrent.map_or(0, |all| all.bytes_per_token);
        (bytes / (self.kv_bytes_per_token(drafts) + recurrent).max(1)) as usize
    }

    /// A token's bytes in each cache group of a node that drafts.
    pub(crate) fn kv_bytes_by_group(&self) -> impl Iterator<Item = u64> {
        let draft = self.draft.as_ref().map(|draft| draft.kv_bytes_per_token);
        self.target.kv_bytes_by_group().chain(draft)
    }

    /// Bytes of KV for a token, on a node that drafts or on one that does not.
    pub(crate) fn kv_bytes_per_token(&self, drafts: bool) -> u64 {
        let draft = self.draft.as_ref().filter(|_| drafts);
        self.target.kv_bytes_per_token + draft.map_or(0, |draft| draft.kv_bytes_per_token)
    }
}
