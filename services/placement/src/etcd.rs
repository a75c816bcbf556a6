//! The keys under `/tandem/<cluster>/` in etcd: listings, guarded writes, leases and watches.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use etcd_client::{
    Client, Compare, CompareOp, ConnectOptions, Error, EventType, GetOptions, KeyValue,
};
use etcd_client::{PutOptions, TlsOptions, Txn, TxnOp, WatchOptions};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::view::{Change, GUARDS};
use crate::{PlacementError, View};

const LEASE_SECONDS: i64 = 10;
const RENEWAL: Duration = Duration::from_secs(3);
/// How long one call may take.
const CALL: Duration = Duration::from_secs(2);
/// How long one who is waited for keeps trying.
const PATIENCE: Duration = Duration::from_secs(5);
pub const PAUSE: Duration = Duration::from_millis(500);

/// How etcd's messages end when it refuses a user, or the lack of one.
const REFUSALS: [&str; 4] = [
    "user name is empty",
    "invalid user ID or password",
    "permission denied",
    "authentication is not enabled",
];

/// What etcd asks of its clients.
#[derive(Clone, Default)]
#[allow(missing_docs, reason = "the names say it")]
pub struct EtcdAccess {
    pub tls: Option<TlsOptions>,
    pub user: Option<EtcdUser>,
}

/// One of etcd's own users.
#[derive(Clone)]
#[allow(missing_docs, reason = "the names say it")]
pub struct EtcdUser {
    pub name: String,
    pub password: String,
}

#[derive(Clone)]
pub struct Etcd {
    client: Client,
    urls: String,
    prefix: String,
    /// A watch has failed, and none has started since.
    pub is_lost: Arc<AtomicBool>,
}

async fn call<T>(call: impl Future<Output = Result<T, Error>>) -> Result<T, String> {
    match timeout(CALL, call).await {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(Error::GRpcStatus(status))) => Err(status.message().into()),
        Ok(Err(error)) => Err(error.to_string()),
        Err(_) => Err("no answer".into()),
    }
}

fn failure(urls: &str, prefix: &str, cause: String) -> PlacementError {
    match REFUSALS.iter().any(|refusal| cause.ends_with(refusal)) {
        true => PlacementError::Denied { urls: urls.into(), cause, prefix: prefix.into() },
        false => PlacementError::Unreachable { urls: urls.into(), cause },
    }
}

/// Tries again for a while if etcd cannot be reached.
pub async fn patiently<T, F: Future<Output = Result<T, PlacementError>>>(
    attempt: impl Fn() -> F,
) -> Result<T, PlacementError> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt().await {
            Err(PlacementError::Unreachable { .. }) if Instant::now() < deadline => {
                sleep(PAUSE).await
            }
            outcome => return outcome,
        }
    }
}

impl Etcd {
    pub async fn connect(
        urls: &[String],
        cluster: &str,
        access: EtcdAccess,
    ) -> Result<Self, PlacementError> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if cluster.is_empty() || !cluster.chars().all(is_plain) {
            return Err(PlacementError::ClusterName(cluster.into()));
        }
        // etcd hangs up on clients that ping more often than every five seconds.
        let options = ConnectOptions::new()
            .with_connect_timeout(CALL)
            .with_keep_alive(Duration::from_secs(10), Duration::from_secs(5))
            // A member without a leader would keep a watch open and silent.
            .with_require_leader(true)
            .with_auto_token_refresh(true);
        let options = access.tls.into_iter().fold(options, ConnectOptions::with_tls);
        let options = access
            .user
            .into_iter()
            .fold(options, |options, user| options.with_user(user.name, user.password));
        let listed = urls.join(",");
        let prefix = format!("/tandem/{cluster}/");
        // With a user, connecting is already a call.
        let connect = || async {
            let client = call(Client::connect(urls, Some(options.clone()))).await;
            client.map_err(|cause| failure(&listed, &prefix, cause))
        };
        let client = patiently(connect).await?;
        let etcd = Self { client, urls: listed, prefix, is_lost: Arc::default() };
        patiently(|| etcd.list(GUARDS)).await?;
        Ok(etcd)
    }

    fn failure(&self, cause: String) -> PlacementError {
        failure(&self.urls, &self.prefix, cause)
    }

    fn name(&self, kv: &KeyValue) -> String {
        String::from_utf8_lossy(&kv.key()[self.prefix.len()..]).into()
    }

    /// The keys in a folder, and the revision at which they were read.
    pub async fn list(&self, folder: &str) -> Result<(View, i64), PlacementError> {
        self.try_list(folder).await.map_err(|cause| self.failure(cause))
    }

    async fn try_list(&self, folder: &str) -> Result<(View, i64), String> {
        let mut client = self.client.kv_client();
        let options = GetOptions::new().with_prefix();
        let listing = call(client.get(self.prefix.clone() + folder, Some(options))).await?;
        let mut view = View::default();
        listing.kvs().iter().for_each(|kv| view.apply(&self.name(kv), Some(kv.value())));
        Ok((view, listing.header().map_or(0, |header| header.revision())))
    }

    /// Writes under `lease`, or for good if that is 0. Returns false, with nothing written, if one of the
    /// change's devices or `unchanged` keys has had another since `revision`.
    pub async fn commit(
        &self,
        change: Change,
        revision: i64,
        lease: i64,
    ) -> Result<bool, PlacementError> {
        let write = |(key, value): (String, Option<Vec<u8>>)| match value {
            Some(value) => TxnOp::put(
                self.prefix.clone() + &key,
                value,
                Some(PutOptions::new().with_lease(lease)),
            ),
            None => TxnOp::delete(self.prefix.clone() + &key, None),
        };
        // The guard has no lease. If it could vanish, a change in between would go unseen.
        let guard = |device: &String| format!("{}{GUARDS}{device}", self.prefix);
        let guards = Vec::from_iter(change.devices.iter().map(guard));
        let others = change.unchanged.iter().map(|key| self.prefix.clone() + key);
        let is_unchanged = guards
            .iter()
            .cloned()
            .chain(others)
            .map(|key| Compare::mod_revision(key, CompareOp::Less, revision + 1));
        let writes = change
            .writes
            .into_iter()
            .map(write)
            .chain(guards.iter().map(|guard| TxnOp::put(&**guard, "", None)));
        let txn = Txn::new().when(Vec::from_iter(is_unchanged)).and_then(Vec::from_iter(writes));
        let answer = call(self.client.kv_client().txn(txn)).await;
        answer.map(|answer| answer.succeeded()).map_err(|cause| self.failure(cause))
    }

    pub async fn grant(&self) -> Result<i64, PlacementError> {
        let answer = call(self.client.lease_client().grant(LEASE_SECONDS, None)).await;
        answer.map(|lease| lease.id()).map_err(|cause| self.failure(cause))
    }

    pub async fn renew(&self, lease: i64) -> Result<Infallible, String> {
        let (mut keeper, mut answers) = call(self.client.lease_client().keep_alive(lease)).await?;
        loop {
            sleep(RENEWAL).await;
            call(keeper.keep_alive()).await?;
            if call(answers.message()).await?.is_none_or(|answer| answer.ttl() <= 0) {
                return Err("it ran out".into());
            }
        }
    }

    /// If this fails, the lease runs out by itself.
    pub async fn revoke(&self, lease: i64) {
        let _ = call(self.client.lease_client().revoke(lease)).await;
    }

    /// Keeps a view of a folder up to date for as long as anybody reads it. After any fault, a compaction
    /// included, it starts over from a fresh listing.
    pub async fn follow(self, folder: &str, views: watch::Sender<View>) {
        let follow = async {
            let mut is_reported = false;
            loop {
                let Err(cause) = self.list_and_watch(folder, &views, &mut is_reported).await;
                self.is_lost.store(true, Relaxed);
                if !std::mem::replace(&mut is_reported, true) {
                    tracing::warn!(
                        "lost touch with etcd ({cause}); what is known of {folder} stays in use"
                    );
                }
                sleep(PAUSE).await;
            }
        };
        tokio::select! {
            () = follow => {}
            () = views.closed() => {}
        }
    }

    async fn list_and_watch(
        &self,
        folder: &str,
        views: &watch::Sender<View>,
        is_reported: &mut bool,
    ) -> Result<Infallible, String> {
        let (listed, revision) = self.try_list(folder).await?;
        listed.faults.keys().for_each(|key| self.report(&listed, key));
        views.send_replace(listed);
        *is_reported = false;
        self.is_lost.store(false, Relaxed);
        let options = WatchOptions::new().with_prefix().with_start_revision(revision + 1);
        let mut changes =
            call(self.client.watch_client().watch(self.prefix.clone() + folder, Some(options)))
                .await?;
        loop {
            let change = changes.message().await.map_err(|error| error.to_string())?;
            let change = change.filter(|change| !change.canceled()).ok_or("the watch ended")?;
            views.send_modify(|view| {
                for (kind, kv) in
                    change.events().iter().filter_map(|e| Some((e.event_type(), e.kv()?)))
                {
                    view.apply(&self.name(kv), (kind == EventType::Put).then(|| kv.value()));
                    self.report(view, &self.name(kv));
                }
            });
        }
    }

    fn report(&self, view: &View, key: &str) {
        if let Some(fault) = view.faults.get(key) {
            tracing::warn!("skipping the etcd key {:?}: {fault}", self.prefix.clone() + key);
        }
    }
}
