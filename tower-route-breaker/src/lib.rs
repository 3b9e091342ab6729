#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod circuit;
mod config;
mod handle;
mod layer;
mod policy;

pub use circuit::BreakerState;
pub use config::Verdict;
pub use handle::BreakerHandle;
pub use layer::RouteBreakerLayer;
pub use policy::{ResponseFuture, RouteBreakerService};
pub use tower_outbound_core::kit::{Health, Outcome};

#[doc(no_inline)]
pub use shared::*;
#[doc(inline)]
pub use tower_outbound_connect::shared;
