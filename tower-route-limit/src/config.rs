use std::time::Duration;

use tower_outbound_core::internal::{PerRoute, RouteBy};

use crate::{Adaptive, Lane};

/// Who gets a slot that comes free.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fairness {
    /// The call that has waited longest. Nobody starves.
    #[default]
    Fair,
    /// Whoever asks first, so a newcomer may overtake the queue. This saves a task switch for each
    /// call on a contended route, and puts no bound on the worst wait.
    Unfair,
}

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) routes: PerRoute<RouteConfig>,
    pub(crate) route_by: RouteBy,
    pub(crate) total_calls: Option<usize>,
    pub(crate) total_sockets: Option<usize>,
}

#[derive(Clone, Debug)]
pub(crate) struct RouteConfig {
    pub(crate) queue: QueueConfig,
    pub(crate) lanes: Vec<Lane>,
}

/// The settings of one lane of one route.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QueueConfig {
    pub(crate) limit: usize,
    pub(crate) fairness: Fairness,
    pub(crate) max_queue: usize,
    pub(crate) queue_timeout: Option<Duration>,
    pub(crate) shed: bool,
    pub(crate) release_at_head: bool,
    pub(crate) read_ahead: u32,
    pub(crate) adaptive: Option<Adaptive>,
    pub(crate) idle_timeout: Duration,
    pub(crate) max_age: Option<Duration>,
}

impl Config {
    pub(crate) fn new(route: RouteConfig) -> Self {
        Self {
            routes: PerRoute::new(route),
            route_by: RouteBy::default(),
            total_calls: None,
            total_sockets: None,
        }
    }

    pub(crate) fn all_routes(&self) -> impl Iterator<Item = &RouteConfig> {
        self.routes.overrides.values().chain([&self.routes.default])
    }
}

impl RouteConfig {
    pub(crate) fn new(limit: usize) -> Self {
        let queue = QueueConfig {
            limit,
            fairness: Fairness::Fair,
            max_queue: 1024,
            queue_timeout: None,
            shed: true,
            release_at_head: false,
            read_ahead: 64 * 1024,
            adaptive: None,
            idle_timeout: Duration::from_secs(50),
            max_age: None,
        };
        Self { queue, lanes: Vec::new() }
    }

    /// Lane 0 is the route's own; the named ones count from 1.
    pub(crate) fn lane(&self, number: usize) -> Option<&Lane> {
        self.lanes.get(number.checked_sub(1)?)
    }
}
