//! RDMA in a build without it: there is no card, and so nothing that is made from one.

use std::sync::Arc;

use tandem_domain::PerGroup;
use tandem_kernels::KvStore;
use tandem_proto::internal::{Piece, QueuePair, RdmaGrant};

use crate::link::Link;
use crate::piece::OutgoingPiece;
use crate::piece_checker::PieceChecker;
use crate::pipeline::{PieceReceiver, PieceSender, Protocol};
use crate::{TransferError, Transports};

pub enum Card {}
pub enum Pair {}
pub enum Writer {}
pub enum Reader {}

type Outcome<T> = Result<T, TransferError>;

impl Card {
    pub fn open(_: &Transports, _: &PerGroup<Arc<dyn KvStore>>) -> Outcome<Self> {
        Err(TransferError::Rdma("this build lacks it; build on Linux with --features rdma".into()))
    }

    pub fn pair(&self) -> Outcome<Pair> {
        match *self {}
    }
}

impl std::fmt::Display for Card {
    fn fmt(&self, _: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {}
    }
}

impl Pair {
    pub fn address(&self) -> QueuePair {
        match *self {}
    }
}

impl Writer {
    pub async fn connect(
        pair: Pair,
        _: RdmaGrant,
        _: usize,
        _: &mut Link,
        _: usize,
    ) -> Outcome<Self> {
        match pair {}
    }
}

impl PieceSender for Writer {
    type Piece = OutgoingPiece;
    type Flight = ();

    fn protocol(&self) -> Protocol {
        match *self {}
    }

    async fn reserve(&self) -> Outcome<()> {
        match *self {}
    }

    async fn start(&mut self, (): &mut (), _: &mut OutgoingPiece) -> Outcome<Piece> {
        match *self {}
    }

    async fn complete(&self, (): &mut ()) -> Outcome<()> {
        match *self {}
    }
}

impl Reader {
    pub async fn accept(
        card: &Card,
        _: &QueuePair,
        _: usize,
        _: &PieceChecker,
        _: &mut Vec<u8>,
    ) -> Outcome<(Self, RdmaGrant)> {
        match *card {}
    }
}

impl PieceReceiver for Reader {
    type Flight = ();

    fn protocol(&self) -> Protocol {
        match *self {}
    }

    fn start(&mut self, _: &Piece) -> Outcome<()> {
        match *self {}
    }

    async fn complete(&self, (): &mut ()) -> Outcome<()> {
        match *self {}
    }

    async fn scatter(&mut self, (): ()) -> Outcome<()> {
        match *self {}
    }

    async fn verify(&self, _: &Piece) -> Outcome<()> {
        match *self {}
    }
}
