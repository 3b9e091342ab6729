//! The state that a layer shares with its services, connector and handles.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use http::Request;
use tower_outbound_core::internal::{Call, Found, Mutex, RouteTable, Sites};
use tower_outbound_core::{RequestBody, Route};

use crate::Usage;
use crate::config::{Config, QueueConfig};
use crate::gate::Gate;
use crate::queue::{Denial, Queue};
use crate::sockets::Ledger;

pub(crate) struct Routes {
    config: Config,
    /// One table for each lane number.
    tables: Vec<RouteTable<Queue>>,
    pub(crate) sites: Sites,
    /// With a total, all routes wait behind one lock. Without, each has its own.
    shared_gate: Option<Arc<Gate>>,
    changed: Mutex<ChangedLimits>,
    has_connector: AtomicBool,
    pub(crate) ledger: Arc<Ledger>,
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
        let lanes = config.all_routes().map(|route| route.lanes.len()).max().unwrap_or(0);
        Self {
            tables: (0..=lanes).map(|_| RouteTable::default()).collect(),
            sites: Sites::default(),
            shared_gate: config.total_calls.map(|total| Gate::new(Some(total))),
            changed: Mutex::default(),
            has_connector: AtomicBool::new(false),
            ledger: Arc::new(Ledger::new(
                config.total_sockets,
                lanes > 0 || config.route_by.is_set(),
            )),
            config,
        }
    }

    pub(crate) fn expect_sockets(&self) {
        self.has_connector.store(true, Relaxed);
    }

    pub(crate) fn shared_gate(&self) -> Option<&Arc<Gate>> {
        self.shared_gate.as_ref()
    }

    /// Gives the call of `request` a slot, unless it is denied one for now or for good. Also says
    /// whether the slot is released at the head.
    pub(crate) fn admit(&self, request: &mut Request<RequestBody>) -> (Option<Denial>, bool) {
        let queue = self.queue_for(Call::of(request), request);
        let (release_at_head, limit) = (queue.config.release_at_head, queue.walk_in());
        let (own, call) = (queue.into_own(), Call::of_mut(request));
        let Some(limit) = limit else {
            call.list_if_asked();
            return (self.queue_of(call, &own).enter_gate(call, own.clone()), release_at_head);
        };
        call.hold_slot(own.map(|queue| queue as _), limit);
        (None, release_at_head)
    }

    /// The queue of a call that has been found one: `own`, or else that in its site.
    pub(crate) fn queue_of<'a>(&self, call: &'a Call, own: &'a Option<Arc<Queue>>) -> &'a Queue {
        let in_site = || call.site().slot_owner(&self.tables[0], || self.queue(call.route(), 0));
        own.as_deref().or_else(in_site).expect("found before")
    }

    /// The queue that `request` belongs in.
    #[inline]
    fn queue_for<'a>(&self, call: &'a Call, request: &Request<RequestBody>) -> Found<'a, Queue> {
        if self.has_connector.load(Relaxed) {
            call.expect_sockets();
        }
        let custom = self.config.route_by.custom(request);
        let route = custom.as_ref().unwrap_or(call.route());
        let lanes =
            if self.tables.len() > 1 { &self.config.routes.get(route).lanes[..] } else { &[] };
        let lane = lanes.iter().position(|lane| lane.matches(request));
        let lane = lane.map_or(0, |index| index + 1);
        let find = || self.queue(route, lane);
        let is_origin = custom.is_none() && lane == 0;
        let in_site = is_origin.then(|| call.site().slot_owner(&self.tables[0], find));
        Found::new(in_site.flatten(), find)
    }

    #[inline]
    pub(crate) fn queue(&self, route: &Route, lane: usize) -> Arc<Queue> {
        self.tables[lane].get_or_insert(route, || self.new_queue(route, lane))
    }

    #[cold]
    fn new_queue(&self, route: &Route, lane: usize) -> Queue {
        let gate = self.shared_gate.clone().unwrap_or_else(|| Gate::new(None));
        let name = self.config.routes.get(route).lane(lane).map(|lane| lane.name.clone());
        Queue::new(
            route.clone(),
            (lane as u8, name),
            self.config_of(route, lane),
            gate,
            &self.ledger,
        )
    }

    fn config_of(&self, route: &Route, lane: usize) -> QueueConfig {
        let (settings, changed) = (self.config.routes.get(route), self.changed.lock());
        let (config, limit) = match settings.lane(lane) {
            Some(lane) => (lane.apply(settings.queue), changed.lanes.get(&lane.name).copied()),
            None => {
                let default =
                    changed.default.filter(|_| !self.config.routes.overrides.contains_key(route));
                (settings.queue, changed.routes.get(route).copied().or(default))
            }
        };
        QueueConfig { limit: limit.unwrap_or(config.limit), ..config }
    }

    pub(crate) fn change_limits(&self, change: impl FnOnce(&mut ChangedLimits)) {
        change(&mut self.changed.lock());
        for (lane, table) in self.tables.iter().enumerate() {
            for queue in table.states() {
                queue.reconfigure(|| self.config_of(&queue.route, lane).limit);
                self.ledger.follow_limit(&queue);
            }
        }
    }

    pub(crate) fn lane_named(&self, name: &str) -> Option<Arc<str>> {
        let routes = self.config.all_routes();
        routes
            .flat_map(|route| &route.lanes)
            .map(|lane| &lane.name)
            .find(|n| ***n == *name)
            .cloned()
    }

    pub(crate) fn usage(&self, route: &Route) -> Usage {
        let mut total = Usage::default();
        for lane in 0..=self.config.routes.get(route).lanes.len() {
            let idle = || Usage { limit: self.config_of(route, lane).limit, ..Usage::default() };
            let usage = self.tables[lane].get(route).map_or_else(idle, |queue| queue.usage());
            total.limit = total.limit.saturating_add(usage.limit);
            total.in_use += usage.in_use;
            total.waiting += usage.waiting;
            total.sockets += usage.sockets;
        }
        total
    }

    pub(crate) fn count(&self) -> usize {
        self.tables.iter().map(RouteTable::count).sum()
    }
}

impl fmt::Debug for Routes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Routes").field("count", &self.count()).finish_non_exhaustive()
    }
}
