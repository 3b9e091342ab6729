//! The real layers, with shuttle's lock in place of std's, under thousands of schedules.
//!
//! Threads switch at locks.

#![cfg(outbound_shuttle)]

use std::future::ready;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use shuttle::future::block_on;
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Runner, thread};
use tower::{Layer, Service, service_fn};
use tower_idempotent_retry::{IdempotentRetryLayer, RequestBody, RetryBudget};
use tower_route_limit::{Fairness, RouteLimitLayer};

fn check(test: impl Fn() + Clone + Send + Sync + 'static) {
    let mut config = shuttle::Config::new();
    config.stack_size = 1 << 20;
    Runner::new(RandomScheduler::new_from_seed(1, 3000), config.clone()).run(test.clone());
    Runner::new(PctScheduler::new_from_seed(1, 3, 3000), config).run(test);
}

fn get(uri: &str) -> Request<String> {
    Request::get(uri).body(String::new()).unwrap()
}

fn answer(status: u16) -> std::future::Ready<Result<Response<String>, http::Error>> {
    ready(Response::builder().status(status).body("body".to_owned()))
}

/// Callers to `uris`, of which the first cancels. Checks how many hold a slot on `http://a` at once.
fn contend(layer: RouteLimitLayer, uris: &[&'static str], most: usize) {
    let layer = layer.read_ahead(0);
    let (service, holders) =
        (layer.layer(service_fn(|_| answer(200))), Arc::new(AtomicUsize::new(0)));
    let callers = uris.iter().enumerate().map(|(index, &uri)| {
        let (mut service, holders) = (service.clone(), holders.clone());
        thread::spawn(move || {
            let call = service.call(get(uri));
            if index == 0 {
                return drop(call);
            }
            let _response = block_on(call).unwrap();
            let counted = usize::from(uri == "http://a");
            assert!(holders.fetch_add(counted, SeqCst) + counted <= most);
            thread::yield_now();
            holders.fetch_sub(counted, SeqCst);
        })
    });
    callers.collect::<Vec<_>>().into_iter().for_each(|caller| caller.join().unwrap());
    for uri in uris {
        let usage = layer.handle().usage(uri).unwrap();
        assert_eq!((usage.in_use, usage.waiting), (0, 0));
    }
}

#[test]
fn the_slot_queue_keeps_its_limit_and_loses_no_wakeup() {
    for fairness in [Fairness::Fair, Fairness::Unfair] {
        check(move || contend(RouteLimitLayer::new(1).fairness(fairness), &["http://a"; 4], 1));
        let uris = ["http://a", "http://a", "http://b", "http://a", "http://c"];
        check(move || contend(RouteLimitLayer::new(1).fairness(fairness).total_calls(2), &uris, 1));
    }
}

/// Under the model checker the table sweeps at every insertion.
#[test]
fn eviction_never_gives_a_route_two_states() {
    check(|| {
        contend(
            RouteLimitLayer::new(1),
            &["http://a", "http://b", "http://a", "http://c", "http://a", "http://d"],
            1,
        )
    });
}

/// The retry layer makes timers, though with no backoff none of them ever waits.
fn with_timers(test: impl FnOnce()) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let _context = runtime.enter();
    test();
}

fn eager() -> IdempotentRetryLayer {
    IdempotentRetryLayer::new().backoff(Duration::ZERO, Duration::ZERO)
}

#[test]
fn the_budget_is_never_overdrawn_or_refilled_by_eviction() {
    with_timers(|| {
        check(|| {
            let sent = Arc::new(AtomicUsize::new(0));
            let count = sent.clone();
            let failing = service_fn(move |request: Request<RequestBody>| {
                let counted = request.uri().host() == Some("a");
                count.fetch_add(usize::from(counted), SeqCst);
                answer(if counted { 503 } else { 200 })
            });
            let service =
                eager().budget(RetryBudget::new(0.0, 1, Duration::from_secs(3))).layer(failing);
            let callers = ["http://a", "http://b", "http://a", "http://c", "http://a"].map(|uri| {
                let mut service = service.clone();
                thread::spawn(move || drop(block_on(service.call(get(uri)))))
            });
            callers.into_iter().for_each(|caller| caller.join().unwrap());
            assert_eq!(sent.load(SeqCst), 3 + 3);
        });
    });
}

#[test]
fn an_attempt_gets_the_whole_body_or_an_error_while_an_earlier_one_still_reads() {
    for cap in [6, 4] {
        with_timers(|| {
            check(move || {
                let bodies = Arc::new(Mutex::new(Vec::new()));
                let handed = bodies.clone();
                let inner = service_fn(move |request: Request<RequestBody>| {
                    let mut bodies = handed.lock().unwrap();
                    bodies.push(Some(request.into_body()));
                    answer(if bodies.len() == 1 { 503 } else { 200 })
                });
                let take =
                    |index: usize| bodies.lock().unwrap().get_mut(index).and_then(Option::take);
                let frames = ["ab", "cd", "ef"]
                    .map(|text| Ok::<_, std::io::Error>(Frame::data(Bytes::from(text))));
                let request = Request::put("http://a")
                    .body(StreamBody::new(futures_util::stream::iter(frames)))
                    .unwrap();

                let call = eager().replay_buffer(cap).layer(inner).call(request);
                let first = take(0).unwrap();
                let first =
                    thread::spawn(move || block_on(first.collect()).map(|body| body.to_bytes()));
                let response = block_on(call).unwrap();
                if let Some(second) = take(1) {
                    assert_eq!(block_on(second.collect()).unwrap().to_bytes(), "abcdef");
                }
                let first = first.join().unwrap();
                assert!(
                    first.as_ref().map_or(response.status() == 200, |body| body == "abcdef"),
                    "{first:?}"
                );
            });
        });
    }
}
