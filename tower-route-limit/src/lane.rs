use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::Request;
use tower_outbound_core::RequestBody;
use tower_outbound_core::internal::{nonzero, or_panic};

use crate::config::QueueConfig;

type Matcher = dyn Fn(&Request<RequestBody>) -> bool + Send + Sync;

/// Some of a route's calls, with a limit, a queue and sockets of their own.
///
/// Put slow endpoints in a lane, and they cannot take the slots of the fast ones. A lane's limit
/// is in addition to the route's. Settings that it does not have come from the route.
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
    limit: usize,
    max_queue: Option<usize>,
    queue_timeout: Option<Duration>,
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
        let limit = or_panic(nonzero("lane limit", limit));
        let name = name.escape_debug().to_string().into();
        Self { name, limit, max_queue: None, queue_timeout: None, matcher: Arc::new(matches) }
    }

    /// A lane for the requests whose path starts with `prefix`.
    ///
    /// # Panics
    ///
    /// If `limit` is zero.
    #[track_caller]
    pub fn path_prefix(name: &str, limit: usize, prefix: &str) -> Self {
        let prefix = format!("/{}", prefix.trim_start_matches('/'));
        Self::new(name, limit, move |request| request.uri().path().starts_with(&prefix))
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
    pub fn queue_timeout(mut self, timeout: Duration) -> Self {
        self.queue_timeout = Some(or_panic(nonzero("lane queue_timeout", timeout)));
        self
    }

    pub(crate) fn matches(&self, request: &Request<RequestBody>) -> bool {
        (self.matcher)(request)
    }

    pub(crate) fn apply(&self, route: QueueConfig) -> QueueConfig {
        QueueConfig {
            limit: self.limit,
            max_queue: self.max_queue.unwrap_or(route.max_queue),
            queue_timeout: self.queue_timeout.or(route.queue_timeout),
            adaptive: None,
            ..route
        }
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
