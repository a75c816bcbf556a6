//! The flags for keys and certificates.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::Args;
use tandem_launch::flags::time;
use tandem_placement::{EtcdAccess, EtcdUser, Placement, PlacementError};
use tandem_router::browsers::{self, Browsers};
use tandem_security::client_tls;
use tandem_security::{Access, Certificate, Keys, MEMBER_NAME, Membership, SecurityError};

#[derive(Args)]
#[command(next_help_heading = "Guarding the fronts")]
pub struct Guard {
    /// A key that may use the models; may be given several times [default: anybody may]
    #[arg(long, value_name = "KEY", hide_env_values = true)]
    api_key: Vec<String>,
    /// More of them, one on each line, with any name=NAME, and any priority=N that it may ask for; changes take effect within a second
    #[arg(long, value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// A key that may change policy [default: nobody may if there are API keys, else anybody]
    #[arg(long, value_name = "KEY", hide_env_values = true)]
    admin_key: Vec<String>,
    /// More of them, as for --api-key-file
    #[arg(long, value_name = "FILE")]
    admin_key_file: Option<PathBuf>,
    /// Serve beyond loopback with no API key, so that anybody on the network can use the models
    #[arg(long)]
    pub insecure: bool,
    /// Serve /metrics/load with no key, for a gateway's endpoint picker; it shows only queue lengths and KV cache use
    #[arg(long)]
    pub public_load_metrics: bool,
    /// Web pages that may call, such as https://chat.example.com, or * for all; separated by commas
    #[arg(long, value_name = "ORIGINS", value_delimiter = ',', value_parser = browsers::origin)]
    allowed_origin: Vec<String>,
    /// Host names besides localhost that a router with no API key answers to; separated by commas
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = browsers::host)]
    allowed_host: Vec<String>,
    /// Serve both fronts over TLS, with this certificate and its chain, as PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

fn pair<'a>(cert: &'a Option<PathBuf>, key: &'a Option<PathBuf>) -> Option<(&'a Path, &'a Path)> {
    cert.as_deref().zip(key.as_deref())
}

impl Guard {
    pub fn access(&self) -> Result<Access, SecurityError> {
        Ok(Access {
            users: Keys::open("--api-key", &self.api_key, self.api_key_file.as_deref())?,
            admins: Keys::open("--admin-key", &self.admin_key, self.admin_key_file.as_deref())?,
        })
    }

    pub fn browsers(&self) -> Browsers {
        Browsers {
            allowed_origins: self.allowed_origin.clone(),
            allowed_hosts: self.allowed_host.clone(),
        }
    }

    pub fn certificate(&self) -> Result<Option<Certificate>, SecurityError> {
        pair(&self.tls_cert, &self.tls_key)
            .map(|(cert, key)| Certificate::open(cert, key))
            .transpose()
    }
}

#[derive(Args)]
#[command(next_help_heading = "Cluster")]
pub struct Joining {
    /// etcd's client URLs, separated by commas
    #[arg(long, value_name = "URLS", required = true, value_delimiter = ',')]
    etcd: Vec<String>,
    /// At the start, keep trying for this long if etcd does not answer [default: a few seconds]
    #[arg(long, value_name = "TIME", value_parser = time)]
    etcd_wait: Option<Duration>,
    /// Keeps clusters on one etcd apart
    #[arg(long, value_name = "NAME", default_value = "default")]
    cluster: String,
    /// Have routers and nodes talk over mutual TLS, and trust this CA, as PEM
    #[arg(long, value_name = "FILE", requires_all = ["cluster_cert", "cluster_key"])]
    cluster_ca: Option<PathBuf>,
    /// This member's certificate, for a server and a client
    #[arg(long, value_name = "FILE", requires = "cluster_ca")]
    cluster_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", requires = "cluster_ca")]
    cluster_key: Option<PathBuf>,
    /// The DNS name that every member's certificate has
    #[arg(long, value_name = "NAME", default_value = MEMBER_NAME)]
    cluster_tls_name: String,
    /// The CA of an etcd at https:// URLs [default: --cluster-ca, or else the system's]
    #[arg(long, value_name = "FILE")]
    etcd_ca: Option<PathBuf>,
    /// The certificate that it is shown [default: --cluster-cert]
    #[arg(long, value_name = "FILE", requires = "etcd_key")]
    etcd_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", requires = "etcd_cert")]
    etcd_key: Option<PathBuf>,
    /// The user of an etcd that has authentication enabled
    #[arg(long, value_name = "NAME", requires = "etcd_password")]
    etcd_user: Option<String>,
    /// That user's password; prefer the variable, since others can see a command line
    #[arg(long, value_name = "TEXT", requires = "etcd_user", hide_env_values = true)]
    etcd_password: Option<String>,
}

impl Joining {
    pub fn membership(&self) -> Result<Option<Membership>, SecurityError> {
        let files = self.cluster_ca.as_deref().zip(pair(&self.cluster_cert, &self.cluster_key));
        let open = |(ca, (cert, key))| Membership::open([ca, cert, key], &self.cluster_tls_name);
        files.map(open).transpose()
    }

    pub async fn placement(&self) -> anyhow::Result<Placement> {
        let own = pair(&self.etcd_cert, &self.etcd_key);
        let has_tls = self.etcd.iter().any(|url| url.starts_with("https://"))
            || self.etcd_ca.is_some()
            || own.is_some();
        if self.cluster_ca.is_some() && !has_tls {
            tracing::warn!(
                "etcd is reached without TLS; whoever else reaches it can change policy"
            );
        }
        let ca = self.etcd_ca.as_deref().or(self.cluster_ca.as_deref());
        let own = own.or(pair(&self.cluster_cert, &self.cluster_key));
        let tls = has_tls.then(|| client_tls(ca, own)).transpose()?;
        let login = self.etcd_user.clone().zip(self.etcd_password.clone());
        let access =
            EtcdAccess { tls, user: login.map(|(name, password)| EtcdUser { name, password }) };
        let start = Instant::now();
        loop {
            match Placement::etcd_with(&self.etcd, &self.cluster, access.clone()).await {
                Err(PlacementError::Unreachable { urls, cause })
                    if Some(start.elapsed()) < self.etcd_wait =>
                {
                    tracing::warn!("waiting for etcd at {urls}: {cause}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
                outcome => return Ok(outcome?),
            }
        }
    }
}
