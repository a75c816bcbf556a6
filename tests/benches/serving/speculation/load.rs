//! A decode node's throughput against its load, with no draft, an adaptive one and fixed lengths.

use std::path::Path;
use std::sync::Arc;

use candle_core::{Device, Tensor};
use tandem_checkpoint::{Checkpoint, Quantize};
use tandem_domain::Request;
use tandem_engine::{Draft, LoadedModels};
use tandem_kernels::cpu::Cpu;
use tandem_node::DraftLength::{Auto, Fixed};
use tempfile::TempDir;

use super::contender::{Contender, Donor};
use super::{ANSWER, AXES, default_draft, load, requests, spread};
use crate::report::{Report, Target};
use crate::{EXPERTS_TARGET, TARGET, plot};

const STREAMS: [usize; 4] = [1, 4, 16, 64];
const LENGTHS: [usize; 3] = [1, 3, 5];
const PROMPTS: usize = 32;

/// Each node's time in a round.
const SECONDS: f64 = 6.0;

/// A checkpoint of the same shape, whose matrices are noise.
fn with_random_weights(checkpoint: &Checkpoint) -> anyhow::Result<TempDir> {
    let folder = TempDir::new()?;
    for name in ["config.json", "tokenizer.json"] {
        std::fs::write(folder.path().join(name), std::fs::read(checkpoint.folder.join(name))?)?;
    }
    let mut tensors =
        candle_core::safetensors::load(checkpoint.folder.join("model.safetensors"), &Device::Cpu)?;
    for tensor in tensors.values_mut().filter(|tensor| tensor.rank() == 2) {
        *tensor =
            Tensor::randn(0.0f32, 0.1, tensor.shape(), &Device::Cpu)?.to_dtype(tensor.dtype())?;
    }
    candle_core::safetensors::save(&tensors, folder.path().join("model.safetensors"))?;
    Ok(folder)
}

/// Each node's tokens a second, with the same requests kept coming.
fn race(
    nodes: &mut [Contender],
    donor: &Donor,
    requests: &[Request],
    streams: usize,
) -> anyhow::Result<Vec<f64>> {
    let mut queues = vec![requests.iter().cycle(); nodes.len()];
    loop {
        let behind =
            nodes.iter_mut().zip(&mut queues).min_by(|a, b| a.0.seconds.total_cmp(&b.0.seconds));
        let Some((node, queue)) = behind.filter(|(node, _)| node.seconds < SECONDS) else {
            return Ok(nodes.iter_mut().map(Contender::take_rate).collect());
        };
        queue.take(streams - node.running.len()).for_each(|request| node.submit(request, true));
        node.step(Some(donor))?;
    }
}

pub async fn run(
    cpu: &Cpu,
    prompts: &[String],
    rounds: u32,
    plots: Option<&Path>,
    report: &mut Report,
) -> anyhow::Result<()> {
    let target = load(cpu, TARGET, None, None).await?;
    let draft = default_draft(cpu).await?;
    let folder = with_random_weights(&draft.checkpoint)?;
    let random = load(cpu, &folder.path().to_string_lossy(), Some(Quantize::Int5), None).await?;
    let mut requests = requests(&target, &spread(prompts, PROMPTS))?;
    fastrand::Rng::with_seed(1).shuffle(&mut requests);
    let model = || Draft::Model(Arc::clone(&draft));
    let donor =
        Donor::new(&LoadedModels::new(vec![cpu.clone()], Arc::clone(&target), model()), &requests)?;
    let node = |name: &str, draft, length| Contender::new(name, cpu, &target, draft, length);
    let mut nodes = vec![
        node("no draft", Draft::None, Auto)?,
        node("auto", model(), Auto)?,
        node("auto, random weights", Draft::Model(random), Auto)?,
    ];
    for length in LENGTHS {
        nodes.push(node(&format!("fixed at {length}"), model(), Fixed(length))?);
    }

    let mut curves = Vec::from_iter(nodes[1..].iter().map(|node| (node.name.clone(), Vec::new())));
    for streams in STREAMS {
        let mut round = |_| {
            let turn = (streams + 1) % requests.len();
            requests.rotate_left(turn);
            race(&mut nodes, &donor, &requests, streams)
        };
        let all = (0..rounds).map(&mut round).collect::<Result<Vec<_>, _>>()?;
        println!("A decode node with {streams} streams, {rounds} rounds");
        report.line("no draft, tokens/s", all.iter().map(|rates| rates[0]), Target::None);
        let mut best = (0.0, 0);
        let over = |a: usize, b: usize| all.iter().map(move |rates| rates[a] / rates[b]);
        for ((name, curve), index) in curves.iter_mut().zip(1..) {
            let is_fixed = name.starts_with("fixed");
            let target = if is_fixed { Target::None } else { Target::AtLeast(0.97) };
            let median = report.line(&format!("{name} / no draft"), over(index, 0), target);
            curve.push((streams as f64, median));
            best = if is_fixed && median > best.0 { (median, index) } else { best };
        }
        report.line("auto / the best fixed length", over(1, best.1), Target::AtLeast(0.95));
    }
    plot::write(plots, "speed-up-cpu.svg", "Measured: SmolLM2-1.7B on a CPU", AXES, &curves)
}

/// A mixture of experts, where a draft token's row wakes more of them, with drafts that gain little or nothing.
pub async fn with_experts(
    cpu: &Cpu,
    prompts: &[String],
    rounds: u32,
    report: &mut Report,
) -> anyhow::Result<()> {
    let target = load(cpu, EXPERTS_TARGET, None, None).await?;
    let draft = load(cpu, EXPERTS_TARGET, Some(Quantize::Int4), None).await?;
    let tokenizer = tandem_text::Tokenizer::new(&target.checkpoint.text)?;
    let request = |prompt: &String| {
        let turn = |role: &str| format!("<|start_of_role|>{role}<|end_of_role|>");
        let chat = format!("{}{prompt}<|end_of_text|>\n{}", turn("user"), turn("assistant"));
        anyhow::Ok(Request::new(tokenizer.encode(&chat, false, 4096)?, ANSWER))
    };
    let mut requests =
        spread(prompts, PROMPTS).iter().map(request).collect::<Result<Vec<_>, _>>()?;
    let model = || Draft::Model(Arc::clone(&draft));
    let donor =
        Donor::new(&LoadedModels::new(vec![cpu.clone()], Arc::clone(&target), model()), &requests)?;
    let node = |name: &str, draft, length| Contender::new(name, cpu, &target, draft, length);
    let mut nodes = [
        node("no draft", Draft::None, Auto)?,
        node("lookup", Draft::Ngram, Auto)?,
        node("itself in int4", model(), Auto)?,
        node("fixed at 3", model(), Fixed(3))?,
    ];
    for streams in [1, 4, 16] {
        let mut round = |_| {
            let turn = (streams + 1) % requests.len();
            requests.rotate_left(turn);
            race(&mut nodes, &donor, &requests, streams)
        };
        let all = (0..rounds).map(&mut round).collect::<Result<Vec<_>, _>>()?;
        println!("{EXPERTS_TARGET} with {streams} streams, {rounds} rounds");
        report.line("no draft, tokens/s", all.iter().map(|rates| rates[0]), Target::None);
        for (index, Contender { name, .. }) in nodes.iter().enumerate().skip(1) {
            let target =
                if name.starts_with("fixed") { Target::None } else { Target::AtLeast(0.97) };
            let ratios = all.iter().map(|rates| rates[index] / rates[0]);
            report.line(&format!("{name} / no draft"), ratios, target);
        }
    }
    Ok(())
}
