//! What a socket's own task does for it: keeping its timer, and closing it when that is safe.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tower_outbound_core::kit::{Moment, Timer};

use crate::socket::{CloseReason, Protocol, Socket, SocketStatus};

/// How long a closing socket waits for a peer that neither takes nor sends a byte.
const PATIENCE: Duration = Duration::from_secs(30);

/// How long a failed write is kept from hyper, so that it can read an answer that came first.
const ANSWER_GRACE: Duration = Duration::from_secs(1);

const TLS_HANDSHAKE: u8 = 0x16;

/// Closes the socket's books when dropped.
#[derive(Debug)]
pub(crate) struct Monitor {
    pub(super) socket: Arc<Socket>,
    /// The URI asks for TLS.
    is_secure: bool,
    /// And the I/O object has none, so a layer further out must add it.
    pub(crate) needs_tls_above: bool,
    /// It is in hyper-util's pool, of which we know only what we see.
    pub(super) is_inferred: bool,
    has_written: bool,
    /// Safe code cannot see how much a read returned, so a close that follows one is the peer's.
    pub(super) peer_spoke_last: bool,
    blocked_since: Option<Moment>,
    write_error: Option<(io::Error, Moment)>,
    /// It was found unused, and h2 has been given a turn to write what it had queued.
    had_last_turn: bool,
    pub(super) closing: Option<Closing>,
    registered: Option<Waker>,
    timer: Timer,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Closing {
    Now,
    /// Shut the writing side, and wait for the peer to close. A frame that met a closed socket would
    /// be answered with a reset, which discards the bytes that the kernel has yet to deliver.
    Linger {
        is_shut_down: bool,
        until: Moment,
    },
}

impl Monitor {
    pub(crate) fn new(socket: Arc<Socket>, is_secure: bool, is_inferred: bool) -> Self {
        Self {
            socket,
            is_secure,
            needs_tls_above: false,
            is_inferred,
            has_written: false,
            peer_spoke_last: false,
            blocked_since: None,
            write_error: None,
            had_last_turn: false,
            closing: None,
            registered: None,
            timer: Timer::default(),
        }
    }

    /// Carries out a request to close. Only the connection's task gets here, and a call takes its
    /// lease before that task sees its request, so no request can be under way.
    #[inline]
    pub(super) fn is_closing(&mut self, cx: &Context<'_>) -> bool {
        if self.closing.is_none() && self.socket.is_retiring() {
            self.close_if_safe(cx);
        }
        self.closing.is_some()
    }

    fn close_if_safe(&mut self, cx: &Context<'_>) {
        self.socket.task.register(cx.waker());
        let (state, now) = (self.socket.lock(), Moment::now());
        let is_http2 = state.protocol == Protocol::Http2;
        if !state.is_unused(&self.socket) {
            self.had_last_turn = false;
        } else if is_http2 && !std::mem::replace(&mut self.had_last_turn, true) {
            cx.waker().wake_by_ref();
        } else if !(state.owes_bytes && self.blocked_since.is_some_and(|it| now < it + PATIENCE)) {
            self.socket.shut.store(true, SeqCst);
            let is_alive =
                !matches!(state.close_reason, Some(CloseReason::Silent | CloseReason::Stale));
            let lingers =
                is_http2 && state.has_uploaded && is_alive && self.blocked_since.is_none();
            let linger = Closing::Linger { is_shut_down: false, until: now + PATIENCE };
            self.closing = Some(if lingers { linger } else { Closing::Now });
        }
    }

    /// Arranges for the task to be woken by a request to close, and by its timer.
    #[inline]
    pub(super) fn park(&mut self, cx: &mut Context<'_>) {
        let is_known = self.registered.as_ref().is_some_and(|known| known.will_wake(cx.waker()));
        let is_stale = self.socket.timer_is_stale.load(SeqCst);
        if !is_known || is_stale || self.socket.is_retiring() || self.timer.is_elapsed() {
            self.socket.timer_is_stale.store(false, SeqCst);
            self.socket.task.register(cx.waker());
            self.registered = Some(cx.waker().clone());
            while self.next_look().is_some_and(|at| self.timer.poll_until(at, cx).is_ready()) {}
        }
    }

    /// Retires the socket if it is too old or has been idle too long, and says when to look again.
    fn next_look(&mut self) -> Option<Moment> {
        let (socket, now) = (&*self.socket, Moment::now());
        let mut state = socket.lock();
        let is_ours = !matches!(state.status, SocketStatus::Untracked | SocketStatus::Upgraded);
        let expiry = socket.expiry(&mut state, now).filter(|_| is_ours && !socket.is_retiring());
        if let Some((_, reason)) = expiry.filter(|(at, _)| *at <= now) {
            socket.retire_locked(&mut state, reason);
        }
        let patience = self.blocked_since.filter(|_| socket.is_retiring()).map(|it| it + PATIENCE);
        let grace = self.write_error.as_ref().map(|(_, at)| *at);
        let next = [expiry.map(|it| it.0), patience, grace]
            .into_iter()
            .flatten()
            .filter(|at| *at > now)
            .min();
        if next.is_none() {
            self.timer = Timer::default();
        }
        next
    }

    pub(super) fn poll_linger_end(&mut self, until: Moment, cx: &mut Context<'_>) -> Poll<()> {
        self.timer.poll_until(until, cx)
    }

    /// Runs a write that begins with `start`, or a flush if there is none.
    #[inline]
    pub(super) fn write<T>(
        &mut self,
        start: Option<&[u8]>,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let polled = match start {
            _ if self.write_error.is_some() => Poll::Pending,
            None => poll(cx),
            Some(start) => {
                self.look_at(start)?;
                if self.socket.is_counted_below.load(Relaxed) {
                    poll(cx)
                } else {
                    // TLS can send whole records, and then fail the same write.
                    count_write(&self.socket, self.is_secure, || poll(cx))
                }
            }
        };
        match polled {
            Poll::Ready(Err(error)) if !self.may_have_answer() => Poll::Ready(Err(error)),
            Poll::Ready(Err(error)) => {
                self.write_error = Some((error, Moment::now() + ANSWER_GRACE));
                self.socket.timer_is_stale.store(true, SeqCst);
                self.blocked(cx).map(Err)
            }
            Poll::Pending => self.blocked(cx).map(Err),
            Poll::Ready(Ok(done)) => {
                if self.blocked_since.take().is_some() {
                    self.socket.blocked.store(false, Relaxed);
                    if self.socket.is_retiring() {
                        cx.waker().wake_by_ref();
                    }
                }
                Poll::Ready(Ok(done))
            }
        }
    }

    /// An HTTP/1.1 server may answer and close without reading the whole request. hyper would
    /// report the broken write, and never read that answer.
    fn may_have_answer(&self) -> bool {
        let state = self.socket.lock();
        (state.protocol, state.status) == (Protocol::Http1, SocketStatus::Active)
            && !self.socket.shut.load(SeqCst)
            && !self.needs_tls_above
    }

    /// Fails a blocked write on a socket that is to close: its peer may never read again.
    fn blocked(&mut self, cx: &mut Context<'_>) -> Poll<io::Error> {
        self.blocked_since.get_or_insert_with(Moment::now);
        self.socket.blocked.store(true, Relaxed);
        self.park(cx);
        let is_over = |(_, at): &mut (_, Moment)| {
            self.socket.is_retiring() || (*at <= Moment::now() && !self.peer_spoke_last)
        };
        match self.write_error.take_if(is_over) {
            Some((error, _)) => Poll::Ready(error),
            None if self.is_closing(cx) => Poll::Ready(io::ErrorKind::BrokenPipe.into()),
            None => Poll::Pending,
        }
    }

    /// Learns from the first bytes of a write what hyper-util does not tell.
    #[inline]
    fn look_at(&mut self, start: &[u8]) -> io::Result<()> {
        if !self.has_written && self.is_inferred {
            if self.needs_tls_above && start.first() != Some(&TLS_HANDSHAKE) {
                return Err(io::Error::new(io::ErrorKind::InvalidData, crate::adapter::NoTls));
            }
            if start.starts_with(b"PRI * HTTP/2") {
                let state = self.socket.lock();
                let status = state.status;
                self.socket.move_to(state, (status, Protocol::Http2));
            }
        }
        self.has_written = true;
        // A request line with no lease comes from a caller that shares the pool but not our layers.
        if self.is_inferred && self.socket.leases.load(Relaxed) == 0 && is_request_line(start) {
            let mut state = self.socket.lock();
            state.foreign_use |=
                (state.status, state.protocol) == (SocketStatus::Idle, Protocol::Http1);
        }
        Ok(())
    }
}

/// Counts a write before it is made, so that a call which finds the count unchanged and shuts the
/// socket can be sure that nothing left.
#[inline]
pub(super) fn count_write<T>(
    socket: &Socket,
    failures_may_send: bool,
    write: impl FnOnce() -> Poll<io::Result<T>>,
) -> Poll<io::Result<T>> {
    socket.writes.fetch_add(1, SeqCst);
    let is_shut = socket.shut.load(SeqCst);
    let polled = if is_shut { Poll::Ready(Err(io::ErrorKind::BrokenPipe.into())) } else { write() };
    if is_shut || !(failures_may_send || matches!(polled, Poll::Ready(Ok(_)))) {
        socket.writes.fetch_sub(1, SeqCst);
    }
    polled
}

fn is_request_line(start: &[u8]) -> bool {
    let line = start.split(|byte| *byte == b'\r').next().unwrap_or_default();
    line.ends_with(b" HTTP/1.1") || line.ends_with(b" HTTP/1.0")
}

impl Drop for Monitor {
    fn drop(&mut self) {
        let by_peer = self.peer_spoke_last && !self.socket.left_unread.load(Relaxed);
        self.socket.close(if by_peer { CloseReason::Peer } else { CloseReason::Pool });
    }
}
