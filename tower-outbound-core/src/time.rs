//! Time arithmetic that cannot panic.

use std::fmt;
use std::time::Duration;

use tokio::time::Instant;

/// Longer waits are treated as this long, which every platform's clock can represent.
const FAR_FUTURE: Duration = Duration::from_secs(30 * 365 * 24 * 3600);

/// `start + wait`, saturating.
#[inline]
pub fn after(start: Instant, wait: Duration) -> Instant {
    start + wait.min(FAR_FUTURE)
}

#[inline]
pub(crate) fn nanos(duration: Duration) -> u64 {
    (duration.as_secs().saturating_mul(1_000_000_000))
        .saturating_add(duration.subsec_nanos().into())
}

/// Displays a measured duration with one decimal.
#[derive(Clone, Copy, Debug)]
pub struct Brief(pub Duration);

impl fmt::Display for Brief {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{:.1?}", self.0))
    }
}
