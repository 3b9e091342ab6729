//! The time that a call has, as the deadline layer sets it and the other layers read it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;
use std::{fmt, mem};

use http::HeaderMap;

use super::{Call, Ending, Record, State};
use crate::alarm::{Alarm, set_alarm};
use crate::time::{Moment, nanos};
use crate::{ErrorKind, Phase};

/// When a timeout runs out, and how long it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Expiry {
    /// When it runs out.
    pub at: Moment,
    nanos: u64,
}

impl Expiry {
    /// A timeout of `length` that begins at `start`.
    #[inline]
    pub fn new(start: Moment, length: Duration) -> Self {
        Self::ending(start + length, length)
    }

    /// A timeout of `length` that runs out at `at`.
    #[inline]
    pub fn ending(at: Moment, length: Duration) -> Self {
        Self { at, nanos: nanos(length) }
    }

    /// How long it is.
    pub fn length(self) -> Duration {
        Duration::from_nanos(self.nanos)
    }

    /// The one that runs out first.
    #[inline]
    pub fn earliest(a: Option<Self>, b: Option<Self>) -> Option<Self> {
        match (a, b) {
            (Some(a), Some(b)) => Some(a.min(b)),
            _ => a.or(b),
        }
    }
}

/// The time that a call has.
#[derive(Clone, Debug)]
pub struct Budget {
    /// When the response head is due. Never later than `end_by`.
    pub head_by: Expiry,
    /// When the last byte is due.
    pub end_by: Option<Expiry>,
    /// Caps on single phases.
    pub rules: Option<Arc<Rules>>,
}

impl Budget {
    /// Whether the body runs under the same deadline as the head, as that of a stream does not.
    #[inline]
    pub fn covers_body(&self) -> bool {
        self.end_by == Some(self.head_by)
    }
}

/// Caps on single phases, and how to tell the server of the time left.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    /// Waiting for a slot or socket.
    pub queue: Option<Duration>,
    /// Waiting for a connection.
    pub dial: Option<Duration>,
    /// One attempt, from when it leaves the queue.
    pub attempt: Option<Duration>,
    /// Waiting for the head, on a connection.
    pub head: Option<Duration>,
    /// Silence in the response body.
    pub idle: Option<Duration>,
    /// Whether the attempt cap ends at the head.
    pub head_only: bool,
    /// Writes the time left into each attempt.
    pub announce: Option<Arc<dyn Announce>>,
}

/// Writes the time left into request headers.
pub trait Announce: fmt::Debug + Send + Sync {
    /// Tells the server that it has `left`.
    fn announce(&self, headers: &mut HeaderMap, left: Duration, grpc: bool);
}

impl Rules {
    fn whole_attempt(&self) -> Option<Duration> {
        self.attempt.filter(|_| !self.head_only)
    }
}

impl Call {
    /// The time that this call has, its own or inherited.
    #[inline]
    pub fn budget(&self) -> Option<&Budget> {
        self.own_budget().or_else(|| self.0.inherited.as_ref()?.budget.as_ref())
    }

    #[inline]
    pub(super) fn own_budget(&self) -> Option<&Budget> {
        self.0.tightened.get().map(|budget| &**budget).or(self.0.budget.get())
    }

    /// The caps on its phases.
    #[inline]
    pub fn rules(&self) -> Option<&Rules> {
        self.budget()?.rules.as_deref()
    }

    /// Sets the budget, and ends the call when it runs out, whether or not anybody polls.
    #[inline]
    pub fn enforce(&self, budget: Budget) {
        let head_by = budget.head_by;
        self.0.budget.get_or_init(|| budget);
        self.expire_by(&mut self.0.state.lock(), head_by, ErrorKind::DeadlineExceeded);
    }

    /// Adds a deadline that was learned only after the call was made.
    pub fn tighten(&self, expiry: Expiry) {
        let Some(budget) = self.own_budget() else { return };
        let (head_by, end_by) =
            (budget.head_by.min(expiry), Expiry::earliest(budget.end_by, Some(expiry)));
        self.0.tightened.get_or_init(|| Box::new(Budget { head_by, end_by, ..budget.clone() }));
        self.expire_by(&mut self.0.state.lock(), expiry, ErrorKind::DeadlineExceeded);
    }

    #[inline]
    pub(super) fn expire_by(&self, state: &mut State, expiry: Expiry, kind: ErrorKind) {
        if state.expiry.is_none_or(|(current, _)| expiry.at < current.at) {
            state.expiry = Some((expiry, kind));
            self.arm(state);
        }
    }

    #[inline]
    fn arm(&self, state: &mut State) {
        let at = state.expiry.filter(|_| state.ending.is_none()).map(|(expiry, _)| expiry.at);
        state.alarm = at.and_then(|at| set_alarm(at, self.0.clone()));
        self.0.alarm_lost.store(at.is_some() && state.alarm.is_none(), Relaxed);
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
    pub fn wake_on_expiry(&self, waker: &Waker) {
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
        let own = self.own_budget();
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

    /// The first cap that the send in progress will hit.
    pub(crate) fn next_cap(&self, rules: &Rules) -> Option<(Expiry, ErrorKind)> {
        let state = self.0.state.lock();
        let (since, report) = (state.since.filter(|_| state.child.is_none())?, &state.report);
        let attempt = (rules.attempt.zip(state.sent_at))
            .map(|(cap, sent_at)| (Expiry::new(sent_at, cap), ErrorKind::AttemptTimeout));
        let phase = match report.phase {
            Phase::Send | Phase::Head => {
                rules.head.map(|cap| (Expiry::new(since, cap), ErrorKind::AttemptTimeout))
            }
            phase if phase.is_connecting() => rules.dial.map(|cap| {
                let steps = report.phases().filter(|(phase, _)| phase.is_connecting());
                let at = since + cap.saturating_sub(steps.map(|(_, time)| time).sum());
                (Expiry::ending(at, cap), ErrorKind::ConnectTimeout)
            }),
            _ => None,
        };
        attempt.into_iter().chain(phase).min()
    }

    /// Tells the server how long the attempt that starts now may take.
    #[inline]
    pub(crate) fn announce(&self, headers: &mut HeaderMap) {
        let Some(Budget { end_by, rules: Some(rules), .. }) = self.budget() else { return };
        let Some(announce) = &rules.announce else { return };
        let left = end_by.map(|expiry| expiry.at - Moment::now());
        if let Some(left) = left.into_iter().chain(rules.whole_attempt()).min() {
            announce.announce(headers, left, self.0.grpc);
        }
    }
}

impl Alarm for Record {
    fn ring(self: Arc<Self>, now: Moment) {
        let call = Call(self);
        call.expire_if_due(now);
        call.start_reading_ahead_if_due(now);
    }

    fn orphaned(&self) {
        self.alarm_lost.store(true, Relaxed);
        let waker = mem::take(&mut self.state.lock().waker);
        let reader = self.download.try_lock().and_then(|mut download| download.reader.take());
        waker.into_iter().chain(reader).for_each(Waker::wake);
    }
}
