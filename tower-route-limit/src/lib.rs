#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod adaptive;
mod config;
mod gate;
mod handle;
mod lane;
mod layer;
mod queue;
mod routes;
mod service;
mod shed;
mod sockets;
mod waiter;

pub use adaptive::Adaptive;
pub use config::Fairness;
pub use handle::{LimitHandle, Usage};
pub use lane::Lane;
pub use layer::RouteLimitLayer;
pub use service::{ResponseFuture, RouteLimit};

tower_outbound_core::reexport_shared_types!();
