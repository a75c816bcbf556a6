//! One answer's way through the nodes.

use std::time::Duration;

use tandem_domain::{NodeId, NoiseKey, TokenId};
use tandem_proto::internal::decode_event::Event as Reply;
use tandem_proto::internal::{DecodeEvent, DecodeRequest, Done, PrefillRequest, Ticket};
use tandem_proto::v1::generate_event::Event;
use tandem_proto::v1::{Delta, GenerateEvent, Sampling, Started, Token};
use tandem_routing::{AttemptFailure, Attempts, Job};
use tandem_telemetry::{Kind, Origin};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};
use tonic::{Code, Status, Streaming};

use crate::answer::{Answer, Scores};
use crate::directory::Booking;
use crate::observation::{Observation, Pace, error_type};
use crate::output_so_far::OutputSoFar;
use crate::refusal::{POISON, invalid, overloaded, retry_after, with_reason};
use crate::session::Session;
use crate::validate::{Question, Valid};

/// How long an answer that has lost its decode node waits for one, and how often it looks.
const PATIENCE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(200);

/// Why an attempt ended early.
enum Fault {
    Decode(Status),
    /// It has no room. No other fault of a prefill node ends an attempt.
    Prefill(Status),
}

impl From<Status> for Fault {
    fn from(status: Status) -> Self {
        Self::Decode(status)
    }
}

/// One answer.
pub struct Choice<'a> {
    session: &'a Session,
    question: &'a Question,
    /// Among the answers to its prompt, and among all.
    choice: u32,
    number: u32,
    answer: Answer,
    output_token_ids: OutputSoFar,
    scores: Scores,
    pace: Pace,
    has_started: bool,
    /// A prefill node has failed under it. It may be the cause, so it gets no other.
    has_lost_helper: bool,
    /// Told the node as soon as it has computed the prompt.
    has_prompt: Option<oneshot::Sender<NodeId>>,
}

impl<'a> Choice<'a> {
    pub fn new(
        session: &'a Session,
        prompt: usize,
        choice: u32,
        has_prompt: Option<oneshot::Sender<NodeId>>,
    ) -> Self {
        let Valid { questions, request, choices, tokenizer, .. } = &session.valid;
        let question = &questions[prompt];
        let mut answer = session.valid.answer.clone();
        answer.key = NoiseKey::new(request.seed, choice, &question.tokens);
        let number = prompt as u32 * choices + choice;
        let scores = Scores::new(tokenizer);
        Self {
            session,
            question,
            choice,
            number,
            answer,
            output_token_ids: OutputSoFar::default(),
            scores,
            pace: None,
            has_started: false,
            has_lost_helper: false,
            has_prompt,
        }
    }

    async fn emit(&self, event: Event) -> Result<(), Status> {
        let event = GenerateEvent { event: Some(event), answer: self.number };
        self.session.events.send(Ok(event)).await.map_err(|_| Status::cancelled("the client left"))
    }

    /// If its decode node is lost, another of the same revision goes on from the last token that
    /// arrived here.
    pub async fn serve(mut self, home: Option<&NodeId>) -> Result<(), Status> {
        let Session { directory, valid, events, observation, .. } = self.session;
        let mut attempts = Attempts::default();
        let mut origin = self.begin("attempt");
        let mut nodes = match home.and_then(|id| directory.book_on(id, &self.job(&[]))) {
            Some(decode) => (decode, None),
            None if self.number == 0 => self.book(&[])?,
            None => self.book_again(&[]).await?,
        };
        loop {
            let (decode, prefill) = nodes;
            let helper = prefill.as_ref().map(|prefill| prefill.place.node.clone());
            let (fault, node) = match self.attempt(&origin, &decode, prefill).await {
                Ok(()) => return Ok(()),
                Err(Fault::Decode(fault)) => (fault, decode.place.node.clone()),
                Err(Fault::Prefill(fault)) => (fault, helper.expect("it was asked")),
            };
            drop(decode);
            origin.span.fail(error_type(&fault), fault.code().description());
            // The rest of the request was validated here.
            if fault.code() == Code::InvalidArgument && valid.request.grammar.is_some() {
                return Err(invalid(valid.grammar_param, fault.message()));
            } else if matches!(fault.code(), Code::InvalidArgument | Code::DataLoss)
                || events.is_closed()
            {
                return Err(Status::new(fault.code(), fault.message()));
            }
            if let Some(wait) = retry_after(&fault) {
                let may_go_on = attempts.may_follow(node, AttemptFailure::Busy);
                let next = may_go_on.then(|| self.book(attempts.lost()).ok()).flatten();
                nodes = next.ok_or_else(|| overloaded(fault.message(), wait))?;
                origin = self.begin("attempt");
                continue;
            }
            let message = format!("{node} was lost: {}", fault.message());
            let setback = if fault.code() == Code::Aborted {
                AttemptFailure::Left
            } else {
                AttemptFailure::Failed
            };
            if setback == AttemptFailure::Failed {
                tracing::warn!(request_id = &*origin.id, "{message}");
                observation.note_failover();
            }
            origin = self.begin("failover");
            origin.span.text("tandem.lost_node", &node.0);
            origin.span.number("tandem.resumed_at", self.output_token_ids.tokens.len() as u64);
            self.output_token_ids.interrupt();
            attempts.note_length(self.output_token_ids.tokens.len());
            if !attempts.may_follow(node, setback) {
                let message = format!("{message}; too many nodes were lost under this request");
                return Err(with_reason(Status::unavailable(message), POISON));
            }
            nodes = self.book_again(attempts.lost()).await.map_err(|_| {
                Status::unavailable(format!("{message}; send the request again with its seed"))
            })?;
        }
    }

    /// The span of one attempt, with any wait for its nodes.
    fn begin(&self, name: &'static str) -> Origin {
        let origin = self.session.observation.origin.child(name, Kind::Client);
        origin.span.number("tandem.answer", self.number.into());
        origin
    }

    /// Once tokens have come, so have all the prompt's scores.
    fn scores_prompt(&self) -> bool {
        self.session.valid.request.scores_prompt && self.output_token_ids.tokens.is_empty()
    }

    fn job<'b>(&'b self, avoid: &'b [NodeId]) -> Job<'b> {
        let Question { tokens, marks, max_tokens, .. } = self.question;
        let output_token_ids = self.output_token_ids.tokens.len();
        Job {
            revision: &self.session.valid.revision,
            prompt: tokens.len() + output_token_ids,
            marks,
            answer: max_tokens.saturating_sub(output_token_ids),
            takes_kv: !self.scores_prompt() && !self.has_lost_helper,
            avoid,
        }
    }

    fn book(&self, avoid: &[NodeId]) -> Result<(Booking, Option<Booking>), Status> {
        self.session.directory.book(&self.job(avoid))
    }

    /// Books none of the `lost` nodes if it can, and else waits for any. One of them will do if it
    /// is listed after a pause, since then only its connection was lost, or it has come back.
    async fn book_again(&self, lost: &[NodeId]) -> Result<(Booking, Option<Booking>), Status> {
        let deadline = Instant::now() + PATIENCE;
        let mut nodes = self.book(lost);
        while nodes.is_err() && Instant::now() < deadline {
            sleep(PAUSE).await;
            nodes = self.book(lost).or_else(|_| self.book(&[]));
        }
        nodes
    }

    async fn attempt(
        &mut self,
        origin: &Origin,
        decode: &Booking,
        prefill: Option<Booking>,
    ) -> Result<(), Fault> {
        origin.span.text("tandem.decode_node", &decode.place.node.0);
        let message = origin.call(self.decode_request(decode, prefill.is_some()));
        let mut replies = decode.client.clone().decode(message).await?.into_inner();
        let Some(Reply::Accepted(ticket)) = replies.message().await?.and_then(|r| r.event) else {
            return Err(cut_short().into());
        };
        let prefill_node = prefill.as_ref().map(|prefill| prefill.place.node.0.clone());
        let mut handoff = None;
        if let Some(mut prefill) = prefill {
            origin.span.text("tandem.prefill_node", &prefill.place.node.0);
            let message = origin.call(self.prefill_request(&prefill, decode, &ticket));
            match prefill.client.prefill(message).await {
                Err(fault) if retry_after(&fault).is_some() => return Err(Fault::Prefill(fault)),
                call => handoff = Some((prefill, call.map(tonic::Response::into_inner))),
            }
        }
        self.start().await?;

        // Once tokens come, the prefill node is done or of no more use.
        let first = tokio::select! {
            reply = replies.message() => reply?,
            Err(fault) = hand_off(handoff, decode, ticket, &self.session.observation, &mut self.has_lost_helper) => return Err(fault.into()),
        };
        self.relay(first, replies, &decode.place.node, prefill_node).await?;
        let figures = self.output_token_ids.figures().unwrap_or_default();
        origin.span.number("tandem.cached_tokens", figures.cached_tokens.into());
        origin.span.number("tandem.kv_bytes", figures.kv_bytes);
        origin.span.number("tandem.drafted_tokens", figures.drafted_tokens.into());
        origin.span.number("tandem.accepted_tokens", figures.accepted_tokens.into());
        Ok(())
    }

    /// Passes a decode node's replies on, up to the last.
    async fn relay(
        &mut self,
        mut reply: Option<DecodeEvent>,
        mut replies: Streaming<DecodeEvent>,
        decode: &NodeId,
        prefill_node: Option<String>,
    ) -> Result<(), Status> {
        let tokenizer = &self.session.valid.tokenizer;
        let mut scored = 1;
        let (delta, mut finished, has_imported) = loop {
            match reply.and_then(|reply| reply.event).ok_or_else(cut_short)? {
                Reply::Accepted(_) => return Err(cut_short()),
                Reply::Scores(scores) => {
                    // An earlier attempt may have given some of them.
                    let known = self.scores.len.saturating_sub(scored);
                    scored += scores.tokens.len();
                    self.score(scores.tokens.into_iter().skip(known).collect()).await?;
                }
                Reply::Tokens(step) => {
                    self.has_prompt.take().map(|others| others.send(decode.clone()));
                    self.output_token_ids.note(&step);
                    let has_imported = step.figures.is_some_and(|figures| figures.kv_bytes > 0);
                    let (delta, finished) = self.answer.extend(step, tokenizer);
                    self.session.observation.note_tokens(&mut self.pace, delta.tokens.len());
                    match finished {
                        Some(finished) => break (delta, finished, has_imported),
                        None => self.emit(Event::Delta(delta)).await?,
                    }
                }
            }
            reply = replies.message().await?;
        };
        drop(replies);
        finished.figures = self.output_token_ids.figures();
        finished.resumptions = self.output_token_ids.resumptions;
        finished.prefill_node = prefill_node.filter(|_| has_imported).unwrap_or_default();
        finished.decode_node = decode.0.clone();
        if delta != Delta::default() {
            self.emit(Event::Delta(delta)).await?;
        }
        self.session.observation.note_finished(self.pace, &finished);
        self.emit(Event::Finished(finished)).await
    }

    async fn start(&mut self) -> Result<(), Status> {
        if std::mem::replace(&mut self.has_started, true) {
            return Ok(());
        }
        let _ = self.session.is_taken.set(());
        let valid = &self.session.valid;
        let prompt = &self.question.tokens;
        let started = Started {
            model: valid.name.clone(),
            system_fingerprint: valid.revision.clone(),
            seed: valid.request.seed,
            prompt_tokens: prompt.len() as u32,
            prompt_token_ids: ids(if valid.returns_ids { prompt } else { &[] }),
            prompt_text: self.question.text.clone(),
            unused_parameters: valid.unused.0.clone(),
        };
        self.emit(Event::Started(started)).await?;
        self.score(vec![Token { id: prompt[0].0, ..Token::default() }]).await
    }

    async fn score(&mut self, tokens: Vec<Token>) -> Result<(), Status> {
        let Valid { returns_scores, tokenizer, .. } = &self.session.valid;
        if !returns_scores || tokens.is_empty() {
            return Ok(());
        }
        let scores = self.scores.extend(tokens, self.question, tokenizer);
        self.emit(Event::PromptLogprobs(scores)).await
    }

    fn decode_request(&self, node: &Booking, expects_kv: bool) -> DecodeRequest {
        let request = &self.session.valid.request;
        let sampling = request.sampling;
        let penalties = request.penalties;
        DecodeRequest {
            node: node.place.node.0.clone(),
            prompt: ids(&self.question.tokens),
            output_token_ids: self.output_token_ids.tokens.clone(),
            max_tokens: self.question.max_tokens as u32,
            min_tokens: request.min_tokens as u32,
            sampling: Some(Sampling {
                temperature: Some(sampling.temperature),
                top_k: Some(sampling.top_k),
                top_p: Some(sampling.top_p),
                min_p: Some(sampling.min_p),
                repetition_penalty: Some(penalties.repetition),
                presence_penalty: penalties.presence,
                frequency_penalty: penalties.frequency,
            }),
            logit_bias: request.logit_bias.iter().map(|(token, bias)| (token.0, *bias)).collect(),
            grammar: request.grammar.clone(),
            seed: request.seed,
            choice: self.choice,
            top_logprobs: request.top_logprobs as u32,
            scores_prompt: self.scores_prompt(),
            ignore_eos: request.ignore_eos,
            stop_tokens: ids(&request.stop_tokens),
            expects_kv,
            handling: node.handling(&request.handling, self.session.is_taken.initialized()),
        }
    }

    fn prefill_request(&self, node: &Booking, decode: &Booking, ticket: &Ticket) -> PrefillRequest {
        let Session { valid, is_taken, .. } = self.session;
        PrefillRequest {
            node: node.place.node.0.clone(),
            prompt: [&ids(&self.question.tokens)[..], &self.output_token_ids.tokens].concat(),
            decode_address: decode.address.clone(),
            ticket: Some(ticket.clone()),
            handling: node.handling(&valid.request.handling, is_taken.initialized()),
        }
    }
}

fn cut_short() -> Status {
    Status::unavailable("its stream ended early")
}

fn ids(tokens: &[TokenId]) -> Vec<u32> {
    tokens.iter().map(|token| token.0).collect()
}

/// Waits for a prefill node's call to end. If that fails, `decode` computes the prompt. Only a failure of the
/// decode node is an error.
async fn hand_off(
    handoff: Option<(Booking, Result<Streaming<Done>, Status>)>,
    decode: &Booking,
    ticket: Ticket,
    observation: &Observation,
    has_lost_helper: &mut bool,
) -> Result<(), Status> {
    let Some((prefill, call)) = handoff else { return Ok(()) };
    let Err(fault) = async { call?.message().await?.ok_or_else(cut_short) }.await else {
        return Ok(());
    };
    let from = &prefill.place.node;
    let to = &decode.place.node;
    let request_id = &*observation.origin.id;
    tracing::warn!(request_id, "{from} failed, so {to} computes the prompt: {}", fault.message());
    if fault.code() != Code::Aborted {
        observation.note_failed_handoff();
    }
    match fault.code() {
        Code::FailedPrecondition => prefill.note_broken_link(decode),
        Code::Aborted => {}
        _ => *has_lost_helper = true,
    }
    decode.client.clone().end_handoff(ticket).await.map(drop)
}
