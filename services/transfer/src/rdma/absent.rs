//! RDMA in a build without it: there is no card, and so nothing that is made from one.

use std::sync::Arc;

use tandem_domain::{BlockId, PerGroup};
use tandem_kernels::KvStore;
use tandem_proto::internal::{QueuePair, RdmaGrant};

use crate::TransferError;
use crate::link::Link;
use crate::piece::Part;
use crate::recv_lease::RouteLease;

pub enum Card {}
pub enum Pair {}
pub enum Writer {}
pub enum Reader {}

type Outcome<T> = Result<T, TransferError>;

impl Card {
    pub fn open(_: Option<&str>, _: Option<u8>, _: &PerGroup<Arc<dyn KvStore>>) -> Outcome<Self> {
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
    pub async fn start(pair: Pair, _: RdmaGrant, _: &mut Link, _: usize) -> Outcome<Self> {
        match pair {}
    }

    pub async fn post(
        &mut self,
        _: &mut Link,
        _: &Part,
        _: &dyn KvStore,
        _: &[BlockId],
    ) -> Outcome<()> {
        match *self {}
    }

    pub async fn complete(&mut self, _: &mut Link) -> Outcome<()> {
        match *self {}
    }

    pub async fn settle(&mut self, _: &mut Link) -> Outcome<()> {
        match *self {}
    }
}

impl Reader {
    pub async fn start(
        card: &Card,
        _: &QueuePair,
        _: &RouteLease,
        _: &mut Vec<u8>,
    ) -> Outcome<(Self, RdmaGrant)> {
        match *card {}
    }

    pub async fn land(&mut self, _: &mut Link, _: &RouteLease, _: &Part) -> Outcome<()> {
        match *self {}
    }
}
