//! One request's way through the nodes. Dropping the future cancels it on all of them.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use tandem_domain::{NodeId, NoiseKey, TokenId};
use tandem_proto::internal::decode_event::Event as Reply;
use tandem_proto::internal::{DecodeRequest, PrefillRequest, Ticket};
use tandem_proto::v1::generate_event::Event;
use tandem_proto::v1::{Delta, GenerateEvent, Sampling, Started, Token};
use tandem_routing::{Attempts, Setback};
use tokio::sync::{mpsc, oneshot};
use tokio::task::yield_now;
use tokio::time::{Instant, sleep};
use tonic::{Code, Status};

use crate::answer::{Answer, Scores};
use crate::closing::Admitted;
use crate::directory::{Booking, Directory};
use crate::refusal::invalid;
use crate::said::Said;
use crate::validate::{Question, Valid};

/// How long an answer that has lost its decode node waits for one, and how often it looks.
const PATIENCE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(200);
/// Answers of one request that are on the nodes at a time, unless one prompt has more.
const AT_ONCE: u32 = 128;

pub struct Session {
    pub admitted: Admitted,
    pub directory: Arc<Directory>,
    pub disaggregate: bool,
    pub valid: Valid,
    pub events: mpsc::Sender<Result<GenerateEvent, Status>>,
}

impl Session {
    /// Serves the request until it ends or the client stops listening.
    pub async fn run(self) {
        let prompts = stream::iter(0..self.valid.questions.len()).map(Ok);
        let at_once = (AT_ONCE / self.valid.choices).max(1) as usize;
        let outcome = tokio::select! {
            () = self.events.closed() => Ok(()),
            status = self.admitted.overdue() => Err(status),
            outcome = prompts.try_for_each_concurrent(at_once, |index| self.serve(index)) => outcome,
        };
        if let Err(status) = outcome {
            let _ = self.events.send(Err(status)).await;
        }
    }

    /// The first answer to a prompt goes ahead. The others follow it to its node once that has the
    /// prompt's KV, and find it in the prefix cache.
    async fn serve(&self, prompt: usize) -> Result<(), Status> {
        let (has_prompt, home) = oneshot::channel();
        let first =
            Choice { has_prompt: Some(has_prompt), ..Choice::new(self, prompt, 0) }.serve(None);
        let others = async {
            let Ok(home) = home.await else { return Ok(()) };
            // Each copies the prompt, so other work goes between them.
            let choices = stream::iter(1..self.valid.choices)
                .then(|choice| yield_now().map(move |()| Ok(choice)));
            choices
                .try_for_each_concurrent(None, |choice| {
                    Choice::new(self, prompt, choice).serve(Some(&home))
                })
                .await
        };
        try_join(first, others).await.map(drop)
    }
}

/// One answer.
struct Choice<'a> {
    session: &'a Session,
    question: &'a Question,
    /// Among the answers to its prompt, and among all.
    choice: u32,
    number: u32,
    answer: Answer,
    said: Said,
    scores: Scores,
    has_started: bool,
    /// Told the node as soon as it has computed the prompt.
    has_prompt: Option<oneshot::Sender<NodeId>>,
}

impl<'a> Choice<'a> {
    fn new(session: &'a Session, prompt: usize, choice: u32) -> Self {
        let Valid { questions, request, choices, tokenizer, .. } = &session.valid;
        let (question, mut answer) = (&questions[prompt], session.valid.answer.clone());
        answer.key = NoiseKey::new(request.seed, choice, &question.tokens);
        let (number, scores) = (prompt as u32 * choices + choice, Scores::new(tokenizer));
        Self {
            session,
            question,
            choice,
            number,
            answer,
            said: Said::default(),
            scores,
            has_started: false,
            has_prompt: None,
        }
    }

    async fn emit(&self, event: Event) -> Result<(), Status> {
        let event = GenerateEvent { event: Some(event), answer: self.number };
        self.session.events.send(Ok(event)).await.map_err(|_| Status::cancelled("the client left"))
    }

    /// If its decode node is lost, another of the same revision goes on from the last token that
    /// arrived here.
    async fn serve(mut self, home: Option<&NodeId>) -> Result<(), Status> {
        let Session { directory, valid, events, .. } = self.session;
        let mut attempts = Attempts::default();
        let mut nodes = match home.and_then(|id| directory.book_on(id)) {
            Some(decode) => (decode, None),
            None => self.book(&[])?,
        };
        loop {
            let (decode, prefill) = nodes;
            let Err(fault) = self.attempt(&decode, prefill).await else { return Ok(()) };
            // The rest of the request was validated here.
            if fault.code() == Code::InvalidArgument && valid.request.grammar.is_some() {
                return Err(invalid(valid.grammar_param, fault.message()));
            } else if matches!(fault.code(), Code::InvalidArgument | Code::DataLoss)
                || events.is_closed()
            {
                return Err(Status::new(fault.code(), fault.message()));
            }
            let message = format!("{} was lost: {}", decode.id, fault.message());
            let setback =
                if fault.code() == Code::Aborted { Setback::Left } else { Setback::Failed };
            let may_go_on = attempts.may_follow(decode.id.clone(), setback);
            drop(decode);
            if setback == Setback::Failed {
                tracing::warn!("{message}");
            }
            self.said.interrupt();
            let next = if may_go_on { self.book_again(attempts.lost()).await } else { None };
            nodes = next.ok_or_else(|| {
                Status::unavailable(format!("{message}; send the request again with its seed"))
            })?;
        }
    }

    /// Once tokens have come, so have all the prompt's scores.
    fn scores_prompt(&self) -> bool {
        self.session.valid.request.scores_prompt && self.said.tokens.is_empty()
    }

    fn book(&self, avoid: &[NodeId]) -> Result<(Booking, Option<Booking>), Status> {
        let Session { directory, valid, disaggregate, .. } = self.session;
        let (Question { tokens, max_tokens, .. }, said) = (self.question, self.said.tokens.len());
        let lengths = (tokens.len() + said, max_tokens.saturating_sub(said));
        directory.book(&valid.revision, lengths, *disaggregate && !self.scores_prompt(), avoid)
    }

    /// Books none of the `lost` nodes if it can, and else waits for any. One of them will do if it
    /// is listed after a pause, since then only its connection was lost, or it has come back.
    async fn book_again(&self, lost: &[NodeId]) -> Option<(Booking, Option<Booking>)> {
        let (deadline, mut nodes) = (Instant::now() + PATIENCE, self.book(lost));
        while nodes.is_err() && Instant::now() < deadline {
            sleep(PAUSE).await;
            nodes = self.book(lost).or_else(|_| self.book(&[]));
        }
        nodes.ok()
    }

    async fn attempt(&mut self, decode: &Booking, prefill: Option<Booking>) -> Result<(), Status> {
        let message = self.decode_request(decode, prefill.is_some());
        let mut replies = decode.client.clone().decode(message).await?.into_inner();
        let cut_short = || Status::unavailable("its stream ended early");
        let Some(Reply::Accepted(ticket)) = replies.message().await?.and_then(|r| r.event) else {
            return Err(cut_short());
        };
        self.start().await?;
        let prefill_node = prefill.as_ref().map(|prefill| prefill.id.0.clone());

        // Once tokens come, the prefill node is done or of no more use.
        let mut reply = tokio::select! {
            reply = replies.message() => reply?,
            Err(fault) = hand_off(prefill, decode, self, ticket) => return Err(fault),
        };
        let (tokenizer, mut scored) = (&self.session.valid.tokenizer, 1);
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
                    self.has_prompt.take().map(|others| others.send(decode.id.clone()));
                    self.said.note(&step);
                    let has_imported = step.figures.is_some_and(|figures| figures.kv_bytes > 0);
                    match self.answer.extend(step, tokenizer) {
                        (delta, Some(finished)) => break (delta, finished, has_imported),
                        (delta, None) => self.emit(Event::Delta(delta)).await?,
                    }
                }
            }
            reply = replies.message().await?;
        };
        drop(replies);
        (finished.figures, finished.resumptions) = (self.said.figures(), self.said.resumptions);
        finished.prefill_node = prefill_node.filter(|_| has_imported).unwrap_or_default();
        finished.decode_node = decode.id.0.clone();
        if delta != Delta::default() {
            self.emit(Event::Delta(delta)).await?;
        }
        self.emit(Event::Finished(finished)).await
    }

    async fn start(&mut self) -> Result<(), Status> {
        if std::mem::replace(&mut self.has_started, true) {
            return Ok(());
        }
        let (valid, prompt) = (&self.session.valid, &self.question.tokens);
        let started = Started {
            model: valid.name.clone(),
            system_fingerprint: valid.revision.clone(),
            seed: valid.request.seed,
            prompt_tokens: prompt.len() as u32,
            prompt_token_ids: ids(if valid.returns_ids { prompt } else { &[] }),
            prompt_text: self.question.text.clone(),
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
        let (sampling, penalties) = (request.sampling, request.penalties);
        DecodeRequest {
            node: node.id.0.clone(),
            prompt: ids(&self.question.tokens),
            said: self.said.tokens.clone(),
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
        }
    }
}

fn ids(tokens: &[TokenId]) -> Vec<u32> {
    tokens.iter().map(|token| token.0).collect()
}

/// Has the prompt computed on `prefill`, or failing that on `decode`. Only a failure of the decode
/// node is an error.
async fn hand_off(
    prefill: Option<Booking>,
    decode: &Booking,
    choice: &Choice<'_>,
    ticket: Ticket,
) -> Result<(), Status> {
    let Some(mut prefill) = prefill else { return Ok(()) };
    let (node, decode_address) = (prefill.id.0.clone(), decode.address.clone());
    let prompt = [&ids(&choice.question.tokens)[..], &choice.said.tokens].concat();
    let message = PrefillRequest { node, prompt, decode_address, ticket: Some(ticket.clone()) };
    if let Err(fault) = prefill.client.prefill(message).await {
        tracing::warn!(
            "{} failed, so {} computes the prompt: {}",
            prefill.id,
            decode.id,
            fault.message()
        );
        decode.client.clone().end_handoff(ticket).await?;
    }
    Ok(())
}
