//! The tower layer and service that drive a policy.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use castaway::cast;
use http::header::CONTENT_TYPE;
use http::{Method, Request, Response};
use tower_layer::Layer;
use tower_service::Service;

use crate::attempt::Attempt;
use crate::body::{HttpBody, RequestBody, ResponseBody};
use crate::call::{Call, Kind};
use crate::error::Error;
use crate::future::{LayerCall, ResponseFuture};
use crate::policy::{Choice, Policy};
use crate::record::Purpose;
use crate::router::Router;
use crate::send;
use crate::service::HttpService;
use crate::time::Moment;
use crate::watch::Adapter;

/// A [`Policy`] as a tower layer. Its clones and all their services share the policy.
#[derive(Debug)]
pub struct PolicyLayer<P>(Arc<P>);

impl<P: Policy> PolicyLayer<P> {
    /// Drives `policy`.
    pub fn new(policy: P) -> Self {
        Self(Arc::new(policy))
    }
}

impl<P> Clone for PolicyLayer<P> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<P: Policy, S: HttpService> Layer<S> for PolicyLayer<P> {
    type Service = PolicyService<P, S>;

    fn layer(&self, inner: S) -> Self::Service {
        PolicyService::new(self.0.clone(), inner)
    }
}

/// The service of every layer. It takes any request body.
///
/// It is always ready, since it cannot know a call's route in `poll_ready`. It makes the inner
/// service ready for each call, as part of that call.
pub struct PolicyService<P, S> {
    inner: S,
    shared: Arc<(Arc<P>, Router)>,
}

impl<P: Policy, S> PolicyService<P, S> {
    /// Puts `policy` around `inner`.
    pub fn new(policy: Arc<P>, inner: S) -> Self {
        Self { inner, shared: Arc::new((policy, Router::default())) }
    }

    /// The inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// Does what `ServiceExt::ready` does, without needing the request's type to be named.
    pub async fn ready(&mut self) -> Result<&mut Self, Error> {
        Ok(self)
    }
}

impl<P, S: Clone> Clone for PolicyService<P, S> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), shared: self.shared.clone() }
    }
}

impl<P, S: fmt::Debug> fmt::Debug for PolicyService<P, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(std::any::type_name::<P>()).field("inner", &self.inner).finish()
    }
}

impl<P: Policy, S: HttpService, B: HttpBody> Service<Request<B>> for PolicyService<P, S> {
    type Response = Response<ResponseBody>;
    type Error = Error;
    type Future = ResponseFuture<P, S::Future>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    #[inline(always)]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (policy, router) = &*self.shared;
        let mut request =
            cast!(request, Request<RequestBody>).unwrap_or_else(|it| it.map(RequestBody::wrap));
        let layer = join(&mut request, router, policy.adapter());
        let action = policy.before(layer.call(), &mut request);
        ResponseFuture::new(layer, action.0, &mut self.inner, request)
    }
}

/// Sends `request` to `inner` as `attempt`, for a layer that makes several.
///
/// `adapter` is that of the original request, from [`RequestBody::adapter`].
#[inline(always)]
pub fn send_attempt<S: HttpService>(
    attempt: Attempt,
    adapter: Option<&'static Adapter>,
    inner: &mut S,
    mut request: Request<RequestBody>,
) -> ResponseFuture<(), S::Future> {
    let layer = pass_down(attempt.0, request.body_mut(), adapter);
    ResponseFuture::new(layer, Choice::Go(()), inner, request)
}

/// Joins the call that `request` carries, or begins one.
fn join(
    request: &mut Request<RequestBody>,
    router: &Router,
    own: Option<&'static Adapter>,
) -> LayerCall {
    let adapter = request.body().adapter.into_iter().chain(own).max_by_key(|it| it.priority);
    let call = if request.body().is_sent {
        nest(request.body_mut())
    } else if let Some(Attempt(call)) = request.body_mut().attempt.take() {
        call
    } else {
        let call = Call::new(router.find(request.uri()), kind_of(request));
        send::inherit(&call);
        call
    };
    pass_down(call, request.body_mut(), adapter)
}

#[inline]
fn pass_down(call: Call, body: &mut RequestBody, adapter: Option<&'static Adapter>) -> LayerCall {
    (body.attempt, body.adapter) = (Some(Attempt(call.below())), adapter);
    LayerCall::new(call, adapter)
}

/// A layer above took what lies in between for the transport. Its attempt now only wraps ours.
#[cold]
fn nest(body: &mut RequestBody) -> Call {
    let outer = body.attempt.clone().expect("set before it was sent");
    // Wrapped once more, so that both attempts see the upload.
    *body = RequestBody::wrap(std::mem::take(body));
    let mut state = outer.lock();
    let wrapper = &mut state[outer.at];
    wrapper.purpose = Purpose::Wrapper;
    let (options, since) = (wrapper.options, wrapper.since.take());
    let at = state.open(outer.at, since.unwrap_or_else(Moment::now));
    state[at].options = options;
    Call { shared: outer.shared.clone(), at, root: at.depth }
}

#[inline]
fn kind_of(request: &Request<RequestBody>) -> Kind {
    const GRPC: &[u8] = b"application/grpc";
    let is_grpc = request.method() == Method::POST
        && (request.headers().get(CONTENT_TYPE))
            .and_then(|value| value.as_bytes().trim_ascii_start().get(..GRPC.len()))
            .is_some_and(|prefix| prefix.eq_ignore_ascii_case(GRPC));
    #[cfg(feature = "tonic")]
    if is_grpc
        && (request.body().is_tonics
            || request.extensions().get::<tonic::GrpcMethod<'_>>().is_some())
    {
        return Kind::Tonic;
    }
    if is_grpc { Kind::Grpc } else { Kind::Http }
}
