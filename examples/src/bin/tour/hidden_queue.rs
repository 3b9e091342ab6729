//! Calls time out while the upstream's dashboards are green.
//!
//! The upstream answers everything that it gets in 50 ms. The time goes in the client's own queue,
//! and a plain timeout cannot say so, nor whether the request was sent.

use testkit::{Dialer, Reply, Upstream, hyper_client, ms};
use tower::ServiceBuilder;
use tower_outbound::Client;

use crate::stage::{Caller, compare, quote_error, quote_finding, title};

pub(crate) async fn play() {
    title("2. 40 calls of 50 ms at limit 2, with 280 ms to answer");
    let upstream = Upstream::new(|_| Reply::ok().after(ms(50))).listen().await;
    let url = upstream.url("/");

    let plain = ServiceBuilder::new()
        .timeout(ms(280))
        .concurrency_limit(2)
        .service(hyper_client(Dialer::new(&upstream)));
    // `Timeout` does not cover the wait for readiness, so it takes a second one around the call.
    let within = async |_| tokio::time::timeout(ms(280), plain.fetch("GET", &url)).await?;
    let before = futures_util::future::join_all((0..40).map(within)).await;

    // `Client` is the four layers in the right order.
    let ours = Client::builder().timeout(ms(280)).limit(|limit| limit.limit(2)).build();
    let after = ours.burst(40, &url).await;

    compare("calls answered", before.iter().flatten().count(), after.iter().flatten().count());
    quote_error("plain", before);
    quote_error("ours", after);
    quote_finding(&ours);
}
