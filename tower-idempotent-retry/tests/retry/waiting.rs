//! How long it waits between attempts.

use std::time::Duration;

use testkit::{Reply, RequestExt, Upstream, get, ms, post, secs};
use tower::Service;
use tower_idempotent_retry::{IdempotentRetryLayer, StopReason};

use crate::{API, client, report, statuses};

#[tokio::test(start_paused = true)]
async fn backoff_is_jittered_doubles_and_is_capped() {
    fastrand::seed(1);
    let mut gaps = [const { Vec::new() }; 4];
    for _ in 0..100 {
        let upstream = statuses(&[503]);
        client(&IdempotentRetryLayer::new().attempts(5).backoff(ms(100), ms(500)), &upstream)
            .call(get(API))
            .await
            .unwrap();
        upstream
            .received()
            .windows(2)
            .zip(&mut gaps)
            .for_each(|(pair, gaps)| gaps.push(pair[1].at - pair[0].at));
    }
    for (gaps, bound) in gaps.iter().zip([100, 200, 400, 500].map(ms)) {
        let (least, most) = (*gaps.iter().min().unwrap(), *gaps.iter().max().unwrap());
        assert!(
            least < bound / 8 && most > bound * 7 / 8 && most <= bound,
            "{least:?} to {most:?}"
        );
    }
}

/// The wait that these headers on a 503 bring about, or why there is no retry.
async fn wait_for(headers: &[(&'static str, &str)], grpc: bool) -> Result<Duration, StopReason> {
    let headers: Vec<_> = headers.iter().map(|(name, value)| (*name, value.to_string())).collect();
    let upstream = Upstream::new(move |_| {
        headers.iter().fold(Reply::status(503), |reply, (name, value)| reply.header(name, value))
    });
    let layer = IdempotentRetryLayer::new().attempts(2).backoff(ms(0), ms(0)).grpc_methods(["a/b"]);
    let request = if grpc {
        post("http://api.test/a/b", "").header("content-type", "application/grpc")
    } else {
        get(API)
    };
    let report = report(&mut client(&layer, &upstream), request).await;
    match &upstream.received()[..] {
        [first, second] => Ok(second.at - first.at),
        _ => Err(report.stop_reason().unwrap()),
    }
}

#[tokio::test(start_paused = true)]
async fn retry_after_is_obeyed_in_every_form() {
    let date = ("date", "Sun, 06 Nov 1994 08:49:30 GMT");
    let cases = [
        ("7", Ok(secs(7))),
        ("30", Ok(secs(30))),
        ("1.5", Ok(ms(1500))),
        ("Sun, 06 Nov 1994 08:49:37 GMT", Ok(secs(7))),
        ("Sunday, 06-Nov-94 08:49:37 GMT", Ok(secs(7))),
        ("Sun Nov  6 08:49:37 1994", Ok(secs(7))),
        ("Sun, 06 Nov 1994 08:00:00 GMT", Ok(ms(0))),
        ("soon", Ok(ms(0))),
        ("-5", Ok(ms(0))),
        ("31", Err(StopReason::ServerPushback)),
        ("99999999999999999999999", Err(StopReason::ServerPushback)),
        ("99999999999999999999999.5", Err(StopReason::ServerPushback)),
    ];
    for (value, expected) in cases {
        match (wait_for(&[date, ("retry-after", value)], false).await, expected) {
            (Ok(wait), Ok(told)) => assert!((told..=told * 11 / 10).contains(&wait), "{value}"),
            (result, _) => assert_eq!(result, expected, "{value}"),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn grpc_pushback_is_exact_or_final() {
    const STOP: Result<Duration, StopReason> = Err(StopReason::ServerPushback);
    for (value, expected) in
        [("250", Ok(ms(250))), ("0", Ok(ms(0))), ("-1", STOP), ("soon", STOP), ("31000", STOP)]
    {
        assert_eq!(wait_for(&[("grpc-retry-pushback-ms", value)], true).await, expected, "{value}");
    }
}

#[tokio::test(start_paused = true)]
async fn no_header_makes_it_panic_or_wait_too_long() {
    let mut rng = fastrand::Rng::with_seed(1);
    for index in 0..600 {
        let name = ["retry-after", "grpc-retry-pushback-ms"][index % 2];
        let [value, date] = [(); 2].map(|()| {
            testkit::garble(
                &mut rng,
                ["Sun, 06 Nov 1994 08:49:37 GMT", "18446744073709551615.9"][index / 2 % 2],
            )
        });
        let wait = wait_for(&[(name, &value), ("date", &date)], index % 2 == 1).await;
        assert!(wait.unwrap_or_default() <= secs(30), "{name}: {value}");
    }
}
