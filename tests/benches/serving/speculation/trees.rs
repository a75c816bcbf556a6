//! Trees against chains: at the same rows, and as a node chooses them.

use std::sync::Arc;

use tandem_checkpoint::Quantize;
use tandem_domain::MAX_BRANCHES;
use tandem_engine::Draft;
use tandem_kernels::cpu::Cpu;
use tandem_node::{DraftLength, Settings};
use tandem_tests::REAL_MODEL as DRAFT;

use super::contender::{Contender, SETTINGS};
use super::{default_draft, load, race, requests, spread};
use crate::TARGET;
use crate::report::{Report, Target};

/// The target's rows in a step, its last token included.
const ROWS: usize = 12;

pub async fn run(
    cpu: &Cpu,
    prompts: &[String],
    rounds: u32,
    report: &mut Report,
) -> anyhow::Result<()> {
    let target = load(cpu, TARGET, None, None).await?;
    let draft = default_draft(cpu).await?;
    let requests = requests(&target, &spread(prompts, rounds as usize))?;
    let node = |name: &str, draft: &Arc<_>, settings| {
        Contender::with(name, cpu, &target, Draft::Model(Arc::clone(draft)), settings)
    };
    println!("Tokens a step at {ROWS} rows, on {} prompts", requests.len());
    let mut lengths = Vec::new();
    for (name, draft_branches) in [("a chain", 1), ("a tree", MAX_BRANCHES)] {
        let draft_length = DraftLength::Fixed(ROWS - 1);
        let mut node = node(
            name,
            &draft,
            Settings { draft_length, draft_branches, draft_share: 1.0, ..SETTINGS },
        )?;
        for request in &requests {
            race(std::slice::from_mut(&mut node), request)?;
        }
        lengths.push(report.line(name, [node.accept_length()], Target::None));
    }
    report.line("the tree / the chain", [lengths[1] / lengths[0]], Target::AtLeast(1.15));

    let chains = Settings { draft_branches: 1, ..SETTINGS };
    let int8 = load(cpu, DRAFT, Some(Quantize::Int8), None).await?;
    let mut nodes = [
        node("chains from an int8 draft", &int8, chains)?,
        node("chains from an int5 draft", &draft, chains)?,
        node("trees from an int5 draft", &draft, SETTINGS)?,
    ];
    let rates =
        requests.iter().map(|request| race(&mut nodes, request)).collect::<Result<Vec<_>, _>>()?;
    println!("One stream with --draft-tokens auto, a round for each prompt");
    for (index, node) in nodes.iter().enumerate() {
        report.line(
            &format!("{}, tokens/s", node.name),
            rates.iter().map(|all| all[index]),
            Target::None,
        );
        report.line("  accept length", [node.accept_length()], Target::None);
        if index > 0 {
            report.line(
                "  over the line above",
                rates.iter().map(|all| all[index] / all[index - 1]),
                Target::None,
            );
        }
    }
    Ok(())
}
