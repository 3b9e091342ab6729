//! A burst meets an API's quota, and retries only add to the refusals.
//!
//! With a stated rate, calls wait their turn and none is refused.

use std::sync::Mutex;

use testkit::{Dialer, Reply, Upstream, hyper_client, secs};
use tokio::time::Instant;
use tower::ServiceBuilder;
use tower_route_rate::RouteRateLayer;

use crate::stage::{Caller, RetryAnything, compare, title};

/// A token bucket of 10 that gains 50 a second.
async fn metered() -> Upstream {
    let bucket = Mutex::new((10.0, Instant::now()));
    let upstream = Upstream::new(move |seen| {
        let (tokens, at) = &mut *bucket.lock().unwrap();
        (*tokens, *at) = (f64::min(10.0, *tokens + 50.0 * (seen.at - *at).as_secs_f64()), seen.at);
        if *tokens < 1.0 {
            return Reply::status(429);
        }
        *tokens -= 1.0;
        Reply::ok()
    });
    upstream.listen().await
}

/// How many calls succeeded, and how many requests were refused.
async fn burst(client: impl Caller, upstream: &Upstream) -> (usize, usize) {
    let bodies = client.burst(50, &upstream.url("/")).await;
    let served = bodies.iter().flatten().filter(|body| *body == "ok").count();
    (served, upstream.count() - served)
}

pub(crate) async fn play() {
    title("10. 50 calls at once, with two retries each, to an API that allows 50 a second");
    let (first, second) = (metered().await, metered().await);
    let retrying = || ServiceBuilder::new().retry(RetryAnything(2));

    let plain = retrying().service(hyper_client(Dialer::new(&first)));
    let ours = retrying()
        .layer(RouteRateLayer::new(50, secs(1)))
        .service(hyper_client(Dialer::new(&second)));

    let (before, after) = (burst(plain, &first).await, burst(ours, &second).await);
    compare("calls that succeed", before.0, after.0);
    compare("requests refused with 429", before.1, after.1);
}
