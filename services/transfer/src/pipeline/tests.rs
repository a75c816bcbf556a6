//! The pipeline on a simulated link. Timers count whole milliseconds, so here one stands for a microsecond.

use std::cell::Cell;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use tandem_proto::internal::kv_frame::Frame;
use tandem_proto::internal::{Done, End, Piece};
use tokio::time::{Instant, sleep, sleep_until};

use super::protocol::Frames;
use super::simulated::{Fabric, Times, connection};
use super::{MOST_IN_FLIGHT, Protocol, receive, send};
use crate::TransferError;

const PROTOCOLS: [(&str, Protocol); 4] = [
    ("NCCL", Protocol::NCCL),
    ("RDMA", Protocol::RDMA),
    ("RDMA from staging", Protocol::RDMA_FROM_STAGING),
    ("RDMA to staging", Protocol::RDMA_TO_STAGING),
];

/// An 8B model's 32 layers, for four prefill chunks of 512 tokens. Each is a piece of 2 MiB.
const PIECES: u32 = 128;

/// 100 Gb/s, with a round trip of 200 microseconds.
const TIMES: Times = Times {
    on_link: Duration::from_millis(168),
    delay: Duration::from_millis(100),
    gather: Duration::from_millis(30),
    scatter: Duration::from_millis(15),
    verify: Duration::from_millis(15),
};

/// Sends all pieces. Gives the time until the last is verified, and the time that the sender reports.
async fn transfer(
    fabric: &Fabric,
    delay: Duration,
    pieces: impl Stream<Item = u32> + Unpin,
    window: usize,
) -> [Duration; 2] {
    let [mut near, mut far] = connection(delay);
    let [mut sender, mut receiver] = [fabric; 2];
    let start = Instant::now();
    let sent = Cell::new(0);
    let sending = async {
        let count = |_: &u32| sent.set(sent.get() + 1);
        let busy = send(&mut sender, &mut near, pieces, window, count).await?;
        near.send(Frame::End(End::default())).await.map(|()| busy)
    };
    let (busy, _) = tokio::try_join!(sending, receive(&mut receiver, &mut far)).unwrap();
    assert_eq!(sent.get(), PIECES);
    assert_eq!(*fabric.verified.borrow(), Vec::from_iter(0..PIECES));
    [start.elapsed(), busy]
}

async fn share_of_rate(protocol: Protocol, times: Times, window: usize) -> f64 {
    let fabric = Fabric::new(protocol, times);
    let [time, _] = transfer(&fabric, times.delay, stream::iter(0..PIECES), window).await;
    (PIECES * times.on_link).div_duration_f64(time)
}

#[tokio::test(start_paused = true)]
async fn pieces_in_flight_reach_nine_tenths_of_a_delayed_link_and_one_piece_does_not() {
    for (name, protocol) in PROTOCOLS {
        let several = share_of_rate(protocol, TIMES, MOST_IN_FLIGHT).await;
        let one = share_of_rate(protocol, TIMES, 1).await;
        let window = protocol.window;
        println!(
            "{name}: {:.1}% with {window} in flight, {:.1}% with 1",
            100.0 * several,
            100.0 * one
        );
        assert!((0.9..1.0).contains(&several) && one < 0.5, "{name}: {several} and {one}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_window_stays_bounded_on_a_link_that_it_cannot_fill() {
    let times = Times { delay: 10 * TIMES.on_link, ..TIMES };
    for (name, protocol) in PROTOCOLS {
        let share = share_of_rate(protocol, times, usize::MAX).await;
        assert!(share < protocol.window as f64 / 20.0, "{name}: {share}");
    }
}

#[tokio::test(start_paused = true)]
async fn pieces_arrive_once_and_in_order_whichever_stage_is_slowest() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (_, protocol) in PROTOCOLS.into_iter().cycle().take(100) {
        let [on_link, delay, gather, scatter, verify] =
            [(); 5].map(|()| Duration::from_millis(rng.u64(1..100)));
        let times = Times { on_link, delay, gather, scatter, verify };
        assert!(share_of_rate(protocol, times, rng.usize(1..=MOST_IN_FLIGHT)).await < 1.0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_piece_lands_before_the_next_is_computed_and_waiting_is_not_time_on_the_link() {
    const LAYER: Duration = Duration::from_secs(100);
    for (name, protocol) in PROTOCOLS {
        let fabric = &Fabric::new(protocol, TIMES);
        let start = Instant::now();
        let computed = stream::iter(0..PIECES).then(async |number| {
            sleep_until(start + number * LAYER).await;
            assert_eq!(fabric.verified.borrow().len(), number as usize, "{name}");
            number
        });
        let [_, busy] = transfer(fabric, TIMES.delay, Box::pin(computed), MOST_IN_FLIGHT).await;
        assert!((TIMES.on_link..5 * TIMES.on_link).contains(&(busy / PIECES)), "{name}: {busy:?}");
    }
}

/// The sender's error if its peer sends nothing but `frame`, after some pieces have started.
async fn senders_error(protocol: Protocol, frame: Option<Frame>) -> TransferError {
    let fabric = Fabric::new(protocol, TIMES);
    let [mut near, mut far] = connection(TIMES.delay);
    let peer = async {
        sleep(TIMES.gather).await;
        if let Some(frame) = frame {
            far.send(frame).await.unwrap();
        }
    };
    let mut sender = &fabric;
    let sending = send(&mut sender, &mut near, stream::iter(0..PIECES), MOST_IN_FLIGHT, |_| {});
    tokio::join!(sending, peer).0.unwrap_err()
}

#[tokio::test(start_paused = true)]
async fn a_sender_with_pieces_in_flight_stops_at_a_refusal_a_stray_frame_or_silence() {
    for (name, protocol) in PROTOCOLS {
        let error = senders_error(protocol, Some(Frame::Refusal("no".into()))).await;
        assert!(matches!(error, TransferError::Refused(_)), "{name}: {error}");
    }
    // No header has been sent by then.
    for protocol in [Protocol::RDMA, Protocol::RDMA_TO_STAGING] {
        let error = senders_error(protocol, Some(Frame::Consumed(Done {}))).await;
        assert!(matches!(error, TransferError::Protocol(_)), "{error}");
    }
    let error = senders_error(Protocol::RDMA_TO_STAGING, None).await;
    assert!(matches!(error, TransferError::Stalled(_)), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_receiver_refuses_more_headers_than_the_window_and_an_end_with_pieces_in_flight() {
    let header = |layer| Frame::Piece(Piece { layer, ..Piece::default() });
    let too_many = Vec::from_iter((0..=MOST_IN_FLIGHT as u32).map(header));
    for frames in [too_many, vec![header(0), Frame::End(End::default())]] {
        let fabric = Fabric::new(Protocol::NCCL, TIMES);
        let [mut near, mut far] = connection(TIMES.delay);
        for frame in frames {
            near.send(frame).await.unwrap();
        }
        let error = receive(&mut &fabric, &mut far).await.unwrap_err();
        assert!(matches!(error, TransferError::Protocol(_)), "{error}");
    }
}
