//! The checkout service of the guide. It serves one order against made-up upstreams, and ends.

use std::time::Duration;

use axum::extract::{Path, State};
use axum::routing::post;
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use testkit::{Reply, Upstream};
use tower_outbound::{BoxError, Client, Error, InboundDeadlineLayer, Settings};

const SETTINGS: &str = r#"
    deadline.timeout = "2s"
    breaker.failure_ratio = 0.5
"#;

#[derive(Clone)]
struct Shop {
    client: Client,
    catalog: String,
    payments: String,
}

#[derive(Deserialize, Serialize)]
struct Price {
    cents: u64,
}

async fn check_out(
    State(shop): State<Shop>,
    Path(order): Path<String>,
    item: String,
) -> Result<Json<Price>, Error> {
    let request = shop.client.get_url(&shop.catalog).query(&[("name", item)]);
    let price: Price = request.send().await?.error_for_status()?.json().await?;
    let charge = shop.client.post(&shop.payments).bearer_auth("made-up").json(&price);
    charge.idempotency_key(order).send().await?.error_for_status()?;
    Ok(Json(price))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let catalog = Upstream::new(|_| Reply::ok().text(r#"{"cents":250}"#)).listen().await;
    // The answer to the first charge is lost.
    let payments = Upstream::new(|seen| if seen.index == 0 { Reply::close() } else { Reply::ok() })
        .listen()
        .await;

    let client = Client::builder().settings(&toml::from_str::<Settings>(SETTINGS)?)?.build();
    let shop = Shop {
        client: client.clone(),
        catalog: catalog.url("/items"),
        payments: payments.url("/charges"),
    };
    let app = Router::new()
        .route("/orders/{order}", post(check_out))
        .layer(InboundDeadlineLayer::new(Duration::from_secs(5)))
        .with_state(shop);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/orders/17", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, app).into_future());

    println!(
        "{}",
        Client::new().post(url).body("tea").send().await?.error_for_status()?.text().await?
    );
    for charge in payments.received() {
        println!("a charge with the key {}", charge.header("idempotency-key").unwrap_or_default());
    }
    println!("{}", client.metrics().snapshot());
    client.shutdown(Duration::from_secs(5)).await;
    Ok(())
}
