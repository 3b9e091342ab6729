//! A host is down, and every call to it waits for its failure and adds to its load.
//!
//! The breaker fails those calls at once, and leaves other hosts alone.

use std::time::Duration;

use testkit::{Dialer, Reply, Upstream, hyper_client, ms};
use tower::Layer;
use tower_route_breaker::RouteBreakerLayer;

use crate::stage::{Caller, compare, compare_times, quote_error, timed, title};

const DEAD: &str = "http://dead.test/down";

/// What the dead host received, how long its callers waited, and the other host's successes.
async fn outage(client: &impl Caller, upstream: &Upstream) -> (usize, Duration, usize) {
    let before = upstream.count();
    let waves = async {
        for _ in 0..10 {
            client.burst(20, DEAD).await;
        }
    };
    let ((), waited) = timed(waves).await;
    let received = upstream.count() - before;
    (received, waited, client.burst(20, "http://healthy.test/").await.iter().flatten().count())
}

pub(crate) async fn play() {
    title("9. 200 calls, 20 at a time, to a host that answers 503 after 50 ms");
    let upstream = Upstream::new(|seen| match seen.path() {
        "/down" => Reply::status(503).after(ms(50)),
        _ => Reply::ok(),
    });
    let upstream = upstream.listen().await;

    let plain = hyper_client(Dialer::new(&upstream));
    let ours = RouteBreakerLayer::new(0.5).layer(hyper_client(Dialer::new(&upstream)));

    let (before, after) = (outage(&plain, &upstream).await, outage(&ours, &upstream).await);
    compare("calls that reach it", before.0, after.0);
    compare_times("all have failed after", before.1, after.1);
    compare("successes of 20 to another host", before.2, after.2);
    quote_error("our error", ours.burst(2, DEAD).await);
}
