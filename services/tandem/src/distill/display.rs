//! What `distill` prints: lines that stay, under them a bar on a terminal, and the closing summary.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tandem_distill::{DEPTH, Folder, Outcome, Set, Status};
use tandem_distill_run::{Distill, Figures, Observer, Report};

use crate::status::columns;

/// Between lines about answers, where there is no bar.
const PAUSE: Duration = Duration::from_secs(30);

pub struct Display {
    bar: ProgressBar,
    /// When the latest line was written.
    told: Instant,
}

impl Display {
    pub fn new(seconds: f64) -> Self {
        let style = ProgressStyle::with_template("{wide_msg}\n{wide_bar}");
        let bar = ProgressBar::new(seconds as u64)
            .with_style(style.expect("the template is valid"))
            .with_finish(ProgressFinish::AndClear);
        Self { bar, told: Instant::now() }
    }

    fn tell(&mut self, line: &str) {
        self.bar.suspend(|| tandem_launch::logs::tell(std::io::stderr(), line));
        self.told = Instant::now();
    }
}

impl Observer for Display {
    fn warn(&mut self, warning: &str) {
        self.tell(&format!("warning: {warning}"));
    }

    fn answering(&mut self, folder: &Folder) {
        let line = format!("answering: {}", answers(folder));
        if self.bar.is_hidden() && self.told.elapsed() > PAUSE {
            self.tell(&line);
        }
        self.bar.set_message(line);
        self.bar.set_position(folder.seconds() as u64);
    }

    fn answered(&mut self, folder: &Folder) {
        self.tell(&format!("answered: {}", answers(folder)));
    }

    fn training(&mut self, status: &Status) {
        let Status { done, epochs, loss, held_out_loss, accept_length, is_saved } = *status;
        let line = format!(
            "training: {:3.0}%, epoch {epochs:.1}, loss {loss:.2}; held out: loss {held_out_loss:.2}, \
             accept length {accept_length:.2}",
            100.0 * done
        );
        if let Some(is_saved) = is_saved {
            self.tell(&format!(
                "{line}; {}",
                if is_saved { "saved" } else { "the earlier draft stays" }
            ));
        }
        self.bar.set_message(line);
        self.bar.set_length(1000);
        self.bar.set_position((1000.0 * done) as u64);
    }

    fn timing(&mut self) {
        self.bar.finish_and_clear();
        self.tell("timing the drafts on the held-out prompts");
    }
}

fn answers(folder: &Folder) -> String {
    let count = folder.count(Set::Training) + folder.count(Set::HeldOut);
    format!("{count} answers with {} tokens in {:.0} s", folder.tokens(), folder.seconds())
}

pub fn summary(args: &Distill, report: &Report) -> String {
    let Report { target, training, held_out, tokens, outcome, figures } = report;
    let Outcome { before, after, epochs } = *outcome;
    let out = &args.out;
    let base = args.draft.as_deref().unwrap_or("lookup");
    let speed = |figures: &Figures| figures.tokens as f64 / figures.seconds;
    let row = |(name, own): (String, &Figures)| {
        let accept = own.tokens as f64 / own.steps as f64;
        let gain = speed(own) / speed(&figures[0]);
        [name, format!("{accept:.2}"), format!("{:.1}", speed(own)), format!("{gain:.2}x")]
    };
    let names = ["none".into(), format!("before: {base}"), format!("after: {out}")];
    let table = match figures.iter().map(|figures| figures.tokens).min() {
        None | Some(0) => "No time was left to measure its speed.".into(),
        Some(tokens) => format!(
            "One stream as a node serves it, over {tokens} tokens of held-out answers:\n{}",
            columns(
                ["DRAFT", "ACCEPT LENGTH", "TOKENS/S", "SPEED"],
                names.into_iter().zip(figures).map(row)
            )
        ),
    };
    let advice = match after > before {
        true => format!("To use it, give nodes of {target} --draft {out}"),
        false => {
            "Training did not help, so the draft is as it began; give more prompts or more --time."
                .into()
        }
    };
    format!(
        "Trained for {epochs:.1} epochs on {training} answers, with {held_out} more held out ({tokens} tokens in all).\n\
         Held-out accept length at {DEPTH} draft tokens a step: {before:.2} before, {after:.2} after.\n\n{table}\n\n{advice}"
    )
}
