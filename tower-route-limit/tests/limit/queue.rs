//! Waiting, and being turned away.

use testkit::{Reply, get, is_pending, ms, post, request, settle, streaming};
use tokio::time::Instant;
use tower::Service;
use tower_route_limit::{Delivery, ErrorKind, Fairness, Phase, RouteLimitLayer};

use crate::{API, mocked, start, usage};

#[tokio::test(start_paused = true)]
async fn calls_beyond_the_queue_fail_at_once() {
    for (max_queue, rejected) in [(2, 2), (0, 4)] {
        let (service, inner) = mocked(&RouteLimitLayer::new(1).max_queue(max_queue));
        let mut calls: Vec<_> = (0..5).map(|_| start(&service, post(API, "order"))).collect();
        settle().await;
        calls.retain(|call| call.is_finished());
        assert_eq!((calls.len(), inner.pending()), (rejected, 1));

        let error = calls.remove(0).await.unwrap().unwrap_err();
        assert_eq!(
            (error.kind(), error.phase(), error.delivery()),
            (ErrorKind::QueueFull, Phase::Queue, Delivery::NeverSent)
        );
        let message = error.to_string();
        assert!(message.contains("1 of 1 in use") && message.ends_with("never sent"), "{message}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_ends_at_the_queue_timeout() {
    let layer = RouteLimitLayer::new(1).queue_timeout(ms(150));
    let (service, inner) = mocked(&layer);
    let (_holder, began) = (start(&service, get(API)), Instant::now());
    let error = start(&service, get(API)).await.unwrap().unwrap_err();
    assert_eq!(began.elapsed(), ms(150));
    assert_eq!(
        error.to_string(),
        "queue timeout of 150ms exceeded waiting for a slot on http://api.test:80 (queue 150.0ms, 1 of 1 in use); \
         the request was never sent"
    );
    assert_eq!((inner.pending(), usage(&layer).waiting), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_fair_queue_serves_in_arrival_order_while_newcomers_keep_coming() {
    let (service, mut inner) = mocked(&RouteLimitLayer::new(1));
    let mut numbers = 0..;
    let mut arrive = || start(&service, get(format!("{API}/{}", numbers.next().unwrap())));
    let mut calls: Vec<_> = (0..5).map(|_| arrive()).collect();
    for expected in 0..50 {
        let request = inner.next().await.reply(Reply::status(204));
        assert_eq!(request.uri().path(), format!("/{expected}"));
        // The slot is free now, and the next waiter has not run yet.
        calls.remove(0).await.unwrap().unwrap();
        calls.push(arrive());
    }
}

#[tokio::test(start_paused = true)]
async fn only_an_unfair_queue_lets_a_newcomer_overtake() {
    for (fairness, overtakes) in [(Fairness::Fair, false), (Fairness::Unfair, true)] {
        let (mut service, mut inner) = mocked(&RouteLimitLayer::new(1).fairness(fairness));
        let holder = service.call(get(API));
        let mut waiter = Box::pin(service.call(get(API)));
        assert!(is_pending(&mut waiter).await);
        drop((inner.next().await, holder));
        let _newcomer = service.call(get(API));
        assert_eq!(inner.pending() == 1, overtakes);
    }
}

#[tokio::test(start_paused = true)]
async fn woken_waiters_that_never_come_do_not_keep_the_slot_from_the_others() {
    let (mut service, mut inner) = mocked(&RouteLimitLayer::new(1).fairness(Fairness::Unfair));
    let holder = service.call(get(API));
    let mut forgotten: Vec<_> = (0..3).map(|_| Box::pin(service.call(get(API)))).collect();
    for waiter in &mut forgotten {
        assert!(is_pending(waiter).await);
    }
    let _live = ["/first", "/second"].map(|path| start(&service, get(format!("{API}{path}"))));
    settle().await;
    drop((inner.next().await, holder));
    for path in ["/first", "/second"] {
        let exchange = tokio::time::timeout(ms(20), inner.next()).await.unwrap();
        assert_eq!(exchange.reply(Reply::status(204)).uri().path(), path);
    }
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_waiter_frees_its_place_and_its_request() {
    let layer = RouteLimitLayer::new(1).max_queue(3);
    let (mut service, mut inner) = mocked(&layer);
    let (sender, body) = streaming();
    let (holder, first) = (service.call(get(API)), start(&service, get("http://api.test/first")));
    let middle = service.call(request("PUT", API, body));
    let _last = start(&service, get("http://api.test/last"));
    drop(middle);
    assert!(sender.is_closed());
    assert_eq!(usage(&layer).waiting, 2);

    drop((inner.next().await, holder));
    assert_eq!(inner.next().await.reply(Reply::status(204)).uri().path(), "/first");
    first.await.unwrap().unwrap();
    assert_eq!(inner.next().await.request.uri().path(), "/last");
}

#[tokio::test(start_paused = true)]
async fn an_unfair_queue_leaves_no_slot_idle_when_a_woken_waiter_is_overtaken() {
    let inner = tower::service_fn(async |_| {
        tokio::time::sleep(ms(10)).await;
        Ok::<_, std::io::Error>(http::Response::new(String::new()))
    });
    let service = tower::Layer::layer(&RouteLimitLayer::new(2).fairness(Fairness::Unfair), inner);
    let began = Instant::now();
    crate::hammer(&service, API, 6, 5).await;
    assert_eq!(began.elapsed(), ms(6 * 5 * 10 / 2));
}

#[tokio::test(start_paused = true)]
async fn a_refusal_at_a_total_says_so_and_blames_only_a_response_that_is_in_the_way() {
    for (total, url, expected) in [
        (1, "http://b", "0 of 1 in use, the total of 1 reached, an unread"),
        (9, API, "1 of 1 in use, an unread"),
        (9, "http://c", "1 of 1 in use)"),
    ] {
        let (mut service, mut inner) =
            mocked(&RouteLimitLayer::new(1).total_calls(total).max_queue(0));
        let call = service.call(get(API));
        inner.next().await.reply(Reply::ok());
        let _held = (call.await.unwrap(), service.call(get("http://c")));
        let message = service.call(get(url)).await.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
