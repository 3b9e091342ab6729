//! The life of one socket: its idle timeout, its maximum age, and its place in the ledger.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use http::HeaderMap;
use tower_outbound_core::internal::{
    Alarm, AlarmGuard, Call, Moment, Mutex, Socket, SocketKeeper, set_alarm,
};
use tower_outbound_core::{CloseReason, Protocol};

use super::{Ledger, keep_alive};
use crate::queue::Queue;

pub(super) struct Keeper {
    this: Weak<Self>,
    pub(super) socket: Arc<Socket>,
    pub(super) ledger: Arc<Ledger>,
    state: Mutex<State>,
}

struct State {
    /// The queue whose limit the socket counts against.
    queue: Arc<Queue>,
    idle_timeout: Duration,
    too_old_at: Option<Moment>,
    alarm: Option<AlarmGuard>,
    /// The alarm may have found the socket in use, so it is set anew when a call ends.
    rang: bool,
    gone: bool,
}

impl Keeper {
    pub(super) fn attach(
        socket: &Arc<Socket>,
        ledger: &Arc<Ledger>,
        queue: Arc<Queue>,
    ) -> Arc<Self> {
        let idle_timeout = queue.config.idle_timeout;
        let state =
            State { queue, idle_timeout, too_old_at: None, alarm: None, rang: false, gone: false };
        let keeper = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            socket: socket.clone(),
            ledger: ledger.clone(),
            state: Mutex::new(state),
        });
        socket.keep(keeper.clone());
        keeper
    }

    pub(super) fn queue(&self) -> Arc<Queue> {
        self.state.lock().queue.clone()
    }

    pub(super) fn charge_to(&self, queue: Arc<Queue>) {
        self.state.lock().queue = queue;
    }

    /// Retires the socket if it is too old or has been idle too long, else sets the next alarm.
    fn check(&self, now: Moment) {
        let idle_since = self.socket.idle_since();
        let mut state = self.state.lock();
        let idle_at = idle_since.unwrap_or(now) + state.idle_timeout;
        let too_old = state.too_old_at.map(|at| (at, CloseReason::MaxAge));
        let (at, reason) = too_old.into_iter().fold((idle_at, CloseReason::Idle), Ord::min);
        state.rang = false;
        let previous = state.alarm.take();
        if at > now && !state.gone {
            state.alarm = self.this.upgrade().and_then(|this| set_alarm(at, this));
        }
        drop(state);
        drop(previous);
        if at <= now {
            self.socket.retire(reason);
        }
    }
}

impl Alarm for Keeper {
    fn ring(self: Arc<Self>, now: Moment) {
        self.check(now);
        self.state.lock().rang = true;
    }
}

impl SocketKeeper for Keeper {
    fn opened(&self, now: Moment) {
        let http2 = self.socket.status().1 == Protocol::Http2;
        let mut state = self.state.lock();
        state.queue.speaks_http2.store(http2, Relaxed);
        // Sockets that were opened together should not all be replaced together.
        let jittered = |age: Duration| age - (age / 5).mul_f64(fastrand::f64());
        state.too_old_at = state.queue.config.max_age.map(|age| now + jittered(age));
        drop(state);
        self.check(now);
    }

    fn taken(&self, call: &Call) {
        self.ledger.taken(self, call);
    }

    fn answered(&self, headers: &HeaderMap) {
        let Some(safe) = keep_alive::safe_idle_time(headers) else { return };
        let mut state = self.state.lock();
        let timeout = safe.min(state.queue.config.idle_timeout);
        if std::mem::replace(&mut state.idle_timeout, timeout) > timeout {
            drop(state);
            self.check(Moment::now());
        }
    }

    fn released(&self, now: Moment) {
        let state = self.state.lock();
        let rang = state.rang;
        let over_limit =
            (state.queue.sockets.load(Relaxed) > state.queue.limit()).then(|| state.queue.clone());
        drop(state);
        if rang {
            self.check(now);
        }
        if let Some(queue) = over_limit {
            self.ledger.trim(&queue, Some(&self.socket));
        }
        self.ledger.released(self);
    }

    fn proved_stale(&self, socket: &Socket) {
        self.ledger.retire_idle_siblings(&self.queue(), socket);
    }

    fn gone(&self) {
        let mut state = self.state.lock();
        state.gone = true;
        let alarm = state.alarm.take();
        drop(state);
        drop(alarm);
        self.ledger.remove(self);
    }
}
