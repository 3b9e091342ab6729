//! A second attempt beside a slow first one.

use http::Request;
use testkit::{
    Reply, RequestExt, TestBody, Upstream, full, get, ms, post, read, request, secs, settle,
    streaming,
};
use tokio::time::Instant;
use tower::Service;
use tower_idempotent_retry::{Hedge, IdempotentRetryLayer, RetryBudget};

use crate::{API, client};

fn hedging(hedge: Hedge) -> IdempotentRetryLayer {
    IdempotentRetryLayer::new().hedge(hedge)
}

/// Which attempt answered and after how many milliseconds, if the first takes a second.
async fn winner(layer: &IdempotentRetryLayer, request: Request<TestBody>) -> (String, u128) {
    let upstream = Upstream::new(|seen| {
        Reply::ok()
            .text(seen.index.to_string())
            .after(ms(if seen.index == 0 { 1000 } else { 10 }))
            .early()
    });
    let began = Instant::now();
    let response = client(layer, &upstream).call(request).await.unwrap();
    let (attempts, took) = (response.body().report().attempts(), began.elapsed());
    settle().await;
    assert_eq!(
        (attempts as usize, upstream.calls().now()),
        (upstream.count(), 0),
        "the loser is cancelled"
    );
    (read(response).await.unwrap(), took.as_millis())
}

#[tokio::test(start_paused = true)]
async fn only_idempotent_requests_are_hedged_unless_keyed_ones_opt_in() {
    let (layer, hedged, unhedged) =
        (hedging(Hedge::after(ms(50))), ("1".to_owned(), 60), ("0".to_owned(), 1000));
    let keyed = || post(API, "order").header("idempotency-key", "k");
    assert_eq!(winner(&layer, get(API)).await, hedged);
    assert_eq!(winner(&layer, request("PUT", API, full("v"))).await, hedged);
    assert_eq!(winner(&layer, keyed()).await, unhedged);

    let layer = hedging(Hedge::after(ms(50)).keyed(true));
    assert_eq!(winner(&layer, keyed()).await, hedged);
    assert_eq!(winner(&layer, post(API, "order")).await, unhedged);
    assert_eq!(
        winner(&layer, request("PUT", API, full("v")).header("if-match", "*")).await,
        unhedged
    );
}

#[tokio::test(start_paused = true)]
async fn a_hedge_needs_budget_and_a_body_that_is_all_there() {
    let layer = hedging(Hedge::after(ms(50)));
    let (_sender, body) = streaming();
    assert_eq!(winner(&layer, request("PUT", API, body)).await.1, 1000);
    assert_eq!(winner(&layer.budget(RetryBudget::new(0.0, 0, secs(1))), get(API)).await.1, 1000);
}

#[tokio::test(start_paused = true)]
async fn a_bad_answer_does_not_win() {
    for (first, second, expected) in [(200, 503, "0"), (503, 200, "1"), (503, 503, "2")] {
        let upstream = Upstream::new(move |seen| {
            let (status, delay) =
                [(first, 100), (second, if first == 200 { 10 } else { 200 }), (200, 0)][seen.index];
            Reply::status(status).text(seen.index.to_string()).after(ms(delay))
        });
        let response =
            client(&hedging(Hedge::after(ms(50))), &upstream).call(get(API)).await.unwrap();
        assert_eq!(read(response).await.unwrap(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_percentile_is_learned_from_the_route() {
    let upstream = Upstream::new(|seen| {
        Reply::ok().after(ms(match seen.index {
            0 | 100 => 1000,
            1..10 => 20,
            _ => 10,
        }))
    });
    let mut client = client(&hedging(Hedge::at_percentile(95.0)), &upstream);
    let mut times = Vec::new();
    for _ in 0..101 {
        let began = Instant::now();
        read(client.call(get(API)).await.unwrap()).await.unwrap();
        times.push(began.elapsed());
    }
    assert_eq!((times[0], times[100], upstream.count()), (secs(1), ms(20 + 10), 102));
}

#[tokio::test(start_paused = true)]
async fn the_pushback_of_an_answer_that_lost_still_binds() {
    let upstream = Upstream::new(|seen| match seen.index {
        0 => Reply::close().after(ms(100)),
        1 => Reply::status(429).header("retry-after", "20"),
        _ => Reply::ok(),
    });
    let began = Instant::now();
    client(&hedging(Hedge::after(ms(50))), &upstream).call(get(API)).await.unwrap();
    assert!((ms(20_100)..=ms(22_100)).contains(&began.elapsed()));
}
