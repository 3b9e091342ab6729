//! A retry creates the order twice, or triples the load on an upstream that is already down.
//!
//! A POST goes out again only with an idempotency key, or with proof that it was not processed.
//! And retries have a budget: a fifth of the route's calls, plus a small reserve.

use testkit::{Dialer, Reply, Upstream, hyper_client, ms};
use tower::ServiceBuilder;
use tower_outbound::Client;

use crate::stage::{Caller, RetryAnything, compare, quote_error, title};

pub(crate) async fn play() {
    title("7. The answer to a POST is lost, and then the upstream goes down");
    let plain = |upstream| {
        ServiceBuilder::new()
            .retry(RetryAnything(2))
            .concurrency_limit(100)
            .service(hyper_client(Dialer::new(upstream)))
    };
    let ours = Client::builder().retry(|retry| retry.backoff(ms(5), ms(20))).build();

    let shop = || {
        Upstream::new(|seen| if seen.index == 0 { Reply::close() } else { Reply::ok() }).listen()
    };
    let (before, after) = (shop().await, shop().await);
    _ = plain(&before).fetch("POST", &before.url("/orders")).await;
    let result = ours.fetch("POST", &after.url("/orders")).await;
    compare("orders created", before.count(), after.count());

    let down = || Upstream::new(|_| Reply::status(503)).listen();
    let (before, after) = (down().await, down().await);
    plain(&before).burst(1000, &before.url("/")).await;
    ours.burst(1000, &after.url("/")).await;
    compare("requests from 1,000 calls", before.count(), after.count());
    quote_error("the POST", [result]);
}
