//! Sizes prefill chunks so that the running answers keep their gap target.

use tandem_domain::{LatencyModel, Pass, PrefillRate, Work};

use crate::Scheduler;
use crate::sequence::Sequence;

/// Prompts are paced to take this part of the time that their TTFT targets leave. The rest is for later arrivals.
const TIME_USED: f64 = 0.7;
const BISECTIONS: usize = 8;

impl Scheduler {
    pub(crate) fn running(&self) -> impl Iterator<Item = &Sequence> {
        self.running.iter().map(|seq| &self.sequences[seq])
    }

    fn prompts(&self) -> impl Iterator<Item = &Sequence> {
        self.running().filter(|sequence| !sequence.is_decoding())
    }

    /// The running answers' pass, and the time that their tightest gap target leaves for the target model.
    pub(crate) fn decoding(&self) -> (Pass, Option<f64>) {
        let mut pass = Pass::default();
        let mut gap = f64::INFINITY;
        for answer in self.running().filter(|s| s.is_decoding() && !s.is_paused) {
            pass.add(answer.next_row(), 1, 1);
            gap = gap.min(answer.handling.targets.gap.unwrap_or(gap));
        }
        (pass, gap.is_finite().then(|| gap * (1.0 - self.spec_decoder.used_share())))
    }

    /// How many of `most` further rows keep the step within the answers' gap target, if they have one.
    /// A prompt that is not deferred always gets one, so that it ends.
    ///
    /// One long step spoils every running answer, and a slow prefill costs nothing until it is late. So a step
    /// allows for the worst overrun, and gives up that margin only as far as the prompts' deadlines need.
    pub(crate) fn rows_within_gap(&self, most: usize) -> Option<usize> {
        let (decoding, gap) = self.decoding();
        let gap = gap?;
        let estimator = self.spec_decoder.target();
        let latency = estimator.measured()?;
        let overrun = estimator.overrun();
        let limit_at = |overrun| latency.step_limit(gap, overrun, decoding);
        let fill = |limit| self.fill(latency, decoding, limit, most);
        let Some(first) = self.prompts().next() else {
            return Some(fill(limit_at(overrun.worst)).rows - decoding.rows);
        };
        let limit = match first.deadline {
            Some(_) => {
                let loosest = limit_at(overrun.usual);
                nearest_that(loosest.min(gap / overrun.worst), loosest, |limit| {
                    self.meets_deadlines(&PrefillRate::new(latency, decoding, Some(limit), most))
                })
            }
            None => limit_at(overrun.worst),
        };
        // Sizes that have not run are approached from below, and so become known. That goes by rows and not by
        // time, since with experts many sizes are predicted to take the same time.
        let with_rows = |rows: f64| self.fill(latency, decoding, limit, rows as usize);
        let fitting = fill(limit).rows - decoding.rows;
        let pass = with_rows(nearest_that(fitting as f64, 0.0, |rows| {
            let pass = with_rows(rows);
            let uncertainty = estimator.uncertainty(pass);
            uncertainty <= overrun.usual || latency.of(pass) * uncertainty <= gap
        }));
        let least = most.min(usize::from(!first.is_deferred));
        Some(least.max(pass.rows - decoding.rows))
    }

    /// Adds up to `most` rows to `pass`, as long as it takes `limit` seconds at most. The rows go to
    /// the prompts in their order, and any that are left to draft tokens.
    fn fill(&self, latency: &LatencyModel, mut pass: Pass, limit: f64, most: usize) -> Pass {
        let end = pass.rows + most;
        let chunks = self.prompts().map(|prompt| (prompt.next_row(), prompt.missing()));
        for (start, missing) in chunks.chain([(0, most)]) {
            let rows = latency.rows_within(limit, pass, start, missing.min(end - pass.rows));
            pass.add(start, rows, 1);
            if rows < missing {
                break;
            }
        }
        pass
    }

    /// Whether all prompts that are not deferred would be in good time at this `rate`.
    fn meets_deadlines(&self, rate: &PrefillRate) -> bool {
        let now = self.busy_seconds();
        let queue = self.prompts().chain(self.waiting.iter().map(|seq| &self.sequences[seq]));
        let mut ahead = Work::default();
        queue.filter(|sequence| !sequence.is_deferred).all(|sequence| {
            let work = sequence.prompt_work();
            ahead = ahead + work;
            let deadline = sequence.deadline.filter(|_| work.rows > 0.0);
            deadline.is_none_or(|deadline| rate.seconds(&ahead) <= TIME_USED * (deadline - now))
        })
    }
}

/// About the value nearest to `wanted` that `suffices`, on the way to `fallback`, which always does.
fn nearest_that(mut wanted: f64, mut fallback: f64, suffices: impl Fn(f64) -> bool) -> f64 {
    if wanted == fallback || suffices(wanted) {
        return wanted;
    }
    for _ in 0..BISECTIONS {
        let middle = (wanted + fallback) / 2.0;
        if suffices(middle) {
            fallback = middle;
        } else {
            wanted = middle;
        }
    }
    fallback
}
