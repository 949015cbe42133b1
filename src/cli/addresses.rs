//! The addresses that `wingbeat serve` listens on.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use anyhow::{Context, Result};
use tokio::net::{TcpListener, TcpSocket};

const BACKLOG: u32 = 4096;

/// A socket that is bound but not yet listening, so that a port in use fails before the models
/// load.
pub struct BoundAddress {
    pub address: SocketAddr,
    socket: TcpSocket,
    /// A plugin may resolve `localhost` to either 127.0.0.1 or ::1.
    second_loopback: Option<io::Result<TcpSocket>>,
}

impl BoundAddress {
    pub fn new(host: &str, port: u16) -> Result<Self> {
        let is_localhost = host.trim().eq_ignore_ascii_case("localhost");
        let asked =
            if is_localhost { (Ipv4Addr::LOCALHOST, port).into() } else { resolve(host, port)? };
        let socket = bind(asked).with_context(|| refused(asked))?;
        let address = socket.local_addr()?;
        let second_loopback =
            is_localhost.then(|| bind((Ipv6Addr::LOCALHOST, address.port()).into()));
        Ok(Self { address, socket, second_loopback })
    }

    pub fn listen(self) -> Result<Vec<TcpListener>> {
        let mut listeners =
            vec![self.socket.listen(BACKLOG).with_context(|| refused(self.address))?];
        match self.second_loopback.map(|socket| socket?.listen(BACKLOG)) {
            Some(Ok(listener)) => listeners.push(listener),
            Some(Err(error)) if error.kind() == io::ErrorKind::AddrInUse => log::warn!(
                "another program has port {} of ::1, and may get the requests for localhost",
                self.address.port()
            ),
            // Otherwise the machine has no IPv6.
            _ => {}
        }
        Ok(listeners)
    }
}

fn refused(address: SocketAddr) -> String {
    format!("cannot listen on {address}; choose another --port or --host")
}

fn bind(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

/// Prefers IPv4.
fn resolve(host: &str, port: u16) -> Result<SocketAddr> {
    let addresses = (host.trim().trim_matches(['[', ']']), port).to_socket_addrs();
    let address = addresses.ok().and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
    address.with_context(|| {
        format!("--host takes an address such as 127.0.0.1 or 0.0.0.0, with no port, not {host:?}")
    })
}
