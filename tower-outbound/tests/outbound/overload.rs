//! Shedding. `cargo bench --bench scenarios` has the full table.

use testkit::{Reply, RequestExt, Upstream, get, ms};
use tokio::time::sleep;
use tower_outbound::{Client, Delivery, ErrorKind, Phase, ResponseBody, Timeout};

use crate::{API, burst, fetch, over};

#[tokio::test(start_paused = true)]
async fn under_overload_slots_go_to_calls_that_can_still_finish() {
    for (shed, answered) in [(true, 190..=210), (false, 0..=30)] {
        let builder = Client::builder().timeout(ms(250)).limit(|limit| limit.limit(2).shed(shed));
        let client = over(builder, &Upstream::new(|_| Reply::ok().after(ms(50))));
        let mut calls = Vec::new();
        for _ in 0..500 {
            calls.push(tokio::spawn(fetch(&client, API)));
            sleep(ms(10)).await;
        }
        let results = futures_util::future::try_join_all(calls).await.unwrap();
        let count = results.iter().filter(|result| result.is_ok()).count();
        assert!(answered.contains(&count), "{count} with shed = {shed}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_leaves_when_it_no_longer_fits_but_never_while_a_slot_is_free() {
    let client = over(
        Client::builder().limit(|limit| limit.limit(1)),
        &Upstream::new(|_| Reply::ok().after(ms(50))),
    );
    burst(&client, API, 10).await;
    let within = |millis| client.send(get(API).with(Timeout::total(ms(millis))));
    let (_, shed) = tokio::join!(fetch(&client, API), within(80));
    let shed = shed.unwrap_err();
    assert_eq!(
        (shed.kind(), shed.delivery(), shed.attempts()),
        (ErrorKind::Shed, Delivery::NeverSent, 1)
    );
    assert_eq!(shed.report().total(), Some(ms(30)));
    let (_, hopeless) = tokio::join!(fetch(&client, API), within(50));
    assert_eq!(hopeless.unwrap_err().report().total(), Some(ms(0)));
    assert_eq!(within(10).await.unwrap_err().delivery(), Delivery::PossiblyProcessed);
}

#[tokio::test(start_paused = true)]
async fn a_standing_queue_is_kept_short_and_follows_an_upstream_that_slows_down() {
    let upstream =
        Upstream::new(|seen| Reply::status(204).after(ms(if seen.index < 200 { 20 } else { 220 })));
    let client = over(Client::builder().timeout(ms(300)).limit(|limit| limit.limit(2)), &upstream);
    let mut calls = Vec::new();
    for _ in 0..2000 {
        calls.push(tokio::spawn(client.send(get(API))));
        sleep(ms(5)).await;
    }
    let results = futures_util::future::try_join_all(calls).await.unwrap();
    let waits = |results: &[Result<_, _>]| -> Vec<_> {
        let answered =
            results.iter().flatten().map(|it: &http::Response<ResponseBody>| it.body().report());
        answered.map(|report| report.spent(Phase::Queue).unwrap()).collect()
    };
    let (quick, slow) = (waits(&results[250..350]), waits(&results[1500..]));
    assert!(
        quick.len() >= 45 && quick.iter().all(|wait| (ms(90)..=ms(100)).contains(wait)),
        "{quick:?}"
    );
    assert!(slow.len() >= 20 && slow.iter().all(|wait| *wait <= ms(70)), "{slow:?}");
}

#[tokio::test(start_paused = true)]
async fn the_estimate_includes_the_body_unless_the_deadline_ends_at_the_head() {
    for (head_only, after) in [(false, 50), (true, 140)] {
        let upstream = Upstream::new(|seen| {
            let ((sender, body), time) =
                (testkit::streaming(), ms(if seen.path() == "/long" { 9000 } else { 100 }));
            tokio::spawn(async move { (sleep(time).await, drop(sender)) });
            Reply::ok().body(body).after(ms(10))
        });
        let builder =
            Client::builder().deadline(|it| it.head_only(head_only)).limit(|it| it.limit(1));
        let client = over(builder, &upstream);
        burst(&client, API, 10).await;
        let timeout =
            if head_only { Timeout::head_within(ms(150)) } else { Timeout::total(ms(150)) };
        let (_, waiter) = tokio::join!(
            fetch(&client, "http://api.test/long"),
            client.send(get(API).with(timeout))
        );
        let error = waiter.unwrap_err();
        assert_eq!((error.kind(), error.report().total()), (ErrorKind::Shed, Some(ms(after))));
    }
}

#[tokio::test(start_paused = true)]
async fn a_stable_queue_that_meets_its_deadlines_loses_nothing() {
    for (workers, each, millis) in [(1000, 20, 1500..1501), (200, 20, 5000..15_000)] {
        fastrand::seed(1);
        let work = tower::service_fn(move |_| {
            let time = ms(fastrand::u64(millis.clone()));
            async move { http::Response::builder().body((sleep(time).await, String::new()).1) }
        });
        let service = tower::Layer::layer(&tower_outbound::OutboundLayer::new(), work);
        let workers = (0..workers).map(|_| {
            let mut service = service.clone();
            tokio::spawn(async move {
                for _ in 0..each {
                    tower::Service::call(&mut service, testkit::post(API, "")).await.unwrap();
                }
            })
        });
        futures_util::future::try_join_all(workers).await.unwrap();
    }
}
