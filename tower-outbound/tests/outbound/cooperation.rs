//! What the layers gain from each other.

use testkit::{Dialer, Reply, RequestExt, Upstream, get, ms, post, read, secs, settle};
use tokio::time::{Instant, sleep};
use tower_outbound::deadline::DeadlineHeader;
use tower_outbound::retry::Hedge;
use tower_outbound::{Client, ClientBuilder, Delivery, ErrorKind, Phase, StopReason, Timeout};

use crate::{API, burst, fetch, over};

fn one_slot(deadline: u64) -> ClientBuilder {
    Client::builder().timeout(ms(deadline)).limit(|limit| limit.limit(1))
}

/// Takes as many milliseconds as the path says.
fn timed() -> Upstream {
    Upstream::new(|seen| Reply::ok().after(ms(seen.path()[1..].parse().unwrap_or(0))))
}

/// Holds the slot for `millis`, whatever the client's deadline.
async fn occupy(client: &Client, millis: u64) {
    tokio::spawn(client.send(get(format!("{API}/{millis}")).with(Timeout::total(secs(60)))));
    tokio::task::yield_now().await;
}

#[tokio::test(start_paused = true)]
async fn a_call_that_expires_in_the_queue_says_so() {
    let client = over(one_slot(2000), &timed());
    occupy(&client, 5000).await;
    assert_eq!(
        client.send(post(API, "order")).await.unwrap_err().to_string(),
        "deadline of 2s exceeded waiting for a slot on http://api.test:80 (queue 2.0s, 1 of 1 in use); the request was never sent"
    );
    let total = client.metrics().snapshot().total;
    assert_eq!(
        (total.expiries, total.waiting, total.limit),
        ([("queue", 1)].into(), Some(0), Some(1))
    );
}

#[tokio::test(start_paused = true)]
async fn time_in_the_queue_comes_off_the_servers_time() {
    let upstream = timed();
    let client =
        over(one_slot(200).deadline(|it| it.propagate(DeadlineHeader::envoy())), &upstream);
    occupy(&client, 150).await;
    let error = client.send(post("http://api.test/100", "order")).await.unwrap_err();
    assert_eq!(
        (error.report().total(), error.phase(), error.delivery()),
        (Some(ms(200)), Phase::Head, Delivery::PossiblyProcessed)
    );
    assert_eq!(upstream.received()[1].header("x-envoy-upstream-rq-timeout-ms"), Some("50"));
}

#[tokio::test(start_paused = true)]
async fn the_queue_has_its_own_cap_and_does_not_count_against_the_dials() {
    let upstream = Upstream::new(|_| Reply::ok().header("connection", "close").after(ms(270)));
    let builder = one_slot(2000).deadline(|it| it.dial_timeout(ms(50)).queue_timeout(ms(400)));
    let client = builder.build_with_connector(Dialer::slow(&upstream, ms(30)));
    let kinds: Vec<_> = burst(&client, API, 3)
        .await
        .into_iter()
        .map(|call| call.err().map(|error| (error.kind(), error.attempts())))
        .collect();
    assert_eq!(kinds, [None, None, Some((ErrorKind::QueueTimeout, 1))]);
}

#[tokio::test(start_paused = true)]
async fn each_attempt_is_told_its_own_share_of_the_deadline() {
    let upstream = Upstream::new(|_| Reply::hang());
    let builder =
        one_slot(500).deadline(|it| it.attempt_timeout(ms(200)).propagate(DeadlineHeader::envoy()));
    let client = over(builder.retry(|it| it.backoff(ms(0), ms(0)).attempts(9)), &upstream);
    let error = client.send(get(API)).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.attempts(), error.report().spent(Phase::Head)),
        (ErrorKind::DeadlineExceeded, 3, Some(ms(500)))
    );
    let told: Vec<_> = upstream
        .received()
        .iter()
        .map(|seen| seen.headers["x-envoy-upstream-rq-timeout-ms"].clone())
        .collect();
    assert_eq!(told, ["200", "200", "100"]);

    let error = client.send(post(API, "order")).await.unwrap_err();
    assert_eq!((error.kind(), error.attempts()), (ErrorKind::AttemptTimeout, 1));
}

#[tokio::test(start_paused = true)]
async fn a_forgotten_response_or_future_gives_back_its_slot_and_socket_at_the_deadline() {
    let upstream = Upstream::new(|seen| {
        if seen.path() == "/hang" { Reply::hang() } else { Reply::ok().text(vec![0; 1 << 20]) }
    });
    let client = over(one_slot(200), &upstream);
    let patient = || client.send(get(API).with(Timeout::total(secs(1))));
    let (forgotten, began) = (client.send(get(API)).await.unwrap(), Instant::now());
    read(patient().await.unwrap()).await.unwrap();
    assert_eq!(began.elapsed(), ms(200));
    assert!(read(forgotten).await.unwrap_err().is_timeout());

    let mut unpolled = Box::pin(client.send(get("http://api.test/hang")));
    tokio::time::timeout(ms(10), &mut unpolled).await.unwrap_err();
    patient().await.unwrap();
    assert_eq!((began.elapsed(), unpolled.await.unwrap_err().phase()), (ms(400), Phase::Head));
}

#[tokio::test(start_paused = true)]
async fn callers_that_expire_on_a_shared_http2_dial_fail_nobody_else() {
    let upstream = timed();
    let client = Client::builder()
        .hyper(|hyper| hyper.http2_only(true))
        .build_with_connector(Dialer::slow(&upstream, ms(200)));
    let call =
        |millis| tokio::spawn(client.send(post(API, "order").with(Timeout::total(ms(millis)))));
    let (hasty, patient) = ([50, 60, 70, 80, 90].map(call), [2000; 10].map(call));
    for call in hasty {
        assert_eq!(call.await.unwrap().unwrap_err().delivery(), Delivery::NeverSent);
    }
    for call in patient {
        call.await.unwrap().unwrap();
    }
    assert_eq!(upstream.count(), 10);
}

#[tokio::test(start_paused = true)]
async fn another_caller_gets_the_slot_during_backoff() {
    let upstream = Upstream::new(|seen| match seen.index {
        0 | 2 => Reply::status(503).text("busy").header("retry-after", "1"),
        _ => Reply::ok(),
    });
    let client = over(one_slot(9000), &upstream);
    let retried = tokio::spawn(client.send(get(API)));
    settle().await;
    assert_eq!(client.send(get(API)).await.unwrap().body().report().total(), Some(ms(0)));
    let report = retried.await.unwrap().unwrap().body().report();
    assert_eq!((report.attempts(), report.status().unwrap().as_u16()), (3, 200));
    assert!((secs(2)..=ms(2200)).contains(&report.spent(Phase::Backoff).unwrap()));
    assert_eq!(client.metrics().snapshot().total.retries, Some([("status", 2)].into()));
}

#[tokio::test(start_paused = true)]
async fn no_sleep_is_begun_that_the_deadline_would_cut_short() {
    let with_header = Upstream::new(|_| Reply::status(503).text("busy").header("retry-after", "1"));
    let without = Upstream::new(|_| Reply::status(503).text("busy"));
    fastrand::seed(1);
    let response = over(one_slot(900), &with_header).send(get(API)).await.unwrap();
    let report = response.body().report();
    assert_eq!((report.total(), report.stop_reason()), (Some(ms(0)), Some(StopReason::Deadline)));
    assert_eq!(read(response).await.unwrap(), "busy");

    // Our own backoff is shortened to fit.
    let client = over(one_slot(500).retry(|it| it.backoff(secs(999), secs(999))), &without);
    let response = client.send(get(API)).await.unwrap();
    assert_eq!(response.body().report().stop_reason(), Some(StopReason::AttemptsExhausted));
    assert_eq!(read(response).await.unwrap(), "busy");
}

#[tokio::test(start_paused = true)]
async fn delivery_covers_all_attempts() {
    let upstream =
        Upstream::new(|seen| if seen.index == 0 { Reply::close() } else { Reply::hang() });
    let client = over(one_slot(200), &upstream);
    let (retried, _) = tokio::join!(client.send(get(API)), async { occupy(&client, 0).await });
    let error = retried.unwrap_err();
    assert_eq!(
        (error.phase(), error.attempts(), error.delivery()),
        (Phase::Queue, 2, Delivery::PossiblyProcessed)
    );
}

#[tokio::test(start_paused = true)]
async fn our_own_rejections_are_not_retried() {
    let upstream = Upstream::new(|_| Reply::hang());
    let client = over(one_slot(1000).limit(|limit| limit.max_queue(2)), &upstream);
    let errors = burst(&client, API, 5).await.into_iter().map(Result::unwrap_err);
    let full: Vec<_> = errors
        .filter(|error| error.kind() == ErrorKind::QueueFull)
        .map(|error| (error.attempts(), error.report().total()))
        .collect();
    assert_eq!(full, [(1, Some(ms(0))); 2]);
}

#[tokio::test(start_paused = true)]
async fn one_stale_socket_clears_the_pool_of_the_others() {
    let upstream = Upstream::new(|seen| {
        if seen.index_on_connection == 0 { Reply::ok().after(ms(1)) } else { Reply::close() }
    });
    let client = over(Client::builder(), &upstream);
    burst(&client, API, 80).await;
    settle().await;
    assert_eq!(client.send(get(API)).await.unwrap().body().report().attempts(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_hedge_takes_a_free_slot_or_none_and_the_loser_frees_its_own() {
    for (limit, took, requests) in [(1, 1000, 1), (2, 60, 2)] {
        let upstream =
            Upstream::new(|seen| Reply::ok().after(ms(if seen.index == 0 { 1000 } else { 10 })));
        let client = over(
            Client::builder()
                .limit(|it| it.limit(limit))
                .retry(|it| it.hedge(Hedge::after(ms(50)))),
            &upstream,
        );
        let began = Instant::now();
        fetch(&client, API).await.unwrap();
        assert_eq!(
            (began.elapsed(), upstream.count(), client.limits().usage(API).unwrap().in_use),
            (ms(took), requests, 0)
        );
    }
    let client = over(
        Client::builder().timeout(ms(200)).retry(|it| it.hedge(Hedge::after(ms(50)))),
        &Upstream::new(|_| Reply::hang()),
    );
    let mut unpolled = Box::pin(client.send(get(API)));
    tokio::time::timeout(ms(100), &mut unpolled).await.unwrap_err();
    assert_eq!(client.limits().usage(API).unwrap().in_use, 2);
    sleep(ms(101)).await;
    assert_eq!(client.limits().usage(API).unwrap().in_use, 0);
}

#[tokio::test(start_paused = true)]
async fn an_upload_in_an_attempt_of_its_own_ends_its_call() {
    let client = over(one_slot(200).deadline(|it| it.attempt_timeout(ms(100))), &timed());
    read(client.send(post(API, "order")).await.unwrap()).await.unwrap();
    let total = client.metrics().snapshot().total;
    assert_eq!((total.in_flight, total.calls, total.errors.len()), (0, 1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_stream_is_not_buffered_and_a_failing_upload_names_its_route() {
    let (_open, body) = testkit::streaming();
    let upstream = Upstream::body_then(body, Reply::hang);
    let client = over(Client::builder().retry(|it| it.buffer_responses(1 << 20)), &upstream);
    tokio::time::timeout(ms(1), client.send(get(API).with(Timeout::head_only())))
        .await
        .unwrap()
        .unwrap();

    let (sender, body) = testkit::streaming();
    sender.fail(std::io::ErrorKind::Other.into());
    let error = client.send(testkit::request("PUT", API, body)).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.route().as_str()),
        (ErrorKind::RequestBody, "http://api.test:80")
    );
}

#[tokio::test(start_paused = true)]
async fn the_reported_limit_is_the_newest() {
    let client = over(one_slot(200), &timed());
    occupy(&client, 5000).await;
    sleep(ms(10)).await;
    client.limits().set_limit(50).unwrap();
    fetch(&client, API).await.unwrap();
    assert_eq!(client.metrics().snapshot().total.limit, Some(50));
}
