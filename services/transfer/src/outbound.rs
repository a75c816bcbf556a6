//! The prefill node's end.

use std::sync::Arc;

use futures_util::future::try_join_all;
use tandem_domain::{BlockId, GroupId, PerGroup};
use tandem_proto::internal::Ticket;
use tokio::sync::Mutex;

use crate::route_sender::{Destination, RouteSender};
use crate::route_task::RouteTask;
use crate::{TransferEngine, TransferError, Transport};

/// Sends one request's KV. No block is read once this has been dropped.
pub struct Outbound {
    /// The first has the frames that concern the whole transfer.
    routes: Vec<Arc<Mutex<RouteSender>>>,
    transport: Transport,
    held: PerGroup<Option<usize>>,
}

impl Outbound {
    /// Connects to a decode node, and waits until it has reserved the blocks.
    pub async fn open(
        transfer_engine: &Arc<TransferEngine>,
        address: &str,
        ticket: Ticket,
        prompt_tokens: usize,
    ) -> Result<Self, TransferError> {
        let destination = &Destination { transfer_engine, address, ticket, prompt_tokens };
        let (first, grant) = RouteSender::open(destination, 0, None).await?;
        let others = grant.routes.iter().enumerate().skip(1);
        let others =
            others.map(|(index, route)| RouteSender::open(destination, index, Some(route)));
        let others = try_join_all(others).await?.into_iter().map(|(route, _)| route);
        let held =
            |group: GroupId| grant.held.get(&(group.0 as u32)).map(|tokens| *tokens as usize);
        let held = transfer_engine.pools.map(|group, _| held(group));
        let transport = first.transport();
        let routes = [first].into_iter().chain(others).map(|route| Arc::new(Mutex::new(route)));
        Ok(Self { routes: routes.collect(), transport, held })
    }

    /// For each cache group that the decode node wants, the leading tokens that it has already.
    pub fn held(&self) -> PerGroup<Option<usize>> {
        self.held.clone()
    }

    /// What carries the pages between the first ranks.
    pub fn transport(&self) -> Transport {
        self.transport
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
        if let [route] = &self.routes[..] {
            return route.lock().await.send(group, layer, first, blocks).await;
        }
        let sends = self.routes.iter().cloned().map(|route| {
            let blocks = blocks.to_vec();
            RouteTask::spawn(
                async move { route.lock().await.send(group, layer, first, &blocks).await },
            )
        });
        try_join_all(sends).await.map(drop)
    }

    /// Completes if the decode node gives up while there is nothing to send.
    pub async fn interrupted(&mut self) -> TransferError {
        self.routes[0].lock().await.interrupted().await
    }

    /// Says that all is sent, and waits for the decode node to confirm that all arrived.
    pub async fn finish(self) -> Result<(), TransferError> {
        try_join_all(self.routes.iter().map(async |route| route.lock().await.end().await)).await?;
        self.routes[0].lock().await.confirmation().await
    }
}
