//! "Timeout: 300 ms" takes far longer.
//!
//! Each attempt gets a new clock, and the body gets none. A deadline is one clock for everything.

use testkit::{Dialer, Reply, Upstream, hyper_client, ms, streaming};
use tower::ServiceBuilder;
use tower_outbound::Client;

use crate::stage::{Caller, RetryAnything, compare_times, quote_error, timed, title};

/// Fails twice, slowly, and then drips its answer.
async fn upstream() -> Upstream {
    let script = |seen: &testkit::Received| {
        if seen.index < 2 {
            return Reply::status(503).after(ms(200));
        }
        let (sender, body) = streaming();
        tokio::spawn(async move {
            for _ in 0..10 {
                tokio::time::sleep(ms(100)).await;
                sender.data(".");
            }
        });
        Reply::ok().body(body)
    };
    Upstream::new(script).listen().await
}

pub(crate) async fn play() {
    title("5. A timeout of 300 ms, against two slow failures and a dripping body");

    let server = upstream().await;
    let plain = ServiceBuilder::new()
        .retry(RetryAnything(2))
        .timeout(ms(300))
        .service(hyper_client(Dialer::new(&server)));
    let (_, before) = timed(plain.fetch("GET", &server.url("/"))).await;

    let server = upstream().await;
    let ours = Client::builder().timeout(ms(300)).build();
    let (result, after) = timed(ours.fetch("GET", &server.url("/"))).await;

    compare_times("the caller waits", before, after);
    quote_error("ours", [result]);
}
