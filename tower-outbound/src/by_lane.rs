//! Sends a request to the layers of its lane, if that lane has settings of its own.

#![allow(unreachable_pub, reason = "its types are part of `Outbound`")]

use std::sync::Arc;
use std::task::{Context, Poll};

use http::Request;
use tower_outbound_core::RequestBody;
use tower_outbound_core::kit::Resolved;
use tower_service::Service;

/// A route's lanes in order: the path prefix of each, and its place among the services.
pub(crate) type Prefixes = Vec<(Arc<str>, usize)>;

/// The services must be always ready, as ours are.
#[derive(Clone, Debug)]
pub struct ByLane<S> {
    pub(crate) default: S,
    pub(crate) lanes: Vec<S>,
    pub(crate) prefixes: Option<Arc<Resolved<Prefixes>>>,
}

impl<S: Service<Request<RequestBody>>> Service<Request<RequestBody>> for ByLane<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    #[inline(always)]
    fn call(&mut self, request: Request<RequestBody>) -> S::Future {
        let lane = self.prefixes.as_ref().and_then(|prefixes| {
            let own = prefixes.get(&request.body().call()?.route(request.uri()));
            Some(own.iter().find(|(prefix, _)| request.uri().path().starts_with(&**prefix))?.1)
        });
        lane.map_or(&mut self.default, |index| &mut self.lanes[index]).call(request)
    }
}
