//! What a team assembles today, each piece written to be as fast as it reasonably gets.

use std::future::{Ready, ready};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use dashmap::DashMap;
use futures_util::future::{BoxFuture, Either};
use http::uri::Authority;
use http::{Request, Response};
use http_body::{Body, Frame, SizeHint};
use metrics::{Gauge, Histogram};
use pin_project_lite::pin_project;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tower::layer::layer_fn;
use tower::layer::util::Stack;
use tower::retry::budget::{Budget, TpsBudget};
use tower::retry::{Policy, RetryLayer};
use tower::timeout::TimeoutLayer;
use tower::{Layer, Service, ServiceExt};
use tower_http::timeout::ResponseBodyDeadlineLayer;

/// tower's `Timeout` and tower-http's body deadline.
pub fn timeout(length: Duration) -> Stack<ResponseBodyDeadlineLayer, TimeoutLayer> {
    Stack::new(ResponseBodyDeadlineLayer::new(length), TimeoutLayer::new(length))
}

/// tower's `Retry` with a `TpsBudget`.
pub fn retry() -> RetryLayer<Budgeted> {
    RetryLayer::new(Budgeted {
        budget: Arc::new(TpsBudget::new(Duration::from_secs(10), 10, 0.2)),
        left: 2,
    })
}

/// A semaphore for each host, whose permit lives in the response body.
pub fn limit<S>(permits: usize) -> impl Layer<S, Service = Keyed<S>> {
    let hosts = Arc::new(DashMap::new());
    layer_fn(move |inner| Keyed { inner, permits, hosts: Arc::clone(&hosts) })
}

/// A gauge and a histogram of the `metrics` facade, with the handles cached for each host.
pub fn metrics<S>() -> impl Layer<S, Service = Metered<S>> {
    let hosts = Arc::new(DashMap::new());
    layer_fn(move |inner| Metered { inner, hosts: Arc::clone(&hosts) })
}

fn of_host<V: Clone, B>(
    hosts: &DashMap<Authority, V>,
    request: &Request<B>,
    make: impl FnOnce(&Authority) -> V,
) -> V {
    let host = request.uri().authority().expect("an absolute URI");
    let known = hosts.get(host).map(|value| value.clone());
    known.unwrap_or_else(|| hosts.entry(host.clone()).or_insert_with(|| make(host)).clone())
}

/// The policy of [`retry`].
#[derive(Clone, Debug)]
pub struct Budgeted {
    budget: Arc<TpsBudget>,
    left: u8,
}

impl<B: Clone, R, E> Policy<Request<B>, Response<R>, E> for Budgeted {
    type Future = Ready<()>;

    fn retry(
        &mut self,
        _: &mut Request<B>,
        result: &mut Result<Response<R>, E>,
    ) -> Option<Ready<()>> {
        if result.as_ref().is_ok_and(|response| !response.status().is_server_error()) {
            self.budget.deposit();
            return None;
        }
        self.left = self.left.checked_sub(1)?;
        self.budget.withdraw().then(|| ready(()))
    }

    fn clone_request(&mut self, request: &Request<B>) -> Option<Request<B>> {
        Some(request.clone())
    }
}

/// The service of [`limit`].
#[derive(Clone, Debug)]
pub struct Keyed<S> {
    inner: S,
    permits: usize,
    hosts: Arc<DashMap<Authority, Arc<Semaphore>>>,
}

impl<S, B: Send + 'static, R> Service<Request<B>> for Keyed<S>
where
    S: Service<Request<B>, Response = Response<R>, Future: Send> + Clone + Send + 'static,
{
    type Response = Response<Holding<R, OwnedSemaphorePermit>>;
    type Error = S::Error;
    type Future = Either<
        Holding<S::Future, OwnedSemaphorePermit>,
        BoxFuture<'static, Result<Self::Response, S::Error>>,
    >;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let semaphore = of_host(&self.hosts, &request, |_| Arc::new(Semaphore::new(self.permits)));
        if let Ok(permit) = semaphore.clone().try_acquire_owned() {
            return Either::Left(Holding { inner: self.inner.call(request), guard: Some(permit) });
        }
        let inner = self.inner.clone();
        Either::Right(Box::pin(async move {
            let guard = semaphore.acquire_owned().await.ok();
            Holding { inner: inner.oneshot(request), guard }.await
        }))
    }
}

/// The service of [`metrics()`].
#[derive(Clone, Debug)]
pub struct Metered<S> {
    inner: S,
    hosts: Arc<DashMap<Authority, Arc<(Gauge, Histogram)>>>,
}

/// Measures one call.
#[derive(Debug)]
pub struct Stopwatch(Arc<(Gauge, Histogram)>, Instant);

impl Drop for Stopwatch {
    fn drop(&mut self) {
        self.0.0.decrement(1);
        self.0.1.record(self.1.elapsed());
    }
}

impl<S: Service<Request<B>, Response = Response<R>>, B, R> Service<Request<B>> for Metered<S> {
    type Response = Response<Holding<R, Stopwatch>>;
    type Error = S::Error;
    type Future = Holding<S::Future, Stopwatch>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let handles = of_host(&self.hosts, &request, |host| {
            let labels = [("host", host.to_string())];
            Arc::new((
                metrics::gauge!("peer_active", &labels),
                metrics::histogram!("peer_duration", &labels),
            ))
        });
        handles.0.increment(1);
        Holding { guard: Some(Stopwatch(handles, Instant::now())), inner: self.inner.call(request) }
    }
}

pin_project! {
    /// A future that passes its guard on to the response body, and that body.
    #[derive(Debug)]
    pub struct Holding<T, G> {
        #[pin]
        inner: T,
        guard: Option<G>,
    }
}

impl<F: Future<Output = Result<Response<R>, E>>, R, E, G> Future for Holding<F, G> {
    type Output = Result<Response<Holding<R, G>>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let response = ready!(this.inner.poll(cx))?;
        Poll::Ready(Ok(response.map(|inner| Holding { inner, guard: this.guard.take() })))
    }
}

impl<B: Body, G> Body for Holding<B, G> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        self.project().inner.poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}

/// Installs the Prometheus recorder, and keeps its histograms drained as its own exporter would.
pub fn install_recorder() {
    let mut builder = metrics_exporter_prometheus::PrometheusBuilder::new();
    if let Some((_, buckets)) = tower_outbound::metrics::histogram_buckets().next() {
        builder = builder.set_buckets(buckets).expect("some buckets");
    }
    let handle = builder.install_recorder().expect("the first recorder");
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(Duration::from_secs(5));
            handle.run_upkeep();
        }
    });
}

/// The four peers around `$inner`.
#[macro_export]
macro_rules! peer_stack {
    ($inner:expr) => {
        tower::ServiceBuilder::new()
            .layer($crate::peers::metrics())
            .layer($crate::peers::timeout(std::time::Duration::from_secs(30)))
            .layer($crate::peers::retry())
            .layer($crate::peers::limit(100))
            .service($inner)
    };
}
