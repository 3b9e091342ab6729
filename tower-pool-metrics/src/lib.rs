#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod diagnose;
mod export;
mod figures;
mod finding;
mod labels;
mod observer;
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
pub use service::{Measured, MetricsPolicy, PoolMetricsLayer, PoolMetricsService, ResponseFuture};
pub use snapshot::{Percentiles, Replica, RouteSnapshot, Snapshot, SocketCount, Sockets};

#[doc(no_inline)]
pub use shared::*;
#[doc(inline)]
pub use tower_outbound_connect::shared;
