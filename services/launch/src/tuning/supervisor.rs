//! Runs a tuning process, and attributes its crash, fault or hang to the variant that it was trying.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use tandem_kernels::cuda::{LONG_DEADLINE, Rejection, TunerEvent, Tuning};

use super::child::{COMMAND, Job};

/// How long a process gets to end. One that is stuck in the driver may never do so.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);

/// SIGHUP, SIGINT, SIGKILL and SIGTERM, which come from outside and say nothing of a variant.
const OUTSIDE_SIGNALS: [i32; 4] = [1, 2, 9, 15];

/// Returns what was found, with one rejection at most, and any other cause of unfinished work.
///
/// After a missed deadline the job runs once more, since the machine may only have been paused.
pub fn run(job: &Job) -> (Tuning, Option<String>) {
    let mut has_timed_out = false;
    let first = run_once(job, &mut has_timed_out);
    if has_timed_out && !first.0.rejections.is_empty() {
        run_once(job, &mut has_timed_out)
    } else {
        first
    }
}

fn run_once(job: &Job, has_timed_out: &mut bool) -> (Tuning, Option<String>) {
    let mut found = Tuning::default();
    let (mut child, lines) = match start(job) {
        Ok(started) => started,
        Err(error) => return (found, Some(format!("no tuning process could be started: {error}"))),
    };
    let mut trying = None;
    let mut patience = LONG_DEADLINE;
    let mut since = Instant::now();
    let mut skipped = None;
    let mut last_words = String::new();
    let failure = loop {
        let line = match lines.recv_timeout(patience.saturating_sub(since.elapsed())) {
            Ok(line) => line,
            Err(RecvTimeoutError::Timeout) => {
                *has_timed_out = true;
                break Some(format!("it hung for {patience:.0?}"));
            }
            Err(RecvTimeoutError::Disconnected) => break None,
        };
        let Ok(event) = serde_json::from_str(&line) else {
            last_words = if line.is_empty() { last_words } else { line };
            continue;
        };
        (patience, since) = (LONG_DEADLINE, Instant::now());
        match event {
            TunerEvent::Trying { operation, variant, deadline } => {
                trying = Some((operation, variant));
                patience = deadline;
            }
            TunerEvent::Tried => trying = None,
            TunerEvent::Chose(choice) => found.choices.push(choice),
            TunerEvent::Skipped(cause) => (trying, skipped) = (None, Some(cause)),
            TunerEvent::Failed(cause) => break Some(cause),
        }
    };

    let status = if failure.is_none() { wait(&mut child) } else { None };
    if status.is_none() {
        let _ = child.kill();
        wait(&mut child);
    }
    let cause = match (failure, status) {
        (Some(cause), _) => cause,
        (None, Some(status)) if !status.success() => {
            format!("the tuning process ended with {status}: {last_words}")
        }
        (None, _) => return (found, skipped),
    };
    let signal = status.and_then(|status| status.signal());
    match trying.filter(|_| signal.is_none_or(|signal| !OUTSIDE_SIGNALS.contains(&signal))) {
        Some((operation, variant)) => {
            found.rejections.push(Rejection { operation, variant, cause });
            (found, None)
        }
        None => (found, Some(cause)),
    }
}

/// Also returns the lines of all that it prints. It ends when its input is closed.
fn start(job: &Job) -> io::Result<(Child, Receiver<String>)> {
    let (output, to_output) = io::pipe()?;
    let mut child = Command::new(std::env::current_exe()?)
        .arg(COMMAND)
        .stdin(Stdio::piped())
        .stdout(to_output.try_clone()?)
        .stderr(to_output)
        // A terminal's Ctrl-Z would look like a hang.
        .process_group(0)
        .spawn()?;
    let (sender, lines) = channel();
    std::thread::spawn(move || {
        let mut lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
        lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into()))
    });
    let job = serde_json::to_string(job).expect("a job is plain data");
    // If this fails, the process has ended, and its output says why.
    let _ = writeln!(child.stdin.as_mut().expect("it is piped"), "{job}");
    Ok((child, lines))
}

fn wait(child: &mut Child) -> Option<ExitStatus> {
    let start = Instant::now();
    while start.elapsed() < EXIT_PATIENCE {
        if let Some(status) = child.try_wait().ok()? {
            return Some(status);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    None
}
