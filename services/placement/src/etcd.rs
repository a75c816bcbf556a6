//! Members as keys under leases: `/tandem/<cluster>/members/<node id>`.

use std::convert::Infallible;
use std::time::Duration;

use etcd_client::{Client, ConnectOptions, Error, EventType, GetOptions, KeyValue};
use etcd_client::{PutOptions, WatchOptions};
use serde::{Deserialize, Serialize};
use tandem_domain::NodeId;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::{Member, Members, PlacementError};

const LEASE_SECONDS: i64 = 10;
const RENEWAL: Duration = Duration::from_secs(3);
/// How long one call may take.
const CALL: Duration = Duration::from_secs(2);
/// How long a process that is starting keeps trying.
const START: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(500);

/// The value of a member's key, in JSON.
#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    #[serde(flatten)]
    member: Member,
}

const RECORD_VERSION: u32 = 1;

#[derive(Clone)]
pub struct Etcd {
    client: Client,
    urls: String,
    prefix: String,
}

async fn call<T>(call: impl Future<Output = Result<T, Error>>) -> Result<T, String> {
    match timeout(CALL, call).await {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(Error::GRpcStatus(status))) => Err(status.message().into()),
        Ok(Err(error)) => Err(error.to_string()),
        Err(_) => Err("no answer".into()),
    }
}

impl Etcd {
    pub async fn connect(urls: &[String], cluster: &str) -> Result<Self, PlacementError> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if cluster.is_empty() || !cluster.chars().all(is_plain) {
            return Err(PlacementError::ClusterName(cluster.into()));
        }
        // etcd hangs up on clients that ping more often than every five seconds.
        let options = ConnectOptions::new()
            .with_connect_timeout(CALL)
            .with_keep_alive(Duration::from_secs(10), Duration::from_secs(5));
        let client = call(Client::connect(urls, Some(options))).await;
        let urls = urls.join(",");
        let client =
            client.map_err(|cause| PlacementError::Unreachable { urls: urls.clone(), cause })?;
        let mut etcd = Self { client, urls, prefix: format!("/tandem/{cluster}/members/") };
        let deadline = Instant::now() + START;
        while let Err(cause) = etcd.list().await {
            etcd.pause_until(deadline, cause).await?;
        }
        Ok(etcd)
    }

    /// Waits before another try, or gives up once `deadline` has passed.
    async fn pause_until(&self, deadline: Instant, cause: String) -> Result<(), PlacementError> {
        if Instant::now() >= deadline {
            return Err(PlacementError::Unreachable { urls: self.urls.clone(), cause });
        }
        sleep(PAUSE).await;
        Ok(())
    }

    pub async fn register_first(&mut self, member: &Member) -> Result<i64, PlacementError> {
        let deadline = Instant::now() + START;
        loop {
            match self.register(member).await {
                Ok(lease) => return Ok(lease),
                Err(cause) => self.pause_until(deadline, cause).await?,
            }
        }
    }

    async fn register(&mut self, member: &Member) -> Result<i64, String> {
        let lease = call(self.client.lease_grant(LEASE_SECONDS, None)).await?.id();
        let record = Record { version: RECORD_VERSION, member: member.clone() };
        let value = serde_json::to_vec(&record).map_err(|error| error.to_string())?;
        let (key, options) =
            (format!("{}{}", self.prefix, member.id), PutOptions::new().with_lease(lease));
        call(self.client.put(key, value, Some(options))).await?;
        Ok(lease)
    }

    /// Keeps the member listed, under a new lease if need be, until `left` completes.
    pub async fn stay(mut self, member: Member, mut lease: i64, left: impl Future<Output = ()>) {
        let keep = async {
            loop {
                let Err(cause) = self.renew(lease).await;
                tracing::warn!("cannot renew the lease in etcd ({cause}); serving on meanwhile");
                lease = loop {
                    match self.register(&member).await {
                        Ok(lease) => break lease,
                        Err(_) => sleep(PAUSE).await,
                    }
                };
                tracing::info!("registered in etcd again");
            }
        };
        tokio::select! {
            () = keep => {}
            () = left => {}
        }
        // If this fails, the lease runs out by itself.
        let _ = call(self.client.lease_revoke(lease)).await;
    }

    async fn renew(&mut self, lease: i64) -> Result<Infallible, String> {
        let (mut keeper, mut answers) = call(self.client.lease_keep_alive(lease)).await?;
        loop {
            sleep(RENEWAL).await;
            call(keeper.keep_alive()).await?;
            if call(answers.message()).await?.is_none_or(|answer| answer.ttl() <= 0) {
                return Err("it ran out".into());
            }
        }
    }

    /// The members, and the etcd revision at which they were read.
    async fn list(&mut self) -> Result<(Members, i64), String> {
        let listing =
            call(self.client.get(&*self.prefix, Some(GetOptions::new().with_prefix()))).await?;
        let members = listing.kvs().iter().filter_map(parse).map(|m| (m.id.clone(), m)).collect();
        Ok((members, listing.header().map_or(0, |header| header.revision())))
    }

    /// Keeps `members` up to date for as long as anybody reads it. After any fault, a compaction
    /// included, it starts over from a fresh listing.
    pub async fn follow(mut self, members: watch::Sender<Members>) {
        let follow = async {
            let mut is_reported = false;
            loop {
                let Err(cause) = self.list_and_watch(&members, &mut is_reported).await;
                if !std::mem::replace(&mut is_reported, true) {
                    tracing::warn!("lost touch with etcd ({cause}); the known nodes stay in use");
                }
                sleep(PAUSE).await;
            }
        };
        tokio::select! {
            () = follow => {}
            () = members.closed() => {}
        }
    }

    async fn list_and_watch(
        &mut self,
        members: &watch::Sender<Members>,
        is_reported: &mut bool,
    ) -> Result<Infallible, String> {
        let (listed, revision) = self.list().await?;
        members.send_replace(listed);
        *is_reported = false;
        let options = WatchOptions::new().with_prefix().with_start_revision(revision + 1);
        let mut changes = call(self.client.watch(&*self.prefix, Some(options))).await?;
        loop {
            let change = changes.message().await.map_err(|error| error.to_string())?;
            let change = change.filter(|change| !change.canceled()).ok_or("the watch ended")?;
            members.send_modify(|members| {
                for (kind, kv) in
                    change.events().iter().filter_map(|e| Some((e.event_type(), e.kv()?)))
                {
                    members.remove(&NodeId(
                        String::from_utf8_lossy(&kv.key()[self.prefix.len()..]).into(),
                    ));
                    let member = (kind == EventType::Put).then(|| parse(kv)).flatten();
                    members.extend(member.map(|member| (member.id.clone(), member)));
                }
            });
        }
    }
}

fn parse(kv: &KeyValue) -> Option<Member> {
    let fault = match serde_json::from_slice::<Record>(kv.value()) {
        Ok(Record { version: RECORD_VERSION, member }) => return Some(member),
        Ok(Record { version, .. }) => format!("it has version {version}"),
        Err(error) => error.to_string(),
    };
    tracing::warn!("skipping the etcd key {:?}: {fault}", String::from_utf8_lossy(kv.key()));
    None
}
