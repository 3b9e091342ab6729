//! Settings for lanes, the breaker and the rate, and changing settings while calls run.

#![cfg(feature = "serde")]

use testkit::{Reply, Upstream, get, ms, read, secs, settle, streaming};
use tokio::time::{Instant, sleep};
use tower_outbound::{Client, Settings};

use crate::{API, burst, fetch, over};

fn parse(text: &str) -> Settings {
    toml::from_str(text).unwrap()
}

fn client(text: &str, upstream: &Upstream) -> Client {
    over(Client::builder().settings(&parse(text)).unwrap(), upstream)
}

#[tokio::test(start_paused = true)]
async fn a_file_of_the_first_version_means_what_it_meant() {
    let client = client(include_str!("settings-v1.toml"), &Upstream::new(|_| Reply::hang()));
    assert_eq!(client.limits().usage("https://pay.test").unwrap().limit, 10 + 2);
    let error = fetch(&client, API).await.unwrap_err();
    assert_eq!((error.kind().as_str(), error.attempts()), ("attempt_timeout", 3));
}

#[tokio::test(start_paused = true)]
async fn sizes_numbers_and_truth_values_may_be_text() {
    let text = "limit = { calls = ' 7 ', shed = 'False', read_ahead = '1 KiB' }\nretry = { replay_buffer = '256KiB', attempts = '2' }";
    let client = client(text, &Upstream::new(|_| Reply::status(503)));
    assert_eq!(client.limits().usage(API).unwrap().limit, 7);
    assert_eq!(client.send(get(API)).await.unwrap().body().report().attempts(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_wildcard_gives_each_host_below_it_a_rate_and_a_breaker_of_its_own() {
    let text = "[routes.'http://*.store.test']\nrate = { calls = 10, per = '1s' }\nbreaker = { failure_ratio = 0.5, min_calls = 3 }";
    let client = client(
        text,
        &Upstream::new(|seen| Reply::status(if seen.path() == "/down" { 503 } else { 200 })),
    );
    let began = Instant::now();
    tokio::join!(
        burst(&client, "http://a.store.test", 11),
        burst(&client, "http://b.store.test", 11),
        burst(&client, API, 50)
    );
    assert_eq!(began.elapsed(), secs(1));
    burst(&client, "http://c.store.test/down", 3).await;
    assert_eq!(
        fetch(&client, "http://c.store.test").await.unwrap_err().kind().as_str(),
        "breaker_open"
    );
    fetch(&client, "http://a.store.test").await.unwrap();
    let snapshot = client.metrics().snapshot();
    assert_eq!(snapshot.route("http://c.store.test").unwrap().figures["breaker_open"], 1.0);
    assert!(
        client.breakers().unwrap().state("http://c.store.test").unwrap()
            != client.breakers().unwrap().state("http://a.store.test").unwrap()
    );
}

#[tokio::test(start_paused = true)]
async fn a_lane_has_its_own_deadline_retries_and_rate() {
    let text = r#"
        deadline.timeout = "1s"
        [[limit.lanes]]
        name = "events"
        calls = 2
        path_prefix = "/events"
        deadline.head_only = true
        [[routes."http://api.test".limit.lanes]]
        name = "batch"
        calls = 5
        path_prefix = "batch"
        retry.attempts = 1
        rate.calls = 10
    "#;
    let (sender, body) = streaming();
    let upstream = Upstream::body_then(body, || Reply::status(503));
    let client = client(text, &upstream);
    let events = client.send(get("http://api.test/events")).await.unwrap();
    sleep(secs(60)).await;
    drop(sender);
    read(events).await.unwrap();
    let began = Instant::now();
    burst(&client, "http://api.test/batch", 3).await;
    assert_eq!((upstream.count(), began.elapsed()), (1 + 3, ms(200)));
    fetch(&client, "http://other.test/batch").await.unwrap();
    assert_eq!(upstream.count(), 1 + 3 + 3);
}

#[tokio::test(start_paused = true)]
async fn a_reload_drops_no_call_or_socket_or_else_changes_nothing() {
    let upstream = Upstream::new(|_| Reply::ok().after(secs(2)));
    let client = client(
        "limit.calls = 1\nretry.attempts = 1\nroutes.'http://own.test'.limit.shed = false",
        &upstream,
    );
    let running = tokio::spawn(fetch(&client, API));
    settle().await;
    let second =
        "limit.calls = 3\ndeadline.timeout = '1s'\nroutes.'http://own.test'.limit.shed = false";
    client.reload(&parse(second)).unwrap();
    assert_eq!(running.await.unwrap().unwrap(), "ok");
    for (addition, name) in [
        ("limit.max_queue = 1", "limit.max_queue"),
        ("pool.balance = false", "pool"),
        ("retry.statuses = [200]", "retry.statuses"),
        ("routes.'http://*.test'.limit.calls = 1", "routes.\"http://*.test:80\".limit.calls"),
    ] {
        let text = format!("{}\n{addition}", second.replace('3', "9").replace("1s", "9s"));
        assert_eq!(client.reload(&parse(&text)).unwrap_err().setting(), name);
    }
    assert_eq!([API, "http://own.test"].map(|it| client.limits().usage(it).unwrap().limit), [3, 3]);
    assert_eq!(fetch(&client, API).await.unwrap_err().report().total(), Some(secs(1)));
    assert_eq!((upstream.sockets().total(), client.metrics().snapshot().total.calls), (1, 2));

    client.reload(&parse(&second.replace("deadline.timeout = '1s'", ""))).unwrap();
    fetch(&client, API).await.unwrap();
    let in_code = Client::builder().settings(&parse("")).unwrap().timeout(secs(5));
    assert_eq!(over(in_code, &upstream).reload(&parse(second)).unwrap_err().setting(), "deadline");
}
