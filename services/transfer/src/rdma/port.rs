//! Chooses a card, its port and its GID.

use std::net::Ipv6Addr;
use std::path::Path;
use std::sync::Arc;

use sideway::ibverbs::address::{GidEntry, GidType};
use sideway::ibverbs::device::{DeviceInfo, DeviceList};
use sideway::ibverbs::device_context::{DeviceContext, LinkLayer, PortState};

use super::failed;
use crate::TransferError;

/// An active port, and the address that it sends from.
pub struct Port {
    pub context: Arc<DeviceContext>,
    pub card: String,
    pub number: u8,
    pub gid: GidEntry,
    pub lid: u16,
    pub mtu: u32,
    pub is_ethernet: bool,
}

/// The active port nearest the GPU at this PCI address, among those that the flags allow.
pub fn choose(
    named_card: Option<&str>,
    named_gid: Option<u8>,
    gpu: Option<&str>,
) -> Result<Port, TransferError> {
    let refuse = |cause: String| Err(TransferError::Rdma(cause));
    let list = DeviceList::new().ok().filter(|list| !list.is_empty());
    let Some(list) = list else {
        return refuse(
            "no card was found; install libibverbs and its providers (Debian: ibverbs-providers), \
             and in a container pass in /dev/infiniband"
                .into(),
        );
    };
    let named = list.iter().filter(|card| named_card.is_none_or(|name| name == card.name()));
    let mut cards: Vec<_> = named.collect();
    let place = |path: String| std::fs::canonicalize(path).unwrap_or_default();
    let gpu = place(format!("/sys/bus/pci/devices/{}", gpu.unwrap_or("none")));
    cards.sort_by_cached_key(|card| {
        let own = place(format!("/sys/class/infiniband/{}/device", card.name()));
        (std::cmp::Reverse(shared_hops(&own, &gpu)), card.name())
    });
    let mut first_failure = None;
    for card in cards {
        let opened = card.open().map_err(failed("opening the card"));
        match opened.and_then(|context| active_port(context, named_gid)) {
            Ok(port) => return Ok(port),
            Err(error) => _ = first_failure.get_or_insert(error),
        }
    }
    first_failure.map_or_else(
        || {
            let all = Vec::from_iter(list.iter().map(|card| card.name())).join(", ");
            refuse(format!("there is no such card; give --rdma-device one of {all}"))
        },
        Err,
    )
}

/// How much of their way from the PCI root two devices share.
fn shared_hops(a: &Path, b: &Path) -> usize {
    a.components().zip(b.components()).take_while(|(a, b)| a == b).count()
}

fn active_port(context: Arc<DeviceContext>, index: Option<u8>) -> Result<Port, TransferError> {
    let card = context.name();
    let ports = context.query_device().map_err(failed("asking the card"))?;
    let active = (1..=ports.phys_port_cnt()).find_map(|number| {
        let port = context.query_port(number).ok()?;
        matches!(port.port_state(), PortState::Active).then_some((number, port))
    });
    let Some((number, port)) = active else {
        return Err(TransferError::Rdma(format!("{card} has no active port; check ibv_devinfo")));
    };
    let mut gids = context.query_gid_table().map_err(failed("reading the GID table"))?;
    gids.retain(|entry| entry.port_num() == u32::from(number) && !entry.gid().is_zero());
    let known = Vec::from_iter(gids.iter().map(|entry| entry.gid_index().to_string())).join(", ");
    // Version 2 with an IPv4 address is what crosses routers nearly everywhere.
    let rank = |entry: &GidEntry| {
        let is_ipv4 = Ipv6Addr::from(entry.gid()).to_ipv4_mapped().is_some();
        let is_local = entry.gid().is_unicast_link_local();
        (!matches!(entry.gid_type(), GidType::RoceV2), !is_ipv4, is_local, entry.gid_index())
    };
    let allowed =
        gids.into_iter().filter(|entry| index.is_none_or(|i| entry.gid_index() == i.into()));
    let gid = allowed.min_by_key(rank).ok_or_else(|| {
        TransferError::Rdma(format!("{card} has no such GID; give --rdma-gid one of [{known}]"))
    })?;
    let is_ethernet = matches!(port.link_layer(), LinkLayer::Ethernet);
    Ok(Port {
        context,
        card,
        number,
        gid,
        lid: port.lid(),
        mtu: port.active_mtu() as u32,
        is_ethernet,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_behind_the_gpus_switch_is_nearer_than_one_on_its_root_or_another() {
        let gpu = Path::new("/sys/devices/pci0000:3a/0000:3a:00.0/0000:3b:00.0/0000:3d:00.0");
        let hops = [
            "/sys/devices/pci0000:3a/0000:3a:00.0/0000:3b:00.0/0000:3e:00.0",
            "/sys/devices/pci0000:3a/0000:3a:02.0/0000:40:00.0",
            "/sys/devices/pci0000:85/0000:85:00.0/0000:86:00.0",
        ]
        .map(|card| shared_hops(card.as_ref(), gpu));
        assert!(hops[0] > hops[1] && hops[1] > hops[2]);
    }
}
