//! When to start a second attempt beside a first that is slow.

use std::time::Duration;

use tower_outbound_core::InvalidSetting;
use tower_outbound_core::kit::or_panic;

/// When to start a second attempt beside a slow first one. The first good answer wins.
///
/// A hedge counts as an attempt, spends the retry budget, and takes a free slot or none.
///
/// ```
/// use tower_idempotent_retry::{Hedge, IdempotentRetryLayer};
///
/// let retry = IdempotentRetryLayer::new().hedge(Hedge::at_percentile(96.0));
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Hedge {
    pub(crate) delay: Delay,
    pub(crate) keyed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Delay {
    Fixed(Duration),
    Quantile(f64),
}

impl Hedge {
    /// Hedges a call that has had no answer for `delay`.
    pub fn after(delay: Duration) -> Self {
        Self { delay: Delay::Fixed(delay), keyed: false }
    }

    /// Hedges a call that has taken longer than `percentile` of its route's last 1,024. With 96,
    /// about 4% of calls are hedged.
    ///
    /// # Panics
    ///
    /// If `percentile` is not at least 50 and below 100.
    #[track_caller]
    pub fn at_percentile(percentile: f64) -> Self {
        or_panic(Self::try_at_percentile(percentile))
    }

    /// [`at_percentile`](Self::at_percentile), with an error in place of the panic.
    pub fn try_at_percentile(percentile: f64) -> Result<Self, InvalidSetting> {
        if !(50.0..100.0).contains(&percentile) {
            return Err(InvalidSetting::new(
                "hedge.percentile",
                "must be at least 50 and below 100",
            ));
        }
        Ok(Self { delay: Delay::Quantile(percentile / 100.0), keyed: false })
    }

    /// Hedges requests with an idempotency key too. The server must then cope with two requests
    /// that have one key at the same time.
    pub fn keyed(self, keyed: bool) -> Self {
        Self { keyed, ..self }
    }
}
