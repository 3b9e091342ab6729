//! The four layers around a reqwest client.

mod first_dial;
mod transport;

use std::fmt;
use std::sync::Arc;

use http::Extensions;
use http_body_util::BodyExt;
use reqwest::{IntoUrl, Method, RequestBuilder, Response};
use tower_deadline::Timeout;
use tower_layer::Layer;
use tower_outbound_core::{BoxError, Error};
use tower_pool_metrics::PoolMetrics;
use tower_route_limit::LimitHandle;

use crate::shared_stack::SharedStack;
use crate::{ClientBuilder, OutboundLayer};
use transport::Transport;

/// A reqwest client under the four layers. Build it once and clone it.
///
/// Requests are made with reqwest's own builder and handed to [`send`](Self::send). The builder's
/// own `send` would go around the layers.
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let client = tower_outbound::Client::builder().build_reqwest(reqwest::Client::builder())?;
/// let response = client.send(client.get("http://localhost:8080/items").bearer_auth("token")).await?;
/// println!("{} from {}", response.status(), response.url());
/// # Ok(()) }
/// ```
///
/// reqwest hides its sockets, so calls are limited and counted, and sockets are not.
#[derive(Clone)]
pub struct ReqwestClient(Arc<Parts>);

struct Parts {
    client: reqwest::Client,
    layers: OutboundLayer,
    stack: SharedStack<Transport>,
}

impl ClientBuilder {
    /// Builds `reqwest` with its own retries turned off, and puts the layers around it.
    pub fn build_reqwest(self, reqwest: reqwest::ClientBuilder) -> reqwest::Result<ReqwestClient> {
        let client = reqwest
            .retry(reqwest::retry::never())
            .connector_layer(first_dial::FirstDialLayer)
            .build()?;
        let stack = SharedStack::new(self.layers.layer(Transport(client.clone())));
        Ok(ReqwestClient(Arc::new(Parts { client, layers: self.layers, stack })))
    }
}

impl ReqwestClient {
    /// Starts a request, for [`send`](Self::send).
    pub fn request(&self, method: Method, url: impl IntoUrl) -> RequestBuilder {
        self.0.client.request(method, url)
    }

    /// Starts a GET, for [`send`](Self::send).
    pub fn get(&self, url: impl IntoUrl) -> RequestBuilder {
        self.request(Method::GET, url)
    }

    /// Starts a POST, for [`send`](Self::send).
    pub fn post(&self, url: impl IntoUrl) -> RequestBuilder {
        self.request(Method::POST, url)
    }

    /// Sends a request through the layers. Its `timeout`, if set, replaces the default deadline.
    ///
    /// The response has a [`CallHandle`](crate::CallHandle) in its extensions, and `is_timeout()` is
    /// true of the error with which its body expires.
    pub async fn send(&self, request: RequestBuilder) -> Result<Response, Error> {
        let request =
            request.build().map_err(|error| Error::unbuilt(Arc::new(error.without_url())))?;
        self.execute(request, Extensions::new()).await
    }

    /// Like [`send`](Self::send), with extensions such as [`Timeout`] and
    /// [`Idempotency`](crate::Idempotency), for which reqwest's builder has no place.
    pub async fn execute(
        &self,
        mut request: reqwest::Request,
        mut extensions: Extensions,
    ) -> Result<Response, Error> {
        if let Some(timeout) = request.timeout_mut().take() {
            extensions.get_or_insert(Timeout::total(timeout));
        }
        let request = transport::to_http(request, extensions)?;
        let call = self.0.stack.call(request);
        let mut response = call.await?;
        let handle = response.body().handle();
        response.extensions_mut().insert(handle);
        Ok(response.map(|body| reqwest::Body::wrap(body.map_err(as_reqwest_reads_it))).into())
    }

    /// The figures and findings of this client and its clones.
    pub fn metrics(&self) -> &PoolMetrics {
        self.0.layers.metrics()
    }

    /// Reads and changes the limits at run time.
    pub fn limits(&self) -> LimitHandle {
        self.0.layers.limits()
    }
}

/// reqwest's `is_timeout` looks for an I/O error of that kind.
fn as_reqwest_reads_it(error: Error) -> BoxError {
    if error.is_timeout() {
        std::io::Error::new(std::io::ErrorKind::TimedOut, error).into()
    } else {
        error.into()
    }
}

impl fmt::Debug for ReqwestClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReqwestClient").finish_non_exhaustive()
    }
}
