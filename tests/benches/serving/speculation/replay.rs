//! Conversations in which a model edits a file turn by turn: as they first come, under another salt, and replayed.

use tandem_domain::{DEFAULT_DRAFT_HISTORY, Digest, Request};
use tandem_engine::Draft;
use tandem_kernels::cpu::Cpu;
use tandem_node::Settings;
use tandem_text::Tokenizer;

use super::contender::{Contender, SETTINGS};
use super::{default_draft, load, race, rendered};
use crate::TARGET;
use crate::report::{Report, Target};

const CONVERSATIONS: [[&str; 3]; 2] = [
    [
        "Write a Python class Inventory with methods to add an item, remove an item and count all items. Reply with the code only.",
        "Rename the class to Warehouse. Reply with the whole code only.",
        "Make the method that removes an item return True or False. Reply with the whole code only.",
    ],
    [
        "Write a JSON config for a web server with a host, a port, TLS files, two routes and a log level. Reply with the JSON only.",
        "Change the port to 9443. Reply with the whole JSON only.",
        "Add a third route for /health. Reply with the whole JSON only.",
    ],
];
const ANSWER: usize = 200;
/// The rate with no draft does not depend on the text, so that node answers only so many tokens of each turn.
const PLAIN_ANSWER: usize = 12;

/// For each turn, the tokens and the seconds with the draft, and the rate with none.
fn converse(
    nodes: &mut [Contender; 2],
    tokenizer: &Tokenizer,
    salt: &str,
) -> anyhow::Result<Vec<[f64; 3]>> {
    let [plain, drafting] = nodes;
    let mut turns = Vec::new();
    for [first, later @ ..] in CONVERSATIONS {
        let later = later
            .map(|text| format!("\n<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"));
        let mut prompt = Vec::new();
        for text in [rendered(first)].into_iter().chain(later) {
            prompt.extend(tokenizer.encode(&text, false, 4096)?);
            let mut request = Request::new(prompt.clone(), PLAIN_ANSWER);
            let plain_rate = race(std::slice::from_mut(plain), &request)?[0];
            request.max_tokens = ANSWER;
            request.handling.salt = Digest::of("salt", [salt]);
            let rate = race(std::slice::from_mut(drafting), &request)?[0];
            let text = drafting.texts.last().expect("it has answered");
            let tokens = (text.len() - prompt.len()) as f64;
            turns.push([tokens, tokens / rate, plain_rate]);
            prompt.clone_from(text);
        }
    }
    Ok(turns)
}

pub async fn run(cpu: &Cpu, report: &mut Report) -> anyhow::Result<()> {
    let target = load(cpu, TARGET, None, None).await?;
    let tokenizer = Tokenizer::new(&target.checkpoint.text)?;
    let draft = Draft::Model(default_draft(cpu).await?);
    let mut nodes = [
        Contender::with("", cpu, &target, Draft::None, SETTINGS)?,
        Contender::with(
            "",
            cpu,
            &target,
            draft,
            Settings { draft_history: DEFAULT_DRAFT_HISTORY, ..SETTINGS },
        )?,
    ];
    let mut lengths = Vec::new();
    for (name, salt, goal) in [
        ("the first time", "a", Target::None),
        ("again under another salt", "b", Target::None),
        ("replayed under the first salt", "a", Target::AtLeast(4.0)),
    ] {
        let before = nodes[1].decoded();
        let turns = converse(&mut nodes, &tokenizer, salt)?;
        let after = nodes[1].decoded();
        println!("Conversations that edit a file, {name}: {} tokens", after[0] - before[0]);
        let plain_seconds: f64 =
            turns.iter().map(|[tokens, _, plain_rate]| tokens / plain_rate).sum();
        let seconds: f64 = turns.iter().map(|[_, seconds, _]| seconds).sum();
        report.line("no draft, tokens/s", turns.iter().map(|turn| turn[2]), Target::None);
        report.line("with the draft / without", [plain_seconds / seconds], goal);
        lengths.push(report.line(
            "accept length",
            [(after[0] - before[0]) / (after[1] - before[1])],
            Target::None,
        ));
    }
    let gain = |pass: usize| [lengths[pass] / lengths[0]];
    report.line("accept length: replayed / the first time", gain(2), Target::None);
    report.line("accept length: another salt / the first time", gain(1), Target::AtMost(1.1));
    Ok(())
}
