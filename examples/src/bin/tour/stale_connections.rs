//! The first calls after a quiet spell fail.
//!
//! Something between client and server has forgotten the idle connections, and resets each one
//! when it is next used. A GET is simply sent again, at once and on a new connection.

use testkit::{Dialer, Reply, Upstream, hyper_client, ms};
use tower_outbound::Client;

use crate::stage::{Caller, compare, quote_finding, title};

async fn failures_after_a_pause(client: impl Caller, upstream: &Upstream) -> usize {
    client.burst(5, &upstream.url("/")).await;
    tokio::time::sleep(ms(50)).await;
    client.burst(5, &upstream.url("/")).await.iter().filter(|call| call.is_err()).count()
}

pub(crate) async fn play() {
    title("6. Five calls on pooled connections that have died");
    let upstream = Upstream::new(|seen| {
        if seen.index_on_connection == 0 { Reply::ok().after(ms(50)) } else { Reply::close() }
    });
    let upstream = upstream.listen().await;

    let before = failures_after_a_pause(hyper_client(Dialer::new(&upstream)), &upstream).await;
    let ours = Client::new();
    let after = failures_after_a_pause(ours.clone(), &upstream).await;

    compare("calls that fail", before, after);
    quote_finding(&ours);
}
