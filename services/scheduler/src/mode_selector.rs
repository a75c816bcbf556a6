//! Chooses a [`StepMode`] while drafts are on, by measuring each.
//!
//! Serial steps leave the device idle, placeholders give up the drafts, and micro-batches read the weights twice
//! for all answers. Which costs least depends on the model, the text and the host. So a *trial* runs a few steps
//! in each mode, and the fastest is kept until the next trial.

use std::time::Duration;

use crate::step_mode::StepMode;

/// The modes that draft come first, since they show whether the draft model pays and whether the host keeps up.
const MODES: [StepMode; 3] = [StepMode::Serial, StepMode::MicroBatches, StepMode::Placeholders];

/// A trial's steps in each mode: those that fill the pipeline, and then those that count.
const WARM_UP_STEPS: usize = 2;
const MEASURED_STEPS: usize = 6;

/// The steps between two trials grow from the first of these to the second, while the load is steady.
const FIRST_INTERVAL: usize = 64;
const LONGEST_INTERVAL: usize = 4096;
const INTERVAL_GROWTH: usize = 4;

/// The interval while a draft model that pays is paused. It falls behind, so a trial would say little about it.
const PAUSED_INTERVAL: usize = 65_536;

/// A step is *host-bound* if the device is busy for less than this part of its time.
const HOST_BOUND_BELOW: f64 = 2.0 / 3.0;
/// So many host-bound steps are no single stall. They also end a mode's part in a trial, since the device idles in it.
const HOST_BOUND_STEPS: usize = 3;

/// What the next step's mode depends on, apart from measurements.
#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    /// The host's work for a step, in any unit.
    pub load: usize,
    pub may_split: bool,
    pub may_skip_drafts: bool,
    /// Whether a draft model saves time on the device.
    pub proposer_pays: bool,
}

/// What one committed step did for the answers.
#[derive(Clone, Copy, Debug)]
pub struct StepYield {
    pub mode: StepMode,
    pub tokens: u64,
    /// Its time on the device, for target and draft.
    pub device_seconds: f64,
    /// The part of that which went to prompts, and which no mode saves.
    pub prompt_seconds: f64,
}

/// Sums over the measured steps, without the prompts' time.
#[derive(Clone, Copy, Debug, Default)]
struct Measurement {
    steps: usize,
    tokens: u64,
    seconds: f64,
    host_bound_steps: usize,
}

impl Measurement {
    fn is_complete(&self) -> bool {
        self.steps >= WARM_UP_STEPS + MEASURED_STEPS || self.is_host_bound()
    }

    fn tokens_per_second(&self) -> f64 {
        self.tokens as f64 / self.seconds.max(f64::MIN_POSITIVE)
    }

    fn is_host_bound(&self) -> bool {
        self.host_bound_steps >= HOST_BOUND_STEPS
    }
}

#[derive(Default)]
pub struct ModeSelector {
    /// The latest trial, in the order of [`MODES`], and the load at its start.
    trial: [Measurement; MODES.len()],
    load: usize,
    /// The steps since that trial began, and how many there are to be until the next.
    steps: usize,
    interval: usize,
    /// Whether that trial found placeholders faster than a draft model that pays.
    has_paused_proposer: bool,
    /// The mode that was selected since the last commit, if any was.
    selected: Option<StepMode>,
    /// The step that was committed last, until its time is known, and the time of the commit before.
    committed: Option<StepYield>,
    clock: Duration,
}

impl ModeSelector {
    /// The mode of the next step.
    pub fn select(&mut self, conditions: Conditions) -> StepMode {
        let Conditions { load, may_split, may_skip_drafts, proposer_pays } = conditions;
        self.start_trial_if_due(load);
        let [serial, micro_batches, _] = self.trial;
        let is_host_bound = serial.is_host_bound() && (micro_batches.is_host_bound() || !may_split);
        let is_allowed = |mode| match mode {
            StepMode::Serial => true,
            StepMode::MicroBatches => may_split,
            // A draft model falls behind in steps without drafts, and no trial is long enough for it to catch up.
            // So one that pays is given up only if the host cannot keep the device busy with it.
            StepMode::Placeholders => may_skip_drafts && (!proposer_pays || is_host_bound),
        };
        let allowed = || MODES.into_iter().zip(self.trial).filter(|(mode, _)| is_allowed(*mode));
        let unmeasured = allowed().find(|(_, measurement)| !measurement.is_complete());
        let fastest =
            allowed().max_by(|a, b| a.1.tokens_per_second().total_cmp(&b.1.tokens_per_second()));
        let mode = unmeasured.or(fastest).map_or(StepMode::Serial, |(mode, _)| mode);
        self.has_paused_proposer =
            proposer_pays && mode == StepMode::Placeholders && unmeasured.is_none();
        self.selected = Some(mode);
        mode
    }

    fn start_trial_if_due(&mut self, load: usize) {
        let has_load_changed = load >= 2 * self.load || 2 * load <= self.load;
        // The first trial at a load may have met a burst of arrivals, so a second one has to agree.
        let is_paused = self.has_paused_proposer && self.interval > FIRST_INTERVAL;
        if has_load_changed || (is_paused && self.steps >= PAUSED_INTERVAL) {
            self.interval = FIRST_INTERVAL;
        } else if !is_paused && self.steps >= self.interval {
            self.interval = LONGEST_INTERVAL.min(INTERVAL_GROWTH * self.interval);
        } else {
            return;
        }
        self.trial = Default::default();
        self.load = load;
        self.steps = 0;
    }

    pub fn observe_commit(&mut self, step: StepYield) {
        self.committed = Some(step);
    }

    /// Takes the time of the latest commit. A step that it did not select says nothing.
    pub fn observe_clock(&mut self, now: Duration) {
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.clock, now));
        let selected = self.selected.take();
        let Some(step) = self.committed.take().filter(|step| Some(step.mode) == selected) else {
            return;
        };
        self.steps += 1;
        let index = MODES.iter().position(|mode| *mode == step.mode).expect("all are listed");
        let measurement = &mut self.trial[index];
        if measurement.is_complete() {
            return;
        }
        measurement.steps += 1;
        if measurement.steps > WARM_UP_STEPS {
            measurement.tokens += step.tokens;
            let seconds = (elapsed.as_secs_f64() - step.prompt_seconds).max(0.0);
            let device_seconds = step.device_seconds - step.prompt_seconds;
            measurement.seconds += seconds;
            measurement.host_bound_steps +=
                usize::from(device_seconds < HOST_BOUND_BELOW * seconds);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ANY_MODE: Conditions =
        Conditions { load: 256, may_split: true, may_skip_drafts: true, proposer_pays: false };
    const STEP_SECONDS: f64 = 0.004;

    /// Runs 10,000 steps, and returns how many were in each mode. `steps` has each mode's tokens, and the seconds
    /// for which the device then idles.
    fn run(
        selector: &mut ModeSelector,
        conditions: Conditions,
        steps: [(u64, f64); 3],
    ) -> [usize; 3] {
        let mut counts = [0; 3];
        for _ in 0..10_000 {
            let mode = selector.select(conditions);
            let index = MODES.iter().position(|other| *other == mode).unwrap();
            counts[index] += 1;
            let (tokens, idle_seconds) = steps[index];
            // Serial steps happen to have long prompts, which must not count against them.
            let prompt_seconds = if mode == StepMode::Serial { 0.1 } else { 0.0 };
            let device_seconds = STEP_SECONDS + prompt_seconds;
            selector.observe_commit(StepYield { mode, tokens, device_seconds, prompt_seconds });
            let elapsed = Duration::from_secs_f64(device_seconds + idle_seconds);
            selector.observe_clock(selector.clock + elapsed);
        }
        counts
    }

    fn never_idle(tokens: [u64; 3]) -> [(u64, f64); 3] {
        tokens.map(|tokens| (tokens, 0.0))
    }

    #[test]
    fn the_fastest_mode_gets_nearly_all_steps_and_a_change_is_noticed() {
        let selector = &mut ModeSelector::default();
        assert!(run(selector, ANY_MODE, never_idle([300, 400, 256]))[1] > 9800);
        let counts = run(selector, ANY_MODE, never_idle([200, 150, 256]));
        assert!(counts[2] > 9900 - LONGEST_INTERVAL, "by the next trial");
        let counts = run(selector, Conditions { load: 64, ..ANY_MODE }, never_idle([150, 100, 64]));
        assert!(counts[0] > 9800, "at once, since the load fell");
    }

    #[test]
    fn a_host_that_limits_every_mode_does_not_end_the_trials() {
        let selector = &mut ModeSelector::default();
        let pays = Conditions { proposer_pays: true, ..ANY_MODE };
        assert!(run(selector, pays, [(450, 0.012), (360, 0.008), (256, 0.008)])[1] > 9800);
        let counts = run(selector, pays, [(450, 0.012), (360, 0.008), (256, 0.0)]);
        assert!(counts[2] > 9900 - LONGEST_INTERVAL);
    }

    #[test]
    fn a_mode_that_is_not_allowed_is_neither_tried_nor_kept() {
        let selector = &mut ModeSelector::default();
        let steps = never_idle([200, 400, 256]);
        run(selector, ANY_MODE, steps);
        let only_serial = Conditions { may_split: false, may_skip_drafts: false, ..ANY_MODE };
        assert_eq!(run(selector, only_serial, steps), [10_000, 0, 0]);
    }

    #[test]
    fn a_draft_model_that_pays_is_given_up_only_while_the_host_cannot_keep_up() {
        let selector = &mut ModeSelector::default();
        let pays = Conditions { proposer_pays: true, ..ANY_MODE };
        let catching_up = [(260, 0.003), (140, 0.0), (256, 0.0)];
        assert_eq!(run(selector, pays, catching_up)[2], 0);
        let with_grammars = Conditions { load: 1024, ..pays };
        let host_bound = [(450, 0.012), (360, 0.008), (256, 0.0)];
        let two_short_trials = 2 * (WARM_UP_STEPS + HOST_BOUND_STEPS);
        assert_eq!(run(selector, with_grammars, host_bound)[..2], [two_short_trials; 2]);
        assert_eq!(run(selector, pays, catching_up)[2], 0, "the load has fallen");

        run(selector, with_grammars, host_bound);
        let later = [(); 7].map(|()| run(selector, with_grammars, catching_up)[2]);
        assert_eq!((later[0], later[6]), (10_000, 0), "the host was slow only for a while");
    }
}
