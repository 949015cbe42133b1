//! The settings of the HTTP server as a whole.

use std::path::PathBuf;
use std::time::Duration;

use wingbeat_server::{parse_host, parse_key, parse_origin};

use super::setting::{
    Form, Options, Setting, parse_list, parse_number, parse_seconds, parse_switch, parse_timeout,
};

#[derive(Clone)]
pub struct ServerOptions {
    pub host: String,
    pub port: u16,
    pub api_key: Option<String>,
    pub users: Option<PathBuf>,
    pub no_auth: bool,
    pub allow_host: Vec<String>,
    pub allow_origin: Vec<String>,
    pub metrics_address: Option<(String, u16)>,
    pub log_requests: bool,
    pub client_timeout: Duration,
    pub drain_timeout: Duration,
    pub exit_when_idle: Option<Duration>,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self {
            host: "localhost".into(),
            port: 5000,
            api_key: None,
            users: None,
            no_auth: false,
            allow_host: Vec::new(),
            allow_origin: Vec::new(),
            metrics_address: None,
            log_requests: false,
            client_timeout: Duration::from_secs(120),
            drain_timeout: Duration::from_secs(25),
            exit_when_idle: None,
        }
    }
}

impl Options for ServerOptions {
    const SETTINGS: &'static [Setting<Self>] = &[
        Setting {
            name: "host",
            form: Form::Value("ADDRESS"),
            help: "The address to listen on; localhost is both loopbacks, and 0.0.0.0 lets other machines in [default: localhost]",
            set: |options, text| {
                options.host = text.into();
                Ok(())
            },
        },
        Setting {
            name: "port",
            form: Form::Value("PORT"),
            help: "The port to listen on; 0 takes any free one [default: 5000]",
            set: |options, text| parse_number(text, 0..=u16::MAX).map(|port| options.port = port),
        },
        Setting {
            name: "api-key",
            form: Form::Secret("KEY"),
            help: "Require this key, as a bearer token or as /key/KEY before the route",
            set: |options, text| {
                options.api_key = Some(parse_key(text)?).filter(|key| !key.is_empty());
                Ok(())
            },
        },
        Setting {
            name: "users",
            form: Form::Value("FILE"),
            help: "Require one of the keys in this file, which has a name and a key on each line; it is reread when it changes",
            set: |options, text| {
                options.users = Some(text.into());
                Ok(())
            },
        },
        Setting {
            name: "no-auth",
            form: Form::Switch,
            help: "Beyond loopback with no --api-key or --users, let everyone in instead of making a key",
            set: |options, text| parse_switch(text).map(|is_on| options.no_auth = is_on),
        },
        Setting {
            name: "allow-host",
            form: Form::List("NAME,..."),
            help: "With no key, also answer under these host names; IP addresses, localhost and names without dots always work, and * allows all",
            set: |options, text| parse_list(text, parse_host).map(|all| options.allow_host = all),
        },
        Setting {
            name: "allow-origin",
            form: Form::List("ORIGIN,..."),
            help: "Let web pages from these origins call the server; * allows all",
            set: |options, text| {
                parse_list(text, parse_origin).map(|origins| options.allow_origin = origins)
            },
        },
        Setting {
            name: "metrics-address",
            form: Form::Value("HOST:PORT"),
            help: "Also serve /metrics on this address, with every user's counts and no key, for Prometheus",
            set: |options, text| parse_address(text).map(|it| options.metrics_address = Some(it)),
        },
        Setting {
            name: "log-requests",
            form: Form::Switch,
            help: "Log each completion's id, user, token counts and times, but never its text",
            set: |options, text| parse_switch(text).map(|is_on| options.log_requests = is_on),
        },
        Setting {
            name: "client-timeout",
            form: Form::Value("SECONDS"),
            help: "Drop a client that takes this long to send a request, or reads nothing for this long [default: 120]",
            set: |options, text| parse_seconds(text, 1).map(|time| options.client_timeout = time),
        },
        Setting {
            name: "drain-timeout",
            form: Form::Value("SECONDS"),
            help: "How long requests in progress may go on after SIGTERM or Ctrl-C [default: 25]",
            set: |options, text| parse_seconds(text, 0).map(|time| options.drain_timeout = time),
        },
        Setting {
            name: "exit-when-idle",
            form: Form::Value("SECONDS"),
            help: "Exit after this long with no client connected; 0 is never [default: 0]",
            set: |options, text| parse_timeout(text).map(|time| options.exit_when_idle = time),
        },
    ];
}

fn parse_address(text: &str) -> Result<(String, u16), String> {
    let parts = text.trim().rsplit_once(':').filter(|(host, _)| !host.is_empty());
    let address = parts.and_then(|(host, port)| Some((host.into(), port.parse().ok()?)));
    address.ok_or("use an address and a port, such as 127.0.0.1:9100".into())
}
