use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_outbound_core::internal::{Call, Forward, Leg, Next, Role, Spare, Waiting};
use tower_outbound_core::{BoxError, Error, HttpBody, HttpService, RequestBody, ResponseBody};
use tower_service::Service;

use crate::queue::Denial;
use crate::routes::Routes;
use crate::waiter::Waiter;

/// The service made by [`RouteLimitLayer`](crate::RouteLimitLayer).
///
/// It is always ready, since it cannot know a call's route in `poll_ready`. A call takes its slot
/// or its place in the queue in `call`, and makes the inner service ready once it has the slot.
#[derive(Clone, Debug)]
pub struct RouteLimit<S> {
    inner: Next<S>,
    shared: Arc<Shared<S>>,
}

#[derive(Debug)]
struct Shared<S> {
    routes: Arc<Routes>,
    spare: Spare<Next<S>>,
}

impl<S: HttpService> RouteLimit<S> {
    tower_outbound_core::always_ready!();

    pub(crate) fn new(inner: S, routes: Arc<Routes>) -> Self {
        let inner = Next::new::<Self>(Role::Limit, inner);
        Self { shared: Arc::new(Shared { routes, spare: Spare::new(inner.clone()) }), inner }
    }

    #[inline(never)]
    fn keep_back(&self, leg: Leg, denial: Denial, request: Request<RequestBody>) -> Waiting {
        let (own, ticket) = match denial {
            Denial::Queued(own, ticket) => (own, ticket),
            Denial::Refused(error) => return leg.reject(request, error),
        };
        let (shared, call) = (self.shared.clone(), Call::of(&request));
        let waiter = Waiter::new(shared.routes.queue_of(call, &own), call, ticket);
        leg.defer(request, |leg, request| async move {
            let call = Call::of(&request);
            waiter.wait(shared.routes.queue_of(call, &own), call).await?;
            call.resume()?;
            let forward = leg.forward(&mut shared.spare.get(), request);
            forward.await
        })
    }
}

impl<S: HttpService, B: HttpBody> Service<Request<B>> for RouteLimit<S> {
    type Response = Response<ResponseBody>;
    type Error = Error;
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    #[inline(always)]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let mut request = Call::carrier(request);
        let leg = Leg::join(&mut request, Role::Limit, &self.shared.routes.sites);
        let (denial, release_at_head) = self.shared.routes.admit(&mut request);
        let forward = match denial {
            None => leg.forward(&mut self.inner, request),
            Some(denial) => leg.into_forward(self.keep_back(leg, denial, request)),
        };
        ResponseFuture { forward, release_at_head }
    }
}

pin_project! {
    /// The future of [`RouteLimit`]. Dropping it gives up the call's place or slot.
    #[derive(Debug)]
    #[must_use = "futures do nothing unless polled"]
    pub struct ResponseFuture<F> {
        #[pin]
        forward: Forward<F>,
        release_at_head: bool,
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
        let mut polled = this.forward.as_mut().poll_answer(cx);
        if let Poll::Ready(answer) = &mut polled {
            if *this.release_at_head {
                Call::of_answer(answer).release_slot();
            }
            this.forward.conclude(answer);
        }
        polled
    }
}
