//! A small reverse proxy: axum in front, our client behind.

mod config;
mod proxy;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use axum::routing::get;
use axum::{Json, Router};
use clap::Parser;
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use tower_outbound::{BoxError, Client, InboundDeadlineLayer};

use config::Config;
use proxy::Proxy;

/// Forwards requests by path prefix. `/metrics` is for Prometheus, and `/pool` shows the pool.
#[derive(Parser)]
struct Args {
    /// A TOML file, such as examples/gateway.toml.
    config: PathBuf,
}

#[tokio::main]
async fn main() -> ExitCode {
    let path = Args::parse().config;
    run(&path).await.map_or_else(
        |error| {
            eprintln!("gateway: {}: {error}", path.display());
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn load(path: &Path) -> Result<Config, BoxError> {
    Ok(toml::from_str(&std::fs::read_to_string(path)?)?)
}

/// Applies the file's `client` table anew at each `SIGHUP`.
#[cfg(unix)]
fn reload_on_hangup(client: Client, path: PathBuf) -> std::io::Result<()> {
    let mut hangups = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::hangup())?;
    tokio::spawn(async move {
        while hangups.recv().await.is_some() {
            match load(&path).and_then(|config| Ok(client.reload(&config.client)?)) {
                Ok(()) => println!("reloaded"),
                Err(error) => eprintln!("gateway: {}: {error}", path.display()),
            }
        }
    });
    Ok(())
}

async fn run(path: &Path) -> Result<(), BoxError> {
    let config = load(path)?;
    let prometheus = install_prometheus()?;
    let client = Client::builder()
        .settings(&config.client)?
        .metrics(|metrics| metrics.export_metrics())
        .build();
    #[cfg(unix)]
    reload_on_hangup(client.clone(), path.into())?;
    let pool = client.metrics().clone();
    let status = move || async move {
        Json(serde_json::json!({ "pool": pool.snapshot(), "findings": pool.diagnose() }))
    };
    let app = Router::new()
        .route("/metrics", get(move || async move { prometheus.render() }))
        .route("/pool", get(status))
        .fallback(proxy::forward)
        .layer(InboundDeadlineLayer::new(config.max_timeout))
        .with_state(Proxy::new(client.clone(), config.upstreams));

    let listening = tokio::net::TcpListener::bind(config.listen).await;
    let listener =
        listening.map_err(|error| format!("cannot listen on {}: {error}", config.listen))?;
    let stop = stop_signal()?;
    println!("listening on http://{}", listener.local_addr()?);
    axum::serve(listener, app).with_graceful_shutdown(stop).await?;
    client.shutdown(config.max_timeout).await;
    Ok(())
}

fn install_prometheus() -> Result<PrometheusHandle, BoxError> {
    let mut builder = PrometheusBuilder::new().with_recommended_naming(true);
    for (name, buckets) in tower_outbound::metrics::histogram_buckets() {
        builder = builder.set_buckets_for_metric(Matcher::Full(name.into()), buckets)?;
    }
    let handle = builder.install_recorder()?;
    let upkeep = handle.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });
    Ok(handle)
}

fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    #[cfg(unix)]
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    #[cfg(windows)]
    let mut terminate = tokio::signal::windows::ctrl_close()?;
    Ok(async move {
        tokio::select! {
            _ = tokio::signal::ctrl_c() => {}
            _ = terminate.recv() => {}
        }
    })
}
