//! The decode node's end.

use std::sync::Arc;

use futures_util::future::{join_all, try_join_all};
use tandem_domain::{GroupId, SeqId};
use tandem_proto::internal::kv_frame::Frame;
use tandem_proto::internal::{End, Grant, Join, Layout, Open, Ticket};
use tandem_security::Stream;
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::link::{Link, PATIENCE, PREAMBLE, printable, violation};
use crate::piece_checker::PieceChecker;
use crate::route_receiver::RouteReceiver;
use crate::route_task::RouteTask;
use crate::{RecvLease, TransferEngine, TransferError, Transport, route, tcp};

/// Receives one request's KV.
pub struct Inbound {
    transfer_engine: Arc<TransferEngine>,
    /// That of the first route.
    link: Link,
    /// Those of the other routes. They outlive a failure, so that each can carry its cause.
    other_links: Vec<Arc<Mutex<Option<Link>>>>,
    open: Open,
    ticket: Ticket,
    /// The sender's, once it has come.
    end: End,
}

fn mismatch<T>(difference: String) -> Result<T, TransferError> {
    Err(TransferError::Mismatch(difference))
}

fn describe(Layout { layers, kv_heads, head_dim, page_bytes }: Layout) -> String {
    format!("{layers} layers of {kv_heads} heads of {head_dim} in pages of {page_bytes} bytes")
}

/// The first frame. An `open` or a `join` has to suit this transfer engine.
async fn read_opening(
    transfer_engine: &TransferEngine,
    link: &mut Link,
) -> Result<Frame, TransferError> {
    let mut preamble = [0; PREAMBLE.len()];
    link.read(&mut preamble).await?;
    let [name @ .., theirs] = preamble;
    let [expected @ .., ours] = PREAMBLE;
    if name != expected {
        return Err(violation("another protocol"));
    }
    if theirs != ours {
        return mismatch(format!("it speaks version {ours} of the KV protocol, not {theirs}"));
    }
    let frame = timeout(PATIENCE, link.receive()).await??;
    let (Frame::Open(Open { ticket, .. }) | Frame::Join(Join { ticket, .. })) = &frame else {
        return Ok(frame);
    };
    if ticket.as_ref().is_none_or(|ticket| ticket.node != transfer_engine.id.0) {
        return mismatch(format!(
            "this is {}, not the node that took the request",
            transfer_engine.id
        ));
    }
    let Frame::Open(open) = &frame else { return Ok(frame) };
    if !(1..=tcp::MOST_CONNECTIONS).contains(&(open.connections as usize)) {
        return Err(violation("an impossible number of connections"));
    }
    for (group, pool) in transfer_engine.pools.iter().filter(|(_, pool)| pool.is_required) {
        let ours = pool.describe();
        let theirs = open.groups.get(group.0).cloned().unwrap_or_default();
        if theirs.layout != ours.layout {
            let [ours, theirs] = [ours, theirs].map(|end| describe(end.layout.unwrap_or_default()));
            return mismatch(format!("its KV has {ours}, not {theirs}"));
        }
        if theirs.revision != ours.revision {
            let theirs = printable(&theirs.revision);
            return mismatch(format!("it has revision {}, not {theirs}", ours.revision));
        }
    }
    let theirs = printable(&open.required);
    let ours = transfer_engine.choice.required();
    let is_possible = |transport: &str| match transport {
        "rdma" => open.rdma.is_some() && transfer_engine.ranks[0].card.is_some(),
        "nccl" => open.nccl.is_some() && transfer_engine.ranks[0].communicators.is_some(),
        "tcp" => ours.is_none_or(|ours| ours == Transport::Tcp),
        other => other.is_empty(),
    };
    if !is_possible(&theirs) {
        return mismatch(format!(
            "it cannot use {theirs}, which the prefill node's --transport names"
        ));
    }
    if let Some(ours) = ours.filter(|ours| !is_possible(&ours.to_string())) {
        return mismatch(format!(
            "its --transport is {ours}, which the prefill node does not offer"
        ));
    }
    Ok(frame)
}

impl Inbound {
    /// Reads what a new connection asks for. A peer that does not match is told the difference.
    /// One that only joins a transfer is handed to that, and gives nothing.
    pub async fn accept(
        transfer_engine: &Arc<TransferEngine>,
        stream: Stream,
    ) -> Result<Option<Self>, TransferError> {
        let mut link = Link::new(stream)?;
        match read_opening(transfer_engine, &mut link).await {
            Ok(Frame::Open(open)) if open.route > 0 => {
                let seq = open.ticket.as_ref().map_or(0, |ticket| ticket.seq);
                transfer_engine.routes.deliver((seq, open.route), (open, link));
                Ok(None)
            }
            Ok(Frame::Open(mut open)) => {
                let transfer_engine = Arc::clone(transfer_engine);
                Ok(Some(Self {
                    transfer_engine,
                    link,
                    other_links: Vec::new(),
                    ticket: open.ticket.take().unwrap_or_default(),
                    open,
                    end: End::default(),
                }))
            }
            Ok(Frame::Join(Join { ticket, turn, route })) => {
                transfer_engine
                    .joins
                    .deliver((ticket.unwrap_or_default().seq, route), (turn, link));
                Ok(None)
            }
            Ok(_) => Err(violation("no opening frame")),
            Err(error) => {
                link.refuse(error.to_string()).await;
                Err(error)
            }
        }
    }

    /// The request on this node whose KV it brings.
    pub fn seq(&self) -> SeqId {
        SeqId(self.ticket.seq)
    }

    /// The leading tokens that it covers.
    pub fn tokens(&self) -> usize {
        (self.open.prompt_tokens as usize).saturating_sub(1)
    }

    /// Those that the sender did not have to compute. It is 0 until they have been [received](Self::receive).
    pub fn cached_tokens(&self) -> usize {
        self.tokens().min(self.end.cached_tokens as usize)
    }

    /// Completes if the sender gives up before the grant.
    pub async fn interrupted(&mut self) -> TransferError {
        self.link.interrupted().await
    }

    /// Tells the sender to start, and receives until all is there or the receive lease is revoked. The
    /// caller revokes it afterwards, whatever the outcome.
    pub async fn receive(&mut self, recv_lease: &Arc<RecvLease>) -> Result<(), TransferError> {
        let all = recv_lease.revoked.run_until_cancelled(self.receive_all(recv_lease));
        all.await.ok_or(TransferError::Revoked)??;
        if !recv_lease.is_complete() {
            return mismatch("the transfer ended with blocks missing".into());
        }
        self.link.send(Frame::End(End::default())).await
    }

    async fn receive_all(&mut self, recv_lease: &Arc<RecvLease>) -> Result<(), TransferError> {
        let transfer_engine = &Arc::clone(&self.transfer_engine);
        let handoff = &recv_lease.handoff;
        if self.open.prompt_tokens != handoff.goal[GroupId::PRIMARY] as u64 + 1 {
            return mismatch("its prompt has another length".into());
        }
        let pools = &transfer_engine.pools;
        let held =
            handoff.held(|group| self.open.groups.get(group.0) == Some(&pools[group].describe()));
        let moves = |group| group == GroupId::PRIMARY || held[group].is_some();
        let routes = route::plan(&self.open.ranks, pools, moves)?;
        let leases = recv_lease.divide(&routes)?;
        let _open = transfer_engine.neighbours.open(&self.ticket, recv_lease);

        let receiver = |index: usize| RouteReceiver {
            transfer_engine: Arc::clone(transfer_engine),
            rank: routes[index].receiver as usize,
            checker: PieceChecker {
                lease: Arc::clone(&leases[index]),
                ticket: self.ticket.clone(),
                held: held.clone(),
            },
        };
        self.other_links.resize_with(routes.len() - 1, Arc::default);
        let others = (1..).zip(&self.other_links).map(|(index, kept)| {
            let mut awaited = transfer_engine.routes.expect((self.ticket.seq, index as u32), 1);
            let receiver = receiver(index);
            let kept = Arc::clone(kept);
            async move {
                // Each end may wait for its staging buffers before the other routes open.
                let (open, link) = awaited.next(PATIENCE).await?;
                RouteTask::spawn(async move {
                    let mut kept = kept.lock().await;
                    receiver.receive(kept.insert(link), &open, Grant::default()).await
                })
                .await
            }
        });
        let others = try_join_all(others);
        let wanted =
            held.iter().filter_map(|(group, held)| Some((group.0 as u32, (*held)? as u64)));
        let grant = Grant { held: wanted.collect(), routes: routes.clone(), ..Grant::default() };
        (self.end, _) =
            tokio::try_join!(receiver(0).receive(&mut self.link, &self.open, grant), others)?;
        Ok(())
    }

    /// Tells the sender why the transfer ends here, if it is still there to hear it.
    pub async fn refuse(mut self, reason: &TransferError) {
        let mut others = join_all(self.other_links.iter().map(|link| link.lock())).await;
        let links = others.iter_mut().flat_map(|link| link.as_mut()).chain([&mut self.link]);
        join_all(links.map(|link| link.refuse(reason.to_string()))).await;
    }
}
