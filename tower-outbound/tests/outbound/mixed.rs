//! Our layers in every order, and among other people's.

use std::io::Write;
use std::time::Duration;

use http::{Request, Response};
use testkit::{BoxError, Dialer, Reply, Upstream, get, hyper_client, ms, post, read, secs, settle};
use tokio::sync::mpsc::unbounded_channel;
use tokio::time::{Instant, timeout};
use tower::balance::p2c::Balance;
use tower::discover::ServiceList;
use tower::load::{CompleteOnResponse, PendingRequestsDiscover};
use tower::util::BoxCloneService;
use tower::{Layer, Service, ServiceBuilder, ServiceExt};
use tower_http::decompression::DecompressionLayer;
use tower_http::follow_redirect::FollowRedirectLayer;
use tower_http::trace::TraceLayer;
use tower_outbound::deadline::DeadlineLayer;
use tower_outbound::limit::RouteLimitLayer;
use tower_outbound::metrics::PoolMetrics;
use tower_outbound::retry::IdempotentRetryLayer;
use tower_outbound::{Delivery, Error, ErrorKind, HttpService, Phase, RequestBody, ResponseBody};
use tower_resilience_circuitbreaker::CircuitBreakerLayer;

use crate::API;

type Stack = BoxCloneService<Request<RequestBody>, Response<ResponseBody>, Error>;

const DEADLINE: Duration = secs(2);

struct Layers {
    metrics: PoolMetrics,
    limit: RouteLimitLayer,
    upstream: Upstream,
    dialer: Dialer,
}

impl Layers {
    fn new() -> Self {
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(b"ok").unwrap();
        let gzip = gzip.finish().unwrap();
        let upstream = Upstream::new(move |seen| match seen.path() {
            "/hang" => Reply::hang(),
            "/flaky" if seen.index < 2 => Reply::status(503).text("busy"),
            "/close" => Reply::close(),
            "/redirect" => Reply::status(303).header("location", "/").text("see other"),
            "/gzip" => Reply::ok().header("content-encoding", "gzip").text(gzip.clone()),
            _ => Reply::ok().after(ms(10)),
        });
        Self {
            metrics: PoolMetrics::new(),
            limit: RouteLimitLayer::new(1),
            dialer: Dialer::new(&upstream),
            upstream,
        }
    }

    fn transport(
        &self,
    ) -> impl HttpService<Body = hyper::body::Incoming, Error: std::error::Error + Send + Sync> + use<>
    {
        hyper_client(
            self.limit
                .connector_layer()
                .layer(self.metrics.connector_layer().layer(self.dialer.clone())),
        )
    }

    /// Puts the layers named in `order`, outermost first, around `inner`.
    fn wrap(&self, order: &str, inner: impl HttpService) -> Stack {
        let (outer, last) = order.split_at(order.len() - 1);
        let stack = self.one(last, inner);
        outer.chars().rev().fold(stack, |stack, name| self.one(&name.to_string(), stack))
    }

    fn one(&self, name: &str, inner: impl HttpService) -> Stack {
        match name {
            "M" => Stack::new(self.metrics.layer().layer(inner)),
            "D" => Stack::new(DeadlineLayer::new(DEADLINE).layer(inner)),
            "R" => Stack::new(IdempotentRetryLayer::new().layer(inner)),
            _ => Stack::new(self.limit.layer(inner)),
        }
    }

    /// What must hold for any stack: retries, the limit, the deadline, at most once, and no leak.
    async fn exercise(&self, name: &str, stack: impl HttpService) {
        let call = |request| fetch(stack.clone(), request);
        let all = async {
            assert_eq!(call(get("http://api.test/flaky")).await.unwrap(), "ok", "{name}");
            let began = Instant::now();
            futures_util::future::try_join_all((0..5).map(|_| call(get(API)))).await.unwrap();
            assert!(began.elapsed() >= ms(50), "{name}");

            let before = self.upstream.count();
            call(post("http://api.test/close", "order")).await.unwrap_err();
            assert_eq!(self.upstream.count(), before + 1, "{name}");

            let began = Instant::now();
            let error = call(post("http://api.test/hang", "order")).await.unwrap_err();
            assert!(
                began.elapsed() == DEADLINE && error.to_string().contains("possibly processed"),
                "{name}: {error}"
            );
        };
        timeout(secs(60), all).await.unwrap_or_else(|_| panic!("{name} hangs"));
        settle().await;
        let (usage, total) =
            (self.limit.handle().usage(API).unwrap(), self.metrics.snapshot().total);
        assert_eq!(
            (usage.in_use, usage.waiting, total.in_flight, self.dialer.sockets().peak()),
            (0, 0, 0, 1),
            "{name}"
        );
    }
}

async fn fetch(
    stack: impl HttpService,
    request: Request<testkit::TestBody>,
) -> Result<String, BoxError> {
    read(stack.oneshot(request.map(RequestBody::new)).await.map_err(Into::into)?)
        .await
        .map_err(Into::into)
}

#[tokio::test(start_paused = true)]
async fn all_24_orders_keep_the_promises() {
    let orders =
        (0..256).map(|n| [0, 2, 4, 6].map(|shift| ["M", "D", "R", "L"][n >> shift & 3]).concat());
    let orders: Vec<_> =
        orders.filter(|order| "MDRL".chars().all(|name| order.contains(name))).collect();
    assert_eq!(orders.len(), 24);
    for order in orders {
        let layers = Layers::new();
        layers.exercise(&order, layers.wrap(&order, layers.transport())).await;
    }
}

/// Exercises `$layer` above, between and below our four. `$path` needs that layer to give `ok`.
macro_rules! in_each_position {
    ($name:ident, $layer:expr $(, $path:literal)?) => {
        #[tokio::test(start_paused = true)]
        async fn $name() {
            for (above, below) in [("M", "DRL"), ("MD", "RL"), ("MDR", "L")] {
                let layers = Layers::new();
                let stack = layers.wrap(above, Layer::layer(&$layer, layers.wrap(below, layers.transport())));
                layers.exercise(above, stack.clone()).await;
                $(assert_eq!(fetch(stack, get(format!("{API}{}", $path))).await.unwrap(), "ok");)?
            }
            let layers = Layers::new();
            let stack = Layer::layer(&$layer, layers.wrap("MDRL", layers.transport()));
            layers.exercise("outermost", stack.clone()).await;
            $(assert_eq!(fetch(stack, get(format!("{API}{}", $path))).await.unwrap(), "ok");)?

            let layers = Layers::new();
            let stack = layers.wrap("MDRL", Layer::layer(&$layer, layers.transport()));
            layers.exercise("innermost", stack.clone()).await;
            $(assert_eq!(fetch(stack, get(format!("{API}{}", $path))).await.unwrap(), "ok");)?
        }
    };
}

in_each_position!(with_a_buffer, ServiceBuilder::new().buffer::<Request<RequestBody>>(8));
in_each_position!(with_load_shed, ServiceBuilder::new().load_shed());
in_each_position!(with_a_concurrency_limit, ServiceBuilder::new().concurrency_limit(2));
in_each_position!(
    with_a_rate_limit,
    ServiceBuilder::new().buffer::<Request<RequestBody>>(8).rate_limit(100, secs(1))
);
in_each_position!(with_trace, TraceLayer::new_for_http());
in_each_position!(with_follow_redirect, FollowRedirectLayer::new(), "/redirect");
in_each_position!(with_decompression, DecompressionLayer::new(), "/gzip");
in_each_position!(with_a_circuit_breaker, CircuitBreakerLayer::builder().build().unwrap());
in_each_position!(
    with_a_layer_that_boxes_the_request_body,
    ServiceBuilder::new().map_request(|request: Request<RequestBody>| request
        .map(|body| RequestBody::new(http_body_util::BodyExt::boxed(body))))
);

#[tokio::test(start_paused = true)]
async fn the_record_survives_a_buffer() {
    let layers = Layers::new();
    let stack = layers
        .wrap("MD", ServiceBuilder::new().buffer(8).service(layers.wrap("RL", layers.transport())));
    let holder = tokio::spawn(
        layers
            .wrap("L", layers.transport())
            .oneshot(get("http://api.test/hang").map(RequestBody::new)),
    );
    settle().await;
    let error = stack.oneshot(post(API, "order").map(RequestBody::new)).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.phase(), error.delivery()),
        (ErrorKind::DeadlineExceeded, Phase::Queue, Delivery::NeverSent)
    );
    holder.abort();
}

#[tokio::test(start_paused = true)]
async fn load_shed_and_balance_act_below_us() {
    let layers = Layers::new();
    let shedding = layers.wrap(
        "MDR",
        ServiceBuilder::new()
            .load_shed()
            .concurrency_limit(1)
            .service(hyper_client(Dialer::new(&layers.upstream))),
    );
    let (_, shed) = tokio::join!(fetch(shedding.clone(), get(API)), fetch(shedding, get(API)));
    let shed = shed.unwrap_err();
    assert!(shed.source().unwrap().is::<tower::load_shed::error::Overloaded>(), "{shed:?}");

    let (failing, healthy) =
        (Upstream::new(|_| Reply::status(503)), Upstream::new(|_| Reply::ok()));
    let endpoints = ServiceList::new::<Request<RequestBody>>(
        [&failing, &healthy].map(|it| hyper_client(Dialer::new(it))),
    );
    let balance =
        Balance::new(PendingRequestsDiscover::new(endpoints, CompleteOnResponse::default()));
    let retry = IdempotentRetryLayer::new().attempts(30);
    let stack = layers.wrap(
        "MD",
        retry.layer(layers.wrap("L", ServiceBuilder::new().buffer(8).service(balance))),
    );
    for _ in 0..30 {
        fetch(stack.clone(), get(API)).await.unwrap();
    }
    assert!(failing.count() > 0 && healthy.count() > 25);
}

#[tokio::test(start_paused = true)]
async fn two_limits_stack_and_a_layers_own_call_is_a_call_of_its_own() {
    let layers = Layers::new();
    let tenants = RouteLimitLayer::new(2).route_by(|_| tower_outbound::Route::named("tenant"));
    layers
        .exercise(
            "two limits",
            layers.wrap("MDR", tenants.layer(layers.wrap("L", layers.transport()))),
        )
        .await;

    // A token fetch between two layers is answered, which says nothing about the outer request.
    let (token_client, dialling) = (
        layers.wrap("RL", layers.transport()),
        hyper_client(Dialer::slow(&layers.upstream, secs(5))),
    );
    let inner = layers.wrap("R", dialling);
    let authenticating = tower::service_fn(move |request| {
        let (token_client, inner) = (token_client.clone(), inner.clone());
        async move {
            read(token_client.oneshot(get(API).map(RequestBody::new)).await?).await?;
            inner.oneshot(request).await
        }
    });
    let error = layers
        .wrap("D", authenticating)
        .oneshot(post(API, "order").map(RequestBody::new))
        .await
        .unwrap_err();
    assert_eq!((error.phase(), error.delivery()), (Phase::Connect, Delivery::NeverSent));
}

#[tokio::test]
async fn a_copy_sent_by_a_layer_in_between_counts_against_never_sent() {
    let (layers, (dead, _reserved)) = (Layers::new(), testkit::closed_port());
    let refusing =
        layers.wrap("L", hyper_client(hyper_util::client::legacy::connect::HttpConnector::new()));
    let fallback = layers.wrap("L", layers.transport());
    let failover = tower::service_fn(move |request| {
        let (refusing, fallback) = (refusing.clone(), fallback.clone());
        async move {
            refusing.oneshot(request).await.unwrap_err();
            fallback.oneshot(post("http://api.test/close", "").map(RequestBody::new)).await
        }
    });
    let error =
        layers.wrap("R", failover).oneshot(post(dead, "").map(RequestBody::new)).await.unwrap_err();
    assert_eq!((error.delivery(), layers.upstream.count()), (Delivery::PossiblyProcessed, 1));
}

#[tokio::test(start_paused = true)]
async fn an_expired_response_frees_the_slot_of_a_limit_above_its_deadline() {
    let (_sender, endless) = testkit::streaming();
    let transport = hyper_client(Dialer::new(&Upstream::body_then(endless, Reply::ok)));
    let limit = RouteLimitLayer::new(1).read_ahead(0);
    let stack = limit.layer(DeadlineLayer::new(DEADLINE).layer(transport));
    let _kept = stack.clone().oneshot(get(API)).await.unwrap();
    tokio::time::sleep(DEADLINE * 2).await;
    let next = timeout(secs(60), stack.oneshot(get(API))).await.unwrap().unwrap();
    assert_eq!(read(next).await.unwrap(), "ok");
}

#[tokio::test(start_paused = true)]
async fn a_waiter_in_a_task_of_its_own_ends_with_its_call() {
    let ((inner, _exchanges), (ended, mut endings)) = (testkit::mock(), unbounded_channel());
    let limit = RouteLimitLayer::new(1).layer(inner);
    let _holder = limit.clone().call(get(API));
    let spawning = tower::service_fn(move |request: Request<RequestBody>| {
        let (call, ended) = (limit.clone().call(request), ended.clone());
        tokio::spawn(async move { ended.send(call.await.is_err()) });
        std::future::pending::<Result<Response<ResponseBody>, Error>>()
    });
    let error = DeadlineLayer::new(DEADLINE).layer(spawning).call(get(API)).await.unwrap_err();
    assert_eq!(error.phase(), Phase::Queue);
    assert_eq!(timeout(secs(1), endings.recv()).await, Ok(Some(true)));
}
