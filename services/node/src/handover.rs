//! A node that has given its work back stays while the next nodes pull that work's KV.

use std::time::Duration;

use tandem_core::Handover;
use tokio::time::Instant;

use crate::shared::Shared;

/// The most that it stays.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long it waits for the next pull. A node may have the KV already, or there may be no other node.
const QUIET: Duration = Duration::from_secs(3);
const INTERVAL: Duration = Duration::from_millis(10);

/// Completes when there is no more reason to stay.
pub async fn wait(shared: &Shared) {
    let start = Instant::now();
    let mut last_pull = start;
    while start.elapsed() < HANDOVER_TIMEOUT {
        match shared.with_core(|core| core.handover()) {
            Handover::Serving => last_pull = Instant::now(),
            Handover::Expected if last_pull.elapsed() < QUIET => {}
            Handover::Expected | Handover::Over => return,
        }
        tokio::time::sleep(INTERVAL).await;
    }
}
