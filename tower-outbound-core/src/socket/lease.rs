//! A call's use of a socket.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{CloseReason, Protocol, Socket, SocketStatus};
use crate::call::Call;
use crate::time::Moment;

/// The state in which a call leaves its socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Parting {
    Clean,
    /// The response was no success, so the server may not read the rest of the request.
    Declined,
    /// The response was dropped part-way.
    Unread,
    /// The exchange was cut short.
    Abandoned,
    /// It ran out of time before any response.
    Unanswered,
}

/// Marks a socket as in use until dropped.
pub(crate) struct Lease {
    socket: Arc<Socket>,
    key: usize,
    last_read: u64,
    ended: bool,
}

impl Lease {
    pub(crate) fn new(socket: &Arc<Socket>, call: &Call) -> Self {
        let mut state = socket.state.lock();
        let (others, key) = (socket.leases.load(Relaxed), state.users.insert(call.clone()));
        socket.leases.store(others + 1, Relaxed);
        (state.tracked, state.foreign_use) = (true, false);
        if matches!(state.status, SocketStatus::Idle | SocketStatus::Untracked) {
            state.set_status(SocketStatus::Active);
        }
        let exclusive = (others == 0 || state.protocol == Protocol::Http1)
            && state.status != SocketStatus::Closed;
        drop(state);
        if exclusive {
            socket.tell_keepers(|keeper| keeper.taken(call));
        }
        let last_read = socket.last_read.load(Relaxed);
        Self { socket: socket.clone(), key, last_read, ended: false }
    }

    pub(crate) fn socket(&self) -> &Arc<Socket> {
        &self.socket
    }

    pub(crate) fn is_for(&self, socket: &Arc<Socket>) -> bool {
        Arc::ptr_eq(&self.socket, socket)
    }

    pub(crate) fn end(mut self, parting: Parting, now: Option<Moment>) {
        self.release(parting, now);
    }

    fn release(&mut self, parting: Parting, now: Option<Moment>) {
        self.ended = true;
        let (socket, now) = (&*self.socket, now.unwrap_or_else(Moment::now));
        let mut state = socket.state.lock();
        let (others, user) = (socket.leases.load(Relaxed) - 1, state.users.remove(self.key));
        socket.leases.store(others, Relaxed);
        match (state.protocol, parting) {
            // With another lease, hyper has finished this exchange and reused the socket.
            (Protocol::Http1, Parting::Abandoned | Parting::Unanswered) if others == 0 => {
                socket.retire_locked(&mut state, CloseReason::Abandoned);
            }
            (Protocol::Http2, Parting::Unanswered)
                if socket.last_read.load(Relaxed) == self.last_read =>
            {
                socket.retire_locked(&mut state, CloseReason::Silent);
            }
            (Protocol::Http1, Parting::Declined)
                if others == 0 && state.blocked_since.is_some() =>
            {
                socket.retire_locked(&mut state, CloseReason::Abandoned);
            }
            (Protocol::Http1, Parting::Unread) => socket.left_unread.store(true, Relaxed),
            _ => {}
        }
        if others == 0 && state.status == SocketStatus::Active {
            state.idle_since = now;
            state.set_status(SocketStatus::Idle);
            if socket.is_retiring() {
                socket.task.wake();
            }
        }
        let closed = state.status == SocketStatus::Closed;
        drop((state, user));
        if !closed {
            socket.tell_keepers(|keeper| keeper.released(now));
        } else if others == 0 {
            socket.forget_keepers();
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.ended {
            self.release(Parting::Clean, None);
        }
    }
}
