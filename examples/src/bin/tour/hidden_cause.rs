//! It is all logged as "upstream slow".
//!
//! Here DNS is slow, and the server does not accept HTTP/2. A stopwatch around the call sees
//! neither.

use hyper_util::client::legacy::connect::HttpConnector;
use testkit::{FakeResolver, Reply, Upstream, hyper_client, ms, tls};
use tower_outbound::{Client, TimedResolver, TimedTcp};

use crate::stage::{Caller, compare_times, quote, request, timed, title};

pub(crate) async fn play() {
    title("8. A slow call to an upstream that answers in 20 ms");
    let upstream =
        Upstream::new(|_| Reply::ok().header("server-timing", "app;dur=20").after(ms(20)));
    let upstream = upstream.tls(&["http/1.1"]).listen().await;
    let url = format!("https://api.test:{}", upstream.address().port());

    // `Client::new()` has these two marks in its connector already.
    let mut tcp = HttpConnector::new_with_resolver(TimedResolver::new(FakeResolver(ms(300))));
    tcp.enforce_http(false);
    let connector = tls::connector(TimedTcp::new(tcp));

    let (_, before) = timed(hyper_client(connector.clone()).fetch("GET", &url)).await;
    let ours = Client::builder()
        .metrics(|metrics| metrics.expect_http2(&url))
        .build_with_connector(connector);
    let (response, after) = timed(ours.send(request("GET", &url))).await;

    compare_times("the call takes", before, after);
    quote("the call's report", response.expect("an answer").body().report());
    ours.metrics().diagnose().iter().for_each(|finding| quote("diagnose()", finding));
}
