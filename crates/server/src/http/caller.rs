//! Who sent a request, and the cache salt that keeps their cached prompts private.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use axum::extract::Request;
use ring::digest::{SHA256, digest};

use super::access::User;

pub const REQUEST_ID: &str = "x-request-id";
const REQUEST_ID_BYTES: usize = 128;

#[derive(Clone, Default)]
pub struct Caller {
    /// Names the request in its reply, in the log and in Triton's trace.
    pub request_id: Arc<str>,
    /// The user whose key the request had, if any.
    pub user: Option<Arc<User>>,
    /// The other end of the connection.
    pub peer: Option<IpAddr>,
    /// The last entry of `X-Forwarded-For`. A reverse proxy appends it, but a client can also forge
    /// it.
    pub forwarded_for: Option<IpAddr>,
}

impl Caller {
    pub fn new(request: &Request, user: Option<Arc<User>>) -> Self {
        let header = request.headers().get_all("x-forwarded-for").iter().next_back();
        let last = header.and_then(|hops| hops.to_str().ok()?.rsplit(',').next()).map(str::trim);
        // Some reverse proxies add the client's port, or put an IPv6 address in brackets.
        let parse = |text: &str| {
            let with_port = text.parse().map(|it: SocketAddr| it.ip());
            text.trim_matches(['[', ']']).parse().or(with_port).ok()
        };
        Self {
            request_id: request_id(request),
            user,
            peer: request.extensions().get::<SocketAddr>().map(|peer| peer.ip().to_canonical()),
            forwarded_for: last.and_then(parse).map(|address| address.to_canonical()),
        }
    }

    /// The caller that the guard has found for `request`.
    pub fn of(request: &Request) -> Self {
        request.extensions().get().cloned().unwrap_or_default()
    }

    /// The cache salt of a request that asks for the salt `asked`. Only one user's requests share
    /// it, or without a user, those from one address.
    pub fn salt(&self, asked: Vec<u8>) -> Vec<u8> {
        match (&self.user, self.forwarded_for) {
            // A reverse proxy may be on another machine, or outside the server's container. A
            // forged header can only subdivide the cache of the sender's own address.
            (None, Some(client)) if !self.peer.is_some_and(|peer| peer.is_loopback()) => {
                cache_salt(&format!("{} for {client}", self.name()), &asked)
            }
            _ => cache_salt(&self.name(), &asked),
        }
    }

    /// A nonzero number for the user, or else the address. It is the same on every proxy.
    pub fn sender(&self) -> u64 {
        bytemuck::pod_read_unaligned::<u64>(&cache_salt(&self.name(), b"")[1..9]) | 1
    }

    /// The scheduler treats all of a user's requests as one client. Many people may share an
    /// address, so without a user each request is a client.
    pub fn group(&self) -> Option<u64> {
        self.user.is_some().then(|| self.sender())
    }

    /// The user's name or else the address. They cannot clash, as no user's name has a space in it.
    fn name(&self) -> String {
        match &self.user {
            Some(user) => user.name.clone(),
            None => format!("address {}", self.address()),
        }
    }

    /// `X-Forwarded-For` is trusted only on a connection from this machine.
    fn address(&self) -> IpAddr {
        let peer = self.peer.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
        match self.forwarded_for.filter(|_| peer.is_loopback()).unwrap_or(peer) {
            // A plugin may resolve `localhost` to IPv4 for one request and to IPv6 for the next.
            IpAddr::V6(Ipv6Addr::LOCALHOST) => Ipv4Addr::LOCALHOST.into(),
            address => address,
        }
    }
}

/// The client's own id is used only if it is safe to put in a log line and in a JSON trace.
fn request_id(request: &Request) -> Arc<str> {
    let is_safe = |id: &&str| {
        (1..=REQUEST_ID_BYTES).contains(&id.len())
            && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:=+/@".contains(&byte))
    };
    let given = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(is_safe);
    given.map_or_else(|| format!("{:032x}", fastrand::u128(..)).into(), Arc::from)
}

/// The first byte is invalid in UTF-8, so the result cannot equal a salt that a client sends as
/// text.
pub fn cache_salt(owner: &str, asked: &[u8]) -> Vec<u8> {
    let hash = digest(&SHA256, &[owner.as_bytes(), b"\0", asked].concat());
    [&[0xff], hash.as_ref()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn caller(peer: &str, forwarded: &str) -> Caller {
        let request = Request::builder().extension(peer.parse::<SocketAddr>().unwrap());
        Caller::new(&request.header("x-forwarded-for", forwarded).body(().into()).unwrap(), None)
    }

    #[test]
    fn a_front_end_elsewhere_keeps_its_clients_apart_and_gains_nothing_by_lying() {
        let salt = |peer, forwarded| caller(peer, forwarded).salt(Vec::new());
        let first = salt("172.17.0.1:9", "10.0.0.1");
        assert_eq!(first, salt("172.17.0.1:10", "10.0.0.3, 10.0.0.1"));
        for (peer, forwarded) in [
            ("172.17.0.1:9", "10.0.0.2"),
            ("172.17.0.1:9", ""),
            ("10.0.0.1:9", ""),
            ("10.0.0.2:9", "10.0.0.1"),
            ("127.0.0.1:9", "10.0.0.1"),
        ] {
            assert_ne!(first, salt(peer, forwarded), "{peer} {forwarded}");
        }
        assert_eq!(caller("10.0.0.1:9", "10.0.0.2").sender(), caller("10.0.0.1:9", "").sender());
    }

    #[test]
    fn only_a_front_end_on_loopback_is_believed() {
        for (peer, forwarded, expected) in [
            ("10.0.0.1:9", "10.0.0.2", "10.0.0.1"),
            ("[::ffff:10.0.0.1]:9", "", "10.0.0.1"),
            ("127.0.0.1:9", "10.0.0.3, 10.0.0.2", "10.0.0.2"),
            ("[::1]:9", "10.0.0.2:4711", "10.0.0.2"),
            ("[::1]:9", "[2001:db8::1]:4711", "2001:db8::1"),
            ("[::1]:9", "[2001:db8::1]", "2001:db8::1"),
            ("[::1]:9", "10.0.0.2, unknown", "127.0.0.1"),
        ] {
            assert_eq!(caller(peer, forwarded).address().to_string(), expected);
        }
    }
}
