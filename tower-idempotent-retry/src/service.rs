use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_outbound_core::internal::{Call, Forward, Leg, Role, Spare};
use tower_outbound_core::{Error, HttpBody, HttpService, ResponseBody};
use tower_service::Service;

use crate::attempts::Attempts;
use crate::routes::Routes;

/// The service made by [`IdempotentRetryLayer`](crate::IdempotentRetryLayer).
///
/// It is always ready: each attempt makes the inner service ready for itself.
#[derive(Clone, Debug)]
pub struct IdempotentRetry<S> {
    inner: S,
    shared: Arc<Shared<S>>,
}

#[derive(Debug)]
pub(crate) struct Shared<S> {
    routes: Arc<Routes>,
    pub(crate) spare: Spare<S>,
}

impl<S: HttpService> IdempotentRetry<S> {
    tower_outbound_core::always_ready!();

    pub(crate) fn new(inner: S, routes: Arc<Routes>) -> Self {
        Self { shared: Arc::new(Shared { routes, spare: Spare::new(&inner) }), inner }
    }
}

impl<S: HttpService, B: HttpBody> Service<Request<B>> for IdempotentRetry<S> {
    type Response = Response<ResponseBody>;
    type Error = Error;
    type Future = ResponseFuture<S>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let mut request = Call::carrier(request);
        let leg = Leg::join(&mut request, Role::Retry);
        let route = self.shared.routes.route_for(leg.call(), &request);
        let attempts = Attempts::new(leg.call(), &mut request, route, self.shared.clone());
        if attempts.need_own_records(leg.call()) {
            let first = Leg::attempt(leg.call(), &mut request).forward(&mut self.inner, request);
            let work = attempts.begin_with(leg.call().clone(), first);
            return ResponseFuture { forward: leg.defer(work), attempts: None };
        }
        ResponseFuture { forward: leg.forward(&mut self.inner, request), attempts: Some(attempts) }
    }
}

pin_project! {
    /// The future of [`IdempotentRetry`].
    #[must_use = "futures do nothing unless polled"]
    pub struct ResponseFuture<S: HttpService> {
        #[pin]
        forward: Forward<S::Future>,
        // Held while the first attempt runs, which for nearly every call is the only one.
        attempts: Option<Attempts<S>>,
    }
}

impl<S: HttpService> Future for ResponseFuture<S> {
    type Output = Result<Response<ResponseBody>, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        loop {
            let answer = ready!(this.forward.as_mut().poll_answer(cx));
            let call = this.forward.call();
            match this.attempts.take_if(|attempts| attempts.may_follow(call, &answer)) {
                Some(attempts) => {
                    let work = attempts.continue_after(call.clone(), answer);
                    this.forward.as_mut().defer(work);
                }
                None => {
                    *this.attempts = None;
                    return Poll::Ready(this.forward.conclude(answer));
                }
            }
        }
    }
}

impl<S: HttpService> std::fmt::Debug for ResponseFuture<S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.forward.fmt(f)
    }
}
