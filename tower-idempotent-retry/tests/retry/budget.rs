//! How many retries a route gets.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use http::{Request, Response};
use testkit::{get, ms, secs};
use tower::util::BoxCloneService;
use tower::{Layer, Service, service_fn};
use tower_idempotent_retry::{
    IdempotentRetry, IdempotentRetryLayer, RequestBody, RetryBudget, StopReason,
};

use crate::{API, outcome, report};

type Failing =
    IdempotentRetry<BoxCloneService<Request<RequestBody>, Response<String>, http::Error>>;

/// A service that answers 503 unless the path is `/ok`, and the count of its 503s.
fn failing(layer: &IdempotentRetryLayer) -> (Failing, Arc<AtomicUsize>) {
    let count = Arc::new(AtomicUsize::new(0));
    let seen = count.clone();
    let inner = service_fn(move |request: Request<RequestBody>| {
        let ok = request.uri().path() == "/ok";
        seen.fetch_add(usize::from(!ok), SeqCst);
        std::future::ready(
            Response::builder().status(if ok { 200 } else { 503 }).body(String::new()),
        )
    });
    (layer.layer(BoxCloneService::new(inner)), count)
}

fn eager() -> IdempotentRetryLayer {
    IdempotentRetryLayer::new().backoff(ms(0), ms(0))
}

#[tokio::test(start_paused = true)]
async fn an_outage_sees_a_fifth_more_load_and_the_budget_refills_only_with_time_and_calls() {
    let (mut service, count) = failing(&eager());
    for _ in 0..1000 {
        service.call(get(API)).await.unwrap();
    }
    assert_eq!(count.load(SeqCst), 1000 + 200 + 100);
    assert_eq!(report(&mut service, get("http://other.test")).await.attempts(), 3);

    for index in 0..20_000 {
        service.call(get(format!("http://{}.test/ok", index / 2))).await.unwrap();
    }
    assert_eq!(outcome(report(&mut service, get(API)).await), (1, StopReason::BudgetExhausted));
    for _ in 0..4 {
        service.call(get("http://api.test/ok")).await.unwrap();
    }
    assert_eq!(report(&mut service, get(API)).await.attempts(), 2);
    tokio::time::sleep(secs(10)).await;
    assert_eq!(report(&mut service, get(API)).await.attempts(), 3);
}

#[tokio::test(start_paused = true)]
async fn old_calls_earn_no_retries() {
    let (mut service, count) = failing(&eager().budget(RetryBudget::new(0.6, 0, secs(10))));
    for _ in 0..1600 {
        service.call(get("http://api.test/ok")).await.unwrap();
    }
    tokio::time::sleep(secs(10)).await;
    for _ in 0..100 {
        service.call(get(API)).await.unwrap();
    }
    assert_eq!(count.load(SeqCst), 160);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_budget_is_exact_across_threads_and_services() {
    let layer = eager().budget(RetryBudget::new(0.0, 1, secs(1000)));
    let tasks = (0..8).map(|_| {
        let (mut service, count) = failing(&layer.clone());
        tokio::spawn(async move {
            for _ in 0..500 {
                service.call(get(API)).await.unwrap();
            }
            count.load(SeqCst)
        })
    });
    assert_eq!(
        futures_util::future::try_join_all(tasks).await.unwrap().into_iter().sum::<usize>(),
        4000 + 1000
    );
}

#[tokio::test(start_paused = true)]
async fn each_retry_is_forgiven_one_window_after_it_was_made() {
    let (mut service, _) = failing(&eager().attempts(7).budget(RetryBudget::new(0.0, 1, secs(10))));
    for (wait, retries) in [(0, 6), (6, 4), (3, 0), (1, 6), (5, 0), (1, 4)] {
        tokio::time::sleep(secs(wait)).await;
        assert_eq!(report(&mut service, get(API)).await.attempts(), 1 + retries);
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_is_not_made_costs_nothing() {
    let layer = eager().replay_buffer(0).budget(RetryBudget::new(0.0, 1, secs(1)));
    let mut client = crate::client(&layer, &crate::statuses(&[503]));
    for _ in 0..3 {
        let upload = testkit::request("PUT", API, crate::bodies::chunks(3, 3));
        assert_eq!(outcome(report(&mut client, upload).await), (1, StopReason::NotReplayable));
    }
    assert_eq!(outcome(report(&mut client, get(API)).await), (2, StopReason::BudgetExhausted));
}

#[test]
#[should_panic = "`budget.ratio`"]
fn a_negative_ratio_is_refused() {
    RetryBudget::new(-0.1, 10, secs(10));
}
