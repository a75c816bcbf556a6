//! Sends a workload to a server once.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::Result;
use crate::client::{Api, Ask, Client, Prompt};
use crate::figures::{Figures, Times};
use crate::record::{Failure, Record, Targets};
use crate::reuse::{Repeated, SeenPrompts};
use crate::workload::{Input, Session, Turn, Workload, content};

/// How often the client looks at its own punctuality, and tells of its progress.
const TICK: Duration = Duration::from_millis(20);

/// Seconds for which a failure keeps its place, so that a fixed concurrency does not spin on a
/// server that is down.
const FAILURE_PAUSE: f64 = 0.1;

/// One pass over a workload.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    /// Sessions offered a second, unless they waited for each other.
    pub rate: Option<f64>,
    /// Whether it was stopped early.
    pub was_interrupted: bool,
    /// The part of the run for which the client was behind with its own timers.
    pub client_behind: f64,
    /// What the requests add up to.
    pub figures: Figures,
    /// In the order in which they were due.
    pub requests: Vec<Record>,
}

/// How far a run has come.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Progress {
    pub rate: Option<f64>,
    pub seconds: f64,
    pub sent: usize,
    pub ended: usize,
    pub failed: usize,
    pub good: usize,
    pub tokens: u64,
}

/// What all runs of one test have in common.
pub struct Test<'a> {
    /// The server.
    pub client: Arc<Client>,
    /// What it is sent.
    pub workload: &'a Workload,
    /// What it should meet.
    pub targets: Targets,
    /// Seconds from being due after which a request has failed.
    pub timeout: f64,
    /// Ends the test. Requests that are running then fail.
    pub stop: CancellationToken,
    /// Called many times a second.
    pub progress: &'a (dyn Fn(Progress) + Sync),
}

#[derive(Default)]
struct Tally {
    records: Vec<Record>,
    gaps: Times,
    progress: Progress,
}

/// What a run's tasks share.
struct Shared {
    client: Arc<Client>,
    start: Instant,
    targets: Targets,
    timeout: f64,
    seed: u64,
    /// Is part of each cache salt, so that no run is served from another's prompts and answers.
    nonce: u64,
    stop: CancellationToken,
    tally: Mutex<Tally>,
    seen: Mutex<SeenPrompts>,
}

impl Test<'_> {
    /// Runs the workload at `rate`. See [`Workload::sessions`]. If its file can no longer be read,
    /// the run ends early, and comes with the cause.
    pub async fn run(&self, rate: Option<f64>, round: u64) -> (Run, Result<()>) {
        let Self { targets, timeout, workload, .. } = *self;
        let seed = workload.options.seed;
        let client = Arc::clone(&self.client);
        let stop = self.stop.clone();
        let tally = Mutex::default();
        let shared = Arc::new(Shared {
            client,
            start: Instant::now(),
            targets,
            timeout,
            seed,
            nonce: fastrand::u64(..),
            stop,
            tally,
            seen: Mutex::default(),
        });
        let mut behind = Duration::ZERO;
        let watch = async {
            loop {
                let next = Instant::now() + TICK;
                sleep_until(next).await;
                // Timers are a millisecond or two coarse.
                behind += next.elapsed().saturating_sub(TICK / 4);
                let so_far = shared.tally.lock().progress;
                (self.progress)(Progress { rate, seconds: shared.now(), ..so_far });
            }
        };
        let outcome = tokio::select! {
            outcome = self.dispatch(&shared, rate, round) => outcome,
            outcome = watch => outcome,
        };
        let Tally { mut records, gaps, .. } = std::mem::take(&mut *shared.tally.lock());
        records.sort_by(|a, b| a.due.total_cmp(&b.due).then(a.session.cmp(&b.session)));
        let run = Run {
            rate,
            was_interrupted: self.stop.is_cancelled() || outcome.is_err(),
            client_behind: behind.as_secs_f64() / shared.now().max(1.0),
            figures: Figures::of(&records, &gaps, &targets),
            requests: records,
        };
        (run, outcome)
    }

    /// Starts each session when it is due, however far behind the server is, and waits for them all.
    async fn dispatch(&self, shared: &Arc<Shared>, rate: Option<f64>, round: u64) -> Result<()> {
        let mut tasks = JoinSet::new();
        let most = self.workload.concurrency().unwrap_or(usize::MAX);
        for (number, session) in self.workload.sessions(rate, round).enumerate() {
            let session = match session {
                Ok(session) => session,
                Err(error) => {
                    tasks.join_all().await;
                    return Err(error);
                }
            };
            while tasks.try_join_next().is_some() {}
            if tasks.len() >= most {
                tasks.join_next().await;
            }
            let due = session.at.unwrap_or_else(|| shared.now());
            if self.workload.options.duration.is_some_and(|duration| due > duration)
                || !shared.wait_until(due).await
            {
                break;
            }
            tasks.spawn(Arc::clone(shared).converse(number, session, due));
        }
        tasks.join_all().await;
        Ok(())
    }
}

impl Shared {
    fn now(&self) -> f64 {
        self.start.elapsed().as_secs_f64()
    }

    fn moment(&self, seconds: f64) -> Instant {
        self.start + Duration::from_secs_f64(seconds.min(1e9))
    }

    /// Returns whether the test goes on.
    async fn wait_until(&self, due: f64) -> bool {
        if due > self.now() {
            self.stop.run_until_cancelled(sleep_until(self.moment(due))).await;
        } else {
            // A timer would round up to its next tick.
            tokio::task::consume_budget().await;
        }
        !self.stop.is_cancelled()
    }

    /// A conversation ends with its first failure, since its next prompt needs the answer.
    async fn converse(
        self: Arc<Self>,
        session: usize,
        Session { turns, lap, .. }: Session,
        mut due: f64,
    ) {
        let mut messages = Vec::<Value>::new();
        let count = turns.len();
        let cache_salt = format!("loadtest-{:x}-{lap}", self.nonce);
        let mut history = 0;
        for (number, turn) in turns.into_iter().enumerate() {
            let Turn { input, output, is_exact, fields, pause, drops_history } = turn;
            due += pause;
            if number > 0 && !self.wait_until(due).await {
                return;
            }
            let repeated = if number == 0 || drops_history {
                messages.clear();
                self.seen.lock().add(lap, &input.segments())
            } else {
                Repeated::History(history)
            };
            let is_chat = match (self.client.options.api, &input) {
                (Api::Auto, Input::Made(_)) => count > 1,
                (Api::Auto, Input::Text(_)) | (Api::Completions, _) => false,
                (Api::Auto | Api::Chat, _) => true,
            };
            match input {
                Input::Messages(new) => messages.extend(new),
                other => messages.push(json!({"role": "user", "content": other.text()})),
            }
            let text = if is_chat { String::new() } else { messages.iter().map(content).collect() };
            let ask = Ask {
                prompt: if is_chat { Prompt::Messages(&messages) } else { Prompt::Text(&text) },
                max_tokens: output,
                is_exact: is_exact || self.client.options.ignore_eos,
                // Some servers take no seed past 31 bits.
                seed: self.seed.wrapping_add(session as u64) % (1 << 31),
                cache_salt: &cache_salt,
                fields: &fields,
            };
            let mut answer = (number + 1 < count).then(String::new);
            let record = Record { session, turn: number, due, ..Record::default() };
            let mut record = self.request(ask, record, &mut answer).await;
            record.reusable_tokens =
                record.prompt_tokens.map(|tokens| repeated.reusable_tokens(tokens));
            history = record.prompt_tokens.unwrap_or(0) + record.output_tokens;
            let end = record.end;
            let has_failed = record.failure.is_some();
            self.note(record, count);
            if has_failed {
                self.wait_until(due + FAILURE_PAUSE).await;
            }
            let Some(answer) = answer.filter(|_| !has_failed) else { return };
            messages.push(json!({"role": "assistant", "content": answer}));
            due = end;
        }
    }

    /// Sends one request, and adds its text to `answer`, if that is wanted.
    async fn request(
        &self,
        ask: Ask<'_>,
        mut record: Record,
        answer: &mut Option<String>,
    ) -> Record {
        record.sent = self.now();
        record.wanted_tokens = ask.is_exact.then_some(ask.max_tokens.into());
        self.tally.lock().progress.sent += 1;
        let deadline = self.moment(record.due + self.timeout);
        let mut on_chunk = |tokens, text: &str| {
            answer.iter_mut().for_each(|answer| answer.push_str(text));
            if tokens == 0 {
                return;
            }
            let gap = record.chunk(self.now(), tokens);
            let mut tally = self.tally.lock();
            gap.into_iter().for_each(|gap| tally.gaps.add(gap));
            tally.progress.tokens += tokens;
        };
        let sent = self
            .stop
            .run_until_cancelled(timeout_at(deadline, self.client.send(ask, &mut on_chunk)))
            .await;
        match sent {
            None => {
                record.failure = Some(Failure::new(Failure::INTERRUPTED, "the test was stopped"))
            }
            Some(Err(_)) => {
                record.failure =
                    Some(Failure::new("timeout", "the answer took longer than --timeout"))
            }
            Some(Ok(Err(failure))) => record.failure = Some(failure),
            Some(Ok(Ok(ending))) => {
                record.prompt_tokens = ending.prompt_tokens;
                record.cached_tokens = ending.cached_tokens;
                let seen = record.output_tokens;
                let all = ending.output_tokens.unwrap_or(record.output_tokens);
                // A few tokens, such as the last, have no text of their own.
                record.second_token = record.second_token.filter(|_| all <= seen + 1 + seen / 10);
                record.output_tokens = all;
                record.served = ending.served;
                record.failure =
                    (record.chunks == 0).then(|| Failure::new("empty", "the answer had no token"));
            }
        }
        Record { end: self.now(), ..record }
    }

    /// Counts a request of a chat of so many `turns`.
    fn note(&self, record: Record, turns: usize) {
        let unsent = record.unsent(turns);
        let mut tally = self.tally.lock();
        tally.progress.ended += 1;
        tally.progress.failed += usize::from(record.failure.is_some());
        tally.progress.good += usize::from(self.targets.strain(&record) <= 1.0);
        tally.records.extend([record].into_iter().chain(unsent));
    }
}
