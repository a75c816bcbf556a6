//! Drafts from `tandem distill`, against each other and those that a user has without it.

use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use tandem_checkpoint::{Checkpoint, Overrides, Quantize, quiet};
use tandem_engine::Draft;
use tandem_kernels::cpu::Cpu;
use tandem_model::Model;
use tandem_node::DraftLength::{Auto, Fixed};

use super::contender::Contender;
use super::{default_draft, load, requests, spread};
use crate::report::{Report, Target};

#[derive(Args)]
#[group(id = "distillation")]
pub struct Options {
    /// Folders that `tandem distill` wrote, separated by commas
    #[arg(long, required_if_eq("only", "distilled"), value_delimiter = ',')]
    pub distilled: Vec<PathBuf>,
    /// Their target
    #[arg(long, default_value = crate::TARGET)]
    distilled_for: String,
    /// The prompts are unlike those that they were trained on, so hold them to no target
    #[arg(long)]
    unlike: bool,
}

/// The least speed-up of a new draft over no draft, over lookup and over the 135M model.
const LEAST_GAINS: [f64; 3] = [1.5, 1.0, 1.0];

/// Accept lengths on all the prompts, and one stream's speed on `rounds` of them.
pub async fn run(
    cpu: &Cpu,
    options: &Options,
    prompts: &[String],
    rounds: u32,
    report: &mut Report,
) -> anyhow::Result<()> {
    if options.distilled.is_empty() {
        return Ok(());
    }
    let target = load(cpu, &options.distilled_for, None, None).await?;
    let goal = |is_due: bool, least| {
        if is_due && !options.unlike { Target::AtLeast(least) } else { Target::None }
    };
    let reads_states = |draft: &Draft<Arc<Model<Cpu>>>| {
        draft.model().is_some_and(|model| model.checkpoint.spec.speculator.is_some())
    };
    println!("Distilled drafts for {}, on {} prompts", options.distilled_for, prompts.len());
    let mut drafts = vec![
        ("no draft".to_owned(), Draft::None),
        ("lookup".into(), Draft::Ngram),
        ("the 135M model".into(), Draft::Model(default_draft(cpu).await?)),
    ];
    for folder in &options.distilled {
        let overrides = Overrides { quantize: Some(Quantize::Int5), ..Overrides::default() };
        let path = crate::from_root(folder);
        let draft = Checkpoint::open_with(&path.to_string_lossy(), &overrides, &quiet()).await?;
        let name = folder.display().to_string();
        let lightness = target.checkpoint.weight_bytes as f64 / draft.weight_bytes as f64;
        let is_new = draft.spec.speculator.is_some();
        report.line(
            &format!("the target's bytes over those of {name}"),
            [lightness],
            goal(is_new, 16.0),
        );
        drafts.push((
            name,
            Draft::Model(target.load_draft(std::slice::from_ref(cpu), draft, &quiet())?),
        ));
    }

    let mut of_135m = None;
    let all = requests(&target, prompts)?;
    for (name, draft) in &drafts[2..] {
        let mut node = Contender::new(name, cpu, &target, draft.clone(), Fixed(4))?;
        node.engine.scheduler.set_draft_share(1.0);
        all.iter().for_each(|request| node.submit(request, false));
        while !node.running.is_empty() {
            node.step(None)?;
        }
        let length = report.line(
            &format!("{name}, accept length at 4"),
            [node.accept_length()],
            Target::None,
        );
        match of_135m {
            Some(other) => {
                _ = report.line(
                    "  over the 135M model",
                    [length / other],
                    goal(!reads_states(draft), 1.1),
                )
            }
            None => of_135m = Some(length),
        }
    }

    let nodes =
        drafts.iter().map(|(name, draft)| Contender::new(name, cpu, &target, draft.clone(), Auto));
    let mut nodes = nodes.collect::<anyhow::Result<Vec<_>>>()?;
    let mut rates = Vec::new();
    for request in spread(&all, rounds as usize) {
        rates.push(super::race(&mut nodes, &request)?);
        anyhow::ensure!(
            nodes.iter().all(|node| node.texts == nodes[0].texts),
            "a draft changed an answer"
        );
    }
    println!("One stream, a round for each of {} prompts", rates.len());
    for (index, (node, (_, draft))) in nodes.iter().zip(&drafts).enumerate() {
        report.line(
            &format!("{}, tokens/s", node.name),
            rates.iter().map(|all| all[index]),
            Target::None,
        );
        report.line("  accept length", [node.accept_length()], Target::None);
        for (other, least) in
            LEAST_GAINS.into_iter().enumerate().filter(|_| index >= LEAST_GAINS.len())
        {
            let gains = rates.iter().map(|all| all[index] / all[other]);
            report.line(
                &format!("  over {}", nodes[other].name),
                gains,
                goal(reads_states(draft), least),
            );
        }
    }
    Ok(())
}
