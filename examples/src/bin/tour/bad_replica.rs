//! One replica of three fails every call, and it is the one that DNS names first.
//!
//! hyper-util sends everything there. Our pool spreads the calls, and ejects that replica.

use testkit::{Network, Reply, Upstream, hyper_client};
use tower_outbound::Client;

use crate::stage::{Caller, compare, quote, title};

async fn failures(client: impl Caller) -> usize {
    let mut failed = 0;
    for _ in 0..300 {
        failed +=
            usize::from(!client.fetch("POST", "http://api.test").await.is_ok_and(|it| it == "ok"));
    }
    failed
}

pub(crate) async fn play() {
    title("11. One of three replicas answers 502");
    let replicas = [502, 200, 200].map(|status| {
        Upstream::new(move |_| if status == 200 { Reply::ok() } else { Reply::status(status) })
    });
    let network = Network::of(&replicas);
    let ours = Client::builder()
        .pool(|pool| pool.resolver(network.resolver()))
        .build_with_connector(network.clone());
    compare(
        "POSTs that fail, of 300",
        failures(hyper_client(network)).await,
        failures(ours.clone()).await,
    );
    let replicas = ours.metrics().snapshot().routes.remove(0).replicas.into_iter();
    let lines =
        replicas.map(|it| format!("{}: {} calls, {} failed\n", it.address, it.calls, it.failures));
    quote("snapshot()", lines.collect::<String>());
}
