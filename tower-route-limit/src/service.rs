use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_outbound_core::internal::{Call, Forward, Handle, Leg, Role, Spare};
use tower_outbound_core::{BoxError, Error, HttpBody, HttpService, RequestBody, ResponseBody};
use tower_service::Service;

use crate::queue::{Admission, Queue};
use crate::routes::Routes;

/// The service made by [`RouteLimitLayer`](crate::RouteLimitLayer).
///
/// It is always ready, since it cannot know a call's route in `poll_ready`. A call takes its slot
/// or its place in the queue in `call`, and makes the inner service ready once it has the slot.
#[derive(Clone, Debug)]
pub struct RouteLimit<S> {
    inner: S,
    shared: Arc<Shared<S>>,
}

#[derive(Debug)]
struct Shared<S> {
    routes: Arc<Routes>,
    spare: Spare<S>,
}

impl<S: HttpService> RouteLimit<S> {
    tower_outbound_core::always_ready!();

    pub(crate) fn new(inner: S, routes: Arc<Routes>) -> Self {
        Self { shared: Arc::new(Shared { routes, spare: Spare::new(&inner) }), inner }
    }

    #[inline(never)]
    fn enqueue(
        &self,
        leg: Leg,
        queue: Arc<Handle<Queue>>,
        ticket: usize,
        request: Request<RequestBody>,
    ) -> Forward<S::Future> {
        let (waiter, shared) = (leg.share(), self.shared.clone());
        let timeout = queue.timeout_from_now(leg.call());
        leg.defer(async move {
            queue.wait(ticket, waiter.call(), timeout).await?;
            waiter.call().resume()?;
            let forward = waiter.forward(&mut shared.spare.get(), request);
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

    #[inline]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let mut request = Call::carrier(request);
        let leg = Leg::join(&mut request, Role::Limit);
        let queue = self.shared.routes.queue_for(leg.call(), &request);
        let release_at_head = queue.config.release_at_head;
        let forward = match Queue::admit(queue, leg.call()) {
            Admission::Granted => leg.forward(&mut self.inner, request),
            Admission::Queued(queue, ticket) => self.enqueue(leg, queue, ticket, request),
            Admission::Refused(error) => leg.reject(error),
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

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let answer = ready!(this.forward.as_mut().poll(cx));
        if *this.release_at_head {
            this.forward.call().release_slot();
        }
        Poll::Ready(answer)
    }
}
