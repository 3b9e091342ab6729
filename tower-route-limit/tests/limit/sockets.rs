//! How many sockets there are.

use futures_util::future::join_all;
use testkit::{
    Dialer, Reply, Upstream, eventually, get, hyper_client, ms, read, secs, settle, streaming, tls,
};
use tokio::time::{Instant, sleep, timeout};
use tower::{Layer, Service};
use tower_route_limit::{Delivery, ErrorKind, Phase, RouteLimitLayer};

use crate::{API, client, fetch, hammer, start, usage};

#[tokio::test(flavor = "multi_thread")]
async fn open_and_dialling_sockets_stay_within_the_limit_behind_slow_handshakes() {
    let upstream = Upstream::new(|_| Reply::ok()).listen().await;
    let (layer, dialer) = (RouteLimitLayer::new(10), Dialer::slow(&upstream, ms(50)));
    let client = client(&layer, &dialer);
    fetch(&client, API).await.unwrap();
    hammer(&client, API, 200, 10).await;
    assert_eq!((dialer.sockets().peak(), upstream.count()), (10, 2001));
    assert!(upstream.sockets().peak() <= 10);
}

#[tokio::test(start_paused = true)]
async fn nothing_dials_after_the_last_call() {
    let upstream = Upstream::new(|_| Reply::ok().after(ms(1)));
    let dialer = Dialer::slow(&upstream, ms(50));
    let client = client(&RouteLimitLayer::new(10), &dialer);
    fetch(&client, API).await.unwrap();
    hammer(&client, API, 200, 1).await;
    upstream.restart();
    sleep(secs(20)).await;
    assert_eq!((dialer.sockets().total(), dialer.sockets().now()), (10, 0));
}

#[tokio::test(start_paused = true)]
async fn no_call_waits_for_an_idle_socket_that_its_pool_cannot_use() {
    let upstream = Upstream::new(|_| Reply::ok());
    let (layer, dialer) = (RouteLimitLayer::new(1), Dialer::new(&upstream));
    let (first, second) = (client(&layer, &dialer), client(&layer, &dialer));
    let began = Instant::now();
    for (client, url) in [
        (&first, API),
        (&first, "http://api.test:80"),
        (&second, API),
        (&first, "http://u:p@api.test"),
    ]
    .repeat(3)
    {
        fetch(client, url).await.unwrap();
    }
    assert_eq!(began.elapsed(), ms(0));

    // Clones of one connector look like one pool, until a dial has waited in vain for a moment.
    let connector = layer.connector_layer().layer(dialer.clone());
    let twins = [(); 2].map(|()| layer.layer(hyper_client(connector.clone())));
    for twin in [0, 1, 0, 1] {
        timeout(ms(11), fetch(&twins[twin], API)).await.unwrap().unwrap();
    }
    assert_eq!(dialer.sockets().peak(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn evictions_never_fail_a_call() {
    let upstream = Upstream::new(|_| Reply::ok()).listen().await;
    let dialer = Dialer::new(&upstream);
    let client = client(&RouteLimitLayer::new(3).total_sockets(4), &dialer);
    let urls = ["http://a", "http://a:80", "http://b", "http://c", "http://d", "http://e"];
    join_all(urls.map(|url| hammer(&client, url, 3, 60))).await;
    assert_eq!((dialer.sockets().peak(), upstream.count()), (4, 6 * 3 * 60));
}

#[tokio::test(start_paused = true)]
async fn a_total_evicts_idle_sockets_at_once_and_never_one_in_use() {
    let (sender, body) = streaming();
    let upstream = Upstream::body_then(body, Reply::ok);
    let dialer = Dialer::new(&upstream);
    let mut client = client(&RouteLimitLayer::new(10).total_sockets(10), &dialer);
    let (stream, began) = (client.call(get(API)).await.unwrap(), Instant::now());
    for host in 0..50 {
        fetch(&client, &format!("http://host-{host}")).await.unwrap();
    }
    assert_eq!((began.elapsed(), dialer.sockets().peak()), (ms(0), 10));
    sender.data("whole");
    drop(sender);
    assert_eq!(read(stream).await.unwrap(), "whole");
}

#[tokio::test(start_paused = true)]
async fn a_total_keeps_at_least_half_the_throughput_over_four_busy_hosts() {
    let time = async |layer: RouteLimitLayer| {
        let upstream = Upstream::new(|_| Reply::ok().after(ms(2)));
        let (client, began) = (client(&layer, &Dialer::slow(&upstream, ms(20))), Instant::now());
        join_all(
            ["http://a", "http://b", "http://c", "http://d"]
                .map(|url| hammer(&client, url, 20, 25)),
        )
        .await;
        began.elapsed()
    };
    for (layer, sockets) in
        [(RouteLimitLayer::new(10).total_calls(10), 10), (RouteLimitLayer::new(10), 30)]
    {
        let (free, capped) = (time(layer.clone()).await, time(layer.total_sockets(sockets)).await);
        assert!(capped <= free * 2, "{capped:?} against {free:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_busy_route_gives_up_a_socket_to_one_that_has_none() {
    let upstream = Upstream::new(|_| Reply::ok().after(ms(5)));
    let client = client(&RouteLimitLayer::new(10).total_sockets(2), &Dialer::new(&upstream));
    let newcomer = async {
        sleep(ms(50)).await;
        timeout(ms(20), fetch(&client, "http://b")).await.expect("a socket").unwrap();
    };
    tokio::join!(hammer(&client, "http://a", 10, 20), newcomer);
}

#[tokio::test(start_paused = true)]
async fn a_wait_for_a_socket_is_queueing() {
    let (_sender, body) = streaming();
    let upstream = Upstream::body_once(body);
    let mut client = client(
        &RouteLimitLayer::new(1).release_at_head(true).queue_timeout(secs(20)),
        &Dialer::new(&upstream),
    );
    let (_stream, began) = (client.call(get(API)).await.unwrap(), Instant::now());
    let error = client.call(get(API)).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.phase(), error.delivery()),
        (ErrorKind::QueueTimeout, Phase::Queue, Delivery::NeverSent)
    );
    assert_eq!(began.elapsed(), secs(20));
}

#[tokio::test(start_paused = true)]
async fn a_route_known_to_speak_http2_dials_once() {
    let upstream = Upstream::new(|_| Reply::ok().after(ms(5))).tls(&["h2"]);
    let (layer, dialer) = (RouteLimitLayer::new(10), Dialer::slow(&upstream, ms(50)));
    let client =
        layer.layer(hyper_client(layer.connector_layer().layer(tls::connector(dialer.clone()))));
    hammer(&client, "https://api.test", 200, 1).await;
    let cold = dialer.sockets().total();
    assert!(cold <= 10, "{cold}");

    upstream.restart();
    eventually("the connection closes", || dialer.sockets().now() == 0).await;
    hammer(&client, "https://api.test", 200, 1).await;
    assert_eq!(dialer.sockets().total(), cold + 1);
}

#[tokio::test(start_paused = true)]
async fn without_the_request_layer_it_caps_sockets_and_closes_none() {
    let upstream = Upstream::new(|_| Reply::ok());
    let (layer, dialer) = (RouteLimitLayer::new(1).idle_timeout(secs(1)), Dialer::new(&upstream));
    let client = hyper_client(layer.connector_layer().layer(dialer.clone()));
    read(client.request(get(API)).await.unwrap()).await.unwrap();

    let began = Instant::now();
    let error = client.request(get("http://api.test:80")).await.unwrap_err();
    assert!(error.is_connect());
    assert_eq!(
        (began.elapsed(), dialer.sockets().now(), dialer.sockets().total()),
        (secs(10), 1, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_socket_in_use_by_a_caller_without_the_layer_is_not_closed() {
    let upstream = Upstream::new(|seen| Reply::ok().after(secs(5 * seen.index as u64)));
    let layer = RouteLimitLayer::new(1).idle_timeout(secs(1));
    let bare = hyper_client(layer.connector_layer().layer(Dialer::new(&upstream)));
    fetch(&layer.layer(bare.clone()), API).await.unwrap();
    settle().await;
    let response = bare.request(get(API).map(tower_route_limit::RequestBody::new)).await.unwrap();
    assert_eq!((read(response).await.unwrap(), upstream.sockets().total()), ("ok".into(), 1));
}

#[tokio::test(start_paused = true)]
async fn an_upgraded_socket_leaves_the_cap_and_stays_open() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let upstream = Upstream::raw(|_, mut io| async move {
        _ = io.read(&mut [0; 1024]).await;
        _ = io
            .write_all(
                b"HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: echo\r\n\r\n",
            )
            .await;
        let (mut reader, mut writer) = tokio::io::split(io);
        _ = tokio::io::copy(&mut reader, &mut writer).await;
    });
    let layer = RouteLimitLayer::new(1).idle_timeout(secs(1)).max_age(secs(1));
    let client = client(&layer, &Dialer::new(&upstream));
    let mut tunnels = Vec::new();
    for _ in 0..3 {
        let response = start(&client, get(API)).await.unwrap().unwrap();
        tunnels.push(hyper_util::rt::TokioIo::new(hyper::upgrade::on(response).await.unwrap()));
    }
    sleep(secs(60)).await;
    assert_eq!((usage(&layer).in_use, usage(&layer).sockets), (0, 0));
    for tunnel in &mut tunnels {
        tunnel.write_u8(7).await.unwrap();
        assert_eq!(tunnel.read_u8().await.unwrap(), 7);
    }
}

#[tokio::test(start_paused = true)]
async fn joining_more_calls_than_there_are_sockets_does_not_deadlock() {
    let mut client = client(
        &RouteLimitLayer::new(100).total_sockets(2),
        &Dialer::new(&Upstream::new(|_| Reply::ok())),
    );
    let calls = join_all((0..9).map(|host| client.call(get(format!("http://host-{host}")))));
    for response in timeout(secs(1), calls).await.unwrap() {
        assert_eq!(read(response.unwrap()).await.unwrap(), "ok");
    }
}
