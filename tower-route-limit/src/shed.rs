//! When a waiting call should give up.
//!
//! Under overload a first-in, first-out queue hands every slot to the call that has the least time
//! left, so nearly all of them expire after costing the upstream their work. A waiter therefore
//! leaves once a recent call would no longer fit in its time.

use tokio::time::Instant;
use tower_outbound_core::ErrorKind;
use tower_outbound_core::internal::{Budget, Ending, ExchangeEnd, Expiry, RecentLatency, after};

/// While the queue may be a burst that drains, give every call with a fair chance its try.
const HOPEFUL: f64 = 0.25;

/// Once it has stood for two deadlines, spend slots only on calls that are nearly sure to finish.
const STRICT: f64 = 0.95;

const MIN_SAMPLES: usize = 8;

#[derive(Default)]
pub(crate) struct Shedder {
    latency: RecentLatency<128>,
    /// From when to when no slot has been free.
    saturation: Option<(Instant, Instant)>,
}

impl Shedder {
    pub(crate) fn saturated(&mut self, now: Instant) {
        self.saturation.get_or_insert((now, now)).1 = now;
    }

    #[inline]
    pub(crate) fn relieved(&mut self) {
        self.saturation = None;
    }

    #[inline]
    pub(crate) fn record(&mut self, end: &ExchangeEnd, budget: &Budget) {
        let (Some(now), Some(sent_at)) = (end.now, end.sent_at) else { return };
        let held = now.saturating_duration_since(sent_at);
        self.latency.record(match (end.ending, end.to_head) {
            // The deadline of a stream covers only its head.
            (_, Some(to_head)) if budget.end_by != Some(budget.head_by) => to_head,
            (Ending::Answered, _) => held,
            // All that is known is that it needed longer. Left out, it could never raise an
            // estimate that has become too low.
            (Ending::Failed(ErrorKind::DeadlineExceeded), _) => {
                (held * 2).min(budget.head_by.length)
            }
            _ => return,
        });
    }

    /// When a call that is due at `due` should stop waiting. `None` until enough is known.
    pub(crate) fn give_up_at(&mut self, due: Expiry) -> Option<Instant> {
        let standing = self
            .saturation
            .is_some_and(|(from, to)| to >= after(from, due.length.saturating_mul(2)));
        // Calls that took longer than this one's whole budget are of another kind.
        let needed = self.latency.quantile(
            if standing { STRICT } else { HOPEFUL },
            due.length,
            MIN_SAMPLES,
        )?;
        due.at.checked_sub(needed).filter(|at| *at < due.at)
    }
}
