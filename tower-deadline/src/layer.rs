use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tower_layer::Layer;
use tower_outbound_connect::ConnectorLayer;
use tower_outbound_core::kit::{PerRoute, nonzero, or_panic};
use tower_outbound_core::{HttpService, IntoRoute, InvalidSetting};

use crate::config::Config;
use crate::header::DeadlineHeader;
use crate::policy::{DeadlineService, Deadlines};

/// Gives each call one deadline, from readiness and queue to the last byte of the response.
///
/// Each phase may also have a cap of its own, and gets the smaller of that and the time left.
///
/// # Panics
///
/// A cap of zero panics with a message that names it. A deadline of zero is allowed, and fails
/// every call before it is sent.
#[derive(Clone, Debug)]
#[must_use]
pub struct DeadlineLayer {
    routes: PerRoute<Config>,
    has_connector: Arc<AtomicBool>,
}

impl DeadlineLayer {
    /// Gives each call `timeout`, unless its request has a [`Timeout`](crate::Timeout).
    pub fn new(timeout: Duration) -> Self {
        Self { routes: PerRoute::new(Config::new(timeout)), has_connector: Arc::default() }
    }

    fn change(mut self, change: impl Fn(&mut Config) + Send + Sync + 'static) -> Self {
        self.routes.change(change);
        self
    }

    /// Replaces the timeout given to [`new`](Self::new).
    pub fn timeout(self, timeout: Duration) -> Self {
        self.change(move |config| config.length = timeout)
    }

    /// Ends the deadline at the response head, for streams. Set an
    /// [`idle_timeout`](Self::idle_timeout) with it.
    pub fn head_only(self, head_only: bool) -> Self {
        self.change(move |config| config.head_only = head_only)
    }

    /// Caps each attempt's wait in the queue of `tower-route-limit`.
    #[track_caller]
    pub fn queue_timeout(self, cap: Duration) -> Self {
        or_panic(self.try_queue_timeout(cap))
    }

    /// [`queue_timeout`](Self::queue_timeout), with an error in place of the panic.
    pub fn try_queue_timeout(self, cap: Duration) -> Result<Self, InvalidSetting> {
        let cap = Some(nonzero("queue_timeout", cap)?);
        Ok(self.change(move |config| config.caps.queue = cap))
    }

    /// Caps the wait for a connection, DNS and TLS included. With a connector layer, the default is
    /// 10 s.
    #[track_caller]
    pub fn dial_timeout(self, cap: Duration) -> Self {
        or_panic(self.try_dial_timeout(cap))
    }

    /// [`dial_timeout`](Self::dial_timeout), with an error in place of the panic.
    pub fn try_dial_timeout(self, cap: Duration) -> Result<Self, InvalidSetting> {
        let cap = Some(nonzero("dial_timeout", cap)?);
        Ok(self.change(move |config| config.caps.dial = cap))
    }

    /// Caps each attempt, from when it leaves the queue. An attempt that hits it may be retried.
    #[track_caller]
    pub fn attempt_timeout(self, cap: Duration) -> Self {
        or_panic(self.try_attempt_timeout(cap))
    }

    /// [`attempt_timeout`](Self::attempt_timeout), with an error in place of the panic.
    pub fn try_attempt_timeout(self, cap: Duration) -> Result<Self, InvalidSetting> {
        let cap = Some(nonzero("attempt_timeout", cap)?);
        Ok(self.change(move |config| config.caps.attempt = cap))
    }

    /// Caps the upload and the wait for the response head, once there is a connection. An attempt
    /// that hits it may be retried.
    #[track_caller]
    pub fn head_timeout(self, cap: Duration) -> Self {
        or_panic(self.try_head_timeout(cap))
    }

    /// [`head_timeout`](Self::head_timeout), with an error in place of the panic.
    pub fn try_head_timeout(self, cap: Duration) -> Result<Self, InvalidSetting> {
        let cap = Some(nonzero("head_timeout", cap)?);
        Ok(self.change(move |config| config.caps.head = cap))
    }

    /// Caps the wait for the response head, from the end of the upload. An attempt that hits it may
    /// be retried.
    #[track_caller]
    pub fn response_timeout(self, cap: Duration) -> Self {
        or_panic(self.try_response_timeout(cap))
    }

    /// [`response_timeout`](Self::response_timeout), with an error in place of the panic.
    pub fn try_response_timeout(self, cap: Duration) -> Result<Self, InvalidSetting> {
        let cap = Some(nonzero("response_timeout", cap)?);
        Ok(self.change(move |config| config.caps.response = cap))
    }

    /// Caps the reader's wait for each frame of the response body, and the time for which an upload
    /// may wait on the peer without moving.
    #[track_caller]
    pub fn idle_timeout(self, cap: Duration) -> Self {
        or_panic(self.try_idle_timeout(cap))
    }

    /// [`idle_timeout`](Self::idle_timeout), with an error in place of the panic.
    pub fn try_idle_timeout(self, cap: Duration) -> Result<Self, InvalidSetting> {
        let cap = Some(nonzero("idle_timeout", cap)?);
        Ok(self.change(move |config| config.caps.idle = cap))
    }

    /// Whether gRPC calls tell the server their time left in `grpc-timeout`. On by default.
    pub fn propagate_grpc(self, propagate: bool) -> Self {
        self.change(move |config| config.propagation.grpc = propagate)
    }

    /// Tells the server the time left in `header`, on every call.
    pub fn propagate(self, header: DeadlineHeader) -> Self {
        self.change(move |config| config.propagation.header = Some(header.clone()))
    }

    /// Gives settings of its own to one route, or to each host below a name such as
    /// `https://*.store.test`. What `configure` leaves alone follows the defaults.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_deadline::DeadlineLayer;
    /// let deadline = DeadlineLayer::new(Duration::from_secs(2))
    ///     .route("https://reports.test", |route| route.timeout(Duration::from_secs(60)));
    /// ```
    #[track_caller]
    pub fn route(self, route: impl IntoRoute, configure: impl FnOnce(Self) -> Self) -> Self {
        or_panic(self.try_route(route, |own| Ok(configure(own))))
    }

    /// [`route`](Self::route), with an error in place of the panic.
    pub fn try_route(
        mut self,
        route: impl IntoRoute,
        configure: impl FnOnce(Self) -> Result<Self, InvalidSetting>,
    ) -> Result<Self, InvalidSetting> {
        let route = route.into_route()?;
        let own = configure(Self {
            routes: self.routes.for_route(&route),
            has_connector: Arc::default(),
        })?;
        self.routes.set_route(route, own.routes)?;
        Ok(self)
    }

    /// The layer for the connector. It caps dials that outlive their call, lets errors name the
    /// step of the dial, and takes silent HTTP/2 connections out of the pool.
    ///
    /// The connector layer of the limit or of the metrics does all this too.
    pub fn connector_layer(&self) -> ConnectorLayer {
        self.has_connector.store(true, Ordering::Relaxed);
        ConnectorLayer::default()
    }
}

impl<S: HttpService> Layer<S> for DeadlineLayer {
    type Service = DeadlineService<S>;

    fn layer(&self, inner: S) -> DeadlineService<S> {
        let policy = Deadlines::new(self.routes.clone(), self.has_connector.clone());
        DeadlineService::new(Arc::new(policy), inner)
    }
}
