//! Tokio's time as integers, with arithmetic that cannot panic.

use std::fmt;
use std::num::NonZeroU64;
use std::ops::{Add, Sub};
use std::pin::Pin;
use std::sync::LazyLock;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::{Instant, Sleep};

/// Longer waits are treated as this long, which every platform's clock can represent.
const FAR_FUTURE: Duration = Duration::from_secs(30 * 365 * 24 * 3600);

static ORIGIN: LazyLock<Instant> = LazyLock::new(|| std::time::Instant::now().into());

/// Where [`ORIGIN`] lies on the scale. A paused clock may stand before it.
const MIDDLE: u64 = 1 << 63;

/// An [`Instant`] in nanoseconds: half the size, and quick to add, subtract and compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(NonZeroU64);

impl Moment {
    /// The time on tokio's clock, which tests can pause.
    #[inline]
    pub fn now() -> Self {
        Instant::now().into()
    }

    /// The time since then, or zero.
    pub fn elapsed(self) -> Duration {
        Self::now() - self
    }

    #[inline]
    pub(crate) fn nanos_since(self, earlier: Self) -> u64 {
        self.0.get().saturating_sub(earlier.0.get())
    }

    #[inline]
    fn from_nanos(nanos: u64) -> Self {
        Self(NonZeroU64::new(nanos).unwrap_or(NonZeroU64::MIN))
    }
}

impl From<Instant> for Moment {
    #[inline]
    fn from(instant: Instant) -> Self {
        Self::from_nanos(match instant.checked_duration_since(*ORIGIN) {
            Some(later) => MIDDLE.saturating_add(nanos(later)),
            None => MIDDLE.saturating_sub(nanos(*ORIGIN - instant)),
        })
    }
}

impl From<Moment> for Instant {
    fn from(moment: Moment) -> Self {
        let distance = Duration::from_nanos(moment.0.get().abs_diff(MIDDLE));
        match moment.0.get() {
            MIDDLE.. => *ORIGIN + distance,
            _ => ORIGIN.checked_sub(distance).unwrap_or(*ORIGIN),
        }
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    #[inline]
    fn add(self, wait: Duration) -> Self {
        Self(self.0.saturating_add(nanos(wait).min(nanos(FAR_FUTURE))))
    }
}

impl Sub<Duration> for Moment {
    type Output = Self;

    #[inline]
    fn sub(self, time: Duration) -> Self {
        Self::from_nanos(self.0.get().saturating_sub(nanos(time)))
    }
}

impl Sub for Moment {
    type Output = Duration;

    /// Zero if `earlier` is the later one.
    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.nanos_since(earlier))
    }
}

#[inline]
pub(crate) fn nanos(duration: Duration) -> u64 {
    (duration.as_secs().saturating_mul(1_000_000_000))
        .saturating_add(duration.subsec_nanos().into())
}

/// A timer whose time may move, and which takes no room until it is first needed.
#[derive(Debug, Default)]
pub struct Timer(Option<Pin<Box<Sleep>>>);

impl Timer {
    /// Whether there is a runtime for a timer to be set in.
    pub fn is_available() -> bool {
        tokio::runtime::Handle::try_current().is_ok()
    }

    /// Ready once it is `at`.
    pub fn poll_until(&mut self, at: Moment, cx: &mut Context<'_>) -> Poll<()> {
        let at = at.into();
        let sleep = self.0.get_or_insert_with(|| Box::pin(tokio::time::sleep_until(at)));
        if sleep.deadline() != at {
            sleep.as_mut().reset(at);
        }
        sleep.as_mut().poll(cx)
    }
}

/// Displays a measured duration with one decimal.
#[derive(Clone, Copy, Debug)]
pub struct Brief(pub Duration);

impl fmt::Display for Brief {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{:.1?}", self.0))
    }
}
