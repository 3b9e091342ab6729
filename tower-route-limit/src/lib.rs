#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod adaptive;
mod config;
mod gate;
mod handle;
mod lane;
mod layer;
mod policy;
mod read_ahead;
mod route;
mod routes;
#[cfg(feature = "axum")]
mod server;
mod shed;
mod slot;
mod sockets;

pub use adaptive::Adaptive;
pub use config::{Fairness, Usage};
pub use handle::LimitHandle;
pub use lane::Lane;
pub use layer::RouteLimitLayer;
pub use policy::{ResponseFuture, RouteLimit};
#[cfg(feature = "axum")]
pub use server::{ServerLimit, ServerLimitLayer};

#[doc(no_inline)]
pub use shared::*;
#[doc(inline)]
pub use tower_outbound_connect::shared;
