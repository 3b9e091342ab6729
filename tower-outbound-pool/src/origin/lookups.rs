//! When to look up a route's addresses, and how long an answer serves.

use std::net::SocketAddr;
use std::time::Duration;

use tower_outbound_connect::internal::dial_timeout;
use tower_outbound_core::Error;
use tower_outbound_core::kit::{Attempt, Moment};

use super::state::{Effect, State};

/// The interval while lookups or dials fail. An old answer is not used for this long either, while
/// a new one is on its way.
const SHORT_INTERVAL: Duration = Duration::from_secs(1);

impl State {
    fn has_addresses(&self, now: Moment) -> bool {
        let is_usable = |at| now < at + self.config.lookup_interval + self.config.stale_addresses;
        self.lookups.as_ref().is_none_or(|lookups| lookups.answered_at.is_some_and(is_usable))
    }

    pub(super) fn awaits_lookup(&self, now: Moment) -> bool {
        !self.has_addresses(now)
            || self.lookups.as_ref().is_some_and(|it| it.awaited_until.is_some_and(|at| now < at))
    }

    #[inline]
    pub(super) fn look_up_if_due(&mut self, attempt: Option<&Attempt>, now: Moment) {
        if self.lookups.as_ref().is_some_and(|it| it.due_at.is_none_or(|at| now >= at)) {
            self.look_up(dial_timeout(attempt), now);
        }
    }

    #[cold]
    fn look_up(&mut self, timeout: Duration, now: Moment) {
        let (id, idle_after) =
            (self.next_in_order(), self.config.lookup_interval.saturating_mul(2));
        let Some(lookups) = &mut self.lookups else { return };
        let was_idle = lookups.asked_at.replace(now).is_some_and(|at| now > at + idle_after);
        lookups.awaited_until = was_idle.then(|| now + SHORT_INTERVAL);
        // Due again only if this one is lost with its runtime.
        (lookups.running, lookups.due_at) = (Some(id), Some(now + timeout + SHORT_INTERVAL));
        self.effects.push(Effect::LookUp { id, timeout });
    }

    /// Every address has failed, so the name may have moved.
    pub(super) fn look_up_soon(&mut self, now: Moment) {
        if let Some(lookups) = self.lookups.as_mut().filter(|it| it.running.is_none()) {
            lookups.due_at =
                lookups.due_at.min(Some(lookups.asked_at.unwrap_or(now) + SHORT_INTERVAL));
        }
    }

    /// Lookup `id` was dropped.
    pub(super) fn lookup_lost(&mut self, id: u64) {
        if let Some(lookups) = self.lookups.as_mut().filter(|it| it.running == Some(id)) {
            (lookups.running, lookups.due_at) = (None, None);
        }
    }

    /// With `is_exact`, the answer is the user's own word, so a replica that it lacks leaves at once.
    pub(super) fn looked_up(&mut self, answer: Result<Vec<SocketAddr>, Error>, is_exact: bool) {
        let (now, config) = (Moment::now(), self.config.clone());
        let has_addresses = self.has_addresses(now);
        let Some(lookups) = &mut self.lookups else { return };
        (lookups.running, lookups.awaited_until) = (None, None);
        match answer {
            Ok(addresses) => {
                (lookups.answered_at, lookups.due_at) =
                    (Some(now), Some(now + config.lookup_interval));
                self.replicas.update(
                    addresses,
                    if is_exact { now } else { now + config.leave_after },
                    now,
                );
            }
            Err(_) if has_addresses => lookups.due_at = Some(now + SHORT_INTERVAL),
            Err(error) => {
                lookups.due_at = None;
                self.fail_waiters(&error, |_| true);
            }
        }
        self.serve();
    }
}
