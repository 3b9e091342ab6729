use std::time::Duration;

use tower_outbound_core::kit::{PerRoute, RouteBy};

use crate::adaptive::Adaptive;
use crate::lane::Lane;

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

/// How full a route is, over all its lanes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The current limit.
    pub limit: usize,
    /// Calls that hold a slot.
    pub in_use: usize,
    /// Calls that wait for one.
    pub waiting: usize,
    /// Dialling, active and idle sockets under the cap.
    pub sockets: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) routes: PerRoute<RouteConfig>,
    pub(crate) route_by: RouteBy,
    pub(crate) total_calls: Option<usize>,
    pub(crate) total_sockets: Option<usize>,
    pub(crate) total_idle_sockets: Option<usize>,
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
    pub(crate) idle_timeout: Option<Duration>,
    pub(crate) max_age: Option<Duration>,
}

impl Config {
    pub(crate) fn new(routes: PerRoute<RouteConfig>) -> Self {
        Self {
            routes,
            route_by: RouteBy::default(),
            total_calls: None,
            total_sockets: None,
            total_idle_sockets: None,
        }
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
            idle_timeout: None,
            max_age: None,
        };
        Self { queue, lanes: Vec::new() }
    }

    /// The name and settings of each lane. The first is the route's own, and has no name.
    pub(crate) fn queues(&self) -> impl Iterator<Item = (Option<&Lane>, QueueConfig)> {
        let of_lane = |lane: &Lane| QueueConfig {
            limit: lane.limit,
            max_queue: lane.max_queue.unwrap_or(self.queue.max_queue),
            queue_timeout: lane.queue_timeout.or(self.queue.queue_timeout),
            adaptive: None,
            ..self.queue
        };
        let lanes = self.lanes.iter().map(move |lane| (Some(lane), of_lane(lane)));
        [(None, self.queue)].into_iter().chain(lanes)
    }
}
