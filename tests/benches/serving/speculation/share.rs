//! The draft's share of a node's time, while long prompts arrive and the policy changes.

use tandem_domain::{Request, StepTimes};
use tandem_engine::Draft;
use tandem_kernels::cpu::Cpu;
use tandem_node::DraftLength;

use super::contender::Contender;
use super::{default_draft, load, requests};
use crate::TARGET;
use crate::report::{Report, Target};

/// In the order in which they are set.
const SHARES: [f64; 3] = [0.35, 0.05, 0.15];
const LONG_PROMPT: usize = 600;

/// Seconds of busy time: for each share, between two long prompts, and in a window.
const PHASE: f64 = 50.0;
const BETWEEN: f64 = 22.0;
const WINDOW: f64 = 10.0;

/// The largest share in any window, given when each step's drafting began and how long it took. It is
/// that of a window that begins with some drafting.
fn worst_window(drafting: &[(f64, f64)]) -> f64 {
    let from = |first: usize| {
        let end = drafting[first].0 + WINDOW;
        drafting[first..]
            .iter()
            .map(|(start, seconds)| (end - start).clamp(0.0, *seconds))
            .sum::<f64>()
    };
    (0..drafting.len()).map(from).fold(0.0, f64::max) / WINDOW
}

pub async fn run(cpu: &Cpu, prompts: &[String], report: &mut Report) -> anyhow::Result<()> {
    let target = load(cpu, TARGET, None, None).await?;
    let draft = default_draft(cpu).await?;
    let requests = requests(&target, prompts)?;
    let mut short = requests.iter().cycle();
    let mut words = requests.iter().rev().flat_map(|r| r.prompt.clone()).cycle();
    // The longest draft wants more than any share gives, so that the bound is what holds it.
    for (name, length) in [("auto", DraftLength::Auto), ("fixed at 16", DraftLength::Fixed(16))] {
        let mut node = Contender::new(name, cpu, &target, Draft::Model(draft.clone()), length)?;
        println!("The draft's share of one node's time, {name}");
        let times = |node: &Contender| {
            let StepTimes { draft, target } = node.engine.scheduler.totals().times;
            ((draft + target).as_secs_f64(), draft.as_secs_f64())
        };
        for share in SHARES {
            node.engine.scheduler.set_draft_share(share);
            let began = times(&node).0;
            let mut drafting = Vec::new();
            let mut due = began + BETWEEN / 2.0;
            while let (busy, drafted) = times(&node)
                && busy < began + PHASE
            {
                if busy >= due {
                    node.submit(
                        &Request::new(words.by_ref().take(LONG_PROMPT).collect(), 32),
                        false,
                    );
                    due += BETWEEN;
                }
                short
                    .by_ref()
                    .take(usize::from(node.running.is_empty()))
                    .for_each(|request| node.submit(request, false));
                node.step(None)?;
                drafting.push((busy, times(&node).1 - drafted));
            }
            let mean =
                drafting.iter().map(|(_, seconds)| seconds).sum::<f64>() / (times(&node).0 - began);
            report.line(&format!("at {share}: in all, %"), [100.0 * mean], Target::None);
            report.line(
                "  in the worst 10 s, %",
                [100.0 * worst_window(&drafting)],
                Target::AtMost((100.0 * share).round() + 2.0),
            );
        }
    }
    Ok(())
}
