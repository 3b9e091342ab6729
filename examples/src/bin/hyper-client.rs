//! A plain HTTP call.

use testkit::{Reply, Upstream};
use tower_outbound::Client;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let upstream =
        Upstream::new(|seen| Reply::status(if seen.index == 0 { 503 } else { 200 }).text("hello"));
    let upstream = upstream.listen().await;

    let client = Client::new();
    let response = client.get_url(upstream.url("/")).send().await?.error_for_status()?;
    println!("{}", response.body().report());
    println!("{}", response.text().await?);
    Ok(())
}
