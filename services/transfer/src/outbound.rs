//! The prefill node's end.

use std::sync::Arc;

use tandem_domain::{BlockId, Blocks, GroupId, PerGroup};
use tandem_proto::internal::kv_frame::Frame;
use tandem_proto::internal::{Done, Grant, Open, Ticket};
use tokio::time::timeout;

use crate::link::{Link, PATIENCE, violation};
use crate::nccl::{self, Channel};
use crate::piece::{Part, pages_in_piece};
use crate::rdma::Writer;
use crate::{Choice, Pool, RecvLease, TransferEngine, TransferError, Transport, tcp};

enum Carrier {
    Tcp(tcp::Connections),
    Rdma(Box<Writer>),
    Nccl(Arc<Channel>),
    Device(Arc<RecvLease>),
}

/// Sends one request's KV. No block is read once this has been dropped.
pub struct Outbound {
    carrier: Carrier,
    link: Link,
    ticket: Ticket,
    grant: Grant,
    transfer_engine: Arc<TransferEngine>,
}

impl Outbound {
    /// Connects to a decode node, and waits until it has reserved the blocks.
    pub async fn open(
        transfer_engine: &Arc<TransferEngine>,
        address: &str,
        ticket: Ticket,
        prompt_tokens: usize,
    ) -> Result<Self, TransferError> {
        let mut link = Link::connect(transfer_engine.membership.as_ref(), address).await?;
        let own = transfer_engine.store(GroupId::PRIMARY);
        let blocks = Blocks::covering(prompt_tokens).0;
        let bytes = blocks * own.shape().layers * own.page_bytes();
        let connections =
            transfer_engine.connections.unwrap_or_else(|| tcp::connections_for(bytes, &link));
        let peer = &ticket.node;
        let required = transfer_engine.choice.required();
        let card =
            transfer_engine.card.as_ref().filter(|_| transfer_engine.trusts(peer, Transport::Rdma));
        let pair = card.map(|card| card.pair()).transpose().or_else(|error| {
            transfer_engine.note_failure(peer, Transport::Rdma, &error);
            if required.is_some() { Err(error) } else { Ok(None) }
        })?;
        let communicators = transfer_engine
            .communicators
            .as_ref()
            .filter(|_| transfer_engine.trusts(peer, Transport::Nccl));
        let open = Open {
            ticket: Some(ticket.clone()),
            groups: transfer_engine.pools.0.iter().map(Pool::describe).collect(),
            prompt_tokens: prompt_tokens as u64,
            rdma: pair.as_ref().map(|pair| pair.address()),
            nccl: communicators.and_then(|communicators| communicators.offer(peer)),
            connections: connections as u32,
            required: required.map(|transport| transport.to_string()).unwrap_or_default(),
        };
        link.send(Frame::Open(open)).await?;
        let answer = link.receive().await.inspect_err(|error| {
            if matches!(error, TransferError::Refused(why) if why.ends_with("does not offer")) {
                transfer_engine.forgive(peer);
            }
        });
        let Frame::Grant(mut grant) = answer? else {
            return Err(violation("no grant"));
        };

        let near = transfer_engine.neighbours.find(&ticket).filter(|recv_lease| {
            transfer_engine.choice == Choice::Auto
                && recv_lease.pools[GroupId::PRIMARY].store.reaches(own)
        });
        let carrier =
            if let Some(granted) = grant.rdma.take() {
                let pair =
                    pair.ok_or_else(|| violation("a grant of RDMA, which was not offered"))?;
                let writer = Writer::start(pair, granted, &mut link, blocks).await;
                Carrier::Rdma(Box::new(writer.inspect_err(|error| {
                    transfer_engine.note_failure(peer, Transport::Rdma, error)
                })?))
            } else if !grant.nccl.is_empty() {
                let communicators = communicators
                    .ok_or_else(|| violation("a grant of NCCL, which was not offered"))?;
                let joined = communicators.join(peer, &grant.nccl);
                Carrier::Nccl(joined.inspect_err(|error| {
                    transfer_engine.note_failure(peer, Transport::Nccl, error)
                })?)
            } else {
                // The receiver expects them, whether or not a device copy makes them idle.
                let tcp_connections = tcp::Connections::connect(
                    transfer_engine.membership.as_ref(),
                    &link,
                    &ticket,
                    connections,
                )
                .await?;
                near.map_or(Carrier::Tcp(tcp_connections), Carrier::Device)
            };
        let opened =
            Self { carrier, link, ticket, grant, transfer_engine: Arc::clone(transfer_engine) };
        match required {
            Some(required) if required != opened.transport() => Err(violation("another transport")),
            _ => Ok(opened),
        }
    }

    /// For each cache group that the decode node wants, the leading tokens that it has already.
    pub fn held(&self) -> PerGroup<Option<usize>> {
        let held = |group: GroupId| self.grant.held.get(&(group.0 as u32));
        self.transfer_engine.pools.map(|group, _| held(group).map(|tokens| *tokens as usize))
    }

    /// What carries the pages.
    pub fn transport(&self) -> Transport {
        match self.carrier {
            Carrier::Tcp(_) => Transport::Tcp,
            Carrier::Rdma(_) => Transport::Rdma,
            Carrier::Nccl(_) => Transport::Nccl,
            Carrier::Device(_) => Transport::Device,
        }
    }

    /// Sends one layer of `blocks`, which start at `first` in the request's block table. A slow link slows
    /// this call and nothing else.
    pub async fn send(
        &mut self,
        group: GroupId,
        layer: usize,
        first: usize,
        blocks: &[BlockId],
    ) -> Result<(), TransferError> {
        let sent = self.send_pieces(group, layer, first, blocks).await;
        sent.inspect_err(|error| self.note(error))
    }

    fn note(&self, error: &TransferError) {
        self.transfer_engine.note_failure(&self.ticket.node, self.transport(), error);
    }

    async fn send_pieces(
        &mut self,
        group: GroupId,
        layer: usize,
        first: usize,
        blocks: &[BlockId],
    ) -> Result<(), TransferError> {
        let transport = self.transport();
        let transfer_engine = &Arc::clone(&self.transfer_engine);
        let store = transfer_engine.store(group);
        let is_large = transport != Transport::Tcp || !tcp::is_on_host(store);
        let step = pages_in_piece(store.page_bytes(), is_large);
        for (first, blocks) in (first..).step_by(step).zip(blocks.chunks(step)) {
            let part = Part { group, layer, places: first..first + blocks.len() };
            self.send_piece(&part, blocks).await?;
            let bytes = (part.places.len() * store.page_bytes()) as u64;
            transfer_engine.count_sent(&self.ticket.node, transport, bytes);
            tokio::task::yield_now().await;
        }
        match &mut self.carrier {
            Carrier::Rdma(writer) => writer.settle(&mut self.link).await,
            _ => Ok(()),
        }
    }

    async fn send_piece(&mut self, part: &Part, blocks: &[BlockId]) -> Result<(), TransferError> {
        let Self { carrier, link, ticket, transfer_engine, .. } = self;
        let store = transfer_engine.store(part.group);
        let layer = part.layer;
        let header =
            || store.checksum(layer, blocks).map(|sum| Frame::Piece(part.sealed(ticket, sum)));
        match carrier {
            Carrier::Device(recv_lease) => recv_lease
                .complete(part, |to, places| Ok(to.copy(layer, places, (store, blocks))?)),
            Carrier::Tcp(tcp_connections) => {
                let (link, buffer) = tcp_connections.current(link);
                link.send(header()?).await?;
                tcp::send(link, store, layer, blocks, buffer)
                    .await
                    .map(|()| tcp_connections.advance())
            }
            Carrier::Nccl(channel) => {
                nccl::send(channel, link, header()?, store, layer, blocks).await
            }
            Carrier::Rdma(writer) => {
                writer.post(link, part, store, blocks).await?;
                let header = header()?;
                writer.complete(link).await?;
                link.send(header).await
            }
        }
    }

    /// Completes if the decode node gives up while there is nothing to send.
    pub async fn interrupted(&mut self) -> TransferError {
        let error = self.link.last_word().await;
        self.note(&error);
        error
    }

    /// Says that all is sent, and waits for the decode node to confirm that all arrived.
    pub async fn finish(mut self) -> Result<(), TransferError> {
        let link = match &mut self.carrier {
            Carrier::Tcp(tcp_connections) => tcp_connections.current(&mut self.link).0,
            _ => &mut self.link,
        };
        link.send(Frame::End(Done {})).await?;
        match timeout(PATIENCE, self.link.receive()).await?.inspect_err(|error| self.note(error))? {
            Frame::End(_) => Ok(()),
            _ => Err(violation("no confirmation")),
        }
    }
}
