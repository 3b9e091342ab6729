//! A usual stack or an extended one, so that a layer which is off is not in the stack at all.

#![allow(unreachable_pub, reason = "its types are part of `Outbound`")]

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use http::Request;
use pin_project_lite::pin_project;
use sync_wrapper::SyncWrapper;
use tower_outbound_core::kit::Answer;
use tower_outbound_core::{Error, RequestBody, ResponseBody};
use tower_service::Service;

/// Both must be always ready, as our services are.
#[derive(Clone, Debug)]
pub enum Either<A, B> {
    Usual(A),
    Extended(B),
}

impl<A, B> Service<Request<RequestBody>> for Either<A, B>
where
    A: Service<Request<RequestBody>, Response = http::Response<ResponseBody>, Error = Error>,
    B: Service<Request<RequestBody>, Response = A::Response, Error = Error, Future: Send + 'static>,
{
    type Response = A::Response;
    type Error = Error;
    type Future = EitherFuture<A::Future>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    #[inline(always)]
    fn call(&mut self, request: Request<RequestBody>) -> Self::Future {
        match self {
            Self::Usual(service) => EitherFuture::Usual { future: service.call(request) },
            Self::Extended(service) => EitherFuture::Extended { future: boxed(service, request) },
        }
    }
}

type Boxed = SyncWrapper<Pin<Box<dyn Future<Output = Answer> + Send>>>;

#[inline(never)]
fn boxed<S: Service<Request<RequestBody>, Future: Future<Output = Answer> + Send + 'static>>(
    service: &mut S,
    request: Request<RequestBody>,
) -> Boxed {
    SyncWrapper::new(Box::pin(service.call(request)))
}

pin_project! {
    #[project = Projection]
    pub enum EitherFuture<F> {
        Usual { #[pin] future: F },
        Extended { future: Boxed },
    }
}

impl<F: Future<Output = Answer>> Future for EitherFuture<F> {
    type Output = Answer;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Answer> {
        match self.project() {
            Projection::Usual { future } => future.poll(cx),
            Projection::Extended { future } => future.get_mut().as_mut().poll(cx),
        }
    }
}

impl<F> fmt::Debug for EitherFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ResponseFuture")
    }
}
