//! When a waiting call should give up.
//!
//! Under overload a first-in, first-out queue hands every slot to the call that has the least time
//! left, so nearly all of them expire after costing the upstream their work. A waiter therefore
//! leaves once a recent call would no longer fit in its time.

use std::time::Duration;

use tower_outbound_core::ErrorKind;
use tower_outbound_core::internal::{Budget, Ending, ExchangeEnd, Expiry, Moment, RecentLatency};

/// While the queue may be a burst that drains, give every call with a fair chance its try.
const HOPEFUL: f64 = 0.25;

/// Once it has stood for two deadlines, spend slots only on calls that are nearly sure to finish.
const STRICT: f64 = 0.95;

const MIN_SAMPLES: usize = 8;

/// A break in the queueing counts only if it lasts this fraction of a deadline. Strict shedding
/// itself empties the queue for moments.
const BREAK_DIVISOR: u32 = 10;

#[derive(Default)]
pub(crate) struct Shedder {
    latency: RecentLatency<128>,
    /// From when to when calls have been finding no free slot.
    saturation: Option<(Moment, Moment)>,
}

impl Shedder {
    /// Notes that a call with `deadline` has found no free slot.
    pub(crate) fn saturated(&mut self, now: Moment, deadline: Duration) {
        let unbroken = self.saturation.filter(|(_, to)| now <= *to + deadline / BREAK_DIVISOR);
        self.saturation = Some((unbroken.map_or(now, |(from, _)| from), now));
    }

    /// Notes that a slot came free while calls were waiting, which is no break.
    #[inline]
    pub(crate) fn still_saturated(&mut self, now: Moment) {
        self.saturation.iter_mut().for_each(|(_, to)| *to = now);
    }

    #[inline]
    pub(crate) fn record(&mut self, end: &ExchangeEnd, budget: &Budget) {
        let (Some(now), Some(sent_at)) = (end.now, end.sent_at) else { return };
        let held = now - sent_at;
        let deadline = budget.head_by.length();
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
        let standing =
            self.saturation.is_some_and(|(from, to)| to >= from + due.length().saturating_mul(2));
        // Calls that took longer than this one's whole budget are of another kind.
        let mut needed = self.latency.quantile(HOPEFUL, due.length(), MIN_SAMPLES)?;
        if standing {
            let slack = due.length() - self.latency.quantile(STRICT, due.length(), MIN_SAMPLES)?;
            // A wait only has to be long enough to keep the slots busy. The rest of the slack is
            // kept back, since a call that is cut off still costs the upstream its work.
            let wait = (slack - slack / 8).clamp(due.length() / 10, due.length() / 3);
            needed = needed.max(due.length() - wait);
        }
        Some(due.at - needed).filter(|at| *at < due.at)
    }
}
