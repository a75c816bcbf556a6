//! A node: the real scheduler, admission controller and transfer progress, behind the calls that a
//! real node takes.

use std::collections::BTreeMap;
use std::time::Duration;

use tandem_domain::*;
use tandem_routing::{AttemptFailure, NodeInfo, Report};
use tandem_scheduler::*;

use crate::Flaw;
use crate::model::{END, Kv, LAYERS};
use crate::net::{BROKEN, Call, Ending, Event, Message, Net, Party};

const ALL_LAYERS: PerModel<usize> = PerModel { target: LAYERS, draft: LAYERS };

/// Takes effect between two steps.
enum Command {
    Generate(Box<Request>, bool),
    Export(Vec<TokenId>, Handling, u64),
    Reserve(Call),
    Grant(bool),
    EndImport,
    Remove,
}

/// A sequence, with the router's call that it belongs to.
#[derive(Default)]
struct Lease {
    call: Call,
    /// The call that carries its KV.
    link: Option<Call>,
    /// For an export: its decode node's ticket, and what that node has.
    ticket: Option<(usize, SeqId)>,
    held: PerModel<usize>,
    sending: Option<(Handoff, TransferProgress)>,
}

/// For each sequence and model, the leading tokens that a step has stored.
type Stored = Vec<(SeqId, ModelKind, usize)>;

pub struct Node {
    me: Party,
    pub info: NodeInfo,
    pub scheduler: Scheduler,
    pub admission: AdmissionController,
    kv: PerModel<Kv>,
    mail: Vec<(SeqId, Command)>,
    step: Option<(Plan, Vec<Vec<Sampled>>, Duration, Stored)>,
    leases: BTreeMap<SeqId, Lease>,
    /// The sequences that other nodes' calls bring KV for, and the rights to write it.
    inbound: BTreeMap<Call, SeqId>,
    recv_leases: BTreeMap<SeqId, (Call, Option<(Handoff, TransferProgress)>)>,
    watchers: BTreeMap<Call, (Party, u64)>,
    next_seq: u64,
    is_draining: bool,
    has_left: bool,
    flaw: Option<Flaw>,
    pub pieces: [usize; 2],
}

impl Node {
    pub fn new(me: Party, role: Role, revision: u8, net: &mut Net, flaw: Option<Flaw>) -> Self {
        let rng = &mut net.rng;
        let blocks = PerModel { target: rng.usize(10..24), draft: rng.usize(2..24) };
        let model = DraftModel {
            revision: Digest([9; 32]),
            blocks: Blocks(blocks.draft),
            context: 999,
            is_stepwise: true,
            reads_states: false,
        };
        let scheduler = Scheduler::new(Config {
            revision: Digest([revision; 32]),
            blocks: Blocks(blocks.target),
            max_step_tokens: rng.usize(8..64),
            drafter: Drafter { model: rng.bool().then_some(model), uses_ngram: rng.bool() },
            draft_length: if rng.bool() { DraftLength::Auto } else { DraftLength::Fixed(3) },
            draft_share: [0.1, 0.35, 1.0][rng.usize(..3)],
            end_tokens: vec![END],
        });
        let limits =
            Limits { vocab: 99, context: 999, pool_tokens: Blocks(blocks.target).tokens() };
        let names = vec!["model".into()];
        let name = Digest([revision; 32]).to_string();
        Self {
            me,
            info: NodeInfo { role, names, revision: name, limits },
            admission: AdmissionController::new([3, 99, 99][rng.usize(..3)], scheduler.stats()),
            scheduler,
            kv: PerModel::from_fn(|model| Kv::new(revision, blocks[model])),
            mail: Vec::new(),
            step: None,
            leases: BTreeMap::new(),
            inbound: BTreeMap::new(),
            recv_leases: BTreeMap::new(),
            watchers: BTreeMap::new(),
            next_seq: 0,
            is_draining: false,
            has_left: false,
            flaw,
            pieces: [0; 2],
        }
    }

    pub fn drain(&mut self, net: &mut Net) {
        self.is_draining = true;
        self.deliver(net);
    }

    pub fn handle(&mut self, event: Event, net: &mut Net) {
        match event {
            Event::Message(call, from, message) => self.receive(call, from, message, net),
            Event::StepEnds => {
                let (plan, samples, time, stored) = self.step.take().unwrap();
                stored
                    .into_iter()
                    .for_each(|(seq, model, tokens)| self.send_kv(seq, model, tokens, net));
                self.scheduler.commit(plan, samples, time);
                self.deliver(net);
            }
            _ => {
                self.has_left = true;
                for call in std::mem::take(&mut self.watchers).into_keys() {
                    net.send(
                        call,
                        self.me,
                        Message::End(Ending::AttemptFailure(AttemptFailure::Left)),
                    );
                }
                for seq in Vec::from_iter(self.leases.keys().copied()) {
                    self.end(seq, Ending::AttemptFailure(AttemptFailure::Left), net);
                }
            }
        }
        while self.step.is_none() {
            std::mem::take(&mut self.mail)
                .into_iter()
                .for_each(|(seq, mail)| self.apply(seq, mail, net));
            let plan = self.scheduler.plan();
            self.deliver(net);
            match plan {
                Some(plan) => self.run(plan, net),
                None if self.mail.is_empty() => break,
                None => {}
            }
        }
    }

    fn admit(
        &mut self,
        call: Call,
        from: Party,
        serial: u64,
        work: Work,
        handling: &Handling,
        net: &mut Net,
    ) -> Option<SeqId> {
        self.watchers.values_mut().filter(|w| w.0 == from).for_each(|w| w.1 = w.1.max(serial));
        if self.has_left || self.admission.admit(work, handling).is_err() {
            let setback = if self.has_left { AttemptFailure::Left } else { AttemptFailure::Busy };
            net.send(call, self.me, Message::End(Ending::AttemptFailure(setback)));
            return None;
        }
        self.next_seq += 1;
        let seq = SeqId(self.next_seq);
        self.leases.insert(seq, Lease { call, ..Lease::default() });
        net.send(call, self.me, Message::Accepted(seq));
        Some(seq)
    }

    fn receive(&mut self, call: Call, from: Party, message: Message, net: &mut Net) {
        let own =
            self.leases.iter().find(|(_, lease)| lease.call == call || lease.link == Some(call));
        match (message, own.map(|(seq, _)| *seq)) {
            (Message::Watch, _) if !self.has_left => _ = self.watchers.insert(call, (from, 0)),
            (Message::Decode { request, expects_kv, serial }, _) => {
                let work = Work::request(
                    request.prompt.len() + request.output_token_ids.len(),
                    0,
                    expects_kv,
                );
                let seq = self.admit(call, from, serial, work, &request.handling, net);
                self.mail.extend(seq.map(|seq| (seq, Command::Generate(request, expects_kv))));
            }
            (Message::Prefill { prompt, handling, ticket, serial }, _) => {
                let work = Work::prompt(prompt.len(), 0);
                let Some(seq) = self.admit(call, from, serial, work, &handling, net) else {
                    return;
                };
                self.leases.get_mut(&seq).unwrap().ticket = Some(ticket);
                self.mail.push((seq, Command::Export(prompt, handling, ticket.0 as u64)));
            }
            (Message::EndHandoff, Some(seq)) => self.mail.push((seq, Command::EndImport)),
            (Message::Open(seq), _) => {
                self.inbound.insert(call, seq);
                self.mail.push((seq, Command::Reserve(call)));
            }
            (Message::Grant { held, with_draft }, Some(seq)) => {
                self.leases.get_mut(&seq).unwrap().held = held;
                self.mail.push((seq, Command::Grant(with_draft)));
            }
            (Message::Piece { model, layer, places, pages }, _) => {
                let Some(&seq) = self.inbound.get(&call) else { return };
                let Some((_, Some((handoff, progress)))) = self.recv_leases.get_mut(&seq) else {
                    return self.pieces[1] += 1;
                };
                progress.accept(model, layer, places.clone()).unwrap();
                for (block, page) in handoff.blocks[model][places].iter().zip(pages) {
                    assert_eq!(
                        self.scheduler.holders(model, *block),
                        [seq],
                        "a write after release"
                    );
                    self.kv[model].pages[block.index()][layer] = page;
                }
                self.pieces[0] += 1;
            }
            (Message::End(_), Some(seq)) if self.leases[&seq].call != call => {
                self.end(seq, Ending::LinkFailed, net)
            }
            (Message::End(BROKEN), Some(_)) if self.flaw == Some(Flaw::IgnoresLostRouters) => {}
            (Message::End(_), Some(seq)) => self.end(seq, BROKEN, net),
            (Message::End(_), None) => {
                self.watchers.remove(&call);
                self.mail.extend(self.inbound.remove(&call).map(|seq| (seq, Command::EndImport)));
            }
            _ => {}
        }
    }

    /// Closes a sequence's calls, and releases what it holds.
    fn end(&mut self, seq: SeqId, ending: Ending, net: &mut Net) {
        let Some(Lease { call, link, .. }) = self.leases.remove(&seq) else { return };
        link.into_iter()
            .chain([call])
            .for_each(|call| net.send(call, self.me, Message::End(ending)));
        self.mail.push((seq, Command::Remove));
    }

    fn revoke(&mut self, seq: SeqId, net: &mut Net) -> PerModel<usize> {
        let Some((call, open)) = self.recv_leases.remove(&seq) else { return PerModel::default() };
        net.send(call, self.me, Message::End(BROKEN));
        open.map(|(_, progress)| progress.tokens()).unwrap_or_default()
    }

    fn apply(&mut self, seq: SeqId, command: Command, net: &mut Net) {
        match command {
            Command::Generate(request, expects_kv) => {
                self.scheduler.generate(seq, *request, expects_kv)
            }
            Command::Export(prompt, handling, peer) => {
                self.scheduler.export(seq, prompt, handling, peer)
            }
            Command::Reserve(call) if self.scheduler.reserve(seq) => {
                _ = self.recv_leases.insert(seq, (call, None))
            }
            Command::Reserve(call) => net.send(call, self.me, Message::End(BROKEN)),
            Command::Grant(with_draft) => self.scheduler.grant(seq, with_draft),
            Command::EndImport => {
                let arrived = self.revoke(seq, net);
                self.scheduler.end_import(seq, arrived, Default::default());
            }
            Command::Remove => {
                if self.flaw != Some(Flaw::ForgetsToRevoke) {
                    self.revoke(seq, net);
                }
                self.scheduler.remove(seq);
            }
        }
    }

    fn run(&mut self, mut plan: Plan, net: &mut Net) {
        let Self { scheduler, kv, .. } = &mut *self;
        let mut stored = Stored::new();
        let end = |chunk: &Chunk<'_>| chunk.start + chunk.tokens.len();
        while scheduler.next_round(&mut plan, &mut |_, draft_tokens| draft_tokens.len()) {
            let draft_token = |DraftWork { chunk, propose, sampler, .. }: DraftWork<'_>| {
                let mut state = kv.draft.compute(&chunk);
                let mut draft_tokens = Vec::<Proposal>::new();
                stored.push((chunk.seq, ModelKind::Draft, end(&chunk)));
                for position in end(&chunk)..end(&chunk) + propose {
                    if let Some(last) = draft_tokens.last() {
                        kv.draft.write(&mut state, chunk.blocks, position - 1, last.token);
                    }
                    let token =
                        if net.rng.u8(..4) == 0 { TokenId(1) } else { state.sample(sampler.key) };
                    draft_tokens.push(Proposal { token, confidence: 0.75 });
                }
                draft_tokens
            };
            let proposals = scheduler.draft_work(&plan).into_iter().map(draft_token).collect();
            scheduler.end_round(&mut plan, Some(proposals), Duration::from_millis(2));
        }
        let verify = |TargetWork { chunk, verify, sampler, .. }: TargetWork<'_>| {
            let mut states = vec![kv.target.compute(&chunk)];
            stored.push((chunk.seq, ModelKind::Target, end(&chunk)));
            for (token, position) in verify.iter().zip(end(&chunk)..) {
                states.push(states[states.len() - 1]);
                kv.target.write(states.last_mut().unwrap(), chunk.blocks, position, *token);
            }
            let tokens = states.into_iter().filter_map(|state| Some(state.sample(sampler?.key)));
            tokens.map(|token| Sampled { token, ..Sampled::default() }).collect()
        };
        let samples = scheduler.target_work(&plan).into_iter().map(verify).collect();
        let time = Duration::from_millis(30 + plan.pass().rows as u64 + net.rng.u64(..10));
        net.at(net.now + time.as_secs_f64(), self.me, Event::StepEnds);
        self.step = Some((plan, samples, time, stored));
    }

    fn send_kv(&mut self, seq: SeqId, model: ModelKind, tokens: usize, net: &mut Net) {
        let Some(Lease { link: Some(link), sending: Some((handoff, progress)), .. }) =
            self.leases.get_mut(&seq)
        else {
            return;
        };
        for layer in 0..LAYERS {
            let places = progress.take_ready(model, layer, tokens);
            let read = |block: &BlockId| {
                assert!(
                    self.scheduler.holders(model, *block).contains(&seq),
                    "a read after release"
                );
                self.kv[model].pages[block.index()][layer]
            };
            if !places.is_empty() {
                let pages = handoff.blocks[model][places.clone()].iter().map(read).collect();
                net.send(*link, self.me, Message::Piece { model, layer, places, pages });
            }
        }
        if ModelKind::ALL.into_iter().all(|model| progress.is_complete(model)) {
            self.end(seq, Ending::Done, net);
        }
    }

    fn deliver(&mut self, net: &mut Net) {
        self.admission.update(self.scheduler.stats());
        let report = Report {
            forecast: self.admission.forecast(),
            changes: self.scheduler.cache_changes(),
            is_draining: self.is_draining,
            ..Report::default()
        };
        for (call, (_, serial)) in &self.watchers {
            let report = (self.info.clone(), Report { serial: *serial, ..report.clone() });
            net.send(*call, self.me, Message::Report(report.into()));
        }
        while let Some((seq, output)) = self.scheduler.poll() {
            match (output, self.leases.get_mut(&seq)) {
                (Output::Reserved(handoff), _) => {
                    let (call, open) = self.recv_leases.get_mut(&seq).unwrap();
                    let held = handoff.computed;
                    let with_draft = handoff.goal.draft > 0;
                    net.send(*call, self.me, Message::Grant { held, with_draft });
                    let progress = TransferProgress::new(ALL_LAYERS, held, handoff.goal);
                    *open = Some((handoff, progress));
                }
                (Output::Ask, Some(Lease { link, ticket: Some((node, ticket)), .. })) => {
                    *link = Some(net.open(self.me, Party::Node(*node), Message::Open(*ticket)));
                }
                (Output::Exporting(handoff), Some(lease)) => {
                    let progress = TransferProgress::new(ALL_LAYERS, lease.held, handoff.goal);
                    let computed = handoff.computed;
                    lease.sending = Some((handoff, progress));
                    ModelKind::ALL
                        .into_iter()
                        .for_each(|model| self.send_kv(seq, model, computed[model], net));
                }
                (Output::Exported(_), _) => self.end(seq, Ending::Done, net),
                (Output::Tokens { tokens, finish, .. }, Some(lease)) => {
                    net.send(
                        lease.call,
                        self.me,
                        Message::Tokens(tokens.iter().map(|s| s.token).collect()),
                    );
                    finish.into_iter().for_each(|_| self.end(seq, Ending::Done, net));
                }
                (output, lease) => assert!(lease.is_none(), "{output:?}"),
            }
        }
    }
}
