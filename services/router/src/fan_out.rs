//! Runs all the answers of one request. Dropping the future cancels them on all nodes.

use futures_util::future::try_join;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use tandem_routing::Start;
use tokio::sync::oneshot;
use tokio::task::yield_now;

use crate::continuation::Continuation;
use crate::dispatcher::Dispatcher;
use crate::emitter::Emitter;
use crate::error::RouterError;
use crate::session::Session;

/// Answers of one request that are on the nodes at a time, unless one prompt has more.
const AT_ONCE: u32 = 128;

impl Session {
    /// Serves the request until it ends or the client stops listening.
    pub async fn run(self) {
        let prompts = stream::iter(0..self.valid.prompts.len()).map(Ok);
        let at_once = (AT_ONCE / self.valid.choices).max(1) as usize;
        let outcome = tokio::select! {
            () = self.events.closed() => Ok(()),
            error = self.admitted.overdue() => Err(error),
            outcome = prompts.try_for_each_concurrent(at_once, |index| self.serve(index)) => outcome,
        };
        if let Err(error) = outcome {
            self.observation.note_fault(&error);
            let _ = self.events.send(Err(error)).await;
        }
    }

    /// The first answer to a prompt goes ahead. The others follow it to its node once that has the
    /// prompt's KV, and find it in the prefix cache.
    ///
    /// An answer's future is large, so it is boxed and not copied into those around it.
    async fn serve(&self, prompt: usize) -> Result<(), RouterError> {
        if let Some(Continuation { finished: Some(finished), .. }) = &self.valid.continuation {
            let mut emitter = Emitter::new(self, prompt, 0);
            emitter.start().await?;
            return emitter.finish(Vec::new(), finished.clone()).await;
        }
        if prompt > 0 {
            self.is_taken.wait().await;
        }
        let start = if prompt == 0 { Start::First } else { Start::Later };
        let (has_prompt, home) = oneshot::channel();
        let first = Box::pin(Dispatcher::new(self, prompt, 0, start, Some(has_prompt)).run());
        let others = async {
            let Ok(home) = home.await else { return Ok(()) };
            // Each copies the prompt, so other work goes between them.
            let choices = stream::iter(1..self.valid.choices)
                .then(|choice| yield_now().map(move |()| Ok(choice)));
            choices
                .try_for_each_concurrent(None, |choice| {
                    Dispatcher::new(self, prompt, choice, Start::Beside(home.clone()), None).run()
                })
                .await
        };
        try_join(first, others).await.map(drop)
    }
}
