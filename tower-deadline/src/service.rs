use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_outbound_core::internal::{Call, Expiry, Forward, Leg, Moment, PerRoute, Role};
use tower_outbound_core::{BoxError, Error, ErrorKind, HttpBody, HttpService, ResponseBody};
use tower_service::Service;

use crate::config::Plan;
use crate::{Deadline, Timeout, header};

/// The service made by [`DeadlineLayer`](crate::DeadlineLayer).
///
/// It is always ready: the clock starts in `call`, and covers the inner service's readiness.
#[derive(Clone, Debug)]
pub struct DeadlineService<S> {
    inner: S,
    plans: Arc<PerRoute<Plan>>,
    has_connector: bool,
}

impl<S> DeadlineService<S> {
    tower_outbound_core::always_ready!();

    pub(crate) fn new(inner: S, plans: PerRoute<Plan>, has_connector: bool) -> Self {
        Self { inner, plans: Arc::new(plans), has_connector }
    }
}

impl<S: HttpService, B: HttpBody> Service<Request<B>> for DeadlineService<S> {
    type Response = Response<ResponseBody>;
    type Error = Error;
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let mut request = Call::carrier(request);
        let leg = Leg::join(&mut request, Role::Deadline);
        let call = leg.call();
        if self.has_connector {
            call.expect_sockets();
        }
        let now = call.started().unwrap_or_else(Moment::now);
        let (scope, extensions) = (Deadline::current(), request.extensions());
        let inherited = scope.into_iter().chain(extensions.get().copied()).min();
        let mut ceiling = inherited.map(|deadline| deadline.expiry(now));
        if call.is_grpc() {
            // What the caller set with tonic's `set_timeout` spans all attempts too.
            let theirs =
                header::read_grpc(request.headers()).map(|length| Expiry::new(now, length));
            ceiling = Expiry::earliest(ceiling, theirs);
        }
        let plan = self.plans.get(call.route());
        let budget =
            plan.budget(now, extensions.get::<Timeout>(), ceiling, call.budget(), call.is_grpc());
        let expired = budget.head_by.at <= now;
        call.enforce(budget);
        let forward =
            if expired { leg.reject_expired(now) } else { leg.forward(&mut self.inner, request) };
        ResponseFuture { forward, polled: false }
    }
}

pin_project! {
    /// The future of [`DeadlineService`].
    #[derive(Debug)]
    #[must_use = "futures do nothing unless polled"]
    pub struct ResponseFuture<F> {
        #[pin]
        forward: Forward<F>,
        polled: bool,
    }
}

impl<F, B, E> Future for ResponseFuture<F>
where
    F: Future<Output = Result<Response<B>, E>>,
    B: HttpBody,
    E: Into<BoxError> + 'static,
{
    type Output = Result<Response<ResponseBody>, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        // The first poll may be in a scope that `call` was not in, as it is behind a `Buffer`.
        if !std::mem::replace(this.polled, true)
            && let Some(deadline) = Deadline::current()
            && let Some(budget) = this.forward.call().budget()
            && budget.end_by.is_none_or(|known| deadline.instant() < known.at.into())
        {
            this.forward.call().tighten(deadline.expiry(Moment::now()));
        }
        let Poll::Ready(mut answer) = this.forward.as_mut().poll_answer(cx) else {
            this.forward.call().wake_on_expiry(cx.waker());
            return Poll::Pending;
        };
        // A peer that was told the deadline gives up at the same moment. Whichever timer wins, the
        // caller sees ours.
        let call = this.forward.call();
        if answer.as_ref().is_err_and(|error| error.kind() != ErrorKind::DeadlineExceeded) {
            call.expire_if_due(Moment::now());
        }
        if call.is_over() {
            answer = Err(call.ended_error());
        }
        Poll::Ready(this.forward.conclude(answer))
    }
}
