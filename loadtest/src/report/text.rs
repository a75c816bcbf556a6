//! Tables that the terminal and the page both show, and the terminal's summary.

use std::fmt;

use super::Report;
use crate::figures::Figures;
use crate::units::{number, percent, time};

/// Rows of cells, the first of them the heading.
pub type Rows = Vec<Vec<String>>;

/// Text from a server or a file, without what a terminal would act on.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { ' ' } else { c }).collect()
}

/// The first column to the left, and the others to the right.
pub fn grid(rows: &[Vec<String>]) -> String {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let cell = |(column, text): (usize, &String)| match column {
        0 => format!("  {:<1$}", printable(text), width(0)),
        _ => format!("  {:>1$}", printable(text), width(column)),
    };
    rows.iter()
        .map(|row| {
            row.iter().enumerate().map(cell).collect::<String>().trim_end().to_owned() + "\n"
        })
        .collect()
}

impl Figures {
    /// Each figure that is one number, by name.
    pub(super) fn totals(&self) -> [(&'static str, Option<String>); 9] {
        [
            (
                "requests: good / whole / all",
                Some(format!("{} / {} / {}", self.good, self.succeeded, self.requests)),
            ),
            ("goodput, requests/s", Some(number(self.goodput))),
            ("throughput, requests/s", Some(number(self.throughput))),
            ("output tokens/s", Some(number(self.output_tokens_per_second))),
            ("tokens per chunk", self.tokens_per_chunk.map(number)),
            ("prompt tokens cached", self.cached_share.map(percent)),
            ("reusable tokens cached", self.reusable_cached_share.map(percent)),
            ("accept length", self.accept_length.map(number)),
            ("draft's share of time", self.draft_share.map(percent)),
        ]
    }

    pub(super) fn latencies(&self) -> Rows {
        let rows = self.spreads().map(|(name, s)| {
            [name.into()]
                .into_iter()
                .chain([s.mean, s.p50, s.p90, s.p99, s.max].map(time))
                .collect()
        });
        [["", "mean", "median", "p90", "p99", "max"].map(String::from).into()]
            .into_iter()
            .chain(rows)
            .collect()
    }

    /// Why requests were not good.
    pub(super) fn shortfalls(&self) -> Vec<String> {
        let misses = self
            .misses
            .iter()
            .filter(|(_, count)| **count > 0)
            .map(|(name, count)| format!("{count} missed the {name}"));
        let failures = self
            .failures
            .iter()
            .map(|(kind, all)| format!("{} failed, {kind}: {}", all.count, all.example));
        let silent = self.requests as u64 - self.ttft.as_ref().map_or(0, |ttft| ttft.count);
        let silent = (silent > 0)
            .then(|| format!("{silent} of those never got a token, and are in none of the times"));
        misses.chain(failures).chain(silent).collect()
    }
}

impl Report {
    /// A row for each rate.
    pub(super) fn rates(&self) -> Rows {
        let heading = [
            self.unit(),
            "good",
            "goodput/s",
            "first token p90",
            "per token p90",
            "gap p99",
            "failed",
            "",
        ];
        let rows = self.by_rate().into_iter().map(|run| {
            let Figures {
                attainment,
                goodput,
                requests,
                succeeded,
                ref ttft,
                ref tpot,
                ref gap,
                ..
            } = run.figures;
            let times = [
                ttft.as_ref().map(|s| s.p90),
                tpot.as_ref().map(|s| s.p90),
                gap.as_ref().map(|s| s.p99),
            ];
            let verdict = if run.was_interrupted {
                "stopped"
            } else if self.passes(run) {
                "met"
            } else {
                "missed"
            };
            let mut row =
                vec![number(run.rate.unwrap_or(0.0)), percent(attainment), number(goodput)];
            row.extend(times.map(|seconds| seconds.map_or("-".into(), time)));
            row.extend([(requests - succeeded).to_string(), verdict.into()]);
            row
        });
        [heading.map(String::from).into()].into_iter().chain(rows).collect()
    }

    /// What the details are of.
    pub(super) fn detail_title(&self) -> String {
        let rate = self
            .shown()
            .rate
            .filter(|_| self.is_sweep)
            .map(|rate| format!(" at {} {}", number(rate), self.unit()));
        let what = if self.is_simulated { "Simulated figures" } else { "Figures" };
        format!("{what}{}, over {}", rate.unwrap_or_default(), time(self.shown().figures.seconds))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let figures = &self.shown().figures;
        writeln!(f, "Server    {}", printable(&format!("{}, {}", self.server, self.model)))?;
        writeln!(
            f,
            "Workload  {}\nTargets   {}\n",
            printable(&self.workload.to_string()),
            self.targets
        )?;
        if self.is_sweep {
            writeln!(f, "{}", grid(&self.rates()))?;
        }
        let totals = figures
            .totals()
            .into_iter()
            .filter_map(|(name, value)| Some(vec![name.into(), value?]));
        writeln!(f, "{}\n{}", self.detail_title(), grid(&Vec::from_iter(totals)))?;
        if figures.ttft.is_some() {
            writeln!(f, "{}", grid(&figures.latencies()))?;
        }
        figures.shortfalls().iter().try_for_each(|line| writeln!(f, "  {}", printable(line)))?;
        self.warnings().iter().try_for_each(|warning| writeln!(f, "Warning: {warning}"))?;
        write!(f, "\n{}", printable(&self.answer()))
    }
}
