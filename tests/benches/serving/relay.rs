//! A slow link on loopback, for transfers alone. Other connections pass at full speed.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tandem_tests::cluster::port;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc;

/// How the next transfers are treated, and what the last one met.
#[derive(Clone, Copy, Default)]
pub struct State {
    /// Bytes a second for each connection.
    pub rate: Option<f64>,
    /// Once a transfer has been opened, nothing passes until so many bytes have come.
    pub holds_back: u64,
    /// When they had, and when the last bytes passed.
    pub released: Option<Instant>,
    pub passed: Option<Instant>,
}

/// Forwards connections to `to`. Returns its own address.
pub async fn start(to: String, state: Arc<Mutex<State>>) -> String {
    let (listener, address) = port().await;
    tokio::spawn(async move {
        while let (Ok((from, _)), Ok(to)) = (listener.accept().await, TcpStream::connect(&to).await)
        {
            tokio::spawn(forward(from, to, Arc::clone(&state)));
        }
    });
    address
}

async fn forward(
    mut from: TcpStream,
    mut to: TcpStream,
    state: Arc<Mutex<State>>,
) -> std::io::Result<()> {
    let mut first = [0];
    from.peek(&mut first).await?;
    [&from, &to].into_iter().try_for_each(|stream| stream.set_nodelay(true))?;
    if !tandem_transfer::is_transfer(first[0]) {
        return tokio::io::copy_bidirectional(&mut from, &mut to).await.map(drop);
    }
    let (sent, mut back) = from.into_split();
    let (mut replies, onward) = to.into_split();
    let (queue, queued) = mpsc::channel(QUEUED);
    tokio::try_join!(
        take(sent, queue, &state),
        pass(queued, onward, &state),
        tokio::io::copy(&mut replies, &mut back)
    )
    .map(drop)
}

const READ: usize = 64 << 10;
/// Reads that may wait, which stand for what a real link has in flight.
const QUEUED: usize = 16;

async fn take(
    mut from: OwnedReadHalf,
    queue: mpsc::Sender<Vec<u8>>,
    state: &Mutex<State>,
) -> std::io::Result<()> {
    let mut held = Vec::new();
    let mut total = 0;
    let holds_back = state.lock().unwrap().holds_back;
    loop {
        let mut bytes = Vec::with_capacity(READ);
        if from.read_buf(&mut bytes).await? == 0 {
            return Ok(());
        }
        total += bytes.len() as u64;
        held.push(bytes);
        // The opening frame is shorter than any page.
        if total < 1000 || total >= holds_back {
            if held.len() > 1 {
                state.lock().unwrap().released = Some(Instant::now());
            }
            for bytes in held.drain(..) {
                let _ = queue.send(bytes).await;
            }
        }
    }
}

async fn pass(
    mut queued: mpsc::Receiver<Vec<u8>>,
    mut to: OwnedWriteHalf,
    state: &Mutex<State>,
) -> std::io::Result<()> {
    // The timer's grain. An idle link saves up no more than this.
    const SLACK: Duration = Duration::from_millis(3);
    let rate = state.lock().unwrap().rate;
    let mut free = Instant::now();
    while let Some(bytes) = queued.recv().await {
        if let Some(rate) = rate {
            free = free.max(Instant::now() - SLACK)
                + Duration::from_secs_f64(bytes.len() as f64 / rate);
            tokio::time::sleep_until(free.into()).await;
        }
        to.write_all(&bytes).await?;
        state.lock().unwrap().passed = Some(Instant::now());
    }
    to.shutdown().await
}
