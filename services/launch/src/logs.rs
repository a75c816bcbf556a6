//! Logs go to standard error, as text or as one JSON object on each line.

use std::io::{IsTerminal, Write};
use std::sync::OnceLock;

use clap::ValueEnum;
use tracing::level_filters::LevelFilter;
use tracing::subscriber::{set_global_default, with_default};
use tracing_subscriber::EnvFilter;

/// The variable that chooses what is logged.
pub const FILTER_VARIABLE: &str = "TANDEM_LOG";

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
#[allow(missing_docs, reason = "clap would show doc comments as help")]
pub enum Format {
    Text,
    Json,
}

static FORMAT: OnceLock<Format> = OnceLock::new();

/// To the library any bare word names a module, so that `warning` would silence everything.
fn filter(text: &str) -> Option<EnvFilter> {
    let is_meant = |part: &&str| {
        part.contains('=') || part.starts_with("tandem") || part.parse::<LevelFilter>().is_ok()
    };
    let parts = Vec::from_iter(text.split(',').map(str::trim).filter(|part| !part.is_empty()));
    let is_usable = !parts.is_empty() && parts.iter().all(is_meant);
    EnvFilter::try_new(parts.join(",")).ok().filter(|_| is_usable)
}

/// Only a server has a `format`. A command that prints a result keeps routine news out of it.
pub fn start(format: Option<Format>) {
    let default = if format.is_some() { "tandem=info" } else { "tandem=warn" };
    let asked = std::env::var(FILTER_VARIABLE).unwrap_or_default();
    let filter = filter(&asked);
    let is_ignored = filter.is_none() && !asked.trim().is_empty();
    let builder = tracing_subscriber::fmt()
        .with_env_filter(filter.unwrap_or_else(|| default.into()))
        .with_target(false)
        .log_internal_errors(false)
        .with_writer(std::io::stderr);
    // `init` would also pass on what libraries write to `log`, and the tokenizer writes prompts there.
    match FORMAT.get_or_init(|| format.unwrap_or(Format::Text)) {
        Format::Text => {
            set_global_default(builder.with_ansi(std::io::stderr().is_terminal()).finish())
        }
        Format::Json => set_global_default(builder.json().flatten_event(true).finish()),
    }
    .expect("it is the first");
    if is_ignored {
        tracing::warn!(
            "{FILTER_VARIABLE} is {asked:?}, which is ignored; give off, error, warn, info, debug \
             or trace, or MODULE=LEVEL"
        );
    }
}

fn is_json() -> bool {
    FORMAT.get() == Some(&Format::Json)
}

/// Writes a bare line, unless every line has to be JSON.
pub fn tell(mut stream: impl Write, news: &str) {
    if is_json() {
        return tracing::info!("{news}");
    }
    // A server has no reason to stop because nobody reads its output.
    let _ = writeln!(stream, "{news}");
}

/// Reports the error that ends the process. No filter hides it.
pub fn tell_failure(error: &anyhow::Error) {
    if !is_json() {
        return eprintln!("error: {error}");
    }
    let unfiltered = tracing_subscriber::fmt().with_target(false).with_writer(std::io::stderr);
    with_default(unfiltered.json().flatten_event(true).finish(), || tracing::error!("{error}"));
}
