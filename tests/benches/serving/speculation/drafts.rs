//! Kinds of draft: how often they are right, and what they add to each precision of the target.

use std::sync::Arc;
use std::time::Instant;

use tandem_checkpoint::Quantize::{Int4, Int5, Int8};
use tandem_domain::{BlockId, Blocks, Chunk, Sampled, Sampler, SeqId};
use tandem_domain::{DraftTree, MAX_BRANCHES, TargetWork, TokenId};
use tandem_engine::{Draft, LoadedModels, ModelRunner};
use tandem_kernels::cpu::Cpu;
use tandem_model::Model;
use tandem_node::DraftLength::Auto;
use tandem_tests::{REAL_MODEL as DRAFT, runner};

use super::contender::Contender;
use super::{default_draft, load, race, requests, spread};
use crate::TARGET;
use crate::report::{Report, Target};

/// A token of an answer, with the model's likeliest there.
type DraftToken = (TokenId, Sampled);

/// The model's draft tokens along prompts and their answers, and the seconds of passes of one row.
fn follow(
    cpu: &Cpu,
    model: Arc<Model<Cpu>>,
    texts: &[(&[TokenId], &[TokenId])],
) -> anyhow::Result<(Vec<DraftToken>, Vec<f64>)> {
    let longest =
        texts.iter().map(|(prompt, answer)| prompt.len() + answer.len()).fold(1, usize::max);
    let blocks = &Vec::from_iter((0..Blocks::covering(longest).0 as u32).map(BlockId));
    let mut engine = ModelRunner::new(
        &LoadedModels::new(vec![cpu.clone()], model, Draft::None),
        longest,
        Blocks(blocks.len()),
    )?;
    let sampler = Sampler::GREEDY;
    let mut draft_tokens = Vec::new();
    let mut times = Vec::new();
    for (prompt, answer) in texts {
        let chunk = Chunk::new(SeqId(0), 0, prompt, blocks);
        let chain = &DraftTree::chain(answer);
        let work = [TargetWork::new(
            chunk,
            chain,
            Some(Sampler { top_logprobs: MAX_BRANCHES, ..sampler }),
        )];
        draft_tokens.extend(answer.iter().copied().zip(runner::verify(&mut engine, &work)));
        for _ in 0..5 {
            let chunk = Chunk { start: prompt.len(), tokens: &answer[..1], ..chunk };
            let began = Instant::now();
            runner::verify(
                &mut engine,
                &[TargetWork::new(chunk, DraftTree::empty(), Some(sampler))],
            );
            times.push(began.elapsed().as_secs_f64());
        }
    }
    Ok((draft_tokens, times))
}

/// Each kind of draft on the target's own greedy answers.
pub async fn acceptance(cpu: &Cpu, prompts: &[String], report: &mut Report) -> anyhow::Result<()> {
    let target = load(cpu, TARGET, None, None).await?;
    let requests = requests(&target, &spread(prompts, 24))?;
    let mut node = Contender::new("", cpu, &target, Draft::None, Auto)?;
    requests.iter().for_each(|request| node.submit(request, false));
    while !node.running.is_empty() {
        node.step(None)?;
    }
    let texts = Vec::from_iter(
        node.texts.iter().zip(&requests).map(|(text, request)| text.split_at(request.prompt.len())),
    );
    for (name, quantize, logits) in [
        ("bf16", None, None),
        ("int8", Some(Int8), None),
        ("int5", Some(Int5), None),
        ("int4", Some(Int4), None),
        ("int5, 32,768 tokens", Some(Int5), Some(32_768)),
        ("int5, 16,384 tokens", Some(Int5), Some(16_384)),
    ] {
        let (draft_tokens, times) = follow(cpu, load(cpu, DRAFT, quantize, logits).await?, &texts)?;
        let percent = |rank: usize| {
            let is_right = |(token, draft_token): &&DraftToken| draft_token.top[rank].0 == *token;
            [100.0 * draft_tokens.iter().filter(is_right).count() as f64
                / draft_tokens.len() as f64]
        };
        println!("The draft in {name}, on {} tokens", draft_tokens.len());
        for rank in 0..MAX_BRANCHES {
            report.line(
                &format!("choice {} is accepted, %", rank + 1),
                percent(rank),
                Target::None,
            );
        }
        report.line("pass of one row, ms", times.iter().map(|seconds| seconds * 1e3), Target::None);
    }
    Ok(())
}

/// One stream on each precision, with no draft, with n-gram drafting and with the default draft.
pub async fn by_precision(
    cpu: &Cpu,
    prompts: &[String],
    rounds: u32,
    report: &mut Report,
) -> anyhow::Result<()> {
    let draft = default_draft(cpu).await?;
    let mut nodes = Vec::new();
    for (name, quantize) in [("bf16", None), ("int8", Some(Int8)), ("int4", Some(Int4))] {
        let target = load(cpu, TARGET, quantize, None).await?;
        for (with, draft) in [
            ("", Draft::None),
            (" with lookup", Draft::Ngram),
            (" with the draft", Draft::Model(draft.clone())),
        ] {
            nodes.push(Contender::new(format!("{name}{with}"), cpu, &target, draft, Auto)?);
        }
    }
    let mut all = Vec::new();
    let requests = requests(&draft, &spread(prompts, rounds as usize))?;
    for request in &requests {
        all.push(race(&mut nodes, request)?);
    }
    println!("One stream, a round for each of {} prompts", requests.len());
    for (index, node) in nodes.iter().enumerate() {
        report.line(
            &format!("{}, tokens/s", node.name),
            all.iter().map(|rates| rates[index]),
            Target::None,
        );
        report.line("  over bf16", all.iter().map(|rates| rates[index] / rates[0]), Target::None);
    }
    Ok(())
}
