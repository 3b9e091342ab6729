//! The time that a call has, as the deadline layer sets it and the other layers read it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use tokio::time::Instant;

use super::{Call, State};
use crate::time::{Moment, nanos};
use crate::{ErrorKind, Phase};

tokio::task_local! {
    static SCOPED: Instant;
}

/// The deadline that the code being run passes on to its calls.
#[inline]
pub fn deadline_in_scope() -> Option<Instant> {
    SCOPED.try_with(|deadline| *deadline).ok()
}

/// Runs `work` with `deadline` in scope.
pub fn with_deadline<T>(deadline: Instant, work: impl FnOnce() -> T) -> T {
    SCOPED.sync_scope(deadline, work)
}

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
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// When the response head is due. Never later than `end_by`.
    pub head_by: Expiry,
    /// When the last byte is due.
    pub end_by: Option<Expiry>,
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
    pub(super) fn whole_attempt(&self) -> Option<Duration> {
        self.attempt.filter(|_| !self.head_only)
    }
}

impl State {
    #[inline]
    pub(super) fn own_budget(&self) -> Option<Budget> {
        self.budget.filter(|_| self.enforced)
    }
}

impl Call {
    /// The time that this call has, its own or inherited.
    pub fn budget(&self) -> Option<Budget> {
        self.0.state.lock().budget
    }

    /// When its response head is due.
    #[inline]
    pub fn head_due(&self) -> Option<Expiry> {
        // One that is not timed has no budget, and is spared the lock.
        Some(self.is_timed().then(|| self.budget())??.head_by)
    }

    /// The time that it had before any deadline layer of its own.
    #[inline]
    pub fn inherited_budget(&self) -> Option<Budget> {
        self.0.inherited.as_ref()?.budget
    }

    /// The caps on its phases, its own or inherited.
    #[inline]
    pub fn rules(&self) -> Option<&Rules> {
        self.shared_rules().map(Arc::as_ref)
    }

    #[inline]
    pub(super) fn shared_rules(&self) -> Option<&Arc<Rules>> {
        self.0.rules.get().or_else(|| self.0.inherited.as_ref()?.rules.as_ref())
    }

    /// Sets the budget, which takes effect when the call is listed.
    #[inline]
    pub fn enforce(&mut self, budget: Budget, rules: Option<Arc<Rules>>) {
        if let Some(rules) = rules {
            self.0.rules.get_or_init(|| rules);
        }
        self.edit(|state| {
            (state.budget, state.enforced) = (Some(budget), true);
            state.expiry = Some((budget.head_by, ErrorKind::DeadlineExceeded));
        });
    }

    /// Takes in the deadline in scope. A call's first poll may be in a scope that its making was not
    /// in, as it is behind a `Buffer`.
    #[inline]
    pub(crate) fn obey_scope(&self) {
        if let Some(deadline) = deadline_in_scope() {
            self.tighten(deadline.into());
        }
    }

    fn tighten(&self, at: Moment) {
        let mut state = self.0.state.lock();
        let is_later = |budget: &Budget| budget.end_by.is_none_or(|known| at < known.at);
        if let Some(budget) = state.own_budget().filter(is_later) {
            let expiry = Expiry::ending(at, at - Moment::now());
            state.budget =
                Some(Budget { head_by: budget.head_by.min(expiry), end_by: Some(expiry) });
            self.expire_by(&mut state, expiry, ErrorKind::DeadlineExceeded);
        }
    }

    /// The first cap that the send in progress will hit.
    pub(crate) fn next_cap(&self, rules: &Rules) -> Option<(Expiry, ErrorKind)> {
        rules.attempt.or(rules.head).or(rules.dial)?;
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
    pub(crate) fn announce(&self, rules: &Rules, headers: &mut HeaderMap) {
        let Some(announce) = &rules.announce else { return };
        let left = self.budget().and_then(|budget| budget.end_by).map(|end| end.at - Moment::now());
        if let Some(left) = left.into_iter().chain(rules.whole_attempt()).min() {
            announce.announce(headers, left, self.0.grpc);
        }
    }
}
