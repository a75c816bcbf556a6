//! Prompts that can no longer meet their TTFT target go behind those that can.
//!
//! In the order of arrival, one such prompt would make all that follow it late too, or have them turned away.

use tandem_domain::PrefillRate;

use crate::Scheduler;

impl Scheduler {
    /// The seconds that steps have taken so far. A node with a prompt to compute is never idle, so
    /// deadlines are on this clock.
    pub(crate) fn busy_seconds(&self) -> f64 {
        (self.totals.times.target + self.totals.times.draft).as_secs_f64()
    }

    /// Defers each prompt that would be late even if it went first.
    pub(crate) fn defer_late_prompts(&mut self) {
        self.has_deferred = false;
        self.has_deadlines &= self.sequences.values().any(|sequence| sequence.deadline.is_some());
        let Some(rate) = self.has_deadlines.then(|| self.prefill_rate()).flatten() else { return };
        let now = self.busy_seconds();
        for sequence in self.sequences.values_mut() {
            let work = sequence.prompt_work();
            let is_late = |deadline| now + rate.seconds(&work) > deadline;
            sequence.is_deferred = work.waiting > 0.0 && sequence.deadline.is_some_and(is_late);
            self.has_deferred |= sequence.is_deferred;
        }
    }

    /// At the largest chunks that the running answers allow.
    pub(crate) fn prefill_rate(&self) -> Option<PrefillRate> {
        let estimator = self.spec_decoder.target();
        let latency = estimator.measured()?;
        let (decoding, gap) = self.decoding();
        let limit = gap.map(|gap| latency.step_limit(gap, estimator.overrun().usual, decoding));
        let spare = self.config.max_step_tokens.saturating_sub(decoding.rows);
        Some(PrefillRate::new(latency, decoding, limit, spare))
    }
}
