//! What the layers ask of the services that they wrap.

use http::{Request, Response};
use tower_service::Service;

use crate::body::{HttpBody, RequestBody};
use crate::error::BoxError;

/// Any HTTP service that the layers can wrap. Implemented automatically.
///
/// A service that is not `Clone` needs tower's `Buffer`. One with a fixed request body type needs
/// an [`AdaptBodyLayer`](crate::AdaptBodyLayer).
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a service that the tower-outbound layers can wrap",
    note = "it must take `Request<RequestBody>`: leave the body type of hyper-util's client to be inferred, or name `RequestBody` there",
    note = "a transport with a fixed body type needs an `AdaptBodyLayer`, and one that is not `Clone` a `Buffer`"
)]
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

#[diagnostic::do_not_recommend]
impl<S, B> HttpService for S
where
    S: Service<Request<RequestBody>, Response = Response<B>> + Clone + Send + 'static,
    S::Error: Into<BoxError> + 'static,
    S::Future: Send + 'static,
    B: HttpBody,
{
    type Body = B;
}
