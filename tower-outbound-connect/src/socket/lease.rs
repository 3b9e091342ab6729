//! A call's use of a socket, and what the way in which it ended does to that socket.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use http::{StatusCode, Version, response};
use tower_outbound_core::kit::{Call, Ending, Guard, Health, Moment, Outcome, Received};
use tower_outbound_core::transport::ConnectionInfo;

use super::events::{CloseReason, Protocol, SocketEvent, SocketStatus};
use super::keep_alive;
use super::state::{Socket, State};

/// After this many answers in a row that say that its backend cannot serve, a socket is replaced.
const FAILURES: u32 = 2;

/// Marks a socket as in use until it is ended or dropped.
#[derive(Debug)]
pub struct Lease {
    socket: Arc<Socket>,
    reused: bool,
    /// The socket had been used, and no call was using it.
    was_idle: bool,
    last_read: u64,
    writes: u64,
    is_answered: AtomicBool,
    is_ended: AtomicBool,
}

impl Lease {
    /// Keeps a socket that has just been dialled from being closed before its first call.
    pub fn reserve(socket: &Arc<Socket>) -> Self {
        Self::take(socket, None, false).expect("a reservation is never refused")
    }

    /// Takes the socket for `call`, unless it is closing.
    #[inline]
    pub fn try_new(socket: &Arc<Socket>, call: &Call) -> Option<Self> {
        Self::take(socket, Some(call), true)
    }

    /// Notes that a pool has given the socket to `call`, whatever state it is in.
    pub fn new(socket: &Arc<Socket>, call: &Call) -> Self {
        Self::take(socket, Some(call), false).expect("only `try_new` refuses")
    }

    #[inline]
    fn take(socket: &Arc<Socket>, call: Option<&Call>, may_refuse: bool) -> Option<Self> {
        let mut state = socket.lock();
        if may_refuse && !socket.takes_calls() {
            return None;
        }
        let (others, reused) = (socket.leases.load(Relaxed), state.uses > 0);
        socket.leases.store(others + 1, Relaxed);
        state.uses += u64::from(call.is_some());
        state.unanswered += 1;
        state.owes_bytes &= socket.blocked.load(Relaxed);
        (state.tracked, state.foreign_use) = (true, false);
        let lease = Self {
            socket: socket.clone(),
            reused,
            was_idle: reused && (others == 0 || state.protocol == Protocol::Http1),
            last_read: socket.last_read.load(Relaxed),
            writes: socket.writes.load(SeqCst),
            is_answered: AtomicBool::new(false),
            is_ended: AtomicBool::new(false),
        };
        if let (SocketStatus::Idle | SocketStatus::Untracked, protocol) =
            (state.status, state.protocol)
        {
            let (from, to) = ((state.status, protocol), (SocketStatus::Active, protocol));
            state.status = to.0;
            let observers = state.observers.clone();
            drop(state);
            for observer in observers.iter() {
                observer.event(socket, SocketEvent::Moved { from, to });
                call.into_iter().for_each(|call| observer.taken(socket, call));
            }
        }
        Some(lease)
    }

    /// The socket.
    #[inline]
    pub fn socket(&self) -> &Arc<Socket> {
        &self.socket
    }

    /// What reports say of the socket.
    #[inline]
    pub fn info(&self) -> ConnectionInfo {
        let (peer, id) = (self.socket.peer.get().copied(), Some(self.socket.id));
        ConnectionInfo { peer, id, reused: Some(self.reused), dial: None }
    }

    /// Whether the socket lay idle until this lease, so that the peer may have closed it unseen.
    pub fn was_idle(&self) -> bool {
        self.was_idle
    }

    /// Whether the socket is known to speak HTTP/1.1.
    pub(crate) fn is_http1(&self) -> bool {
        let state = self.socket.lock();
        state.is_answered && state.protocol == Protocol::Http1
    }

    /// Of a send that has failed with the socket: whether no byte has left since the lease began. It
    /// then makes sure that none will. Unless it `is_lost`, an HTTP/2 connection may still serve others.
    pub fn carried_nothing(&self, is_lost: bool) -> bool {
        let is_unchanged = || self.socket.writes.load(SeqCst) == self.writes;
        if is_unchanged() && (is_lost || self.socket.status().1 == Protocol::Http1) {
            self.socket.shut.store(true, SeqCst);
        }
        self.socket.shut.load(SeqCst) && is_unchanged()
    }

    /// The socket had died while idle. A pool hands out its freshest socket, so the others have too.
    pub fn proved_stale(&self) {
        self.socket.suspect_siblings(Moment::now());
    }

    /// Shows the response head to the socket.
    #[inline]
    pub fn answered(&self, head: &response::Parts) {
        let (socket, keep_alive) = (&self.socket, keep_alive::safe_idle_time(&head.headers));
        let mut state = socket.lock();
        state.is_answered = true;
        state.unanswered -= u32::from(!self.is_answered.swap(true, Relaxed));
        if keep_alive.is_some()
            && std::mem::replace(&mut state.keep_alive, keep_alive) != keep_alive
        {
            socket.timer_is_stale.store(true, SeqCst);
            socket.task.wake();
        }
        let protocol =
            if head.version == Version::HTTP_2 { Protocol::Http2 } else { Protocol::Http1 };
        let is_upgrade = (head.status == StatusCode::SWITCHING_PROTOCOLS
            || head.status.is_success())
            && head.extensions.get::<hyper::upgrade::OnUpgrade>().is_some();
        let status = match state.status {
            SocketStatus::Active if is_upgrade => SocketStatus::Upgraded,
            status => status,
        };
        socket.move_to(state, (status, protocol));
    }

    /// Ends the lease. Without an outcome, the socket is left as it is.
    pub fn end(&self, outcome: Option<&Outcome>) {
        if self.is_ended.swap(true, Relaxed) {
            return;
        }
        let (socket, now) = (&self.socket, outcome.map_or_else(Moment::now, |it| it.now));
        let mut state = socket.lock();
        let others = socket.leases.load(Relaxed) - 1;
        socket.leases.store(others, Relaxed);
        state.unanswered -= u32::from(!self.is_answered.swap(true, Relaxed));
        let is_silent = outcome.is_some_and(|it| self.judge(&mut state, it, others));
        let mut status = state.status;
        if others == 0 {
            state.idle_since = now;
            status = if status == SocketStatus::Active { SocketStatus::Idle } else { status };
            if std::mem::take(&mut state.timer_rang) || socket.is_retiring() {
                socket.timer_is_stale.store(true, SeqCst);
                socket.task.wake();
            }
        }
        let protocol = state.protocol;
        socket.move_to(state, (status, protocol));
        if let Some(sent_at) =
            outcome.and_then(|it| it.sent_at).filter(|_| is_silent && self.was_idle)
        {
            socket.suspect_siblings(sent_at);
        }
    }

    /// Retires the socket if the outcome calls for it. Says whether nothing at all arrived in time.
    #[inline]
    fn judge(&self, state: &mut State, outcome: &Outcome, others: u32) -> bool {
        let (socket, is_unanswered) = (&*self.socket, outcome.received == Received::Nothing);
        let is_silent = outcome.ending.is_timeout()
            && is_unanswered
            && socket.last_read.load(Relaxed) == self.last_read;
        let is_cut = outcome.ending.is_timeout()
            || outcome.upload_cut
            || (outcome.ending == Ending::Cancelled && is_unanswered);
        let is_success = outcome.status.is_some_and(|status| status.is_success());
        if is_success && outcome.had_upload && !is_cut {
            (state.owes_bytes, state.has_uploaded) = (true, true);
        }
        let is_misdirected = outcome.status == Some(StatusCode::MISDIRECTED_REQUEST);
        if outcome.ending == Ending::Answered {
            let is_failure = outcome.health() == Health::Unavailable;
            state.failures = if is_failure { state.failures + 1 } else { 0 };
        }
        let reason = match state.protocol {
            // With another lease, hyper has finished this exchange and reused the socket.
            Protocol::Http1 if others == 0 && is_cut => Some(CloseReason::Abandoned),
            // A server that has declined a request may never read the rest of it.
            Protocol::Http1 if others == 0 && !is_success && socket.blocked.load(Relaxed) => {
                Some(CloseReason::Abandoned)
            }
            Protocol::Http2 if is_silent => Some(CloseReason::Silent),
            // Once it has the response head, hyper neither resets nor drops a stalled upload.
            Protocol::Http2 if outcome.upload_stuck && !is_unanswered => {
                Some(CloseReason::Abandoned)
            }
            _ if (is_misdirected || state.failures >= FAILURES) && !socket.is_retiring() => {
                socket.group.may_replace(outcome.now).then_some(CloseReason::Failing)
            }
            _ => None,
        };
        reason.into_iter().for_each(|reason| socket.retire_locked(state, reason));
        if state.protocol == Protocol::Http1 && outcome.received == Received::Part {
            socket.left_unread.store(outcome.ending == Ending::Answered, Relaxed);
        }
        is_silent
    }
}

impl Guard for Lease {
    fn release(&self, _: &Call, outcome: &Outcome) {
        self.end(Some(outcome));
    }
}

impl Drop for Lease {
    #[inline]
    fn drop(&mut self) {
        if !*self.is_ended.get_mut() {
            self.end(None);
        }
    }
}
