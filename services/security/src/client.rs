//! What a command needs to be let in by a router, or by etcd.

use std::path::{Path, PathBuf};

use axum::http::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpStream, UnixStream};
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use tonic::{Request, Status};
use tower::ServiceExt;

use crate::goaway::ReadUntilClosed;
use crate::watched::read;
use crate::{SecurityError, keys, tls};

/// A client's key and roots, as flags.
#[derive(clap::Args, Clone, Default)]
pub struct Credentials {
    /// Sent to the server as a bearer token
    #[arg(long, value_name = "KEY", hide_env_values = true, global = true)]
    pub api_key: Option<String>,
    /// The CA of a server that has TLS, as PEM [default: the system's, for an https:// address]
    #[arg(long, value_name = "FILE", global = true)]
    pub tls_ca: Option<PathBuf>,
}

/// Leaves the key out.
impl std::fmt::Debug for Credentials {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Credentials").field("tls_ca", &self.tls_ca).finish_non_exhaustive()
    }
}

/// A channel whose calls carry the key.
pub type Signed = InterceptedService<Channel, Bearer>;

#[derive(Clone)]
pub struct Bearer(Option<AsciiMetadataValue>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        self.0.clone().map(|value| request.metadata_mut().insert("authorization", value));
        Ok(request)
    }
}

fn roots(file: &Path) -> Result<String, SecurityError> {
    let text = read(file)?;
    tls::chain(&text, &file.display().to_string()).map(|_| text)
}

/// Trusts the `ca`, or else the system's roots, and shows `own`, a certificate and its key.
pub fn client_tls(
    ca: Option<&Path>,
    own: Option<(&Path, &Path)>,
) -> Result<ClientTlsConfig, SecurityError> {
    let config = match ca {
        Some(ca) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(roots(ca)?)),
        None => ClientTlsConfig::new().with_native_roots(),
    };
    let Some((cert, key)) = own else { return Ok(config) };
    Ok(config.identity(Identity::from_pem(roots(cert)?, read(key)?)))
}

impl Credentials {
    /// The text of `--tls-ca`.
    pub fn roots(&self) -> Result<Option<String>, SecurityError> {
        self.tls_ca.as_deref().map(roots).transpose()
    }

    /// `address`, with the scheme that it lacks.
    pub fn url(&self, address: &str) -> String {
        let scheme = if self.tls_ca.is_some() { "https" } else { "http" };
        if address.contains("://") { address.into() } else { format!("{scheme}://{address}") }
    }

    /// Connects to a router's gRPC front. The inner error is the connection's.
    pub async fn connect(
        &self,
        router: &str,
        tune: impl FnOnce(Endpoint) -> Endpoint,
    ) -> Result<Result<Signed, tonic::transport::Error>, SecurityError> {
        let key = self.api_key.as_deref().filter(|key| !key.is_empty());
        let key = key.map(|key| keys::check(key, "what was given as a key")).transpose()?;
        let mut bearer = Bearer(key.and_then(|key| format!("Bearer {key}").parse().ok()));
        bearer.0.iter_mut().for_each(|value| value.set_sensitive(true));
        let url = self.url(router);
        let tls = url.starts_with("https://").then(|| client_tls(self.tls_ca.as_deref(), None));
        let tls = tls.transpose()?;
        let connect = async {
            let endpoint = tune(Endpoint::from_shared(url.clone())?);
            let endpoint = tls.into_iter().try_fold(endpoint, Endpoint::tls_config)?;
            Ok(InterceptedService::new(open(&endpoint, &url).await?, bearer))
        };
        Ok(connect.await)
    }
}

/// As [`Endpoint::connect`], over a socket that is [read until it is closed](ReadUntilClosed).
async fn open(endpoint: &Endpoint, url: &str) -> Result<Channel, tonic::transport::Error> {
    if let Some(path) = url.strip_prefix("unix:") {
        let path = PathBuf::from(path.strip_prefix("//").unwrap_or(path));
        let unix = tower::service_fn(move |_: Uri| UnixStream::connect(path.clone()));
        let unix = unix.map_response(|socket| TokioIo::new(ReadUntilClosed(socket)));
        return endpoint.connect_with_connector(unix).await;
    }
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let wrap = |socket: TokioIo<TcpStream>| TokioIo::new(ReadUntilClosed(socket.into_inner()));
    endpoint.connect_with_connector(ServiceExt::<Uri>::map_response(tcp, wrap)).await
}
