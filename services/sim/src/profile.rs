//! What steps cost on one device with one model. Users keep it as a file.

use serde::{Deserialize, Serialize};
use tandem_domain::{ExpertLoad, Pass};

/// A device with a model on it.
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
    /// The model whose tokens are served.
    pub target: Costs,
    /// The one that drafts them.
    pub draft: Option<Costs>,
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
        let is_usable = is_whole && is_time(&self.per_key) && is_time(&self.per_pair);
        is_usable
            .then_some(())
            .ok_or_else(|| format!("{} has a size or a cost out of range", self.model))
    }
}

impl Profile {
    /// Says what is wrong with a profile that someone has edited.
    pub fn check(&self) -> Result<(), String> {
        [&self.target].into_iter().chain(&self.draft).try_for_each(Costs::check)
    }

    /// Whether the device is one, as its description begins by saying.
    pub(crate) fn is_cpu(&self) -> bool {
        self.device.starts_with("cpu")
    }

    /// Bytes of KV for a token, on a node that drafts or on one that does not.
    pub(crate) fn kv_bytes_per_token(&self, drafts: bool) -> u64 {
        let draft = self.draft.as_ref().filter(|_| drafts);
        self.target.kv_bytes_per_token + draft.map_or(0, |draft| draft.kv_bytes_per_token)
    }
}
