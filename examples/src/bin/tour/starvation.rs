//! A slow endpoint takes every slot from a fast one on the same host.
//!
//! A lane gives the slow calls a limit, a queue and sockets of their own.

use std::time::Duration;

use testkit::{Dialer, Reply, Upstream, hyper_client, ms};
use tower::ServiceBuilder;
use tower_outbound::Client;
use tower_outbound::limit::Lane;

use crate::stage::{Caller, compare_times, timed, title};

async fn query_during_batches(client: impl Caller, upstream: &Upstream) -> Duration {
    let (batch, query) = (upstream.url("/batch"), upstream.url("/query"));
    let query = async {
        tokio::time::sleep(ms(20)).await;
        timed(client.fetch("GET", &query)).await.1
    };
    let batches = async {
        client.burst(8, &batch).await;
        std::future::pending().await
    };
    tokio::select! { time = query => time, never = batches => never }
}

pub(crate) async fn play() {
    title("4. A 50 ms query arrives behind eight 500 ms batch calls, with 4 slots in all");
    let upstream =
        Upstream::new(|seen| Reply::ok().after(ms(if seen.path() == "/batch" { 500 } else { 50 })));
    let upstream = upstream.listen().await;

    let plain =
        ServiceBuilder::new().concurrency_limit(4).service(hyper_client(Dialer::new(&upstream)));
    let ours = Client::builder()
        .limit(|limit| limit.limit(2).lane(Lane::path_prefix("batch", 2, "/batch")))
        .build();

    let (before, after) =
        (query_during_batches(plain, &upstream).await, query_during_batches(ours, &upstream).await);
    compare_times("the query takes", before, after);
}
