//! What the incidents share: making calls, and printing.

use std::fmt::Display;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::{Ready, join_all, ready};
use http::{Request, Response};
use http_body_util::Full;
use tower::retry::Policy;
use tower::{BoxError, Service, ServiceExt};
use tower_outbound::HttpBody;

/// A request that tower's `Retry` can clone.
pub(crate) type Plain = Request<Full<Bytes>>;

pub(crate) fn request(method: &str, url: &str) -> Plain {
    Request::builder().method(method).uri(url).body(Full::default()).expect("a valid request")
}

/// Any client, with or without our layers.
pub(crate) trait Caller:
    Service<Plain, Response = Response<Self::Body>, Error: Into<BoxError>> + Clone
{
    type Body: HttpBody;

    /// One whole call, body included.
    async fn fetch(&self, method: &str, url: &str) -> Result<String, BoxError> {
        let response = self.clone().oneshot(request(method, url)).await.map_err(Into::into)?;
        testkit::read(response).await.map_err(Into::into)
    }

    /// `count` GETs at once.
    async fn burst(&self, count: usize, url: &str) -> Vec<Result<String, BoxError>> {
        join_all((0..count).map(|_| self.fetch("GET", url))).await
    }
}

impl<S, B: HttpBody> Caller for S
where
    S: Service<Plain, Response = Response<B>, Error: Into<BoxError>> + Clone,
{
    type Body = B;
}

/// The retry policy that everybody writes first: any failure, this many more times.
#[derive(Clone)]
pub(crate) struct RetryAnything(pub(crate) u8);

impl<B, E> Policy<Plain, Response<B>, E> for RetryAnything {
    type Future = Ready<()>;

    fn retry(&mut self, _: &mut Plain, result: &mut Result<Response<B>, E>) -> Option<Ready<()>> {
        self.0 = self.0.checked_sub(1)?;
        (!result.as_ref().is_ok_and(|response| response.status().is_success())).then(|| ready(()))
    }

    fn clone_request(&mut self, request: &Plain) -> Option<Plain> {
        Some(request.clone())
    }
}

pub(crate) async fn timed<T>(work: impl Future<Output = T>) -> (T, Duration) {
    let began = Instant::now();
    (work.await, began.elapsed())
}

pub(crate) fn title(text: &str) {
    println!("\n{text}\n{:<36}{:>16}{:>16}", "", "tower and hyper", "with our layers");
}

pub(crate) fn compare(what: &str, plain: impl Display, ours: impl Display) {
    println!("   {what:<33}{:>16}{:>16}", plain.to_string(), ours.to_string());
}

pub(crate) fn compare_times(what: &str, plain: Duration, ours: Duration) {
    compare(what, format!("{} ms", plain.as_millis()), format!("{} ms", ours.as_millis()));
}

pub(crate) fn quote(who: &str, text: impl Display) {
    println!("   {who}:");
    text.to_string().lines().for_each(|line| println!("     {line}"));
}

/// Quotes the error of the last call that failed.
pub(crate) fn quote_error(who: &str, results: impl IntoIterator<Item = Result<String, BoxError>>) {
    quote(
        who,
        results
            .into_iter()
            .filter_map(Result::err)
            .last()
            .map_or("no error".into(), |error| error.to_string()),
    );
}

pub(crate) fn quote_finding(client: &tower_outbound::Client) {
    quote(
        "diagnose()",
        client.metrics().diagnose().first().map_or("nothing".into(), ToString::to_string),
    );
}
