//! Reaching a router.

use std::time::Duration;

use anyhow::anyhow;
use tandem_security::{Credentials, Signed};
use tonic::{Code, Status};

const PATIENCE: Duration = Duration::from_secs(10);

/// Connects to `HOST:PORT`, with or without a scheme.
pub async fn connect(router: &str, credentials: &Credentials) -> anyhow::Result<Signed> {
    let connect = credentials.connect(router, |endpoint| {
        let endpoint = endpoint.connect_timeout(PATIENCE).keep_alive_timeout(PATIENCE);
        endpoint.http2_keep_alive_interval(PATIENCE / 2)
    });
    connect.await?.map_err(|error| unreachable(router, &error))
}

fn unreachable(router: &str, error: &(dyn std::error::Error + 'static)) -> anyhow::Error {
    let cause = anyhow::Chain::new(error).last().unwrap_or(error);
    anyhow!(
        "cannot reach a router at {router}: {cause}; start one with `tandem up`, or correct --router, which takes https:// or --tls-ca if it has TLS"
    )
}

/// A status that the router sent speaks for itself. One with a source comes from the connection.
pub fn explain(router: &str, status: &Status) -> anyhow::Error {
    match std::error::Error::source(status) {
        Some(source) => unreachable(router, source),
        None if status.code() == Code::Unauthenticated => {
            anyhow!(
                "the router needs a key that it knows; give --api-key, or --admin-key to change policy"
            )
        }
        None => anyhow!("{}", status.message()),
    }
}

pub const DEFAULT_GRPC: &str = "127.0.0.1:50051";
