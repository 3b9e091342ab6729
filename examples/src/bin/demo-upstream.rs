//! An upstream to try the gateway and the probe on.

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::StatusCode;
use axum::routing::{any, get};
use clap::Parser;

/// Serves `/`, `/echo`, `/slow` (2 s) and `/flaky` (503 half of the time).
#[derive(Parser)]
struct Args {
    /// The address to listen on.
    #[arg(default_value = "127.0.0.1:8081")]
    listen: SocketAddr,
}

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let listener = tokio::net::TcpListener::bind(Args::parse().listen).await?;
    println!("listening on http://{}", listener.local_addr()?);
    let app =
        Router::new()
            .route("/", get(async || "hello\n"))
            .route("/echo", any(async |body: Body| body))
            .route("/slow", get(|| tokio::time::sleep(Duration::from_secs(2))))
            .route(
                "/flaky",
                any(async || {
                    if fastrand::bool() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
                }),
            );
    axum::serve(listener, app).await
}
