//! Runs the routes of a transfer in parallel. Each route's copies, checksums and TLS can take a core.

use std::panic::resume_unwind;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, poll_fn};
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tracing::Instrument;

/// A task whose future is gone once this is dropped. One that is merely aborted could still touch blocks.
pub struct RouteTask<T> {
    future: Arc<Mutex<Option<BoxFuture<'static, T>>>>,
    handle: JoinHandle<T>,
}

impl<T: Send + 'static> RouteTask<T> {
    pub fn spawn(future: impl Future<Output = T> + Send + 'static) -> Self {
        let future = Arc::new(Mutex::new(Some(future.in_current_span().boxed())));
        let shared = Arc::clone(&future);
        let handle = tokio::spawn(poll_fn(move |context| {
            shared.lock().as_mut().map_or(Poll::Pending, |future| future.poll_unpin(context))
        }));
        Self { future, handle }
    }
}

impl<T> Future for RouteTask<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        match ready!(self.handle.poll_unpin(context)) {
            Ok(output) => Poll::Ready(output),
            Err(error) if error.is_panic() => resume_unwind(error.into_panic()),
            // The runtime is shutting down, and drops the caller too.
            Err(_) => Poll::Pending,
        }
    }
}

impl<T> Drop for RouteTask<T> {
    fn drop(&mut self) {
        self.handle.abort();
        self.future.lock().take();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use super::*;

    const HANG: Duration = Duration::from_secs(60);

    #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
    async fn routes_that_block_run_at_the_same_time() {
        let [(to_first, first), (to_second, second)] = [(); 2].map(|()| mpsc::channel());
        let meet = |own: mpsc::Receiver<()>, other: mpsc::Sender<()>| {
            RouteTask::spawn(
                async move { other.send(()).is_ok() && own.recv_timeout(HANG).is_ok() },
            )
        };
        assert_eq!(tokio::join!(meet(first, to_second), meet(second, to_first)), (true, true));
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn a_drop_waits_for_the_poll_that_is_under_way() {
        let blocks = Arc::new(());
        let read = Arc::clone(&blocks);
        let (started, has_started) = mpsc::channel();
        let task = RouteTask::spawn(async move {
            let _read = read;
            started.send(()).unwrap();
            std::thread::sleep(Duration::from_millis(50));
            std::future::pending::<()>().await;
        });
        has_started.recv_timeout(HANG).unwrap();
        drop(task);
        assert_eq!(Arc::strong_count(&blocks), 1);
    }
}
