//! Eleven incidents, each played with plain tower and hyper and then with our layers.
//!
//! Every upstream runs in this process, on loopback, and every figure is measured as you watch.

mod bad_replica;
mod clocks;
mod dead_host;
mod duplicate_orders;
mod hidden_cause;
mod hidden_queue;
mod quota;
mod socket_storm;
mod stage;
mod stale_connections;
mod starvation;
mod unread_response;

#[tokio::main]
async fn main() {
    socket_storm::play().await;
    hidden_queue::play().await;
    unread_response::play().await;
    starvation::play().await;
    clocks::play().await;
    stale_connections::play().await;
    duplicate_orders::play().await;
    hidden_cause::play().await;
    dead_host::play().await;
    quota::play().await;
    bad_replica::play().await;
}
