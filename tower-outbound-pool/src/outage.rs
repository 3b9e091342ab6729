//! Telling a restart from an outage, by how a route's dials have gone. A pure state machine.

use std::time::Duration;

use tower_outbound_core::kit::Moment;

/// A verdict that no dial has tested for this many probe intervals is stale.
const STALE_AFTER: u32 = 2;

#[derive(Clone, Copy, Debug)]
pub(crate) struct OutageRules {
    pub(crate) restart_wait: Duration,
    pub(crate) unreachable_after: Duration,
    pub(crate) probe_interval: Duration,
}

/// What a call does that finds no connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Verdict {
    Wait,
    /// The route counts as unreachable, but nothing has tested that lately. The call dials.
    Test,
    Fail {
        start_probe: bool,
    },
}

#[derive(Debug, Default)]
pub(crate) struct Outage {
    /// It has connected, and has not been unreachable since.
    was_working: bool,
    /// When dials that have brought nothing will have hung for too long.
    hung_at: Option<Moment>,
    /// The first and the latest time that every address had failed.
    failing: Option<(Moment, Moment)>,
    last_dial: Option<Moment>,
    /// When waiting calls were last given up, or one was sent to test the route.
    judged_at: Option<Moment>,
}

impl Outage {
    /// A dial has connected, or a connection has answered.
    pub(crate) fn worked(&mut self) {
        (self.was_working, self.hung_at, self.failing) = (true, None, None);
    }

    /// A dial that may take `timeout` begins.
    pub(crate) fn dialling(&mut self, timeout: Duration, rules: &OutageRules, now: Moment) {
        self.hung_at.get_or_insert(now + timeout.max(rules.unreachable_after));
        self.last_dial = Some(now);
    }

    /// No dial is under way. Failures that lie this far back are no part of the next.
    pub(crate) fn forget_if_old(&mut self, rules: &OutageRules, now: Moment) {
        let latest = self.last_dial.max(self.failing.map(|(_, latest)| latest));
        if latest.is_some_and(|at| now > at + rules.unreachable_after) {
            (self.hung_at, self.failing) = (None, None);
        }
    }

    /// Every address has failed. A restart refuses dials, and does not let them time out.
    pub(crate) fn failed(&mut self, is_timeout: bool, rules: &OutageRules, now: Moment) {
        self.failing.get_or_insert((now, now)).1 = now;
        self.hung_at.take_if(|at| !is_timeout && now < *at);
        self.was_working &= !is_timeout && !self.is_unreachable(rules, now);
    }

    pub(crate) fn is_failing(&self) -> bool {
        self.failing.is_some()
    }

    /// Whether it was working and now refuses dials, so that calls wait for it.
    pub(crate) fn is_restarting(&self) -> bool {
        self.was_working && self.is_failing()
    }

    pub(crate) fn is_unreachable(&self, rules: &OutageRules, now: Moment) -> bool {
        let limit = rules.unreachable_after.max(rules.restart_wait);
        self.failing.is_some_and(|(first, latest)| latest >= first + limit)
            || self.hung_at.is_some_and(|at| now >= at)
    }

    /// The calls that were waiting for its dials have been given up.
    pub(crate) fn gave_up(&mut self, now: Moment) {
        self.judged_at = Some(now);
    }

    pub(crate) fn verdict(&mut self, rules: &OutageRules, now: Moment) -> Verdict {
        let is_older = |at: Option<Moment>, age| at.is_none_or(|at| now >= at + age);
        if !self.is_unreachable(rules, now) {
            Verdict::Wait
        } else if is_older(
            self.last_dial.max(self.judged_at),
            rules.probe_interval.saturating_mul(STALE_AFTER),
        ) {
            self.judged_at = Some(now);
            Verdict::Test
        } else {
            Verdict::Fail { start_probe: is_older(self.last_dial, rules.probe_interval) }
        }
    }
}
