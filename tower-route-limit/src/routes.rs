//! The state that a layer shares with its services, connector and handles.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tower_outbound_connect::internal::{Admission, Dial, DialHook};
use tower_outbound_core::Route;
use tower_outbound_core::internal::Mutex;
use tower_outbound_core::kit::RouteTable;

use crate::config::{Config, QueueConfig, Usage};
use crate::gate::Gate;
use crate::lane::Lane;
use crate::route::{Common, Queue, RouteLimits};
use crate::sockets::SocketLimiter;

/// The policy of [`RouteLimit`](crate::RouteLimit).
pub struct Routes {
    pub(crate) config: Config,
    pub(crate) common: Arc<Common>,
    table: RouteTable<RouteLimits>,
    /// With a total, all routes wait behind one lock. Without, each has its own.
    pub(crate) shared_gate: Option<Arc<Gate>>,
    changed: Mutex<ChangedLimits>,
    sockets: Arc<SocketLimiter>,
}

/// Limits set through a handle. They outlast the eviction of an idle route.
#[derive(Default)]
pub(crate) struct ChangedLimits {
    pub(crate) default: Option<usize>,
    pub(crate) routes: HashMap<Route, usize>,
    pub(crate) lanes: HashMap<Arc<str>, usize>,
}

impl Routes {
    pub(crate) fn new(config: Config) -> Self {
        let common = Arc::<Common>::default();
        Self {
            table: RouteTable::default(),
            shared_gate: config.total_calls.map(|it| Gate::new(Some(it), common.alarms.clone())),
            changed: Mutex::default(),
            sockets: Arc::new(SocketLimiter::new(&config, common.clone())),
            common,
            config,
        }
    }

    #[inline]
    pub(crate) fn get(&self, route: &Route) -> Arc<RouteLimits> {
        self.table.get_or_insert(route, || {
            let gate = || {
                self.shared_gate
                    .clone()
                    .unwrap_or_else(|| Gate::new(None, self.common.alarms.clone()))
            };
            let queues = self.queues_of(route).into_iter();
            let queues = queues.map(|(lane, config)| Queue::new(lane, config, gate())).collect();
            RouteLimits::new(route.clone(), queues, self.common.clone())
        })
    }

    fn queues_of(&self, route: &Route) -> Vec<(Option<Lane>, QueueConfig)> {
        let (settings, changed) = (self.config.routes.get(route), self.changed.lock());
        let key = self.config.routes.key_of(route);
        let own_limit = (changed.routes.get(route).or_else(|| changed.routes.get(key?)).copied())
            .or(changed.default.filter(|_| key.is_none()));
        let with_changes = |(lane, config): (Option<&Lane>, QueueConfig)| {
            let limit = lane.map_or(own_limit, |lane| changed.lanes.get(&lane.name).copied());
            (lane.cloned(), QueueConfig { limit: limit.unwrap_or(config.limit), ..config })
        };
        settings.queues().map(with_changes).collect()
    }

    pub(crate) fn change_limits(&self, change: impl FnOnce(&mut ChangedLimits)) {
        change(&mut self.changed.lock());
        for route in self.table.states() {
            for (lane, queue) in route.queues.iter().enumerate() {
                // Read under the gate's lock, so that of two changes the later one holds.
                queue.gate.set_limit(queue.line, || self.queues_of(&route.route)[lane].1.limit);
            }
            self.sockets.follow_limit(&route);
        }
    }

    pub(crate) fn lane_named(&self, name: &str) -> Option<Arc<str>> {
        let lanes = self.config.routes.all().flat_map(|route| route.lanes);
        lanes.map(|lane| lane.name).find(|other| **other == *name)
    }

    pub(crate) fn usage(&self, route: &Route) -> Usage {
        let Some(route) = self.table.get(route) else {
            let limits = self.queues_of(route).into_iter().map(|(_, config)| config.limit);
            return Usage { limit: limits.fold(0, usize::saturating_add), ..Usage::default() };
        };
        let mut total = Usage {
            limit: route.socket_cap(),
            sockets: route.sockets.load(Relaxed),
            ..Usage::default()
        };
        for usage in route.queues.iter().map(Queue::usage) {
            total.in_use += usage.in_use;
            total.waiting += usage.waiting;
        }
        total
    }

    pub(crate) fn count(&self) -> usize {
        self.table.count()
    }
}

impl DialHook for Routes {
    fn admit(self: Arc<Self>, dial: &Arc<Dial>) -> Option<Admission> {
        let of_call = dial.origin().and_then(|call| self.sockets.route_of(call));
        Some(self.sockets.admit(dial.clone(), of_call.unwrap_or_else(|| self.get(dial.route()))))
    }
}

impl fmt::Debug for Routes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Routes").field("count", &self.count()).finish_non_exhaustive()
    }
}
