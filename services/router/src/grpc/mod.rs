//! The gRPC front: `tandem.v1`, health and reflection.

mod cluster;
mod gate;

use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use tandem_placement::Placement;
use tandem_proto::v1::cluster_server::{self, ClusterServer};
use tandem_proto::v1::inference_server::{self, Inference, InferenceServer};
use tandem_proto::v1::*;
use tandem_trust::{Access, Caller, Door};
use tonic::service::Routes;
use tonic::{Request, Response, Status};
use tonic_health::ServingStatus;

use self::gate::Deadline;
use crate::guard::Call;
use crate::limits::MAX_REQUEST_BYTES;
use crate::observation::Observation;
use crate::service::Service;

/// A client that misses a ping for this long has its requests cancelled.
const CLIENT_SILENCE: Duration = Duration::from_secs(30);

pub async fn serve(
    (door, access): (Door, Access),
    service: Service,
    placement: Placement,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_service_status(cluster_server::SERVICE_NAME, ServingStatus::Serving).await;
    let mut changes = service.directory.size.subscribe();
    let report = async || {
        let can_serve = service.health().is_ok();
        let status = if can_serve { ServingStatus::Serving } else { ServingStatus::NotServing };
        for name in ["", inference_server::SERVICE_NAME] {
            reporter.set_service_status(name, status).await;
        }
    };
    report().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let inference =
        InferenceServer::new(service.clone()).max_decoding_message_size(MAX_REQUEST_BYTES);
    // Only what is added before the gate passes it.
    let gated = Routes::new(inference)
        .into_axum_router()
        .route_layer(axum::middleware::from_fn(gate::admit));
    let routes = Routes::from(gated)
        .add_service(ClusterServer::new(cluster::Keeper {
            directory: service.directory.clone(),
            placement,
        }))
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    let guard = axum::middleware::from_fn_with_state((access, service.clone()), crate::guard::grpc);
    let routes = Routes::from(routes.into_axum_router().layer(guard));
    // The end of these closes the port, and has the server ask its clients to go elsewhere.
    let shut = &service.closing.shut;
    let connections = stream::unfold(door, async |mut door| {
        Some((Ok::<_, std::io::Error>(shut.run_until_cancelled(door.next()).await?), door))
    });
    let server = tonic::transport::Server::builder()
        .http2_keepalive_interval(Some(CLIENT_SILENCE))
        .http2_keepalive_timeout(Some(CLIENT_SILENCE))
        // A client may cancel many requests at once without losing its connection.
        .http2_max_pending_accept_reset_streams(Some(4096))
        .add_routes(routes)
        .serve_with_incoming_shutdown(connections, std::future::pending());
    let mut is_closing = false;
    tokio::pin!(server);
    loop {
        tokio::select! {
            outcome = &mut server => return Ok(outcome?),
            Ok(()) = changes.changed() => {}
            () = service.closing.began.cancelled(), if !is_closing => is_closing = true,
        }
        report().await;
    }
}

type Reply<T> = Result<Response<T>, Status>;

impl Service {
    fn observe(&self, message: &Request<GenerateRequest>) -> (Caller, Observation) {
        let call: &Call = message.extensions().get().expect("the guard has passed it");
        let is_chat = matches!(message.get_ref().prompt, Some(generate_request::Prompt::Chat(_)));
        (call.caller, Observation::begin(&self.meters, call, is_chat))
    }
}

#[tonic::async_trait]
impl Inference for Service {
    type GenerateStreamStream = BoxStream<'static, Result<GenerateEvent, Status>>;

    async fn generate(&self, message: Request<GenerateRequest>) -> Reply<GenerateResponse> {
        let mut others =
            self.generate(self.observe(&message), message.into_inner()).await?.gather(true).await?;
        let first = others.remove(0);
        Ok(Response::new(GenerateResponse { others, ..first }))
    }

    async fn generate_stream(
        &self,
        message: Request<GenerateRequest>,
    ) -> Reply<Self::GenerateStreamStream> {
        let deadline = message.extensions().get::<Deadline>().copied().unwrap_or_default();
        let running = self.generate(self.observe(&message), message.into_inner()).await?;
        let events = stream::try_unfold(running, move |mut running| async move {
            let event = deadline.bound(running.next()).await??;
            Ok(event.map(|event| (event, running)))
        });
        Ok(Response::new(Box::pin(events)))
    }

    async fn list_models(&self, _: Request<ListModelsRequest>) -> Reply<ListModelsResponse> {
        Ok(Response::new(ListModelsResponse { models: self.directory.models() }))
    }

    async fn tokenize(&self, message: Request<TokenizeRequest>) -> Reply<TokenizeResponse> {
        self.tokenize(message.into_inner()).await.map(Response::new)
    }

    async fn detokenize(&self, message: Request<DetokenizeRequest>) -> Reply<DetokenizeResponse> {
        Ok(Response::new(DetokenizeResponse { text: self.detokenize(message.into_inner()).await? }))
    }
}
