//! reqwest's builder and response, with our layers in between.

use testkit::{Reply, Upstream};
use tower_outbound::Client;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let upstream =
        Upstream::new(|seen| Reply::status(if seen.index == 0 { 503 } else { 201 }).text("hello"));
    let upstream = upstream.listen().await;

    let client = Client::builder().build_reqwest(reqwest::Client::builder().no_proxy())?;
    let order = client
        .post(upstream.url("/orders"))
        .header("idempotency-key", "order-7")
        .body("one coffee");
    let response = order.send().await?;
    println!("{} from {}", response.status(), response.url());
    println!("{}", response.text().await?);
    Ok(())
}
