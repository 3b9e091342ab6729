//! Phases and delivery: how far the exchange has come.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

use super::{Call, CallEvent, Stage, State};
use crate::socket::{Lease, Socket};
use crate::time::Moment;
use crate::transport::Evidence;
use crate::{Delivery, Error, ErrorKind, Phase};

impl Call {
    /// Charges the running phase up to `now`, and begins `phase`.
    #[inline]
    pub(super) fn enter(&self, state: &mut State, phase: Phase, now: Option<Moment>) {
        self.stop_clock(state, now);
        state.report.phase = phase;
        state.since = now;
        if phase == Phase::Queue {
            state.queued = true;
            self.emit_locked(state, CallEvent::Queued);
        }
    }

    #[inline]
    pub(super) fn stop_clock(&self, state: &mut State, now: Option<Moment>) {
        if let Some(since) = state.since.take() {
            let nanos = now.unwrap_or_else(Moment::now).nanos_since(since);
            state.report.charge(state.report.phase, nanos);
        }
        if std::mem::take(&mut state.queued) {
            self.emit_locked(state, CallEvent::Dequeued);
        }
    }

    /// Like `enter`, but time that had no better name than `Send` becomes time in `phase`.
    #[inline]
    fn clarify(&self, state: &mut State, phase: Phase) {
        if state.response != Stage::Awaited || state.report.phase == phase {
            return;
        }
        let vague = state.report.phase == Phase::Send;
        let since = if vague { state.since.take() } else { self.now() };
        // A wait is always timed, since its error gives its length.
        let always = matches!(phase, Phase::Queue | Phase::Ready);
        self.enter(state, phase, since.or_else(|| always.then(Moment::now)));
    }

    /// Times the rest of the call, if no layer above asked for that.
    pub fn start_clock(&self) {
        if !self.0.timed.swap(true, Relaxed) {
            let now = Some(Moment::now());
            let mut state = self.0.state.lock();
            (state.since, state.sent_at) = (now, now);
        }
    }

    /// Notes that one of our layers keeps the request for a while, so it is certainly unsent.
    pub(crate) fn wait(&self, phase: Phase) {
        self.hold_back(&mut self.0.state.lock(), phase);
    }

    pub(super) fn hold_back(&self, state: &mut State, phase: Phase) {
        state.report.delivery = Delivery::NeverSent;
        self.clarify(state, phase);
    }

    /// Lets a request that waited go on, unless its time is up.
    pub fn resume(&self) -> Result<(), Error> {
        let now = self.now();
        let mut state = self.0.state.lock();
        let due = state.budget.map(|budget| budget.head_by);
        if let Some(due) = due.filter(|due| Some(due.at) <= now) {
            drop(state);
            return Err(self.error(ErrorKind::DeadlineExceeded).with_timeout(due.length()));
        }
        if state.response == Stage::Closed {
            drop(state);
            return Err(self.ended_error());
        }
        self.enter(&mut state, Phase::Send, now);
        state.sent_at = now;
        state.report.delivery = Delivery::PossiblyProcessed;
        Ok(())
    }

    /// Notes a step on the way to a connection.
    pub(crate) fn connecting(&self, phase: Phase) {
        let mut state = self.0.state.lock();
        state.report.reused = None;
        self.clarify(&mut state, phase);
        if state.report.phase == Phase::Queue {
            return;
        }
        // The transport is dialling, so a socket that it took earlier has failed it.
        let lease = state.lease.take();
        state.changed_socket |= lease.is_some();
        drop(state);
        drop(lease);
    }

    /// Notes that the pool had no connection at hand.
    pub(crate) fn awaits_connection(&self) {
        let mut state = self.0.state.lock();
        if state.report.phase == Phase::Send {
            self.clarify(&mut state, Phase::Connect);
        }
    }

    /// Notes that this call's own dial failed or was dropped.
    pub fn dial_unfinished(&self) {
        self.0.state.lock().dial_unfinished = true;
    }

    /// Reserves the socket that this call has just dialled, so that it is not evicted.
    pub(crate) fn dialled(&self, socket: &Arc<Socket>, time: Duration) {
        let lease = Lease::new(socket, self);
        let mut state = self.0.state.lock();
        if state.response == Stage::Awaited {
            state.report.dial = Some(time);
            state.lease = Some(lease);
        }
    }

    #[inline]
    pub(crate) fn is_checked_out(&self) -> bool {
        self.0.checked_out.load(Relaxed)
    }

    /// Notes that the transport took a connection that no connector layer of ours watches.
    pub(crate) fn checked_out_unknown(&self, at_once: bool) {
        self.0.checked_out.store(true, Relaxed);
        let mut state = self.0.state.lock();
        state.report.reused = at_once.then_some(true);
        self.clarify(&mut state, Phase::Head);
    }

    /// Notes that the transport took `socket` for this call. May be repeated.
    pub(crate) fn checked_out(&self, socket: &Arc<Socket>) {
        self.0.checked_out.store(true, Relaxed);
        self.0.on_new_socket.store(socket.needs_checkout(), Relaxed);
        let mut state = self.0.state.lock();
        if state.child.is_some() || state.response != Stage::Awaited {
            return;
        }
        if state.lease.as_ref().is_some_and(|lease| lease.is_for(socket)) {
            state.report.reused.get_or_insert(false);
            return self.clarify(&mut state, Phase::Head);
        }
        self.clarify(&mut state, Phase::Head);
        state.report.reused = Some(true);
        state.report.dial = None;
        state.report.disown_dial();
        drop(state);

        let mut lease = Some(Lease::new(socket, self));
        let mut state = self.0.state.lock();
        if state.response == Stage::Awaited {
            std::mem::swap(&mut state.lease, &mut lease);
            state.changed_socket |= lease.is_some();
        }
        drop(state);
    }

    /// The socket that carries the exchange.
    pub(crate) fn socket(&self) -> Option<Arc<Socket>> {
        Some(self.0.state.lock().lease.as_ref()?.socket().clone())
    }

    /// That socket, if no call has yet given it the means to leave the pool.
    #[inline]
    pub(crate) fn new_socket(&self) -> Option<Arc<Socket>> {
        self.0.on_new_socket.load(Relaxed).then(|| self.socket()).flatten()
    }

    pub(crate) fn changed_socket(&self) -> bool {
        self.0.state.lock().changed_socket
    }

    /// Settles the delivery of a send that ended without a response, by what `judge` makes of the
    /// evidence. Does nothing, and returns `false`, if a child record knows better.
    pub(crate) fn settle_delivery(&self, judge: impl FnOnce(Evidence) -> Delivery) -> bool {
        let mut state = self.0.state.lock();
        if state.child.is_some() {
            return false;
        }
        let evidence = Evidence {
            checked_out: self.is_checked_out(),
            reused: state.report.reused == Some(true),
            dial_unfinished: state.dial_unfinished,
            has_upload: state.has_upload,
            upload_polled: self.0.upload_polled.load(Relaxed),
        };
        if state.report.delivery != Delivery::Answered {
            state.report.delivery = judge(evidence);
        }
        true
    }

    /// Notes that the request body is being read, and says whether it may be.
    #[inline]
    pub(crate) fn may_upload(&self) -> bool {
        self.0.upload_polled.store(true, Relaxed);
        !self.0.upload_cut.load(Relaxed)
    }

    /// Wakes `waker` if the upload is abandoned.
    pub(crate) fn park_upload(&self, waker: &Waker) {
        let mut state = self.0.state.lock();
        if self.0.upload_cut.load(Relaxed) {
            waker.wake_by_ref();
        } else {
            state.rare().upload_waker = Some(waker.clone());
        }
    }

    /// Keeps the request body's error, which HTTP/2 reports only as a reset.
    pub(crate) fn upload_failed(&self, error: &Error) {
        self.0.state.lock().rare().upload_error = Some(error.clone());
    }

    pub(crate) fn upload_error(&self) -> Option<Error> {
        self.0.state.lock().rare.as_mut()?.upload_error.take()
    }
}
