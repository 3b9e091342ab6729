use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Request, Response};
use pin_project_lite::pin_project;
use sync_wrapper::SyncWrapper;
use tower_outbound_connect::ADAPTER;
use tower_outbound_core::internal::Mutex;
use tower_outbound_core::kit::{
    self, Action, Answer, Attempt, Call, Policy, PolicyService, send_attempt,
};
use tower_outbound_core::transport::Adapter;
use tower_outbound_core::{Error, HttpService, RequestBody, ResponseBody};
use tower_service::Service;

use crate::attempts::Attempts;
use crate::routes::Routes;

/// The service made by [`IdempotentRetryLayer`](crate::IdempotentRetryLayer).
///
/// It is always ready: each attempt makes the inner service ready for itself.
pub type IdempotentRetry<S> = PolicyService<Retries, Retrying<S>>;

/// The future of [`IdempotentRetry`].
pub type ResponseFuture<S> = kit::ResponseFuture<Retries, RetryingFuture<S>>;

pub(crate) fn new<S: HttpService>(inner: S, routes: Arc<Routes>) -> IdempotentRetry<S> {
    let spare = Arc::new(Mutex::new(inner.clone()));
    IdempotentRetry::new(Arc::new(Retries), Retrying { inner, spare, routes })
}

/// Stands for the whole call, above its attempts.
#[derive(Debug)]
pub struct Retries;

impl Policy for Retries {
    type State = ();

    #[inline]
    fn before(self: &Arc<Self>, _: &Call, _: &mut Request<RequestBody>) -> Action<()> {
        Action::go(())
    }

    fn adapter(&self) -> Option<&'static Adapter> {
        Some(&ADAPTER)
    }
}

/// Makes the attempts.
#[derive(Clone, Debug)]
pub struct Retrying<S> {
    inner: S,
    spare: Arc<Mutex<S>>,
    routes: Arc<Routes>,
}

impl<S: HttpService> Service<Request<RequestBody>> for Retrying<S> {
    type Response = Response<ResponseBody>;
    type Error = Error;
    type Future = RetryingFuture<S>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    #[inline(always)]
    fn call(&mut self, mut request: Request<RequestBody>) -> RetryingFuture<S> {
        let attempts = Attempts::new(&self.routes, self.spare.clone(), &mut request);
        let attempt = Attempt::first(&attempts.call, attempts.options());
        let future = send_attempt(attempt, request.body().adapter(), &mut self.inner, request);
        match attempts.hedge_delay() {
            None => RetryingFuture::First { future, attempts: Some(attempts) },
            Some(delay) => RetryingFuture::later(attempts.race(delay, future)),
        }
    }
}

pin_project! {
    /// Nearly every call ends with its first attempt, and is spared the box.
    #[project = Projection]
    pub enum RetryingFuture<S: HttpService> {
        First { #[pin] future: kit::ResponseFuture<(), S::Future>, attempts: Option<Attempts<S>> },
        Later { work: SyncWrapper<Pin<Box<dyn Future<Output = Answer> + Send>>> },
    }
}

impl<S: HttpService> RetryingFuture<S> {
    fn later(work: impl Future<Output = Answer> + Send + 'static) -> Self {
        Self::Later { work: SyncWrapper::new(Box::pin(work)) }
    }
}

impl<S: HttpService> Future for RetryingFuture<S> {
    type Output = Answer;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Answer> {
        match self.as_mut().project() {
            Projection::Later { work } => work.get_mut().as_mut().poll(cx),
            Projection::First { future, attempts } => {
                let polled = future.poll(cx);
                let (Poll::Ready(answer), Some(first)) = (&polled, &*attempts) else {
                    return polled;
                };
                let reason = first.retry_reason(answer);
                if reason.is_none() && !first.buffers_response() {
                    return polled;
                }
                if let (Poll::Ready(answer), Some(attempts)) = (polled, attempts.take()) {
                    self.set(Self::later(attempts.continue_after((answer, reason))));
                }
                self.poll(cx)
            }
        }
    }
}

impl<S: HttpService> fmt::Debug for RetryingFuture<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RetryingFuture").finish_non_exhaustive()
    }
}
