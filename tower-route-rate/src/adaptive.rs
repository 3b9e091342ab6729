//! Finds a quota from the server's refusals. No I/O and no clock.

use std::time::Duration;

use tower_outbound_core::kit::Moment;

const SECOND: Duration = Duration::from_secs(1);

/// What is left of the rate after an episode of refusals.
const CUT: f64 = 0.8;

/// What a success adds to the rate. The first guess doubles in a second, and later rates gain 5%.
const FIRST_GAIN: f64 = 0.7;
const GAIN: f64 = 0.05;

/// In calls a second. A route that is refused from the start has no successes to guess from.
const LEAST_GUESS: f64 = 4.0;
const LEAST_RATE: f64 = 0.1;

/// A rate is dropped once it has neither delayed a call nor met a refusal for this long.
const KEPT_FOR: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(crate) struct Search {
    ceiling: f64,
    recent: Successes,
    found: Option<Found>,
}

#[derive(Debug)]
struct Found {
    rate: f64,
    gain: f64,
    cut_at: Moment,
    /// Whether a call sent since the cut has succeeded, which ends the episode.
    has_recovered: bool,
    needed_at: Moment,
}

impl Search {
    pub(crate) fn new(ceiling: Option<f64>, now: Moment) -> Self {
        let recent = Successes { since: now, current: 0, previous: 0 };
        Self { ceiling: ceiling.unwrap_or(f64::INFINITY), recent, found: None }
    }

    fn found(&self, now: Moment) -> Option<&Found> {
        self.found.as_ref().filter(|found| found.is_current(now))
    }

    /// In calls a second, if there has been a refusal.
    pub(crate) fn rate(&self, now: Moment) -> Option<f64> {
        Some(self.found(now)?.rate)
    }

    /// How many seconds `calls` will take if they succeed, and so raise the rate as they go.
    pub(crate) fn seconds_for(&self, calls: f64, now: Moment) -> f64 {
        self.found(now).map_or(0.0, |it| (calls * it.gain / it.rate).ln_1p() / it.gain)
    }

    /// The server took a call. Only one that had to wait shows that more is wanted.
    pub(crate) fn accepted(&mut self, sent_at: Moment, waited: bool, now: Moment) {
        self.recent.advance(now);
        self.recent.current = self.recent.current.saturating_add(1);
        self.found.take_if(|found| !found.is_current(now));
        if let Some(found) = self.found.as_mut().filter(|found| sent_at > found.cut_at) {
            found.has_recovered = true;
            if waited {
                (found.rate, found.needed_at) = ((found.rate + found.gain).min(self.ceiling), now);
            }
        }
    }

    /// The server refused a call. Returns how long to send nothing, unless this is old news.
    pub(crate) fn refused(&mut self, sent_at: Moment, now: Moment) -> Option<Duration> {
        let (rate, gain) = match self.found.as_mut().filter(|found| found.is_current(now)) {
            Some(found) if sent_at <= found.cut_at => return None,
            // A quota by the second or minute refuses everything until its window ends. That calls
            // for ever longer waits, and says nothing more about the rate.
            Some(found) if !found.has_recovered => {
                found.needed_at = now;
                return Some(((now - found.cut_at) / 2).min(SECOND));
            }
            Some(found) => ((found.rate * CUT).max(LEAST_RATE).min(self.ceiling), GAIN),
            None => {
                self.recent.advance(now);
                let taken = f64::from(self.recent.current.max(self.recent.previous));
                (taken.max(LEAST_GUESS).min(self.ceiling * CUT), FIRST_GAIN)
            }
        };
        self.found = Some(Found { rate, gain, cut_at: now, has_recovered: false, needed_at: now });
        Some(Duration::ZERO)
    }
}

impl Found {
    fn is_current(&self, now: Moment) -> bool {
        now - self.needed_at < KEPT_FOR
    }
}

/// The successes of this second and of the one before.
#[derive(Debug)]
struct Successes {
    since: Moment,
    current: u32,
    previous: u32,
}

impl Successes {
    fn advance(&mut self, now: Moment) {
        let age = now - self.since;
        if age >= SECOND {
            let previous = if age < 2 * SECOND { self.current } else { 0 };
            *self = Self { since: now, current: 0, previous };
        }
    }
}
