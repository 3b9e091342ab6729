use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use pin_project_lite::pin_project;
use tokio::time::Instant;
use tower_outbound_core::internal::{Expiry, Moment, deadline_in_scope, with_deadline};
use tower_outbound_core::{RequestBody, ResponseBody};

/// A point in time that no call may outlast, whatever its own timeout says.
///
/// A call inherits one from the surrounding [`scope`](Self::scope), or from its request's
/// extensions.
///
/// ```
/// # use std::time::Duration;
/// use tower_deadline::Deadline;
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// Deadline::after(Duration::from_secs(1))
///     .scope(async {
///         // All calls made here share the one second.
///         assert!(Deadline::current().unwrap().remaining() <= Duration::from_secs(1));
///     })
///     .await;
/// # }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Deadline(Instant);

impl Deadline {
    /// The deadline at `instant`.
    pub fn at(instant: impl Into<Instant>) -> Self {
        Self(instant.into())
    }

    /// The deadline `duration` from now.
    pub fn after(duration: Duration) -> Self {
        Self::at(Moment::now() + duration)
    }

    /// The deadline of the surrounding scope. A spawned task has none until it is given one.
    #[inline]
    pub fn current() -> Option<Self> {
        deadline_in_scope().map(Self)
    }

    /// When the head is due of the call that `body` belongs to, for a layer below the deadline layer.
    pub fn of_request(body: &RequestBody) -> Option<Self> {
        Some(Self::at(body.call()?.budget()?.head_by.at))
    }

    /// When the last byte of `body` is due.
    pub fn of_response(body: &ResponseBody) -> Option<Self> {
        Some(Self::at(body.expires()?))
    }

    /// When it is.
    pub fn instant(self) -> Instant {
        self.0
    }

    /// The time left, or zero.
    pub fn remaining(self) -> Duration {
        self.0.saturating_duration_since(Instant::now())
    }

    /// Makes the calls in `future` inherit this deadline, or that of an outer scope if it is sooner.
    ///
    /// It does not cancel `future` itself.
    pub fn scope<F: Future>(self, future: F) -> Scoped<F> {
        Scoped { future, deadline: self.within_current() }
    }

    fn within_current(self) -> Self {
        Self::current().map_or(self, |outer| outer.min(self))
    }

    pub(crate) fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        with_deadline(self.within_current().0, work)
    }

    pub(crate) fn expiry(self, now: Moment) -> Expiry {
        let at = self.0.into();
        Expiry::ending(at, at - now)
    }
}

pin_project! {
    /// The future of [`Deadline::scope`].
    #[derive(Debug)]
    #[must_use = "futures do nothing unless polled"]
    pub struct Scoped<F> {
        #[pin]
        future: F,
        deadline: Deadline,
    }
}

impl<F: Future> Future for Scoped<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        this.deadline.enter(|| this.future.poll(cx))
    }
}
