//! A limit that follows the upstream's capacity, by the gradient algorithm of Netflix's
//! concurrency-limits: `limit = limit * (tolerance * baseline / latency) + sqrt(limit)`.
//!
//! Latency is the mean over a window of calls, and each comparison allows for its standard error,
//! so that a mix of fast and slow calls does not pass for congestion.

use std::time::Duration;

use tower_outbound_core::InvalidSetting;
use tower_outbound_core::kit::{Ending, Health, Moment, Outcome, nonzero, or_panic};

/// How far latency may rise over the baseline before the limit falls.
const TOLERANCE: f64 = 1.15;
const MIN_WINDOW: f64 = 32.0;
/// A few overload answers are normal for many upstreams.
const TOLERATED_DROPS: f64 = 0.1;
/// After this many congested windows the limit is halved once, to see whether the baseline itself
/// was measured under congestion.
const WINDOWS_PER_PROBE: u32 = 24;
const REMEMBERED: Duration = Duration::from_secs(60);

/// The bounds of an adaptive limit. The default is 1 to 1,000.
///
/// ```
/// use tower_route_limit::{Adaptive, RouteLimitLayer};
///
/// let limit = RouteLimitLayer::new(20).adaptive(Adaptive::new(4, 200));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Adaptive {
    min: usize,
    max: usize,
}

impl Adaptive {
    /// Keeps the limit between `min` and `max`.
    ///
    /// # Panics
    ///
    /// If `min` is zero or greater than `max`.
    #[track_caller]
    pub fn new(min: usize, max: usize) -> Self {
        or_panic(Self::try_new(min, max))
    }

    /// [`new`](Self::new), with an error in place of the panic.
    pub fn try_new(min: usize, max: usize) -> Result<Self, InvalidSetting> {
        if max < nonzero("adaptive.min", min)? {
            return Err(InvalidSetting::new("adaptive.max", "must be at least `min`"));
        }
        Ok(Self { min, max })
    }
}

impl Default for Adaptive {
    fn default() -> Self {
        Self { min: 1, max: 1000 }
    }
}

#[derive(Default)]
struct Window {
    began: Option<Moment>,
    calls: f64,
    drops: f64,
    samples: f64,
    sum: f64,
    sum_of_squares: f64,
    peak_in_flight: usize,
}

impl Window {
    fn mean(&self) -> f64 {
        self.sum / self.samples.max(1.0)
    }

    fn variance(&self) -> f64 {
        (self.sum_of_squares / self.samples.max(1.0) - self.mean().powi(2)).max(0.0)
    }
}

pub(crate) struct Controller {
    bounds: Adaptive,
    limit: f64,
    /// The mean latency with no queue at the upstream, in seconds, and of how many calls.
    baseline: Option<(f64, f64)>,
    /// Of single latencies. Smoothed, since one window may have missed the slow calls.
    variance: f64,
    window: Window,
    /// Calls that end before this were sent under a higher limit.
    settles_at: Option<Moment>,
    /// Concurrency and latency at the worst point of the current decline.
    worst: Option<(f64, f64)>,
    congested_windows: u32,
    updated: Option<Moment>,
}

impl Controller {
    pub(crate) fn new(bounds: Adaptive, limit: usize) -> Self {
        Self {
            bounds,
            limit: limit.clamp(bounds.min, bounds.max) as f64,
            baseline: None,
            variance: 0.0,
            window: Window::default(),
            settles_at: None,
            worst: None,
            congested_windows: 0,
            updated: None,
        }
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit as usize
    }

    pub(crate) fn restart(&mut self, limit: usize) -> usize {
        *self = Self::new(self.bounds, limit);
        self.limit()
    }

    pub(crate) fn adapted_lately(&self) -> bool {
        self.updated.is_some_and(|updated| updated.elapsed() < REMEMBERED)
    }

    /// Takes in one exchange, timed from when it left our queue. Returns the limit at a window's end.
    pub(crate) fn record(&mut self, end: &Outcome, in_flight: usize) -> Option<usize> {
        let now = Some(end.now).filter(|now| Some(*now) >= self.settles_at)?;
        let (latency, dropped) = match (end.health(), end.to_head()) {
            (Health::Throttled | Health::Unavailable, _) if end.ending == Ending::Answered => {
                (None, true)
            }
            (_, Some(to_head)) => (Some(to_head.as_secs_f64()), false),
            _ if end.ending.is_timeout() || end.ending == Ending::Cancelled => {
                // A call that had spent its time in our queue says nothing about the upstream.
                let held = (now - end.sent_at?).as_secs_f64();
                if self.baseline.is_some_and(|(baseline, _)| held < baseline) {
                    return None;
                }
                (
                    Some(held),
                    end.ending.is_timeout() && self.baseline.is_none_or(|(b, _)| held > 2.0 * b),
                )
            }
            _ => return None,
        };
        let window = &mut self.window;
        window.calls += 1.0;
        window.drops += f64::from(u8::from(dropped));
        window.peak_in_flight = window.peak_in_flight.max(in_flight);
        if let Some(latency) = latency {
            window.samples += 1.0;
            window.sum += latency;
            window.sum_of_squares += latency * latency;
        }
        let age = now - *window.began.get_or_insert(now);
        if window.calls < MIN_WINDOW || age.as_secs_f64() < window.mean() {
            return None;
        }
        let window = std::mem::take(window);
        let limit = self.next_limit(&window).clamp(self.bounds.min as f64, self.bounds.max as f64);
        if limit < 0.9 * self.limit {
            self.settles_at = Some(now + Duration::from_secs_f64(window.mean()));
        }
        (self.limit, self.updated) = (limit, Some(now));
        Some(self.limit())
    }

    fn next_limit(&mut self, window: &Window) -> f64 {
        let in_flight = (window.peak_in_flight as f64).min(self.limit);
        let drops = window.drops / window.calls;
        if drops > TOLERATED_DROPS {
            self.worst = None;
            self.congested_windows += 1;
            return in_flight * (1.0 - drops).max(0.5);
        }

        let (mean, samples) = (window.mean(), window.samples.max(1.0));
        self.variance = window.variance().max(0.9 * self.variance + 0.1 * window.variance());
        let error = |samples: f64| (self.variance / samples).sqrt();
        let at_most = |(mean, samples): (f64, f64)| mean + 3.0 * error(samples);
        // Latency that stays up when concurrency falls is not a queue: the work has become slower.
        let (worst_in_flight, worst_mean) = self.worst.unwrap_or((in_flight, mean));
        let slower = (in_flight < 0.6 * worst_in_flight && mean > 0.85 * worst_mean)
            || self.limit() == self.bounds.min;
        let known =
            self.baseline.filter(|known| !slower && at_most(*known) <= at_most((mean, samples)));
        let baseline = at_most(*self.baseline.insert(known.unwrap_or((mean, samples))));

        let gradient =
            (TOLERANCE * baseline / (mean - error(samples)).max(f64::MIN_POSITIVE)).max(0.5);
        let headroom = self.limit.sqrt();
        // A limit that is not being used has neither caused the latency nor been shown to be safe.
        if in_flight * 2.0 < self.limit {
            (self.congested_windows, self.worst) = (0, None);
            return self.limit;
        }
        if gradient >= 1.0 || mean == 0.0 {
            self.worst = None;
            return self.limit + headroom;
        }
        self.worst = Some(if mean > 1.15 * worst_mean {
            (in_flight, mean)
        } else {
            (worst_in_flight, worst_mean)
        });
        self.congested_windows += 1;
        if self.congested_windows >= WINDOWS_PER_PROBE {
            (self.congested_windows, self.worst) = (0, None);
            return self.limit / 2.0;
        }
        self.limit * gradient + headroom
    }
}
