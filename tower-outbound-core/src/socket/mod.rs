//! The state of one socket: whether it is in use, and the means to close it.

mod connector;
mod dial;
mod hooks;
mod io;
mod lease;
mod stages;

use std::fmt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use atomic_waker::AtomicWaker;
use http::{Response, StatusCode, Uri, Version};
use slab::Slab;

pub use connector::{Connector, ConnectorLayer, DialError};
pub use dial::Dial;
pub use hooks::{
    Admission, CloseReason, DialHook, Protocol, SocketEvent, SocketKeeper, SocketObserver,
    SocketStatus,
};
pub use io::SocketIo;
pub(crate) use lease::{Lease, Parting};
pub use stages::{TimedResolver, TimedTcp};

use crate::call::Call;
use crate::sync::Mutex;
use crate::time::{Moment, nanos};
use crate::transport::{Checkout, Witness};

/// How long a peer may leave the last bytes of an upload unread before its socket counts as idle.
const WRITE_PATIENCE: Duration = Duration::from_secs(10);

/// One socket, from the wish to dial it until it is closed.
///
/// Asking it to close never harms a call: the connection's own task makes the final decision, and
/// only while no call holds a lease.
pub struct Socket {
    /// The connector and the authority as written, which together name hyper-util's pool.
    pool: (u64, Uri),
    created: Moment,
    state: Mutex<State>,
    keepers: RwLock<Vec<Arc<dyn SocketKeeper>>>,
    /// Changed only under `state`, but read on every write to the socket.
    leases: AtomicU32,
    retiring: AtomicBool,
    has_checkout: AtomicBool,
    written: AtomicBool,
    /// A response was dropped part-way, and hyper has yet to drain it or close the socket.
    left_unread: AtomicBool,
    /// Nanoseconds from `created` to the latest read.
    last_read: AtomicU64,
    task: AtomicWaker,
}

struct State {
    status: SocketStatus,
    protocol: Protocol,
    answered: bool,
    /// A request layer dialled or has used it, so idle can be told from in use.
    tracked: bool,
    /// It was written to with no lease, by a request that none of our layers saw.
    foreign_use: bool,
    /// We have closed it, and it accepts no more writes.
    shut: bool,
    opened: Option<Moment>,
    idle_since: Moment,
    close_reason: Option<CloseReason>,
    checkout: Option<Checkout>,
    /// The calls that hold a lease.
    users: Slab<Call>,
    /// Since when a write has been waiting for the peer to read.
    blocked_since: Option<Moment>,
    observers: Vec<Arc<dyn SocketObserver>>,
}

impl State {
    fn emit(&self, event: SocketEvent) {
        self.observers.iter().for_each(|observer| observer.event(event));
    }

    #[inline]
    fn move_to(&mut self, status: SocketStatus, protocol: Protocol) {
        let from = (self.status, self.protocol);
        if from != (status, protocol) {
            (self.status, self.protocol) = (status, protocol);
            self.emit(SocketEvent::Moved { from, to: (status, protocol) });
        }
    }

    #[inline]
    fn set_status(&mut self, status: SocketStatus) {
        self.move_to(status, self.protocol);
    }

    fn is_closable(&self) -> bool {
        // hyper may still be writing the tail of an upload that was answered early.
        let writing = self.blocked_since.is_some_and(|since| since.elapsed() < WRITE_PATIENCE)
            && !matches!(self.close_reason, Some(CloseReason::Abandoned | CloseReason::Silent));
        self.status == SocketStatus::Idle && !self.foreign_use && !writing
    }
}

impl Socket {
    fn new(connector: u64, uri: Uri, tracked: bool) -> Arc<Self> {
        let created = Moment::now();
        Arc::new(Self {
            pool: (connector, uri),
            created,
            state: Mutex::new(State {
                status: SocketStatus::Queued,
                protocol: Protocol::Http1,
                answered: false,
                tracked,
                foreign_use: false,
                shut: false,
                opened: None,
                idle_since: created,
                close_reason: None,
                checkout: None,
                users: Slab::new(),
                blocked_since: None,
                observers: Vec::new(),
            }),
            keepers: RwLock::default(),
            leases: AtomicU32::new(0),
            retiring: AtomicBool::new(false),
            has_checkout: AtomicBool::new(false),
            written: AtomicBool::new(false),
            left_unread: AtomicBool::new(false),
            last_read: AtomicU64::new(0),
            task: AtomicWaker::new(),
        })
    }

    /// Reports this socket's events to `observer`.
    pub fn observe(&self, observer: Arc<dyn SocketObserver>) {
        let mut state = self.state.lock();
        let protocol = state.protocol;
        let (from, to) = ((SocketStatus::Queued, protocol), (state.status, protocol));
        observer.event(SocketEvent::Moved { from, to });
        state.observers.push(observer);
    }

    /// Puts this socket in the care of `keeper`.
    pub fn keep(&self, keeper: Arc<dyn SocketKeeper>) {
        self.keepers.write().unwrap_or_else(PoisonError::into_inner).push(keeper);
    }

    #[inline]
    fn tell_keepers(&self, tell: impl Fn(&Arc<dyn SocketKeeper>)) {
        self.keepers.read().unwrap_or_else(PoisonError::into_inner).iter().for_each(tell);
    }

    /// Whether both would lie in the same list of the same pool.
    pub fn shares_pool_with(&self, other: &Self) -> bool {
        self.pool == other.pool
    }

    /// What it is doing, and what it speaks.
    pub fn status(&self) -> (SocketStatus, Protocol) {
        let state = self.state.lock();
        (state.status, state.protocol)
    }

    /// When the dial completed.
    pub fn opened(&self) -> Option<Moment> {
        self.state.lock().opened
    }

    /// Since when it has been unused, if it is and could be closed now.
    ///
    /// For HTTP/1.1 that is when the server last sent, which is when its own idle clock began.
    pub fn idle_since(&self) -> Option<Moment> {
        let state = self.state.lock();
        let last_read = self.last_read.load(Relaxed);
        state.is_closable().then(|| match state.protocol {
            Protocol::Http1 if last_read > 0 => self.created + Duration::from_nanos(last_read - 1),
            _ => state.idle_since,
        })
    }

    /// The calls that are using it.
    pub fn users(&self) -> Vec<Call> {
        self.state.lock().users.iter().map(|(_, call)| call.clone()).collect()
    }

    /// Whether it has been asked to close.
    #[inline]
    pub fn is_retiring(&self) -> bool {
        self.retiring.load(Acquire)
    }

    /// Takes it out of the pool, and closes it once no call is using it.
    pub fn retire(&self, reason: CloseReason) {
        self.retire_locked(&mut self.state.lock(), reason);
    }

    fn retire_locked(&self, state: &mut State, reason: CloseReason) {
        if state.tracked && state.status != SocketStatus::Upgraded {
            state.close_reason =
                state.close_reason.filter(|_| reason != CloseReason::Abandoned).or(Some(reason));
            self.retiring.store(true, Release);
            state.checkout.iter().for_each(Checkout::poison);
            self.task.wake();
        }
    }

    pub(crate) fn needs_checkout(&self) -> bool {
        !self.has_checkout.load(Relaxed)
    }

    pub(crate) fn offer_checkout(&self, checkout: Checkout) {
        let mut state = self.state.lock();
        if state.checkout.is_none()
            && state.status != SocketStatus::Closed
            && checkout.has_happened()
        {
            if self.is_retiring() {
                checkout.poison();
            }
            state.checkout = Some(checkout);
            self.has_checkout.store(true, Relaxed);
        }
    }

    /// What this socket tells about a request that failed on it. One that we shut had no lease at
    /// the time, so the call came later.
    pub(crate) fn witness(&self) -> Witness {
        let state = self.state.lock();
        if state.shut || !self.written.load(Relaxed) {
            Witness::CarriedNothing
        } else if state.answered && state.protocol == Protocol::Http1 {
            Witness::Http1
        } else {
            Witness::Nothing
        }
    }

    pub(crate) fn proved_stale(&self) {
        self.tell_keepers(|keeper| keeper.proved_stale(self));
    }

    pub(crate) fn answered<B>(&self, response: &Response<B>) {
        let status = response.status();
        let mut state = self.state.lock();
        state.answered = true;
        let upgraded = (status == StatusCode::SWITCHING_PROTOCOLS || status.is_success())
            && response.extensions().get::<hyper::upgrade::OnUpgrade>().is_some();
        let protocol =
            if response.version() == Version::HTTP_2 { Protocol::Http2 } else { Protocol::Http1 };
        let upgraded = upgraded && state.status == SocketStatus::Active;
        let status = if upgraded { SocketStatus::Upgraded } else { state.status };
        state.move_to(status, protocol);
        drop(state);
        if upgraded {
            self.tell_keepers(|keeper| keeper.gone());
            self.forget_keepers();
        } else {
            self.tell_keepers(|keeper| keeper.answered(response.headers()));
        }
    }

    /// Keepers hold this socket in turn, so they must be let go of.
    fn forget_keepers(&self) {
        let keepers =
            std::mem::take(&mut *self.keepers.write().unwrap_or_else(PoisonError::into_inner));
        drop(keepers);
    }

    fn open(&self, http2: bool, dial: Duration, dns: Option<Duration>) {
        let now = Moment::now();
        let mut state = self.state.lock();
        (state.opened, state.idle_since) = (Some(now), now);
        let status = match (state.tracked, self.leases.load(Relaxed)) {
            (false, _) => SocketStatus::Untracked,
            (true, 0) => SocketStatus::Idle,
            (true, _) => SocketStatus::Active,
        };
        let protocol = if http2 { Protocol::Http2 } else { Protocol::Http1 };
        state.move_to(status, protocol);
        state.emit(SocketEvent::Opened { dial, dns });
        drop(state);
        self.tell_keepers(|keeper| keeper.opened(now));
    }

    /// The dial ended without a socket, or the socket was dropped.
    fn close(&self, unasked: CloseReason) {
        let keepers = self.keepers.read().unwrap_or_else(PoisonError::into_inner).clone();
        let mut state = self.state.lock();
        state.set_status(SocketStatus::Closed);
        let leased = self.leases.load(Relaxed) > 0;
        if let Some(opened) = state.opened {
            let reason = state.close_reason.unwrap_or(unasked);
            state.emit(SocketEvent::Closed { reason, lifetime: opened.elapsed() });
        }
        // The checkout holds the probe, which holds this socket.
        let references = (state.checkout.take(), std::mem::take(&mut state.observers));
        drop(state);
        drop(references);
        self.task.take();
        keepers.iter().for_each(|keeper| keeper.gone());
        // A call that still has a lease may yet report that the socket was stale.
        if !leased {
            self.forget_keepers();
        }
    }

    #[inline]
    fn note_read(&self) {
        // Strictly increasing, so that a read shows even while a test's clock stands still.
        let at = (nanos(self.created.elapsed()) + 1).max(self.last_read.load(Relaxed) + 1);
        self.last_read.store(at, Relaxed);
    }
}

impl fmt::Debug for Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Socket").finish_non_exhaustive()
    }
}
