//! Reaching a router.

use std::time::Duration;

use anyhow::anyhow;
use tonic::Status;
use tonic::transport::{Channel, Endpoint};

const PATIENCE: Duration = Duration::from_secs(10);

/// Connects to `HOST:PORT`, with or without `http://`.
pub async fn connect(router: &str) -> anyhow::Result<Channel> {
    let url = if router.contains("://") { router.into() } else { format!("http://{router}") };
    let connect = async {
        let endpoint = Endpoint::from_shared(url)?.connect_timeout(PATIENCE);
        endpoint
            .http2_keep_alive_interval(PATIENCE / 2)
            .keep_alive_timeout(PATIENCE)
            .connect()
            .await
    };
    connect.await.map_err(|error| unreachable(router, &error))
}

fn unreachable(router: &str, error: &(dyn std::error::Error + 'static)) -> anyhow::Error {
    let cause = anyhow::Chain::new(error).last().unwrap_or(error);
    anyhow!(
        "cannot reach a router at {router}: {cause}; start one with `tandem up`, or correct --router"
    )
}

/// A status that the router sent speaks for itself. One with a source comes from the connection.
pub fn explain(router: &str, status: &Status) -> anyhow::Error {
    match std::error::Error::source(status) {
        Some(source) => unreachable(router, source),
        None => anyhow!("{}", status.message()),
    }
}
