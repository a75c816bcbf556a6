//! The sending end of one route.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};
use tandem_domain::{Blocks, GroupId};
use tandem_kernels::MAX_RANKS;
use tandem_proto::internal::kv_frame::Frame;
use tandem_proto::internal::{End, Grant, Open, Route, Ticket};
use tokio::time::timeout;

use crate::link::{Link, PATIENCE, violation};
use crate::piece::{LayerBlocks, OutgoingPiece};
use crate::rdma::Writer;
use crate::recv_lease::RouteLease;
use crate::route::{self, Views};
use crate::{Choice, Pool, TransferEngine, TransferError, Transport, nccl, pipeline, tcp};

enum Carrier {
    Tcp(tcp::Connections),
    Rdma(Box<Writer>),
    Nccl(nccl::Sender),
    Device(Arc<RouteLease>),
}

/// The request on a decode node that a transfer is for.
pub struct Destination<'a> {
    pub transfer_engine: &'a Arc<TransferEngine>,
    pub address: &'a str,
    pub ticket: Ticket,
    pub prompt_tokens: usize,
}

pub struct RouteSender {
    carrier: Carrier,
    link: Link,
    ticket: Ticket,
    views: Views,
    transfer_engine: Arc<TransferEngine>,
}

/// Whether the pages of both ends can be copied from device to device.
fn reaches(to: &Views, from: &Views) -> bool {
    to.0.iter().zip(&from.0).all(|pair| match pair {
        (Some(to), Some(from)) => to.store.reaches(&*from.store),
        _ => true,
    })
}

impl RouteSender {
    /// Connects, and waits for the grant. The first route, with index zero, is known only from that.
    pub async fn open(
        destination: &Destination<'_>,
        index: usize,
        route: Option<&Route>,
    ) -> Result<(Self, Grant), TransferError> {
        let Destination { transfer_engine, address, ref ticket, prompt_tokens } = *destination;
        let (rank, peer_rank) = route.map_or((0, 0), |route| (route.sender, route.receiver));
        let end = transfer_engine.ranks.get(rank as usize);
        let end = end.ok_or_else(|| violation("a route from a rank that is not here"))?;
        let mut link = Link::connect(transfer_engine.membership.as_ref(), address).await?;
        let own = &transfer_engine.pools[GroupId::PRIMARY].shards[rank as usize].store;
        let blocks = Blocks::covering(prompt_tokens).0;
        let bytes = blocks * own.shape().layers * own.page_bytes();
        let connections =
            transfer_engine.connections.unwrap_or_else(|| tcp::connections_for(bytes, &link));
        let peer = &ticket.node;
        let peer_end = &nccl::end_name(peer, peer_rank as usize);
        let required = transfer_engine.choice.required();
        let card = end.card.as_ref().filter(|_| transfer_engine.trusts(peer, Transport::Rdma));
        let pair = card.map(|card| card.pair()).transpose().or_else(|error| {
            transfer_engine.note_failure(peer, Transport::Rdma, &error);
            if required.is_some() { Err(error) } else { Ok(None) }
        })?;
        let communicators =
            end.communicators.as_ref().filter(|_| transfer_engine.trusts(peer, Transport::Nccl));
        let open = Open {
            ticket: Some(ticket.clone()),
            groups: transfer_engine.pools.0.iter().map(Pool::describe).collect(),
            prompt_tokens: prompt_tokens as u64,
            rdma: pair.as_ref().map(|pair| pair.address()),
            nccl: communicators.and_then(|communicators| communicators.offer(peer_end)),
            connections: connections as u32,
            required: required.map(|transport| transport.to_string()).unwrap_or_default(),
            ranks: route::rank_heads(&transfer_engine.pools),
            route: index as u32,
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

        let route = route.or(grant.routes.first()).filter(|route| route.sender == rank);
        let route = route.filter(|_| grant.routes.len() <= MAX_RANKS * MAX_RANKS);
        let views = route::views(
            &transfer_engine.pools,
            rank,
            route.ok_or_else(|| violation("impossible routes"))?,
        )?;
        let near =
            transfer_engine.neighbours.find(ticket).and_then(|recv_lease| recv_lease.route(index));
        let near = near.filter(|lease| {
            transfer_engine.choice == Choice::Auto && reaches(&lease.views, &views)
        });
        let carrier = if let Some(granted) = grant.rdma.take() {
            let pair = pair.ok_or_else(|| violation("a grant of RDMA, which was not offered"))?;
            let writer = Writer::connect(pair, granted, index, &mut link, blocks).await;
            Carrier::Rdma(Box::new(
                writer.inspect_err(|error| {
                    transfer_engine.note_failure(peer, Transport::Rdma, error)
                })?,
            ))
        } else if !grant.nccl.is_empty() {
            let communicators =
                communicators.ok_or_else(|| violation("a grant of NCCL, which was not offered"))?;
            let joined = communicators.join(peer_end, &grant.nccl);
            let channel = joined
                .inspect_err(|error| transfer_engine.note_failure(peer, Transport::Nccl, error))?;
            Carrier::Nccl(nccl::Sender { channel })
        } else {
            // The receiver expects them, whether or not a device copy makes them idle.
            let tcp_connections = tcp::Connections::connect(
                transfer_engine.membership.as_ref(),
                &link,
                ticket,
                index as u32,
                connections,
            )
            .await?;
            near.map_or(Carrier::Tcp(tcp_connections), Carrier::Device)
        };
        let opened = Self {
            carrier,
            link,
            ticket: ticket.clone(),
            views,
            transfer_engine: Arc::clone(transfer_engine),
        };
        match required {
            Some(required) if required != opened.transport() => Err(violation("another transport")),
            _ => Ok((opened, grant)),
        }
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

    /// Sends the route's heads of each of `layers` as it comes. Gives the time for which there was something to send.
    pub async fn send(
        &mut self,
        layers: BoxStream<'_, LayerBlocks>,
    ) -> Result<Duration, TransferError> {
        let transport = self.transport();
        let Self { carrier, link, ticket, views, transfer_engine } = self;
        let pieces = layers.flat_map(|layer| {
            let pieces = views[layer.group].as_ref().map(|view| {
                let is_large = transport != Transport::Tcp || !tcp::is_on_host(&*view.store);
                layer.pieces(view, ticket, is_large)
            });
            stream::iter(pieces.unwrap_or_default())
        });
        let count = |piece: &OutgoingPiece| {
            transfer_engine.count_sent(&ticket.node, transport, piece.bytes() as u64);
        };
        let window = transfer_engine.pieces_in_flight;
        let sent = match carrier {
            Carrier::Rdma(writer) => {
                pipeline::send(&mut **writer, link, pieces, window, count).await
            }
            Carrier::Nccl(sender) => pipeline::send(sender, link, pieces, window, count).await,
            Carrier::Tcp(connections) => {
                send_in_turn(InTurn::Tcp(connections), link, pieces, count).await
            }
            Carrier::Device(lease) => {
                send_in_turn(InTurn::Device(lease), link, pieces, count).await
            }
        };
        sent.inspect_err(|error| self.note(error))
    }

    fn note(&self, error: &TransferError) {
        self.transfer_engine.note_failure(&self.ticket.node, self.transport(), error);
    }

    /// Says that all is sent.
    pub async fn end(&mut self, end: End) -> Result<(), TransferError> {
        let link = match &mut self.carrier {
            Carrier::Tcp(tcp_connections) => tcp_connections.current(&mut self.link).0,
            _ => &mut self.link,
        };
        link.send(Frame::End(end)).await
    }

    /// Waits on the first route for the decode node to confirm that all arrived.
    pub async fn confirmation(&mut self) -> Result<(), TransferError> {
        match timeout(PATIENCE, self.link.receive()).await?.inspect_err(|error| self.note(error))? {
            Frame::End(_) => Ok(()),
            _ => Err(violation("no confirmation")),
        }
    }
}

/// The carriers that need no pipeline. A socket has a window of its own, and a device copy has no round trip.
enum InTurn<'a> {
    Tcp(&'a mut tcp::Connections),
    Device(&'a RouteLease),
}

/// Sends one piece after another. Gives the time that they took.
async fn send_in_turn(
    mut carrier: InTurn<'_>,
    first: &mut Link,
    mut pieces: impl Stream<Item = OutgoingPiece> + Unpin,
    on_sent: impl Fn(&OutgoingPiece),
) -> Result<Duration, TransferError> {
    let mut busy = Duration::ZERO;
    loop {
        let piece = tokio::select! {
            biased;
            piece = pieces.next() => piece,
            error = first.last_word() => return Err(error),
        };
        let Some(piece) = piece else { return Ok(busy) };
        let start = Instant::now();
        let OutgoingPiece { part, store, blocks, .. } = &piece;
        match &mut carrier {
            InTurn::Tcp(connections) => {
                let (link, buffer) = connections.current(first);
                link.send(Frame::Piece(piece.header()?)).await?;
                tcp::send(link, &**store, part.layer, blocks, buffer).await?;
                connections.advance();
            }
            InTurn::Device(lease) => lease.complete(part, |to, places| {
                Ok(to.copy(part.layer, places, (&**store, blocks))?)
            })?,
        }
        on_sent(&piece);
        tokio::task::yield_now().await;
        busy += start.elapsed();
    }
}
