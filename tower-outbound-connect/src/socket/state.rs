//! The state of a socket, and of the group that it belongs to.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use atomic_waker::AtomicWaker;
use tokio::runtime::{Handle, Id};
use tower_outbound_core::internal::{Mutex, MutexGuard};
use tower_outbound_core::kit::{Call, Moment, RouteState};

use super::events::{CloseReason, Protocol, SocketEvent, SocketStatus};

/// An outage of every backend must not turn into a storm of handshakes.
const REPLACEMENT_INTERVAL: Duration = Duration::from_millis(500);

/// Follows one socket. Called with nothing locked, so events from two threads may cross.
pub trait SocketObserver: Send + Sync {
    /// Reports an event.
    fn event(&self, socket: &Arc<Socket>, event: SocketEvent);

    /// `call` has taken the socket, which was unused until then.
    fn taken(&self, _socket: &Arc<Socket>, _call: &Call) {}
}

/// The sockets that one pool has to one destination, of which any can serve a call.
#[derive(Default)]
pub struct Group {
    sockets: Mutex<BTreeMap<u64, Weak<Socket>>>,
    last_replacement: Arc<Mutex<Option<Moment>>>,
}

impl RouteState for Group {}

impl Group {
    /// Another group, with which this one shares the rate at which failing sockets are replaced.
    pub fn sibling(&self) -> Self {
        Self { sockets: Mutex::default(), last_replacement: self.last_replacement.clone() }
    }

    /// Its open sockets.
    pub fn sockets(&self) -> Vec<Arc<Socket>> {
        self.sockets.lock().values().filter_map(Weak::upgrade).collect()
    }

    pub(super) fn may_replace(&self, now: Moment) -> bool {
        let mut last = self.last_replacement.lock();
        let may = last.is_none_or(|last| now >= last + REPLACEMENT_INTERVAL);
        *last = if may { Some(now) } else { *last };
        may
    }
}

/// One socket, from the wish to dial it until it is closed.
///
/// Asking it to close never harms a call: the connection's own task makes the final decision, and
/// only while no call holds a lease.
pub struct Socket {
    /// Unique in the process, and higher for later sockets.
    pub id: u64,
    pub(crate) group: Arc<Group>,
    created: Moment,
    pub(crate) peer: OnceLock<SocketAddr>,
    state: Mutex<State>,
    /// Changed only under `state`, but read on every write to the socket.
    pub(crate) leases: AtomicU32,
    retiring: AtomicBool,
    /// Its task should look at the time again.
    pub(crate) timer_is_stale: AtomicBool,
    /// A write or flush is waiting for the peer.
    pub(crate) blocked: AtomicBool,
    /// A response was dropped part-way, and hyper has yet to drain it or close the socket.
    pub(crate) left_unread: AtomicBool,
    /// It accepts no more writes.
    pub(crate) shut: AtomicBool,
    /// Writes that may have put a byte on the wire, counted before they are made.
    pub(crate) writes: AtomicU64,
    /// A wrapper below TLS does that counting.
    pub(crate) is_counted_below: AtomicBool,
    /// Nanoseconds from `created` to the latest read, plus one.
    pub(super) last_read: AtomicU64,
    pub(crate) task: AtomicWaker,
}

pub(crate) struct State {
    pub(crate) status: SocketStatus,
    pub(crate) protocol: Protocol,
    /// How many calls have taken it.
    pub(super) uses: u64,
    pub(super) is_answered: bool,
    /// Leases that have no response head yet.
    pub(super) unanswered: u32,
    /// Answers in a row that said that the backend cannot serve.
    pub(super) failures: u32,
    /// A request layer dialled or has used it, so idle can be told from in use.
    pub(super) tracked: bool,
    /// It was written to with no lease, by a request that none of our layers saw.
    pub(crate) foreign_use: bool,
    /// A blocked write may hold the last bytes of a call that succeeded.
    pub(crate) owes_bytes: bool,
    /// It has carried the upload of a call that succeeded.
    pub(crate) has_uploaded: bool,
    /// Its timer found it in use, so it is set anew when the last call ends.
    pub(crate) timer_rang: bool,
    pub(super) idle_timeout: Option<Duration>,
    pub(super) keep_alive: Option<Duration>,
    max_age: Option<Duration>,
    opened: Option<(Moment, Option<Id>)>,
    pub(super) idle_since: Moment,
    pub(crate) close_reason: Option<CloseReason>,
    /// Takes it out of a pool that cannot see that it is retiring.
    pub(crate) leave_pool: Option<Box<dyn Fn() + Send>>,
    pub(super) observers: Arc<[Arc<dyn SocketObserver>]>,
}

impl State {
    /// Whether it is known that no call is using it.
    pub(crate) fn is_unused(&self, socket: &Socket) -> bool {
        matches!(self.status, SocketStatus::Idle | SocketStatus::Detached)
            && socket.leases.load(Relaxed) == 0
            && !self.foreign_use
    }
}

impl Socket {
    pub(crate) fn new(group: Arc<Group>, tracked: bool) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let created = Moment::now();
        Arc::new(Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            group,
            created,
            peer: OnceLock::new(),
            state: Mutex::new(State {
                status: SocketStatus::Queued,
                protocol: Protocol::Http1,
                uses: 0,
                is_answered: false,
                unanswered: 0,
                failures: 0,
                tracked,
                foreign_use: false,
                owes_bytes: false,
                has_uploaded: false,
                timer_rang: false,
                idle_timeout: None,
                keep_alive: None,
                max_age: None,
                opened: None,
                idle_since: created,
                close_reason: None,
                leave_pool: None,
                observers: Arc::new([]),
            }),
            leases: AtomicU32::new(0),
            retiring: AtomicBool::new(false),
            timer_is_stale: AtomicBool::new(true),
            blocked: AtomicBool::new(false),
            left_unread: AtomicBool::new(false),
            shut: AtomicBool::new(false),
            writes: AtomicU64::new(0),
            is_counted_below: AtomicBool::new(false),
            last_read: AtomicU64::new(0),
            task: AtomicWaker::new(),
        })
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Changes its status and protocol, unlocks, and tells the observers.
    #[inline]
    pub(crate) fn move_to(
        self: &Arc<Self>,
        mut state: MutexGuard<'_, State>,
        to: (SocketStatus, Protocol),
    ) {
        let from = (state.status, state.protocol);
        (state.status, state.protocol) = to;
        if from != to {
            self.emit(state, SocketEvent::Moved { from, to });
        }
    }

    #[inline]
    pub(crate) fn emit(self: &Arc<Self>, state: MutexGuard<'_, State>, event: SocketEvent) {
        let observers = state.observers.clone();
        drop(state);
        observers.iter().for_each(|observer| observer.event(self, event));
    }

    /// Reports its events to `observer`, starting with a move to its present status.
    pub fn observe(self: &Arc<Self>, observer: Arc<dyn SocketObserver>) {
        let mut state = self.lock();
        state.observers = state.observers.iter().cloned().chain([observer.clone()]).collect();
        let (from, to) = ((SocketStatus::Queued, state.protocol), (state.status, state.protocol));
        drop(state);
        observer.event(self, SocketEvent::Moved { from, to });
    }

    /// Limits how long it may lie idle and how old it may get. Of several limits the least holds.
    pub fn limit_lifetime(&self, idle: Duration, max_age: Option<Duration>) {
        // Sockets that were opened together should not all be replaced together.
        let max_age = max_age.map(|age| age - (age / 5).mul_f64(fastrand::f64()));
        let mut state = self.lock();
        state.idle_timeout = Some(state.idle_timeout.map_or(idle, |other| other.min(idle)));
        state.max_age = state.max_age.into_iter().chain(max_age).min();
    }

    /// Whether anything has limited its lifetime.
    pub fn has_lifetime(&self) -> bool {
        self.lock().idle_timeout.is_some()
    }

    /// When it is to be retired, and why, unless it is used again.
    pub(crate) fn expiry(&self, state: &mut State, now: Moment) -> Option<(Moment, CloseReason)> {
        let timeout = state.idle_timeout.map(|own| state.keep_alive.map_or(own, |it| it.min(own)));
        let mut idle_at = timeout.map(|timeout| self.last_used(state) + timeout);
        // A call has outlasted the timeout, so the time is looked at again when it ends.
        state.timer_rang = idle_at.take_if(|at| *at <= now && !state.is_unused(self)).is_some();
        let too_old = state.opened.zip(state.max_age).map(|((opened, _), age)| opened + age);
        let ends = [(idle_at, CloseReason::Idle), (too_old, CloseReason::MaxAge)];
        ends.into_iter().filter_map(|(at, reason)| Some((at?, reason))).min()
    }

    /// Whether both would lie in the same list of the same pool.
    pub fn shares_pool_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.group.last_replacement, &other.group.last_replacement)
    }

    /// What it is doing, and what it speaks.
    pub fn status(&self) -> (SocketStatus, Protocol) {
        let state = self.lock();
        (state.status, state.protocol)
    }

    /// When the dial completed.
    pub fn opened(&self) -> Option<Moment> {
        Some(self.lock().opened?.0)
    }

    /// Whether its task runs on another runtime than the caller's, which may have stopped.
    pub fn is_on_other_runtime(&self) -> bool {
        let current = Handle::try_current().ok().map(|runtime| runtime.id());
        self.lock().opened.is_some_and(|(_, runtime)| runtime != current)
    }

    /// Whether it is in use, and every call on it has had its response head.
    pub fn carries_only_answered_calls(&self) -> bool {
        let state = self.lock();
        state.status == SocketStatus::Active && state.unanswered == 0
    }

    /// Since when it has been unused, if it is.
    ///
    /// For HTTP/1.1 that is when the server last sent, which is when its own idle clock began.
    pub fn idle_since(&self) -> Option<Moment> {
        let state = self.lock();
        state.is_unused(self).then(|| self.last_used(&state))
    }

    fn last_used(&self, state: &State) -> Moment {
        match (state.protocol, self.last_read.load(Relaxed)) {
            (Protocol::Http1, read @ 1..) => self.created + Duration::from_nanos(read - 1),
            _ => state.idle_since,
        }
    }

    /// Whether it has been asked to close.
    #[inline]
    pub fn is_retiring(&self) -> bool {
        self.retiring.load(SeqCst)
    }

    /// Whether it is neither closing nor asked to.
    #[inline]
    pub fn takes_calls(&self) -> bool {
        !self.is_retiring() && !self.shut.load(SeqCst)
    }

    /// Takes it out of the pool, and closes it once no call is using it.
    pub fn retire(&self, reason: CloseReason) {
        self.retire_locked(&mut self.lock(), reason);
    }

    pub(crate) fn retire_locked(&self, state: &mut State, reason: CloseReason) {
        if state.tracked && state.status != SocketStatus::Upgraded {
            state.close_reason =
                state.close_reason.filter(|_| reason != CloseReason::Abandoned).or(Some(reason));
            self.retiring.store(true, SeqCst);
            state.leave_pool.iter().for_each(|leave| leave());
            self.task.wake();
        }
    }

    /// Retires it, and takes it out from under any cap.
    pub fn detach(self: &Arc<Self>) {
        let mut state = self.lock();
        if matches!(state.status, SocketStatus::Active | SocketStatus::Idle) {
            self.retire_locked(&mut state, CloseReason::Evicted);
            let protocol = state.protocol;
            self.move_to(state, (SocketStatus::Detached, protocol));
        }
    }

    /// Retires the idle sockets of its group that have heard nothing since `since`.
    pub(super) fn suspect_siblings(&self, since: Moment) {
        for sibling in self.group.sockets().iter().filter(|sibling| sibling.id != self.id) {
            if sibling.idle_since().is_some_and(|idle_since| idle_since <= since) {
                sibling.retire(CloseReason::Stale);
            }
        }
    }

    pub(crate) fn open(self: &Arc<Self>, protocol: Protocol, dial: Duration) {
        self.group.sockets.lock().insert(self.id, Arc::downgrade(self));
        let (mut state, now) = (self.lock(), Moment::now());
        state.opened = Some((now, Handle::try_current().ok().map(|runtime| runtime.id())));
        state.idle_since = now;
        let status = match (state.tracked, self.leases.load(Relaxed)) {
            (false, _) => SocketStatus::Untracked,
            (true, 0) => SocketStatus::Idle,
            (true, _) => SocketStatus::Active,
        };
        self.move_to(state, (status, protocol));
        self.emit(self.lock(), SocketEvent::Opened { dial });
    }

    /// The dial ended without a socket, or the socket was dropped.
    pub(crate) fn close(self: &Arc<Self>, unasked: CloseReason) {
        self.group.sockets.lock().remove(&self.id);
        self.shut.store(true, SeqCst);
        self.task.take();
        let mut state = self.lock();
        // These two hold the socket in turn.
        let (leave_pool, observers) =
            (state.leave_pool.take(), std::mem::take(&mut state.observers));
        let (from, reason) =
            ((state.status, state.protocol), state.close_reason.unwrap_or(unasked));
        let closed =
            state.opened.map(|(at, _)| SocketEvent::Closed { reason, lifetime: at.elapsed() });
        state.status = SocketStatus::Closed;
        drop((state, leave_pool));
        let moved = SocketEvent::Moved { from, to: (SocketStatus::Closed, from.1) };
        for event in closed.into_iter().chain([moved]) {
            observers.iter().for_each(|observer| observer.event(self, event));
        }
    }

    #[inline]
    pub(crate) fn note_read(&self) {
        // Strictly increasing, so that a read shows even while a test's clock stands still.
        let nanos = self.created.elapsed().as_nanos() as u64;
        self.last_read.store(nanos.max(self.last_read.load(Relaxed)) + 1, Relaxed);
    }
}

impl fmt::Debug for Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Socket").field("id", &self.id).finish_non_exhaustive()
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").finish_non_exhaustive()
    }
}
