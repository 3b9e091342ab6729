use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_outbound_core::internal::{
    Answer, Call, Expiry, Forward, Leg, Moment, Next, PerRoute, Role, Sites,
};
use tower_outbound_core::{
    BoxError, Error, ErrorKind, HttpBody, HttpService, RequestBody, ResponseBody,
};
use tower_service::Service;

use crate::config::Plan;
use crate::{Deadline, Timeout, header};

/// The service made by [`DeadlineLayer`](crate::DeadlineLayer).
///
/// It is always ready: the clock starts in `call`, and covers the inner service's readiness.
#[derive(Clone, Debug)]
pub struct DeadlineService<S> {
    inner: Next<S>,
    shared: Arc<Shared>,
}

#[derive(Debug)]
struct Shared {
    plans: PerRoute<Plan>,
    has_connector: bool,
    sites: Sites,
}

impl<S: HttpService> DeadlineService<S> {
    tower_outbound_core::always_ready!();

    pub(crate) fn new(inner: S, plans: PerRoute<Plan>, has_connector: bool) -> Self {
        Self {
            inner: Next::new::<Self>(Role::Deadline, inner),
            shared: Arc::new(Shared { plans, has_connector, sites: Sites::default() }),
        }
    }
}

impl Shared {
    /// Gives the call its budget. Returns the time if that has already run out.
    fn enforce(&self, request: &mut Request<RequestBody>) -> Option<Moment> {
        let call = Call::of(request);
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
        let (plan, own) = (self.plans.get(call.route()), extensions.get::<Timeout>());
        let budget = plan.budget(now, own, ceiling, call.inherited_budget());
        let rules = plan.rules(own, call.is_grpc());
        Call::of_mut(request).enforce(budget, rules);
        (budget.head_by.at <= now).then_some(now)
    }
}

impl<S: HttpService, B: HttpBody> Service<Request<B>> for DeadlineService<S> {
    type Response = Response<ResponseBody>;
    type Error = Error;
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    #[inline(always)]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let mut request = Call::carrier(request);
        let leg = Leg::join(&mut request, Role::Deadline, &self.shared.sites);
        let forward = match self.shared.enforce(&mut request) {
            None => leg.forward(&mut self.inner, request),
            Some(now) => leg.into_forward(leg.reject_expired(request, now)),
        };
        ResponseFuture { forward }
    }
}

pin_project! {
    /// The future of [`DeadlineService`].
    #[derive(Debug)]
    #[must_use = "futures do nothing unless polled"]
    pub struct ResponseFuture<F> {
        #[pin]
        forward: Forward<F>,
    }
}

impl<F, B, E> Future for ResponseFuture<F>
where
    F: Future<Output = Result<Response<B>, E>>,
    B: HttpBody,
    E: Into<BoxError> + 'static,
{
    type Output = Result<Response<ResponseBody>, Error>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut forward = self.project().forward;
        let mut polled = forward.as_mut().poll_answer(cx);
        if let Poll::Ready(answer) = &mut polled {
            if answer.is_err() || Call::of_answer(answer).is_over() {
                prefer_expiry(answer);
            }
            forward.conclude(answer);
        }
        polled
    }
}

/// A peer that was told the deadline gives up at the same moment. Whichever timer wins, the caller
/// sees ours.
#[cold]
fn prefer_expiry(answer: &mut Answer) {
    let call = Call::of_answer(answer).clone();
    if answer.as_ref().is_err_and(|error| error.kind() != ErrorKind::DeadlineExceeded) {
        call.expire_if_due(Moment::now());
    }
    if call.is_over() {
        *answer = Err(call.ended_error().with_call(Some(call)));
    }
}
