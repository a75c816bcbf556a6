//! Pages on the connection itself. Without TLS, a pool in the host's memory is written to the socket and read
//! from it directly. The socket's buffer is the only queue, so a slow link slows only its sender.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};

use tandem_domain::BlockId;
use tandem_kernels::KvStore;
use tandem_proto::internal::kv_frame::Frame;
use tandem_proto::internal::{Join, Ticket};
use tandem_security::Membership;
use tokio::time::timeout;

use crate::TransferError;
use crate::arrivals::Awaited;
use crate::link::{Link, PATIENCE, violation};
use crate::piece::Part;
use crate::recv_lease::RouteLease;

/// The most connections for one route.
pub const MOST_CONNECTIONS: usize = 16;

/// Clouds cap a single flow, and bonded links give it one member. That does not hold on loopback,
/// and a small transfer is over before more connections would have got up to speed.
pub fn connections_for(bytes: usize, first: &Link) -> usize {
    let is_near = first.0.socket().peer_addr().is_ok_and(|peer| peer.ip().is_loopback());
    if is_near || bytes < 32 << 20 { 1 } else { 4 }
}

/// The connections of a route after its first. Pieces take all in turn, and their buffers keep
/// them all busy.
#[derive(Default)]
pub struct Connections {
    others: Vec<Link>,
    turn: usize,
    /// For a pool that sockets cannot reach.
    buffer: Vec<u8>,
}

impl Connections {
    /// The sender's, with `count` connections in all.
    pub async fn connect(
        membership: Option<&Membership>,
        first: &Link,
        ticket: &Ticket,
        route: u32,
        count: usize,
    ) -> Result<Self, TransferError> {
        let mut others = Vec::new();
        for turn in 1..count as u32 {
            let mut link = Link::connect(membership, first.0.socket().peer_addr()?).await?;
            link.send(Frame::Join(Join { ticket: Some(ticket.clone()), turn, route })).await?;
            others.push(link);
        }
        Ok(Self { others, ..Self::default() })
    }

    /// The receiver's, with `count` connections in all. Each arrives with its turn.
    pub async fn accept(
        mut awaited: Awaited<'_, (u32, Link)>,
        count: usize,
    ) -> Result<Self, TransferError> {
        let mut joined = Vec::new();
        for _ in 1..count {
            joined.push(awaited.next(PATIENCE / 3).await?);
        }
        joined.sort_by_key(|(turn, _)| *turn);
        if !joined.iter().map(|(turn, _)| *turn as usize).eq(1..count) {
            return Err(violation("connections out of turn"));
        }
        Ok(Self { others: joined.into_iter().map(|(_, link)| link).collect(), ..Self::default() })
    }

    /// The connection whose turn it is, and the buffer.
    pub fn current<'a>(&'a mut self, first: &'a mut Link) -> (&'a mut Link, &'a mut Vec<u8>) {
        let other = self.turn.checked_sub(1).map(|turn| &mut self.others[turn]);
        (other.unwrap_or(first), &mut self.buffer)
    }

    pub fn advance(&mut self) {
        self.turn = (self.turn + 1) % (self.others.len() + 1);
    }
}

pub fn is_on_host(store: &dyn KvStore) -> bool {
    store.region().is_some_and(|region| region.gpu.is_none())
}

/// The bytes that a call on a socket that was ready has moved.
fn moved(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
        result => result,
    }
}

pub async fn send(
    link: &mut Link,
    store: &dyn KvStore,
    layer: usize,
    blocks: &[BlockId],
    buffer: &mut Vec<u8>,
) -> Result<(), TransferError> {
    let page = store.page_bytes();
    let mut done = 0;
    let Some(socket) = link.0.plain().filter(|_| is_on_host(store)) else {
        buffer.resize(blocks.len() * page, 0);
        store.read(layer, blocks, buffer)?;
        return link.write(buffer).await;
    };
    while done < blocks.len() * page {
        timeout(PATIENCE, socket.writable()).await??;
        let mut result = Ok(0);
        store.lend(layer, &blocks[done / page..], &mut |pages| {
            let mut slices: Vec<_> = pages.iter().map(|page| IoSlice::new(page)).collect();
            slices[0].advance(done % page);
            result = socket.try_write_vectored(&slices);
        });
        done += moved(result)?;
    }
    Ok(())
}

pub async fn receive(
    link: &mut Link,
    lease: &RouteLease,
    part: &Part,
    buffer: &mut Vec<u8>,
) -> Result<(), TransferError> {
    let (page, in_place) =
        lease.access(part, |store, _| Ok((store.page_bytes(), is_on_host(store))))?;
    let bytes = part.places.len() * page;
    let mut done = 0;
    let Some(socket) = link.0.plain().filter(|_| in_place) else {
        buffer.resize(bytes, 0);
        link.read(buffer).await?;
        return lease.access(part, |store, blocks| Ok(store.write(part.layer, blocks, buffer)?));
    };
    while done < bytes {
        timeout(PATIENCE, socket.readable()).await??;
        done += lease.access(part, |store, blocks| {
            let mut result = Ok(0);
            store.lend_mut(part.layer, &blocks[done / page..], &mut |pages| {
                let mut slices: Vec<_> =
                    pages.iter_mut().map(|page| IoSliceMut::new(page)).collect();
                slices[0].advance(done % page);
                result = socket.try_read_vectored(&mut slices);
            });
            Ok(moved(result)?)
        })?;
    }
    Ok(())
}
