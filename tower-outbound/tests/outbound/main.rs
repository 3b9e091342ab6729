//! The layers together.

mod client;
mod cooperation;
mod diagnosis;
mod failover;
mod grpc;
mod mixed;
mod overload;
mod promise;
mod reqwest;
mod secrets;
mod settings;
mod sharing;
mod stacking;

use testkit::{Dialer, Upstream};
use tower_outbound::{Client, ClientBuilder, Error};

const API: &str = "http://api.test";

fn over(builder: ClientBuilder, upstream: &Upstream) -> Client {
    builder.build_with_connector(Dialer::new(upstream))
}

/// A whole call, body included.
fn fetch(client: &Client, url: &str) -> impl Future<Output = Result<String, Error>> + Send + use<> {
    let call = client.send(testkit::get(url));
    async move { testkit::read(call.await?).await }
}

/// `count` calls at once.
async fn burst(client: &Client, url: &str, count: usize) -> Vec<Result<String, Error>> {
    futures_util::future::join_all((0..count).map(|_| fetch(client, url))).await
}
