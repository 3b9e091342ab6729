//! Several addresses behind one name, and several backends behind one address.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use futures_util::stream;
use testkit::{Host, Network, Reply, RequestExt, Upstream, get, ms, post, read, secs, settle, tls};
use tokio::time::{Instant, sleep};
use tower_outbound::metrics::Replica;
use tower_outbound::retry::Hedge;
use tower_outbound::{Client, Timeout};

use crate::{API, burst, failures, fetch, on, over, speaking, traffic};

fn healthy() -> Upstream {
    Upstream::new(|_| Reply::ok().after(ms(10)))
}

fn fleet(count: usize) -> Vec<Upstream> {
    (0..count).map(|_| healthy()).collect()
}

fn replicas(client: &Client) -> Vec<Replica> {
    client.metrics().snapshot().routes.remove(0).replicas
}

#[tokio::test(start_paused = true)]
async fn an_address_that_drops_or_refuses_dials_costs_no_attempt() {
    for (seed, host) in (0..20).zip([Host::Dropping, Host::Refusing].into_iter().cycle()) {
        fastrand::seed(seed);
        let network = Network::of(&fleet(3));
        network.set(0, host);
        let client = on(&network, speaking(seed % 4 < 2).retry(|it| it.attempts(1)));
        let calls = traffic(50, secs(1), || client.send(post(API, "order"))).await;
        assert!(
            calls.iter().all(|(_, took, is_ok)| *is_ok && *took < ms(500)),
            "{seed}: {calls:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_fails_is_ejected_and_comes_back_through_trials() {
    for http2 in [false, true] {
        fastrand::seed(1);
        let (mut upstreams, is_bad) = (fleet(3), Arc::new(AtomicBool::new(true)));
        let flag = is_bad.clone();
        upstreams[0] = Upstream::new(move |_| {
            if flag.load(SeqCst) { Reply::status(502) } else { Reply::ok().after(ms(10)) }
        });
        let client = on(&Network::of(&upstreams), speaking(http2));
        let calls = traffic(100, secs(30), || client.send(post(API, "order"))).await;
        assert!(failures(&calls) < 10, "{}", failures(&calls));
        let bad = replicas(&client).remove(0);
        assert_eq!(
            (bad.address, bad.state, bad.failures),
            (Network::address(0), "ejected", bad.calls)
        );

        is_bad.store(false, SeqCst);
        traffic(20, secs(40), || client.send(post(API, "order"))).await;
        let before = upstreams[0].count();
        traffic(100, secs(3), || client.send(post(API, "order"))).await;
        assert!(upstreams[0].count() - before > 70, "{:?}", replicas(&client));
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_replica_gets_few_calls_and_a_hedge_or_retry_goes_elsewhere() {
    for (http2, is_hedging) in [(false, false), (false, true), (true, false), (true, true)] {
        fastrand::seed(2);
        let mut upstreams = fleet(3);
        upstreams[0] = Upstream::new(|_| Reply::ok().after(ms(200)));
        let hedge = |it: tower_outbound::retry::IdempotentRetryLayer| {
            if is_hedging { it.hedge(Hedge::after(ms(30))) } else { it }
        };
        let client = on(&Network::of(&upstreams), speaking(http2).retry(hedge));
        let calls = traffic(100, secs(10), || client.send(get(API))).await;
        assert!((1..50).contains(&upstreams[0].count()), "{}", upstreams[0].count());
        assert!(calls.iter().all(|(_, took, is_ok)| *is_ok && (!is_hedging || *took < ms(100))));
    }
    let failing = [0; 3].map(|_| Upstream::new(|_| Reply::status(503)));
    let response = on(&Network::of(&failing), Client::builder()).send(get(API)).await.unwrap();
    assert!(failing.iter().all(|it| it.count() == 1), "{:?}", response.body().report().history());
}

#[tokio::test(start_paused = true)]
async fn an_error_of_every_replica_a_slow_endpoint_or_a_tiny_deadline_is_held_against_none() {
    for seed in 0..4 {
        fastrand::seed(seed);
        let upstreams = [0; 3].map(|_| {
            Upstream::new(|seen| match seen.path() {
                "/broken" => Reply::status(500),
                "/slow" => Reply::ok().after(secs(2)),
                _ => Reply::ok().after(ms(10)),
            })
        });
        let client = on(&Network::of(&upstreams), speaking(true));
        let any = || match fastrand::u8(..20) {
            0..2 => get("http://api.test/broken"),
            2 => get("http://api.test/slow"),
            3..6 => get(API).with(Timeout::total(ms(2))),
            _ => get(API),
        };
        traffic(200, secs(15), || client.send(any())).await;
        assert!(upstreams.iter().all(|it| it.count() > 750), "{seed}: {:?}", replicas(&client));
        assert!(
            replicas(&client).iter().all(|it| it.state == "healthy" && it.failures < it.calls / 6)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_connection_that_keeps_failing_is_replaced_but_not_in_a_storm() {
    for (setup, status) in crate::every_setup().flat_map(|setup| [(setup, 503), (setup, 421)]) {
        let upstream = Upstream::new(move |seen| {
            Reply::status(if seen.connection == 0 { status } else { 200 })
        });
        let client = setup.over(Client::builder(), &upstream);
        for _ in 0..20 {
            assert_eq!(client.send(get(API)).await.unwrap().status(), 200, "{setup:?} {status}");
            settle().await;
        }
    }
    for http2 in [false, true] {
        let upstream = Upstream::new(|_| Reply::status(503));
        let client = over(speaking(http2), &upstream);
        traffic(100, secs(5), || client.send(post(API, "order"))).await;
        assert!(upstream.sockets().total() <= 12, "{}", upstream.sockets().total());
    }
}

#[tokio::test(start_paused = true)]
async fn calls_follow_a_name_that_moves() {
    for http2 in [false, true] {
        let upstreams = fleet(4);
        let network = Network::of(&upstreams);
        network.answer([0]);
        let client = on(&network, speaking(http2));
        let mut failed = failures(&traffic(20, secs(3), || client.send(get(API))).await);
        network.answer(1..4);
        failed += failures(&traffic(20, secs(15), || client.send(get(API))).await);
        assert!(upstreams.iter().all(|it| it.count() > 10));
        failed += failures(&traffic(20, secs(60), || client.send(get(API))).await);
        let before = upstreams[0].count();
        failed += failures(&traffic(20, secs(15), || client.send(get(API))).await);
        assert_eq!(
            (failed, upstreams[0].count(), upstreams[0].sockets().now(), replicas(&client).len()),
            (0, before, 0, 3)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_last_answer_outlives_failing_lookups_for_a_while() {
    let upstream = Upstream::new(|_| Reply::ok().header("connection", "close"));
    let network = Network::of(&[upstream]);
    let client = on(&network, Client::builder().retry(|it| it.attempts(1)));
    fetch(&client, API).await.unwrap();
    network.answer([]);
    assert_eq!(failures(&traffic(5, secs(60), || client.send(get(API))).await), 0);
    sleep(secs(300)).await;
    assert_eq!(fetch(&client, API).await.unwrap_err().phase().as_str(), "dns");
}

#[tokio::test(start_paused = true)]
async fn a_quiet_route_keeps_one_connection_and_a_huge_name_keeps_to_the_cap() {
    let network = Network::of(&fleet(5));
    let client = on(&network, Client::builder());
    for _ in 0..30 {
        fetch(&client, API).await.unwrap();
        sleep(secs(5)).await;
    }
    assert_eq!(network.sockets().total(), 1);

    let network = Network::of(&vec![healthy(); 1000]);
    let client = on(&network, Client::builder().limit(|it| it.limit(10)));
    let calls = traffic(200, secs(10), || client.send(get(API))).await;
    assert_eq!((failures(&calls), network.sockets().peak()), (0, 10));
    assert!(network.sockets().total() <= 25, "{}", network.sockets().total());
}

#[tokio::test(start_paused = true)]
async fn without_balancing_calls_keep_to_the_first_address_that_connects() {
    let upstreams = fleet(3);
    let network = Network::of(&upstreams);
    network.set(0, Host::Refusing);
    let client = on(&network, Client::builder().pool(|it| it.balance(false)));
    assert_eq!(failures(&traffic(200, secs(2), || client.send(get(API))).await), 0);
    assert_eq!(upstreams[2].count(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_list_or_a_stream_gives_the_addresses_and_tls_keeps_the_name() {
    let upstreams = [0; 2].map(|_| healthy().tls(&["http/1.1"]));
    let (lists, mut receiver) = tokio::sync::mpsc::unbounded_channel();
    let builder = || Client::builder().tls_config(tls::client_config());
    let url = "https://api.test/";

    let fixed = builder().pool(|it| it.addresses(url, [Network::address(1)]));
    let response =
        fixed.build_with_connector(Network::of(&upstreams)).send(get(url)).await.unwrap();
    assert_eq!(response.body().report().peer(), Some(Network::address(1)));
    assert_eq!(
        (read(response).await.unwrap(), upstreams[1].received()[0].header("host")),
        ("ok".into(), Some("api.test"))
    );

    let discovered =
        builder().pool(|it| it.discover(url, stream::poll_fn(move |cx| receiver.poll_recv(cx))));
    let client = discovered.build_with_connector(Network::of(&upstreams));
    for index in [0, 1, 0] {
        lists.send(vec![Network::address(index)]).unwrap();
        sleep(secs(5)).await;
        let (before, began) = (upstreams[index].count(), Instant::now());
        assert!(
            burst(&client, url, 5).await.iter().all(Result::is_ok) && began.elapsed() < ms(100)
        );
        assert_eq!(upstreams[index].count(), before + 5);
    }
}

#[tokio::test(start_paused = true)]
async fn an_address_that_refuses_is_not_dialled_in_a_loop_while_another_hangs() {
    let network = Network::of(&fleet(2));
    network.set(0, Host::Dropping);
    network.set(1, Host::Refusing);
    let client = on(&network, Client::builder().timeout(secs(5)));
    let storm = async {
        while network.sockets().total() < 50 {
            settle().await;
        }
    };
    tokio::select! {
        result = fetch(&client, API) => assert!(result.is_err()),
        () = storm => panic!("50 dials"),
    }
}

#[tokio::test(start_paused = true)]
async fn addresses_for_one_route_leave_the_others_with_one_layer_of_tls() {
    let network = Network::of(&[healthy().tls(&["h2"])]);
    let builder = Client::builder()
        .tls_config(tls::client_config())
        .pool(|it| it.addresses("https://other.test", [Network::address(0)]));
    fetch(&builder.build_with_connector(tls::connector(network)), "https://api.test")
        .await
        .unwrap();
}
