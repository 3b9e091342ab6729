use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use hyper_util::client::legacy::connect::dns::Name;
use tower_outbound_connect::ConnectorLayer;
use tower_outbound_core::kit::{nonzero, or_panic};
use tower_outbound_core::{BoxError, IntoRoute, InvalidSetting};
use tower_service::Service;

use crate::config::Config;
use crate::protocol::HyperBuilder;
use crate::source::Source;

/// The settings of a [`Pool`](crate::Pool).
///
/// # Panics
///
/// A setting that cannot work panics with a message that names it. The `try_` methods return the
/// error.
#[derive(Clone, Default)]
#[must_use]
pub struct PoolBuilder(pub(crate) Config);

impl PoolBuilder {
    /// Configures HTTP/1.1 and HTTP/2: `http2_only`, window sizes, pings and the like.
    pub fn hyper(mut self, configure: impl FnOnce(&mut HyperBuilder) -> &mut HyperBuilder) -> Self {
        configure(&mut self.0.hyper);
        self
    }

    /// Shows each dial to a request layer's connector layer, to be capped or counted.
    pub fn connector_layer(mut self, layer: ConnectorLayer) -> Self {
        self.0.layers.push(layer);
        self
    }

    /// Looks names up with a hyper-util resolver, and treats each address as a replica.
    ///
    /// The connector needs a [`DialAddress`](crate::DialAddress) below any TLS. Without a resolver,
    /// the connector finds the address itself.
    pub fn resolver<R>(mut self, resolver: R) -> Self
    where
        R: Service<Name, Error: Into<BoxError>, Future: Send> + Clone + Send + Sync + 'static,
        R::Response: Iterator<Item = SocketAddr>,
    {
        self.0.resolver = Some(Source::resolver(resolver));
        self
    }

    /// Gives `route` a fixed list of replicas. TLS and `Host` keep the route's name.
    #[track_caller]
    pub fn addresses(
        self,
        route: impl IntoRoute,
        addresses: impl IntoIterator<Item = SocketAddr>,
    ) -> Self {
        or_panic(self.try_addresses(route, addresses))
    }

    /// [`addresses`](Self::addresses), with an error in place of the panic.
    pub fn try_addresses(
        self,
        route: impl IntoRoute,
        addresses: impl IntoIterator<Item = SocketAddr>,
    ) -> Result<Self, InvalidSetting> {
        let addresses: Vec<_> = addresses.into_iter().collect();
        if addresses.is_empty() {
            return Err(InvalidSetting::new("addresses", "needs at least one"));
        }
        self.try_discover(route, stream::iter([addresses]))
    }

    /// Takes the replicas of `route` from your own discovery. Each item is the whole list, and
    /// holds from the next call on. An empty one is passed over, like a lookup that fails.
    #[track_caller]
    pub fn discover(
        self,
        route: impl IntoRoute,
        lists: impl Stream<Item = Vec<SocketAddr>> + Send + 'static,
    ) -> Self {
        or_panic(self.try_discover(route, lists))
    }

    /// [`discover`](Self::discover), with an error in place of the panic.
    pub fn try_discover(
        mut self,
        route: impl IntoRoute,
        lists: impl Stream<Item = Vec<SocketAddr>> + Send + 'static,
    ) -> Result<Self, InvalidSetting> {
        let route = route.into_route()?;
        if route.is_wildcard() || route.host().is_none() {
            return Err(InvalidSetting::new("addresses", "needs a route with one host"));
        }
        self.0.sources.insert(route, Source::discovery(lists.boxed()));
        Ok(self)
    }

    /// Whether calls are spread over all addresses. Otherwise they keep to the first that connects.
    pub fn balance(mut self, balance: bool) -> Self {
        self.0.balance = balance;
        self
    }

    /// How often a name that is in use is looked up again. The default is 10 s.
    #[track_caller]
    pub fn lookup_interval(self, interval: Duration) -> Self {
        or_panic(self.try_lookup_interval(interval))
    }

    /// [`lookup_interval`](Self::lookup_interval), with an error in place of the panic.
    pub fn try_lookup_interval(mut self, interval: Duration) -> Result<Self, InvalidSetting> {
        self.0.lookup_interval = nonzero("lookup_interval", interval)?;
        Ok(self)
    }

    /// How long the last answer is used while lookups fail. The default is 5 min.
    pub fn stale_addresses(mut self, time: Duration) -> Self {
        self.0.stale_addresses = time;
        self
    }

    /// How long the connections to an address serve once lookups no longer name it. The default
    /// is 60 s.
    pub fn leave_after(mut self, time: Duration) -> Self {
        self.0.leave_after = time;
        self
    }

    /// How long a TCP handshake may take before another address is dialled too. The default is 250 ms.
    #[track_caller]
    pub fn race_after(self, time: Duration) -> Self {
        or_panic(self.try_race_after(time))
    }

    /// [`race_after`](Self::race_after), with an error in place of the panic.
    pub fn try_race_after(mut self, time: Duration) -> Result<Self, InvalidSetting> {
        self.0.race_after = nonzero("race_after", time)?;
        Ok(self)
    }

    /// How long any dial may take before a spare one starts, if that is also twice the usual time.
    /// The default is 1 s.
    #[track_caller]
    pub fn spare_dial_after(self, time: Duration) -> Self {
        or_panic(self.try_spare_dial_after(time))
    }

    /// [`spare_dial_after`](Self::spare_dial_after), with an error in place of the panic.
    pub fn try_spare_dial_after(mut self, time: Duration) -> Result<Self, InvalidSetting> {
        self.0.spare_dial_after = nonzero("spare_dial_after", time)?;
        Ok(self)
    }

    /// How long a call waits for a route that was working and refuses dials, or half of its time if
    /// that is less. Only a call that may be retried waits. The default is 3 s.
    pub fn restart_wait(mut self, time: Duration) -> Self {
        self.0.outage.restart_wait = time;
        self
    }

    /// How long dials must keep failing, and at least for `restart_wait`, before calls fail at once.
    /// The default is 3 s. Dials that hang must do so for the dial timeout too.
    #[track_caller]
    pub fn unreachable_after(self, time: Duration) -> Self {
        or_panic(self.try_unreachable_after(time))
    }

    /// [`unreachable_after`](Self::unreachable_after), with an error in place of the panic.
    pub fn try_unreachable_after(mut self, time: Duration) -> Result<Self, InvalidSetting> {
        self.0.outage.unreachable_after = nonzero("unreachable_after", time)?;
        Ok(self)
    }

    /// How often the calls to an unreachable route start a dial that tests it. The default is 500 ms.
    #[track_caller]
    pub fn probe_interval(self, interval: Duration) -> Self {
        or_panic(self.try_probe_interval(interval))
    }

    /// [`probe_interval`](Self::probe_interval), with an error in place of the panic.
    pub fn try_probe_interval(mut self, interval: Duration) -> Result<Self, InvalidSetting> {
        self.0.outage.probe_interval = nonzero("probe_interval", interval)?;
        Ok(self)
    }

    /// Whether it picks the addresses of any route.
    #[doc(hidden)]
    pub fn picks_addresses(&self) -> bool {
        self.0.resolver.is_some() || !self.0.sources.is_empty()
    }

    #[doc(hidden)]
    pub fn has_resolver(&self) -> bool {
        self.0.resolver.is_some()
    }

    /// States that the connector adds no TLS, and why.
    #[doc(hidden)]
    pub fn refuse_https(mut self, problem: String) -> Self {
        self.0.lacks_tls = Some(problem);
        self
    }

    /// Picks no address for the origins that `is_theirs` accepts, such as those behind a proxy.
    #[doc(hidden)]
    pub fn leave_to_connector(
        mut self,
        is_theirs: impl Fn(&http::Uri) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.0.is_left_to_connector = std::sync::Arc::new(is_theirs);
        self
    }
}

impl fmt::Debug for PoolBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = f.debug_struct("PoolBuilder");
        out.field("balance", &self.0.balance)
            .field("outage", &self.0.outage)
            .finish_non_exhaustive()
    }
}
