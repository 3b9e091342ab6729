//! What the layers ask of the services and bodies that they wrap.

use std::any::TypeId;
use std::fmt;

use http::{Request, Response};
use http_body::Body;
use tower_service::Service;

use crate::sync::Mutex;
use crate::{RequestBody, ResponseBody};

/// Any error that can cross threads.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Any body that can cross threads. Implemented automatically.
pub trait HttpBody: Body<Error: Into<BoxError>> + Send + 'static {}

impl<B: Body<Error: Into<BoxError>> + Send + 'static> HttpBody for B {}

/// Any HTTP service that the layers can wrap. Implemented automatically.
///
/// A service that is not `Clone` needs tower's `Buffer`. One with a fixed request body type needs
/// an [`AdaptBodyLayer`](crate::AdaptBodyLayer).
pub trait HttpService:
    Service<
        Request<RequestBody>,
        Response = Response<<Self as HttpService>::Body>,
        Error: Into<BoxError> + 'static,
        Future: Send + 'static,
    > + Clone
    + Send
    + 'static
{
    /// The body of its responses.
    type Body: HttpBody;
}

impl<S, B> HttpService for S
where
    S: Service<Request<RequestBody>, Response = Response<B>> + Clone + Send + 'static,
    S::Error: Into<BoxError> + 'static,
    S::Future: Send + 'static,
    B: HttpBody,
{
    type Body = B;
}

/// Defines `ready` on a service that takes any request body.
#[doc(hidden)]
#[macro_export]
macro_rules! always_ready {
    () => {
        /// Does what `ServiceExt::ready` does, without needing the request's type to be named.
        pub async fn ready(&mut self) -> Result<&mut Self, $crate::Error> {
            Ok(self)
        }
    };
}

/// A service that is cloned only when it is needed, as by a call that queues or retries.
pub struct Spare<S>(Mutex<S>);

impl<S> Spare<S> {
    /// Keeps `service`.
    pub fn new(service: S) -> Self {
        Self(Mutex::new(service))
    }
}

impl<S: Clone> Spare<S> {
    /// A clone that has not been made ready.
    pub fn get(&self) -> S {
        self.0.lock().clone()
    }
}

impl<S> fmt::Debug for Spare<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Spare")
    }
}

/// Whether a service that answers with `B` is, or wraps, one of our layers.
#[inline(always)]
pub(crate) fn is_our_body<B: 'static>() -> bool {
    TypeId::of::<B>() == TypeId::of::<ResponseBody>()
}
