//! Shedding. `cargo bench --bench scenarios` has the full table.

use testkit::{Reply, RequestExt, Upstream, get, ms};
use tokio::time::sleep;
use tower_outbound::{Client, Delivery, ErrorKind, Timeout};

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
