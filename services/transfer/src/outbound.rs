//! The prefill node's end.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use futures_util::stream::{self, BoxStream, FuturesUnordered, StreamExt, TryStreamExt};
use tandem_domain::{GroupId, PerGroup};
use tandem_proto::internal::{End, Ticket};
use tokio::sync::{Mutex, mpsc};

use crate::route_sender::{Destination, RouteSender};
use crate::route_task::RouteTask;
use crate::{LayerBlocks, TransferEngine, TransferError, Transport};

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

    /// Sends each of `layers` as it comes, with pieces of several in flight at once. A slow link slows this call
    /// and nothing else. It fails as soon as the decode node gives up, even while there is nothing to send.
    ///
    /// Once it has succeeded, no block is read any more. It gives the time for which the slowest route had
    /// something to send. If it fails or is dropped, all that is left to do is to drop `self`.
    pub async fn send(
        &mut self,
        mut layers: BoxStream<'_, LayerBlocks>,
    ) -> Result<Duration, TransferError> {
        if let [route] = &self.routes[..] {
            return route.lock().await.send(layers).await;
        }
        let mut queues = Vec::new();
        let mut sends = Vec::new();
        for route in &self.routes {
            let route = Arc::clone(route);
            // It holds block ids alone, and at most the request's for each layer.
            let (queue, mut queued) = mpsc::unbounded_channel();
            let layers = stream::poll_fn(move |context| queued.poll_recv(context)).boxed();
            queues.push(queue);
            sends.push(RouteTask::spawn(async move { route.lock().await.send(layers).await }));
        }
        let deal = async move {
            while let Some(layer) = layers.next().await {
                queues.iter().for_each(|queue| _ = queue.send(layer.clone()));
            }
            Ok(())
        };
        let ((), times) =
            tokio::try_join!(deal, FuturesUnordered::from_iter(sends).try_collect::<Vec<_>>())?;
        Ok(times.into_iter().max().unwrap_or_default())
    }

    /// Says that all is sent, of which so many `cached` tokens were not computed for it, and waits for the decode
    /// node to confirm that all arrived.
    pub async fn finish(self, cached: usize) -> Result<(), TransferError> {
        let end = End { cached_tokens: cached as u64 };
        try_join_all(self.routes.iter().map(async |route| route.lock().await.end(end).await))
            .await?;
        self.routes[0].lock().await.confirmation().await
    }
}
