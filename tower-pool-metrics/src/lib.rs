#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod diagnose;
mod export;
mod finding;
mod pool_metrics;
mod registry;
mod route;
mod server_timing;
mod service;
mod snapshot;
mod span;
mod stripe;
mod striped;
mod table;
mod tally;
mod view;

pub use export::histogram_buckets;
pub use finding::{Finding, FindingKind};
pub use pool_metrics::PoolMetrics;
pub use service::{Measured, PoolMetricsLayer, ResponseFuture};
pub use snapshot::{Percentiles, RouteSnapshot, Snapshot, SocketCount, Sockets};

tower_outbound_core::reexport_shared_types!();
