//! Clients that share a layer, a thread or a process do not disturb each other.

use std::sync::{Arc, OnceLock};

use futures_util::future::try_join_all;
use http::{Request, Response};
use testkit::{BoxError, Reply, Upstream, full, get, is_pending, mock, ms, read, secs, settle};
use tokio::runtime::{Builder, Runtime};
use tokio::time::{sleep, timeout};
use tower::buffer::Buffer;
use tower::{Layer, Service, service_fn};
use tower_outbound::deadline::DeadlineLayer;
use tower_outbound::limit::RouteLimitLayer;
use tower_outbound::metrics::{FindingKind, PoolMetrics};
use tower_outbound::{Client, HttpService, OutboundLayer, RequestBody, Route};

use crate::{API, fetch, over};

fn paused() -> Runtime {
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

fn answering() -> impl HttpService {
    service_fn(async |_| Ok::<_, BoxError>(Response::new(full("ok"))))
}

fn in_use(layer: &OutboundLayer) -> usize {
    layer.limits().usage(API).unwrap().in_use
}

#[tokio::test(start_paused = true)]
async fn clients_that_share_their_metrics_keep_their_own_limits_and_retries() {
    let (metrics, upstream) =
        (PoolMetrics::new(), Upstream::new(|_| Reply::status(503).after(ms(10))));
    for (size, most_at_once) in [(1, 1), (3, 3)] {
        let builder = Client::builder().metrics(|_| metrics.clone());
        let builder = builder.limit(|it| it.limit(size)).retry(|it| it.attempts(size as u32));
        let (client, before) = (over(builder, &upstream), upstream.received().len());
        let calls: Vec<_> = (0..5).map(|_| tokio::spawn(fetch(&client, API))).collect();
        sleep(ms(5)).await;
        assert_eq!(upstream.received().len() - before, most_at_once);
        try_join_all(calls).await.unwrap();
        assert_eq!(upstream.received().len() - before, 5 * size);
    }
    assert_eq!(metrics.snapshot().route(API).unwrap().calls, 10);
}

#[tokio::test(start_paused = true)]
async fn a_diagnosis_sees_only_the_calls_of_its_own_client() {
    let upstream = Upstream::new(|_| Reply::ok().text(vec![0; 1 << 20]));
    let [careless, tidy] = [(); 2].map(|()| over(Client::builder(), &upstream));
    let _unread = careless.send(get(API)).await.unwrap();
    fetch(&tidy, API).await.unwrap();
    sleep(secs(20)).await;
    let kinds = |client: &Client| -> Vec<_> {
        client.metrics().diagnose().iter().map(|finding| finding.kind).collect()
    };
    assert_eq!((kinds(&careless), kinds(&tidy)), (vec![FindingKind::UnreadResponses], vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_traced_call_that_gets_its_route_out_of_other_is_counted_there_alone() {
    let subscriber = tracing_subscriber::fmt().with_writer(std::io::sink).finish();
    let _tracing = tracing::subscriber::set_default(subscriber);
    let metrics = PoolMetrics::new().max_routes(1);
    let mut service = metrics.layer().layer(answering());
    for (url, pause) in [("http://earlier.test", 0), (API, 0), (API, 0), (API, 61), (API, 0)] {
        read(service.call(get(url)).await.unwrap()).await.unwrap();
        sleep(secs(pause)).await;
    }
    let routes = metrics.snapshot().routes;
    let figures: Vec<_> = routes.iter().map(|it| (&*it.route, it.calls, it.in_flight)).collect();
    assert_eq!(figures, [("http://api.test:80", 1, 0), ("_OTHER", 4, 0)]);
}

#[test]
fn each_runtime_of_a_thread_expires_its_own_calls() {
    let ((inner, _exchanges), runtimes) = (mock(), [paused(), paused()]);
    let layer = Client::builder().timeout(secs(5)).into_layer();
    let mut service = layer.layer(inner);
    let _forgotten = runtimes.each_ref().map(|runtime| {
        let _context = runtime.enter();
        service.call(get(API))
    });
    for (runtime, left) in runtimes.iter().rev().zip([1, 0]) {
        runtime.block_on(async { sleep(secs(6)).await });
        assert_eq!(in_use(&layer), left);
    }
}

#[test]
fn a_call_that_outlives_its_runtime_expires_on_the_next() {
    let (inner, _exchanges) = mock();
    let layer = Client::builder().timeout(secs(5)).into_layer();
    let call = {
        let first = paused();
        let _context = first.enter();
        layer.layer(inner).call(get(API))
    };
    let answer = paused().block_on(async { timeout(secs(60), call).await });
    assert!(answer.unwrap().unwrap_err().is_timeout());
    assert_eq!(in_use(&layer), 0);
}

#[test]
fn a_deadline_holds_when_the_limit_is_called_on_a_runtime_that_then_idles() {
    let ((inner, _exchanges), [caller, worker]) = (mock(), [paused(), paused()]);
    let (buffer, work) =
        Buffer::<Request<RequestBody>, _>::pair(RouteLimitLayer::new(1).layer(inner), 8);
    let call = {
        let _context = caller.enter();
        DeadlineLayer::new(ms(200)).layer(buffer).call(get(API))
    };
    worker.spawn(work);
    worker.block_on(settle());
    let answer = caller.block_on(async { timeout(secs(2), call).await });
    assert!(answer.unwrap().unwrap_err().is_timeout());
}

#[test]
fn an_idle_runtime_does_not_stop_reading_ahead_on_another() {
    let (mut service, [idle, running]) =
        (RouteLimitLayer::new(1).layer(answering()), [paused(), paused()]);
    idle.block_on(async {
        let (first, mut second) = (service.call(get(API)), Box::pin(service.call(get(API))));
        assert!(is_pending(&mut second).await);
        drop(first);
    });
    running.block_on(async {
        let both = try_join_all([service.call(get(API)), service.call(get(API))]);
        assert_eq!(timeout(secs(60), both).await.unwrap().unwrap().len(), 2);
    });
}

#[tokio::test(start_paused = true)]
async fn another_clients_refusal_does_not_hide_a_buffered_call_from_its_queue() {
    let buffer =
        Buffer::<Request<RequestBody>, _>::new(RouteLimitLayer::new(1).layer(answering()), 8);
    let mut service = DeadlineLayer::new(secs(5)).layer(buffer);
    let both = try_join_all([service.call(get(API)), service.call(get(API))]);
    // Its error message looks through every call, before the two have reached their limit.
    let mut other = RouteLimitLayer::new(1).max_queue(0).layer(answering());
    let (_holder, _refused) = (other.call(get(API)), other.call(get(API)));
    assert_eq!(both.await.unwrap().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_users_function_may_call_the_client_that_runs_it() {
    let (upstream, slot) = (Upstream::new(|_| Reply::ok()), Arc::new(OnceLock::<Client>::new()));
    let (own, (calls, mut made)) = (Arc::downgrade(&slot), tokio::sync::mpsc::unbounded_channel());
    let route_by = move |request: &Request<_>| {
        if request.uri().path() == "/outer" {
            let mut client = own.upgrade().unwrap().get().unwrap().clone();
            calls.send(client.call(get(API))).unwrap();
        }
        Route::from_uri(request.uri())
    };
    let builder = Client::builder().limit(|limit| limit.route_by(route_by));
    let client = slot.get_or_init(|| over(builder, &upstream));
    assert_eq!(fetch(client, &format!("{API}/outer")).await.unwrap(), "ok");
    assert_eq!(read(made.recv().await.unwrap().await.unwrap()).await.unwrap(), "ok");
}
