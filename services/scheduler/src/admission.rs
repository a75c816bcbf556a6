//! Which requests a node takes. The admission controller answers at once, in the middle of a step too, from the
//! scheduler's last stats and what it has let in since.

use std::collections::{BTreeMap, VecDeque};

use tandem_domain::{Demand, Forecast, Handling, LatencyModel, Pass, USUAL_ANSWER, Work};

use crate::Scheduler;
use crate::sequence::{Sequence, Stage};

/// What a scheduler has to do.
#[derive(Clone, Debug, Default)]
pub struct SchedulerStats {
    /// With no work.
    forecast: Forecast,
    by_priority: BTreeMap<i32, PriorityStats>,
    /// The sequences that it has ever taken.
    taken: u64,
}

/// The sequences of one priority.
#[derive(Clone, Copy, Debug, Default)]
struct PriorityStats {
    work: Work,
    /// The deferred prompts in that.
    deferred: Work,
    /// The answers in it whose prompts wait on prefill nodes.
    parked: Work,
    /// The seconds that those have waited so far, in all.
    waited: f64,
}

impl PriorityStats {
    /// `now` is in busy seconds.
    fn count(&mut self, sequence: &Sequence, now: f64) {
        let prompt = sequence.prompt_work();
        self.work = self.work + prompt;
        if sequence.is_deferred {
            self.deferred = self.deferred + prompt;
        }
        if sequence.is_export() {
            return;
        }
        let answer = Work::answer(sequence.tokens.len());
        self.work = self.work + answer;
        if sequence.stage == Stage::Parked {
            self.parked = self.parked + answer;
            self.waited += now - sequence.arrival;
        }
    }
}

impl Scheduler {
    /// Takes time in proportion to the sequences.
    pub fn stats(&self) -> SchedulerStats {
        let now = self.busy_seconds();
        let mut by_priority = BTreeMap::<_, PriorityStats>::new();
        for sequence in self.sequences.values() {
            by_priority.entry(sequence.handling.priority).or_default().count(sequence, now);
        }
        let forecast = Forecast {
            latency: self.spec_decoder.target().measured().cloned(),
            precision: self.spec_decoder.target().precision(),
            overrun: self.spec_decoder.target().overrun().usual,
            step_tokens: self.config.max_step_tokens,
            free_tokens: self.cache.available().tokens(),
            most_answers: self.cache.most_sequences(),
            load_seconds: self.load_seconds(),
            work: Work::default(),
            deferred: Work::default(),
            demand: Demand { generated_tokens: self.totals.generated_tokens, ..Demand::default() },
        };
        SchedulerStats { forecast, by_priority, taken: self.totals.requests }
    }
}

/// Why a request is turned away.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("{cause}")]
pub struct Busy {
    cause: &'static str,
    /// Seconds until there may be room.
    pub retry_after: f64,
}

/// Each request that it admits has to reach the scheduler, in the same order.
pub struct AdmissionController {
    max_queue: usize,
    stats: SchedulerStats,
    /// The priority and the work of those that the stats lack.
    recent: VecDeque<(i32, Work)>,
    /// Without the generated tokens, which the stats have.
    demand: Demand,
}

impl AdmissionController {
    /// For a scheduler whose queue may have `max_queue` requests.
    pub fn new(max_queue: usize, stats: SchedulerStats) -> Self {
        Self { max_queue, stats, recent: VecDeque::new(), demand: Demand::default() }
    }

    /// Takes later stats.
    pub fn update(&mut self, stats: SchedulerStats) {
        self.recent.drain(..(stats.taken - self.stats.taken) as usize);
        self.stats = stats;
    }

    /// With all that has been admitted.
    pub fn forecast(&self) -> Forecast {
        let generated_tokens = self.stats.forecast.demand.generated_tokens;
        Forecast { demand: Demand { generated_tokens, ..self.demand }, ..self.ahead_of(i32::MAX) }
    }

    /// The stats of this `priority` and the more urgent ones, without the recent requests.
    fn counted(&self, priority: i32) -> PriorityStats {
        let counted = self.stats.by_priority.range(..=priority).map(|(_, stats)| stats);
        counted.fold(PriorityStats::default(), |sum, stats| PriorityStats {
            work: sum.work + stats.work,
            deferred: sum.deferred + stats.deferred,
            parked: sum.parked + stats.parked,
            waited: sum.waited + stats.waited,
        })
    }

    fn ahead_of(&self, priority: i32) -> Forecast {
        let PriorityStats { work, deferred, .. } = self.counted(priority);
        let recent = self.recent.iter().filter(|(own, _)| *own <= priority);
        let work = recent.fold(work, |sum, (_, work)| sum + *work);
        Forecast { work, deferred, ..self.stats.forecast.clone() }
    }

    /// The longest step that one more answer would meet among the answers `ahead` of it.
    ///
    /// Those whose prompts wait on prefill nodes begin one by one, while others end. Where that wait is longer
    /// than an answer, only some of them decode at once.
    fn step_with(&self, work: &Work, ahead: &Work, priority: i32, latency: &LatencyModel) -> f64 {
        let PriorityStats { parked, waited, .. } = self.counted(priority);
        let begun = *ahead - parked;
        let step = |of_begun: f64, of_parked: f64| {
            let answers = work.answers + of_begun * begun.answers + of_parked * parked.answers;
            let context = work.context + of_begun * begun.context + of_parked * parked.context;
            latency.of(Pass::decoding(answers, context))
        };
        let now = step(1.0, 0.0);
        // On average, they are halfway through their wait.
        let wait = 2.0 * waited / parked.answers.max(1.0);
        let answers_in_wait = wait / (USUAL_ANSWER as f64 * now);
        now.max(step((1.0 - answers_in_wait).max(0.0), answers_in_wait.recip().min(1.0)))
    }

    /// A node with nothing to do takes any request, and work that is less urgent does not count.
    pub fn admit(&mut self, work: Work, handling: &Handling) -> Result<(), Busy> {
        if !handling.is_admitted {
            self.check(work, handling)?;
        }
        self.demand.note_admitted(work);
        self.recent.push_back((handling.priority, work));
        Ok(())
    }

    /// Whether [`Self::admit`] would take a request that no node has taken yet. A refusal counts as demand.
    pub fn check(&mut self, work: Work, handling: &Handling) -> Result<(), Busy> {
        self.check_limits(work, handling).inspect_err(|_| self.demand.note_refused(work))
    }

    fn check_limits(
        &self,
        work: Work,
        Handling { priority, targets, .. }: &Handling,
    ) -> Result<(), Busy> {
        let ahead = self.ahead_of(*priority);
        let pace = ahead.latency.as_ref().map(|latency| ahead.pace(latency, *targets));
        let most = self.max_queue as f64;
        // Urgent requests have a second queue's worth, so that the others cannot shut them out.
        if ahead.work.waiting >= most || self.forecast().work.waiting >= 2.0 * most {
            let retry_after = pace.map_or(1.0, |pace| pace.wait(&work) / 4.0);
            return Err(Busy { cause: "its queue is full", retry_after });
        }
        let Some((pace, latency)) = pace.zip(ahead.latency.as_ref()) else { return Ok(()) };
        if work.answers > 0.0 && pace.answers > 0.0 {
            let step = self.step_with(&work, &ahead.work, *priority, latency);
            if !targets.allow_step(step) {
                let retry_after = USUAL_ANSWER as f64 * step / (pace.answers + 1.0);
                return Err(Busy { cause: "more answers would miss --gap-target", retry_after });
            }
        }
        match targets.lateness(pace.wait(&work), pace.reading(&work)) {
            0.0 => Ok(()),
            retry_after => Err(Busy { cause: "the request would miss --ttft-target", retry_after }),
        }
    }
}
