use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::Request;
use tower_outbound_core::kit::{nonzero, or_panic};
use tower_outbound_core::{InvalidSetting, RequestBody};

type Matcher = dyn Fn(&Request<RequestBody>) -> bool + Send + Sync;

/// Some of a route's calls, with a limit and a queue of their own.
///
/// Put slow endpoints in a lane, and they cannot take the slots of the fast ones. A lane's limit
/// is in addition to the route's, for calls and for sockets. Settings that it does not have come from the route.
///
/// ```
/// use tower_route_limit::{Lane, RouteLimitLayer};
///
/// let limit = RouteLimitLayer::new(20).lane(Lane::path_prefix("batch", 2, "/batch/"));
/// ```
#[derive(Clone)]
#[must_use]
pub struct Lane {
    pub(crate) name: Arc<str>,
    pub(crate) limit: usize,
    pub(crate) max_queue: Option<usize>,
    pub(crate) queue_timeout: Option<Duration>,
    matcher: Arc<Matcher>,
}

impl Lane {
    /// A lane for the requests for which `matches` is true.
    ///
    /// # Panics
    ///
    /// If `limit` is zero.
    #[track_caller]
    pub fn new(
        name: &str,
        limit: usize,
        matches: impl Fn(&Request<RequestBody>) -> bool + Send + Sync + 'static,
    ) -> Self {
        or_panic(Self::try_new(name, limit, matches))
    }

    /// [`new`](Self::new), with an error in place of the panic.
    pub fn try_new(
        name: &str,
        limit: usize,
        matches: impl Fn(&Request<RequestBody>) -> bool + Send + Sync + 'static,
    ) -> Result<Self, InvalidSetting> {
        let (name, limit) = (name.escape_debug().to_string().into(), nonzero("lane limit", limit)?);
        Ok(Self { name, limit, max_queue: None, queue_timeout: None, matcher: Arc::new(matches) })
    }

    /// A lane for the requests whose path starts with `prefix`.
    ///
    /// # Panics
    ///
    /// If `limit` is zero.
    #[track_caller]
    pub fn path_prefix(name: &str, limit: usize, prefix: &str) -> Self {
        or_panic(Self::try_path_prefix(name, limit, prefix))
    }

    /// [`path_prefix`](Self::path_prefix), with an error in place of the panic.
    pub fn try_path_prefix(name: &str, limit: usize, prefix: &str) -> Result<Self, InvalidSetting> {
        let prefix = format!("/{}", prefix.trim_start_matches('/'));
        Self::try_new(name, limit, move |request| request.uri().path().starts_with(&prefix))
    }

    /// How many calls may wait in this lane.
    pub fn max_queue(mut self, waiters: usize) -> Self {
        self.max_queue = Some(waiters);
        self
    }

    /// How long a call may wait in this lane.
    ///
    /// # Panics
    ///
    /// If `timeout` is zero.
    #[track_caller]
    pub fn queue_timeout(self, timeout: Duration) -> Self {
        or_panic(self.try_queue_timeout(timeout))
    }

    /// [`queue_timeout`](Self::queue_timeout), with an error in place of the panic.
    pub fn try_queue_timeout(self, timeout: Duration) -> Result<Self, InvalidSetting> {
        Ok(Self { queue_timeout: Some(nonzero("lane queue_timeout", timeout)?), ..self })
    }

    pub(crate) fn matches(&self, request: &Request<RequestBody>) -> bool {
        (self.matcher)(request)
    }
}

impl fmt::Debug for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lane")
            .field("name", &self.name)
            .field("limit", &self.limit)
            .finish_non_exhaustive()
    }
}
