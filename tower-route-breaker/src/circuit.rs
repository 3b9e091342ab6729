//! The state of one route's breaker. No I/O and no clock.

use std::time::Duration;

use tower_outbound_core::kit::Moment;

use crate::config::Config;

/// The window moves on in this many steps.
const BUCKETS: usize = 10;

/// What a route's breaker does with calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BreakerState {
    /// It lets them through, and counts their failures.
    Closed,
    /// It rejects all but its trials.
    Open,
    /// It lets them through until it is reset.
    ForcedClosed,
    /// It rejects them all until it is reset.
    ForcedOpen,
}

impl BreakerState {
    /// Whether calls are being rejected.
    pub fn is_open(self) -> bool {
        matches!(self, Self::Open | Self::ForcedOpen)
    }
}

/// Leave for one call. It counts only in the state that gave it, so that a straggler from before an
/// outage neither closes the breaker nor opens it again.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pass {
    generation: u64,
    pub(crate) is_trial: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Circuit {
    mode: Mode,
    generation: u64,
    /// After this, what it has learned is out of date.
    stale_at: Option<Moment>,
}

#[derive(Debug)]
enum Mode {
    Closed(Window),
    Open { next_trial: Moment, successes: u32 },
    Forced { open: bool },
}

impl Default for Mode {
    fn default() -> Self {
        Self::Closed(Window::default())
    }
}

impl Circuit {
    /// Lets a call through, or gives the time until the next trial if there will be one.
    pub(crate) fn admit(&mut self, now: Moment, config: &Config) -> Result<Pass, Option<Duration>> {
        if matches!(self.mode, Mode::Open { .. }) && self.is_stale(now) {
            self.reset();
        }
        let is_trial = match &mut self.mode {
            Mode::Closed(_) | Mode::Forced { open: false } => false,
            Mode::Forced { open: true } => return Err(None),
            Mode::Open { next_trial, .. } if now < *next_trial => {
                return Err(Some(*next_trial - now));
            }
            // The next is due whatever becomes of this one, so a trial that hangs blocks nothing.
            Mode::Open { next_trial, .. } => {
                *next_trial = now + config.trial_interval;
                self.stale_at = Some(*next_trial + config.window);
                true
            }
        };
        Ok(Pass { generation: self.generation, is_trial })
    }

    pub(crate) fn record(&mut self, pass: Pass, failed: bool, now: Moment, config: &Config) {
        if pass.generation != self.generation {
            return;
        }
        self.stale_at = Some(now + config.trial_interval + config.window);
        match &mut self.mode {
            Mode::Closed(window) => {
                window.add(failed, now, config.window);
                if failed && window.is_failing(config) {
                    self.enter(Mode::Open {
                        next_trial: now + config.trial_interval,
                        successes: 0,
                    });
                }
            }
            Mode::Open { successes, .. } if failed => *successes = 0,
            Mode::Open { successes, next_trial } => {
                (*successes, *next_trial) = (*successes + 1, now);
                if *successes >= config.trials {
                    self.reset();
                }
            }
            Mode::Forced { .. } => {}
        }
    }

    pub(crate) fn force(&mut self, open: bool) {
        self.enter(Mode::Forced { open });
    }

    pub(crate) fn reset(&mut self) {
        self.enter(Mode::default());
    }

    fn enter(&mut self, mode: Mode) {
        (self.mode, self.generation) = (mode, self.generation + 1);
    }

    pub(crate) fn state(&self) -> BreakerState {
        match self.mode {
            Mode::Closed(_) => BreakerState::Closed,
            Mode::Open { .. } => BreakerState::Open,
            Mode::Forced { open: false } => BreakerState::ForcedClosed,
            Mode::Forced { open: true } => BreakerState::ForcedOpen,
        }
    }

    pub(crate) fn is_stale(&self, now: Moment) -> bool {
        !matches!(self.mode, Mode::Forced { .. }) && self.stale_at.is_none_or(|at| at <= now)
    }
}

/// The calls and failures of the recent past.
#[derive(Debug, Default)]
struct Window {
    /// Newest first.
    buckets: [Bucket; BUCKETS],
    newest_began: Option<Moment>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Bucket {
    calls: u32,
    failures: u32,
}

impl Window {
    fn add(&mut self, failed: bool, now: Moment, length: Duration) {
        let step = (length / BUCKETS as u32).max(Duration::from_nanos(1));
        let began = self.newest_began.get_or_insert(now);
        let steps = ((now - *began).as_nanos() / step.as_nanos()).min(BUCKETS as u128) as usize;
        *began = if steps == BUCKETS { now } else { *began + step * steps as u32 };
        self.buckets.rotate_right(steps);
        self.buckets[..steps].fill(Bucket::default());

        let newest = &mut self.buckets[0];
        newest.calls = newest.calls.saturating_add(1);
        newest.failures = newest.failures.saturating_add(failed.into());
    }

    fn is_failing(&self, config: &Config) -> bool {
        let calls: f64 = self.buckets.iter().map(|it| f64::from(it.calls)).sum();
        let failures: f64 = self.buckets.iter().map(|it| f64::from(it.failures)).sum();
        calls >= config.min_calls.into()
            && config.failure_ratio.is_some_and(|ratio| failures / calls >= ratio)
    }
}
