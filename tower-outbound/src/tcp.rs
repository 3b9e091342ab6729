//! The connector of a client that was not given one.

use std::time::Duration;

use hyper_util::client::legacy::connect::HttpConnector;

/// When the kernel probes a silent connection, so that it notices a peer that has vanished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TcpKeepalive {
    /// The silence before the first probe. The default is 15 s.
    pub after: Duration,
    /// The time between probes. The default is 5 s.
    pub interval: Duration,
    /// How many may go unanswered. The default is 3.
    pub probes: u32,
}

impl Default for TcpKeepalive {
    fn default() -> Self {
        Self { after: Duration::from_secs(15), interval: Duration::from_secs(5), probes: 3 }
    }
}

pub(crate) fn connector(keepalive: Option<TcpKeepalive>) -> HttpConnector {
    let mut http = HttpConnector::new();
    http.set_nodelay(true);
    // The pool or the TLS connector above it decides which schemes are allowed.
    http.enforce_http(!cfg!(feature = "rustls-no-provider"));
    http.set_keepalive(keepalive.map(|it| it.after));
    http.set_keepalive_interval(keepalive.map(|it| it.interval));
    http.set_keepalive_retries(keepalive.map(|it| it.probes));
    http
}
