use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_outbound_core::internal::{Call, Forward, Leg, Next, Role};
use tower_outbound_core::{BoxError, Error, HttpBody, HttpService, ResponseBody};
use tower_service::Service;

use crate::registry::Registry;
use crate::server_timing::server_time;
use crate::span::CallSpan;

/// The request layer of [`PoolMetrics`](crate::PoolMetrics).
#[derive(Clone, Debug)]
pub struct PoolMetricsLayer {
    registry: Arc<Registry>,
}

impl PoolMetricsLayer {
    pub(crate) fn new(registry: Arc<Registry>) -> Self {
        Self { registry }
    }
}

impl<S: HttpService> Layer<S> for PoolMetricsLayer {
    type Service = Measured<S>;

    fn layer(&self, inner: S) -> Measured<S> {
        Measured {
            inner: Next::new::<Measured<S>>(Role::Metrics, inner),
            registry: self.registry.clone(),
        }
    }
}

/// The service made by [`PoolMetricsLayer`].
///
/// It is always ready, so that the wait for the inner service is part of the call and is timed.
#[derive(Clone, Debug)]
pub struct Measured<S> {
    inner: Next<S>,
    registry: Arc<Registry>,
}

impl<S> Measured<S> {
    tower_outbound_core::always_ready!();
}

impl<S: HttpService, B: HttpBody> Service<Request<B>> for Measured<S> {
    type Response = Response<ResponseBody>;
    type Error = Error;
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    #[inline(always)]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let mut request = Call::carrier(request);
        let leg = Leg::join(&mut request, Role::Metrics, &self.registry.sites);
        let span = self.registry.observe(&mut request);
        let entered = span.enter();
        let forward = leg.forward(&mut self.inner, request);
        drop(entered);
        ResponseFuture { forward, span }
    }
}

pin_project! {
    /// The future of [`Measured`].
    #[derive(Debug)]
    #[must_use = "futures do nothing unless polled"]
    pub struct ResponseFuture<F> {
        #[pin]
        forward: Forward<F>,
        span: CallSpan,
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
        let mut this = self.project();
        let entered = this.span.enter();
        let mut polled = this.forward.as_mut().poll_answer(cx);
        drop(entered);
        if let Poll::Ready(answer) = &mut polled {
            if let Some(time) = answer.as_ref().ok().and_then(|it| server_time(it.headers())) {
                Call::of_answer(answer).set_server_time(time);
            }
            this.forward.conclude(answer);
        }
        polled
    }
}
