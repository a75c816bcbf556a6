//! One request, with all its answers. Dropping the future cancels it on all nodes.

use std::sync::Arc;

use futures_util::future::try_join;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use tandem_proto::v1::GenerateEvent;
use tokio::sync::{SetOnce, mpsc, oneshot};
use tokio::task::yield_now;
use tonic::Status;

use crate::choice::Choice;
use crate::closing::Admitted;
use crate::directory::Directory;
use crate::observation::Observation;
use crate::validate::Valid;

/// Answers of one request that are on the nodes at a time, unless one prompt has more.
const AT_ONCE: u32 = 128;

pub struct Session {
    /// First, so that it is recorded while a router that is stopping still waits.
    pub observation: Observation,
    pub admitted: Admitted,
    pub directory: Arc<Directory>,
    pub valid: Valid,
    pub events: mpsc::Sender<Result<GenerateEvent, Status>>,
    /// Set once nodes have taken the first answer. None may turn the others away.
    pub is_taken: SetOnce<()>,
}

impl Session {
    /// Serves the request until it ends or the client stops listening.
    pub async fn run(self) {
        let prompts = stream::iter(0..self.valid.questions.len()).map(Ok);
        let at_once = (AT_ONCE / self.valid.choices).max(1) as usize;
        let outcome = tokio::select! {
            () = self.events.closed() => Ok(()),
            status = self.admitted.overdue() => Err(status),
            outcome = prompts.try_for_each_concurrent(at_once, |index| self.serve(index)) => outcome,
        };
        if let Err(status) = outcome {
            self.observation.note_fault(&status);
            let _ = self.events.send(Err(status)).await;
        }
    }

    /// The first answer to a prompt goes ahead. The others follow it to its node once that has the
    /// prompt's KV, and find it in the prefix cache.
    async fn serve(&self, prompt: usize) -> Result<(), Status> {
        if prompt > 0 {
            self.is_taken.wait().await;
        }
        let (has_prompt, home) = oneshot::channel();
        let first = Choice::new(self, prompt, 0, Some(has_prompt)).serve(None);
        let others = async {
            let Ok(home) = home.await else { return Ok(()) };
            // Each copies the prompt, so other work goes between them.
            let choices = stream::iter(1..self.valid.choices)
                .then(|choice| yield_now().map(move |()| Ok(choice)));
            choices
                .try_for_each_concurrent(None, |choice| {
                    Choice::new(self, prompt, choice, None).serve(Some(&home))
                })
                .await
        };
        try_join(first, others).await.map(drop)
    }
}
