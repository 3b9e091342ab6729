//! What is known of an origin, and handing out its connections.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::Waker;
use std::time::Duration;

use tokio::task::AbortHandle;
use tower_outbound_connect::internal::{Dial, Lease};
use tower_outbound_connect::{CloseReason, Protocol};
use tower_outbound_core::kit::{Attempt, Moment};
use tower_outbound_core::{Error, Route};

use crate::config::Config;
use crate::connection::Connection;
use crate::health::Average;
use crate::outage::Outage;
use crate::replicas::{Pick, Replicas, Wish};

/// A route with fewer calls than this in a period is quiet, and makes do with the connections it has.
const BUSY_CALLS: u32 = 10;
const BUSY_PERIOD: Duration = Duration::from_secs(10);

/// A connection that has been given to a call.
pub(crate) struct Checkout {
    pub(crate) connection: Arc<Connection>,
    pub(crate) usage: u64,
    pub(crate) at: Moment,
    /// If it was dialled just now: what keeps it open, and how long that took.
    pub(crate) dialled: Option<(Option<Lease>, Duration)>,
}

pub(super) struct Waiter {
    /// `None` for `warm`.
    pub(super) attempt: Option<Attempt>,
    pub(super) wish: Wish,
    pub(super) since: Moment,
    /// Until when it waits for a route that is restarting.
    pub(super) patient_until: Moment,
    /// It tests a route that counts as unreachable.
    pub(super) is_test: bool,
    pub(super) dial: Option<u64>,
    pub(super) waker: Waker,
}

pub(super) struct PendingDial {
    pub(super) dial: Arc<Dial>,
    pub(super) replica: u64,
    pub(super) waiter: Option<u64>,
    /// No call was waiting for it when it began.
    pub(super) is_ahead: bool,
    pub(super) is_queued: bool,
    /// It is no longer counted on.
    pub(super) is_overdue: bool,
}

/// What is left to do once the lock is released.
pub(super) enum Effect {
    Wake(Waker),
    Dial { id: u64, replica: u64, dial: Arc<Dial> },
    LookUp { id: u64, timeout: Duration },
    Abort(AbortHandle),
    Release(#[expect(dead_code, reason = "it is dropped")] Lease),
}

#[derive(Default)]
pub(super) struct Lookups {
    pub(super) running: Option<u64>,
    pub(super) asked_at: Option<Moment>,
    pub(super) answered_at: Option<Moment>,
    /// When the next is due. `None` means now.
    pub(super) due_at: Option<Moment>,
    /// Dials wait for the running one until then.
    pub(super) awaited_until: Option<Moment>,
}

pub(crate) struct State {
    pub(crate) replicas: Replicas,
    pub(crate) outage: Outage,
    /// The pool is gone or shutting down, so no connection is kept.
    pub(crate) is_draining: bool,
    /// What calls fail with once a shutdown has run out of time.
    pub(super) aborted: Option<Error>,
    pub(super) config: Arc<Config>,
    pub(super) uri: http::Uri,
    pub(super) route: Route,
    pub(super) protocol: Protocol,
    /// `None` if the connector finds the address itself.
    pub(super) lookups: Option<Lookups>,
    /// Numbers waiters, dials and failures in the order in which they happen.
    pub(super) order: u64,
    pub(super) waiters: BTreeMap<u64, Waiter>,
    /// Those with no dial of their own.
    pub(super) without_dial: BTreeSet<u64>,
    pub(super) results: HashMap<u64, Result<Option<Checkout>, Error>>,
    pub(super) dials: BTreeMap<u64, PendingDial>,
    pub(super) queued_dials: BTreeSet<u64>,
    pub(super) overdue_dials: usize,
    /// The tasks of dials and of open connections.
    pub(super) tasks: HashMap<u64, Option<AbortHandle>>,
    /// HTTP/1.1 connections that hyper is about to give back.
    pub(super) returning: usize,
    /// How many calls the next connection will probably take.
    pub(super) streams_per_dial: usize,
    pub(super) dial_time: Average,
    /// The latest dial that has connected.
    pub(super) last_connected: u64,
    /// When a dial was last given a spare, and its place in the order.
    pub(super) last_spare: Option<(Moment, u64)>,
    /// When every address had last failed anew: its place in the order, and the error.
    pub(super) last_failure: Option<(u64, Error)>,
    pub(super) redial_at: Option<Moment>,
    pub(super) no_dial_ahead_until: Option<Moment>,
    pub(super) no_eviction_until: Option<Moment>,
    pub(super) reviewed_at: Option<Moment>,
    /// The end of the present period, the calls in it, and whether the one before was busy.
    traffic: (Moment, u32, bool),
    pub(super) effects: Vec<Effect>,
}

impl State {
    pub(super) fn new(
        config: Arc<Config>,
        uri: http::Uri,
        protocol: Protocol,
        has_source: bool,
    ) -> Self {
        let mut replicas = Replicas::new(config.balance);
        if !has_source {
            replicas.add(None);
        }
        Self {
            replicas,
            outage: Outage::default(),
            is_draining: false,
            aborted: None,
            config,
            route: Route::from_uri(&uri),
            uri,
            protocol,
            lookups: has_source.then(Lookups::default),
            order: 0,
            waiters: BTreeMap::new(),
            without_dial: BTreeSet::new(),
            results: HashMap::new(),
            dials: BTreeMap::new(),
            queued_dials: BTreeSet::new(),
            overdue_dials: 0,
            tasks: HashMap::new(),
            returning: 0,
            streams_per_dial: if protocol == Protocol::Http2 { usize::MAX } else { 1 },
            dial_time: Average::default(),
            last_connected: 0,
            last_spare: None,
            last_failure: None,
            redial_at: None,
            no_dial_ahead_until: None,
            no_eviction_until: None,
            reviewed_at: None,
            traffic: (Moment::now(), 0, false),
            effects: Vec::new(),
        }
    }

    pub(super) fn next_in_order(&mut self) -> u64 {
        self.order += 1;
        self.order
    }

    /// Counts a call, and says whether the route is busy.
    #[inline]
    pub(super) fn count_call(&mut self, now: Moment) -> bool {
        let (ends, calls, _) = self.traffic;
        if now >= ends {
            self.traffic = (now + BUSY_PERIOD, 0, calls >= BUSY_CALLS && now < ends + BUSY_PERIOD);
        }
        self.traffic.1 = self.traffic.1.saturating_add(1);
        self.traffic.2 || self.traffic.1 >= BUSY_CALLS
    }

    /// Takes a connection that is free now. Also names a replica that lacked one.
    #[inline]
    pub(super) fn take(&mut self, wish: &Wish, now: Moment) -> Option<(Checkout, Option<usize>)> {
        let Pick { send, wanted } = self.replicas.pick(wish, now);
        let replica = &mut self.replicas.all[send?];
        let is_untried =
            |it: &&Arc<Connection>| wish.tried.iter().all(|tried| tried.id != Some(it.socket.id));
        let free = || replica.free(wish.needs_new);
        let connection = free().find(is_untried).or_else(|| free().next())?.clone();
        let usage = replica.check_out(&connection, now);
        Some((Checkout { connection, usage, at: now, dialled: None }, wanted))
    }

    /// Gives back a checkout on which nothing was sent.
    pub(crate) fn give_back(&mut self, checkout: Checkout) {
        let Checkout { connection, dialled, .. } = checkout;
        self.effects.extend(dialled.and_then(|(lease, _)| lease).map(Effect::Release));
        self.replicas.get(connection.replica).into_iter().for_each(|it| it.health.settled(false));
        if connection.is_http2() {
            self.stream_ended(&connection)
        } else {
            self.came_free(connection)
        }
    }

    /// hyper has finished an HTTP/1.1 exchange.
    #[inline]
    pub(super) fn came_free(&mut self, connection: Arc<Connection>) {
        self.stop_expecting(&connection);
        let keep = self.config.hyper.max_idle;
        if let Some(replica) =
            self.replicas.get(connection.replica).filter(|_| connection.takes_calls())
        {
            replica.add(connection);
            // A waiter is about to take one of them.
            replica.trim_idle(keep.saturating_add(self.waiters.len()));
        }
        self.serve();
    }

    #[inline]
    fn stop_expecting(&mut self, connection: &Connection) {
        if connection.is_returning.load(Relaxed) {
            connection.is_returning.store(false, Relaxed);
            self.returning -= 1;
        }
    }

    /// A call has read its whole HTTP/1.1 response before hyper has given the connection back. The
    /// next call should wait for that, and not dial.
    pub(crate) fn expect_back(&mut self, connection: &Connection, usage: u64) {
        if connection.busy_with.load(SeqCst) == usage && connection.takes_calls() {
            self.returning += usize::from(!connection.is_returning.swap(true, Relaxed));
        }
    }

    #[inline]
    pub(crate) fn stream_ended(&mut self, connection: &Connection) {
        connection.streams.fetch_sub(1, Relaxed);
        connection.let_go_if_done();
        self.serve();
    }

    /// The server's limit on streams has changed.
    pub(super) fn set_max_streams(&mut self, connection: &Connection, streams: usize) {
        connection.max_streams.store(streams, Relaxed);
        self.streams_per_dial = streams.max(1);
        self.serve();
    }

    /// It takes no more calls, though some may still be on it.
    pub(crate) fn closed(&mut self, connection: &Arc<Connection>) {
        if !connection.is_closed.swap(true, Relaxed) {
            self.stop_expecting(connection);
            connection.let_go_if_done();
            self.replicas.get(connection.replica).into_iter().for_each(|it| it.closed(connection));
            self.serve();
        }
    }

    /// Closes every connection once its calls have ended, and drops the dials that nobody needs.
    pub(super) fn drain(&mut self) {
        self.replicas.all.iter().for_each(|replica| replica.retire_all(CloseReason::Pool));
        while let Some(id) = self.dials.keys().next().copied() {
            self.cancel_dial(id);
        }
    }

    /// Whether it has no call, dial or socket.
    pub(crate) fn is_drained(&self) -> bool {
        self.waiters.is_empty() && self.tasks.is_empty()
    }

    /// Fails every waiting call with `error`, and closes every socket at once.
    pub(crate) fn abort(&mut self, error: &Error) {
        self.fail_waiters(error, |_| true);
        (self.aborted, self.is_draining) = (Some(error.clone()), true);
        self.drain();
        self.effects.extend(self.tasks.values_mut().filter_map(Option::take).map(Effect::Abort));
    }
}
