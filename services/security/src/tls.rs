//! A front's certificate, and the mutual TLS of a cluster's members.

use std::fmt::Display;
use std::io;
use std::path::Path;
use std::sync::Arc;

use hyper_util::rt::TokioIo;
use tokio::net::{TcpStream, ToSocketAddrs};
use tokio_rustls::rustls::client::danger::ServerCertVerifier;
use tokio_rustls::rustls::client::{WebPkiServerVerifier, verify_server_name};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::danger::ClientCertVerifier;
use tokio_rustls::rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig, crypto};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tonic::transport::{Channel, Endpoint};

use crate::goaway::ReadUntilClosed;
use crate::watched::{self, Texts, Watched};
use crate::{Authority, SecurityError, Stream};

/// The DNS name that a member's certificate has, unless another is chosen. Addresses are not
/// checked, since they change with every start.
pub const MEMBER_NAME: &str = "tandem";

const HAS_VERSIONS: &str = "the provider has the usual versions";

fn provider() -> Arc<crypto::CryptoProvider> {
    Arc::new(crypto::aws_lc_rs::default_provider())
}

type Chain = Vec<CertificateDer<'static>>;

pub(crate) fn chain(text: &str, flag: &str) -> Result<Chain, SecurityError> {
    let chain = CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Chain, _>>();
    let none = || SecurityError(format!("{flag} has no readable certificate; give a PEM file"));
    chain.ok().filter(|chain| !chain.is_empty()).ok_or_else(none)
}

/// A certificate with its key, and the start of the flags that named them.
struct Identity(Chain, PrivateKeyDer<'static>, &'static str);

impl Identity {
    fn read(cert: &str, key: &str, flags: &'static str) -> Result<Self, SecurityError> {
        let chain = chain(cert, &format!("{flags}-cert"))?;
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).map_err(|_| {
            SecurityError(format!(
                "{flags}-key has no readable key; give a PEM file with no passphrase"
            ))
        })?;
        Ok(Self(chain, key, flags))
    }

    fn mismatch(&self, cause: impl Display) -> SecurityError {
        let flags = self.2;
        SecurityError(format!(
            "{flags}-key does not go with {flags}-cert ({cause}); give that one's key"
        ))
    }

    fn server(&self, clients: Arc<dyn ClientCertVerifier>) -> Result<ServerConfig, SecurityError> {
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .expect(HAS_VERSIONS)
            .with_client_cert_verifier(clients);
        builder.with_single_cert(self.0.clone(), self.1.clone_key()).map_err(|e| self.mismatch(e))
    }
}

/// What a router shows its clients.
#[derive(Clone)]
pub struct Certificate(Arc<Watched<[Arc<ServerConfig>; 2]>>);

impl Certificate {
    /// From PEM files, which are read again when they change.
    pub fn open(cert: &Path, key: &Path) -> Result<Self, SecurityError> {
        let make = |texts: &[String]| {
            let identity = Identity::read(&texts[0], &texts[1], "--tls")?;
            let config = identity.server(WebPkiClientVerifier::no_client_auth())?;
            Ok(["http/1.1", "h2"].map(|protocol| {
                let mut config = config.clone();
                config.alpn_protocols = vec![protocol.into()];
                Arc::new(config)
            }))
        };
        // A certificate and its key are seldom replaced in the same instant.
        let update = move |texts: &Texts, _: &_| {
            let configs = watched::all(texts).and_then(|texts| make(&texts));
            configs
                .inspect_err(|error| {
                    tracing::warn!("{error}. The earlier certificate stays in use")
                })
                .ok()
        };
        Watched::open(&[cert, key], make, update).map(Self)
    }

    /// For the HTTP front and for the gRPC front.
    pub fn acceptors(&self) -> [Acceptor; 2] {
        [0, 1].map(|front| Acceptor(Side::Front(self.clone(), front)))
    }
}

struct Configs {
    name: ServerName<'static>,
    client: Arc<ClientConfig>,
    /// For members only, and for anybody.
    servers: [Arc<ServerConfig>; 2],
}

/// A member's files, as far as they are usable.
struct Credentials {
    /// The last certificate and key that went together.
    identity: [String; 2],
    /// Absent while `--cluster-ca` is unusable, or has not signed `identity`.
    configs: Option<Arc<Configs>>,
}

impl Credentials {
    fn new(ca: &str, cert: &str, key: &str, name: &str) -> Result<Self, SecurityError> {
        let configs = Some(Arc::new(Configs::new(ca, cert, key, name)?));
        Ok(Self { identity: [cert.into(), key.into()], configs })
    }

    /// An earlier certificate may stay in use, but never an earlier CA, which may have been removed on purpose.
    fn updated(&self, texts: &Texts, name: &str) -> Self {
        let error =
            match watched::all(texts).and_then(|all| Self::new(&all[0], &all[1], &all[2], name)) {
                Ok(updated) => return updated,
                Err(error) => error,
            };
        let [cert, key] = &self.identity;
        let earlier = texts[0].as_ref().ok().and_then(|ca| Self::new(ca, cert, key, name).ok());
        match earlier {
            Some(_) => tracing::warn!("{error}. The earlier certificate stays in use"),
            None => tracing::error!("{error}. No new connection is trusted until then"),
        }
        earlier.unwrap_or_else(|| Self { identity: self.identity.clone(), configs: None })
    }
}

impl Configs {
    /// Holds its own certificate to what its peers will ask of it.
    fn new(ca: &str, cert: &str, key: &str, name: &str) -> Result<Self, SecurityError> {
        let identity = Identity::read(cert, key, "--cluster")?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(chain(ca, "--cluster-ca")?);
        let no_root =
            |cause| SecurityError(format!("--cluster-ca is not usable ({cause}); give a CA's"));
        let roots = Arc::new(roots);
        let servers = WebPkiServerVerifier::builder_with_provider(Arc::clone(&roots), provider())
            .build()
            .map_err(no_root)?;
        let members = WebPkiClientVerifier::builder_with_provider(roots, provider());
        let anybody = members.clone().allow_unauthenticated().build().map_err(no_root)?;
        let members = members.build().map_err(no_root)?;

        let unfit = |cause: &dyn Display| {
            SecurityError(format!(
                "other members would refuse --cluster-cert ({cause}); give one that --cluster-ca has \
                 signed for the DNS name {name:?}, as a server and as a client"
            ))
        };
        let name = ServerName::try_from(name.to_owned()).map_err(|cause| unfit(&cause))?;
        let own = &identity.0[0];
        let rest = &identity.0[1..];
        let now = UnixTime::now();
        servers.verify_server_cert(own, rest, &name, &[], now).map_err(|cause| unfit(&cause))?;
        members.verify_client_cert(own, rest, now).map_err(|cause| unfit(&cause))?;

        let client = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .expect(HAS_VERSIONS)
            .with_webpki_verifier(servers)
            .with_client_auth_cert(identity.0.clone(), identity.1.clone_key())
            .map_err(|cause| identity.mismatch(cause))?;
        let servers = [identity.server(members)?, identity.server(anybody)?].map(Arc::new);
        Ok(Self { name, client: Arc::new(client), servers })
    }
}

/// What a router or a node shows the other members, and asks of them.
#[derive(Clone)]
pub struct Membership(Arc<Watched<Credentials>>);

impl Membership {
    /// From the PEM files of the CA, the certificate and its key, which are read again when they change.
    pub fn open(files: [&Path; 3], name: &str) -> Result<Self, SecurityError> {
        let make = |texts: &[String]| Credentials::new(&texts[0], &texts[1], &texts[2], name);
        let name = name.to_owned();
        Watched::open(&files, make, move |texts, earlier| Some(earlier.updated(texts, &name)))
            .map(Self)
    }

    fn configs(&self) -> io::Result<Arc<Configs>> {
        self.0.get().configs.clone().ok_or_else(|| io::Error::other("--cluster-ca is not usable"))
    }

    /// For the members of one process. Nobody else can ever have it.
    pub fn private() -> Result<Self, SecurityError> {
        let authority = Authority::new()?;
        let ca = authority.pem();
        let own = authority.issue(&[MEMBER_NAME])?;
        Watched::open(&[], |_| Credentials::new(&ca, &own.cert, &own.key, MEMBER_NAME), |_, _| None)
            .map(Self)
    }

    /// Lets only members in.
    pub fn acceptor(&self) -> Acceptor {
        Acceptor(Side::Member { membership: self.clone(), is_strict: true })
    }

    /// Also lets in those who show no certificate, such as health probes.
    pub fn lenient_acceptor(&self) -> Acceptor {
        Acceptor(Side::Member { membership: self.clone(), is_strict: false })
    }
}

/// A server's side of handshakes.
#[derive(Clone)]
pub struct Acceptor(Side);

#[derive(Clone)]
enum Side {
    Front(Certificate, usize),
    Member { membership: Membership, is_strict: bool },
}

impl Acceptor {
    pub(crate) async fn accept(&self, socket: TcpStream) -> io::Result<Stream> {
        let (configs, is_strict) = match &self.0 {
            Side::Front(certificate, front) => {
                let acceptor = TlsAcceptor::from(Arc::clone(&certificate.0.get()[*front]));
                return Ok(Stream::tls(acceptor.accept(socket).await?, false));
            }
            Side::Member { membership, is_strict } => (membership.configs()?, *is_strict),
        };
        let config = Arc::clone(&configs.servers[usize::from(!is_strict)]);
        let stream = TlsAcceptor::from(config).accept(socket).await?;
        // The CA may sign for others too.
        let is_member = stream.get_ref().1.peer_certificates().is_some_and(|chain| {
            let own = chain.first().and_then(|own| ParsedCertificate::try_from(own).ok());
            own.is_some_and(|own| verify_server_name(&own, &configs.name).is_ok())
        });
        if is_strict && !is_member {
            return Err(io::Error::other("its certificate is for another name"));
        }
        Ok(Stream::tls(stream, is_member))
    }
}

/// Connects to a node, as a member if there is a `membership`.
pub async fn connect(
    address: impl ToSocketAddrs,
    membership: Option<&Membership>,
) -> io::Result<Stream> {
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    let Some(configs) = membership.map(Membership::configs).transpose()? else {
        return Ok(socket.into());
    };
    let connector = TlsConnector::from(Arc::clone(&configs.client));
    Ok(Stream::tls(connector.connect(configs.name.clone(), socket).await?, true))
}

/// Connects a gRPC channel. The endpoint's scheme is `http` either way.
pub async fn channel(
    endpoint: Endpoint,
    membership: Option<Membership>,
) -> Result<Channel, tonic::transport::Error> {
    let connector = tower::service_fn(move |uri: axum::http::Uri| {
        let address = uri.authority().map(ToString::to_string);
        let membership = membership.clone();
        async move {
            let stream = connect(address.unwrap_or_default(), membership.as_ref()).await?;
            io::Result::Ok(TokioIo::new(ReadUntilClosed(stream)))
        }
    });
    endpoint.connect_with_connector(connector).await
}
