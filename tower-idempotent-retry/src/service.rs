use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_outbound_core::internal::{Answer, Call, Forward, Leg, Next, Role, Spare};
use tower_outbound_core::{Error, HttpBody, HttpService, RequestBody, ResponseBody};
use tower_service::Service;

use crate::attempts::Attempts;
use crate::first::{First, Sequel};
use crate::routes::Routes;

/// The service made by [`IdempotentRetryLayer`](crate::IdempotentRetryLayer).
///
/// It is always ready: each attempt makes the inner service ready for itself.
#[derive(Clone, Debug)]
pub struct IdempotentRetry<S> {
    inner: Next<S>,
    shared: Arc<Shared<S>>,
}

#[derive(Debug)]
pub(crate) struct Shared<S> {
    pub(crate) routes: Arc<Routes>,
    pub(crate) spare: Spare<S>,
}

impl<S: HttpService> IdempotentRetry<S> {
    tower_outbound_core::always_ready!();

    pub(crate) fn new(inner: S, routes: Arc<Routes>) -> Self {
        let shared = Arc::new(Shared { routes, spare: Spare::new(&inner) });
        Self { inner: Next::new::<Self>(Role::Retry, inner), shared }
    }

    #[inline(never)]
    fn begin_in_own_record(
        &mut self,
        leg: Leg,
        first: First,
        request: Request<RequestBody>,
    ) -> Forward<S::Future> {
        leg.defer(request, |leg, request| {
            let call = leg.into_call();
            let attempt = Leg::attempt(&call, &request).send(self.inner.service(), request);
            Attempts::new(first, &call, self.shared.clone()).begin_with(call, attempt)
        })
    }
}

impl<S: HttpService, B: HttpBody> Service<Request<B>> for IdempotentRetry<S> {
    type Response = Response<ResponseBody>;
    type Error = Error;
    type Future = ResponseFuture<S>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    #[inline(always)]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let mut request = Call::carrier(request);
        let leg = Leg::join(&mut request, Role::Retry, &self.shared.routes.sites);
        let first = First::prepare(&self.shared.routes, leg.call(), &mut request);
        if first.needs_own_record {
            let forward = self.begin_in_own_record(leg, first, request);
            return ResponseFuture { forward, first: None };
        }
        let first = Some((first, self.shared.clone()));
        ResponseFuture { forward: leg.forward(&mut self.inner, request), first }
    }
}

pin_project! {
    /// The future of [`IdempotentRetry`].
    #[must_use = "futures do nothing unless polled"]
    pub struct ResponseFuture<S: HttpService> {
        #[pin]
        forward: Forward<S::Future>,
        first: Option<(First, Arc<Shared<S>>)>,
    }
}

impl<S: HttpService> ResponseFuture<S> {
    #[cold]
    fn carry_on(
        mut self: Pin<&mut Self>,
        polled: &mut Poll<Answer>,
        reason: Option<&'static str>,
        cx: &mut Context<'_>,
    ) {
        let mut this = self.as_mut().project();
        if let (Poll::Ready(answer), Some((first, shared))) =
            (mem::replace(polled, Poll::Pending), this.first.take())
        {
            this.forward.as_mut().defer(answer, |call, answer| {
                Attempts::new(first, &call, shared).continue_after(call, answer, reason)
            });
            *polled = this.forward.poll_answer(cx);
        }
    }
}

impl<S: HttpService> Future for ResponseFuture<S> {
    type Output = Result<Response<ResponseBody>, Error>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.as_mut().project();
        let mut polled = this.forward.as_mut().poll_answer(cx);
        if let (Poll::Ready(answer), Some((first, shared))) = (&polled, &*this.first) {
            if first.has_classifier {
                this.forward.hold(answer);
            }
            match first.sequel(&shared.routes, answer) {
                Sequel::None => *this.first = None,
                Sequel::Buffer => self.as_mut().carry_on(&mut polled, None, cx),
                Sequel::Retry(reason) => self.as_mut().carry_on(&mut polled, Some(reason), cx),
            }
        }
        if let Poll::Ready(answer) = &mut polled {
            self.project().forward.conclude(answer);
        }
        polled
    }
}

impl<S: HttpService> std::fmt::Debug for ResponseFuture<S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.forward.fmt(f)
    }
}
