//! The settings of a pool.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use http::Uri;
use tower_outbound_connect::ConnectorLayer;
use tower_outbound_core::Route;

use crate::outage::OutageRules;
use crate::protocol::HyperBuilder;
use crate::source::Source;

#[derive(Clone)]
pub(crate) struct Config {
    pub(crate) hyper: HyperBuilder,
    pub(crate) layers: Vec<ConnectorLayer>,
    pub(crate) resolver: Option<Source>,
    pub(crate) sources: HashMap<Route, Source>,
    pub(crate) balance: bool,
    pub(crate) lookup_interval: Duration,
    pub(crate) stale_addresses: Duration,
    pub(crate) leave_after: Duration,
    pub(crate) race_after: Duration,
    pub(crate) spare_dial_after: Duration,
    pub(crate) outage: OutageRules,
    /// Why `https` is refused, if the connector is known to add no TLS.
    pub(crate) lacks_tls: Option<String>,
    pub(crate) is_left_to_connector: Arc<dyn Fn(&Uri) -> bool + Send + Sync>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            hyper: HyperBuilder::default(),
            layers: Vec::new(),
            resolver: None,
            sources: HashMap::new(),
            balance: true,
            lookup_interval: Duration::from_secs(10),
            stale_addresses: Duration::from_secs(5 * 60),
            leave_after: Duration::from_secs(60),
            race_after: Duration::from_millis(250),
            spare_dial_after: Duration::from_secs(1),
            outage: OutageRules {
                restart_wait: Duration::from_secs(3),
                unreachable_after: Duration::from_secs(3),
                probe_interval: Duration::from_millis(500),
            },
            lacks_tls: None,
            is_left_to_connector: Arc::new(|_| false),
        }
    }
}
