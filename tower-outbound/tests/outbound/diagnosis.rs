//! Each finding on a real reproduction.

use testkit::{Dialer, FakeResolver, Reply, Upstream, get, ms, post, secs, settle, tls};
use tokio::time::sleep;
use tower::{ServiceExt, service_fn};
use tower_outbound::metrics::Finding;
use tower_outbound::metrics::FindingKind::{self, *};
use tower_outbound::{Client, ClientBuilder, TimedResolver};

use crate::{API, burst, fetch, over};

fn limited(limit: usize) -> ClientBuilder {
    Client::builder().timeout(secs(2)).limit(|it| it.limit(limit))
}

/// The first finding, which must be of `kind` and must clear once the window has passed.
async fn first(client: &Client, kind: FindingKind) -> Finding {
    let findings = client.metrics().diagnose();
    assert_eq!(findings.first().map(|finding| finding.kind), Some(kind), "{findings:#?}");
    sleep(secs(61)).await;
    assert!(client.metrics().diagnose().is_empty(), "{:#?}", client.metrics().diagnose());
    findings[0].clone()
}

async fn in_turn(client: &Client, url: &str, calls: usize) {
    for _ in 0..calls {
        _ = fetch(client, url).await;
        settle().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_healthy_client_has_no_findings() {
    let upstream = Upstream::new(|seen| match seen.index % 100 {
        7 => Reply::status(503),
        index => Reply::ok().after(ms(if index % 5 == 0 { 170 } else { 20 })),
    });
    let client = limited(50).build_with_connector(Dialer::slow(&upstream, ms(30)));
    for _ in 0..20 {
        burst(&client, API, 40).await;
        assert!(client.metrics().diagnose().is_empty(), "{:#?}", client.metrics().diagnose());
    }
}

#[tokio::test(start_paused = true)]
async fn unread_responses() {
    let client = over(limited(1), &Upstream::new(|_| Reply::ok().text(vec![0; 1 << 20])));
    let _unread = client.send(get(API)).await.unwrap();
    let _starved = tokio::spawn(fetch(&client, API));
    sleep(ms(1500)).await;
    let finding = first(&client, UnreadResponses).await;
    assert_eq!(
        (&*finding.route, &*finding.evidence),
        ("http://api.test:80", "1 unread, the oldest for 1.5s, with 1 in the queue")
    );
}

#[tokio::test(start_paused = true)]
async fn a_limit_too_small_for_its_callers_or_for_their_rate() {
    let upstream = Upstream::new(|_| Reply::ok().after(ms(50)));
    let client = over(limited(2), &upstream);
    burst(&client, API, 40).await;
    assert!(first(&client, LimitTooSmall).await.remedy.contains("to 40,"));

    // 200 calls a second of 50 ms each need 10 slots.
    for _ in 0..2000 {
        tokio::spawn(fetch(&client, API));
        sleep(ms(5)).await;
    }
    sleep(secs(2)).await;
    let remedy = first(&client, LimitTooSmall).await.remedy;
    assert!(remedy.contains("to 12,") || remedy.contains("to 13,"), "{remedy}");
}

#[tokio::test(start_paused = true)]
async fn slow_calls_starving_fast_ones() {
    let upstream = Upstream::new(|seen| {
        Reply::ok().after(if seen.path() == "/batch" { secs(20) } else { ms(50) })
    });
    let client =
        over(limited(2).timeout(secs(30)).limit(|it| it.queue_timeout(secs(1))), &upstream);
    in_turn(&client, API, 5).await;
    let _batches = [(); 2].map(|()| tokio::spawn(fetch(&client, "http://api.test/batch")));
    settle().await;
    in_turn(&client, API, 3).await;
    let findings = client.metrics().diagnose();
    assert_eq!(findings[0].kind, SlowCallsStarveFast, "while they run");
    sleep(secs(20)).await;
    first(&client, SlowCallsStarveFast).await;
}

#[tokio::test(start_paused = true)]
async fn stale_connections() {
    let upstream =
        Upstream::new(
            |seen| if seen.index_on_connection == 0 { Reply::ok() } else { Reply::close() },
        );
    let client = over(limited(10), &upstream);
    in_turn(&client, API, 20).await;
    first(&client, StaleConnections).await;
}

#[tokio::test(start_paused = true)]
async fn slow_dns() {
    for lookup in [ms(400), secs(5)] {
        let dialer = Dialer::new(&Upstream::new(|_| Reply::ok()));
        let resolving = service_fn(move |uri| {
            let dialer = dialer.clone();
            async move {
                TimedResolver::new(FakeResolver(lookup))
                    .oneshot("api.test".parse().unwrap())
                    .await?;
                dialer.oneshot(uri).await
            }
        });
        let client = limited(2).build_with_connector(resolving);
        burst(&client, API, 10).await;
        first(&client, SlowDns).await;
    }
}

#[tokio::test(start_paused = true)]
async fn connections_not_reused() {
    let client = over(limited(10), &Upstream::new(|_| Reply::ok().header("connection", "close")));
    in_turn(&client, API, 20).await;
    assert!(first(&client, ConnectionsNotReused).await.remedy.contains("keep-alive"));

    let client = over(limited(10), &Upstream::new(|_| Reply::ok().text(vec![0; 1 << 20])));
    for _ in 0..20 {
        client.send(post(API, "")).await.unwrap();
    }
    assert!(first(&client, ConnectionsNotReused).await.remedy.contains("read response bodies"));
}

#[tokio::test(start_paused = true)]
async fn http2_expected_or_seen_before() {
    const URL: &str = "https://api.test";
    let (http2, http1) = (
        Upstream::new(|_| Reply::ok()).tls(&["h2"]),
        Upstream::new(|_| Reply::ok()).tls(&["http/1.1"]),
    );
    let expecting = limited(10)
        .metrics(|it| it.expect_http2(URL))
        .build_with_connector(tls::connector(Dialer::new(&http1)));
    in_turn(&expecting, URL, 3).await;
    first(&expecting, Http2Fallback).await;

    let dialer = Dialer::new(&http2);
    let client = limited(10).build_with_connector(tls::connector(dialer.clone()));
    in_turn(&client, URL, 3).await;
    dialer.redirect(&http1);
    http2.restart();
    in_turn(&client, URL, 5).await;
    first(&client, Http2Fallback).await;
}

#[tokio::test(start_paused = true)]
async fn an_exhausted_retry_budget() {
    let client = over(limited(100), &Upstream::new(|_| Reply::status(503)));
    burst(&client, API, 100).await;
    assert_eq!(client.metrics().diagnose()[1].kind, RetryBudgetExhausted);
    first(&client, UpstreamFailing).await;
}

#[tokio::test(start_paused = true)]
async fn a_slow_upstream_comes_before_the_queue_that_it_causes() {
    for (work, deadline) in [(ms(1500), secs(60)), (secs(60), ms(300))] {
        let client =
            over(limited(5).timeout(deadline), &Upstream::new(move |_| Reply::ok().after(work)));
        burst(&client, API, 20).await;
        first(&client, SlowUpstream).await;
    }
}
