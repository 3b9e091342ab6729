//! reqwest's request builder, with a `send` that goes through the layers.

use std::fmt::Display;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, Version};
use reqwest::{Body, RequestBuilder, Response, multipart};
use serde::Serialize;
use tower_outbound_core::Error;

use super::ReqwestClient;

/// A request of a [`ReqwestClient`]. Its methods are those of [`reqwest::RequestBuilder`].
#[derive(Debug)]
#[must_use = "nothing is sent until `send`"]
pub struct ReqwestBuilder {
    client: ReqwestClient,
    inner: RequestBuilder,
}

impl ReqwestBuilder {
    pub(super) fn new(client: ReqwestClient, inner: RequestBuilder) -> Self {
        Self { client, inner }
    }

    /// Passes reqwest's builder through `change`, for code that takes that type.
    pub fn map(self, change: impl FnOnce(RequestBuilder) -> RequestBuilder) -> Self {
        Self { inner: change(self.inner), ..self }
    }

    /// Adds a header.
    pub fn header<K, V>(self, name: K, value: V) -> Self
    where
        HeaderName: TryFrom<K, Error: Into<http::Error>>,
        HeaderValue: TryFrom<V, Error: Into<http::Error>>,
    {
        self.map(|it| it.header(name, value))
    }

    /// Adds headers.
    pub fn headers(self, headers: HeaderMap) -> Self {
        self.map(|it| it.headers(headers))
    }

    /// Adds Basic authentication.
    pub fn basic_auth<U: Display, P: Display>(self, user: U, password: Option<P>) -> Self {
        self.map(|it| it.basic_auth(user, password))
    }

    /// Adds a bearer token.
    pub fn bearer_auth<T: Display>(self, token: T) -> Self {
        self.map(|it| it.bearer_auth(token))
    }

    /// Sets the body.
    pub fn body<T: Into<Body>>(self, body: T) -> Self {
        self.map(|it| it.body(body))
    }

    /// Sets a JSON body.
    pub fn json<T: Serialize + ?Sized>(self, json: &T) -> Self {
        self.map(|it| it.json(json))
    }

    /// Sets a form as the body.
    pub fn form<T: Serialize + ?Sized>(self, form: &T) -> Self {
        self.map(|it| it.form(form))
    }

    /// Sets a multipart form as the body.
    pub fn multipart(self, form: multipart::Form) -> Self {
        self.map(|it| it.multipart(form))
    }

    /// Adds to the query string.
    pub fn query<T: Serialize + ?Sized>(self, query: &T) -> Self {
        self.map(|it| it.query(query))
    }

    /// Replaces the default deadline, and the timeout of reqwest's builder.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.map(|it| it.timeout(timeout))
    }

    /// Sets the HTTP version.
    pub fn version(self, version: Version) -> Self {
        self.map(|it| it.version(version))
    }

    /// A copy, unless the body is a stream.
    pub fn try_clone(&self) -> Option<Self> {
        Some(Self::new(self.client.clone(), self.inner.try_clone()?))
    }

    /// The request, for [`ReqwestClient::execute`].
    pub fn build(self) -> reqwest::Result<reqwest::Request> {
        self.inner.build()
    }

    /// Sends it through the layers.
    pub async fn send(self) -> Result<Response, Error> {
        self.client.send(self.inner).await
    }
}

/// The `send` of reqwest's own builder goes around the layers.
impl From<ReqwestBuilder> for RequestBuilder {
    fn from(builder: ReqwestBuilder) -> Self {
        builder.inner
    }
}
