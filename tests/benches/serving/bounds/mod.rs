//! What clients can cost a router, in front of a node that costs nothing.

pub mod crowd;
mod inputs;
pub mod scaling;
mod slow;

use std::time::Duration;

use tandem_tests::scripted::{Scripted, assets};

use crate::router::paced;
use crate::site::Site;

const ROUTER: &str = "router --grpc 127.0.0.1:0";

async fn site() -> anyhow::Result<(Site, Scripted)> {
    let site = Site::start().await?;
    let script = |request: tandem_proto::internal::DecodeRequest| {
        paced(request.max_tokens, Duration::from_millis(request.seed))
    };
    let node = Scripted::start(&site.placement().await?, assets(None).await, script).await;
    Ok((site, node))
}
