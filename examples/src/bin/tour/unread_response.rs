//! One response that nobody reads holds a connection.
//!
//! Without a cap each such response leaks a socket. With one, the next call would starve, so its
//! error names the culprit and the deadline takes the slot back.

use testkit::{Dialer, Reply, Upstream, hyper_client, ms};
use tower::{ServiceBuilder, ServiceExt};
use tower_outbound::Client;

use crate::stage::{Caller, compare, quote_error, quote_finding, request, title};

pub(crate) async fn play() {
    title("3. A 10 MiB response is neither read nor dropped, at limit 1");
    let upstream = || Upstream::new(|_| Reply::ok().text(vec![0; 10 << 20])).listen();

    let before = upstream().await;
    let plain = ServiceBuilder::new()
        .timeout(ms(500))
        .concurrency_limit(1)
        .service(hyper_client(Dialer::new(&before)));
    let _forgotten = plain.clone().oneshot(request("GET", &before.url("/"))).await;

    let after = upstream().await;
    let ours = Client::builder()
        .timeout(ms(500))
        .limit(|limit| limit.limit(1).queue_timeout(ms(150)))
        .build();
    let _forgotten = ours.send(request("GET", &after.url("/"))).await;
    quote_error("the next call", [ours.fetch("GET", &after.url("/")).await]);
    quote_finding(&ours);

    tokio::time::sleep(ms(450)).await;
    compare("sockets held after the timeout", before.sockets().now(), after.sockets().now());
}
