//! One request's way through the nodes. Dropping the future cancels it on all of them.

use std::sync::Arc;

use tandem_domain::Request;
use tandem_proto::internal::decode_event::Event as Reply;
use tandem_proto::internal::{DecodeRequest, PrefillRequest, Ticket};
use tandem_proto::v1::generate_event::Event;
use tokio::sync::mpsc;
use tonic::{Code, Status};

use crate::directory::{Booking, Directory};
use crate::validate::Valid;

/// Decode nodes that one request may try.
const ATTEMPTS: usize = 3;

pub type Events = mpsc::Sender<Result<Event, Status>>;

pub struct Session {
    pub directory: Arc<Directory>,
    pub disaggregate: bool,
    pub valid: Valid,
    pub events: Events,
}

impl Session {
    /// Serves the request until it ends or the client stops listening.
    pub async fn run(mut self) {
        let events = self.events.clone();
        tokio::select! {
            () = events.closed() => {}
            outcome = self.serve() => if let Err(status) = outcome {
                let _ = events.send(Err(status)).await;
            }
        }
    }

    async fn emit(&self, event: Event) -> Result<(), Status> {
        self.events.send(Ok(event)).await.map_err(|_| Status::cancelled("the client left"))
    }

    /// A decode node that fails before the first token is replaced by another.
    async fn serve(&mut self) -> Result<(), Status> {
        self.emit(Event::Started(self.valid.started.clone())).await?;
        let mut tried = Vec::new();
        loop {
            let Valid { request, started, .. } = &self.valid;
            let (revision, lengths) =
                (&started.system_fingerprint, (request.prompt.len(), request.max_tokens));
            let (decode, prefill) =
                self.directory.book(revision, lengths, self.disaggregate, &tried)?;
            let Err(fault) = self.attempt(&decode, prefill).await else { return Ok(()) };
            if matches!(fault.code(), Code::InvalidArgument | Code::DataLoss)
                || self.events.is_closed()
            {
                return Err(fault);
            }
            let message = format!("{} failed: {}", decode.id, fault.message());
            tracing::warn!("{message}");
            tried.push(decode.id.clone());
            if self.valid.answer.len > 0 || tried.len() == ATTEMPTS {
                return Err(Status::unavailable(format!(
                    "{message}; send the request again with its seed"
                )));
            }
        }
    }

    async fn attempt(&mut self, decode: &Booking, prefill: Option<Booking>) -> Result<(), Status> {
        let message = decode_request(&self.valid.request, decode, prefill.is_some());
        let prompt = message.prompt.clone();
        let mut replies = decode.client.clone().decode(message).await?.into_inner();
        let cut_short = || Status::unavailable("its stream ended early");
        let Some(Reply::Accepted(ticket)) = replies.message().await?.and_then(|r| r.event) else {
            return Err(cut_short());
        };
        let prefill_node = prefill.as_ref().map(|prefill| prefill.id.0.clone());

        // Once tokens come, the prefill node is done or of no more use.
        let mut reply = tokio::select! {
            reply = replies.message() => reply?,
            Err(fault) = hand_off(prefill, decode, prompt, ticket) => return Err(fault),
        };
        loop {
            let Some(Reply::Tokens(step)) = reply.and_then(|reply| reply.event) else {
                return Err(cut_short());
            };
            let extended = self.valid.answer.extend(step);
            let (delta, finished) =
                extended.map_err(|error| Status::data_loss(error.to_string()))?;
            let Some(mut finished) = finished else {
                self.emit(Event::Delta(delta)).await?;
                reply = replies.message().await?;
                continue;
            };
            drop(replies);
            let has_imported = finished.figures.is_some_and(|figures| figures.kv_bytes > 0);
            finished.prefill_node = prefill_node.filter(|_| has_imported).unwrap_or_default();
            finished.decode_node = decode.id.0.clone();
            self.emit(Event::Delta(delta)).await?;
            return self.emit(Event::Finished(finished)).await;
        }
    }
}

/// Has the prompt computed on `prefill`, or failing that on `decode`. Only a failure of the decode
/// node is an error.
async fn hand_off(
    prefill: Option<Booking>,
    decode: &Booking,
    prompt: Vec<u32>,
    ticket: Ticket,
) -> Result<(), Status> {
    let Some(mut prefill) = prefill else { return Ok(()) };
    let (node, decode_address) = (prefill.id.0.clone(), decode.address.clone());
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

fn decode_request(request: &Request, node: &Booking, expects_kv: bool) -> DecodeRequest {
    DecodeRequest {
        node: node.id.0.clone(),
        prompt: request.prompt.iter().map(|token| token.0).collect(),
        max_tokens: request.max_tokens as u32,
        temperature: request.sampling.temperature,
        top_k: request.sampling.top_k,
        top_p: request.sampling.top_p,
        min_p: request.sampling.min_p,
        seed: request.seed,
        top_logprobs: request.top_logprobs as u32,
        ignore_eos: request.ignore_eos,
        expects_kv,
    }
}
