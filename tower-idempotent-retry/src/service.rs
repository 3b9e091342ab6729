use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Request, Response};
use pin_project_lite::pin_project;
use thread_local::ThreadLocal;
use tower_outbound_core::internal::{Answer, Call, Forward, Leg, Next, Role, Spare, Waiting};
use tower_outbound_core::{Error, HttpBody, HttpService, RequestBody, ResponseBody};
use tower_service::Service;

use crate::attempts::{Attempt, Attempts};
use crate::first::{First, Sequel};
use crate::routes::Routes;

/// The service made by [`IdempotentRetryLayer`](crate::IdempotentRetryLayer).
///
/// It is always ready: each attempt makes the inner service ready for itself.
#[derive(Clone, Debug)]
pub struct IdempotentRetry<S: Send> {
    inner: Next<S>,
    shared: Arc<Shared<S>>,
}

#[derive(Debug)]
struct Shared<S: Send> {
    routes: Arc<Routes>,
    /// One for each thread, since every call counts a reference to it.
    means: ThreadLocal<Arc<Means<S>>>,
}

/// What a call needs for further attempts.
#[derive(Debug)]
pub(crate) struct Means<S> {
    pub(crate) routes: Arc<Routes>,
    pub(crate) spare: Spare<Next<S>>,
}

impl<S: HttpService> IdempotentRetry<S> {
    tower_outbound_core::always_ready!();

    pub(crate) fn new(inner: S, routes: Arc<Routes>) -> Self {
        let inner = Next::new::<Self>(Role::Retry, inner);
        Self { inner, shared: Arc::new(Shared { routes, means: ThreadLocal::new() }) }
    }

    #[inline]
    fn means(&self) -> Arc<Means<S>> {
        let Shared { routes, means } = &*self.shared;
        let make = || Means { routes: routes.clone(), spare: Spare::new(self.inner.clone()) };
        means.get_or(|| Arc::new(make())).clone()
    }

    #[inline(never)]
    fn begin_in_own_record(
        &mut self,
        leg: Leg,
        first: First,
        request: Request<RequestBody>,
    ) -> Waiting {
        leg.defer(request, |_, mut request| {
            let call = Call::of(&request).clone();
            let leg = Leg::attempt(&call, &mut request);
            let attempt = Attempt::send(leg, &mut self.inner, request);
            Attempts::new(first, &call, self.means()).begin_with(call, attempt)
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
        let first = First::prepare(&self.shared.routes, &mut request);
        if first.needs_own_record {
            let forward = leg.into_forward(self.begin_in_own_record(leg, first, request));
            return ResponseFuture { forward, first: None };
        }
        let first = Some((first, self.means()));
        ResponseFuture { forward: leg.forward(&mut self.inner, request), first }
    }
}

pin_project! {
    /// The future of [`IdempotentRetry`].
    #[must_use = "futures do nothing unless polled"]
    pub struct ResponseFuture<S: HttpService> {
        #[pin]
        forward: Forward<S::Future>,
        first: Option<(First, Arc<Means<S>>)>,
    }
}

impl<S: HttpService> ResponseFuture<S> {
    /// Replaces the first answer, in `polled`, with the work that is to follow it, if there is any.
    #[inline(never)]
    fn judge(
        mut forward: Pin<&mut Forward<S::Future>>,
        (first, means): (First, Arc<Means<S>>),
        polled: &mut Poll<Answer>,
        cx: &mut Context<'_>,
    ) {
        let Poll::Ready(answer) = mem::replace(polled, Poll::Pending) else { return };
        let reason = match forward.guard(&answer, || first.sequel(&means.routes, &answer)) {
            Sequel::None => return *polled = Poll::Ready(answer),
            Sequel::Buffer => None,
            Sequel::Retry(reason) => Some(reason),
        };
        forward.as_mut().defer(answer, |call, answer| {
            Attempts::new(first, &call, means).continue_after(call, answer, reason)
        });
        *polled = forward.poll_answer(cx);
    }
}

impl<S: HttpService> Future for ResponseFuture<S> {
    type Output = Result<Response<ResponseBody>, Error>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let mut polled = this.forward.as_mut().poll_answer(cx);
        if let Poll::Ready(answer) = &polled {
            if let Some(first) = this.first.take_if(|(first, _)| !first.accepts(answer)) {
                Self::judge(this.forward.as_mut(), first, &mut polled, cx);
            }
            *this.first = None;
        }
        if let Poll::Ready(answer) = &mut polled {
            this.forward.conclude(answer);
        }
        polled
    }
}

impl<S: HttpService> std::fmt::Debug for ResponseFuture<S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.forward.fmt(f)
    }
}
