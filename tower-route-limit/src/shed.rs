//! When a waiting call should give up.
//!
//! Under overload a first-in, first-out queue hands every slot to the call that has the least time
//! left, so nearly all of them expire after costing the upstream their work. A waiter therefore
//! leaves once a recent call would no longer fit in its time.

use std::time::Duration;

use tower_outbound_core::ErrorKind;
use tower_outbound_core::internal::RecentLatency;
use tower_outbound_core::kit::{Budget, Ending, Expiry, Moment, Outcome};

/// Until there is evidence of overload, give every call with a fair chance its try.
const HOPEFUL: f64 = 0.25;

/// Under overload, spend slots only on calls that are nearly sure to finish.
const STRICT: f64 = 0.95;

const MIN_SAMPLES: usize = 8;

/// A break in the queueing counts only if it lasts this fraction of a deadline. Strict shedding
/// itself empties the queue for moments.
const BREAK_DIVISOR: u32 = 10;

/// A queue is overloaded once it has lost this many calls, and one in `LOSS_DIVISOR`.
const MIN_LOSSES: u32 = 3;
const LOSS_DIVISOR: u32 = 50;

/// Strict shedding loses calls itself, so after this long the evidence has to be found anew.
const EVIDENCE_LASTS: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Shedder {
    latency: RecentLatency<128>,
    /// Calls with very different deadlines can meet one queue as overloaded and as harmless.
    classes: Vec<(u32, Queueing)>,
}

/// A stretch of time in which calls have been finding no free slot.
#[derive(Clone, Copy)]
struct Queueing {
    from: Moment,
    to: Moment,
    counted_from: Moment,
    calls: u32,
    losses: u32,
}

fn class_of(deadline: Duration) -> u32 {
    deadline.as_micros().max(1).ilog2()
}

impl Shedder {
    fn queueing(&mut self, deadline: Duration) -> Option<&mut Queueing> {
        let class = class_of(deadline);
        self.classes.iter_mut().find(|(other, _)| *other == class).map(|(_, queueing)| queueing)
    }

    /// Notes that a call with `deadline` has found no free slot.
    pub(crate) fn saturated(&mut self, now: Moment, deadline: Duration) {
        let fresh = Queueing { from: now, to: now, counted_from: now, calls: 1, losses: 0 };
        match self.queueing(deadline) {
            None => self.classes.push((class_of(deadline), fresh)),
            Some(known) if now > known.to + deadline / BREAK_DIVISOR => *known = fresh,
            Some(known)
                if now > known.counted_from + EVIDENCE_LASTS.max(deadline.saturating_mul(4)) =>
            {
                *known = Queueing { from: known.from, ..fresh };
            }
            Some(known) => (known.to, known.calls) = (now, known.calls.saturating_add(1)),
        }
    }

    /// Notes that a slot came free while calls were waiting, which is no break.
    #[inline]
    pub(crate) fn still_saturated(&mut self, now: Moment) {
        self.classes.iter_mut().for_each(|(_, queueing)| queueing.to = now);
    }

    /// Notes that a call with `deadline` has run out of time in the queue, or after it.
    pub(crate) fn lost(&mut self, deadline: Duration) {
        self.queueing(deadline).into_iter().for_each(|it| it.losses = it.losses.saturating_add(1));
    }

    #[inline]
    pub(crate) fn record(&mut self, end: &Outcome, budget: &Budget) {
        let Some(sent_at) = end.sent_at else { return };
        let (held, deadline) = (end.now - sent_at, budget.head_by.length());
        let sample = match (end.ending, end.to_head()) {
            // The deadline of a stream covers only its head.
            (_, Some(to_head)) if !budget.covers_body() => to_head,
            (Ending::Answered, _) => held,
            // All that is known is that it needed longer. Left out, it could never raise an
            // estimate that has become too low, and taken as it is, it would lower it.
            (Ending::Failed(ErrorKind::DeadlineExceeded), _) => {
                let slow = self.latency.quantile(STRICT, deadline, 1).unwrap_or_default();
                (held + held / 4).max(slow).min(deadline)
            }
            _ => return,
        };
        self.latency.record(sample);
    }

    /// When a call that is due at `due` should stop waiting. `None` until enough is known.
    pub(crate) fn give_up_at(&mut self, due: Expiry) -> Option<Moment> {
        // A burst drains within two deadlines, and a stable queue loses nothing.
        let is_overloaded = self.queueing(due.length()).is_some_and(|it| {
            it.to >= it.from + due.length().saturating_mul(2)
                && it.losses >= MIN_LOSSES.max(it.calls / LOSS_DIVISOR)
        });
        // Calls that took longer than this one's whole budget are of another kind.
        let mut needed = self.latency.quantile(HOPEFUL, due.length(), MIN_SAMPLES)?;
        if is_overloaded {
            let slack = due.length() - self.latency.quantile(STRICT, due.length(), MIN_SAMPLES)?;
            // A wait only has to be long enough to keep the slots busy. The rest of the slack is
            // kept back, since a call that is cut off still costs the upstream its work.
            let wait = (slack - slack / 8).clamp(due.length() / 10, due.length() / 3);
            needed = needed.max(due.length() - wait);
        }
        Some(due.at - needed).filter(|at| *at < due.at)
    }
}
