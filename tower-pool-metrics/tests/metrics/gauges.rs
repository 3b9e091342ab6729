//! What the pool is doing.

use futures_util::future::try_join_all;
use hyper_util::client::legacy::connect::HttpConnector;
use testkit::{
    Dialer, Reply, Upstream, closed_port, eventually, get, hyper_client, ms, read, secs, settle,
};
use tokio::time::{sleep, timeout};
use tower::{Layer, Service, service_fn};
use tower_pool_metrics::PoolMetrics;

use crate::{API, client, figures};

/// Dialling, active and idle.
fn sockets(metrics: &PoolMetrics) -> [u64; 3] {
    let sockets = figures(metrics).sockets.unwrap();
    [sockets.dialling, sockets.all.active.unwrap(), sockets.all.idle.unwrap()]
}

/// How many established connections to `port` the kernel has, on the client's side.
#[cfg(target_os = "linux")]
fn established(port: u16) -> u64 {
    let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
    let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let ours = rows.filter(|row| row[2] == format!("0100007F:{port:04X}") && row[3] == "01");
    // The table can repeat a row when it changes during the read.
    ours.map(|row| row[1].to_owned()).collect::<std::collections::HashSet<_>>().len() as u64
}

#[tokio::test]
async fn http1_sockets_go_from_active_to_idle_to_closed_as_the_kernel_sees_them() {
    let upstream = Upstream::new(|_| Reply::ok().text(vec![0; 1 << 20])).listen().await;
    let metrics = PoolMetrics::new();
    let mut client = client(&metrics, Dialer::new(&upstream), false);
    let expect = async |gauges: [u64; 3]| {
        eventually("the gauges", || sockets(&metrics) == gauges).await;
        #[cfg(target_os = "linux")]
        eventually("the kernel agrees", || {
            established(upstream.address().port()) == gauges.iter().sum::<u64>()
        })
        .await;
    };
    let held = try_join_all((0..3).map(|_| client.call(get(API)))).await.unwrap();
    expect([0, 3, 0]).await;
    assert_eq!((figures(&metrics).in_flight, figures(&metrics).unread), (3, 3));
    try_join_all(held.into_iter().map(read)).await.unwrap();
    expect([0, 0, 3]).await;
    upstream.restart();
    expect([0, 0, 0]).await;
    assert_eq!(figures(&metrics).sockets.unwrap().closes, [("peer", 3)].into());
}

#[tokio::test(start_paused = true)]
async fn ten_http2_calls_are_one_connection() {
    let (metrics, upstream) = (PoolMetrics::new(), Upstream::new(|_| Reply::ok().after(secs(1))));
    let mut client = client(&metrics, Dialer::slow(&upstream, ms(10)), true);
    let calls = tokio::spawn(try_join_all((0..10).map(|_| client.call(get(API)))));
    settle().await;
    assert_eq!(sockets(&metrics), [1, 0, 0]);
    sleep(ms(100)).await;
    let now = figures(&metrics);
    let open = now.sockets.map(|sockets| (sockets.http2.active, sockets.http1.open));
    assert_eq!((open, now.in_flight), (Some((Some(1), 0)), 10));

    drop(calls.await);
    assert_eq!(
        (sockets(&metrics), figures(&metrics).reused, figures(&metrics).peak_demand),
        ([0, 0, 1], Some(9), 10)
    );
}

#[tokio::test]
async fn failed_and_cancelled_dials_and_calls_leave_every_gauge_at_zero() {
    let (metrics, (dead, _reserved)) = (PoolMetrics::new(), closed_port());
    let mut refused =
        metrics.layer().layer(hyper_client(metrics.connector_layer().layer(HttpConnector::new())));
    refused.call(get(dead)).await.unwrap_err();
    let upstream =
        Upstream::new(|seen| if seen.path() == "/close" { Reply::close() } else { Reply::hang() });
    let mut connected = client(&metrics, Dialer::new(&upstream), false);
    connected.call(get("http://api.test/close")).await.unwrap_err();
    drop(connected.call(get(API)));
    timeout(ms(1), client(&metrics, Dialer::slow(&upstream, secs(5)), false).call(get(API)))
        .await
        .unwrap_err();
    tokio::select! {
        _ = connected.call(get(API)) => unreachable!("the upstream hangs"),
        () = eventually("the request", || upstream.count() == 2) => {}
    }

    eventually("no socket", || sockets(&metrics) == [0; 3]).await;
    let total = figures(&metrics);
    assert_eq!((total.in_flight, total.calls, total.cancelled), (0, 5, 3));
    assert_eq!(total.errors, [("connect", 1), ("transport", 1)].into());
    let sockets = total.sockets.unwrap();
    assert_eq!(
        (sockets.dials, sockets.dial_failures, sockets.closes),
        (3, 1, [("abandoned", 1), ("peer", 1)].into())
    );
}

#[tokio::test(start_paused = true)]
async fn a_figure_that_it_cannot_know_is_absent() {
    let upstream = Upstream::new(|_| Reply::ok());
    let requests_only = PoolMetrics::new();
    let mut client = requests_only.layer().layer(hyper_client(Dialer::new(&upstream)));
    for _ in 0..3 {
        read(client.call(get(API)).await.unwrap()).await.unwrap();
        settle().await;
    }
    let seen = requests_only.snapshot().route(API).unwrap().clone();
    assert!(seen.sockets.is_none() && seen.retries.is_none() && seen.rejections.is_none());
    assert_eq!((seen.calls, seen.reused, seen.waiting, seen.limit), (3, Some(2), None, None));
    assert_eq!(seen.latency.into_keys().collect::<Vec<_>>(), ["body", "connect", "head", "total"]);
    let table = requests_only.snapshot().to_string();
    let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(
        row,
        ["http://api.test:80", "-", "0", "-", "1", "-", "-", "-", "3", "0", "2", "-"],
        "{table}"
    );

    let connector_only = PoolMetrics::new();
    let client = hyper_client(connector_only.connector_layer().layer(Dialer::new(&upstream)));
    client.request(get(API)).await.unwrap();
    let all = figures(&connector_only).sockets.unwrap().all;
    assert_eq!((all.open, all.active, all.idle), (1, None, None));
}

#[tokio::test(start_paused = true)]
async fn routes_stay_within_the_cap_and_totals_still_add_up() {
    let metrics = PoolMetrics::new().max_routes(50);
    let mut service = metrics
        .layer()
        .layer(service_fn(async |_| Ok::<_, std::io::Error>(http::Response::new(String::new()))));
    for index in 0..10_000 {
        service.call(get(format!("http://{index}.test"))).await.unwrap();
    }
    let snapshot = metrics.snapshot();
    assert_eq!((snapshot.routes.len(), snapshot.total.calls), (51, 10_000));
    assert_eq!((&*snapshot.routes[50].route, snapshot.routes[50].calls), ("_OTHER", 9950));

    sleep(secs(61)).await;
    service.call(get(API)).await.unwrap();
    let snapshot = metrics.snapshot();
    assert_eq!(
        (snapshot.route(API).unwrap().calls, snapshot.routes.len(), snapshot.total.calls),
        (1, 2, 10_001)
    );
}

#[tokio::test(start_paused = true)]
async fn a_route_that_was_called_often_makes_room_once_it_is_idle() {
    let metrics = PoolMetrics::new().max_routes(1);
    let mut service = metrics
        .layer()
        .layer(service_fn(async |_| Ok::<_, std::io::Error>(http::Response::new(String::new()))));
    for _ in 0..100 {
        service.call(get("http://earlier.test")).await.unwrap();
    }
    // Summed under `_OTHER` at first, and called all the while.
    for _ in 0..70 {
        service.call(get(API)).await.unwrap();
        sleep(secs(1)).await;
    }
    let snapshot = metrics.snapshot();
    assert!(snapshot.route(API).unwrap().calls >= 5);
    assert_eq!(snapshot.total.calls, 170);
}

#[tokio::test(start_paused = true)]
async fn an_upgraded_socket_is_counted_apart() {
    let upstream = Upstream::raw(|_, mut io| async move {
        use tokio::io::{AsyncReadExt, AsyncWriteExt};
        _ = io.read(&mut [0; 1024]).await;
        _ = io.write_all(b"HTTP/1.1 101 Switching Protocols\r\nupgrade: echo\r\n\r\n").await;
        std::future::pending().await
    });
    let metrics = PoolMetrics::new();
    let response = client(&metrics, Dialer::new(&upstream), false).call(get(API)).await.unwrap();
    settle().await;
    assert_eq!((sockets(&metrics), figures(&metrics).sockets.unwrap().upgraded), ([0; 3], 1));
    drop(response);
    settle().await;
    assert_eq!(figures(&metrics).sockets.unwrap().upgraded, 0);
}
