//! Ending a call whose time is up, whether or not anybody polls it.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use super::{Call, Ending, Expiry, Rules, State};
use crate::alarm::{Alarm, set_alarm};
use crate::time::Moment;
use crate::{ErrorKind, Phase};

impl Call {
    #[inline]
    pub(super) fn expire_by(&self, state: &mut State, expiry: Expiry, kind: ErrorKind) {
        if state.expiry.is_none_or(|(current, _)| expiry.at < current.at) {
            state.expiry = Some((expiry, kind));
            self.arm(state);
        }
    }

    fn arm(&self, state: &mut State) {
        let at = state.expiry.filter(|_| state.ending.is_none()).map(|(expiry, _)| expiry.at);
        let alarm = at.and_then(|at| set_alarm(at, Arc::new(self.clone())));
        self.set_alarm_lost(at.is_some() && alarm.is_none());
        if alarm.is_some() || state.rare.is_some() {
            state.rare().alarm = alarm;
        }
    }

    #[inline]
    pub(super) fn set_alarm_lost(&self, lost: bool) {
        self.0.alarm_lost.store(lost, Relaxed);
    }

    /// Sets the alarm of a call that was made outside a runtime, or outlived it.
    #[inline]
    pub(super) fn rearm_if_lost(&self) {
        if self.0.alarm_lost.load(Relaxed) {
            self.arm(&mut self.0.state.lock());
        }
    }

    /// Wakes `waker` when the call expires.
    #[inline]
    pub(crate) fn wake_on_expiry(&self, waker: &Waker) {
        self.rearm_if_lost();
        let mut state = self.0.state.lock();
        if state.ending.is_some() {
            waker.wake_by_ref();
        } else if !state.waker.as_ref().is_some_and(|known| known.will_wake(waker)) {
            state.waker = Some(waker.clone());
        }
    }

    /// Ends the call if its time is up at `now`.
    pub fn expire_if_due(&self, now: Moment) {
        let expiry = self.0.state.lock().expiry;
        if let Some((_, kind)) = expiry.filter(|(expiry, _)| expiry.at <= now) {
            let note = self.explain_expiry(now);
            let mut state = self.0.state.lock();
            if state.ending.is_none() {
                state.rare().expiry_note = note;
                drop(state);
                self.finish(Ending::Failed(kind));
            }
        }
    }

    fn explain_expiry(&self, now: Moment) -> Option<String> {
        let state = self.0.state.lock();
        let (child, phase, expiry) = (state.child.clone(), state.report.phase, state.expiry);
        drop(state);
        if let Some(note) = expiry.and_then(|(expiry, _)| self.explain_body(now, expiry.length())) {
            return Some(note);
        }
        match child {
            Some(child) => child.explain_expiry(now),
            None if phase == Phase::Queue => Some(self.slot_owner()?.describe()),
            None => None,
        }
    }

    /// Switches from the deadline of the head to that of the body.
    #[inline]
    pub(super) fn expire_body(&self, state: &mut State) {
        let own = state.own_budget();
        if let Some(budget) = own.filter(|budget| !budget.covers_body())
            && state.expiry.is_some_and(|(expiry, _)| expiry == budget.head_by)
        {
            state.expiry = budget.end_by.map(|expiry| (expiry, ErrorKind::DeadlineExceeded));
            self.arm(state);
        }
        if let Some(attempt) = self.rules().and_then(Rules::whole_attempt)
            && let (Some(sent_at), None) = (state.sent_at, &state.child)
        {
            self.expire_by(state, Expiry::new(sent_at, attempt), ErrorKind::AttemptTimeout);
        }
    }
}

impl Alarm for Call {
    fn ring(self: Arc<Self>, now: Moment) {
        self.expire_if_due(now);
        self.start_reading_ahead_if_due(now);
    }

    fn orphaned(&self) {
        self.set_alarm_lost(true);
        let waker = mem::take(&mut self.0.state.lock().waker);
        let reader = self.0.download.try_lock().and_then(|mut download| download.reader.take());
        waker.into_iter().chain(reader).for_each(Waker::wake);
    }
}
