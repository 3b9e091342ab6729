//! A route whose dials fail: for a moment, for long, or from the start.

use testkit::{Host, Network, Reply, Upstream, get, ms, post, secs, settle, tls};
use tokio::time::{Instant, sleep};
use tower_outbound::{Client, ClientBuilder, Delivery, ErrorKind};

use crate::{API, failures, fetch, on, speaking, traffic};

/// A client that has used a server, which then goes down as `host`.
async fn after_a_fall(builder: ClientBuilder, host: Host) -> (Client, Network, Upstream) {
    let upstream = Upstream::new(|_| Reply::ok().after(ms(5)));
    let network = Network::of(std::slice::from_ref(&upstream));
    let client = on(&network, builder);
    fetch(&client, API).await.unwrap();
    network.set(0, host);
    upstream.restart();
    settle().await;
    (client, network, upstream)
}

#[tokio::test(start_paused = true)]
async fn a_restart_costs_no_call_and_no_dial_for_each() {
    for http2 in [false, true] {
        let (client, network, upstream) = after_a_fall(speaking(http2), Host::Refusing).await;
        let comes_back = async {
            sleep(secs(2)).await;
            network.set(0, Host::Up(upstream.clone()));
            network.sockets().total()
        };
        let (calls, dials) =
            tokio::join!(traffic(40, secs(3), || client.send(post(API, "order"))), comes_back);
        assert_eq!((failures(&calls), upstream.count()), (0, calls.len() + 1));
        assert!(dials <= 25, "{dials}");
    }
}

#[tokio::test(start_paused = true)]
async fn in_an_outage_calls_fail_at_once_until_a_probe_connects() {
    for (http2, host) in
        [false, true].into_iter().flat_map(|it| [(it, Host::Dropping), (it, Host::Refusing)])
    {
        let (client, network, upstream) = after_a_fall(speaking(http2), host.clone()).await;
        let comes_back = async {
            sleep(secs(60)).await;
            let error = client.send(post(API, "order")).await.unwrap_err();
            assert!(
                error.delivery() == Delivery::NeverSent
                    && error.to_string().contains("unreachable"),
                "{error}"
            );
            assert!(client.metrics().snapshot().routes[0].unreachable);
            network.set(0, Host::Up(upstream.clone()));
        };
        let (calls, ()) = tokio::join!(traffic(20, secs(65), || client.send(get(API))), comes_back);
        for (began, took, is_ok) in calls {
            assert!(
                !(secs(12)..secs(60)).contains(&began) || took.is_zero(),
                "{host:?} {began:?}: {took:?}"
            );
            assert!(began + took <= secs(12) || began >= secs(12), "{host:?} {began:?}: {took:?}");
            assert!(began < secs(62) || is_ok, "{host:?} {began:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_verdict_that_nothing_has_tested_lately_fails_no_call() {
    let (client, network, upstream) = after_a_fall(Client::builder(), Host::Refusing).await;
    traffic(20, secs(10), || client.send(get(API))).await;
    network.set(0, Host::Up(upstream));
    sleep(ms(1100)).await;
    assert_eq!(client.send(post(API, "order")).await.unwrap().body().report().attempts(), 1);
}

#[tokio::test(start_paused = true)]
async fn only_a_route_that_was_working_is_waited_for_and_for_half_the_time() {
    let quick = || Client::builder().retry(|it| it.attempts(2).backoff(ms(1), ms(1)));
    let no_retries =
        after_a_fall(Client::builder().retry(|it| it.attempts(1)), Host::Refusing).await.0;
    let short = after_a_fall(quick().timeout(secs(1)), Host::Refusing).await.0;
    let (unknown, never_up) = (Network::default(), Network::default());
    never_up.answer([0]);
    let secure = Network::of(&[Upstream::new(|_| Reply::ok()).tls(&["h2"])]);
    for (client, url, wait) in [
        (no_retries, API, ms(0)),
        (short, API, ms(500)),
        (on(&unknown, quick()), API, ms(0)),
        (on(&never_up, quick()), API, ms(0)),
        (on(&secure, quick().tls_config(tls::distrustful_config())), "https://api.test", ms(0)),
    ] {
        let began = Instant::now();
        let error = fetch(&client, url).await.unwrap_err();
        assert_eq!((error.kind(), error.delivery()), (ErrorKind::Connect, Delivery::NeverSent));
        assert!((wait..=wait * 3 / 2 + ms(5)).contains(&began.elapsed()), "{error}");
    }
}
