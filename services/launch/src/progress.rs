//! Progress of downloads and loading: a bar on a terminal, a line for each job elsewhere.

use std::sync::{Arc, Mutex};

use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tandem_checkpoint::Progress;

/// Smaller jobs are over before a bar could be read.
const WORTH_SHOWING: u64 = 8 << 20;

/// The last bar is cleared when the reporter is dropped.
pub fn reporter() -> Progress {
    let current: Mutex<Option<ProgressBar>> = Mutex::default();
    Arc::new(move |job, done, total| {
        let (Ok(mut current), true) = (current.lock(), total >= WORTH_SHOWING) else { return };
        current.take_if(|bar| bar.message() != job);
        current.get_or_insert_with(|| start(job, total)).set_position(done);
    })
}

fn start(job: &str, total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_msg}\n{wide_bar} {bytes}/{total_bytes} {eta}");
    let bar = ProgressBar::new(total)
        .with_style(style.expect("the template is valid"))
        .with_message(job.to_owned())
        .with_finish(ProgressFinish::AndClear);
    if bar.is_hidden() {
        crate::logs::tell(std::io::stderr(), &format!("{job} ({})", ByteSize(total)));
    }
    bar
}
