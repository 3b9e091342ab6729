//! The settings of one route, and how they judge a call.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tower_outbound_core::kit::{Health, Outcome};

/// What one call says about its route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The upstream is serving.
    Success,
    /// It is not.
    Failure,
    /// Nothing: the call is not counted.
    Ignore,
}

impl Verdict {
    /// The default: transport errors, timeouts, 502 to 504, `UNAVAILABLE` and `DEADLINE_EXCEEDED`
    /// are failures, and any other answer is a success.
    pub fn of(outcome: &Outcome) -> Self {
        match outcome.health() {
            Health::Unavailable => Self::Failure,
            Health::Unknown => Self::Ignore,
            _ => Self::Success,
        }
    }
}

#[derive(Clone)]
pub(crate) struct Classifier(pub(crate) Arc<dyn Fn(&Outcome) -> Verdict + Send + Sync>);

impl fmt::Debug for Classifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("function")
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Config {
    /// `None` while the breaker is off.
    pub(crate) failure_ratio: Option<f64>,
    pub(crate) window: Duration,
    pub(crate) min_calls: u32,
    pub(crate) trial_interval: Duration,
    pub(crate) trials: u32,
    pub(crate) slow_call: Option<Duration>,
    pub(crate) classifier: Classifier,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            failure_ratio: None,
            window: Duration::from_secs(10),
            min_calls: 20,
            trial_interval: Duration::from_secs(1),
            trials: 3,
            slow_call: None,
            classifier: Classifier(Arc::new(Verdict::of)),
        }
    }
}

impl Config {
    pub(crate) fn is_on(&self) -> bool {
        self.failure_ratio.is_some()
    }

    /// Judges a call that the breaker let through.
    pub(crate) fn judge(&self, outcome: &Outcome) -> Verdict {
        let Some(sent_at) = outcome.sent_at else { return Verdict::Ignore };
        let to_head = outcome.head_at.unwrap_or(outcome.now) - sent_at;
        if self.slow_call.is_some_and(|limit| to_head > limit) {
            return Verdict::Failure;
        }
        if outcome.health() == Health::Unknown {
            return Verdict::Ignore;
        }
        (self.classifier.0)(outcome)
    }
}
