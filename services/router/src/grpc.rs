//! The services of `tandem.v1`.

use std::pin::Pin;
use std::sync::Arc;

use tandem_proto::v1::cluster_server::Cluster;
use tandem_proto::v1::generate_event::Event;
use tandem_proto::v1::inference_server::Inference;
use tandem_proto::v1::{
    GenerateEvent, GenerateRequest, GenerateResponse, StatusRequest, StatusResponse,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_stream::{Stream, StreamExt};
use tonic::{Request, Response, Status};

use crate::Disaggregate;
use crate::directory::Directory;
use crate::session::Session;
use crate::validate::validate;

#[derive(Clone)]
pub struct Front {
    pub directory: Arc<Directory>,
    pub disaggregate: Disaggregate,
}

impl Front {
    /// Starts a request, which runs for as long as the receiver is kept.
    async fn open(
        &self,
        message: GenerateRequest,
    ) -> Result<mpsc::Receiver<Result<Event, Status>>, Status> {
        let (serving, tokenizer) = self.directory.serving(&message.model)?;
        let valid = tokio::task::spawn_blocking(|| validate(message, serving, tokenizer)).await;
        let valid = valid.map_err(|error| Status::internal(error.to_string()))??;
        let (events, receiver) = mpsc::channel(8);
        let disaggregate = self.disaggregate == Disaggregate::Always;
        tokio::spawn(
            Session { directory: Arc::clone(&self.directory), disaggregate, valid, events }.run(),
        );
        Ok(receiver)
    }
}

#[tonic::async_trait]
impl Inference for Front {
    type GenerateStreamStream = Pin<Box<dyn Stream<Item = Result<GenerateEvent, Status>> + Send>>;

    async fn generate(
        &self,
        message: Request<GenerateRequest>,
    ) -> Result<Response<GenerateResponse>, Status> {
        let mut events = self.open(message.into_inner()).await?;
        let mut response = GenerateResponse::default();
        while response.finished.is_none() {
            match events
                .recv()
                .await
                .ok_or_else(|| Status::unavailable("the router is stopping"))??
            {
                Event::Started(started) => response.started = Some(started),
                Event::Delta(delta) => {
                    response.text += &delta.text;
                    response.tokens.extend(delta.tokens);
                }
                Event::Finished(finished) => response.finished = Some(finished),
            }
        }
        Ok(Response::new(response))
    }

    async fn generate_stream(
        &self,
        message: Request<GenerateRequest>,
    ) -> Result<Response<Self::GenerateStreamStream>, Status> {
        let events = ReceiverStream::new(self.open(message.into_inner()).await?);
        Ok(Response::new(Box::pin(events.map(|event| Ok(GenerateEvent { event: Some(event?) })))))
    }
}

#[tonic::async_trait]
impl Cluster for Front {
    async fn status(&self, _: Request<StatusRequest>) -> Result<Response<StatusResponse>, Status> {
        Ok(Response::new(StatusResponse { nodes: self.directory.statuses() }))
    }
}
