use std::fmt::{self, Display};
use std::time::Duration;

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request};
use serde::Serialize;
use tower_deadline::Timeout;
use tower_outbound_core::{Error, ErrorKind, HttpBody, Phase, RequestBody, Route};
use url::Url;

use crate::defaults::basic_auth;
use crate::{Client, Response};

macro_rules! methods {
    ($($name:ident $method:ident)*) => {$(
        #[doc = concat!("Starts a ", stringify!($method), " to `url`, which may be a path below the base URL.")]
        pub fn $name(&self, url: impl AsRef<str>) -> RequestBuilder {
            self.request(Method::$method, url)
        }
    )*};
}

impl Client {
    methods!(get_url GET head HEAD post POST put PUT patch PATCH delete DELETE);

    /// Starts a request to `url`, which may be a path below the base URL.
    pub fn request(&self, method: Method, url: impl AsRef<str>) -> RequestBuilder {
        let mut request = Request::new(RequestBody::default());
        *request.method_mut() = method;
        let url = self.defaults().resolve(url.as_ref()).map_err(|problem| invalid(None, problem));
        RequestBuilder { client: self.clone(), url, request }
    }
}

/// One request of a [`Client`]. If any part is invalid, `send` fails as `InvalidRequest`.
///
/// ```no_run
/// # async fn example(client: tower_outbound::Client) -> Result<(), tower_outbound::Error> {
/// let request = client.post("https://pay.test/charges").bearer_auth("token").json(&[250]);
/// let response = request.idempotency_key("order-17").send().await?;
/// let receipt: String = response.error_for_status()?.json().await?;
/// # Ok(()) }
/// ```
#[must_use = "nothing is sent until `send`"]
pub struct RequestBuilder {
    client: Client,
    /// Or the first thing that was wrong.
    url: Result<Url, Error>,
    request: Request<RequestBody>,
}

fn invalid(url: Option<&Url>, problem: impl Display) -> Error {
    let route = url.and_then(|url| url.origin().ascii_serialization().parse().ok());
    let route = route.unwrap_or_else(|| Route::named("an invalid URL"));
    Error::unsent(ErrorKind::InvalidRequest, route, Phase::Send).with_note(problem.to_string())
}

impl RequestBuilder {
    fn change(
        mut self,
        change: impl FnOnce(&mut Url, &mut Request<RequestBody>) -> Result<(), String>,
    ) -> Self {
        if let Ok(url) = &mut self.url
            && let Err(problem) = change(url, &mut self.request)
        {
            self.url = Err(invalid(Some(url), problem));
        }
        self
    }

    /// Adds a header.
    pub fn header(self, name: impl TryInto<HeaderName>, value: impl TryInto<HeaderValue>) -> Self {
        self.change(|_, request| {
            let name = name.try_into().map_err(|_| "a header's name is invalid")?;
            let value =
                value.try_into().map_err(|_| format!("the value of `{name}` is invalid"))?;
            request
                .headers_mut()
                .try_append(name, value)
                .map(drop)
                .map_err(|error| error.to_string())
        })
    }

    /// Adds headers, in place of any of the same names.
    pub fn headers(mut self, headers: HeaderMap) -> Self {
        self.request.headers_mut().extend(headers);
        self
    }

    /// Authenticates with a bearer token.
    pub fn bearer_auth(self, token: impl Display) -> Self {
        self.change(|_, request| {
            let mut value = HeaderValue::try_from(format!("Bearer {token}"))
                .map_err(|_| "the bearer token is invalid")?;
            value.set_sensitive(true);
            request
                .headers_mut()
                .try_insert(AUTHORIZATION, value)
                .map(drop)
                .map_err(|error| error.to_string())
        })
    }

    /// Authenticates with a user and a password.
    pub fn basic_auth(mut self, user: impl Display, password: impl Display) -> Self {
        self.request.headers_mut().remove(AUTHORIZATION);
        self.header(AUTHORIZATION, basic_auth(format!("{user}:{password}").as_bytes()))
    }

    /// Sends `key` as `Idempotency-Key`, so that the request may be retried whatever its method.
    /// The server must honour that header.
    pub fn idempotency_key(mut self, key: impl Display) -> Self {
        const NAME: HeaderName = HeaderName::from_static("idempotency-key");
        self.request.headers_mut().remove(NAME);
        self.header(NAME, key.to_string())
    }

    /// Adds to the query: pairs such as `&[("page", 2)]`, a map or a struct.
    pub fn query(self, query: &(impl Serialize + ?Sized)) -> Self {
        self.change(|url, _| {
            let added = query
                .serialize(serde_urlencoded::Serializer::new(&mut url.query_pairs_mut()))
                .map(drop);
            if url.query() == Some("") {
                url.set_query(None);
            }
            added.map_err(|error| format!("the query cannot be encoded: {error}"))
        })
    }

    /// Sends `value` as JSON.
    pub fn json(self, value: &(impl Serialize + ?Sized)) -> Self {
        self.change(|_, request| {
            let json = serde_json::to_vec(value)
                .map_err(|error| format!("the body is no JSON: {error}"))?;
            *request.body_mut() = Bytes::from(json).into();
            let entry =
                request.headers_mut().try_entry(CONTENT_TYPE).map_err(|error| error.to_string())?;
            entry
                .or_try_insert(HeaderValue::from_static("application/json"))
                .map(drop)
                .map_err(|error| error.to_string())
        })
    }

    /// Sends bytes or text.
    pub fn body(mut self, body: impl Into<Bytes>) -> Self {
        *self.request.body_mut() = body.into().into();
        self
    }

    /// Sends any `http_body::Body`, as it is read.
    pub fn stream(mut self, body: impl HttpBody) -> Self {
        *self.request.body_mut() = RequestBody::new(body);
        self
    }

    /// Replaces the client's deadline for this call.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.extension(Timeout::total(timeout))
    }

    /// Adds an extension, such as [`Timeout::head_only`] or [`Idempotency`](crate::Idempotency).
    pub fn extension(mut self, value: impl Clone + Send + Sync + 'static) -> Self {
        self.request.extensions_mut().insert(value);
        self
    }

    /// Sends it. An error status is no error until [`Response::error_for_status`].
    pub async fn send(self) -> Result<Response, Error> {
        let Self { client, url, mut request } = self;
        let url = url?;
        *request.uri_mut() = url.as_str().parse().map_err(|error| invalid(Some(&url), error))?;
        let call = client.start(request);
        Ok(Response { inner: call.await?, max_size: client.defaults().max_response_size })
    }
}

impl fmt::Debug for RequestBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestBuilder")
            .field("method", self.request.method())
            .finish_non_exhaustive()
    }
}
