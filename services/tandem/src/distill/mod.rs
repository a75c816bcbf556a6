//! `distill`: shows a run's progress, and prints its summary.

mod display;
mod threads;

use std::io::Write;

use tandem_distill_run::Distill;

use self::display::Display;
pub use self::threads::restart_for_candle;

pub async fn run(args: Distill) -> anyhow::Result<()> {
    let report = tandem_distill_run::run(&args, || Display::new(args.time.as_secs_f64())).await?;
    Ok(writeln!(std::io::stdout(), "{}", display::summary(&args, &report))?)
}
