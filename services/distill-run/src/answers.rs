//! Has the target answer the prompts, and keeps each answer as a sample.

use std::collections::BTreeMap;

use anyhow::bail;
use tandem_distill::{Folder, Recipe, Sample, Set};
use tandem_domain::{Blocks, GroupId, Request, SeqId, TokenId};
use tandem_engine::LoadedModels;
use tandem_kernels::Ops;
use tandem_kv_cache::BlockTable;
use tandem_node::{Engine, Output, Settings};

use crate::Observer;
use crate::prompts::{Chat, Prompts};

/// Answers that are written at a time.
pub const STREAMS: usize = 48;
/// If there is time, each prompt is answered again at these temperatures, which gives other answers.
const TEMPERATURES: [f32; 4] = [0.0, 0.8, 0.8, 0.8];

/// A request that is being answered.
struct Answer {
    set: Set,
    /// With the temperature for its further turns.
    chat: Option<(Chat, f32)>,
    sample: Sample,
}

struct Writer<'a, B: Ops> {
    engine: Engine<B>,
    hidden_size: usize,
    top_logprobs: usize,
    prompts: &'a Prompts,
    folder: &'a mut Folder,
    running: BTreeMap<SeqId, Answer>,
    /// Chats that were begun, and requests.
    asked: u64,
    requests: u64,
    /// Turns that could not be asked, and the reason for the first.
    skipped: Option<(u64, anyhow::Error)>,
    has_room: bool,
}

/// Goes on until the prompts, the disk or the time `until` is at an end.
pub fn write<B: Ops>(
    mut loaded: LoadedModels<B>,
    blocks: Blocks,
    recipe: &Recipe,
    prompts: &Prompts,
    folder: &mut Folder,
    until: f64,
    observer: &mut impl Observer,
) -> anyhow::Result<()> {
    loaded.aux_hidden_layers = recipe.aux_hidden_layers();
    let mut writer = Writer {
        engine: Settings { keeps_finished: true, ..Settings::untimed(blocks, ROWS, 1) }
            .engine(&loaded)?,
        hidden_size: loaded.target.checkpoint.spec.hidden_size,
        top_logprobs: recipe.top_logprobs(),
        asked: folder.asked(),
        requests: folder.asked(),
        prompts,
        folder,
        running: BTreeMap::new(),
        skipped: None,
        has_room: true,
    };
    // They end in any order, so a resumed run may repeat one.
    let unanswered = prompts.held_out.iter().skip(writer.folder.count(Set::HeldOut) as usize);
    let mut held_out = unanswered.cloned();
    let laps =
        TEMPERATURES.into_iter().flat_map(|heat| prompts.chats().map(move |chat| (chat, heat)));
    let mut chats = laps.skip(writer.asked as usize);
    let began = writer.folder.seconds();
    let earlier = writer.folder.count(Set::Training);
    while writer.folder.seconds() < until && writer.has_room {
        // A prompt that is begun at the very end would get no answer.
        let answers = (writer.folder.count(Set::Training) - earlier) as f64;
        let pause = (writer.folder.seconds() - began) / answers.max(1.0) * STREAMS as f64 / 3.0;
        let is_closing = answers >= STREAMS as f64 && writer.folder.seconds() + pause > until;
        while writer.running.len() < STREAMS && !is_closing {
            if let Some(request) =
                writer.requests.is_multiple_of(4).then(|| held_out.next()).flatten()
            {
                writer.submit(request, Set::HeldOut, None);
            } else if let Some((chat, temperature)) = chats.next() {
                writer.asked += 1;
                writer.ask(chat?, temperature);
            } else if let Some(request) = held_out.next() {
                writer.submit(request, Set::HeldOut, None);
            } else {
                break;
            }
        }
        if !writer.step()? {
            break;
        }
        observer.answering(writer.folder);
    }
    writer.close(observer)
}

impl<B: Ops> Writer<'_, B> {
    /// Begins a chat's next turn.
    fn ask(&mut self, mut chat: Chat, temperature: f32) {
        match self.prompts.next(&mut chat) {
            Ok(request) if self.prompts.is_held_out(&request) => {}
            Ok(mut request) => {
                request.sampling.temperature = temperature;
                request.seed = self.requests;
                self.submit(request, Set::Training, Some((chat, temperature)));
            }
            Err(_) if temperature > 0.0 => {}
            Err(cause) => self.skipped.get_or_insert((0, cause)).0 += 1,
        }
    }

    fn submit(&mut self, request: Request, set: Set, chat: Option<(Chat, f32)>) {
        let seq = SeqId(self.requests);
        let tokens = request.prompt.iter().map(|id| id.0).collect();
        let sample = Sample { tokens, prompt: request.prompt.len(), ..Sample::default() };
        self.running.insert(seq, Answer { set, chat, sample });
        self.engine.generate(
            seq,
            Request { top_logprobs: self.top_logprobs, ..request },
            None,
            false,
        );
        self.requests += 1;
    }

    /// Says whether there was anything to do.
    fn step(&mut self) -> anyhow::Result<bool> {
        let Some(plan) = self.engine.scheduler.schedule() else { return Ok(false) };
        self.engine.run(plan)?;
        while let Some((seq, output)) = self.engine.scheduler.poll() {
            let (Output::Tokens { tokens, finish, .. }, Some(answer)) =
                (output, self.running.get_mut(&seq))
            else {
                bail!(
                    "the model gave logits that are not finite; check its weights, or leave out --quantize"
                );
            };
            for sampled in tokens {
                answer.sample.tokens.push(sampled.token.0);
                answer.sample.top.extend(sampled.top.iter().map(|(id, logprob)| (id.0, *logprob)));
            }
            if let Some(Answer { chat: Some((mut chat, temperature)), sample, .. }) =
                finish.map(|_| self.keep(seq)).transpose()?.flatten()
                && !chat.is_over()
            {
                let answer = sample.tokens[sample.prompt..].iter().copied().map(TokenId);
                self.prompts.hear(&mut chat, &Vec::from_iter(answer));
                self.ask(chat, temperature);
            }
        }
        Ok(true)
    }

    /// Stores an answer with its hidden states, and only then frees its blocks.
    fn keep(&mut self, seq: SeqId) -> anyhow::Result<Option<Answer>> {
        let Some(mut answer) = self.running.remove(&seq) else { return Ok(None) };
        let Sample { tokens, prompt, states, .. } = &mut answer.sample;
        let table = self.engine.scheduler.block_table(seq, GroupId::PRIMARY);
        // An unfinished answer may not have begun, or may have been preempted.
        let is_whole =
            |table: &&BlockTable| tokens.len() > *prompt && table.computed() == tokens.len() - 1;
        let Some(table) = table.filter(is_whole) else { return Ok(None) };
        *states = self.engine.executor.read_states(table, self.hidden_size)?;
        self.engine.scheduler.remove(seq);
        self.has_room &= self.folder.add(answer.set, &answer.sample, self.asked)?;
        Ok(Some(answer))
    }

    /// Keeps the unfinished answers as far as they have come.
    fn close(mut self, observer: &mut impl Observer) -> anyhow::Result<()> {
        for seq in Vec::from_iter(self.running.keys().copied()) {
            self.keep(seq)?;
        }
        observer.answered(self.folder);
        if let Some((count, cause)) = self.skipped {
            observer.warn(&format!("{count} prompts were passed over; in the first, {cause}"));
        }
        if !self.has_room {
            observer.warn("the disk is nearly full, so training begins early, with fewer answers");
        }
        Ok(())
    }
}

/// The most rows in a step of the target.
pub(crate) const ROWS: usize = 512;
