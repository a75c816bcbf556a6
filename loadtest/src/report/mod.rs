//! A test's result: as data, as a summary for the terminal, and as a page.

mod html;
mod plots;
mod text;

use serde::{Deserialize, Serialize};

pub use self::html::page;
pub(crate) use self::text::grid;
use crate::record::{Record, Targets};
use crate::run::Run;
use crate::units::{number, percent, time};
use crate::workload::Description;

/// All that is known of one test.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// Its name beside others.
    pub label: String,
    /// Whether the planner made it, with no server.
    pub is_simulated: bool,
    /// When it began, as in RFC 3339.
    pub created: String,
    /// What was tested.
    pub server: String,
    /// With which model.
    pub model: String,
    /// What was sent in the first run.
    pub workload: Description,
    /// What it had to meet.
    pub targets: Targets,
    /// Whether the runs were a search for the highest rate.
    pub is_sweep: bool,
    /// In the order in which they ran. There is at least one.
    pub runs: Vec<Run>,
}

/// The time, as a report gives it.
pub fn now() -> String {
    chrono::Local::now().to_rfc3339_opts(chrono::SecondsFormat::Secs, true)
}

/// Whether the first conversation was still going on when the last began.
fn is_ramp(requests: &[Record]) -> bool {
    let first = requests.iter().filter(|record| record.session == 0);
    let first_ended = first.map(|record| record.end).fold(0.0, f64::max);
    requests.iter().all(|record| record.turn > 0 || record.due < first_ended)
}

impl Report {
    fn passes(&self, run: &Run) -> bool {
        !run.was_interrupted && run.figures.meets(&self.targets)
    }

    /// The runs from the lowest rate to the highest.
    pub fn by_rate(&self) -> Vec<&Run> {
        let mut runs = Vec::from_iter(&self.runs);
        runs.sort_by(|a, b| a.rate.unwrap_or(0.0).total_cmp(&b.rate.unwrap_or(0.0)));
        runs
    }

    /// The run of the highest rate that met the targets.
    pub fn best(&self) -> Option<&Run> {
        self.by_rate().into_iter().rfind(|run| self.passes(run))
    }

    /// The run whose details are shown: the best, or else the gentlest.
    pub fn shown(&self) -> &Run {
        self.best().unwrap_or_else(|| self.by_rate()[0])
    }

    /// The result in a sentence or two.
    pub fn answer(&self) -> String {
        let run = self.shown();
        let mark = if self.is_simulated { "Simulated: " } else { "" };
        let figures = &run.figures;
        let unit = self.unit();
        let limit = |run: &Run| {
            run.figures.limit().map(|limit| format!(" The limit is {limit}.")).unwrap_or_default()
        };
        let share =
            format!("{} of {} requests were good", percent(figures.attainment), figures.requests);
        let rate = number(run.rate.unwrap_or(0.0));
        let failed = self
            .by_rate()
            .into_iter()
            .find(|other| other.rate > run.rate && !other.was_interrupted);
        let text = match (self.is_sweep, self.passes(run), failed) {
            _ if run.was_interrupted => format!("Stopped early. Until then, {share}."),
            _ if self.targets.each().next().is_none() => format!(
                "No targets were set. {} of {} requests succeeded, {} a second.",
                percent(figures.attainment),
                figures.requests,
                number(figures.goodput)
            ),
            (true, true, Some(failed)) => {
                format!(
                    "Holds {rate} {unit} within the targets, and not {}.{}",
                    number(failed.rate.unwrap_or(0.0)),
                    limit(failed)
                )
            }
            (true, true, None) => format!(
                "Holds at least {rate} {unit} within the targets. No higher rate was tried to the end."
            ),
            (true, false, _) => {
                format!("Misses the targets even at {rate} {unit}: {share}.{}", limit(run))
            }
            (false, true, _) => {
                format!("Meets the targets: {share}, {} a second.", number(figures.goodput))
            }
            (false, false, _) => format!(
                "Misses the targets: {share}, {} a second.{}",
                number(figures.goodput),
                limit(run)
            ),
        };
        mark.to_owned() + &text
    }

    /// What the offered rate counts.
    fn unit(&self) -> &'static str {
        if self.workload.conversations < self.workload.requests { "chats/s" } else { "requests/s" }
    }

    /// What makes the figures say less than they seem to.
    pub fn warnings(&self) -> Vec<String> {
        let Run { figures, requests, .. } = self.shown();
        let mut warnings = Vec::new();
        let lag = |run: &Run| run.figures.send_lag.as_ref().map_or(0.0, |lag| lag.p99);
        let is_late = |run: &&Run| {
            let typical = run.figures.ttft.as_ref().map_or(0.0, |ttft| ttft.p50);
            lag(run) > (0.1 * typical).max(0.01) || run.client_behind > 0.1
        };
        if let Some(run) = self.runs.iter().find(is_late) {
            let lag = time(lag(run));
            let behind = percent(run.client_behind);
            warnings.push(format!("The client was a bottleneck: it sent requests up to {lag} late, and was behind for {behind} of a run. Give it a core of its own."));
        }
        let mut failures = self.runs.iter().flat_map(|run| run.figures.failures.values());
        if failures
            .any(|all| ["os error 24", "os error 99"].iter().any(|code| all.example.contains(code)))
        {
            warnings.push(
                "The client was a bottleneck: it ran out of files or ports. Raise `ulimit -n`."
                    .into(),
            );
        }
        if self.workload.has_random_text
            && !self.is_simulated
            && figures.draft_share.is_none_or(|share| share > 0.0)
        {
            warnings.push("The prompts are random words, so acceptance of drafted tokens says nothing of real text. If the server speculates, test it with a file of prompts.".into());
        }
        let short = requests
            .iter()
            .filter(|r| r.failure.is_none() && r.wanted_tokens > Some(r.output_tokens))
            .count();
        if short > 0 {
            warnings.push(format!("{short} answers were shorter than asked, so the load was lighter. The server may not know ignore_eos."));
        }
        if requests.iter().any(|record| record.failure.is_none() && record.prompt_tokens.is_none())
        {
            warnings
                .push("The server did not count tokens, so each chunk was taken for one.".into());
        }
        let laps = |distinct| requests.iter().any(|record| record.session as u64 >= distinct);
        let was_known =
            |first: &Record| first.cached_tokens.map(|cached| 2 * cached) > first.prompt_tokens;
        if self.runs[0].requests.first().is_some_and(was_known) {
            warnings.push("The first prompt was already cached, as after an earlier test. Restart the server, or for random words use another --seed.".into());
        } else if self
            .workload
            .distinct_texts
            .is_some_and(|distinct| self.is_sweep || laps(distinct))
        {
            warnings.push(
                "The file's prompts were sent more than once. Unless the server heeded a cache_salt, it may have had them cached."
                    .into(),
            );
        }
        if (self.is_sweep || self.is_simulated) && figures.too_short_by(requests) > 1.0 {
            warnings.push("The load lasted only a few answers' time, too short for queues to show. Raise --requests or --duration.".into());
        }
        if self.workload.format == "agent" && self.shown().rate.is_some() && is_ramp(requests) {
            warnings.push("The last agent began before the first had ended, so fewer ran at once than this rate would bring. Raise --chats, or use --concurrency.".into());
        }
        warnings
    }
}
