//! The ranks after the first. Each has a thread that repeats the first rank's passes, and plans nothing.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};

use tandem_kernels::{Batch, CommunicatorOf, DeviceError, Ops, spin_until};
use tandem_kv_cache::Retention;

use crate::rank_runner::{PassPart, RankRunner};

#[derive(Clone)]
pub enum Order {
    /// Start a pass. After each layer that it reports, the rank waits for `Proceed`.
    Forward(PassPart, Arc<Batch>),
    Proceed,
    /// Start the sampling of the target's latest pass.
    StartSampling(Arc<Batch>),
    /// Wait for the pass that was sampled last, and answer.
    FinishSampling,
    /// Wait for the device, and answer.
    Drain,
    /// Copy slots or store snapshots, and answer.
    WriteCache(Arc<[(Retention, Batch)]>),
    /// Free the draft, and answer.
    DropDraft,
}

/// The next message, or nothing once its sender is gone. The ranks of a step are seldom far apart, so it polls first.
fn receive<T>(messages: &Receiver<T>) -> Option<T> {
    let mut polled = Err(TryRecvError::Empty);
    spin_until(|| {
        polled = messages.try_recv();
        !matches!(polled, Err(TryRecvError::Empty))
    });
    polled.ok().or_else(|| messages.recv().ok())
}

/// Aborts a group when dropped, so that no rank waits for one that has ended, in a panic or otherwise.
struct AbortOnDrop<B: Ops>(CommunicatorOf<B>);

impl<B: Ops> Drop for AbortOnDrop<B> {
    fn drop(&mut self) {
        self.0.abort_as_ended();
    }
}

/// The first rank's end of the other ranks.
pub struct Followers<B: Ops> {
    channels: Vec<(Sender<Order>, Receiver<()>)>,
    /// The first rank's communicator, if there are others.
    group: Option<AbortOnDrop<B>>,
}

impl<B: Ops> Followers<B> {
    pub fn start(first: &RankRunner<B>, others: Vec<RankRunner<B>>) -> Result<Self, DeviceError> {
        let mut followers =
            Self { channels: Vec::new(), group: first.communicator.clone().map(AbortOnDrop) };
        for (runner, rank) in others.into_iter().zip(1..) {
            let (order, orders) = channel();
            let (answers, answered) = channel();
            let thread = std::thread::Builder::new().name(format!("tandem-rank-{rank}"));
            thread.spawn(move || follow(runner, &orders, &answers)).map_err(|error| {
                DeviceError::Unavailable(format!("cannot start the thread of rank {rank}: {error}"))
            })?;
            followers.channels.push((order, answered));
        }
        Ok(followers)
    }

    pub fn is_empty(&self) -> bool {
        self.channels.is_empty()
    }

    /// A rank that has ended has aborted the group, which the next check shows.
    pub fn send(&self, order: &Order) {
        self.channels.iter().for_each(|(orders, _)| _ = orders.send(order.clone()));
    }

    /// Gives all ranks an order that they answer, while the first rank does its own part.
    pub fn with_all<T>(
        &self,
        order: &Order,
        own_part: impl FnOnce() -> Result<T, DeviceError>,
    ) -> Result<T, DeviceError> {
        // First, since only a rank that waits for its device notices a fault there, and frees the others.
        self.send(order);
        let result = self.abort_on_error(own_part())?;
        for (_, answered) in &self.channels {
            self.check()?;
            receive(answered);
        }
        self.check().map(|()| result)
    }

    /// Fails once any rank has failed.
    pub fn check(&self) -> Result<(), DeviceError> {
        self.group.iter().try_for_each(|group| group.0.check())
    }

    /// Passes a failure of the first rank on to the others. The error is then the group's first.
    pub fn abort_on_error<T>(&self, result: Result<T, DeviceError>) -> Result<T, DeviceError> {
        match (result, &self.group) {
            (Err(error), Some(group)) => Err(group.0.abort(error)),
            (result, _) => result,
        }
    }
}

fn follow<B: Ops>(mut runner: RankRunner<B>, orders: &Receiver<Order>, answers: &Sender<()>) {
    let group = AbortOnDrop::<B>(runner.communicator.clone().expect("a follower is in a group"));
    runner.backend.bind_thread();
    while let Some(order) = receive(orders) {
        let outcome = match order {
            Order::Forward(part, batch) => {
                let pause = |backend: &B, _| await_proceed(backend, orders, answers);
                // A failed submission shows only in a wait, which here waits for nothing.
                runner.forward(part, &batch, pause).and_then(|_| runner.backend.wait(usize::MAX))
            }
            Order::StartSampling(batch) => {
                runner.start_sampling(&batch, 0).and_then(|()| runner.backend.wait(usize::MAX))
            }
            Order::FinishSampling => runner.finish_sampling(0).map(|_| _ = answers.send(())),
            Order::Drain => runner.backend.wait(0).map(|()| _ = answers.send(())),
            Order::WriteCache(batches) => {
                runner.write_cache(&batches).map(|()| _ = answers.send(()))
            }
            Order::DropDraft => runner.drop_draft().map(|()| _ = answers.send(())),
            Order::Proceed => unreachable!("all ranks report the same layers"),
        };
        if let Err(error) = outcome {
            group.0.abort(error);
            return;
        }
    }
}

/// Waits between two layers, where the first rank may leave the devices to another node.
fn await_proceed<B: Ops>(
    backend: &B,
    orders: &Receiver<Order>,
    answers: &Sender<()>,
) -> Result<(), DeviceError> {
    loop {
        match receive(orders) {
            Some(Order::Proceed) => return Ok(()),
            Some(Order::Drain) => backend.wait(0).map(|()| _ = answers.send(()))?,
            _ => return Err(DeviceError::Unavailable("the first rank has left its pass".into())),
        }
    }
}
