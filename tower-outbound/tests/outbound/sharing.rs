//! Clients that share a layer, a thread or a process do not disturb each other.

use std::sync::{Arc, OnceLock};

use testkit::{Reply, Upstream, get, mock, ms, read, secs};
use tokio::runtime::{Builder, Runtime};
use tokio::time::sleep;
use tower::{Layer, Service};
use tower_outbound::metrics::{FindingKind, PoolMetrics};
use tower_outbound::{Client, OutboundLayer, Route};

use crate::{API, fetch, over};

fn paused() -> Runtime {
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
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
        futures_util::future::try_join_all(calls).await.unwrap();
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
    let answer = paused().block_on(async { tokio::time::timeout(secs(60), call).await });
    assert!(answer.unwrap().unwrap_err().is_timeout());
    assert_eq!(in_use(&layer), 0);
}

#[tokio::test(start_paused = true)]
async fn a_users_function_may_call_the_client_that_runs_it() {
    let (upstream, slot) = (Upstream::new(|_| Reply::ok()), Arc::new(OnceLock::<Client>::new()));
    let (own, (calls, mut made)) = (Arc::downgrade(&slot), tokio::sync::mpsc::unbounded_channel());
    let route_by = move |request: &http::Request<_>| {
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
