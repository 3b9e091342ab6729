//! Points in time, timeouts and a timer, on tokio's clock.

use std::fmt;
use std::num::NonZeroU64;
use std::ops::{Add, Sub};
use std::pin::Pin;
use std::sync::LazyLock;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::runtime::{Handle, Id};
use tokio::time::{Instant, Sleep};

/// Longer waits are treated as this long, which every platform's clock can represent.
const FAR_FUTURE: Duration = Duration::from_secs(30 * 365 * 24 * 3600);

static ORIGIN: LazyLock<Instant> = LazyLock::new(|| std::time::Instant::now().into());

/// Where [`ORIGIN`] lies on the scale. A paused clock may stand before it.
const MIDDLE: u64 = 1 << 63;

/// An [`Instant`] whose arithmetic is quick and cannot panic. It converts with `From`.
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

/// When a timeout runs out, and how long it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Expiry {
    /// When it runs out.
    pub at: Moment,
    nanos: u64,
}

impl Expiry {
    /// A timeout of `length` that begins at `start`.
    #[inline]
    pub fn new(start: Moment, length: Duration) -> Self {
        Self::ending(start + length, length)
    }

    /// A timeout of `length` that runs out at `at`.
    #[inline]
    pub fn ending(at: Moment, length: Duration) -> Self {
        Self { at, nanos: nanos(length) }
    }

    /// How long it is.
    pub fn length(self) -> Duration {
        Duration::from_nanos(self.nanos)
    }
}

/// The time that a call has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    /// When the response head is due. Never later than `end_by`.
    pub head_by: Expiry,
    /// When the last byte is due.
    pub end_by: Option<Expiry>,
}

impl Budget {
    /// One timeout for the head and the body.
    #[inline]
    pub fn whole(expiry: Expiry) -> Self {
        Self { head_by: expiry, end_by: Some(expiry) }
    }

    /// The earlier of each time. Where they are equal, that of `self`.
    #[inline]
    #[must_use]
    pub fn min(self, other: Self) -> Self {
        let earlier = |own: Expiry, other: Expiry| if other.at < own.at { other } else { own };
        let end_by = self.end_by.into_iter().chain(other.end_by).reduce(earlier);
        Self { head_by: earlier(self.head_by, other.head_by), end_by }
    }

    /// Whether the body runs under the same deadline as the head, as that of a stream does not.
    #[inline]
    pub fn covers_body(&self) -> bool {
        self.end_by == Some(self.head_by)
    }
}

/// A timer whose time may move, and which takes no room until it is first needed.
#[derive(Debug, Default)]
pub struct Timer(Option<(Id, Pin<Box<Sleep>>)>);

impl Timer {
    /// Whether there is a runtime for a timer to be set in.
    pub fn is_available() -> bool {
        Handle::try_current().is_ok()
    }

    /// Whether the time that it was last given has come.
    #[inline]
    pub fn is_elapsed(&self) -> bool {
        self.0.as_ref().is_some_and(|(_, sleep)| sleep.is_elapsed())
    }

    /// Ready once it is `at`.
    pub fn poll_until(&mut self, at: Moment, cx: &mut Context<'_>) -> Poll<()> {
        let at = at.into();
        // The runtime that it was set on may have stopped.
        self.0.take_if(|(own, _)| Handle::try_current().is_ok_and(|now| now.id() != *own));
        let set = || (Handle::current().id(), Box::pin(tokio::time::sleep_until(at)));
        let (_, sleep) = self.0.get_or_insert_with(set);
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
