//! A plain HTTP call.

use testkit::{Reply, Upstream};
use tower_outbound::Client;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let upstream =
        Upstream::new(|seen| Reply::status(if seen.index == 0 { 503 } else { 200 }).text("hello"));
    let upstream = upstream.listen().await;

    let client = Client::new();
    let response = client.get(upstream.url("/").parse()?).await?;
    println!("{}", response.body().report());
    println!("{:?}", response.into_body().bytes(1 << 20).await?);
    Ok(())
}
