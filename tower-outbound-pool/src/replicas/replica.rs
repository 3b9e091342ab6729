//! One address, and the connections to it that can take a call.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tower_outbound_connect::CloseReason;
use tower_outbound_connect::internal::{Group, ReplicaFigures};
use tower_outbound_core::kit::Moment;

use crate::connection::Connection;
use crate::health::{Health, Standing};

/// After a failed dial an address rests for this long, and for twice as long after each further one.
const FIRST_REST: Duration = Duration::from_millis(500);
const MAX_DOUBLINGS: u32 = 4;

#[derive(Clone, Copy)]
pub(crate) struct DialFailure {
    /// Its place in the order of the origin's events.
    pub(crate) order: u64,
    rests_until: Moment,
    in_a_row: u32,
}

pub(crate) struct Replica {
    pub(crate) id: u64,
    /// `None` if the connector finds the address itself.
    pub(crate) address: Option<SocketAddr>,
    pub(crate) group: Arc<Group>,
    pub(crate) health: Health,
    /// It is no longer among the route's addresses, and its connections serve until then.
    pub(crate) leaves_at: Option<Moment>,
    pub(crate) dials: u32,
    pub(crate) overdue_dials: u32,
    pub(crate) dial_failure: Option<DialFailure>,
    pub(crate) open: usize,
    /// HTTP/1.1, the most recently used last. Closed ones are cleared out in batches.
    idle: Vec<Arc<Connection>>,
    closed_since_clearing: usize,
    http2: Vec<Arc<Connection>>,
}

impl Replica {
    pub(crate) fn new(id: u64, address: Option<SocketAddr>, group: Group) -> Self {
        Self {
            id,
            address,
            group: Arc::new(group),
            health: Health::default(),
            leaves_at: None,
            dials: 0,
            overdue_dials: 0,
            dial_failure: None,
            open: 0,
            idle: Vec::new(),
            closed_since_clearing: 0,
            http2: Vec::new(),
        }
    }

    pub(crate) fn dial_failed(&mut self, order: u64, now: Moment) {
        // Dials that were begun together count once.
        let earlier =
            self.dial_failure.map_or(0, |it| it.in_a_row + u32::from(now >= it.rests_until));
        let rests_until = now + FIRST_REST * (1 << earlier.min(MAX_DOUBLINGS));
        self.dial_failure = Some(DialFailure { order, rests_until, in_a_row: earlier });
    }

    pub(crate) fn is_worth_dialling(&self, now: Moment) -> bool {
        self.leaves_at.is_none()
            && self.overdue_dials == 0
            && self.dial_failure.is_none_or(|failure| now >= failure.rests_until)
    }

    /// Lists a connection that is new, or whose HTTP/1.1 exchange has ended.
    #[inline]
    pub(crate) fn add(&mut self, connection: Arc<Connection>) {
        if connection.is_http2() { &mut self.http2 } else { &mut self.idle }.push(connection);
    }

    pub(crate) fn closed(&mut self, connection: &Arc<Connection>) {
        self.open -= 1;
        self.http2.retain(|other| !Arc::ptr_eq(other, connection));
        self.closed_since_clearing += 1;
        if 2 * self.closed_since_clearing >= self.idle.len() {
            self.idle.retain(|other| other.takes_calls());
            self.closed_since_clearing = 0;
        }
    }

    /// Closes the HTTP/1.1 connections that have been idle the longest, but for `keep`.
    #[inline]
    pub(crate) fn trim_idle(&mut self, keep: usize) {
        if self.idle.len() > keep {
            self.idle.retain(|other| other.takes_calls());
            let surplus = self.idle.len().saturating_sub(keep);
            self.idle.drain(..surplus).for_each(|it| it.socket.retire(CloseReason::Pool));
        }
    }

    pub(crate) fn retire_all(&self, reason: CloseReason) {
        self.group.sockets().iter().for_each(|socket| socket.retire(reason));
    }

    /// The connections that can take a call, the best first. With `needs_new`, none that may have
    /// died unseen.
    #[inline]
    pub(crate) fn free(&self, needs_new: bool) -> impl Iterator<Item = &Arc<Connection>> {
        let has_room =
            |it: &&Arc<Connection>| it.streams.load(Relaxed) < it.max_streams.load(Relaxed);
        let is_known_alive =
            |it: &Connection| it.uses.load(Relaxed) == 0 || it.streams.load(Relaxed) > 0;
        let idle = self.idle.iter().rev().take(if needs_new { 1 } else { usize::MAX });
        let listed = self.http2.iter().filter(has_room).chain(idle);
        listed.filter(move |it| it.takes_calls() && (!needs_new || is_known_alive(it)))
    }

    /// Gives `connection`, which is one of those, to a call. Returns the number of that use.
    #[inline]
    pub(crate) fn check_out(&mut self, connection: &Arc<Connection>, now: Moment) -> u64 {
        if connection.is_http2() {
            connection.streams.fetch_add(1, Relaxed);
        } else if let Some(index) = self.idle.iter().rposition(|it| Arc::ptr_eq(it, connection)) {
            self.idle.remove(index);
        }
        self.health.sent(now);
        connection.uses.fetch_add(1, Relaxed) + 1
    }

    pub(crate) fn figures(&self, is_fallback: bool, now: Moment) -> Option<ReplicaFigures> {
        let Health { pending, calls, failures, latency, standing, .. } = self.health;
        let state = match standing {
            _ if self.leaves_at.is_some() => "leaving",
            _ if is_fallback => "fallback",
            _ if self.open == 0 && (self.dial_failure.is_some() || self.overdue_dials > 0) => {
                "unreachable"
            }
            Standing::Ejected { until, .. } if now < until => "ejected",
            Standing::Ejected { .. } => "trial",
            Standing::Healthy => "healthy",
        };
        let (address, in_flight, latency) = (self.address?, pending.into(), latency.get());
        Some(ReplicaFigures { address, state, in_flight, calls, failures, latency })
    }
}
