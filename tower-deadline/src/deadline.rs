use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use pin_project_lite::pin_project;
use tokio::time::Instant;
use tower_outbound_core::kit::{Budget, Expiry, Moment};
use tower_outbound_core::{RequestBody, ResponseBody};

tokio::task_local! {
    static SCOPED: Deadline;
}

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
pub struct Deadline {
    at: Instant,
    /// When the body of a head-only call is due. A server's default does not bind that.
    streams: Option<Instant>,
}

impl Deadline {
    /// The deadline at `instant`.
    pub fn at(instant: impl Into<Instant>) -> Self {
        let at = instant.into();
        Self { at, streams: Some(at) }
    }

    /// The deadline `duration` from now.
    pub fn after(duration: Duration) -> Self {
        Self::at(Moment::now() + duration)
    }

    /// The deadline of the surrounding scope. A spawned task has none until it is given one.
    #[inline]
    pub fn current() -> Option<Self> {
        SCOPED.try_with(|deadline| *deadline).ok()
    }

    /// When the head is due of the call that `body` belongs to, for a layer below the deadline layer.
    pub fn of_request(body: &RequestBody) -> Option<Self> {
        Some(Self::at(body.call()?.budget()?.head_by.at))
    }

    /// When the last byte of `body` is due.
    pub fn of_response(body: &ResponseBody) -> Option<Self> {
        Some(Self::at(body.call().budget()?.end_by?.at))
    }

    /// When it is.
    pub fn instant(self) -> Instant {
        self.at
    }

    /// The time left, or zero.
    pub fn remaining(self) -> Duration {
        self.at.saturating_duration_since(Instant::now())
    }

    /// Makes the calls in `future` inherit this deadline, or that of an outer scope if it is sooner.
    ///
    /// It does not cancel `future` itself.
    pub fn scope<F: Future>(self, future: F) -> Scoped<F> {
        Scoped { future, deadline: self.within(Self::current()) }
    }

    /// The same, except for the bodies of head-only calls.
    pub(crate) fn sparing_streams(self) -> Self {
        Self { streams: None, ..self }
    }

    pub(crate) fn within(self, outer: Option<Self>) -> Self {
        let Some(outer) = outer else { return self };
        Self {
            at: self.at.min(outer.at),
            streams: self.streams.into_iter().chain(outer.streams).min(),
        }
    }

    pub(crate) fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        SCOPED.sync_scope(self.within(Self::current()), work)
    }

    pub(crate) fn budget(self, now: Moment, head_only: bool) -> Budget {
        let expiry = |at: Instant| Expiry::ending(at.into(), Moment::from(at) - now);
        let end_by = if head_only { self.streams } else { Some(self.at) };
        Budget { head_by: expiry(self.at), end_by: end_by.map(expiry) }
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
