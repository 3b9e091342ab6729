//! When the next call of one route may go. No I/O and no clock.

use std::time::Duration;

use tower_outbound_core::kit::Moment;

use crate::adaptive::Search;
use crate::config::Config;

/// After a pause, calls are at least this far apart. The gap halves four times a second.
const FIRST_GAP: Duration = Duration::from_millis(100);
const RAMP: Duration = Duration::from_millis(1500);

/// Timers ring up to this late, which would cost a rate with short intervals much of its quota.
const TIMER_LAG: Duration = Duration::from_millis(2);
const SHORT_INTERVAL: Duration = Duration::from_millis(20);

/// A token bucket, kept as the time at which it is full again (GCRA).
#[derive(Debug)]
pub(crate) struct Pace {
    config: Config,
    search: Search,
    full_at: Moment,
    /// No call goes before this, whatever the bucket holds.
    not_before: Moment,
    /// The end of the latest pause.
    resumes_at: Option<Moment>,
}

impl Pace {
    pub(crate) fn new(config: Config, now: Moment) -> Self {
        let search = Search::new(config.rate, now);
        Self { config, search, full_at: now, not_before: now, resumes_at: None }
    }

    /// In calls a second, if there is a limit.
    pub(crate) fn rate(&self, now: Moment) -> Option<f64> {
        self.search.rate(now).or(self.config.rate)
    }

    fn interval(&self, now: Moment) -> Duration {
        self.rate(now).map_or(Duration::ZERO, |rate| seconds(rate.recip()))
    }

    /// When the next call may go, which may be in the past.
    pub(crate) fn next_turn(&self, now: Moment) -> Moment {
        let spare = self.interval(now).saturating_mul(self.config.burst - 1);
        (self.full_at - spare).max(self.not_before)
    }

    /// About when a call may go that has `ahead` others before it.
    pub(crate) fn turn_behind(&self, ahead: usize, now: Moment) -> Moment {
        let start = self.not_before.max(now);
        // The calls ahead spend what is in the bucket by then, and only the rest wait for the rate.
        let owed = self.rate(now).map_or(0.0, |rate| (self.full_at - start).as_secs_f64() * rate);
        let calls = (owed + ahead as f64 - f64::from(self.config.burst - 1)).max(0.0);
        let stated = self.config.rate.map_or(0.0, |rate| calls / rate);
        start + seconds(stated.max(self.search.seconds_for(calls, now)))
    }

    /// Counts a call that goes now.
    pub(crate) fn take(&mut self, waited: bool, now: Moment) {
        let interval = self.interval(now);
        let lag = if waited && interval < SHORT_INTERVAL { TIMER_LAG } else { Duration::ZERO };
        self.full_at = self.full_at.max(now - lag) + interval;
        self.not_before = match self.resumes_at.map(|at| now - at).filter(|since| *since < RAMP) {
            Some(since) => now + FIRST_GAP.div_f64((4.0 * since.as_secs_f64()).exp2()),
            None => now,
        };
    }

    /// Sends nothing for `wait`, up to the ceiling. Returns whether a new pause begins.
    pub(crate) fn pause(&mut self, wait: Duration, now: Moment) -> bool {
        let until = now + wait.min(self.config.max_pause);
        if until == now {
            return false;
        }
        let is_new = self.resumes_at.is_none_or(|at| at <= now);
        self.resumes_at = self.resumes_at.max(Some(until));
        self.not_before = self.not_before.max(until);
        is_new
    }

    pub(crate) fn accepted(&mut self, sent_at: Moment, waited: bool, now: Moment) {
        self.search.accepted(sent_at, waited, now);
    }

    pub(crate) fn refused(&mut self, sent_at: Moment, now: Moment) {
        if self.config.adaptive
            && let Some(wait) = self.search.refused(sent_at, now)
        {
            // The server's bucket is empty, so ours must be.
            self.full_at = now + self.interval(now).saturating_mul(self.config.burst);
            self.not_before = self.not_before.max(now + wait);
        }
    }

    /// Whether a new one would let the same calls go.
    pub(crate) fn is_idle(&self, now: Moment) -> bool {
        self.full_at <= now
            && self.resumes_at.is_none_or(|at| at + RAMP <= now)
            && self.search.rate(now).is_none()
    }
}

fn seconds(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
}
