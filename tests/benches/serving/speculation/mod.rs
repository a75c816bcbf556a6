//! What drafts give and cost, on nodes inside this process that take turns step by step. The machine's
//! drift then slows all of them alike.

mod contender;
pub mod distilled;
pub mod drafts;
pub mod load;
pub mod replay;
pub mod rival;
pub mod share;
pub mod simulated;
pub mod trees;

use std::sync::Arc;

use tandem_checkpoint::{Checkpoint, Overrides, Quantize, quiet};
use tandem_domain::Request;
use tandem_kernels::cpu::Cpu;
use tandem_model::Model;
use tandem_tests::REAL_MODEL as DRAFT;

use self::contender::Contender;

/// The most tokens in an answer.
const ANSWER: usize = 128;

/// So many of `items`, evenly spaced.
pub fn spread<T: Clone>(items: &[T], most: usize) -> Vec<T> {
    let count = most.min(items.len());
    (0..count).map(|index| items[index * items.len() / count].clone()).collect()
}

async fn load(
    cpu: &Cpu,
    name: &str,
    quantize: Option<Quantize>,
    logits: Option<usize>,
) -> anyhow::Result<Arc<Model<Cpu>>> {
    let overrides = Overrides { quantize, logits, ..Overrides::default() };
    Ok(Model::load(cpu, Checkpoint::open_with(name, &overrides, &quiet()).await?, &quiet())?)
}

/// As a node loads it with no flags.
async fn default_draft(cpu: &Cpu) -> anyhow::Result<Arc<Model<Cpu>>> {
    load(cpu, DRAFT, Some(Quantize::Int5), None).await
}

/// Each node's tokens a second for one request. The one that is behind takes the next step.
fn race(nodes: &mut [Contender], request: &Request) -> anyhow::Result<Vec<f64>> {
    nodes.iter_mut().for_each(|node| node.submit(request, false));
    while let Some(node) =
        nodes.iter_mut().filter(|node| !node.running.is_empty()).min_by_key(|node| node.tokens)
    {
        node.step(None)?;
    }
    Ok(nodes.iter_mut().map(Contender::take_rate).collect())
}

/// A user's message in SmolLM2's chat template.
pub fn rendered(prompt: &str) -> String {
    format!(
        "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n\
         <|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
    )
}

/// Greedy ones.
fn requests(model: &Model<Cpu>, prompts: &[String]) -> anyhow::Result<Vec<Request>> {
    let tokenizer = tandem_text::Tokenizer::new(&model.checkpoint.text)?;
    let request = |prompt: &String| {
        Ok(Request::new(tokenizer.encode(&rendered(prompt), false, 4096)?, ANSWER))
    };
    prompts.iter().map(request).collect()
}

const AXES: crate::plot::Axes = crate::plot::Axes {
    x: "streams",
    y: "tokens a second / those with no draft",
    is_rising: false,
};
