//! How fast chunked prefill goes beside a node's running answers.

use crate::{LatencyModel, Pass, Work};

/// The time that passes while prompts are computed in chunks. Every chunk's step also decodes the answers, and
/// reads the KV of the prompt so far, so a prompt slows down as it grows.
#[derive(Clone, Copy, Debug, Default)]
pub struct PrefillRate {
    /// A step with the answers alone, and what a chunk may add to it.
    plain_step: f64,
    slack: f64,
    /// Rows cost so much each, less the arithmetic that hides behind reading the weights.
    per_row: f64,
    hidden: f64,
    per_key: f64,
    per_pair: f64,
    most_rows: f64,
}

impl PrefillRate {
    /// For chunks of up to `most_rows` that join the pass `decoding`, in steps of up to `limit` seconds.
    pub fn new(
        latency: &LatencyModel,
        decoding: Pass,
        limit: Option<f64>,
        most_rows: usize,
    ) -> Self {
        let most_rows = most_rows.max(1);
        let within = |limit| latency.rows_within(limit, decoding, 0, most_rows).max(1);
        let rows = limit.map_or(most_rows, within);
        let plain_step = latency.of(decoding);
        let mixed_step = latency.of(Pass { rows: decoding.rows + rows, ..decoding });
        let chunk_cost = (mixed_step - plain_step).max(0.0);
        let alone = latency.of(Pass { rows: most_rows, ..Pass::default() });
        let per_row = (chunk_cost / rows as f64).max(alone / most_rows as f64);
        let [per_key, per_pair] = latency.attention();
        Self {
            plain_step,
            slack: limit.map_or(f64::INFINITY, |limit| limit - plain_step),
            per_row,
            hidden: per_row * rows as f64 - chunk_cost,
            per_key,
            per_pair,
            most_rows: most_rows as f64,
        }
    }

    /// The seconds until the prompts in `work` have been computed.
    #[inline]
    pub fn seconds(&self, work: &Work) -> f64 {
        let position = work.pairs / work.rows.max(1.0);
        let keys = position * self.per_key;
        let attention = position * self.per_pair;
        let slack = self.slack - keys;
        let chunk = ((slack + self.hidden) / (self.per_row + attention)).min(slack / attention);
        let chunk = chunk.min(self.most_rows).max(1.0);
        let rows = (chunk * self.per_row - self.hidden).max(0.0);
        let step = self.plain_step + keys + rows + chunk * attention;
        work.rows * step / chunk
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_prompt_takes_about_as_long_as_its_chunks_do_one_by_one() {
        let latency = LatencyModel::prior(0.01);
        let mut decoding = Pass::default();
        decoding.add(500, 1, 1);
        for (limit, len) in [(0.02, 10_000), (0.05, 30_000)] {
            let mut seconds = 0.0;
            let mut computed = 0;
            while computed < len {
                let rows = latency.rows_within(limit, decoding, computed, len - computed).max(1);
                let mut pass = decoding;
                pass.add(computed, rows, 1);
                seconds += latency.of(pass);
                computed += rows;
            }
            let rate = PrefillRate::new(&latency, decoding, Some(limit), 2048);
            let ratio = rate.seconds(&Work::prompt(len, 0)) / seconds;
            assert!((0.85..1.1).contains(&ratio), "{limit}: {ratio}");
        }
    }
}
