//! How a router stops: it takes no more requests, and gives those that it has time to end.

use std::time::Duration;

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tonic::Status;

#[derive(Clone, Default)]
pub struct Closing {
    requests: TaskTracker,
    /// Cancelled when new requests are turned away.
    pub began: CancellationToken,
    /// Cancelled when the running ones are cut short, and the fronts close.
    pub ended: CancellationToken,
}

/// A request that the router waits for.
pub struct Admitted {
    /// A token of its own, so that sessions do not contend for one lock.
    ended: CancellationToken,
    _counted: TaskTrackerToken,
}

impl Admitted {
    /// Completes when the router can wait no longer.
    pub async fn overdue(&self) -> Status {
        self.ended.cancelled().await;
        Status::unavailable("the router has stopped; send the request again with its seed")
    }
}

impl Closing {
    pub fn check(&self) -> Result<(), Status> {
        match self.began.is_cancelled() {
            true => Err(Status::unavailable("the router is stopping; send the request again")),
            false => Ok(()),
        }
    }

    pub fn admit(&self) -> Result<Admitted, Status> {
        let admitted =
            Admitted { ended: self.ended.child_token(), _counted: self.requests.token() };
        self.check().map(|()| admitted)
    }

    pub async fn close(&self, limit: Duration) {
        self.began.cancel();
        self.requests.close();
        let _ = tokio::time::timeout(limit, self.requests.wait()).await;
        self.ended.cancel();
    }
}
