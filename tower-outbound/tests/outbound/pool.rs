//! Connections: streams, windows, caps, and sockets that hang or go silent.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use futures_util::future::{join_all, try_join_all};
use http::Version;
use testkit::{
    BodySender, Dialer, Received, Reply, RequestExt, Upstream, drain, get, ms, post, read, secs,
    settle, streaming, tls,
};
use tokio::time::{Instant, sleep};
use tower_outbound::limit::Lane;
use tower_outbound::{Client, Delivery, ErrorKind, Phase, Timeout};

use crate::{API, both_pools, burst, failures, fetch, over, speaking, traffic};

const WATCH: &str = "http://api.test/watch";

/// Keeps the response to `/watch` open, and answers the rest at once.
fn watches() -> impl Fn(&Received) -> Reply + Send + Sync + 'static {
    let senders = Mutex::<Vec<BodySender>>::default();
    move |seen| match seen.path() {
        "/watch" => {
            let (sender, body) = streaming();
            senders.lock().unwrap().push(sender);
            Reply::ok().body(body)
        }
        _ => Reply::ok(),
    }
}

#[tokio::test(start_paused = true)]
async fn http2_responses_that_are_joined_before_any_is_read_do_not_stall_the_late_one() {
    for setup in both_pools(true) {
        let upstream = Upstream::new(|seen| {
            Reply::ok().text(vec![7; 60 << 10]).after(secs((seen.index == 0).into()))
        });
        let client = setup.over(Client::builder(), &upstream);
        for response in try_join_all((0..100).map(|_| client.send(get(API)))).await.unwrap() {
            assert_eq!(drain(response.into_body()).await.unwrap(), 60 << 10, "{setup:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn large_unread_responses_do_not_stall_their_connection() {
    let upstream = Upstream::new(|seen| {
        if seen.index < 3 { Reply::ok().text(vec![7; 8 << 20]) } else { Reply::ok() }
    });
    let client = over(speaking(true), &upstream);
    let _unread = try_join_all((0..3).map(|_| client.send(get(API)))).await.unwrap();
    settle().await;
    assert_eq!(tokio::time::timeout(ms(1), fetch(&client, API)).await.unwrap().unwrap(), "ok");
    assert_eq!(upstream.sockets().total(), 1);
}

#[tokio::test(start_paused = true)]
async fn at_the_servers_stream_limit_another_connection_opens_or_calls_wait_as_queued() {
    for sockets in [9, 1] {
        let upstream = Upstream::with_streams(8, watches());
        let client = over(speaking(true).limit(|it| it.total_sockets(sockets)), &upstream);
        let _open = try_join_all((0..8).map(|_| client.send(get(WATCH)))).await.unwrap();
        let posts = join_all(
            (0..13).map(|_| client.send(post(API, "order").with(Timeout::total(secs(2))))),
        );
        let waiting = async {
            sleep(secs(1)).await;
            client.metrics().snapshot().total.waiting
        };
        let (results, waiting) = tokio::join!(posts, waiting);
        assert_eq!(waiting, Some(if sockets == 1 { 13 } else { 0 }));
        for result in results {
            let error = result.err().map(|error| (error.phase(), error.delivery()));
            assert_eq!(error, (sockets == 1).then_some((Phase::Queue, Delivery::NeverSent)));
        }
        assert_eq!(upstream.count(), if sockets == 1 { 8 } else { 21 });
    }
}

#[tokio::test(start_paused = true)]
async fn a_cold_burst_keeps_to_a_small_stream_limit_from_the_first_request() {
    let upstream = Upstream::with_streams(4, |_| Reply::ok().after(ms(10)));
    let client = over(speaking(true).retry(|it| it.attempts(1)), &upstream);
    for response in try_join_all((0..100).map(|_| client.send(post(API, "order")))).await.unwrap() {
        assert_eq!(response.body().report().attempts(), 1);
    }
    assert_eq!((upstream.count(), upstream.sockets().total()), (100, 25));
}

#[tokio::test(start_paused = true)]
async fn one_hung_dial_does_not_hold_up_an_http2_route() {
    let upstream = Upstream::new(|_| Reply::ok().after(ms(5))).tls(&["h2"]);
    for setup in both_pools(false) {
        let dialer = Dialer::new(&upstream);
        let client =
            setup.build(Client::builder().timeout(secs(2)), tls::connector(dialer.clone()));
        client.fetch("https://api.test").await.unwrap();
        upstream.restart();
        settle().await;
        dialer.set_handshake(secs(3600));
        let calls = traffic(100, secs(12), || client.send(get("https://api.test")));
        let only_one = async {
            settle().await;
            dialer.set_handshake(ms(1));
        };
        assert_eq!(failures(&tokio::join!(calls, only_one).0), 0, "{setup:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn retired_connections_that_carry_only_released_streams_leave_the_cap() {
    for setup in both_pools(true) {
        let upstream = Upstream::new(watches());
        let builder =
            Client::builder().limit(|it| it.limit(4).release_at_head(true).max_age(secs(1)));
        let (client, mut open) = (setup.over(builder, &upstream), Vec::new());
        for _ in 0..6 {
            open.push(client.send(get(WATCH).with(Timeout::head_within(secs(5)))).await.unwrap());
            sleep(secs(2)).await;
        }
        client.fetch(API).await.unwrap();
        let detached = client.metrics.snapshot().total.sockets.unwrap().detached;
        assert!(detached >= 3 && client.limits.usage(API).unwrap().sockets <= 4, "{setup:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn thousands_of_hosts_share_a_total_of_sockets() {
    for setup in both_pools(false) {
        let dialer = Dialer::new(&Upstream::new(|_| Reply::ok().after(ms(50))));
        let builder = Client::builder().timeout(secs(5)).limit(|it| it.total_sockets(500));
        let client = setup.build(builder, dialer.clone());
        try_join_all(
            (0..5000).map(|host| tokio::spawn(client.fetch(&format!("http://{host}.test")))),
        )
        .await
        .unwrap()
        .into_iter()
        .for_each(|result| drop(result.unwrap()));
        assert_eq!(dialer.sockets().peak(), 500, "{setup:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_crawler_keeps_only_so_many_idle_sockets() {
    let dialer = Dialer::new(&Upstream::new(|_| Reply::ok().after(ms(5))));
    let client = Client::builder()
        .limit(|it| it.total_idle_sockets(200))
        .build_with_connector(dialer.clone());
    for batch in 0..20 {
        try_join_all((0..100).map(|host| fetch(&client, &format!("http://{batch}-{host}.test"))))
            .await
            .unwrap();
    }
    settle().await;
    assert!(dialer.sockets().now() == 200 && dialer.sockets().peak() <= 400, "{dialer:?}");
}

#[tokio::test(start_paused = true)]
async fn a_lane_of_http1_streams_holds_no_more_sockets_than_its_limit() {
    for setup in both_pools(false) {
        let upstream = Upstream::new(watches());
        let lane = Lane::path_prefix("watches", 2, "/watch");
        let client = setup.over(
            Client::builder().limit(|it| it.limit(4).release_at_head(true).lane(lane)),
            &upstream,
        );
        let open =
            join_all((0..6).map(|_| client.send(get(WATCH).with(Timeout::head_within(secs(1))))))
                .await;
        assert_eq!((open.iter().flatten().count(), upstream.sockets().now()), (2, 2), "{setup:?}");
        assert!(client.burst(API, 20).await.iter().all(Result::is_ok));
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_socket_takes_its_idle_siblings_with_it() {
    let is_silent = Arc::new(AtomicBool::new(false));
    let flag = is_silent.clone();
    let upstream = Upstream::new(move |seen| match seen.connection {
        ..12 if flag.load(SeqCst) => Reply::hang(),
        _ => Reply::ok().after(ms(5)),
    });
    let client = over(Client::builder().deadline(|it| it.head_timeout(secs(1))), &upstream);
    burst(&client, API, 12).await;
    settle().await;
    is_silent.store(true, SeqCst);
    assert_eq!(client.send(get(API)).await.unwrap().body().report().attempts(), 2);
    settle().await;
    assert_eq!(upstream.sockets().now(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_request_marked_http2_goes_over_http1_unless_it_is_grpc() {
    let upstream = Upstream::new(|_| Reply::ok()).tls(&["http/1.1"]);
    let client = Client::builder()
        .tls_config(tls::client_config())
        .build_with_connector(Dialer::new(&upstream));
    let marked = || {
        let mut request = post("https://api.test", "order");
        *request.version_mut() = Version::HTTP_2;
        request
    };
    assert_eq!(client.send(marked()).await.unwrap().version(), Version::HTTP_11);
    let error = client.send(marked().header("content-type", "application/grpc")).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.delivery(), upstream.count()),
        (ErrorKind::InvalidRequest, Delivery::NeverSent, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_cold_burst_over_tls_keeps_one_http2_connection() {
    let upstream = Upstream::new(|_| Reply::ok().after(ms(5))).tls(&["h2"]);
    let client = Client::builder()
        .tls_config(tls::client_config())
        .build_with_connector(Dialer::new(&upstream));
    assert!(burst(&client, "https://api.test", 50).await.iter().all(Result::is_ok));
    settle().await;
    assert_eq!(upstream.sockets().now(), 1);
}

#[tokio::test(start_paused = true)]
async fn warm_opens_connections_within_the_limit() {
    for (http2, calls, sockets) in [(false, 3, 3), (false, 9, 5), (true, 9, 1)] {
        let upstream = Upstream::new(|_| Reply::ok().after(ms(5)));
        let client = over(speaking(http2).limit(|it| it.limit(5)), &upstream);
        client.warm(API.parse().unwrap(), calls).await.unwrap();
        assert_eq!((upstream.sockets().total(), upstream.count()), (sockets, 0));
        assert!(burst(&client, API, calls).await.iter().all(Result::is_ok));
        assert_eq!(upstream.sockets().total(), sockets);
    }
}

#[tokio::test(start_paused = true)]
async fn shutdown_lets_begun_calls_end_and_cuts_what_outlasts_its_limit() {
    for (http2, limit, is_in_time) in
        [(false, 9, true), (true, 9, true), (false, 1, false), (true, 1, false)]
    {
        let dialer = Dialer::new(&Upstream::new(|_| Reply::ok().after(secs(2))));
        let client = speaking(http2).limit(|it| it.limit(2)).build_with_connector(dialer.clone());
        let calls: Vec<_> = (0..4).map(|_| tokio::spawn(client.send(post(API, "order")))).collect();
        let calls = join_all(calls.into_iter().map(async |call| read(call.await.unwrap()?).await));
        settle().await;
        let began = Instant::now();
        let (results, has_ended) = tokio::join!(calls, client.shutdown(secs(limit)));
        assert_eq!(has_ended, is_in_time);
        assert!(
            results.iter().all(|it| it.is_ok() == is_in_time)
                && began.elapsed() < secs(limit.min(4)) + ms(50)
        );
        settle().await;
        let error = fetch(&client, API).await.unwrap_err();
        assert_eq!(
            (error.kind().as_str(), error.delivery(), dialer.sockets().now()),
            ("shutting_down", Delivery::NeverSent, 0)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_snapshot_of_one_client_looks_at_no_call_of_another() {
    let upstream = Upstream::new(|_| Reply::hang());
    let clients: Vec<_> = (0..20).map(|_| over(speaking(true), &upstream)).collect();
    for (index, client) in clients.iter().enumerate() {
        (0..index).for_each(|_| drop(tokio::spawn(client.send(get(API)))));
    }
    settle().await;
    assert!(clients.iter().map(|it| it.metrics().snapshot().total.in_flight).eq(0..20));
}

#[tokio::test(start_paused = true)]
async fn a_dial_that_lost_its_race_does_not_disturb_the_call_that_began_it() {
    let dialer =
        Dialer::slow(&Upstream::new(|_| Reply::ok().after(secs(3))).tls(&["http/1.1"]), secs(2));
    let builder =
        Client::builder().tls_config(tls::client_config()).deadline(|it| it.dial_timeout(ms(2500)));
    let client = builder.build_with_connector(dialer.clone());
    let only_one = async {
        settle().await;
        dialer.set_handshake(ms(1));
    };
    let response =
        tokio::join!(client.send(post("https://api.test", "order")), only_one).0.unwrap();
    assert_eq!(response.body().report().spent(Phase::Head), Some(secs(3)));
}
