//! The layers around a reqwest client.

mod builder;
mod first_dial;
#[cfg(feature = "reqwest-middleware")]
mod middleware;
mod transport;

use std::fmt;
use std::sync::Arc;

use http::Extensions;
use http_body_util::BodyExt;
use reqwest::{IntoUrl, Method, RequestBuilder, Response};
use tower_deadline::Timeout;
use tower_layer::Layer;
use tower_outbound_core::{BoxError, Error, InvalidSetting};
use tower_pool_metrics::PoolMetrics;
use tower_route_limit::LimitHandle;

use crate::shared_service::SharedService;
use crate::{ClientBuilder, Outbound, OutboundLayer};
pub use builder::ReqwestBuilder;
#[cfg(feature = "reqwest-middleware")]
pub use middleware::ReqwestMiddleware;
use transport::Transport;

type Stack = SharedService<Outbound<Transport>>;

/// A reqwest client under the layers. Build it once and clone it.
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let client = tower_outbound::Client::builder().build_reqwest(reqwest::Client::builder())?;
/// let response = client.get("http://localhost:8080/items").bearer_auth("token").send().await?;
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
    stack: Stack,
}

/// Why [`build_reqwest`](ClientBuilder::build_reqwest) failed.
#[derive(Debug)]
#[non_exhaustive]
pub enum BuildReqwestError {
    /// A setting was made that cannot apply to reqwest.
    Setting(InvalidSetting),
    /// reqwest's own builder failed.
    Reqwest(reqwest::Error),
}

impl fmt::Display for BuildReqwestError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Setting(error) => error.fmt(f),
            Self::Reqwest(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for BuildReqwestError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Setting(_) => None,
            Self::Reqwest(error) => error.source(),
        }
    }
}

impl ClientBuilder {
    /// Builds `reqwest` with its own retries turned off, and puts the layers around it.
    ///
    /// Settings for TLS, hyper and sockets belong on reqwest's builder, and are refused here.
    pub fn build_reqwest(
        self,
        reqwest: reqwest::ClientBuilder,
    ) -> Result<ReqwestClient, BuildReqwestError> {
        let layers = reqwest_layers(self).map_err(BuildReqwestError::Setting)?;
        let client = reqwest
            .retry(reqwest::retry::never())
            .connector_layer(first_dial::FirstDialLayer)
            .build()
            .map_err(BuildReqwestError::Reqwest)?;
        let stack = SharedService::new(layers.layer(Transport::of(client.clone())));
        Ok(ReqwestClient(Arc::new(Parts { client, layers, stack })))
    }
}

impl ReqwestClient {
    /// Starts a request.
    pub fn request(&self, method: Method, url: impl IntoUrl) -> ReqwestBuilder {
        ReqwestBuilder::new(self.clone(), self.0.client.request(method, url))
    }

    /// Starts a GET.
    pub fn get(&self, url: impl IntoUrl) -> ReqwestBuilder {
        self.request(Method::GET, url)
    }

    /// Starts a POST.
    pub fn post(&self, url: impl IntoUrl) -> ReqwestBuilder {
        self.request(Method::POST, url)
    }

    /// Sends a request through the layers. Its `timeout`, if set, replaces the default deadline.
    ///
    /// The response has a [`CallHandle`](crate::CallHandle) in its extensions, and `is_timeout()` is
    /// true of the error with which its body expires.
    pub async fn send(&self, request: impl Into<RequestBuilder>) -> Result<Response, Error> {
        let request = request
            .into()
            .build()
            .map_err(|it| transport::invalid().with_cause(it.without_url()))?;
        self.execute(request, Extensions::new()).await
    }

    /// Like [`send`](Self::send), with extensions such as [`Timeout`] and
    /// [`Idempotency`](crate::Idempotency), for which reqwest's builder has no place.
    pub async fn execute(
        &self,
        request: reqwest::Request,
        extensions: Extensions,
    ) -> Result<Response, Error> {
        call(&self.0.stack, request, extensions).await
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

fn reqwest_layers(builder: ClientBuilder) -> Result<OutboundLayer, InvalidSetting> {
    let layers = builder.try_into_layer()?;
    let refuse =
        |name| InvalidSetting::new(name, "cannot apply to reqwest, which hides its sockets");
    layers.limit.socket_setting().map_or(Ok(layers), |name| Err(refuse(name).within("limit")))
}

async fn call(
    stack: &Stack,
    mut request: reqwest::Request,
    mut extensions: Extensions,
) -> Result<Response, Error> {
    if let Some(timeout) = request.timeout_mut().take() {
        extensions.get_or_insert(Timeout::total(timeout));
    }
    let request = transport::to_http(request, extensions)?;
    let call = stack.call(request);
    let mut response = call.await?;
    let handle = response.body().handle();
    response.extensions_mut().insert(handle);
    Ok(response.map(|body| reqwest::Body::wrap(body.map_err(as_reqwest_reads_it))).into())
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
