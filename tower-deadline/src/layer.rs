use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tower_layer::Layer;
use tower_outbound_core::internal::{PerRoute, nonzero, or_panic};
use tower_outbound_core::{ConnectorLayer, HttpService, IntoRoute};

use crate::config::Config;
use crate::{DeadlineHeader, DeadlineService};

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
        Self::from_config(Config::new(timeout))
    }

    fn from_config(config: Config) -> Self {
        Self { routes: PerRoute::new(config), has_connector: Arc::default() }
    }

    /// Replaces the timeout given to [`new`](Self::new).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.routes.default.length = timeout;
        self
    }

    /// Ends the deadline at the response head, for streams. Set an
    /// [`idle_timeout`](Self::idle_timeout) with it.
    pub fn head_only(mut self, head_only: bool) -> Self {
        self.routes.default.caps.head_only = head_only;
        self
    }

    /// Caps each attempt's wait in the queue of `tower-route-limit`.
    #[track_caller]
    pub fn queue_timeout(mut self, cap: Duration) -> Self {
        self.routes.default.caps.queue = Some(or_panic(nonzero("queue_timeout", cap)));
        self
    }

    /// Caps the wait for a connection, DNS and TLS included. With a connector layer, the default is
    /// 10 s.
    #[track_caller]
    pub fn dial_timeout(mut self, cap: Duration) -> Self {
        self.routes.default.caps.dial = Some(or_panic(nonzero("dial_timeout", cap)));
        self
    }

    /// Caps each attempt, from when it leaves the queue. An attempt that hits it may be retried.
    #[track_caller]
    pub fn attempt_timeout(mut self, cap: Duration) -> Self {
        self.routes.default.caps.attempt = Some(or_panic(nonzero("attempt_timeout", cap)));
        self
    }

    /// Caps the upload and the wait for the response head, once there is a connection. An attempt
    /// that hits it may be retried.
    #[track_caller]
    pub fn head_timeout(mut self, cap: Duration) -> Self {
        self.routes.default.caps.head = Some(or_panic(nonzero("head_timeout", cap)));
        self
    }

    /// Caps the reader's wait for each frame of the response body.
    #[track_caller]
    pub fn idle_timeout(mut self, cap: Duration) -> Self {
        self.routes.default.caps.idle = Some(or_panic(nonzero("idle_timeout", cap)));
        self
    }

    /// Whether gRPC calls tell the server their time left in `grpc-timeout`. On by default.
    pub fn propagate_grpc(mut self, propagate: bool) -> Self {
        self.routes.default.propagation.grpc = propagate;
        self
    }

    /// Tells the server the time left in `header`, on every call.
    pub fn propagate(mut self, header: DeadlineHeader) -> Self {
        self.routes.default.propagation.header = Some(header);
        self
    }

    /// Gives one route settings of its own, starting from those made so far.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_deadline::DeadlineLayer;
    /// let deadline = DeadlineLayer::new(Duration::from_secs(2))
    ///     .route("https://reports.test", |route| route.timeout(Duration::from_secs(60)));
    /// ```
    #[track_caller]
    pub fn route(mut self, route: impl IntoRoute, configure: impl FnOnce(Self) -> Self) -> Self {
        let route = or_panic(route.into_route());
        let own = configure(Self::from_config(self.routes.get(&route).clone()));
        self.routes.overrides.insert(route, or_panic(own.routes.into_single()));
        self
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
        DeadlineService::new(
            inner,
            self.routes.map(Config::plan),
            self.has_connector.load(Ordering::Relaxed),
        )
    }
}
