use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_outbound_core::internal::{Call, Forward, Leg, Next, Role, Spare, call_of};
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
    inner: Next<S>,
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
        let shared = Arc::new(Shared { routes, spare: Spare::new(&inner) });
        Self { inner: Next::new::<Self>(Role::Limit, inner), shared }
    }

    #[inline(never)]
    fn through_gate(
        &mut self,
        mut leg: Leg,
        queue: Arc<Queue>,
        mut request: Request<RequestBody>,
    ) -> Forward<S::Future> {
        leg.hold(&mut request);
        let ticket = match queue.admit(leg.call_mut()) {
            Admission::Granted => return leg.send(self.inner.service(), request),
            Admission::Refused(error) => return leg.reject(request, error),
            Admission::Queued(ticket) => ticket,
        };
        let (shared, timeout) = (self.shared.clone(), queue.timeout_from_now(leg.call()));
        leg.defer(request, |waiter, request| async move {
            queue.wait(ticket, waiter.call(), timeout).await?;
            waiter.call().resume()?;
            let forward = waiter.send(&mut shared.spare.get(), request);
            forward.await
        })
    }
}

/// Gives the call a slot if it can walk in, or else returns its queue. Also says whether the slot
/// is released at the head.
fn walk_in(
    routes: &Routes,
    leg: &mut Leg,
    request: &Request<RequestBody>,
) -> (Option<Arc<Queue>>, bool) {
    let queue = routes.queue_for(leg.call(), request);
    let (release_at_head, limit) = (queue.config.release_at_head, queue.walk_in());
    let own = queue.into_own();
    let Some(limit) = limit else {
        return (Some(own.unwrap_or_else(|| routes.queue(leg.call().route(), 0))), release_at_head);
    };
    leg.call_mut().hold_slot(own.map(|queue| queue as _), None, limit);
    leg.enlist();
    (None, release_at_head)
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
        let mut leg = Leg::join(&mut request, Role::Limit, &self.shared.routes.sites);
        let (queue, release_at_head) = walk_in(&self.shared.routes, &mut leg, &request);
        let forward = match queue {
            None => leg.forward(&mut self.inner, request),
            Some(queue) => self.through_gate(leg, queue, request),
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
                call_of(answer).release_slot();
            }
            this.forward.conclude(answer);
        }
        polled
    }
}
