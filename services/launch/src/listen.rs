//! Listening on the addresses that flags name, over IPv4 and IPv6.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::anyhow;
use tokio::net::{TcpListener, TcpSocket};

/// Any free port on loopback.
pub const ANY_PORT: &str = "127.0.0.1:0";
/// Connections that may wait to be accepted.
const BACKLOG: u32 = 4096;

/// Puts an IPv6 address in brackets, which a template that writes `$(POD_IP):7000` cannot do.
pub fn with_brackets(address: &str) -> String {
    match address.rsplit_once(':') {
        Some((host, port)) if host.parse::<Ipv6Addr>().is_ok() => format!("[{host}]:{port}"),
        _ => address.into(),
    }
}

/// Whether other machines could reach this address.
pub async fn is_beyond_loopback(address: &str) -> bool {
    let mut resolved = tokio::net::lookup_host(with_brackets(address)).await.into_iter().flatten();
    resolved.any(|address| !address.ip().to_canonical().is_loopback())
}

/// On `[::]` it takes IPv4 too, whatever the system's default, and on a machine without IPv6 only that.
fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match address.ip() {
        IpAddr::V4(_) => TcpSocket::new_v4()?,
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => match TcpSocket::new_v6() {
            Ok(socket) => socket2::SockRef::from(&socket).set_only_v6(false).map(|()| socket)?,
            Err(_) => return listen((Ipv4Addr::UNSPECIFIED, address.port()).into()),
        },
        IpAddr::V6(_) => TcpSocket::new_v6()?,
    };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Listens on the first of a name's addresses that this machine has.
pub async fn bind(address: &str, flag: &str) -> anyhow::Result<(TcpListener, SocketAddr)> {
    let first = async {
        let resolved = tokio::net::lookup_host(with_brackets(address)).await?;
        let mut outcome = Err(ErrorKind::AddrNotAvailable.into());
        for address in resolved {
            outcome = listen(address);
            if outcome.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::AddrInUse) {
                break;
            }
        }
        outcome
    };
    let listener = first.await.map_err(|error: io::Error| match error.kind() {
        ErrorKind::AddrInUse => {
            anyhow!("{address} is already in use; stop what is listening there, or choose another {flag}")
        }
        _ => anyhow!("cannot listen on {address}: {error}; give {flag} a HOST:PORT of this machine"),
    })?;
    let address = listener.local_addr()?;
    Ok((listener, address))
}

/// As [`bind`]. On one loopback address it also listens on the other if it can, since `localhost` means either.
pub async fn bind_front(
    address: &str,
    flag: &str,
) -> anyhow::Result<(Vec<TcpListener>, SocketAddr)> {
    let (listener, bound) = bind(address, flag).await?;
    let other: Option<IpAddr> = match bound.ip() {
        IpAddr::V4(Ipv4Addr::LOCALHOST) => Some(Ipv6Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::LOCALHOST) => Some(Ipv4Addr::LOCALHOST.into()),
        _ => None,
    };
    let second = other.and_then(|ip| listen((ip, bound.port()).into()).ok());
    Ok(([listener].into_iter().chain(second).collect(), bound))
}
