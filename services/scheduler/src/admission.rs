//! Which requests a node takes. The admission controller answers at once, in the middle of a step too, from the
//! scheduler's last stats and what it has let in since.

use std::collections::{BTreeMap, VecDeque};

use tandem_domain::{Forecast, Handling, LatencyModel, Pass, USUAL_ANSWER, Work};

use crate::Scheduler;
use crate::sequence::{Sequence, Stage};

/// What a scheduler has to do.
#[derive(Clone, Debug, Default)]
pub struct SchedulerStats {
    /// With no work.
    forecast: Forecast,
    by_priority: BTreeMap<i32, Work>,
    /// The deferred prompts among those.
    deferred: BTreeMap<i32, Work>,
    /// The answers among those whose prompts wait on prefill nodes.
    parked: BTreeMap<i32, Parked>,
    /// The sequences that it has ever taken.
    taken: u64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Parked {
    answers: Work,
    /// The seconds that they have waited so far, in all.
    waited: f64,
}

fn work_of(sequence: &Sequence) -> Work {
    let prompt = sequence.prompt_work();
    if sequence.is_export() { prompt } else { prompt + Work::answer(sequence.tokens.len()) }
}

impl Scheduler {
    /// Takes time in proportion to the sequences.
    pub fn stats(&self) -> SchedulerStats {
        let mut by_priority = BTreeMap::<_, Work>::new();
        let mut deferred = BTreeMap::<_, Work>::new();
        let mut parked = BTreeMap::<_, Parked>::new();
        for sequence in self.sequences.values() {
            let sum = by_priority.entry(sequence.handling.priority).or_default();
            *sum = *sum + work_of(sequence);
            if sequence.is_deferred {
                let sum = deferred.entry(sequence.handling.priority).or_default();
                *sum = *sum + sequence.prompt_work();
            }
            if sequence.stage == Stage::Parked {
                let sum = parked.entry(sequence.handling.priority).or_default();
                sum.answers = sum.answers + Work::answer(sequence.tokens.len());
                sum.waited += self.busy_seconds() - sequence.arrival;
            }
        }
        let forecast = Forecast {
            latency: self.spec_decoder.target().measured().cloned(),
            precision: self.spec_decoder.target().precision(),
            overrun: self.spec_decoder.target().overrun().usual,
            step_tokens: self.config.max_step_tokens,
            free_tokens: self.cache.available().tokens(),
            work: Work::default(),
            deferred: Work::default(),
        };
        SchedulerStats { forecast, by_priority, deferred, parked, taken: self.totals.requests }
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
}

impl AdmissionController {
    /// For a scheduler whose queue may have `max_queue` requests.
    pub fn new(max_queue: usize, stats: SchedulerStats) -> Self {
        Self { max_queue, stats, recent: VecDeque::new() }
    }

    /// Takes later stats.
    pub fn update(&mut self, stats: SchedulerStats) {
        self.recent.drain(..(stats.taken - self.stats.taken) as usize);
        self.stats = stats;
    }

    /// With all that has been admitted.
    pub fn forecast(&self) -> Forecast {
        self.ahead_of(i32::MAX)
    }

    fn ahead_of(&self, priority: i32) -> Forecast {
        let counted = self.stats.by_priority.range(..=priority).map(|(_, work)| *work);
        let recent = self.recent.iter().filter(|(own, _)| *own <= priority).map(|(_, work)| *work);
        let work = counted.chain(recent).fold(Work::default(), |sum, work| sum + work);
        let deferred = self.stats.deferred.range(..=priority);
        let deferred = deferred.fold(Work::default(), |sum, (_, work)| sum + *work);
        Forecast { work, deferred, ..self.stats.forecast.clone() }
    }

    /// The longest step that one more answer would meet among the answers `ahead` of it.
    ///
    /// Those whose prompts wait on prefill nodes begin one by one, while others end. Where that wait is longer
    /// than an answer, only some of them decode at once.
    fn step_with(&self, work: &Work, ahead: &Work, priority: i32, latency: &LatencyModel) -> f64 {
        let parked = self.stats.parked.range(..=priority).map(|(_, parked)| parked);
        let waited: f64 = parked.clone().map(|parked| parked.waited).sum();
        let parked = parked.fold(Work::default(), |sum, parked| sum + parked.answers);
        let begun = *ahead - parked;
        let step = |of_begun: f64, of_parked: f64| {
            let rows =
                (work.answers + of_begun * begun.answers + of_parked * parked.answers) as usize;
            let keys =
                (work.context + of_begun * begun.context + of_parked * parked.context) as usize;
            latency.of(Pass { rows, samples: rows, keys, pairs: keys })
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
        self.recent.push_back((handling.priority, work));
        Ok(())
    }

    /// Whether [`Self::admit`] would take a request that no node has taken yet.
    pub fn check(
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
        let step = self.step_with(&work, &ahead.work, *priority, latency);
        if work.answers > 0.0 && pace.answers > 0.0 && !targets.allow_step(step) {
            let retry_after = USUAL_ANSWER as f64 * step / (pace.answers + 1.0);
            return Err(Busy { cause: "more answers would miss --gap-target", retry_after });
        }
        match targets.lateness(pace.wait(&work), pace.reading(&work)) {
            0.0 => Ok(()),
            retry_after => Err(Busy { cause: "the request would miss --ttft-target", retry_after }),
        }
    }
}
