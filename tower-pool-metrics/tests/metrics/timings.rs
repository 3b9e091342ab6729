//! Where one call's time went.

use std::time::Duration;

use testkit::{Dialer, FakeResolver, Reply, Upstream, get, hyper_client, ms, read, settle, tls};
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_pool_metrics::{Phase, PoolMetrics, TimedResolver, TimedTcp};

use crate::{API, client, figures};

#[tokio::test(start_paused = true)]
async fn each_step_is_timed_and_a_dial_that_lost_its_race_is_charged_to_nobody() {
    let upstream = Upstream::new(|_| Reply::ok().after(ms(70))).tls(&["http/1.1"]);
    let dialer = Dialer::slow(&upstream, ms(30));
    let resolving = service_fn(move |uri: http::Uri| {
        let dialer = dialer.clone();
        async move {
            TimedResolver::new(FakeResolver(ms(50))).oneshot("api.test".parse().unwrap()).await?;
            dialer.oneshot(uri).await
        }
    });
    let metrics = PoolMetrics::new();
    let connector = metrics.connector_layer().layer(tls::connector(TimedTcp::new(resolving)));
    let client = metrics.layer().layer(hyper_client(connector));
    let call = async || {
        let response = client.clone().call(get("https://api.test")).await.unwrap();
        let handle = response.body().handle();
        read(response).await.unwrap();
        handle.report()
    };
    let steps = [Phase::Dns, Phase::Tcp, Phase::Tls, Phase::Head];

    let new = call().await;
    assert_eq!(steps.map(|step| new.spent(step)), [50, 30, 0, 70].map(|millis| Some(ms(millis))));
    assert_eq!((new.reused(), new.dial(), new.total()), (Some(false), Some(ms(80)), Some(ms(150))));
    let waterfall = new.to_string();
    assert!(
        waterfall
            .contains("\ndns        50.0ms  ###########\ntcp        30.0ms             ######\n"),
        "{waterfall}"
    );
    assert!(
        waterfall.ends_with("total     150.0ms  1 attempt, HTTP/1.1, new connection"),
        "{waterfall}"
    );

    settle().await;
    let (reused, raced) = tokio::join!(call(), call());
    for report in [&reused, &raced] {
        assert_eq!(steps.map(|step| report.spent(step)), [None, None, None, Some(ms(70))]);
        assert_eq!((report.reused(), report.dial()), (Some(true), None));
    }
    assert_eq!((reused.spent(Phase::Connect), raced.spent(Phase::Connect)), (None, Some(ms(70))));
    assert_eq!(figures(&metrics).latency["dns"].count, 1);
}

#[tokio::test(start_paused = true)]
async fn percentiles_cover_the_recent_window() {
    let (metrics, upstream) =
        (PoolMetrics::new(), Upstream::new(|seen| Reply::ok().after(ms(seen.index as u64 + 1))));
    let mut client = client(&metrics, Dialer::new(&upstream), false);
    for _ in 0..100 {
        client.call(get(API)).await.unwrap();
    }
    let head = figures(&metrics).latency["head"];
    for (got, expected) in [(head.p50, 50), (head.p90, 90), (head.p99, 99)] {
        assert!(got.abs_diff(ms(expected)) <= ms(expected) / 30, "{got:?}");
    }
    tokio::time::sleep(ms(61_000)).await;
    assert_eq!((figures(&metrics).latency.len(), figures(&metrics).calls), (0, 100));
}

async fn server_time(value: String) -> Option<(Duration, Duration)> {
    let upstream =
        Upstream::new(move |_| Reply::status(204).header("server-timing", &value).after(ms(100)));
    let report = client(&PoolMetrics::new(), Dialer::new(&upstream), false)
        .call(get(API))
        .await
        .unwrap()
        .body()
        .report();
    report.server_time().zip(report.outside_server())
}

#[tokio::test(start_paused = true)]
async fn server_timing_is_read_as_servers_write_it() {
    let forms = [
        "app;dur=30",
        "db;dur=20, app;dur=30",
        "Total ; DUR=\"30.0\", wall;dur=90",
        r#"a;desc="x, b;dur=99 \" ,";dur=30"#,
    ];
    for value in forms {
        assert_eq!(server_time(value.into()).await, Some((ms(30), ms(70))), "{value}");
    }
    for value in ["miss", "app;dur=", "app;dur=-1", "app;dur=NaN", "app;dur=1e999"] {
        assert_eq!(server_time(value.into()).await, None, "{value}");
    }
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let times = server_time(testkit::garble(&mut rng, forms[3])).await;
        assert!(times.is_none_or(|(_, outside)| outside <= ms(100)));
    }
}
