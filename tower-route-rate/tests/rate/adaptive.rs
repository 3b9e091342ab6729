//! Finding a quota that nobody has stated.

use futures_util::future::join_all;
use testkit::{Reply, RequestExt, Upstream, get, post, secs, streaming};
use tokio::time::{Instant, sleep};
use tower_route_rate::RouteRateLayer;

use crate::{API, Caller, Meter, PROTOCOLS, Protocol, arrivals, client, metered, stack};

fn adaptive() -> RouteRateLayer {
    RouteRateLayer::default().adaptive(true)
}

/// 50 callers make GETs for `seconds`. Gives the time of each success, and the number of failures.
async fn load(client: impl Caller, seconds: u64) -> (Vec<u64>, usize) {
    let began = Instant::now();
    let caller = async |_| {
        let mut results = Vec::new();
        while began.elapsed() < secs(seconds) {
            let is_ok = matches!(client.send(get(API)).await, Ok(200));
            results.push(is_ok.then(|| began.elapsed().as_secs()));
            // A rejection takes no time, and the clock moves only while everybody waits.
            sleep(testkit::ms(u64::from(!is_ok))).await;
        }
        results
    };
    let results = join_all((0..50).map(caller)).await.concat();
    (results.iter().flatten().copied().collect(), results.iter().filter(|it| it.is_none()).count())
}

#[tokio::test(start_paused = true)]
async fn hidden_quotas_are_found() {
    fastrand::seed(1);
    for (protocol, meter) in
        PROTOCOLS.into_iter().flat_map(|it| [(it, Meter::TokenBucket), (it, Meter::FixedWindow)])
    {
        for (quota, seconds) in [(5, 400), (37, 60), (100, 40)] {
            let upstream = metered(meter, move |_| quota);
            let (served, failed) = load(stack(protocol, &adaptive(), &upstream), seconds).await;
            let in_time = served.iter().filter(|at| **at < seconds).count() as u64;
            let refused = upstream.count() - served.len();
            let case =
                format!("{meter:?} {quota}: {in_time} served, {failed} failed, {refused} refused");
            assert!(failed * 100 <= served.len(), "{case}");
            assert!(refused * 10 < upstream.count(), "{case}");
            assert!(in_time * 10 >= u64::from(quota) * seconds * 8, "{case}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn it_follows_a_quota_down_and_up_but_not_past_a_stated_rate() {
    let quota = |second| if (20..60).contains(&second) { 10 } else { 50 };
    for (layer, at_last) in [(adaptive(), 400..=550), (adaptive().rate(30, secs(1)), 290..=301)] {
        let upstream = metered(Meter::TokenBucket, quota);
        let (served, _) = load(stack(Protocol::Http2, &layer, &upstream), 120).await;
        let sent =
            arrivals(&upstream).into_iter().filter(|at| (40_000..60_000).contains(at)).count();
        assert!((160..=220).contains(&sent), "{sent} in 20 s");
        let served = served.iter().filter(|at| (110..120).contains(*at)).count();
        assert!(at_last.contains(&served), "{served} in 10 s");
    }
}

#[tokio::test(start_paused = true)]
async fn it_limits_nothing_before_a_refusal_nor_a_quiet_minute_after() {
    let upstream = Upstream::new(|seen| Reply::status(if seen.index == 20 { 429 } else { 200 }));
    let client = client(&adaptive(), &upstream);
    let burst_takes = async |calls| {
        let began = Instant::now();
        client.burst(calls).await;
        began.elapsed()
    };
    assert!(burst_takes(21).await.is_zero());
    assert!(!burst_takes(5).await.is_zero());
    sleep(secs(60)).await;
    assert!(burst_takes(50).await.is_zero());
}

#[tokio::test(start_paused = true)]
async fn resource_exhausted_is_a_refusal_in_the_head_and_in_the_trailers() {
    for (code, in_trailers, next) in [("8", false, 250), ("8", true, 250), ("5", true, 0)] {
        let upstream = Upstream::new(move |_| {
            if !in_trailers {
                return Reply::status(200).header("grpc-status", code);
            }
            let (sender, body) = streaming();
            sender.trailer("grpc-status", code);
            Reply::ok().body(body)
        });
        let client = client(&adaptive(), &upstream);
        for _ in 0..2 {
            client.send(post(API, "").header("content-type", "application/grpc")).await.unwrap();
        }
        assert_eq!(arrivals(&upstream), [0, next], "{code}, in the trailers: {in_trailers}");
    }
}
