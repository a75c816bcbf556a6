//! Clients that hold what they can of a router, until it cuts them off.

use std::future::poll_fn;
use std::time::Duration;

use prost::Message;
use prost::bytes::Bytes;
use serde_json::json;
use tandem_tests::client::{chat, sampled};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tonic::codegen::http::Request;

use super::inputs::CHAT;

const LARGEST_BODY: usize = 16 << 20;
/// Just inside the router's limit on a pause.
const PAUSE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy)]
pub enum Slow {
    SilentOverHttp,
    SilentOverGrpc,
    /// Sends all of the largest body but its end, and that byte by byte.
    UnfinishedOverHttp,
    UnfinishedOverGrpc,
    /// Asks for a long stream, and reads none of it.
    UnreadOverHttp,
    UnreadOverGrpc,
}

impl Slow {
    /// In their shares of a crowd.
    pub const MIX: [Self; 10] = [
        Self::SilentOverHttp,
        Self::SilentOverGrpc,
        Self::UnreadOverHttp,
        Self::UnreadOverGrpc,
        Self::UnfinishedOverHttp,
        Self::UnfinishedOverGrpc,
        Self::UnfinishedOverHttp,
        Self::UnfinishedOverGrpc,
        Self::UnfinishedOverHttp,
        Self::UnfinishedOverGrpc,
    ];

    pub async fn hold(self, http: &str, grpc: &str, filler: Bytes) -> anyhow::Result<()> {
        let head = |length| {
            format!("POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n\r\n")
        };
        let prefix = |length: usize| [&[0][..], &(length as u32).to_be_bytes()].concat();
        match self {
            Self::SilentOverHttp => drop(TcpStream::connect(http).await?.read_u8().await?),
            Self::SilentOverGrpc => drop(TcpStream::connect(grpc).await?.read_u8().await?),
            Self::UnfinishedOverHttp => {
                let mut socket = TcpStream::connect(http).await?;
                socket.write_all(head(LARGEST_BODY).as_bytes()).await?;
                socket.write_all(&filler).await?;
                while tokio::time::timeout(PAUSE, socket.read_u8()).await.is_err() {
                    socket.write_u8(b' ').await?;
                }
            }
            Self::UnfinishedOverGrpc => {
                let mut call = Call::open(grpc).await?;
                call.body.send_data(prefix(LARGEST_BODY).into(), false)?;
                call.body.send_data(filler, false)?;
                while tokio::time::timeout(PAUSE, &mut call.response).await.is_err() {
                    call.body.send_data(" ".into(), false)?;
                }
            }
            Self::UnreadOverHttp => {
                let mut body = super::inputs::hello();
                body["max_tokens"] = 100_000.into();
                body["stream"] = json!(true);
                body["seed"] = 20.into();
                let body = body.to_string();
                let mut socket = TcpStream::connect(http).await?;
                socket.write_all((head(body.len()) + &body).as_bytes()).await?;
                while socket.take_error()?.is_none() {
                    sleep(PAUSE).await;
                }
            }
            Self::UnreadOverGrpc => {
                let message = sampled(chat("Hello"), 100_000, 20).encode_to_vec();
                let mut call = Call::open(grpc).await?;
                call.body.send_data([prefix(message.len()), message].concat().into(), true)?;
                poll_fn(|context| call.body.poll_reset(context)).await?;
            }
        }
        Ok(())
    }
}

/// All of the largest body but its last bytes.
pub fn filler() -> Bytes {
    vec![b' '; LARGEST_BODY - 100].into()
}

/// A gRPC call on a connection of its own.
struct Call {
    body: h2::SendStream<Bytes>,
    response: h2::client::ResponseFuture,
    _connection: AbortOnDropHandle<Result<(), h2::Error>>,
}

impl Call {
    async fn open(address: &str) -> anyhow::Result<Self> {
        let (client, connection) =
            h2::client::handshake(TcpStream::connect(address).await?).await?;
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
        let request = Request::post(format!("http://{address}/tandem.v1.Inference/GenerateStream"));
        let request = request.header("content-type", "application/grpc").body(())?;
        let (response, body) = client.ready().await?.send_request(request, false)?;
        Ok(Self { body, response, _connection })
    }
}
