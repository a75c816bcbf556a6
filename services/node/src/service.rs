//! The gRPC service that routers call.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tandem_domain::{RequestError, Role, SeqId, TokenId, Work};
use tandem_engine::LogitsProcessor;
use tandem_placement::Terms;
use tandem_proto::internal::decode_event::Event as Reply;
use tandem_proto::internal::{DecodeEvent, DecodeRequest, Description, Done, NodeRef};
use tandem_proto::internal::{PrefillRequest, Report, Ticket, node_server};
use tandem_proto::v1::{NodeStatus, PromptLogprobs};
use tandem_scheduler::{Busy, Output};
use tandem_telemetry::Origin;
use tandem_text::TextError;
use tandem_transfer::TransferError;
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;
use tokio_stream::{Stream, StreamExt};
use tonic::{Request, Response, Status};

use crate::export::ExportError;
use crate::shared::{Command, Event, Lease, Shared};
use crate::timelines::Timeline;
use crate::{GrammarCompiler, Health, export, health, wire};

/// The least time between two reports to one router.
const REPORT_GAP: Duration = Duration::from_millis(50);

type Replies<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

pub struct Service {
    pub shared: Arc<Shared>,
    pub role: Role,
    /// The parts of the status that never change.
    pub identity: NodeStatus,
    pub description: Description,
    pub grammar_compiler: Arc<GrammarCompiler>,
    pub terms: watch::Receiver<Terms>,
}

impl Service {
    fn expect(&self, id: &str, role: Role) -> Result<(), Status> {
        if id == self.shared.id.0 && role == self.role {
            return Ok(());
        }
        Err(Status::unavailable(format!("this is {}, not the {role} node {id}", self.shared.id)))
    }

    /// Checks a call that brings work. A draining node still takes it, since routers send it only what has to stay with its revision.
    fn admit(&self, id: &str, role: Role) -> Result<(), Status> {
        self.expect(id, role)?;
        self.shared.health.borrow().interruption().map_or(Ok(()), Err)
    }

    /// The request that a call is for.
    fn hear<T>(&self, call: &Request<T>) -> Origin {
        let origin = Origin::read(call.metadata().as_ref());
        let request_id = &*origin.id;
        let node = &self.shared.id;
        tracing::debug!(
            request_id,
            trace_id = origin.span.trace_id(),
            "{node} is asked to {}",
            self.role
        );
        origin
    }

    /// Completes when running work has to be given up.
    fn interruption(&self) -> impl Future<Output = Status> + use<> {
        health::first(self.shared.health.subscribe(), Health::interruption)
    }

    async fn shape(
        &self,
        request: tandem_domain::Request,
    ) -> Result<(tandem_domain::Request, Option<Box<LogitsProcessor>>), Status> {
        let grammar_compiler = Arc::clone(&self.grammar_compiler);
        let made = tokio::task::spawn_blocking(move || {
            let processor =
                grammar_compiler.processor(&request).map_err(Status::invalid_argument)?;
            Ok((request, processor.map(Box::new)))
        });
        made.await.map_err(|error| Status::internal(error.to_string()))?
    }
}

fn invalid(error: RequestError) -> Status {
    Status::invalid_argument(error.to_string())
}

fn refusal(busy: Busy) -> Status {
    let mut status = Status::resource_exhausted(busy.to_string());
    status.metadata_mut().insert("retry-after-ms", ((busy.retry_after * 1e3) as u64).into());
    status
}

fn export_fault(error: ExportError) -> Status {
    match error {
        ExportError::Stopped | ExportError::Transfer(TransferError::Device(_)) => {
            Status::unavailable(error.to_string())
        }
        ExportError::Transfer(_) => Status::failed_precondition(error.to_string()),
    }
}

/// A router that hears what changes, for as long as this is kept.
struct Watcher(Arc<Shared>, u64);

impl Drop for Watcher {
    fn drop(&mut self) {
        self.0.publisher.lock().unwatch(self.1);
    }
}

#[tonic::async_trait]
impl node_server::Node for Service {
    type WatchStream = Replies<Report>;
    type PrefillStream = Replies<Done>;
    type DecodeStream = Replies<DecodeEvent>;

    async fn describe(&self, node: Request<NodeRef>) -> Result<Response<Description>, Status> {
        self.admit(&node.get_ref().id, self.role)?;
        Ok(Response::new(self.description.clone()))
    }

    async fn watch(&self, node: Request<NodeRef>) -> Result<Response<Self::WatchStream>, Status> {
        self.expect(&node.get_ref().id, self.role)?;
        let identity = self.identity.clone();
        let terms = self.terms.clone();
        let watcher = Watcher(Arc::clone(&self.shared), node.get_ref().watcher);
        self.shared.publisher.lock().watch(watcher.1);
        let snapshots = WatchStream::new(self.shared.snapshots.subscribe()).throttle(REPORT_GAP);
        let reports = snapshots.map(move |snapshot| {
            let Watcher(shared, watcher) = &watcher;
            let status = wire::status(
                &identity,
                snapshot,
                &terms.borrow().claim,
                shared.transfer_engine.bytes(),
            );
            let update_for = shared.publisher.lock().update_for(*watcher);
            let report = wire::report(
                NodeStatus { links: shared.transfer_engine.links(), ..status },
                update_for,
            );
            Ok(Report { is_draining: shared.health.borrow().is_draining, ..report })
        });
        // The end of the reports tells routers to send no more.
        let end = futures_util::stream::once(self.interruption()).map(Err);
        Ok(Response::new(Box::pin(reports.merge(end))))
    }

    async fn decode(
        &self,
        message: Request<DecodeRequest>,
    ) -> Result<Response<Self::DecodeStream>, Status> {
        let origin = self.hear(&message);
        let message = message.into_inner();
        let timeline = Timeline::begin(&origin.span, &self.shared.id);
        self.admit(&message.node, Role::Decode)?;
        let expects_kv = message.expects_kv;
        let asked = message.handling.clone().unwrap_or_default();
        let request = wire::request(message);
        request.check(&self.shared.limits).map_err(invalid)?;
        let len = request.prompt.len() + request.output_token_ids.len();
        let work = Work::request(len, request.handling.cached, expects_kv);
        if request.grammar.is_some() && !request.handling.is_admitted {
            // Compiling is costly, and in vain if there is no room.
            self.shared
                .publisher
                .lock()
                .admission
                .check(work, &request.handling)
                .map_err(refusal)?;
        }
        let (request, processor) = match request.shapes_logits() {
            true => self.shape(request).await?,
            false => (request, None),
        };
        let command = |events| Command::Generate {
            request: request.into(),
            processor,
            expects_kv,
            timeline,
            events,
        };
        let lease = self.shared.start(work, &asked, command).map_err(refusal)?;
        let ticket = Ticket { node: self.shared.id.0.clone(), seq: lease.seq.0 };
        let answer = Answer { lease: Some(lease), interruption: Box::pin(self.interruption()) };
        let replies = tokio_stream::once(Ok(Reply::Accepted(ticket))).chain(answer);
        Ok(Response::new(Box::pin(replies.map(|reply| Ok(DecodeEvent { event: Some(reply?) })))))
    }

    async fn prefill(
        &self,
        message: Request<PrefillRequest>,
    ) -> Result<Response<Self::PrefillStream>, Status> {
        let Origin { span, .. } = self.hear(&message);
        let PrefillRequest { node, prompt, decode_address, ticket, handling } =
            message.into_inner();
        self.admit(&node, Role::Prefill)?;
        let prompt: Vec<_> = prompt.into_iter().map(TokenId).collect();
        self.shared.limits.check(&prompt, 0).map_err(invalid)?;
        let len = prompt.len();
        let ticket = ticket.unwrap_or_default();
        let lease =
            export::admit(&self.shared, prompt, &handling.unwrap_or_default(), &ticket, &span);
        let exported = export::export(lease.map_err(refusal)?, len, decode_address, ticket, span);
        let interruption = self.interruption();
        Ok(Response::new(Box::pin(futures_util::stream::once(async {
            tokio::select! {
                outcome = exported => outcome.map(|()| Done {}).map_err(export_fault),
                status = interruption => Err(status),
            }
        }))))
    }

    async fn end_handoff(&self, ticket: Request<Ticket>) -> Result<Response<Done>, Status> {
        self.expect(&ticket.get_ref().node, Role::Decode)?;
        self.shared.send(SeqId(ticket.get_ref().seq), Command::EndImport);
        Ok(Response::new(Done {}))
    }
}

/// A sequence's tokens. The stream owns the lease, so a router that hangs up frees the blocks.
struct Answer {
    lease: Option<Lease>,
    interruption: Pin<Box<dyn Future<Output = Status> + Send>>,
}

impl Stream for Answer {
    type Item = Result<Reply, Status>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some(lease) = &mut self.lease else { return Poll::Ready(None) };
        let Poll::Ready(event) = lease.events.poll_recv(context) else {
            let status = std::task::ready!(self.interruption.as_mut().poll(context));
            self.lease = None;
            return Poll::Ready(Some(Err(status)));
        };
        let (reply, is_last) = match event {
            Some(Event::Output(Output::Tokens { tokens, stats, finish })) => {
                (Ok(Reply::Tokens(wire::tokens(tokens, stats, finish))), finish.is_some())
            }
            Some(Event::Output(Output::Scores(scores))) => {
                (Ok(Reply::Scores(PromptLogprobs { tokens: wire::bare_tokens(scores) })), false)
            }
            Some(Event::Stuck(cause)) => {
                (Err(Status::invalid_argument(TextError::Grammar(cause).to_string())), true)
            }
            Some(_) => {
                let message = "the model computed logits that are not finite; check the checkpoint";
                (Err(Status::data_loss(message)), true)
            }
            None => {
                let refusal = lease.shared.health.borrow().refusal();
                (Err(refusal.unwrap_or_else(|| Status::unavailable("it is stopping"))), true)
            }
        };
        if is_last {
            self.lease = None;
        }
        Poll::Ready(Some(reply))
    }
}
