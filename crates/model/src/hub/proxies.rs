//! The proxy for each address, from the variables that Python's clients read.

use anyhow::{Context, Result};
use ureq::Proxy;
use url::Url;

#[derive(Clone, Default)]
pub struct Proxies {
    /// For each scheme, the settings in order of preference.
    http: Vec<Setting>,
    https: Vec<Setting>,
    /// The hosts that are reached directly, each with any of its subdomains, and maybe a port.
    exempt: Vec<String>,
}

/// A variable's name and its value.
type Setting = (String, String);

impl Proxies {
    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Self {
        let either_case = |name: &str| {
            let names = [name.to_lowercase(), name.to_uppercase()];
            names.into_iter().find_map(|name| Some((variable(&name)?, name))).map(|(v, n)| (n, v))
        };
        let exempt = either_case("no_proxy").unwrap_or_default().1.to_lowercase();
        Self {
            // A proxy that is set for only one scheme is used for the other too.
            http: ["http_proxy", "all_proxy", "https_proxy"]
                .into_iter()
                .filter_map(either_case)
                .collect(),
            https: ["https_proxy", "all_proxy", "http_proxy"]
                .into_iter()
                .filter_map(either_case)
                .collect(),
            exempt: exempt
                .split(',')
                .map(|host| host.trim().trim_start_matches('.').into())
                .collect(),
        }
    }

    /// Fails if proxies are set but none is usable, since bypassing them may be forbidden.
    pub fn for_address(&self, address: &Url) -> Result<Option<Proxy>> {
        let settings = if address.scheme() == "https" { &self.https } else { &self.http };
        let Some((name, _)) = settings.first().filter(|_| !self.is_exempt(address)) else {
            return Ok(None);
        };
        // The client always lets a SOCKS5 proxy resolve host names, which is what `socks5h` means.
        let read = |(_, value): &Setting| {
            Proxy::new(value.trim().replacen("socks5h://", "socks5://", 1)).ok()
        };
        // The error omits the value, which may contain a password.
        let problem = || format!("{name} must be an http:// or socks5:// address");
        settings.iter().find_map(read).with_context(problem).map(Some)
    }

    fn is_exempt(&self, address: &Url) -> bool {
        let host = address.host_str().unwrap_or_default();
        let with_port = format!("{host}:{}", address.port_or_known_default().unwrap_or_default());
        let covers = |entry: &String| {
            let is_within = |name: &str| {
                name.strip_suffix(&**entry)
                    .is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
            };
            entry == "*" || is_within(host.trim_matches(['[', ']'])) || is_within(&with_port)
        };
        self.exempt.iter().filter(|entry| !entry.is_empty()).any(covers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_names_hosts_with_their_subdomains() {
        let proxies = Proxies::from_variables(|name| match name {
            "HTTPS_PROXY" => Some("proxy.example:3128".into()),
            "no_proxy" => Some(" .Corp.example, mirror.example:8443,,::1".into()),
            _ => None,
        });
        for (address, is_proxied) in [
            ("https://hub.corp.example", false),
            ("https://corp.example", false),
            ("https://notcorp.example", true),
            ("https://mirror.example:8443", false),
            ("https://mirror.example", true),
            ("https://[::1]", false),
            ("http://mirror.example", true),
        ] {
            let proxy = proxies.for_address(&address.parse().unwrap()).unwrap();
            assert_eq!(proxy.is_some(), is_proxied, "{address}");
        }
    }
}
