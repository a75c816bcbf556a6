//! A draft from `tandem distill`, against those that a user has without it.

use std::path::PathBuf;

use clap::Args;
use tandem_checkpoint::{Checkpoint, Overrides, Quantize, quiet};
use tandem_engine::Draft;
use tandem_kernels::cpu::Cpu;
use tandem_node::DraftLength::{Auto, Fixed};

use super::contender::Contender;
use super::{default_draft, load, requests, spread};
use crate::report::{Report, Target};

#[derive(Args)]
#[group(id = "distillation")]
pub struct Options {
    /// A folder that `tandem distill` wrote
    #[arg(long, required_if_eq("only", "distilled"))]
    pub distilled: Option<PathBuf>,
    /// Its target
    #[arg(long, default_value = crate::TARGET)]
    distilled_for: String,
    /// The prompts are unlike those that it was trained on, so hold it to no target
    #[arg(long)]
    unlike: bool,
}

fn accept_length(node: &Contender) -> f64 {
    let totals = node.engine.scheduler.totals();
    // An answer's first token comes from its prompt.
    (totals.generated_tokens - totals.requests) as f64 / (totals.yields - totals.requests) as f64
}

/// Accept lengths on all the prompts, and one stream's speed on `rounds` of them.
pub async fn run(
    cpu: &Cpu,
    options: &Options,
    prompts: &[String],
    rounds: u32,
    report: &mut Report,
) -> anyhow::Result<()> {
    let Some(folder) = options.distilled.as_deref().map(crate::from_root) else { return Ok(()) };
    let target = load(cpu, &options.distilled_for, None, None).await?;
    let overrides = Overrides { quantize: Some(Quantize::Int8), ..Overrides::default() };
    let draft = Checkpoint::open_with(&folder.to_string_lossy(), &overrides, &quiet()).await?;
    let is_eagle = draft.spec.eagle.is_some();
    let goal = |is_due: bool, least| {
        if is_due && !options.unlike { Target::AtLeast(least) } else { Target::None }
    };
    println!("A distilled draft for {}, on {} prompts", options.distilled_for, prompts.len());
    let lightness = target.checkpoint.weight_bytes as f64 / draft.weight_bytes as f64;
    report.line("the target's bytes over the draft's", [lightness], goal(is_eagle, 16.0));
    let drafts = [
        ("no draft", Draft::None),
        ("lookup", Draft::Ngram),
        ("the 135M model", Draft::Model(default_draft(cpu).await?)),
        (
            "the distilled draft",
            Draft::Model(target.load_draft(std::slice::from_ref(cpu), draft, &quiet())?),
        ),
    ];

    let mut lengths = Vec::new();
    let all = requests(&target, prompts)?;
    for (name, draft) in &drafts[2..] {
        let mut node = Contender::new(name, cpu, &target, draft.clone(), Fixed(4))?;
        node.engine.scheduler.set_draft_share(1.0);
        all.iter().for_each(|request| node.submit(request, false));
        while !node.running.is_empty() {
            node.step(None)?;
        }
        lengths.push(report.line(
            &format!("{name}, accept length at 4"),
            [accept_length(&node)],
            Target::None,
        ));
    }
    report.line("  over the 135M model", [lengths[1] / lengths[0]], goal(!is_eagle, 1.1));

    let nodes = drafts.map(|(name, draft)| Contender::new(name, cpu, &target, draft, Auto));
    let mut nodes = nodes.into_iter().collect::<anyhow::Result<Vec<_>>>()?;
    let mut rates = Vec::new();
    for request in spread(&all, rounds as usize) {
        rates.push(super::race(&mut nodes, &request)?);
        anyhow::ensure!(
            nodes.iter().all(|node| node.texts == nodes[0].texts),
            "a draft changed an answer"
        );
    }
    println!("One stream, a round for each of {} prompts", rates.len());
    for (index, node) in nodes.iter().enumerate() {
        report.line(
            &format!("{}, tokens/s", node.name),
            rates.iter().map(|all| all[index]),
            Target::None,
        );
        report.line("  accept length", [accept_length(node)], Target::None);
        if let Some(least) = [1.5, 1.0, 1.0].get(index) {
            let gains = rates.iter().map(|all| all[3] / all[index]);
            report.line("  the distilled draft over it", gains, goal(is_eagle, *least));
        }
    }
    Ok(())
}
