//! The training loop, which goes by the run's clock.

use std::ops::{Add, Range};

use rayon::prelude::*;
use tandem_checkpoint::Checkpoint;

use crate::folder::Training;
use crate::matrix::Step;
use crate::parts::Parts;
use crate::student::{STEP_TOKENS, Student};
use crate::{Error, Folder, Recipe, Result, Sample, Set};

/// The rate rises over so many steps, while the moments fill.
const WARM_UP: f64 = 16.0;
/// A later draft is kept unless it is this far below the best, since the measure is noisy.
const NEARLY: f64 = 0.99;
/// Primes, by one of which an epoch strides through the samples.
const STRIDES: [u128; 4] = [2_654_435_761, 2_246_822_519, 3_266_489_917, 668_265_263];

/// The progress of training.
#[derive(Clone, Copy, Debug)]
pub struct Status {
    /// The share that is done.
    pub done: f64,
    /// Passes over the samples.
    pub epochs: f64,
    /// Cross-entropy for a token, lately.
    pub loss: f64,
    /// The latest on the held-out samples.
    pub held_out_loss: f64,
    /// The accept length on the held-out samples, with [`DEPTH`](crate::DEPTH) draft tokens in a step.
    pub accept_length: f64,
    /// If those have just been measured, whether the draft was then saved.
    pub is_saved: Option<bool>,
}

/// What training came to.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    /// The held-out accept length before.
    pub before: f64,
    /// That of the draft in the folder.
    pub after: f64,
    /// Passes over the samples.
    pub epochs: f64,
}

/// Sums over samples.
#[derive(Clone, Copy, Default)]
struct Tally {
    loss: f64,
    draft_tokens: f64,
    steps: f64,
}

impl Add for Tally {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let loss = self.loss + other.loss;
        let draft_tokens = self.draft_tokens + other.draft_tokens;
        Self { loss, draft_tokens, steps: self.steps + other.steps }
    }
}

struct Trainer<'a> {
    folder: &'a mut Folder,
    parts: Parts,
    student: Box<dyn Student>,
    training: Training,
    status: Status,
    /// When the latest check began and ended.
    checked: Range<f64>,
}

/// Trains `draft`, which is the one in `folder`, until the run's clock shows `until` or more would
/// not help. The folder always holds the best draft so far.
pub fn train(
    recipe: &Recipe,
    draft: &Checkpoint,
    folder: &mut Folder,
    until: f64,
    threads: usize,
    report: &mut (dyn FnMut(&Status) + Send),
) -> Result<Outcome> {
    rayon::ThreadPoolBuilder::new().num_threads(threads).build()?.install(|| {
        let (parts, student) = recipe.student(draft)?;
        let mut trainer = Trainer::new(folder, parts, student)?;
        trainer.run(recipe, until, report)?;
        let Trainer { training, status, .. } = trainer;
        Ok(Outcome { before: training.first, after: training.saved, epochs: status.epochs })
    })
}

fn attempt(student: &dyn Student, sample: &Sample, learns: bool) -> Result<Tally> {
    let attempt = student.attempt(sample, learns)?;
    if learns {
        attempt.objective.backward()?;
    }
    let draft_tokens = attempt.runs.len() as f64;
    let steps = attempt.steps() as f64;
    Ok(Tally { loss: attempt.loss.into(), draft_tokens, steps })
}

/// The loss and the accept length on the held-out samples.
fn examine(student: &dyn Student, folder: &Folder) -> Result<(f64, f64)> {
    let each = |number| attempt(student, &folder.sample(Set::HeldOut, number)?, false);
    let all = (0..folder.count(Set::HeldOut)).into_par_iter().map(each);
    let Tally { loss, draft_tokens, steps } = all.try_reduce(Tally::default, |a, b| Ok(a + b))?;
    Ok((loss / draft_tokens, draft_tokens / steps))
}

impl<'a> Trainer<'a> {
    fn new(folder: &'a mut Folder, parts: Parts, student: Box<dyn Student>) -> Result<Self> {
        let began = folder.seconds();
        let (loss, first) = examine(&*student, folder)?;
        let fresh = Training { began, seen: 0, first, best: first, saved: first };
        let training = folder.training().unwrap_or(fresh);
        let epochs = training.seen as f64 / folder.count(Set::Training) as f64;
        let held_out_loss = loss;
        let accept_length = first;
        let is_saved = Some(true);
        let status = Status { done: 0.0, epochs, loss, held_out_loss, accept_length, is_saved };
        let checked = began..folder.seconds();
        Ok(Self { folder, parts, student, training, status, checked })
    }

    fn run(&mut self, recipe: &Recipe, until: f64, report: &mut dyn FnMut(&Status)) -> Result<()> {
        let pace = recipe.pace();
        let began = self.training.began;
        let mut step_time = 0.0;
        report(&self.status);
        for number in 1.. {
            let now = self.folder.seconds();
            let check_time = self.checked.end - self.checked.start;
            let time = (until - began - check_time - step_time).max(f64::MIN_POSITIVE);
            self.status.done =
                ((now - began) / time).max(self.status.epochs / pace.epochs).min(1.0);
            if self.status.done == 1.0 {
                break;
            }
            let share = (f64::from(number) / WARM_UP).min(1.0) * (1.0 - self.status.done);
            let rate = pace.rate * share as f32;
            self.step(Step { number, rate, decay: rate * pace.decay })?;
            step_time = self.folder.seconds() - now;
            let pause = (time / 10.0).clamp(1.0, 120.0).max(12.0 * check_time);
            if self.folder.seconds() > self.checked.end + pause {
                self.check()?;
            }
            report(&self.status);
        }
        if self.status.is_saved.is_none() {
            self.check()?;
            report(&self.status);
        }
        Ok(())
    }

    /// The next samples, the longest first so that the threads end together.
    fn batch(&mut self) -> Result<Vec<Sample>> {
        let count = self.folder.count(Set::Training);
        let mut batch = Vec::<Sample>::new();
        let tokens =
            |batch: &[Sample]| batch.iter().map(|sample| sample.tokens.len()).sum::<usize>();
        while tokens(&batch) < STEP_TOKENS {
            let epoch = self.training.seen / count;
            let place = self.training.seen % count;
            let stride = STRIDES[epoch as usize % STRIDES.len()];
            let number = (u128::from(place + epoch) * stride % u128::from(count)) as u64;
            batch.push(self.folder.sample(Set::Training, number)?);
            self.training.seen += 1;
        }
        self.status.epochs = self.training.seen as f64 / count as f64;
        batch.sort_by_key(|sample| std::cmp::Reverse(sample.draft_tokens()));
        Ok(batch)
    }

    fn step(&mut self, step: Step) -> Result<()> {
        let batch = self.batch()?;
        let student = &*self.student;
        let attempts = batch.iter().par_bridge().map(|sample| attempt(student, sample, true));
        let Tally { loss, draft_tokens, .. } =
            attempts.try_reduce(Tally::default, |a, b| Ok(a + b))?;
        if !loss.is_finite() {
            return Err(Error::Diverged(self.folder.path().into()));
        }
        self.parts.matrices().into_iter().par_bridge().try_for_each(|matrix| matrix.learn(step))?;
        self.status.loss +=
            (loss / draft_tokens - self.status.loss) / f64::from(step.number.min(16));
        self.status.is_saved = None;
        Ok(())
    }

    /// Tries the draft on the held-out samples, and saves it unless it has become worse.
    fn check(&mut self) -> Result<()> {
        let Self { folder, training, status, .. } = self;
        let start = folder.seconds();
        (status.held_out_loss, status.accept_length) = examine(&*self.student, folder)?;
        let is_good = status.held_out_loss.is_finite()
            && status.accept_length >= (NEARLY * training.best).max(training.first);
        if is_good {
            folder.save(&self.parts.stored()?)?;
            training.saved = status.accept_length;
            training.best = training.best.max(status.accept_length);
        }
        status.is_saved = Some(is_good);
        folder.note_training(*training)?;
        self.checked = start..folder.seconds();
        Ok(())
    }
}
