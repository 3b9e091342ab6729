//! The limits of one route: a queue for each of its lanes.

use std::fmt::Write;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Weak};

use tower_outbound_connect::internal::Socket;
use tower_outbound_core::Route;
use tower_outbound_core::internal::{Brief, Mutex};
use tower_outbound_core::kit::{Alarms, Attempt, Moment, RouteState};

use crate::config::{QueueConfig, Usage};
use crate::gate::Gate;
use crate::lane::Lane;

/// What all routes of one layer share.
#[derive(Default)]
pub(crate) struct Common {
    pub(crate) alarms: Arc<Alarms>,
    pub(crate) has_connector: AtomicBool,
    pub(crate) dials_wait: AtomicBool,
}

pub(crate) struct RouteLimits {
    pub(crate) route: Route,
    /// The first is the route's own.
    pub(crate) queues: Box<[Queue]>,
    pub(crate) common: Arc<Common>,
    /// A copy of what the socket table knows, for reading without its lock.
    pub(crate) sockets: AtomicUsize,
    pub(crate) speaks_http2: AtomicBool,
    /// The latest dial, and when it began.
    pub(crate) last_dial: Mutex<Option<(Weak<Socket>, Moment)>>,
}

pub(crate) struct Queue {
    pub(crate) lane: Option<Lane>,
    pub(crate) config: QueueConfig,
    pub(crate) gate: Arc<Gate>,
    pub(crate) line: usize,
    limit: Arc<AtomicUsize>,
}

impl RouteLimits {
    pub(crate) fn new(route: Route, queues: Box<[Queue]>, common: Arc<Common>) -> Self {
        let (sockets, speaks_http2, last_dial) = Default::default();
        Self { route, queues, common, sockets, speaks_http2, last_dial }
    }

    /// A call on HTTP/1.1 has a slot for as long as it has a socket, so lanes need no caps apart.
    pub(crate) fn socket_cap(&self) -> usize {
        self.queues.iter().map(Queue::limit).fold(0, usize::saturating_add)
    }
}

impl RouteState for RouteLimits {
    fn is_forgettable(&self) -> bool {
        let own = &self.queues[0];
        own.config.adaptive.is_none() || !own.gate.adapted_lately(own.line)
    }
}

impl Queue {
    pub(crate) fn new(lane: Option<Lane>, config: QueueConfig, gate: Arc<Gate>) -> Self {
        let (line, limit) = gate.add_line(&config);
        Self { lane, config, gate, line, limit }
    }

    #[inline]
    pub(crate) fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    pub(crate) fn usage(&self) -> Usage {
        self.gate.inspect(self.line).usage
    }

    /// Says who holds the slots.
    pub(crate) fn describe(&self) -> String {
        let seen = self.gate.inspect(self.line);
        let mut text = format!("{} of {} in use", seen.usage.in_use, seen.usage.limit);
        if let Some(lane) = &self.lane {
            _ = write!(text, " in lane {}", lane.name);
        }
        if let Some(total) = seen.full_total {
            _ = write!(text, ", the total of {total} reached");
        }
        if seen.usage.waiting > 1 {
            _ = write!(text, ", {} waiting", seen.usage.waiting);
        }
        let mut responses = seen.oldest_responses.iter().map(Attempt::latest);
        if let Some(since) = responses.find_map(|attempt| attempt.progress().unread_since) {
            _ = write!(text, ", an unread response holds a slot for {}", Brief(since.elapsed()));
        }
        text
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.gate.remove_line(self.line);
    }
}
