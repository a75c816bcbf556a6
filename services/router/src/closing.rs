//! How a router stops: it says so, closes its fronts, and gives the requests that it has time to end.
//! It turns away none that has reached it.

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::error::{ErrorKind, RouterError};

#[derive(Clone, Default)]
pub struct Closing {
    requests: TaskTracker,
    /// Cancelled when health checks begin to fail, and clients are asked not to keep their connections.
    pub began: CancellationToken,
    /// Cancelled when the fronts take no more connections, and close those that are idle.
    pub shut: CancellationToken,
    /// Cancelled when the running requests are cut short.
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
    pub async fn overdue(&self) -> RouterError {
        self.ended.cancelled().await;
        ErrorKind::Unavailable.error("the router has stopped; send the request again with its seed")
    }
}

impl Closing {
    pub fn check(&self) -> Result<(), RouterError> {
        match self.began.is_cancelled() {
            true => Err(ErrorKind::Unavailable.error("the router is stopping")),
            false => Ok(()),
        }
    }

    pub fn admit(&self) -> Admitted {
        Admitted { ended: self.ended.child_token(), _counted: self.requests.token() }
    }

    /// Completes when no request is running.
    pub async fn idle(&self) {
        self.requests.close();
        self.requests.wait().await;
    }
}
