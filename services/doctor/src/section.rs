//! One part of the doctor's report, printed line by line, so that a hang or a crash loses none.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Instant;

use crate::check::{Check, Skipped};

pub struct Section {
    /// Starts each line, where several sections are printed at once.
    prefix: String,
    problems: usize,
    /// The first write that failed.
    printed: io::Result<()>,
}

impl Section {
    pub fn start(title: impl Display, prefix: &str) -> Self {
        Self { prefix: prefix.into(), problems: 0, printed: writeln!(io::stdout(), "\n{title}") }
    }

    pub fn line(&mut self, label: &str, text: impl Display) {
        if self.printed.is_ok() {
            self.printed = writeln!(io::stdout(), "  {}{label:<44} {text}", self.prefix);
        }
    }

    pub fn lines(&mut self, lines: Vec<(&str, String)>) {
        lines.into_iter().for_each(|(label, text)| self.line(label, text));
    }

    pub fn problem(&mut self, label: &str, error: impl Display) {
        self.problems += 1;
        self.line(label, format!("FAILED: {error}"));
    }

    /// Runs a check, and prints its figures as they come. One with none says what it found.
    pub fn check(&mut self, check: Check<'_>) {
        let start = Instant::now();
        let mut has_figures = false;
        let outcome = (check.run)(&mut |figure| {
            has_figures = true;
            self.lines(figure.lines());
        });
        match outcome {
            Ok(_) if has_figures => {}
            Ok(found) => self.line(&check.name, format!("ok: {found} ({:.1?})", start.elapsed())),
            Err(why) if why.is::<Skipped>() => self.line(&check.name, format!("not tried: {why}")),
            Err(error) => self.problem(&check.name, error),
        }
    }

    /// Runs many small checks. Each that fails gets a line, and the others share one.
    pub fn check_all<'a>(&mut self, label: &str, checks: impl Iterator<Item = Check<'a>>) {
        let start = Instant::now();
        let mut findings = Vec::new();
        for check in checks {
            match (check.run)(&mut drop) {
                Ok(found) => findings.push(found),
                Err(error) => self.problem(label, error),
            }
        }
        if let Some(found) = findings.first() {
            let count = findings.len();
            let time = start.elapsed();
            self.line(label, format!("ok: {found} in {count} checks ({time:.1?})"));
        }
    }

    /// Returns the number of problems.
    pub fn finish(self) -> io::Result<usize> {
        self.printed.map(|()| self.problems)
    }
}
